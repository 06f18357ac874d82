"""A decoder's layers, over tokens of several sequences that are packed without padding."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._attention import is_hopper
from ._decode_linear import MOST_ROWS, Norm, linear_launches
from ._elementwise import geglu, swiglu
from ._launches import Launch, run
from ._model_weights import Layer, Weights
from ._norms import rms_norm
from ._paged import Cache, Sequences, attention_launches, rope_launch
from ._step_attention import step_attention_launches

# Up to so many multiplications, a Hopper GPU runs a layer faster than PyTorch can launch it.
_LAUNCH_BOUND = 10**11


class Placement(NamedTuple):
    """Each token's sequence, its position in that, and its slot in the cache."""

    sequences: Sequences
    positions: Tensor
    slots: Tensor
    turns: Tensor | None = None
    """In a step, rope's factors for each sequence."""


def _attention_launches(
    layer: Layer,
    cache: Cache,
    placement: Placement,
    heads: Sequence[Tensor],
    rotated: Tensor,
    out: Tensor,
) -> list[Launch]:
    """`heads` are the queries, keys and values, each (tokens, heads, dim)."""
    sequences, positions, slots, _ = placement
    return [
        rope_launch(heads, cache, positions, slots, layer.rotation, rotated),
        *attention_launches(rotated, cache, sequences, out, layer.attention_scale, layer.window),
    ]


def fused_launches(
    weights: Weights, caches: Sequence[Cache], placement: Placement, hidden: Tensor
) -> Iterator[Launch]:
    """The launches that take the rows of `hidden` through all the layers, in place."""
    rows, dim, (sequences, _, _, turns) = len(hidden), weights.head_dim, placement
    counts = [weights.heads, weights.key_heads, weights.key_heads]
    joint = hidden.new_empty(rows, sum(counts), dim)
    heads = joint.split_with_sizes(counts, dim=1)
    rotated, attended = (
        hidden.new_empty(rows, counts[0], dim),
        hidden.new_empty(rows, counts[0], dim),
    )
    attended_rows, gated = attended.flatten(1), hidden.new_empty(rows, weights.intermediate_size)
    linear = functools.partial(linear_launches, normed=torch.empty_like(hidden), settled=True)
    for layer, cache in zip(weights.layers, caches, strict=True):
        projections, mlp = [layer.query, layer.key, layer.value], [layer.gate, layer.up]
        yield from linear(hidden, projections, joint, layer.attention_norm)
        fused = None
        if turns is not None:
            fused = step_attention_launches(layer, joint, cache, sequences, turns, attended)
        yield from fused or _attention_launches(layer, cache, placement, heads, rotated, attended)
        yield from linear(attended_rows, [layer.output], hidden, residual=hidden)
        yield from linear(hidden, mlp, gated, layer.mlp_norm, activation=layer.activation)
        yield from linear(gated, [layer.down], hidden, residual=hidden)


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


def _fused_is_faster(weights: Weights, hidden: Tensor) -> bool:
    """Whether our products beat PyTorch's for these rows."""
    rows, width = hidden.shape
    if rows <= MOST_ROWS:
        return True
    if hidden.element_size() != 2:
        return False
    if hidden.is_cpu:
        return _cpu_lacks_narrow_products()
    attention = 2 * (weights.heads + weights.key_heads) * weights.head_dim
    products = rows * width * (attention + 3 * weights.intermediate_size)
    return is_hopper(hidden.device) and products <= _LAUNCH_BOUND


def run_layers(
    weights: Weights, caches: Sequence[Cache], placement: Placement, hidden: Tensor
) -> None:
    """Take any number of rows of `hidden` through all the layers, in place."""
    rows, heads, dim = len(hidden), weights.heads, weights.head_dim
    if _fused_is_faster(weights, hidden):
        run(fused_launches(weights, caches, placement, hidden))
        return
    rotated, attended = hidden.new_empty(rows, heads, dim), hidden.new_empty(rows, heads * dim)
    for layer, cache in zip(weights.layers, caches, strict=True):
        x = _normalised(hidden, layer.attention_norm)
        projections = layer.query, layer.key, layer.value
        projected = [F.linear(x, *linear).view(rows, -1, dim) for linear in projections]
        run(_attention_launches(layer, cache, placement, projected, rotated, attended))
        hidden += F.linear(attended, *layer.output)
        x = _normalised(hidden, layer.mlp_norm)
        gated = _gate(F.linear(x, *layer.gate), F.linear(x, *layer.up), layer.activation)
        hidden += F.linear(gated, *layer.down)
