"""Attention over a cache of keys and values in pages.

Page numbers and lengths come from device memory, so each is checked before it is used.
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
    write_state,
)
from .overlap import start_next_kernel, wait_for_earlier_kernels
from .page_table import highest_page, read_pages, run_offsets
from .softmax import NOTHING

_NAN = tl.constexpr(float("nan"))


@triton.jit
def _query_start(starts, sequence, tokens):
    return tl.minimum(tl.maximum(tl.load(starts + sequence), 0), tokens)


@triton.jit
def _find_tile(starts, batch, tokens, group, ragged, BLOCK_M: tl.constexpr):
    """This program's sequence, its first token, its number of tokens, and the tile's first row."""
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
    return sequence, first, count, tile * BLOCK_M


@triton.jit
def _hide_unseen(scores, start, positions, common, window, TURNED: tl.constexpr):
    """Every query of the tile sees the keys in the range `common`, which need no mask."""
    BLOCK_N: tl.constexpr = scores.shape[0] if TURNED else scores.shape[1]
    if (start < common[0]) | (start + BLOCK_N > common[1]):
        distance = per_query(positions, TURNED) - per_key(start + tl.arange(0, BLOCK_N), TURNED)
        scores = tl.where((distance >= 0) & (distance < window), scores, NOTHING)
    return scores


@triton.jit
def paged_attention(
    q, keys, values, table, lengths, starts, out, parts,
    batch, tokens, group, dim, pages, page_bits, table_width, ragged, window, splits, scale,
    q_token, page_stride, slot_stride, head_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DIM: tl.constexpr, RUN: tl.constexpr = 1,
    TURNED: tl.constexpr = False, SINGLE: tl.constexpr = False, PAGE_BITS: tl.constexpr = None,
):  # fmt: skip
    """A tile's rows are the `group` heads that share one head of keys, token after token.

    A sequence's queries are its last tokens. Each sees itself and `window` - 1 keys before it.
    The splits take its blocks of keys in turns.

    A variant that knows more needs fewer instructions. It may know the PAGE_BITS, or that each
    sequence has a SINGLE query. Its heads must then fit in a tile, and the strides in 32 bits.
    """
    key_head, split = tl.program_id(1), tl.program_id(2)
    row, column, places = tl.arange(0, BLOCK_M), tl.arange(0, DIM)[None, :], tl.arange(0, BLOCK_N)
    if SINGLE:
        sequence, first_token, count = tl.program_id(0), tl.program_id(0), 1
        token, head, tile_tokens = tl.zeros_like(row), key_head * group + row, (0, 1)
        page_stride, slot_stride = page_stride.to(tl.uint32), slot_stride.to(tl.uint32)
    else:
        wait_for_earlier_kernels(START_NEXT=False)
        sequence, first_token, count, first_row = _find_tile(
            starts, batch, tokens, group, ragged, BLOCK_M
        )
        if (first_row < 0) | (first_row >= count * group):
            return
        row += first_row
        token, head = row // group, key_head * group + row % group
        tile_tokens = first_row // group, tl.minimum((first_row + BLOCK_M - 1) // group + 1, count)
    if PAGE_BITS is not None:
        page_bits = tl.full((), PAGE_BITS, tl.int32)
    live, pages = row < count * group, pages.to(tl.uint32)
    queries = q + ((first_token + token).to(tl.int64) * q_token + head * dim)[:, None] + column
    table += sequence.to(tl.int64) * table_width
    within = key_head * head_stride + (places % RUN).to(tl.int64)[:, None] * slot_stride + column
    keys, values = keys + within, values + within

    # The first pages are read beside the length, and again only if that makes them the wrong ones.
    wait_for_earlier_kernels(START_NEXT=False)
    first = split
    next_pages = read_pages(table, (0, table_width), page_bits, first, BLOCK_N, RUN)
    later_pages = read_pages(table, (0, table_width), page_bits, first + splits, BLOCK_N, RUN)
    query = tl.load(queries, mask=live[:, None] & (column < dim), other=0.0)
    length, capacity = tl.load(lengths + sequence), table_width << page_bits
    earlier = tl.minimum(tl.maximum(length, 0) - count, capacity)
    oldest, end = tl.maximum(earlier + tile_tokens[0] - window + 1, 0), earlier + tile_tokens[1]
    last = tl.minimum(end, capacity)
    entries = oldest >> page_bits, (last + (1 << page_bits) - 1) >> page_bits
    if (oldest > 0) | (last < (first + splits + 1) * BLOCK_N):
        first += oldest // BLOCK_N
        next_pages = read_pages(table, entries, page_bits, first, BLOCK_N, RUN)
        later_pages = read_pages(table, entries, page_bits, first + splits, BLOCK_N, RUN)

    scale *= LOG2_E
    state, highest = empty_state(BLOCK_M, BLOCK_N, DIM, TURNED), tl.zeros_like(next_pages[0])
    for block in range(first, tl.cdiv(last, BLOCK_N), splits):
        # Pages are read ahead, since a read returns only after the keys that were asked for before
        # it. Without the `minimum`, which keeps a bad page bad, Triton would not pipeline the loop.
        start, found = block * BLOCK_N, next_pages
        next_pages = [tl.minimum(page, pages) for page in later_pages]
        later_pages = read_pages(table, entries, page_bits, block + 2 * splits, BLOCK_N, RUN)
        highest = highest_page(highest, found)
        offsets = run_offsets(found, (page_stride, slot_stride), page_bits, start, BLOCK_N, RUN)
        mask = (places >= oldest - start) & (places < tl.where(highest < pages, last - start, 0))
        key = tl.load(keys + offsets[:, None], mask=mask[:, None] & (column < dim), other=0.0)
        scores = score(query, key, TURNED) * scale
        if SINGLE:
            index = per_key(places, TURNED)
            scores = tl.where((index >= oldest - start) & (index < last - start), scores, NOTHING)
        else:
            common = end - window, earlier + tile_tokens[0] + 1
            scores = _hide_unseen(scores, start, earlier + token, common, window, TURNED)
        # If the values are read sooner, ptxas 12.8 leaves a descriptor of their product unset.
        value = tl.load(values + offsets[:, None], mask=mask[:, None] & (column < dim), other=0.0)
        state = add_block(state, scores, value, TURNED)
    start_next_kernel()
    if (end > capacity) | (((tl.max(highest) if RUN == 1 else highest) >= pages) & (last > 0)):
        state = state[0] + _NAN, state[1], state[2]
    out_row = (first_token + token).to(tl.int64) * (tl.num_programs(1) * group) + head
    write_state(state, out, parts, out_row, live, dim, split, splits, TURNED)
