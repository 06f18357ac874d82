"""RMS norm and layer norm, each also with a residual added first."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, empty_like, float32, is_grad_enabled

from ._operator import (
    KERNELS,
    PLAIN,
    REFUSALS,
    Context,
    Function,
    Gradients,
    autocast_dtype,
    autocasting,
    cast,
    like,
    operator,
    units,
    watched,
    wrong_shape,
)
from ._sharded import is_sharded, on_shards

Shape = int | Sequence[int]
Pair = tuple[Tensor, Tensor]

# pyproject.toml's variants and extents check these. They are the widest row whose backward is one
# pass on every device, the most programs that the backward runs on one processor and the columns
# that those hold between them, and the floats before the shares in `partials`.
_ONE_PASS, _MOST_PER_UNIT, _COLUMNS_PER_UNIT, _HEADER = 8192, 12, 10240, 8
# On a GPU, aligned rows may be this wide.
_ONE_PASS_ALIGNED = {"rms_norm": 20480, "layer_norm": 12288}
# Up to so many rows, one program takes all the rows of some columns, and there is one share.
_FEW_ROWS = 32
_FLOAT32_EPS = torch.finfo(float32).eps
_sum_partials = KERNELS["sum_partials"]
_rms_kernel, _layer_kernel = KERNELS["rms_norm"], KERNELS["layer_norm"]


def _gradients(name: str, vectors: int) -> Function:
    """The operator that gives the input's gradient, and those of the `vectors` in one tensor.

    That tensor is empty unless a parameter `learns`.
    """
    kernel, statistics_kernel = KERNELS[f"{name}_backward"], KERNELS[f"{name}_statistics"]

    def fake(
        grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor | None,
        cols: int, eps: float, offset: float, learns: bool,
    ) -> Pair:  # fmt: skip
        return like(x), x.new_empty((vectors if learns else 0, cols))

    def run(
        grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor | None,
        cols: int, eps: float, offset: float, learns: bool,
    ) -> Pair:  # fmt: skip
        grad_x, sums = fake(grad, grad_total, x, weight, cols, eps, offset, learns)
        if not x.numel():
            return grad_x, sums.zero_()
        grad, x, rows = grad.contiguous(), x.contiguous(), x.numel() // cols
        fused, has_weight = grad_total is not None, weight is not None
        grad_total = x if grad_total is None else grad_total.contiguous()
        weight = x if weight is None else weight.contiguous()
        processors, wide, shares = units(x.device), True, 1
        if rows > _FEW_ROWS:
            wide = cols > (_ONE_PASS if x.is_cpu or cols % 8 else _ONE_PASS_ALIGNED[name])
            shares = min(rows + 7, processors * min(_MOST_PER_UNIT, -(-_COLUMNS_PER_UNIT // cols)))
            if wide:
                shares = min(shares, max(8, processors * _ONE_PASS // cols))
        statistics = partials = x.new_empty(_HEADER + shares * sums.numel(), dtype=float32)
        if wide:
            statistics = partials.new_empty(4 * rows)
            statistics_kernel(grad, x, weight, statistics, rows, cols, eps, offset, has_weight)
        kernel(
            grad, grad_total, x, weight, statistics, grad_x, partials, sums,
            rows, cols, eps, offset, fused, has_weight, learns, wide, processors, shares,
        )  # fmt: skip
        if learns and shares > 1:
            _sum_partials(partials, sums, vectors * cols, shares)
        return grad_x, sums

    schema = (
        "(Tensor grad, Tensor? grad_total, Tensor x, Tensor? weight, SymInt cols, float eps,"
        " float offset, bool learns) -> (Tensor, Tensor)"
    )
    return operator(f"{name}_backward", schema, run, fake)


def _operators(name: str, vectors: int) -> tuple[Function, Function]:
    """The plain operator and the fused one."""
    kernel, gradients = KERNELS[name], _gradients(name, vectors)

    def run(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, cols: int, eps: float, offset: float,
        residual: Tensor | None = None,
    ) -> Tensor | Pair:  # fmt: skip
        x = x.contiguous()
        out = empty_like(x)
        total = out if residual is None else empty_like(x)
        # A kernel never touches a tensor whose flag is off, so any may stand in for it.
        kernel(
            x, x if residual is None else residual.contiguous(),
            x if weight is None else weight.contiguous(), x if bias is None else bias.contiguous(),
            out, total, cols and x.numel() // cols, cols, eps, offset,
            residual is not None, weight is not None, bias is not None,
        )  # fmt: skip
        return out if residual is None else (out, total)

    def run_fused(
        x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None,
        cols: int, eps: float, offset: float,
    ) -> Tensor | Pair:  # fmt: skip
        return run(x, weight, bias, cols, eps, offset, residual)

    def save(ctx: Context, inputs: tuple[Tensor, ...], output: Tensor | Pair) -> None:
        *tensors, weight, bias, cols, eps, offset = inputs
        shapes = [p.shape if p is not None and p.requires_grad else None for p in (weight, bias)]
        ctx.settings = shapes, cols, eps, offset
        ctx.save_for_backward(output[1] if len(tensors) == 2 else tensors[0], weight)

    def backward(ctx: Context, grad: Tensor, grad_total: Tensor | None = None) -> Gradients:
        shapes, *scalars = ctx.settings
        learns = any(shape is not None for shape in shapes)
        grad_x, sums = gradients(grad, grad_total, *ctx.saved_tensors, *scalars, learns)
        for_inputs = (grad_x,) if grad_total is None else (grad_x, grad_x)
        for_parameters = [None if s is None else sums[i].view(s) for i, s in enumerate(shapes)]
        return *for_inputs, *for_parameters, None, None, None

    shared = "Tensor? weight, Tensor? bias, SymInt cols, float eps, float offset"
    fused_schema = f"(Tensor x, Tensor residual, {shared}) -> (Tensor, Tensor)"
    return (
        operator(name, f"(Tensor x, {shared}) -> Tensor", run, like, save, backward),
        operator(f"add_{name}", fused_schema, run_fused, _like_twice, save, backward),
    )


def _like_twice(x: Tensor, *_: object) -> Pair:
    return like(x), like(x)


_rms_norm, _add_rms_norm = _operators("rms_norm", 1)
_layer_norm, _add_layer_norm = _operators("layer_norm", 2)
_OPERATORS = {
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": _layer_norm,
    "add_layer_norm": _add_layer_norm,
}


def normalize(
    name: str, inputs: tuple[Tensor, ...], normalized_shape: Shape, weight: Tensor | None,
    bias: Tensor | None, eps: float, offset: float = 0.0,
) -> Tensor:  # fmt: skip
    """Check the shapes and call an operator. An RMS norm multiplies by `weight + offset`."""
    x, function = inputs[0], _OPERATORS[name]
    is_sequence = isinstance(normalized_shape, tuple | list)
    shape = tuple(normalized_shape) if is_sequence else (normalized_shape,)  # type: ignore[arg-type]
    if not shape or tuple(x.shape)[-len(shape) :] != shape:
        raise wrong_shape(name, "input", x, f"one that ends in normalized_shape, {shape}")
    if weight is not None and weight.shape != shape:
        raise wrong_shape(name, "weight", weight, shape)
    if bias is not None and bias.shape != shape:
        raise wrong_shape(name, "bias", bias, shape)
    if len(inputs) == 2 and inputs[1].shape != x.shape:
        raise wrong_shape(name, "residual", inputs[1], x.shape)

    def compute(*tensors: Tensor | None) -> Tensor:
        mixed = autocasting() and any([t is not None and t.dtype != x.dtype for t in tensors])  # noqa: C419
        if not (mixed and autocast_dtype(x)):
            return function(*tensors, prod(shape), eps, offset)
        # Mixed dtypes meet in fp32. As in PyTorch, the result stays so on a GPU and not on a CPU.
        result = function(*cast(float32, *tensors), prod(shape), eps, offset)
        return result.to(x.dtype) if x.is_cpu and len(inputs) == 1 else result

    if is_sharded(x):
        return on_shards(compute, inputs, (weight, bias), len(shape))
    return compute(*inputs, weight, bias)


def _directly(
    kernel: Function, x: Tensor, shape: Shape, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor | None:
    """The commonest call of inference, or None. On a small tensor, each step in Python shows."""
    other = weight if bias is None else bias
    plain = type(x) is Tensor and type(weight) in PLAIN and type(other) in PLAIN
    if not plain or watched():
        return None
    if (x.requires_grad or weight.requires_grad or other.requires_grad) and is_grad_enabled():
        return None
    sizes = x.shape
    if not (sizes and shape == weight.shape == other.shape == (sizes[-1],) and sizes[-1]):
        return None
    out, cols = empty_like(x), sizes[-1]
    try:
        kernel(
            x, x, weight, other, out, out, x.numel() // cols, cols, eps, 0.0,
            False, True, bias is not None,
        )  # fmt: skip
    except REFUSALS:
        return None  # The general way serves views and mixed dtypes, and raises again for the rest.
    return out


def rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `torch.nn.functional.rms_norm`."""
    eps = _FLOAT32_EPS if eps is None else eps
    out = _directly(_rms_kernel, input, normalized_shape, weight, None, eps)
    if out is None:
        out = normalize("rms_norm", (input,), normalized_shape, weight, None, eps)
    return out


def layer_norm(
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    out = _directly(_layer_kernel, input, normalized_shape, weight, bias, eps)
    if out is None:
        out = normalize("layer_norm", (input,), normalized_shape, weight, bias, eps)
    return out


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Pair:
    """`rms_norm(input + residual, ...)`, and that sum."""
    eps = _FLOAT32_EPS if eps is None else eps
    out, total = normalize("add_rms_norm", (input, residual), normalized_shape, weight, None, eps)
    return out, total


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Pair:
    """`layer_norm(input + residual, ...)`, and that sum."""
    out, total = normalize("add_layer_norm", (input, residual), normalized_shape, weight, bias, eps)
    return out, total
