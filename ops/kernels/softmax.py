"""Softmax along rows."""

import triton
import triton.language as tl

from .functions import divide, exp
from .overlap import wait_for_earlier_kernels
from .rows import (
    AGAIN,
    DONE,
    USUAL,
    fold_max,
    fold_maxima,
    fold_sum,
    fold_sums,
    folding,
    held,
    locate,
    minus_lanes,
    read,
    read_all,
    row_max,
    row_sum,
    step,
    steps,
    widened,
    write,
)

NOTHING = tl.constexpr(float("-inf"))
# A running maximum starts finite, so that a stretch of -inf does not give inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def absorb(tops, masses, value, FOLD: tl.constexpr, T: tl.constexpr):
    """Each lane's max(x) and sum(exp(x - max(x))), with one more piece taken in."""
    raised = tl.maximum(tops, fold_max(value, FOLD))
    powers = exp(minus_lanes(value, raised, FOLD), T)
    return raised, masses * exp(tops - raised, T) + fold_sum(powers, FOLD)


@triton.jit
def scan(
    x, span, ROWS: tl.constexpr, HELD: tl.constexpr, STEP: tl.constexpr, FOLD: tl.constexpr,
    POLICY: tl.constexpr, SUMS: tl.constexpr = True,
):  # fmt: skip
    """Past the first HELD columns, by lane: max(x), sum(exp(x - max(x))) and, if SUMS, sum(x)."""
    tops = tl.full((ROWS, FOLD[0]), LOWEST, tl.float32)
    masses, sums = tl.zeros_like(tops), tl.zeros_like(tops)
    for turn in range(steps(span, HELD, STEP)):
        where = step(span, turn, HELD, STEP)
        value = read(x, where, NOTHING, POLICY).to(tl.float32)
        if SUMS:
            sums += fold_sum(tl.where(where[3], value, 0.0), FOLD)
        tops, masses = absorb(tops, masses, value, FOLD, x.dtype.element_ty)
    return tops, masses, sums


@triton.jit
def powers_of(tiles, top, T: tl.constexpr):
    return [exp(tile - top, T) for tile in tiles]


@triton.jit(do_not_specialize=["rows", "cols"])
def softmax(
    x, out, rows, cols,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr = 1, STEP: tl.constexpr = 0,
    PHASES: tl.constexpr = 1, num_warps: tl.constexpr = 0,
):  # fmt: skip
    wait_for_earlier_kernels()
    T: tl.constexpr = x.dtype.element_ty
    HELD: tl.constexpr = BLOCK * PIECES
    FOLD: tl.constexpr = folding(T, num_warps, BLOCK, STEP, ROWS)
    POLICY: tl.constexpr = DONE if STEP else USUAL
    _, span = locate(tl.program_id(0), rows, cols, ROWS, PHASES)
    places = held(span, 0, BLOCK, PIECES, PHASES, FOLD)
    kept = read_all(x, places, NOTHING, POLICY)
    if STEP:
        rest_tops, rest_masses, _sums = scan(x, span, ROWS, HELD, STEP, FOLD, AGAIN)

    values = widened(kept)
    tops = fold_maxima(values, FOLD)
    if STEP:
        tops = tl.maximum(tops, rest_tops)
    top = row_max(tops)
    powers = powers_of(values, top, T)
    masses = fold_sums(powers, FOLD)
    if STEP:
        masses += rest_masses * exp(rest_tops - top, T)

    share = divide(1.0, row_sum(masses), T)
    for index in tl.static_range(len(places)):
        write(out, places[index], powers[index] * share, POLICY)
    if STEP:
        count = steps(span, HELD, STEP)
        for turn in range(count):
            where = step(span, count - 1 - turn, HELD, STEP)
            write(out, where, exp(read(x, where, 0.0, DONE).to(tl.float32) - top, T) * share, DONE)


@triton.jit
def read_pair(y, grad, where, POLICY: tl.constexpr = USUAL):
    return read(y, where, 0.0, POLICY).to(tl.float32), read(grad, where, 0.0, POLICY).to(tl.float32)


@triton.jit
def _read_pairs(y, grad, places, POLICY: tl.constexpr):
    return [read_pair(y, grad, where, POLICY) for where in places]


@triton.jit(do_not_specialize=["rows", "cols"])
def softmax_backward(
    grad, y, grad_x, rows, cols,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr = 1, STEP: tl.constexpr = 0,
    PHASES: tl.constexpr = 1, num_warps: tl.constexpr = 0,
):  # fmt: skip
    wait_for_earlier_kernels()
    HELD: tl.constexpr = BLOCK * PIECES
    FOLD: tl.constexpr = folding(y.dtype.element_ty, num_warps, BLOCK, STEP, ROWS)
    POLICY: tl.constexpr = DONE if STEP else USUAL
    _, span = locate(tl.program_id(0), rows, cols, ROWS, PHASES)
    places = held(span, 0, BLOCK, PIECES, PHASES, FOLD)
    pairs = _read_pairs(y, grad, places, POLICY)
    sums = fold_sums([pair[0] * pair[1] for pair in pairs], FOLD)
    if STEP:
        count = steps(span, HELD, STEP)
        for turn in range(count):
            part, part_grad = read_pair(y, grad, step(span, turn, HELD, STEP), AGAIN)
            sums += fold_sum(part * part_grad, FOLD)

    expected = row_sum(sums)
    for index in tl.static_range(len(places)):
        write(grad_x, places[index], pairs[index][0] * (pairs[index][1] - expected), POLICY)
    if STEP:
        for turn in range(count):
            where = step(span, count - 1 - turn, HELD, STEP)
            again, again_grad = read_pair(y, grad, where, DONE)
            write(grad_x, where, again * (again_grad - expected), DONE)
