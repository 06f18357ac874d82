"""Rope, the write to the cache and attention as one launch, for a step of `generate`."""

from torch import Tensor

from ._key_splits import can_split_by_block, merge_kernel, parts_for
from ._launches import Launch
from ._model_weights import Layer
from ._operator import KERNELS
from ._paged import Cache, Sequences, kernel_window

_kernel = KERNELS["step_attention"]


def step_attention_launches(
    layer: Layer, projected: Tensor, cache: Cache, sequences: Sequences, turns: Tensor, out: Tensor
) -> list[Launch] | None:
    """None if there are too many keys, for which the paged operators are faster.

    A row of `projected` has a sequence's new queries, keys and values, and `out` is (sequences,
    heads, dim). A page of the cache must be one block of the kernel.
    """
    (batch, heads, dim), (pages, page_size, key_heads, _) = out.shape, cache.keys.shape
    table, lengths, _ = sequences
    window, table_width = kernel_window(layer.window), table.shape[1]
    # A window may begin in the middle of a page, and the new key has a split of its own.
    splits = min(table_width, -(-window // page_size) + 1) + 1
    if not can_split_by_block(out.device, batch * key_heads, splits):
        return None
    parts = parts_for(out, batch * heads, splits)
    _, _, query_norm, key_norm, eps = layer.rotation
    norms = (out, out) if query_norm is None else (query_norm, key_norm)
    arguments = (
        projected, *cache, table, lengths, turns, *norms, parts,
        batch, key_heads, heads // key_heads, dim // 2, pages, cache.page_bits, table_width, window,
        splits, query_norm is not None, layer.attention_scale, eps, *cache.keys.stride()[:3],
    )  # fmt: skip
    merging = out, parts, batch * heads, dim, splits
    return [Launch(_kernel, arguments), Launch(merge_kernel, merging)]
