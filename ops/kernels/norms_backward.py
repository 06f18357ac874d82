"""The gradients of the norms. The statistics are computed again, so the forward saves none.

Each program walks down the rows and sums its share of the weight's and the bias's gradients in
registers. `partials` gets those shares, and `sum_partials` adds them up in a fixed order.

If rows are very wide, or few, a program takes only some of their columns. `norm_statistics` then
goes first, to find what needs the whole row.
"""

import triton
import triton.language as tl

from .functions import average, inverse_root
from .norms import centered
from .overlap import wait_for_earlier_kernels
from .rows import (
    AGAIN,
    DONE,
    USUAL,
    fold_sum,
    fold_sums,
    folding,
    held,
    locate,
    piece,
    prefetch,
    read,
    read_all,
    read_columns,
    rim,
    row_sum,
    row_sums,
    write,
    zero_lanes,
)

# `partials` starts with the number of shares, padded so that the shares are aligned.
HEADER = tl.constexpr(8)


@triton.jit
def _scaled(grad, scale, offset, CENTER: tl.constexpr):
    scale = scale.to(tl.float32)
    return grad.to(tl.float32) * (scale if CENTER else scale + offset)


@triton.jit
def _live(row, rows):
    return tl.max(tl.max(row, axis=1), axis=0) < rows if row.shape[0] == 1 else row < rows


@triton.jit
def _statistics(tiles, places, live, cols, eps, offset, CENTER: tl.constexpr, FOLD: tl.constexpr):
    """Of each row: the mean, 1 / deviation, and the scaled gradient's two projections.

    `along` is its part along the normalized row, and `level` is its mean.
    """
    values, grads, scales = tiles
    T: tl.constexpr = values[0].dtype
    mean = average(row_sum(fold_sums(values, FOLD)), cols, T)
    squares, products, levels = (), (), ()
    for index in tl.static_range(len(places)):
        deviation = centered(values[index], places[index], mean, CENTER)
        scaled = _scaled(grads[index], scales[index], offset, CENTER)
        squares += (deviation * deviation,)
        products += (deviation * scaled,)
        levels += (scaled,)
    square, product = row_sums(fold_sums(squares, FOLD), fold_sums(products, FOLD))
    # With eps = 0, a row past the end would otherwise put a NaN into the sums.
    rstd = tl.where(live, inverse_root(average(square, cols, T) + eps, T), 0.0)
    along = average(product, cols, T) * rstd
    return mean, rstd, along, average(row_sum(fold_sums(levels, FOLD)), cols, T)


@triton.jit
def _write_gradients(outputs, tiles, places, statistics, offset, sums, CENTER: tl.constexpr):
    """Writes the input's gradient, and returns `sums` with these rows' shares added."""
    grad_x, grad_total, fused = outputs
    values, grads, scales = tiles
    mean, rstd, along, level = statistics
    for_weight, for_bias = (), ()
    for index in tl.static_range(len(places)):
        value, grad = values[index].to(tl.float32), grads[index].to(tl.float32)
        scaled = _scaled(grad, scales[index], offset, CENTER)
        if CENTER:
            value -= mean
            scaled -= level
        unit = value * rstd
        result = (scaled - unit * along) * rstd
        if fused:
            result += read(grad_total, places[index]).to(tl.float32)
        write(grad_x, places[index], result)
        for_weight += (sums[0][index] + grad * unit,)
        for_bias += (sums[1][index] + grad,)
    return for_weight, for_bias


@triton.jit
def _read_scales(weight, places, has_weight, POLICY: tl.constexpr = USUAL):
    return [read_columns(weight, where, has_weight, 1.0, POLICY) for where in places]


@triton.jit
def _read_tiles(x, grad, weight, has_weight, places, POLICY: tl.constexpr):
    values, grads = read_all(x, places, 0.0, POLICY), read_all(grad, places, 0.0, POLICY)
    return values, grads, _read_scales(weight, places, has_weight, AGAIN)


@triton.jit
def _zeros(places):
    return [tl.zeros(where[0].shape, tl.float32) for where in places]


@triton.jit
def _save_share(share, places, sums):
    for index in tl.static_range(len(places)):
        where = places[index]
        tl.store(share + where[2], tl.sum(sums[index], axis=0, keep_dims=True), mask=where[3])


@triton.jit(do_not_specialize=["rows", "cols"])
def norm_backward(
    grad, grad_total, x, weight, statistics, grad_x, partials, totals, rows, cols, eps, offset,
    fused, has_weight, learns,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr = 1,
    PHASES: tl.constexpr = 1, WIDE: tl.constexpr = False, AHEAD: tl.constexpr = False,
    PREFETCH: tl.constexpr = False, REREAD: tl.constexpr = False, ALONE: tl.constexpr = False,
    num_warps: tl.constexpr = 0,
):  # fmt: skip
    """With WIDE, a program takes some of the columns, and `statistics` has been filled.

    The next rows are on their way meanwhile: with AHEAD to registers, and with PREFETCH to the L2
    cache. With REREAD, a row is read again from the cache for the second pass, which leaves the
    registers to the sums. `partials` is written only if a parameter `learns`. A program that is
    ALONE with its columns has the whole sums, and writes them to `totals` instead.
    """
    wait_for_earlier_kernels()
    FOLD: tl.constexpr = folding(x.dtype.element_ty, num_warps, BLOCK, 0, ROWS)
    at = tl.program_id(0).to(tl.int64) * (BLOCK * PIECES) if WIDE else 0
    first, stride = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    # The stride is a multiple of PHASES, so all of a program's rows have the same columns.
    columns = held(locate(first, rows, cols, ROWS, PHASES)[1], at, BLOCK, PIECES, PHASES, FOLD)
    scales, sums = _read_scales(weight, columns, has_weight), (_zeros(columns), _zeros(columns))
    if AHEAD:
        next_values, next_grads = read_all(x, columns), read_all(grad, columns)

    for tile in range(first, tl.cdiv(rows, ROWS * PHASES) * PHASES, stride):
        row, span = locate(tile, rows, cols, ROWS, PHASES)
        places = held(span, at, BLOCK, PIECES, PHASES, FOLD)
        if AHEAD:
            tiles = next_values, next_grads, scales
            next_span = locate(tile + stride, rows, cols, ROWS, PHASES)[1]
            coming = held(next_span, at, BLOCK, PIECES, PHASES, FOLD)
            next_values, next_grads = read_all(x, coming), read_all(grad, coming)
        elif REREAD:
            tiles = _read_tiles(x, grad, weight, has_weight, places, AGAIN)
        else:
            tiles = read_all(x, places), read_all(grad, places), scales
        if PREFETCH:
            prefetch(x, tile + stride, rows, cols, BLOCK, PIECES)
            prefetch(grad, tile + stride, rows, cols, BLOCK, PIECES)
        if ROWS == 1 and not WIDE:  # noqa: SIM102 (this test is settled while compiling)
            if fused:
                prefetch(grad_total, tile + stride, rows, cols, BLOCK, PIECES)
        if WIDE:
            saved, live = statistics + row * 4, row < rows
            mean, rstd = tl.load(saved, live, 0.0), tl.load(saved + 1, live, 0.0)
            found = mean, rstd, tl.load(saved + 2, live, 0.0), tl.load(saved + 3, live, 0.0)
        else:
            found = _statistics(tiles, places, _live(row, rows), cols, eps, offset, CENTER, FOLD)
        if REREAD:
            tiles = _read_tiles(x, grad, weight, has_weight, places, DONE)
        outputs = grad_x, grad_total, fused
        sums = _write_gradients(outputs, tiles, places, found, offset, sums, CENTER)

    if learns:
        if ALONE:
            share = totals
        else:
            tl.store(partials, stride.to(tl.float32), mask=(tl.program_id(0) == 0) & (first == 0))
            share = partials + HEADER + first * (1 + CENTER) * cols
        _save_share(share, columns, sums[0])
        if CENTER:
            _save_share(share + cols, columns, sums[1])


@triton.jit
def _read_piece(sources, where):
    x, grad, weight, has_weight = sources
    return read(x, where), read(grad, where), read_columns(weight, where, has_weight, 1.0), where


@triton.jit
def _absorb(totals, loaded, offset, mean, CENTER: tl.constexpr, FOLD: tl.constexpr):
    """The lanes of `norm_statistics`, with one more piece taken in."""
    sums, squares, products, levels = totals
    value, grad, scale, where = loaded
    scaled, deviation = _scaled(grad, scale, offset, CENTER), centered(value, where, mean, CENTER)
    squares += fold_sum(deviation * deviation, FOLD)
    products += fold_sum(deviation * scaled, FOLD)
    if CENTER:
        levels += fold_sum(scaled, FOLD)
        sums += fold_sum(deviation, FOLD)
    return sums, squares, products, levels


@triton.jit
def norm_statistics(
    grad, x, weight, statistics, rows, cols, eps, offset, has_weight,
    CENTER: tl.constexpr, STEP: tl.constexpr, PHASES: tl.constexpr = 1, num_warps: tl.constexpr = 0,
):  # fmt: skip
    """The four numbers for each row that `norm_backward` needs if a program has only part of it."""
    wait_for_earlier_kernels()
    T: tl.constexpr = x.dtype.element_ty
    FOLD: tl.constexpr = folding(T, num_warps, STEP)
    row, span = locate(tl.program_id(0), rows, cols, 1, PHASES)
    sources, zeros = (x, grad, weight, has_weight), zero_lanes(1, FOLD)
    first = _read_piece(sources, piece(span, 0, STEP))
    edge = _read_piece(sources, rim(span, FOLD)) if PHASES > 1 else first
    mean, drift, level = 0.0, 0.0, 0.0
    if CENTER:
        mean = average(row_sum(fold_sum(first[0], FOLD)), tl.minimum(span[1], STEP), T)
    totals = _absorb((zeros, zeros, zeros, zeros), first, offset, mean, CENTER, FOLD)
    if PHASES > 1:
        totals = _absorb(totals, edge, offset, mean, CENTER, FOLD)
    for at in range(STEP, span[1], STEP):
        loaded = _read_piece(sources, piece(span, at, STEP))
        totals = _absorb(totals, loaded, offset, mean, CENTER, FOLD)
    sums, squares, products, levels = totals
    if CENTER:
        drift, level = row_sums(sums, levels)
        drift, level = average(drift, cols, T), average(level, cols, T)
    square, product = row_sums(squares, products)
    rstd = inverse_root(average(square, cols, T) - drift * drift + eps, T)
    saved = statistics + row * 4
    tl.store(saved, mean + drift)
    tl.store(saved + 1, rstd)
    tl.store(saved + 2, (average(product, cols, T) - drift * level) * rstd)
    tl.store(saved + 3, level)


@triton.jit
def sum_partials(partials, out, cols, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_earlier_kernels()
    count = tl.load(partials).to(tl.int64)
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        mask = (row < count) & (column < cols)[None, :]
        total += tl.load(partials + HEADER + row * cols + column[None, :], mask=mask, other=0.0)
    tl.store(out + column, tl.sum(total, axis=0), mask=column < cols)
