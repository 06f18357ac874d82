"""Three ways in which a program multiplies a few rows by its share of some weights.

A `source` is a tuple of pointers to the share of each weight, the number of rows that are left in
each, and their depth. Every way returns a tuple with an (OUTS, rows) tile for each weight.
"""

import triton
import triton.language as tl

from .functions import average, inverse_root
from .rows import DONE, USUAL, add_pairs, read_vector


@triton.jit
def _read_tiles(source, start, column, OUTS: tl.constexpr, POLICY: tl.constexpr = USUAL):
    """A tile of each weight: OUTS rows, at the columns `start + column`."""
    weights, count, depth = source
    out = tl.arange(0, OUTS)[:, None]
    offsets, mask = out * depth + column, (start + column < depth) & (out < count)
    return [tl.load(w + start + offsets, mask, 0.0, eviction_policy=POLICY) for w in weights]


@triton.jit
def _zeros_for(weights, SHAPE: tl.constexpr):
    return [tl.zeros(SHAPE, tl.float32) for _ in weights]


@triton.jit
def _by_thread(values, THREADS: tl.constexpr, T: tl.constexpr):
    """Each thread's sum of its share of each row. Threads read 16 bytes of type T in turns."""
    RUN: tl.constexpr = 128 // T.primitive_bitwidth
    runs = values.reshape(values.shape[0], values.shape[1] // (THREADS * RUN), THREADS, RUN)
    return tl.sum(tl.sum(runs, axis=3), axis=1)


@triton.jit
def read_ahead(source, norm, start, OUTS: tl.constexpr, DEPTH: tl.constexpr):
    """What `by_threads` needs at column `start`, but for the row: the tiles, then the norm's gains.

    The tiles are the first to leave the cache again, so that the kernels' code, the gains and the
    keys can stay in it from one step to the next.
    """
    gains, has_norm = norm
    column = tl.arange(0, DEPTH)[None, :]
    tiles, inside = _read_tiles(source, start, column, OUTS, DONE), start + column < source[2]
    return tiles, tl.load(gains + start + column, inside & (has_norm != 0), 1.0)


@triton.jit
def _add_tiles(sums, x, depth, start, ahead, NORM: tl.constexpr):
    """Take the tiles at column `start` into the products' sums and the row's squares."""
    totals, squares = sums
    tiles, gains = ahead
    THREADS: tl.constexpr = squares.shape[1]
    T: tl.constexpr = x.dtype.element_ty
    column = tl.arange(0, tiles[0].shape[1])[None, :]
    values = tl.load(x + start + column, mask=start + column < depth, other=0.0).to(tl.float32)
    if NORM:
        squares += _by_thread(values * values, THREADS, T)
        values *= gains.to(tl.float32)
    added = ()
    for index in tl.static_range(len(tiles)):
        added += (totals[index] + _by_thread(tiles[index].to(tl.float32) * values, THREADS, T),)
    return added, squares


@triton.jit
def _add_triples(first, second, third, other_first, other_second, other_third):
    return first + other_first, second + other_second, third + other_third


@triton.jit
def by_threads(x, source, norm, first, eps, THREADS: tl.constexpr, NORM: tl.constexpr):
    """One row on a GPU, perhaps with a norm. Each thread keeps its own sums until the end.

    `first` is what `read_ahead` gave for column 0.
    """
    T: tl.constexpr = x.dtype.element_ty
    OUTS: tl.constexpr = first[0][0].shape[0]
    DEPTH: tl.constexpr = first[0][0].shape[1]
    weights, _, depth = source
    sums = _zeros_for(weights, (OUTS, THREADS)), tl.zeros((1, THREADS), tl.float32)
    sums = _add_tiles(sums, x, depth, 0, first, NORM)
    for start in range(DEPTH, depth, DEPTH):
        ahead = read_ahead(source, norm, start, OUTS, DEPTH)
        sums = _add_tiles(sums, x, depth, start, ahead, NORM)
    totals, squares = sums

    # Each reduction costs barriers, so all the sums share one.
    if NORM:
        squares = tl.broadcast_to(squares, OUTS, THREADS)
        if len(totals) == 2:
            triple = totals[0], totals[1], squares
            gate, up, square = tl.reduce(triple, 1, _add_triples, keep_dims=True)
            results = gate, up
        else:
            total, square = tl.reduce((totals[0], squares), 1, add_pairs, keep_dims=True)
            results = (total,)
        factor = tl.where(norm[1] != 0, inverse_root(average(square, depth, T) + eps, T), 1.0)
        results = [result * factor for result in results]
    else:
        results = [tl.sum(total, axis=1, keep_dims=True) for total in totals]
    return results


@triton.jit
def by_dots(
    x, rows, source,
    OUTS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """A tile of 16-bit rows.

    A small tile has too few results to go round a GPU's warps. So several WARPS can each take a
    share of the columns instead, and keep their own sums until the end.
    """
    weights, _, depth = source
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH // WARPS)[None, :]
    if WARPS > 1:
        column += tl.arange(0, WARPS)[:, None, None] * (DEPTH // WARPS)
    totals = _zeros_for(weights, (WARPS, OUTS, ROWS) if WARPS > 1 else (OUTS, ROWS))
    for start in range(0, depth, DEPTH):
        tiles, mask = _read_tiles(source, start, column, OUTS), start + column < depth
        values = tl.load(x + start + (row * depth + column), mask=mask & (row < rows), other=0.0)
        values = values.permute(0, 2, 1) if WARPS > 1 else values.T
        added = ()
        for index in tl.static_range(len(weights)):
            added += (tl.dot(tiles[index], values, totals[index]),)
        totals = added
    if WARPS > 1:
        totals = [tl.sum(total, axis=0) for total in totals]
    return totals


@triton.jit
def _add_vectors(sums, x, streams, start, mask):
    lane = tl.arange(0, sums[0].shape[0])
    values, added = read_vector(x + start + lane, mask), ()
    for index in tl.static_range(len(streams)):
        added += (tl.fma(read_vector(streams[index] + start + lane, mask), values, sums[index]),)
    return added


@triton.jit
def _stream(
    x, weight, count, depth, gap, OUTS: tl.constexpr, DEPTH: tl.constexpr, STREAMS: tl.constexpr
):
    LENGTH: tl.constexpr = OUTS // STREAMS
    out, result, whole = tl.arange(0, OUTS), tl.zeros((OUTS,), tl.float32), depth // DEPTH * DEPTH
    for turn in range(tl.minimum(LENGTH, count)):
        streams = ()
        for index in tl.static_range(STREAMS):
            streams += (weight + tl.minimum(index * gap + turn, count - 1).to(tl.int64) * depth,)
        sums = _zeros_for(streams, (DEPTH,))
        for start in range(0, whole.to(tl.int64), DEPTH):
            sums = _add_vectors(sums, x, streams, start, None)
        if whole < depth:
            sums = _add_vectors(sums, x, streams, whole, tl.arange(0, DEPTH) < depth - whole)
        for index in tl.static_range(STREAMS):
            result = tl.where(out == index * LENGTH + turn, tl.sum(sums[index]), result)
    return result[:, None]


@triton.jit
def by_streams(x, source, gap, OUTS: tl.constexpr, DEPTH: tl.constexpr, STREAMS: tl.constexpr):
    """One row on a CPU, whose sums stay in vector registers.

    A core gets more from memory when it reads several long STREAMS at once than from one. So the
    share is that many runs of rows, `gap` apart, and the next program continues each of them.
    """
    weights, count, depth = source
    return [_stream(x, weight, count, depth, gap, OUTS, DEPTH, STREAMS) for weight in weights]
