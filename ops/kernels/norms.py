"""RMS norm and, with CENTER, layer norm. `fused` adds a residual first and saves the sum."""

import triton
import triton.language as tl

from .rows import (
    AGAIN,
    DONE,
    USUAL,
    fold_sum,
    folding,
    locate,
    piece,
    prefetch,
    read,
    read_columns,
    rim,
    row_sum,
    step,
    steps,
    write,
)


@triton.jit
def _input(sources, where, SAVE: tl.constexpr, POLICY: tl.constexpr = USUAL):
    x, residual, total, fused = sources
    value = read(x, where, 0.0, POLICY)
    if fused:
        added = value.to(tl.float32) + read(residual, where, 0.0, POLICY).to(tl.float32)
        value = added.to(value.dtype)
        if SAVE:
            write(total, where, value)
    return value


@triton.jit
def centered(value, where, mean, CENTER: tl.constexpr):
    value = value.to(tl.float32)
    if CENTER:
        value = tl.where(where[3], value - mean, 0.0)
    return value


@triton.jit
def inverse_root(x, T: tl.constexpr):
    return tl.div_rn(1.0, tl.sqrt_rn(x)) if tl.float32 == T else tl.rsqrt(x)


@triton.jit
def average(total, count, T: tl.constexpr):
    count = count.to(tl.float32)
    return tl.div_rn(total, count) if tl.float32 == T else total / count


@triton.jit
def _parameters(affine, where, CENTER: tl.constexpr):
    weight, bias, has_weight, has_bias = affine
    scale = read_columns(weight, where, has_weight, 1.0, AGAIN)
    return scale, read_columns(bias, where, has_bias, 0.0, AGAIN) if CENTER else scale


@triton.jit
def _normalized(value, mean, rstd, parameters, CENTER: tl.constexpr):
    scale, shift = parameters
    if CENTER:
        result = (value.to(tl.float32) - mean) * rstd * scale.to(tl.float32) + shift.to(tl.float32)
    else:
        result = value.to(tl.float32) * rstd * scale.to(tl.float32)
    return result


@triton.jit
def _normalize(
    sources, affine, loaded, out, span, coming, eps,
    CENTER: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, PHASES: tl.constexpr,
    FOLD: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    T: tl.constexpr = out.dtype.element_ty
    cols, main = span[3], piece(span, 0, BLOCK)
    parameters, end_parameters = loaded
    POLICY: tl.constexpr = DONE if STEP else USUAL
    kept = _input(sources, main, True, POLICY)
    if PHASES > 1:
        edge = rim(span, FOLD)
        ends = _input(sources, edge, True)

    mean = 0.0
    if CENTER:
        sums = fold_sum(kept, FOLD)
        if PHASES > 1:
            sums += ends.to(tl.float32)
        mean = average(row_sum(sums), cols - tl.maximum(span[1] - BLOCK, 0), T)
    deviation = centered(kept, main, mean, CENTER)
    squares = fold_sum(deviation * deviation, FOLD)
    if PHASES > 1:
        end_deviation = centered(ends, edge, mean, CENTER)
        squares += end_deviation * end_deviation
    if STEP:
        count, sums = steps(span, BLOCK, STEP), tl.zeros_like(squares)
        for index in range(count):
            where = step(span, index, BLOCK, STEP)
            part = centered(_input(sources, where, True, AGAIN), where, mean, CENTER)
            sums += fold_sum(part, FOLD)
            squares += fold_sum(part * part, FOLD)
    if STEP and CENTER:
        # All was measured from the first block's mean, which is near enough to the row's that
        # correcting for the difference cancels nothing of note.
        sums, squares = row_sum(sums), row_sum(squares)
        drift = average(sums, cols, T)
        mean, variance = mean + drift, average(squares, cols, T) - drift * drift
    else:
        variance = average(row_sum(squares), cols, T)
    rstd = inverse_root(variance + eps, T)

    if AHEAD:
        prefetch(sources[0], coming[0], coming[1], cols, BLOCK)
    if not EARLY:
        parameters = _parameters(affine, main, CENTER)
    write(out, main, _normalized(kept, mean, rstd, parameters, CENTER), POLICY)
    if PHASES > 1:
        write(out, edge, _normalized(ends, mean, rstd, end_parameters, CENTER))
    if STEP:
        # Backwards, since what was read last is the likeliest to be in the cache still.
        for index in range(count):
            where = step(span, count - 1 - index, BLOCK, STEP)
            again = _input(sources, where, False, DONE)
            result = _normalized(again, mean, rstd, _parameters(affine, where, CENTER), CENTER)
            write(out, where, result, DONE)


@triton.jit(do_not_specialize=["rows", "cols"])
def norm(
    x, residual, weight, bias, out, total, rows, cols, eps, fused, has_weight, has_bias,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr = 0,
    PHASES: tl.constexpr = 1, TURNS: tl.constexpr = 1, EARLY: tl.constexpr = False,
    AHEAD: tl.constexpr = 0, num_warps: tl.constexpr = 0,
):  # fmt: skip
    """A program takes TURNS tiles. With EARLY it reads the weights once, before them all.

    Where few programs fit on a multiprocessor, memory idles while they compute. So a program can
    prefetch the row that lies AHEAD of its own, which is about the one that its successor gets.
    """
    FOLD: tl.constexpr = folding(x.dtype.element_ty, num_warps, BLOCK, STEP)
    sources, affine = (x, residual, total, fused), (weight, bias, has_weight, has_bias)
    program = tl.program_id(0).to(tl.int64)
    first = program // PHASES * (PHASES * TURNS) + program % PHASES
    span = locate(first, rows, cols, ROWS, PHASES)[1]
    loaded = (
        _parameters(affine, piece(span, 0, BLOCK), CENTER),
        _parameters(affine, rim(span, FOLD), CENTER),
    )
    for turn in range(TURNS):
        here = locate(first + turn * PHASES, rows, cols, ROWS, PHASES)[1]
        _normalize(
            sources, affine, loaded, out, here, (first + AHEAD, rows), eps,
            CENTER, BLOCK, STEP, PHASES, FOLD, EARLY, AHEAD,
        )  # fmt: skip
