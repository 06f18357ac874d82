"""RMS norm and, with CENTER, layer norm. `fused` adds a residual first and saves the sum."""

import triton
import triton.language as tl

from .functions import average, inverse_root
from .norms_by_vector import normalize_by_vector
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
    prefetch,
    read_all,
    read_columns,
    row_sum,
    step,
    steps,
    write,
)


@triton.jit
def _with_residual(values, residual, total, places, SAVE: tl.constexpr, POLICY: tl.constexpr):
    addends, sums = read_all(residual, places, 0.0, POLICY), ()
    for index in tl.static_range(len(places)):
        added = values[index].to(tl.float32) + addends[index].to(tl.float32)
        sums += (added.to(total.dtype.element_ty),)
        if SAVE:
            write(total, places[index], sums[index])
    return sums


@triton.jit
def _inputs(sources, places, SAVE: tl.constexpr, POLICY: tl.constexpr):
    x, residual, total, fused = sources
    values = read_all(x, places, 0.0, POLICY)
    if fused:
        values = _with_residual(values, residual, total, places, SAVE, POLICY)
    return values


@triton.jit
def centered(value, where, mean, CENTER: tl.constexpr):
    value = value.to(tl.float32)
    if CENTER:
        value = tl.where(where[3], value - mean, 0.0)
    return value


@triton.jit
def _parameters(affine, where, CENTER: tl.constexpr):
    weight, bias, has_weight, has_bias = affine
    scale = read_columns(weight, where, has_weight, 1.0, AGAIN)
    return scale, read_columns(bias, where, has_bias, 0.0, AGAIN) if CENTER else scale


@triton.jit
def _all_parameters(affine, places, CENTER: tl.constexpr):
    return [_parameters(affine, where, CENTER) for where in places]


@triton.jit
def _normalized(value, mean, rstd, parameters, offset, CENTER: tl.constexpr):
    scale, shift = parameters
    if CENTER:
        result = (value.to(tl.float32) - mean) * rstd * scale.to(tl.float32) + shift.to(tl.float32)
    else:
        result = value.to(tl.float32) * rstd * (scale.to(tl.float32) + offset)
    return result


@triton.jit
def _squares(values, places, mean, CENTER: tl.constexpr):
    squares = ()
    for index in tl.static_range(len(places)):
        deviation = centered(values[index], places[index], mean, CENTER)
        squares += (deviation * deviation,)
    return squares


@triton.jit
def _normalize(
    sources, affine, loaded, out, span, coming, eps, offset,
    CENTER: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr, STEP: tl.constexpr,
    PHASES: tl.constexpr, FOLD: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    T: tl.constexpr = out.dtype.element_ty
    HELD: tl.constexpr = BLOCK * PIECES
    POLICY: tl.constexpr = DONE if STEP else USUAL
    cols, places = span[3], held(span, 0, BLOCK, PIECES, PHASES, FOLD)
    kept = _inputs(sources, places, True, POLICY)

    mean = 0.0
    if CENTER:
        mean = average(row_sum(fold_sums(kept, FOLD)), cols - tl.maximum(span[1] - HELD, 0), T)
    squares = fold_sums(_squares(kept, places, mean, CENTER), FOLD)
    if STEP:
        count, sums = steps(span, HELD, STEP), tl.zeros_like(squares)
        for turn in range(count):
            where = step(span, turn, HELD, STEP)
            part = centered(_inputs(sources, (where,), True, AGAIN)[0], where, mean, CENTER)
            sums += fold_sum(part, FOLD)
            squares += fold_sum(part * part, FOLD)
    if STEP and CENTER:
        # All was measured from the held columns' mean, which is near enough to the row's that
        # correcting for the difference cancels nothing of note.
        sums, squares = row_sum(sums), row_sum(squares)
        drift = average(sums, cols, T)
        mean, variance = mean + drift, average(squares, cols, T) - drift * drift
    else:
        variance = average(row_sum(squares), cols, T)
    rstd = inverse_root(variance + eps, T)

    if AHEAD:
        prefetch(sources[0], coming[0], coming[1], cols, BLOCK, PIECES)
    for index in tl.static_range(len(places)):
        parameters = loaded[index] if EARLY else _parameters(affine, places[index], CENTER)
        normalized = _normalized(kept[index], mean, rstd, parameters, offset, CENTER)
        write(out, places[index], normalized, POLICY)
    if STEP:
        # Backwards, since what was read last is the likeliest to be in the cache still.
        for turn in range(count):
            where = step(span, count - 1 - turn, HELD, STEP)
            again = _inputs(sources, (where,), False, DONE)[0]
            vectors = _parameters(affine, where, CENTER)
            write(out, where, _normalized(again, mean, rstd, vectors, offset, CENTER), DONE)


@triton.jit(do_not_specialize=["rows", "cols"])
def norm(
    x, residual, weight, bias, out, total, rows, cols, eps, offset, fused, has_weight, has_bias,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr = 1,
    STEP: tl.constexpr = 0, PHASES: tl.constexpr = 1, TURNS: tl.constexpr = 1,
    EARLY: tl.constexpr = False, AHEAD: tl.constexpr = 0, VECTOR: tl.constexpr = False,
    num_warps: tl.constexpr = 0,
):  # fmt: skip
    """An RMS norm multiplies by `weight + offset`.

    A program takes TURNS tiles, unless the grid has a program for each row. With EARLY it reads the
    weights once, before them all.

    Where few programs fit on a multiprocessor, memory idles while they compute. So a program can
    prefetch the row that lies AHEAD of its own, which is about the one that its successor gets.

    With VECTOR, a program takes its ROWS one at a time, in vectors of BLOCK columns.
    """
    wait_for_earlier_kernels()
    sources, affine = (x, residual, total, fused), (weight, bias, has_weight, has_bias)
    program = tl.program_id(0).to(tl.int64)
    if VECTOR:
        top, end = program * ROWS, tl.minimum(program * ROWS + ROWS, rows)
        normalize_by_vector(sources, affine, out, top, end, cols, eps, offset, CENTER, BLOCK)
    else:
        FOLD: tl.constexpr = folding(x.dtype.element_ty, num_warps, BLOCK, STEP, ROWS)
        turns = tl.where(tl.num_programs(0) < rows, TURNS, 1) if TURNS > 1 else 1
        first = program // PHASES * (PHASES * turns) + program % PHASES
        span = locate(first, rows, cols, ROWS, PHASES)[1]
        loaded = _all_parameters(affine, held(span, 0, BLOCK, PIECES, PHASES, FOLD), CENTER)
        for turn in range(turns):
            here = locate(first + turn * PHASES, rows, cols, ROWS, PHASES)[1]
            _normalize(
                sources, affine, loaded, out, here, (first + AHEAD, rows), eps, offset,
                CENTER, BLOCK, PIECES, STEP, PHASES, FOLD, EARLY, AHEAD,
            )  # fmt: skip
