"""Rotary position embedding, with the two halves of a head paired, as in Hugging Face's models."""

import triton
import triton.language as tl

from .overlap import wait_for_earlier_kernels


@triton.jit
def rotary_tables(
    positions, frequencies, cos, sin, rows, half, scale, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + row, mask=row < rows, other=0).to(tl.float32)
    angle = position * tl.load(frequencies + column, mask=column < half, other=0.0)
    cosine, sine = tl.cos(angle) * scale, tl.sin(angle) * scale
    mask = (row < rows) & (column < half)
    for side in tl.static_range(2):
        offsets = (row * 2 + side) * half + column
        tl.store(cos + offsets, cosine, mask=mask)
        tl.store(sin + offsets, sine, mask=mask)


@triton.jit
def _rotate(source, target, strides, first, heads, tables, live, half, dim, HEADS: tl.constexpr):
    """Up to HEADS heads from `first` on. `source` and `target` point to each token's head 0."""
    cos_low, cos_high, sin_low, sin_high = tables
    BLOCK: tl.constexpr = cos_low.shape[1]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = live & (column < half)
    for head in range(first, tl.minimum(first + HEADS, heads)):
        x, out = source + head * strides[0], target + head * strides[1]
        low = tl.load(x + column, mask=mask).to(tl.float32)
        high = tl.load(x + half + column, mask=mask).to(tl.float32)
        tl.store(out + column, low * cos_low - high * sin_low, mask=mask)
        tl.store(out + half + column, high * cos_high + low * sin_high, mask=mask)
        for start in range(2 * half, dim, tl.num_programs(1) * BLOCK):
            unrotated = live & (start + column < dim)
            tl.store(out + start + column, tl.load(x + start + column, unrotated), unrotated)


@triton.jit
def rope(
    q, k, cos, sin, q_out, k_out, rows, length, q_heads, k_heads, dim, half,
    q_batch, q_head, q_token, k_batch, k_head, k_token,
    q_out_batch, q_out_head, q_out_token, k_out_batch, k_out_head, k_out_token,
    table_batch, transposed, ROWS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row is one token of one sequence. The `transposed` rotation gives the gradient."""
    wait_for_earlier_kernels()
    # Neighbouring programs take the heads of the same tokens, which share their tables.
    groups = tl.cdiv(q_heads, HEADS) + tl.cdiv(k_heads, HEADS)
    row = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)[:, None]
    batch, token, live = (row // length).to(tl.int64), (row % length).to(tl.int64), row < rows
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    low, mask = batch * table_batch + token * 2 * half + column, live & (column < half)
    sign = 1.0 - 2.0 * transposed
    tables = (
        tl.load(cos + low, mask=mask).to(tl.float32),
        tl.load(cos + low + half, mask=mask).to(tl.float32),
        tl.load(sin + low + transposed * half, mask=mask).to(tl.float32) * sign,
        tl.load(sin + low + (1 - transposed) * half, mask=mask).to(tl.float32) * sign,
    )
    first, k_first = tl.program_id(0) % groups * HEADS, tl.cdiv(q_heads, HEADS) * HEADS
    if first < k_first:
        source = q + batch * q_batch + token * q_token
        target = q_out + batch * q_out_batch + token * q_out_token
        _rotate(
            source, target, (q_head, q_out_head), first, q_heads, tables, live, half, dim, HEADS
        )
    else:
        source = k + batch * k_batch + token * k_token
        target = k_out + batch * k_out_batch + token * k_out_token
        first -= k_first
        _rotate(
            source, target, (k_head, k_out_head), first, k_heads, tables, live, half, dim, HEADS
        )
