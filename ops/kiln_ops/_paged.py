"""A cache of keys and values in pages: rope fused with the write to it, and attention over it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._attention import MAX_DIM
from ._key_splits import count_splits, merge_kernel, parts_for
from ._launches import Launch, run
from ._operator import KERNELS, like, operator, wrong_shape

_attention_kernel, _rope_kernel = KERNELS["paged_attention"], KERNELS["rope_and_cache"]
_MOST_POSITIONS = 2**29  # The kernels add and subtract positions in 32 bits.
_NO_WINDOW = 2 * _MOST_POSITIONS
_FEW_QUERIES = 16  # Up to so many for each sequence, the keys are split among programs.


class Cache(NamedTuple):
    """Both are (pages, page size, heads, dim), with the same strides."""

    keys: Tensor
    values: Tensor

    @property
    def page_bits(self) -> int:
        return int(self.keys.shape[1]).bit_length() - 1


class Sequences(NamedTuple):
    """Which tokens belong to which sequence, and where each sequence's keys are."""

    page_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None = None


class Rotation(NamedTuple):
    inv_freq: Tensor
    scale: float
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float


def kernel_window(window: int | None) -> int:
    """A window as the kernels take it: always a number, and within 32 bits."""
    return min(window or _NO_WINDOW, _NO_WINDOW)


def attention_launches(
    query: Tensor, cache: Cache, sequences: Sequences, out: Tensor, scale: float, window: int | None
) -> list[Launch]:
    tokens, heads, dim = query.shape
    pages, page_size, key_heads, _ = cache.keys.shape
    table, lengths, starts = sequences
    batch, table_width = table.shape
    window = kernel_window(window)
    splits = 1
    if tokens <= _FEW_QUERIES * batch:
        most_keys = min(table_width * page_size, window)
        splits = count_splits(query.device, batch * key_heads, most_keys, paged=True)
    parts = parts_for(query, tokens * heads, splits)
    if starts is not None and splits > 1:
        parts.zero_()  # A token may belong to no sequence.
    arguments = (
        query, *cache, table, lengths, lengths if starts is None else starts, out, parts,
        batch, tokens, key_heads, heads // key_heads, dim, pages, cache.page_bits, table_width,
        starts is not None, window, splits, scale, query.stride(0), *cache.keys.stride()[:3],
    )  # fmt: skip
    launches = [Launch(_attention_kernel, arguments)]
    if splits > 1:
        launches.append(Launch(merge_kernel, (out, parts, tokens * heads, dim, splits)))
    return launches


def rope_launch(
    heads: Sequence[Tensor],
    cache: Cache,
    positions: Tensor,
    slots: Tensor,
    rotation: Rotation,
    out: Tensor,
) -> Launch:
    """`heads` are the queries, keys and values, and `out` gets the rotated queries."""
    query, key, value = heads
    tokens, query_heads, dim = query.shape
    inv_freq, scale, query_norm, key_norm, eps = rotation
    arguments = (
        *heads, *cache, positions, slots, inv_freq,
        out if query_norm is None else query_norm, out if key_norm is None else key_norm, out,
        tokens, query_heads, key.shape[1], dim // 2, cache.keys.shape[0], cache.page_bits,
        query_norm is not None, key_norm is not None, scale, eps,
        query.stride(0), key.stride(0), value.stride(0), *cache.keys.stride()[:3],
    )  # fmt: skip
    return Launch(_rope_kernel, arguments)


def _dense_heads(x: Tensor) -> Tensor:
    """Tokens may be any distance apart, as in a slice of a joint projection."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def _run_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor,
    starts: Tensor | None, scale: float, window: int | None,
) -> Tensor:  # fmt: skip
    out = like(query)
    if starts is not None:
        starts = starts.contiguous()
        out.zero_()  # A token may belong to no sequence.
    sequences = Sequences(table.contiguous(), lengths.contiguous(), starts)
    run(attention_launches(_dense_heads(query), Cache(keys, values), sequences, out, scale, window))
    return out


def _run_rope(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor,
    positions: Tensor, slots: Tensor, inv_freq: Tensor,
    query_norm: Tensor | None, key_norm: Tensor | None, scale: float, eps: float,
) -> Tensor:  # fmt: skip
    out, heads = like(query), (_dense_heads(query), _dense_heads(key), _dense_heads(value))
    query_norm = None if query_norm is None else query_norm.contiguous()
    key_norm = None if key_norm is None else key_norm.contiguous()
    rotation = Rotation(inv_freq.contiguous(), scale, query_norm, key_norm, eps)
    positions, slots = positions.contiguous(), slots.contiguous()
    run([rope_launch(heads, Cache(keys, values), positions, slots, rotation, out)])
    return out


_attention = operator(
    "paged_attention",
    "(Tensor query, Tensor key_cache, Tensor value_cache, Tensor page_table, Tensor lengths, "
    "Tensor? query_starts, float scale, int? window) -> Tensor",
    _run_attention,
    like,
)
_rope = operator(
    "rope_and_cache",
    "(Tensor query, Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor positions, Tensor slots, Tensor inv_freq, Tensor? query_norm, Tensor? key_norm, "
    "float scale, float eps) -> Tensor",
    _run_rope,
    like,
)


def _check_cache(name: str, query: Tensor, keys: Tensor, values: Tensor) -> None:
    if query.ndim != 3:
        raise wrong_shape(name, "query", query, "(tokens, heads, dim)")
    dim = query.shape[2]
    if keys.ndim != 4 or keys.shape[3] != dim or not keys.shape[2]:
        raise wrong_shape(name, "key_cache", keys, f"(pages, page size, heads, {dim})")
    if values.shape != keys.shape:
        raise wrong_shape(name, "value_cache", values, keys.shape)
    if keys.stride() != values.stride() or (keys.stride(3) != 1 and dim > 1):
        raise ValueError(
            f"{name}: the caches must have equal strides and a contiguous last axis, not the "
            f"strides {keys.stride()} and {values.stride()}"
        )
    page_size = keys.shape[1]
    if not 0 < page_size <= _MOST_POSITIONS or page_size & (page_size - 1):
        raise NotImplementedError(f"{name}: the page size must be a power of two, not {page_size}")
    if dim > MAX_DIM:
        raise NotImplementedError(f"{name}: the head size is at most {MAX_DIM}, not {dim}")


def _indices(name: str, argument: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An int64 that does not fit in int32 saturates, so that it cannot wrap to a valid value."""
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name}: {argument} must hold int32 or int64, not {tensor.dtype}")
    if tensor.dtype == dtype:
        return tensor
    return (tensor.clamp(-1, 2**31 - 1) if dtype == torch.int32 else tensor).to(dtype)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """Causal attention of each sequence's last tokens over its keys and values in a paged cache.

    `query` is (tokens, heads, dim) and the caches are (pages, page size, key heads, dim). Row i of
    `page_table` lists the pages of sequence i, and `lengths[i]` counts its keys, with those of its
    queries. Its queries are `query[query_starts[i]:query_starts[i + 1]]`, or without `query_starts`
    just `query[i]`. With a `window`, a query sees that many keys at most, its own among them.

    A query that would see a key outside the table, or in a page outside the cache, gives NaN.
    """
    name = "paged_attention"
    _check_cache(name, query, key_cache, value_cache)
    tokens, heads, dim = query.shape
    _, page_size, key_heads, _ = key_cache.shape
    if heads % key_heads:
        raise ValueError(f"{name}: {heads} heads cannot share {key_heads} heads of keys")
    if page_table.ndim != 2:
        raise wrong_shape(name, "page_table", page_table, "(sequences, pages of each)")
    batch, table_width = page_table.shape
    if lengths.shape != (batch,):
        raise wrong_shape(name, "lengths", lengths, (batch,))
    if query_starts is None and tokens != batch:
        raise ValueError(f"{name}: {tokens} queries for {batch} sequences need query_starts")
    if query_starts is not None:
        if query_starts.shape != (batch + 1,) or (tokens and not batch):
            raise wrong_shape(name, "query_starts", query_starts, (max(batch, 1) + 1,))
        query_starts = _indices(name, "query_starts", query_starts, torch.int32)
    if max(table_width * page_size, tokens * heads) > _MOST_POSITIONS:
        raise NotImplementedError(
            f"{name}: a sequence's keys, and tokens times heads, are at most {_MOST_POSITIONS}"
        )
    if window is not None and window < 1:
        raise ValueError(f"{name}: window is None or at least 1, not {window}")
    page_table = _indices(name, "page_table", page_table, torch.int32)
    lengths = _indices(name, "lengths", lengths, torch.int32)
    if scale is None:
        scale = max(dim, 1) ** -0.5
    return _attention(
        query, key_cache, value_cache, page_table, lengths, query_starts, scale, window
    )


def rope_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    inv_freq: Tensor,
    *,
    scale: float = 1.0,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """Rotate queries and keys, write the keys and values to the caches, and return the queries.

    `query`, `key` and `value` are (tokens, heads, dim), and the caches are as in `paged_attention`.
    Token i is rotated by the angles `positions[i] * inv_freq`, as `apply_rope` does it, multiplied
    by `scale`, and written to `slots[i]`, which is page * page size + offset. A slot outside the
    cache, such as -1, is not written. `query_norm` and `key_norm` are the weights of an RMS norm
    that is first applied to each head, as in Qwen3.
    """
    name = "rope_and_cache"
    _check_cache(name, query, key_cache, value_cache)
    tokens, _, dim = query.shape
    if dim % 2:
        raise ValueError(f"{name}: the head size must be even, not {dim}")
    key_shape = (tokens, key_cache.shape[2], dim)
    for argument, tensor, shape in (
        ("key", key, key_shape),
        ("value", value, key_shape),
        ("positions", positions, (tokens,)),
        ("slots", slots, (tokens,)),
        ("inv_freq", inv_freq, (dim // 2,)),
        ("query_norm", query_norm, (dim,)),
        ("key_norm", key_norm, (dim,)),
    ):
        if tensor is not None and tensor.shape != shape:
            raise wrong_shape(name, argument, tensor, shape)
    positions = _indices(name, "positions", positions, torch.int64)
    slots = _indices(name, "slots", slots, torch.int64)
    return _rope(
        query, key, value, key_cache, value_cache, positions, slots, inv_freq.float(),
        query_norm, key_norm, scale, eps,
    )  # fmt: skip
