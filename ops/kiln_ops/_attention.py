"""Scaled dot-product attention, forward only."""

import functools
from math import prod

import torch
from torch import Tensor

from ._key_splits import count_splits, merge_kernel, parts_for
from ._operator import KERNELS, autocast_dtype, autocasting, cast, like, operator, wrong_shape

_NAME = "scaled_dot_product_attention"
MAX_DIM = 128
# Up to this many queries, encoding four descriptors takes longer than the copy engine saves.
_FEW = 16
_kernel, _tma_kernel = KERNELS["attention"], KERNELS["attention_tma"]


@functools.cache
def is_hopper(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and not torch.version.hip
    return bool(on_nvidia and torch.cuda.get_device_capability(device) == (9, 0))


def _as_heads(x: Tensor) -> Tensor:
    """(batch, heads, length, dim), with the last axis contiguous."""
    if x.ndim != 4:
        x = x.reshape(prod(x.shape[:-3]), prod(x.shape[-3:-2]), *x.shape[-2:])
    return x if x.stride(3) == 1 else x.contiguous()


def _describable(*tensors: Tensor) -> bool:
    """Whether the copy engine can address these 16-bit tensors."""
    for x in tensors:
        batch, head, row, _ = x.stride()
        if x.data_ptr() % 16 or (batch | head | row) % 8 or not (batch and head and row):
            return False
    return True


def _run(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor:
    result = like(query)
    q, k, v, out = _as_heads(query), _as_heads(key), _as_heads(value), _as_heads(result)
    if scale < 0:  # The kernel scales a block's largest score, which must stay the largest.
        q, scale = -q, -scale
    batch, heads, queries, dim = q.shape
    _, key_heads, keys, _ = k.shape
    group = heads // max(key_heads, 1)
    few = queries <= _FEW
    if queries == 1 and group > 1 and not causal:
        # In decoding, the heads that share their keys make one tile, so those are read once.
        q, out = q.view(batch, key_heads, group, dim), out.view(batch, key_heads, group, dim)
        heads, queries, group = key_heads, group, 1
    sizes = heads, group, queries, keys, dim, scale, causal
    splits = count_splits(q.device, batch * heads, keys) if few and not causal else 1
    large = queries > _FEW and keys and q.element_size() == 2 and is_hopper(q.device)
    if large and splits == 1 and _describable(q, k, v, out):
        _tma_kernel(q, k, v, out, batch, *sizes)
        return result
    rows, strides = batch * heads * queries, (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3])
    parts = parts_for(q, rows, splits)
    _kernel(q, k, v, out, parts, batch, *sizes, splits, *strides)
    if splits > 1:
        merge_kernel(out, parts, rows, dim, splits)
    return result


_attention = operator(
    _NAME,
    "(Tensor query, Tensor key, Tensor value, float scale, bool causal) -> Tensor",
    _run,
    like,
)


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    ours, theirs = tuple(query.shape), tuple(key.shape)
    if len(ours) < 2:
        raise wrong_shape(_NAME, "query", query, "(..., length, dim)")
    if len(theirs) != len(ours) or theirs[:-3] != ours[:-3] or theirs[-1] != ours[-1]:
        raise wrong_shape(_NAME, "key", key, f"one with the batch and head size of {ours}")
    if value.shape != theirs:
        raise wrong_shape(_NAME, "value", value, theirs)
    if len(ours) > 2 and ours[-3] != theirs[-3]:
        if not theirs[-3] or ours[-3] % theirs[-3]:
            raise ValueError(f"{_NAME}: {ours[-3]} heads cannot share {theirs[-3]} heads of keys")
        if not enable_gqa and theirs[-3] != 1:
            raise ValueError(f"{_NAME}: key has fewer heads than query. Pass enable_gqa=True.")
    if ours[-1] > MAX_DIM:
        raise NotImplementedError(f"{_NAME}: the head size is at most {MAX_DIM}, not {ours[-1]}")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, without a mask or dropout."""
    if attn_mask is not None or dropout_p:
        raise NotImplementedError(f"{_NAME} takes is_causal, but no attn_mask and no dropout_p")
    _check(query, key, value, enable_gqa)
    if autocasting() and (dtype := autocast_dtype(query)):
        query, key, value = cast(dtype, query, key, value)
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    return _attention(query, key, value, scale, is_causal)
