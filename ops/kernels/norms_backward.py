"""The gradients of the norms. The statistics are computed again, so the forward saves none.

Each program walks down the rows and sums its share of the weight's and the bias's gradients in
registers. `partials` gets those shares, and `sum_partials` adds them up in a fixed order.
"""

import triton
import triton.language as tl

from .norms import average, centered, inverse_root
from .rows import (
    fold_sum,
    folding,
    locate,
    piece,
    read,
    read_columns,
    rim,
    row_sum,
    write,
    zero_lanes,
)

# `partials` starts with the number of shares, padded so that the shares are aligned.
HEADER = tl.constexpr(8)


@triton.jit
def _sums(value, grad, scale, where, mean, CENTER: tl.constexpr):
    deviation = centered(value, where, mean, CENTER)
    scaled = grad.to(tl.float32) * scale.to(tl.float32)
    return deviation * deviation, deviation * scaled, scaled


@triton.jit
def _gradient(value, grad, scale, statistics, CENTER: tl.constexpr):
    """The input's gradient, and what the weight's gains."""
    mean, rstd, along, level = statistics
    value, grad = value.to(tl.float32), grad.to(tl.float32)
    scaled = grad * scale.to(tl.float32)
    if CENTER:
        value -= mean
        scaled -= level
    unit = value * rstd
    return (scaled - unit * along) * rstd, grad * unit


@triton.jit
def _live(row, rows):
    return tl.max(tl.max(row, axis=1), axis=0) < rows if row.shape[0] == 1 else row < rows


@triton.jit
def _save_share(partials, where, cols, for_weight, for_bias, CENTER: tl.constexpr):
    share = partials + HEADER + tl.program_id(1).to(tl.int64) * (1 + CENTER) * cols + where[2]
    tl.store(share, tl.sum(for_weight, axis=0, keep_dims=True), mask=where[3])
    if CENTER:
        tl.store(share + cols, tl.sum(for_bias, axis=0, keep_dims=True), mask=where[3])


@triton.jit(do_not_specialize=["rows", "cols"])
def norm_backward(
    grad, grad_total, x, weight, statistics, grad_x, partials, rows, cols, eps, fused, has_weight,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PHASES: tl.constexpr = 1,
    WIDE: tl.constexpr = False, AHEAD: tl.constexpr = False, STAGES: tl.constexpr = 1,
    num_warps: tl.constexpr = 0,
):  # fmt: skip
    """With WIDE, a program takes BLOCK of the columns, and `statistics` has been filled.

    The next rows are on their way meanwhile: with AHEAD to registers, with STAGES to shared memory.
    """
    T: tl.constexpr = x.dtype.element_ty
    FOLD: tl.constexpr = folding(T, num_warps, BLOCK)
    at = tl.program_id(0).to(tl.int64) * BLOCK
    first, stride = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    # The stride is a multiple of PHASES, so all of a program's rows have the same columns.
    _, span = locate(first, rows, cols, ROWS, PHASES)
    main = piece(span, at, BLOCK)
    scale = read_columns(weight, main, has_weight, 1.0)
    for_weight, for_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    if PHASES > 1:
        edge = rim(span, FOLD)
        end_scale = read_columns(weight, edge, has_weight, 1.0)
        end_weight = zero_lanes(ROWS, FOLD)
        end_bias = zero_lanes(ROWS, FOLD)
    if AHEAD:
        next_value, next_grad = read(x, main), read(grad, main)

    for tile in tl.range(first, tl.cdiv(rows, ROWS * PHASES) * PHASES, stride, num_stages=STAGES):
        row, here = locate(tile, rows, cols, ROWS, PHASES)
        body = piece(here, at, BLOCK)
        if AHEAD:
            value, incoming = next_value, next_grad
            coming = piece(locate(tile + stride, rows, cols, ROWS, PHASES)[1], at, BLOCK)
            next_value, next_grad = read(x, coming), read(grad, coming)
        else:
            value, incoming = read(x, body), read(grad, body)
        if PHASES > 1:
            ends = rim(here, FOLD)
            end_value, end_grad = read(x, ends), read(grad, ends)

        if WIDE:
            saved, live = statistics + row * 4, row < rows
            mean, rstd = tl.load(saved, live, 0.0), tl.load(saved + 1, live, 0.0)
            along, level = tl.load(saved + 2, live, 0.0), tl.load(saved + 3, live, 0.0)
        else:
            sums = fold_sum(value, FOLD)
            if PHASES > 1:
                sums += end_value.to(tl.float32)
            mean = average(row_sum(sums), cols, T)
            terms = _sums(value, incoming, scale, body, mean, CENTER)
            squares, along = fold_sum(terms[0], FOLD), fold_sum(terms[1], FOLD)
            level = fold_sum(terms[2], FOLD)
            if PHASES > 1:
                more = _sums(end_value, end_grad, end_scale, ends, mean, CENTER)
                squares, along, level = squares + more[0], along + more[1], level + more[2]
            squares, along = row_sum(squares), row_sum(along)
            # With eps = 0, a row past the end would otherwise put a NaN into the sums.
            rstd = tl.where(_live(row, rows), inverse_root(average(squares, cols, T) + eps, T), 0.0)
            along, level = average(along, cols, T) * rstd, average(row_sum(level), cols, T)

        result, gain = _gradient(value, incoming, scale, (mean, rstd, along, level), CENTER)
        if fused:
            result += read(grad_total, body).to(tl.float32)
        write(grad_x, body, result)
        for_weight += gain
        if CENTER:
            for_bias += incoming.to(tl.float32)
        if PHASES > 1:
            end_result, end_gain = _gradient(
                end_value, end_grad, end_scale, (mean, rstd, along, level), CENTER
            )
            if fused:
                end_result += read(grad_total, ends).to(tl.float32)
            write(grad_x, ends, end_result)
            end_weight += end_gain
            end_bias += end_grad.to(tl.float32)

    tl.store(partials, stride.to(tl.float32), mask=(at == 0) & (first == 0))
    _save_share(partials, main, cols, for_weight, for_bias, CENTER)
    if PHASES > 1:
        _save_share(partials, edge, cols, end_weight, end_bias, CENTER)


@triton.jit
def norm_statistics(
    grad, x, weight, statistics, rows, cols, eps, has_weight,
    CENTER: tl.constexpr, STEP: tl.constexpr, num_warps: tl.constexpr = 0,
):  # fmt: skip
    """The four numbers for each row that `norm_backward` needs when a row is too wide for it."""
    T: tl.constexpr = x.dtype.element_ty
    FOLD: tl.constexpr = folding(T, num_warps, STEP)
    row, span = locate(tl.program_id(0), rows, cols, 1, 1)
    mean = average(row_sum(read(x, piece(span, 0, STEP))), tl.minimum(cols, STEP), T)
    sums, squares = zero_lanes(1, FOLD), zero_lanes(1, FOLD)
    products, levels = zero_lanes(1, FOLD), zero_lanes(1, FOLD)
    for at in range(0, cols, STEP):
        where = piece(span, at, STEP)
        value, scale = read(x, where), read_columns(weight, where, has_weight, 1.0)
        terms = _sums(value, read(grad, where), scale, where, mean, CENTER)
        squares += fold_sum(terms[0], FOLD)
        products += fold_sum(terms[1], FOLD)
        if CENTER:
            levels += fold_sum(terms[2], FOLD)
            sums += fold_sum(centered(value, where, mean, CENTER), FOLD)
    drift, level = average(row_sum(sums), cols, T), average(row_sum(levels), cols, T)
    rstd = inverse_root(average(row_sum(squares), cols, T) - drift * drift + eps, T)
    saved = statistics + row * 4
    tl.store(saved, mean + drift)
    tl.store(saved + 1, rstd)
    tl.store(saved + 2, (average(row_sum(products), cols, T) - drift * level) * rstd)
    tl.store(saved + 3, level)


@triton.jit
def sum_partials(partials, out, cols, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    count = tl.load(partials).to(tl.int64)
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        mask = (row < count) & (column < cols)[None, :]
        total += tl.load(partials + HEADER + row * cols + column[None, :], mask=mask, other=0.0)
    tl.store(out + column, tl.sum(total, axis=0), mask=column < cols)
