"""Cross entropy. The forward reads the logits once and keeps two numbers for each row."""

from math import isnan
from typing import Any

import torch
from torch import Tensor, float32

from ._operator import KERNELS, allocator, autocast_dtype, autocasting, like, operator, wrong_shape

_kernel, _reduce = KERNELS["cross_entropy"], KERNELS["reduce_losses"]
_backward_kernel = KERNELS["cross_entropy_backward"]
_SETTINGS = "int ignore_index, float smoothing, str reduction"


def _fake(
    x: Tensor, target: Tensor, weight: Any, ignore_index: int, smoothing: float, reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows = x.shape[0]
    loss = x.new_empty((rows,) if reduction == "none" else (), dtype=dtype)
    return loss, x.new_empty(1 + 2 * rows, dtype=float32)


def _run(
    x: Tensor, target: Tensor, weight: Any, ignore_index: int, smoothing: float, reduction: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, cols = x.shape
    reduced, has_weight = reduction != "none", weight is not None
    allocate = allocator(x)
    saved = allocate((1 + 2 * rows,), (1,), float32)
    losses = allocate((2 * rows + 16 if reduced else rows,), (1,), float32)
    _kernel(
        x.contiguous(), target.contiguous(), weight.contiguous() if has_weight else saved, saved,
        losses, rows, cols, ignore_index, smoothing, has_weight, reduced,
    )  # fmt: skip
    if not rows:
        losses.zero_(), saved.zero_()  # No program ran.
    if reduced:
        loss = allocate((), (), dtype)
        _reduce(losses, saved, loss, reduction == "mean")
    else:
        loss = losses.to(dtype)
    if x.is_cpu and isnan(loss if reduced else loss.sum()):
        _check_targets(target, cols, ignore_index)
    return loss, saved


def _check_targets(target: Tensor, classes: int, ignore_index: int) -> None:
    """A class that does not exist makes its loss NaN. On a GPU, looking would mean waiting."""
    wrong = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
    if wrong.numel():
        raise IndexError(f"cross_entropy: target {int(wrong[0])} is not one of {classes} classes")


def _run_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, saved: Tensor, ignore_index: int,
    smoothing: float, reduction: str,
) -> Tensor:  # fmt: skip
    out, has_weight = like(x), weight is not None
    _backward_kernel(
        grad.float().contiguous(), x.contiguous(), target.contiguous(),
        weight.contiguous() if has_weight else saved, saved, out,
        *x.shape, ignore_index, smoothing, has_weight, reduction != "none",
    )  # fmt: skip
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[3:6]


def _backward(ctx: Any, grad: Tensor | None, _: object) -> tuple[Any, ...]:
    if ctx.needs_input_grad[2:3] == (True,):
        raise NotImplementedError("cross_entropy has no gradient for weight. Detach it.")
    return None if grad is None else _gradient(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 6


_gradient = operator(
    "cross_entropy_backward",
    f"(Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor saved, {_SETTINGS}) -> Tensor",
    _run_backward,
    lambda grad, x, *_: like(x),
)
cross_entropy_rows = operator(
    "cross_entropy",
    f"(Tensor x, Tensor target, Tensor? weight, {_SETTINGS}, ScalarType dtype) -> (Tensor, Tensor)",
    _run,
    _fake,
    _save,
    _backward,
)


def _check(input: Tensor, target: Tensor, weight: Tensor | None, label_smoothing: float) -> None:
    shape = tuple(input.shape)
    if not shape:
        raise wrong_shape("cross_entropy", "input", input, "one with an axis of classes")
    axis = min(1, len(shape) - 1)
    if target.shape != shape[:axis] + shape[axis + 1 :]:
        if target.shape == shape and target.is_floating_point():
            raise NotImplementedError("cross_entropy takes class numbers, not probabilities")
        raise wrong_shape("cross_entropy", "target", target, shape[:axis] + shape[axis + 1 :])
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing is 0 to 1, not {label_smoothing}")
    if weight is not None and weight.shape != (shape[axis],):
        raise wrong_shape("cross_entropy", "weight", weight, (shape[axis],))
    if weight is not None and label_smoothing:
        raise NotImplementedError("cross_entropy takes weight or label_smoothing, but not both")


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`, for targets that are class numbers."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"cross_entropy: reduction is 'none', 'mean' or 'sum', not {reduction!r}")
    shape = input.shape
    if len(shape) != 2 or target.shape != (shape[0],) or weight is not None or label_smoothing:
        _check(input, target, weight, label_smoothing)
    # Autocast asks for fp32, which the kernel computes in anyway: the logits need no wider copy.
    dtype = float32 if autocasting() and autocast_dtype(input) else input.dtype
    if weight is not None:
        if weight.dtype not in (dtype, input.dtype):
            raise ValueError(f"cross_entropy: weight is {weight.dtype}, but input is {input.dtype}")
        weight = weight.float()
    settings = ignore_index, label_smoothing, reduction, dtype
    if len(shape) == 2:
        return cross_entropy_rows(input, target, weight, *settings)[0]
    rows = input[None] if input.ndim == 1 else input.movedim(1, -1).flatten(0, -2)
    loss = cross_entropy_rows(rows, target.reshape(-1), weight, *settings)[0]
    return loss.view(target.shape) if reduction == "none" else loss
