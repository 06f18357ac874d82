"""A linear layer and its cross entropy, computed some rows at a time.

For each chunk of rows, one matrix product gives the logits, a kernel takes their losses and
overwrites them with their gradient, and two more products pass that on. For a mean or a sum this
all happens in the forward, and the backward only scales what it finds. Otherwise the backward
computes the logits again.
"""

from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor, float32

from ._cross_entropy import check_targets, check_weighting
from ._operator import (
    DTYPES,
    KERNELS,
    Context,
    Gradients,
    autocast_dtype,
    cast,
    like,
    operator,
    wrong_shape,
)

_NAME = "linear_cross_entropy"
_kernel, _scale_kernel = KERNELS["logit_losses"], KERNELS["scale"]
# A chunk has no more logits than this, and it has at least so many rows if they fit.
_MOST_LOGITS, _FEWEST_ROWS = 2**28, 256
# The weight's gradient is rounded after each chunk, so every few it is moved to an fp32 total.
_CHUNKS_PER_SUM = 4
# A chunk is a multiple of this. On AMD's CPUs, MKL sums the rows that are left over from such
# groups in one long chain, which has ten times the rounding error.
_ROW_GROUP = 4


class LossDetails(NamedTuple):
    """What `linear_cross_entropy(..., details=True)` returns."""

    loss: Tensor
    log_probs: Tensor
    """The log-probability of each target in fp32, or 0 where it is ignored."""
    predictions: Tensor
    """The class with the largest logit, for each row."""


class Settings(NamedTuple):
    """The logits are `cap * tanh(scale * linear(...))`, or `scale * linear(...)` if `cap` is 0."""

    ignore_index: int
    smoothing: float = 0.0
    scale: float = 1.0
    cap: float = 0.0
    chunk: int = 0
    """Its number of rows, or 0 to choose."""
    predicts: bool = False


class _Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool = False
    weight: bool = False
    bias: bool = False


def _chunk_rows(classes: int, features: int) -> int:
    """So many rows that their logits take no more memory than the weight does."""
    rows = min(max(features, _FEWEST_ROWS), _MOST_LOGITS // classes)
    return rows // 128 * 128 or max(rows, 1)


def _fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, shares: Tensor, *scalars: int
) -> tuple[Tensor, ...]:
    """The sum of shares * losses, the losses, log-probabilities, predictions and gradients."""
    (*_, predicts, for_x, for_weight, for_bias), rows = scalars, x.shape[0]
    return (
        x.new_empty((), dtype=float32),
        x.new_empty(rows, dtype=float32),
        x.new_empty(rows, dtype=float32),
        x.new_empty(rows if predicts else 0, dtype=torch.int64),
        x.new_empty(x.shape if for_x else 0),
        x.new_empty(weight.shape if for_weight else 0),
        x.new_empty(weight.shape[0] if for_bias else 0, dtype=float32),
    )


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, shares: Tensor, *scalars: int
) -> tuple[Tensor, ...]:
    settings, wanted = Settings(*scalars[:-3]), _Wanted(*scalars[-3:])  # type: ignore[arg-type]
    (rows, features), classes = x.shape, weight.shape[0]
    if x.is_cpu:
        check_targets(_NAME, target, classes, settings.ignore_index)
    _, losses, log_probs, predictions, grad_x, grad_weight, grad_bias = _fake(
        x, weight, bias, target, shares, *scalars
    )
    target, shares = target.contiguous(), shares.contiguous()
    chunk = -(-(settings.chunk or _chunk_rows(classes, features)) // _ROW_GROUP) * _ROW_GROUP
    stride = -(-classes // 8) * 8
    buffer, starts = x.new_empty(min(chunk, rows), stride), range(0, rows, chunk)
    long_sum = wanted.weight and len(starts) > _CHUNKS_PER_SUM and x.dtype != float32
    total = torch.zeros_like(grad_weight, dtype=float32) if long_sum else None
    grad_bias.zero_()
    if not rows:
        grad_weight.zero_()

    for number, start in enumerate(starts):
        here = slice(start, start + chunk)
        inputs = x[here]
        logits = buffer[: len(inputs), :classes]
        if bias is None:
            torch.mm(inputs, weight.T, out=logits)
        else:
            torch.addmm(bias, inputs, weight.T, out=logits)
        _kernel(
            buffer, target[here], shares[here], losses[here], log_probs[here], predictions[here],
            len(inputs), classes, stride, settings.ignore_index, settings.smoothing,
            settings.scale, settings.cap, any(wanted), settings.predicts,
        )  # fmt: skip
        if wanted.x:
            torch.mm(logits, weight, out=grad_x[here])
        if wanted.bias:
            grad_bias += logits.sum(0, dtype=float32)
        if wanted.weight:
            begins_sum = number == 0
            if total is not None and number and number % _CHUNKS_PER_SUM == 0:
                total += grad_weight
                begins_sum = True
            grad_weight.addmm_(logits.T, inputs, beta=0 if begins_sum else 1)
    if total is not None:
        grad_weight.copy_(total.add_(grad_weight))
    return (losses * shares).sum(), losses, log_probs, predictions, grad_x, grad_weight, grad_bias


def _run_scale(gradient: Tensor, factor: Tensor) -> Tensor:
    """PyTorch's product would round the fp32 `factor` to the gradient's dtype, and is slower."""
    out = like(gradient)
    _scale_kernel(gradient.contiguous(), factor, out, gradient.numel())
    return out


_scale = operator("scale", "(Tensor gradient, Tensor factor) -> Tensor", _run_scale, like)


def _save(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[4:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.settings = Settings(*inputs[5:-3])._replace(predicts=False), any(inputs[-3:])


def _backward(
    ctx: Context, grad_sum: Tensor | None, grad_losses: Tensor | None,
    grad_log_probs: Tensor | None, *_: object,
) -> Gradients:  # fmt: skip
    if torch.is_grad_enabled():
        raise NotImplementedError(f"kiln_ops.{_NAME} has no second derivative")
    x, weight, bias, target, shares, *prepared = ctx.saved_tensors
    (settings, is_prepared), wanted = ctx.settings, _Wanted(*ctx.needs_input_grad[:3])

    def gradients(shares: Tensor, settings: Settings) -> list[Tensor]:
        return list(_operator(x, weight, bias, target, shares, *settings, *wanted)[4:])

    terms = []
    if grad_sum is not None and is_prepared:
        terms.append([_scale(gradient, grad_sum) for gradient in prepared])
    elif grad_sum is not None:
        terms.append(gradients(shares * grad_sum, settings))
    if grad_losses is not None:
        terms.append(gradients(grad_losses, settings))
    if grad_log_probs is not None:
        terms.append(gradients(-grad_log_probs, settings._replace(smoothing=0.0)))
    sums: list[Tensor | None] = [None] * (5 + len(settings) + len(wanted))
    for index, parts in enumerate(zip(*terms, strict=True)):
        if wanted[index]:
            sums[index] = sum(parts[1:], parts[0]).to(x.dtype)
    return tuple(sums)


_operator = operator(
    _NAME,
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor shares, int ignore_index,"
    " float smoothing, float scale, float cap, int chunk, bool predicts, bool for_x,"
    f" bool for_weight, bool for_bias) -> ({', '.join(['Tensor'] * 7)})",
    _run,
    _fake,
    _save,
    _backward,
)


def linear_losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, class_weight: Tensor | None,
    reduction: str, settings: Settings,
) -> LossDetails:  # fmt: skip
    """The fp32 loss of a matrix `x`, whose arguments have been checked."""
    if narrow := autocast_dtype(x):
        x, weight, bias = cast(narrow, x, weight, bias)
    worth = (target != settings.ignore_index).float()
    if class_weight is not None:
        worth = worth * class_weight.float()[target.clamp(0, weight.shape[0] - 1)]
    shares = worth / worth.sum() if reduction == "mean" else worth
    # In fp16, small gradients survive only if they are computed with the scaled loss's gradient.
    prepares = reduction != "none" and x.dtype != torch.float16 and torch.is_grad_enabled()
    wanted = [prepares and t is not None and t.requires_grad for t in (x, weight, bias)]
    total, losses, log_probs, predictions, *_ = _operator(
        x, weight, bias, target, shares, *settings, *wanted
    )
    if reduction == "mean" and not x.shape[0]:
        total = total + torch.nan  # As in PyTorch, the mean of nothing.
    return LossDetails(losses * worth if reduction == "none" else total, log_probs, predictions)


def _check(input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
    if linear_weight.ndim > 2:
        raise NotImplementedError(f"{_NAME} takes a linear_weight of two axes, not more")
    if not input.ndim or linear_weight.shape[1:] != input.shape[-1:] or not len(linear_weight):
        expected = f"(classes, features) for an input of {tuple(input.shape)}"
        raise wrong_shape(_NAME, "linear_weight", linear_weight, expected)
    if bias is not None and bias.shape != linear_weight.shape[:1]:
        raise wrong_shape(_NAME, "linear_bias", bias, linear_weight.shape[:1])
    if target.is_floating_point():
        raise NotImplementedError(f"{_NAME} takes class numbers, not probabilities")
    if target.shape != input.shape[:-1]:
        raise wrong_shape(_NAME, "target", target, input.shape[:-1])
    if target.dtype != torch.int64:
        raise ValueError(f"{_NAME}: target must be torch.int64, not {target.dtype}")
    dtypes = {t.dtype for t in (input, linear_weight, bias) if t is not None}
    if unsupported := dtypes.difference(DTYPES):
        raise NotImplementedError(f"{_NAME} has no binary for {unsupported.pop()}")
    if len(dtypes) > 1 and not autocast_dtype(input):
        raise ValueError(f"{_NAME}: input, linear_weight and linear_bias must share one dtype")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    details: bool = False,
) -> Tensor | LossDetails:
    """As `torch.nn.functional.linear_cross_entropy`, without ever holding all the logits.

    `input` is (..., features) and `target` is (...). With `softcap`, the logits are
    `softcap * tanh(logits / softcap)`. With `details`, the result is `(loss, log_probs,
    predictions)`. Of PyTorch's `options`, only `batch_chunk_size` is used.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{_NAME}: reduction is 'none', 'mean' or 'sum', not {reduction!r}")
    if softcap is not None and not (softcap > 0 and isfinite(softcap)):
        raise ValueError(f"{_NAME}: softcap is a positive number or None, not {softcap}")
    _check(input, linear_weight, linear_bias, target)
    check_weighting(_NAME, linear_weight.shape[0], weight, label_smoothing)
    for tensor in linear_weight, target, linear_bias, weight:
        if tensor is not None and tensor.device != input.device:
            raise ValueError(f"{_NAME}: input is on {input.device}, and another on {tensor.device}")
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{_NAME} has no gradient for weight. Detach it.")
    settings = Settings(
        ignore_index=-100 if ignore_index is None else ignore_index,
        smoothing=label_smoothing,
        scale=1 / softcap if softcap else 1.0,
        cap=softcap or 0.0,
        chunk=getattr(options, "batch_chunk_size", None) or 0,
        predicts=details,
    )
    rows = input.reshape(target.numel(), input.shape[-1])
    loss, log_probs, predictions = linear_losses(
        rows, linear_weight, linear_bias, target.reshape(-1), weight, reduction, settings
    )
    loss = loss if autocast_dtype(input) else loss.to(input.dtype)
    loss = loss.view(target.shape) if reduction == "none" else loss
    if details:
        return LossDetails(loss, log_probs.view(target.shape), predictions.view(target.shape))
    return loss
