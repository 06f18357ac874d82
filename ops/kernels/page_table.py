"""Finding a block of keys in a paged cache.

A block is made of runs of RUN keys, and a page must have room for a whole run. A block's pages are
a tuple with a number for each run or, if RUN is 1, with one vector of them all.
"""

import triton
import triton.language as tl


@triton.jit
def read_pages(table, entries, page_bits, block, BLOCK_N: tl.constexpr, RUN: tl.constexpr):
    """A block's pages, from a sequence's row of the table. Outside the range `entries`, they are 0.

    They are unsigned, so one comparison finds those that do not exist.
    """
    first = (block * BLOCK_N) >> page_bits
    if RUN == 1:
        places = (first + (tl.arange(0, BLOCK_N) >> page_bits),)
    else:
        places = ()
        for run in tl.static_range(BLOCK_N // RUN):
            places += (first + ((run * RUN) >> page_bits),)
    lowest, end = entries
    return [tl.load(table + i, (i >= lowest) & (i < end), 0).to(tl.uint32) for i in places]


@triton.jit
def highest_page(highest, pages):
    for run in tl.static_range(len(pages)):
        highest = tl.maximum(highest, pages[run])
    return highest


@triton.jit
def run_offsets(pages, strides, page_bits, start, BLOCK_N: tl.constexpr, RUN: tl.constexpr):
    """For each key of the block at `start`, where its run begins in the cache."""
    page, places = pages[0], tl.arange(0, BLOCK_N)
    for run in tl.static_range(1, len(pages)):
        page = tl.where(places // RUN == run, pages[run], page)
    runs, slot_mask = 0 if RUN == BLOCK_N else places // RUN * RUN, (1 << page_bits) - 1
    slot = ((start & slot_mask) + (runs & slot_mask)).to(tl.uint32)
    return tl.broadcast_to(page.to(tl.int64) * strides[0] + slot.to(tl.int64) * strides[1], BLOCK_N)
