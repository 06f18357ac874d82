"""Rope, the write to the cache and attention in one kernel, for a step with few keys.

Such a step's time is all latency. So each program takes one block of keys, and reads it while the
kernels before it still run. The last program of each head takes the new key instead. This relies
on those kernels writing nothing but `projected`, as in a step of `generate`.
"""

import triton
import triton.language as tl

from .attention_state import LOG2_E, add_block, empty_state, score, write_part
from .functions import average, inverse_root
from .overlap import start_next_kernel, wait_for_earlier_kernels
from .softmax import NOTHING


@triton.jit
def _read_turn(turn, norm, has_norm, columns, mask):
    """The factors of each column and of its partner in the other half, with a norm's weights."""
    cos, sin, zero = turn
    own = tl.load(cos + zero + columns[0], mask, 0.0)
    other = tl.load(sin + zero + columns[0], mask, 0.0)
    if has_norm:
        own *= tl.load(norm + zero + columns[0], mask, 0.0).to(tl.float32)
        other *= tl.load(norm + zero + columns[1], mask, 0.0).to(tl.float32)
    return own, other


@triton.jit
def _read_rotated(heads, factors, columns, mask, norm):
    has_norm, dim, eps = norm
    T: tl.constexpr = heads.dtype.element_ty
    own = tl.load(heads + columns[0], mask, 0.0).to(tl.float32)
    rotated = own * factors[0] + tl.load(heads + columns[1], mask, 0.0).to(tl.float32) * factors[1]
    if has_norm:
        rotated *= inverse_root(average(tl.sum(own * own, axis=1, keep_dims=True), dim, T) + eps, T)
    return rotated.to(T)


@triton.jit
def step_attention(
    projected, keys, values, table, lengths, turns, q_norm, k_norm, parts,
    key_heads, group, half, pages, page_bits, table_width, window, splits, has_norm, scale, eps,
    page_stride, slot_stride, head_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A row of `projected` has one sequence's new queries, keys and values.

    Its row of `turns` has the cosines and then the signed sines, as `advance_sequences` left them.
    """
    start_next_kernel()
    sequence, split, dim = tl.program_id(0).to(tl.int64), tl.program_id(2), 2 * half
    position = tl.load(lengths + sequence) - 1
    oldest, is_new = tl.maximum(position - window + 1, 0), split == splits - 1
    start = tl.where(is_new, position, (oldest // BLOCK_N + split) * BLOCK_N)
    entry = start >> page_bits
    page = tl.load(table + sequence * table_width + entry, (entry >= 0) & (entry < table_width), -1)
    found = (page >= 0) & (page < pages)

    tiles = tl.cdiv(group, BLOCK_M)
    key_head, row = tl.program_id(1) // tiles, tl.program_id(1) % tiles * BLOCK_M
    row, column = row + tl.arange(0, BLOCK_M), tl.arange(0, DIM)[None, :]
    columns = column, tl.where(column < half, column + half, column - half)
    head, live, zero = key_head * group + row, row < group, tl.zeros((BLOCK_M, 1), tl.int32)
    mask, norm = live[:, None] & (column < dim), (has_norm, dim, eps)
    turn = turns + sequence * 2 * dim, turns + (sequence * 2 + 1) * dim, zero
    query_factors = _read_turn(turn, q_norm, has_norm, columns, mask)
    place = page * page_stride + (start & ((1 << page_bits) - 1)) * slot_stride
    place += key_head * head_stride + column
    projected += sequence * key_heads * (group + 2) * dim
    queries, out_row = projected + head[:, None] * dim, sequence * key_heads * group + head
    scale *= LOG2_E

    if is_new:
        key_factors = _read_turn(turn, k_norm, has_norm, columns, mask)
        wait_for_earlier_kernels(START_NEXT=False)
        new_key = projected + (key_heads * group + key_head) * dim + zero
        value = tl.load(new_key + key_heads * dim + column, mask, 0.0)
        key = _read_rotated(new_key, key_factors, columns, mask, norm)
        query = _read_rotated(queries, query_factors, columns, mask, norm)
        written = (row[:, None] == 0) & (column < dim) & found
        tl.store(keys + place + zero, key, written)
        tl.store(values + place + zero, value, written)
        top = tl.sum(query.to(tl.float32) * key.to(tl.float32), axis=1) * scale
        part = value.to(tl.float32), top, tl.full((BLOCK_M,), 1.0, tl.float32)
        write_part(part, parts, out_row, live, dim, split, splits)
    else:
        places = tl.arange(0, BLOCK_N)
        wanted = (places >= oldest - start) & (places < position - start) & found
        offsets, inside = place + places[:, None] * slot_stride, wanted[:, None] & (column < dim)
        old_keys = tl.load(keys + offsets, inside, 0.0)
        old_values = tl.load(values + offsets, inside, 0.0)
        wait_for_earlier_kernels(START_NEXT=False)
        query = _read_rotated(queries, query_factors, columns, mask, norm)
        # Not TURNED: ptxas 12.8 then leaves a descriptor of the second product unset.
        scores = tl.where(wanted[None, :], score(query, old_keys, False) * scale, NOTHING)
        part = add_block(empty_state(BLOCK_M, BLOCK_N, DIM, False), scores, old_values, False)
        write_part(part, parts, out_row, live, dim, split, splits)
