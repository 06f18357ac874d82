"""Rotating queries and keys, and writing the keys and values to a paged cache."""

import triton
import triton.language as tl

from .overlap import wait_for_earlier_kernels


@triton.jit
def _read_halves(source, half, mask):
    """`source` points to the first halves of some heads."""
    return tl.load(source, mask=mask, other=0.0), tl.load(source + half, mask=mask, other=0.0)


@triton.jit
def _write_halves(target, half, halves, mask):
    tl.store(target, halves[0], mask=mask)
    tl.store(target + half, halves[1], mask=mask)


@triton.jit
def _rotated(halves, rotation, norm, has_norm):
    position, frequency, half, scale, eps = rotation
    low, high = halves[0].to(tl.float32), halves[1].to(tl.float32)
    if has_norm:
        column = tl.arange(0, low.shape[1])[None, :]
        squares = tl.sum(low * low + high * high, axis=1, keep_dims=True)
        factor = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, 2.0 * half) + eps))
        low *= factor * tl.load(norm + column, column < half, 0.0).to(tl.float32)
        high *= factor * tl.load(norm + half + column, column < half, 0.0).to(tl.float32)
    angle = position.to(tl.float32) * frequency
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def rope_and_cache(
    q, k, v, keys, values, positions, slots, frequencies, q_norm, k_norm, out,
    heads, key_heads, half, pages, page_bits, has_q_norm, has_k_norm, scale, eps,
    q_token, k_token, v_token, page_stride, slot_stride, head_stride,
    HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """A program takes HEADS heads of one token: of its queries, or of its keys and values."""
    wait_for_earlier_kernels()
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    slot, position = tl.load(slots + token), tl.load(positions + token)
    rotation = position, tl.load(frequencies + column, column < half, 0.0), half, scale, eps
    query_blocks = tl.cdiv(heads, HEADS)
    is_query = tl.program_id(1) < query_blocks
    head = (tl.program_id(1) - tl.where(is_query, 0, query_blocks)) * HEADS
    head += tl.arange(0, HEADS)[:, None]
    within = head * 2 * half + column
    if is_query:
        mask = (head < heads) & (column < half)
        query = _read_halves(q + token * q_token + within, half, mask)
        target = out + token * heads * 2 * half + within
        _write_halves(target, half, _rotated(query, rotation, q_norm, has_q_norm), mask)
    else:
        mask = (head < key_heads) & (column < half)
        key = _read_halves(k + token * k_token + within, half, mask)
        value = _read_halves(v + token * v_token + within, half, mask)
        page, slot = slot >> page_bits, slot & ((1 << page_bits) - 1)
        write = mask & (page >= 0) & (page < pages)
        place = page * page_stride + slot * slot_stride + head * head_stride + column
        _write_halves(values + place, half, value, write)
        _write_halves(keys + place, half, _rotated(key, rotation, k_norm, has_k_norm), write)
