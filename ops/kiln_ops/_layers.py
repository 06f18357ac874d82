"""A decoder's layers, over tokens of several sequences that are packed without padding."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._decode_linear import MOST_ROWS, Norm, linear_launches
from ._elementwise import geglu, swiglu
from ._launches import Launch, run
from ._model_weights import Layer, Weights
from ._norms import rms_norm
from ._paged import Cache, Sequences, attention_launches, rope_launch


class Placement(NamedTuple):
    """Each token's sequence, its position in that, and its slot in the cache."""

    sequences: Sequences
    positions: Tensor
    slots: Tensor


def _attention_launches(
    layer: Layer,
    cache: Cache,
    placement: Placement,
    projected: Sequence[Tensor],
    rotated: Tensor,
    out: Tensor,
) -> list[Launch]:
    query, key, value = (x.unflatten(1, (-1, rotated.shape[2])) for x in projected)
    sequences, positions, slots = placement
    return [
        rope_launch((query, key, value), cache, positions, slots, layer.rotation, rotated),
        *attention_launches(rotated, cache, sequences, out, layer.attention_scale, layer.window),
    ]


def fused_launches(
    weights: Weights, caches: Sequence[Cache], placement: Placement, hidden: Tensor
) -> list[Launch]:
    """The launches that take the rows of `hidden` through all the layers, in place."""
    rows, dim = len(hidden), weights.head_dim
    widths = [weights.heads * dim, weights.key_heads * dim, weights.key_heads * dim]
    joint = hidden.new_empty(rows, sum(widths))
    projected = joint.split(widths, dim=1)
    rotated, attended = (
        hidden.new_empty(rows, weights.heads, dim),
        hidden.new_empty(rows, widths[0]),
    )
    gated = hidden.new_empty(rows, weights.intermediate_size)
    linear = functools.partial(linear_launches, normed=torch.empty_like(hidden), settled=True)
    launches = []
    for layer, cache in zip(weights.layers, caches, strict=True):
        projections, mlp = [layer.query, layer.key, layer.value], [layer.gate, layer.up]
        launches += [
            *linear(hidden, projections, joint, layer.attention_norm),
            *_attention_launches(layer, cache, placement, projected, rotated, attended),
            *linear(attended, [layer.output], hidden, residual=hidden),
            *linear(hidden, mlp, gated, layer.mlp_norm, activation=layer.activation),
            *linear(gated, [layer.down], hidden, residual=hidden),
        ]
    return launches


def _normalised(hidden: Tensor, norm: Norm) -> Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.eps)


def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return swiglu(gate, up)
    return geglu(gate, up, "tanh" if activation == "gelu_tanh" else "none")


@functools.cache
def _cpu_lacks_narrow_products() -> bool:
    """Whether PyTorch has to emulate 16-bit products here, which our kernel does faster."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return features.get("architecture") == "x86_64" and not features.get("avx512_bf16")


def run_layers(
    weights: Weights, caches: Sequence[Cache], placement: Placement, hidden: Tensor
) -> None:
    """Take any number of rows of `hidden` through all the layers, in place."""
    rows, heads, dim = len(hidden), weights.heads, weights.head_dim
    narrow_on_cpu = hidden.is_cpu and hidden.element_size() == 2
    if rows <= MOST_ROWS or (narrow_on_cpu and _cpu_lacks_narrow_products()):
        run(fused_launches(weights, caches, placement, hidden))
        return
    rotated, attended = hidden.new_empty(rows, heads, dim), hidden.new_empty(rows, heads * dim)
    for layer, cache in zip(weights.layers, caches, strict=True):
        x = _normalised(hidden, layer.attention_norm)
        projected = [F.linear(x, *linear) for linear in (layer.query, layer.key, layer.value)]
        run(_attention_launches(layer, cache, placement, projected, rotated, attended))
        hidden += F.linear(attended, *layer.output)
        x = _normalised(hidden, layer.mlp_norm)
        gated = _gate(F.linear(x, *layer.gate), F.linear(x, *layer.up), layer.activation)
        hidden += F.linear(gated, *layer.down)
