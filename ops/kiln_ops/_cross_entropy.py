"""Cross entropy. The forward reads the logits once and keeps two numbers for each row."""

from math import isnan

import torch
from torch import Tensor, float32

from ._operator import (
    KERNELS,
    Context,
    Gradients,
    allocator,
    autocast_dtype,
    autocasting,
    like,
    operator,
    watched,
    wrong_shape,
)
from ._softmax import count_parts, part_totals

_kernel, _reduce = KERNELS["cross_entropy"], KERNELS["reduce_losses"]
_backward_kernel = KERNELS["cross_entropy_backward"]
_SETTINGS = "int ignore_index, float smoothing, str reduction"
# Few rows that are wider than this are split, and one program then finishes so many of them.
_WIDEST_WHOLE, _SPLIT_ROWS = 16384, 32


def _fake(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    reduction: str, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows = x.shape[0]
    loss = x.new_empty((rows,) if reduction == "none" else (), dtype=dtype)
    return loss, x.new_empty(1 + 2 * rows, dtype=float32)


def _run(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    reduction: str, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x, (rows, cols), allocate = x.contiguous(), x.shape, allocator(x)
    reduced, mean = reduction != "none", reduction == "mean"
    parts = count_parts(x, rows, cols) if cols > _WIDEST_WHOLE else 0
    # One program that has all the rows needs no second launch to add up their losses.
    alone = reduced and 0 < rows <= (_SPLIT_ROWS if parts else 1) and dtype is x.dtype
    saved = allocate((1 + 2 * rows,), (1,), float32)
    losses = saved if alone else allocate((2 * rows + 16 if reduced else rows,), (1,), float32)
    loss = allocate((), (), dtype) if reduced else losses
    _kernel(
        x, target.contiguous(), saved if weight is None else weight.contiguous(),
        part_totals(x, rows, cols, parts) if parts else saved, saved, losses, loss if alone else x,
        rows, cols, ignore_index, smoothing, weight is not None, reduced, mean, parts, alone,
    )  # fmt: skip
    if not rows:
        losses.zero_(), saved.zero_()  # No program ran.
    if not reduced:
        loss = losses.to(dtype)
    elif not alone:
        _reduce(losses, saved, loss, mean, rows)
    if x.is_cpu and isnan(loss.item() if reduced else loss.sum()):
        check_targets("cross_entropy", target, cols, ignore_index)
    return loss, saved


def check_targets(name: str, target: Tensor, classes: int, ignore_index: int) -> None:
    """A class that does not exist makes its loss NaN. On a GPU, looking would mean waiting."""
    wrong = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
    if wrong.numel():
        raise IndexError(f"{name}: target {int(wrong[0])} is not one of {classes} classes")


def _run_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, saved: Tensor,
    ignore_index: int, smoothing: float, reduction: str,
) -> Tensor:  # fmt: skip
    out, is_wide = like(x), grad.dtype != x.dtype
    grads = (out, grad.float().contiguous()) if is_wide else (grad.contiguous(), saved)
    _backward_kernel(
        *grads, x.contiguous(), target.contiguous(),
        saved if weight is None else weight.contiguous(), saved, out,
        *x.shape, ignore_index, smoothing, weight is not None, reduction != "none", is_wide,
    )  # fmt: skip
    return out


def _save(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[3:6]


def _backward(ctx: Context, grad: Tensor | None, _: object) -> Gradients:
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
    check_weighting("cross_entropy", shape[axis], weight, label_smoothing)


def check_weighting(name: str, classes: int, weight: Tensor | None, label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing is 0 to 1, not {label_smoothing}")
    if weight is not None and weight.shape != (classes,):
        raise wrong_shape(name, "weight", weight, (classes,))
    if weight is not None and label_smoothing:
        raise NotImplementedError(f"{name} takes weight or label_smoothing, but not both")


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
    elif type(input) is Tensor is type(target) and not (
        watched() or input.requires_grad or autocasting() or input.is_meta
    ):  # The commonest call of inference. On a small tensor, each step in Python shows.
        return _run(input, target, None, ignore_index, 0.0, reduction, input.dtype)[0]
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
