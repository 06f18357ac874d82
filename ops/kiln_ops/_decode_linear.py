"""Linear layers for a few rows, fused with the norm before and the gate or residual after."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ._launches import Launch, run
from ._operator import KERNELS, operator, wrong_shape

_kernel, _norm_kernel = KERNELS["decode_linear"], KERNELS["rms_norm"]
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3}
MOST_ROWS = 32
"""More rows are computed correctly, but PyTorch's product is then often faster."""
_MOST_WEIGHTS = 3
_MOST_DEPTH = 2**24  # Offsets within a tile have 32 bits.


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    eps: float


def _fuses_norm(x: Tensor) -> bool:
    """Each program of the product normalizes all the rows, which is free only for one on a GPU."""
    return x.shape[0] <= 1 and not x.is_cpu


def linear_launches(
    x: Tensor,
    linears: Sequence[Linear],
    out: Tensor,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    *,
    normed: Tensor | None = None,
    settled: bool = False,
) -> list[Launch]:
    """`x` is (rows, depth). With an `activation`, `linears` are a gate and what it multiplies.

    `normed` is room for a copy of `x`. The weights are `settled` if no kernel that may still be
    running writes them.
    """
    (rows, depth), launches = x.shape, []
    if norm and not _fuses_norm(x):
        normed = torch.empty_like(x) if normed is None else normed
        tensors = x, x, norm.weight, x, normed, normed
        launches.append(Launch(_norm_kernel, (*tensors, rows, depth, norm.eps, 0.0, 0, 1, 0)))
        x, norm = normed, None
    unused = _MOST_WEIGHTS - len(linears)
    weights = [linear.weight for linear in linears]
    sizes = [weight.shape[0] for weight in weights] + [0] * unused
    if activation:
        sizes[1] = 0
    # A kernel takes no None, so `x` stands in for each tensor that its flag turns off.
    biases = [x if linear.bias is None else linear.bias for linear in linears]
    bias_bits = sum((linear.bias is not None) << i for i, linear in enumerate(linears))
    arguments = (
        x, norm.weight if norm else x, *weights, *[x] * unused, *biases, *[x] * unused,
        x if residual is None else residual, out, rows, depth, *sizes, norm is not None, bias_bits,
        ACTIVATIONS[activation] if activation else 0, residual is not None, settled,
        norm.eps if norm else 0.0,
    )  # fmt: skip
    return [*launches, Launch(_kernel, arguments)]


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _fake(
    x: Tensor,
    weight0: Tensor,
    weight1: Tensor | None,
    weight2: Tensor | None,
    *rest: object,
) -> Tensor:
    gated = rest[-1] is not None
    weights = [weight0] if gated else [weight0, weight1, weight2]
    width = sum(weight.shape[0] for weight in weights if weight is not None)
    return x.new_empty((*x.shape[:-1], width))


def _run(
    x: Tensor, weight0: Tensor, weight1: Tensor | None, weight2: Tensor | None,
    bias0: Tensor | None, bias1: Tensor | None, bias2: Tensor | None,
    norm_weight: Tensor | None, residual: Tensor | None, eps: float, activation: str | None,
) -> Tensor:  # fmt: skip
    out = _fake(x, weight0, weight1, weight2, activation)
    pairs = (weight0, bias0), (weight1, bias1), (weight2, bias2)
    linears = [
        Linear(weight.contiguous(), _dense(bias)) for weight, bias in pairs if weight is not None
    ]
    norm = None if norm_weight is None else Norm(norm_weight.contiguous(), eps)
    rows = x.contiguous().view(prod(x.shape[:-1]), x.shape[-1])
    run(linear_launches(rows, linears, out, norm, _dense(residual), activation))
    return out


_decode_linear = operator(
    "decode_linear",
    "(Tensor x, Tensor weight0, Tensor? weight1, Tensor? weight2, Tensor? bias0, Tensor? bias1, "
    "Tensor? bias2, Tensor? norm_weight, Tensor? residual, float eps, str? activation) -> Tensor",
    _run,
    _fake,
)


def _apply(
    name: str,
    x: Tensor,
    linears: Sequence[Linear],
    norm_weight: Tensor | None,
    residual: Tensor | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    if not x.ndim or not 0 < x.shape[-1] <= _MOST_DEPTH:
        raise wrong_shape(name, "input", x, f"(..., 1 to {_MOST_DEPTH})")
    depth = x.shape[-1]
    for weight, bias in linears:
        if weight.ndim != 2 or weight.shape[1] != depth:
            raise wrong_shape(name, "a weight", weight, f"(outputs, {depth})")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise wrong_shape(name, "a bias", bias, weight.shape[:1])
    if norm_weight is not None and norm_weight.shape != (depth,):
        raise wrong_shape(name, "norm_weight", norm_weight, (depth,))
    if residual is not None:
        shape = (*x.shape[:-1], sum(linear.weight.shape[0] for linear in linears))
        if residual.shape != shape:
            raise wrong_shape(name, "residual", residual, shape)
    unused = [None] * (_MOST_WEIGHTS - len(linears))
    weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
    return _decode_linear(
        x, *weights, *unused, *biases, *unused, norm_weight, residual, eps, activation
    )


def decode_linear(
    input: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear(rms_norm(input, norm_weight, eps), weight, bias) + residual`, for up to 32 rows.

    Without `norm_weight` there is no norm. `weight` and `bias` may be lists of up to three, such as
    those of queries, keys and values; the results are then joined along the last axis.
    """
    weights = [weight] if isinstance(weight, torch.Tensor) else weight
    biases = [bias] if isinstance(bias, torch.Tensor) else bias or [None] * len(weights)
    if not 0 < len(weights) <= _MOST_WEIGHTS or len(biases) != len(weights):
        raise ValueError(
            f"decode_linear takes 1 to {_MOST_WEIGHTS} weights and a bias or None for each, not "
            f"{len(weights)} weights and {len(biases)} biases"
        )
    linears = [Linear(weights[i], biases[i]) for i in range(len(weights))]
    return _apply("decode_linear", input, linears, norm_weight, residual, eps, None)


def decode_gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
) -> Tensor:
    """`activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)`.

    `x` is `input`, of up to 32 rows, after an RMS norm if `norm_weight` is given. The activation is
    "silu", "gelu" or "gelu_tanh".
    """
    name = "decode_gated_linear"
    if activation not in ACTIVATIONS:
        raise ValueError(f"{name}: activation is one of {list(ACTIVATIONS)}, not {activation!r}")
    if up_weight.shape != gate_weight.shape:
        raise wrong_shape(name, "up_weight", up_weight, gate_weight.shape)
    linears = [Linear(gate_weight, gate_bias), Linear(up_weight, up_bias)]
    return _apply(name, input, linears, norm_weight, None, eps, activation)
