"""RMS norm and layer norm, each also with a residual added first."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, empty_like

from ._operator import (
    KERNELS,
    Function,
    autocast_dtype,
    autocasting,
    cast,
    like,
    operator,
    wrong_shape,
)

Shape = int | Sequence[int]

# The widest row whose backward is one pass, the most programs that it runs on one processor, and
# the floats before the shares in `partials`. pyproject.toml's extents check all three.
_ONE_PASS, _MOST_PER_UNIT, _HEADER = 8192, 8, 8
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_sum_partials = KERNELS["sum_partials"]


@functools.cache
def _units(device: torch.device) -> int:
    """Multiprocessors. For a CPU it is fixed, so that sums do not depend on the thread count."""
    if device.type != "cuda":
        return 32
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def _gradients(name: str, vectors: int) -> Function:
    """The operator that gives the input's gradient, and those of the `vectors` in one tensor."""
    kernel, statistics_kernel = KERNELS[f"{name}_backward"], KERNELS[f"{name}_statistics"]

    def fake(grad: Tensor, extra: Any, x: Tensor, weight: Any, cols: int, eps: float) -> Any:
        return like(x), x.new_empty((vectors, cols))

    def run(grad: Tensor, extra: Any, x: Tensor, weight: Any, cols: int, eps: float) -> Any:
        grad_x, sums = fake(grad, extra, x, weight, cols, eps)
        if not x.numel():
            return grad_x, sums.zero_()
        grad, x, rows = grad.contiguous(), x.contiguous(), x.numel() // cols
        fused, has_weight = extra is not None, weight is not None
        extra, weight = extra.contiguous() if fused else x, weight.contiguous() if has_weight else x
        units = _units(x.device)
        shares = min(rows + 7, max(8, units * _MOST_PER_UNIT // -(-cols // _ONE_PASS)))
        statistics = partials = x.new_empty(_HEADER + shares * vectors * cols, dtype=torch.float32)
        wide = cols > _ONE_PASS
        if wide:
            statistics = partials.new_empty(4 * rows)
            statistics_kernel(grad, x, weight, statistics, rows, cols, eps, has_weight)
        kernel(
            grad, extra, x, weight, statistics, grad_x, partials,
            rows, cols, eps, fused, has_weight, wide, units, shares,
        )  # fmt: skip
        _sum_partials(partials, sums, vectors * cols)
        return grad_x, sums

    schema = "(Tensor grad, Tensor? grad_total, Tensor x, Tensor? weight, SymInt cols, float eps)"
    return operator(f"{name}_backward", f"{schema} -> (Tensor, Tensor)", run, fake)


def _operators(name: str, vectors: int) -> tuple[Function, Function]:
    """The plain operator and the fused one."""
    kernel, gradients = KERNELS[name], _gradients(name, vectors)

    def run(x: Tensor, weight: Any, bias: Any, cols: int, eps: float, residual: Any = None) -> Any:
        x = x.contiguous()
        out = empty_like(x)
        fused, has_weight, has_bias = residual is not None, weight is not None, bias is not None
        total = empty_like(x) if fused else out
        # A kernel never touches a tensor whose flag is off, so any may stand in for it.
        kernel(
            x, residual.contiguous() if fused else x, weight.contiguous() if has_weight else x,
            bias.contiguous() if has_bias else x, out, total,
            cols and x.numel() // cols, cols, eps, fused, has_weight, has_bias,
        )  # fmt: skip
        return (out, total) if fused else out

    def run_fused(x: Tensor, residual: Tensor, weight: Any, bias: Any, *scalars: Any) -> Any:
        return run(x, weight, bias, scalars[0], scalars[1], residual)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, weight, bias, ctx.cols, ctx.eps = inputs
        ctx.shapes = [None if each is None else each.shape for each in (weight, bias)]
        ctx.save_for_backward(output[1] if len(tensors) == 2 else tensors[0], weight)

    def backward(ctx: Any, grad: Tensor, *extra: Tensor) -> tuple[Any, ...]:
        grad_total = extra[0] if extra else None
        grad_x, sums = gradients(grad, grad_total, *ctx.saved_tensors, ctx.cols, ctx.eps)
        rest = [None if s is None else sums[i].view(s) for i, s in enumerate(ctx.shapes)]
        return *[grad_x] * (1 + len(extra)), *rest, None, None

    shared = "Tensor? weight, Tensor? bias, SymInt cols, float eps"
    fused_schema = f"(Tensor x, Tensor residual, {shared}) -> (Tensor, Tensor)"
    return (
        operator(name, f"(Tensor x, {shared}) -> Tensor", run, like, save, backward),
        operator(f"add_{name}", fused_schema, run_fused, _like_twice, save, backward),
    )


def _like_twice(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return like(x), like(x)


_rms_norm, _add_rms_norm = _operators("rms_norm", 1)
_layer_norm, _add_layer_norm = _operators("layer_norm", 2)


def _width(name: str, x: Tensor, normalized: Shape, weight: Any, bias: Any) -> int:
    """The number of elements that are normalized together, once the shapes are seen to agree."""
    shape = tuple(normalized) if isinstance(normalized, tuple | list) else (normalized,)
    if not shape or tuple(x.shape)[-len(shape) :] != shape:
        raise wrong_shape(name, "input", x, f"one that ends in normalized_shape, {shape}")
    if weight is not None and weight.shape != shape:
        raise wrong_shape(name, "weight", weight, shape)
    if bias is not None and bias.shape != shape:
        raise wrong_shape(name, "bias", bias, shape)
    return prod(shape)


def _autocast(function: Function, tensors: tuple[Any, ...], cols: int, eps: float) -> Any:
    """Mixed dtypes meet in fp32. As in PyTorch, the result stays so on a GPU and not on a CPU."""
    x = tensors[0]
    if not autocast_dtype(x) or all([t is None or t.dtype == x.dtype for t in tensors]):  # noqa: C419
        return function(*tensors, cols, eps)
    result = function(*cast(torch.float32, *tensors), cols, eps)
    return result.to(x.dtype) if x.is_cpu and isinstance(result, Tensor) else result


def rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    cols = _width("rms_norm", input, normalized_shape, weight, None)
    eps = _FLOAT32_EPS if eps is None else eps
    if autocasting():
        return _autocast(_rms_norm, (input, weight, None), cols, eps)
    return _rms_norm(input, weight, None, cols, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    cols = _width("layer_norm", input, normalized_shape, weight, bias)
    if autocasting():
        return _autocast(_layer_norm, (input, weight, bias), cols, eps)
    return _layer_norm(input, weight, bias, cols, eps)


def _fused(name: str, function: Function, tensors: tuple[Any, ...], shape: Shape, eps: Any) -> Any:
    x, residual, weight, bias = tensors
    cols = _width(name, x, shape, weight, bias)
    if residual.shape != x.shape:
        raise wrong_shape(name, "residual", residual, x.shape)
    if autocasting():
        return _autocast(function, tensors, cols, eps)
    return function(*tensors, cols, eps)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(input + residual, ...)`, and that sum."""
    tensors, eps = (input, residual, weight, None), _FLOAT32_EPS if eps is None else eps
    out, total = _fused("add_rms_norm", _add_rms_norm, tensors, normalized_shape, eps)
    return out, total


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(input + residual, ...)`, and that sum."""
    tensors = (input, residual, weight, bias)
    out, total = _fused("add_layer_norm", _add_layer_norm, tensors, normalized_shape, eps)
    return out, total
