"""A cache of keys and values in pages: writing to it, and attention over it.

Page numbers, lengths and slots come from device memory, so each is checked before it is used.
"""

import triton
import triton.language as tl

from .attention_state import (
    LOG2_E,
    add_block,
    empty_state,
    per_key,
    per_query,
    score,
    share,
    write_state,
)
from .overlap import start_next_kernel, wait_for_earlier_kernels
from .softmax import NOTHING

_NAN = tl.constexpr(float("nan"))
_LOAD_IF = tl.constexpr("""{
    .reg .pred listed;
    setp.ne.u32 listed, $2, 0;
    @listed ld.global.u32 $0, [$1];
}""")


@triton.jit
def _read_pages(table, width, place):
    """The entries at `place` in a row of the page table. Past its end, they may be anything.

    Triton would give a load in a loop its own stages and barriers, which cost more than they hide.
    It does not do that to assembly.
    """
    entries = table + tl.minimum(place, width - 1).to(tl.uint32)
    if tl.target_info.is_cuda():
        operands = [entries.to(tl.int64), width]
        pages = tl.inline_asm_elementwise(_LOAD_IF, "=r,l,r", operands, tl.int32, True, 1)
    else:
        pages = tl.load(entries, mask=width > 0, other=-1)
    return pages.to(tl.uint32)


@triton.jit
def _query_start(starts, sequence, tokens):
    return tl.minimum(tl.maximum(tl.load(starts + sequence), 0), tokens)


@triton.jit
def _find_tile(starts, batch, tokens, group, ragged, BLOCK_M: tl.constexpr):
    """This program's sequence, its first token, its number of tokens, and the tile within it."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # Later queries take longer, so they go first.
    if ragged:
        # Counting one spare tile for each sequence makes its first tile a function of its start.
        sequence, beyond = 0, batch
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            if _query_start(starts, middle, tokens) * group // BLOCK_M + middle <= tile:
                sequence = middle
            else:
                beyond = middle
        first = _query_start(starts, sequence, tokens)
        count = _query_start(starts, sequence + 1, tokens) - first
        tile -= first * group // BLOCK_M + sequence
    else:
        sequence = tile // tl.cdiv(group, BLOCK_M)
        first, count = sequence, 1
        tile %= tl.cdiv(group, BLOCK_M)
    return sequence, first, count, tile


@triton.jit
def paged_attention(
    q, keys, values, table, lengths, starts, out, parts,
    batch, tokens, group, dim, pages, page_bits, table_width, ragged, window, splits, scale,
    q_token, page_stride, slot_stride, head_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr = 1,
    TURNED: tl.constexpr = False, SMALL: tl.constexpr = False,
):  # fmt: skip
    """A tile's rows are the `group` heads that share one head of keys, token after token.

    A sequence's queries are its last tokens. Each sees itself and `window` - 1 keys before it.
    Pages have at least RUN keys, so the table is read once for so many. SMALL says that the
    strides of pages and slots fit in 32 bits, which halves the work for each address.
    """
    wait_for_earlier_kernels(START_NEXT=False)
    sequence, first_token, count, tile = _find_tile(starts, batch, tokens, group, ragged, BLOCK_M)
    if (tile < 0) | (tile * BLOCK_M >= count * group):
        return
    key_head, split = tl.program_id(1), tl.program_id(2)
    row, column = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, DIM)[None, :]
    token, head, live = row // group, key_head * group + row % group, row < count * group
    source = q + (first_token + token).to(tl.int64) * q_token + head * dim
    query = tl.load(source[:, None] + column, mask=live[:, None] & (column < dim), other=0.0)

    # One key beyond the table is enough to spoil the result.
    capacity = table_width << page_bits
    earlier = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0) - count, capacity)
    position = per_query(earlier + token, TURNED)
    oldest = tl.maximum(earlier + tile * BLOCK_M // group - window + 1, 0)
    last_seen = earlier + tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // group + 1, count)
    first, last = share(oldest // RUN * RUN, last_seen, split, splits, BLOCK_N)

    # Every query of the tile sees the keys between these two.
    common = last_seen - window, earlier + tile * BLOCK_M // group + 1
    table += sequence.to(tl.int64) * table_width
    if SMALL:
        page_stride, slot_stride = page_stride.to(tl.uint32), slot_stride.to(tl.uint32)
    scale *= LOG2_E
    state, places = empty_state(BLOCK_M, BLOCK_N, DIM, TURNED), tl.arange(0, BLOCK_N)
    runs = 0 if RUN == BLOCK_N else places // RUN * RUN
    within = (places - runs).to(tl.int64) * slot_stride if RUN > 1 else 0
    keys, values = keys + key_head * head_stride, values + key_head * head_stride
    for start in range(first, last, BLOCK_N):
        page = _read_pages(table, table_width, (start + runs) >> page_bits)
        slot = ((start + runs) & ((1 << page_bits) - 1)).to(tl.uint32)
        # A page that does not exist is read as the last one, and its scores become NaN.
        safe = tl.minimum(page, (pages - 1).to(tl.uint32))
        place = safe.to(tl.int64) * page_stride + slot.to(tl.int64) * slot_stride + within
        wanted = (places >= oldest - start) & (places < last - start)
        offsets = place[:, None] + column
        mask = wanted[:, None] & (column < tl.where(pages > 0, dim, 0))
        key = tl.load(keys + offsets, mask=mask, other=0.0)
        value = tl.load(values + offsets, mask=mask, other=0.0)
        found = (page < pages.to(tl.uint32)) & (start + runs < capacity)
        factor = tl.where(tl.broadcast_to(found, BLOCK_N), scale, _NAN)
        scores = score(query, key, TURNED) * per_key(factor, TURNED)
        if (start < common[0]) | (start + BLOCK_N > common[1]):
            distance = position - per_key(start + places, TURNED)
            scores = tl.where((distance >= 0) & (distance < window), scores, NOTHING)
        state = add_block(state, scores, value, TURNED)
    start_next_kernel()
    out_row = (first_token + token).to(tl.int64) * (tl.num_programs(1) * group) + head
    write_state(state, out, parts, out_row, live, dim, split, splits, TURNED)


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
