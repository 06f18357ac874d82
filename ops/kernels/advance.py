"""The bookkeeping between two steps of generation, on the device so that the host need not wait."""

import triton
import triton.language as tl

from .overlap import wait_for_earlier_kernels


@triton.jit
def _write_turn(turn, frequencies, position, half, scale, HALF: tl.constexpr):
    """For each column of a head, its own factor, and then that of its partner in the other half."""
    column = tl.arange(0, HALF)
    inside = column < half
    angle = position.to(tl.float32) * tl.load(frequencies + column, inside, 0.0)
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    tl.store(turn + column, cos, inside)
    tl.store(turn + half + column, cos, inside)
    tl.store(turn + 2 * half + column, -sin, inside)
    tl.store(turn + 3 * half + column, sin, inside)


@triton.jit
def advance_sequences(
    embeddings, hidden, tokens, recent, steps, finished, ends, seen, table, lengths, positions,
    slots, frequencies, turns, width, vocab, seen_width, table_width, page_bits, pad, kept, half,
    rope_scale, BLOCK: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Append each row's chosen token, or `pad` after an end token, and set up the next step.

    `recent` holds the tokens of the last `kept` steps, which the host copies while others run.
    `turns` gets rope's factors for the new position, which are the same in every layer.
    """
    wait_for_earlier_kernels()
    row = tl.program_id(0).to(tl.int64)
    step, position, over = tl.load(steps + row), tl.load(lengths + row), tl.load(finished + row)
    token = tl.where(over != 0, pad, tl.load(tokens + row))
    known = (token >= 0) & (token < vocab)
    column = position >> page_bits
    page = tl.load(table + row * table_width + column, mask=column < table_width, other=-1)
    over |= tl.load(ends + token, mask=known, other=0)
    for start in range(0, width, BLOCK):
        place = start + tl.arange(0, BLOCK)
        values = tl.load(embeddings + token * width + place, known & (place < width), 0.0)
        tl.store(hidden + row * width + place, values, mask=place < width)
    _write_turn(turns + row * 4 * half, frequencies, position, half, rope_scale, HALF)
    tl.debug_barrier()  # Every thread has read the counters that one of them now changes.
    tl.store(recent + (step % kept) * tl.num_programs(0) + row, token)
    tl.store(seen + row * seen_width + token, 1, mask=known)
    tl.store(finished + row, over)
    tl.store(steps + row, step + 1)
    tl.store(lengths + row, position + 1)
    tl.store(positions + row, position)
    tl.store(slots + row, (page.to(tl.int64) << page_bits) + (position & ((1 << page_bits) - 1)))
