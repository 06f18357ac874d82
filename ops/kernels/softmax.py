"""Softmax along rows."""

import triton
import triton.language as tl

from .functions import divide, exp
from .rows import (
    AGAIN,
    DONE,
    USUAL,
    fold_max,
    fold_sum,
    folding,
    locate,
    minus_lanes,
    piece,
    read,
    rim,
    row_max,
    row_sum,
    step,
    steps,
    write,
)

NOTHING = tl.constexpr(float("-inf"))
# A running maximum starts finite, so that a stretch of -inf does not give inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def scan(
    x, span, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr, FOLD: tl.constexpr,
    POLICY: tl.constexpr,
):  # fmt: skip
    """Past the first BLOCK columns, by lane: max(x), sum(exp(x - max(x))), and sum(x)."""
    T: tl.constexpr = x.dtype.element_ty
    tops = tl.full((ROWS, FOLD[0]), LOWEST, tl.float32)
    masses, sums = tl.zeros_like(tops), tl.zeros_like(tops)
    for index in range(steps(span, BLOCK, STEP)):
        where = step(span, index, BLOCK, STEP)
        value = read(x, where, NOTHING, POLICY).to(tl.float32)
        sums += fold_sum(tl.where(where[3], value, 0.0), FOLD)
        raised = tl.maximum(tops, fold_max(value, FOLD))
        powers = exp(minus_lanes(value, raised, FOLD), T)
        tops, masses = raised, masses * exp(tops - raised, T) + fold_sum(powers, FOLD)
    return tops, masses, sums


@triton.jit(do_not_specialize=["rows", "cols"])
def softmax(
    x, out, rows, cols,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr = 0, PHASES: tl.constexpr = 1,
    num_warps: tl.constexpr = 0,
):  # fmt: skip
    T: tl.constexpr = x.dtype.element_ty
    FOLD: tl.constexpr = folding(T, num_warps, BLOCK, STEP)
    POLICY: tl.constexpr = DONE if STEP else USUAL
    _, span = locate(tl.program_id(0), rows, cols, ROWS, PHASES)
    main = piece(span, 0, BLOCK)
    kept = read(x, main, NOTHING, POLICY)
    if PHASES > 1:
        edge = rim(span, FOLD)
        ends = read(x, edge, NOTHING).to(tl.float32)
    if STEP:
        rest_tops, rest_masses, _sums = scan(x, span, ROWS, BLOCK, STEP, FOLD, AGAIN)

    kept = kept.to(tl.float32)
    tops = fold_max(kept, FOLD)
    if PHASES > 1:
        tops = tl.maximum(tops, ends)
    if STEP:
        tops = tl.maximum(tops, rest_tops)
    top = row_max(tops)
    kept = exp(kept - top, T)
    masses = fold_sum(kept, FOLD)
    if PHASES > 1:
        ends = exp(ends - top, T)
        masses += ends
    if STEP:
        masses += rest_masses * exp(rest_tops - top, T)

    share = divide(1.0, row_sum(masses), T)
    write(out, main, kept * share, POLICY)
    if PHASES > 1:
        write(out, edge, ends * share)
    if STEP:
        count = steps(span, BLOCK, STEP)
        for index in range(count):
            where = step(span, count - 1 - index, BLOCK, STEP)
            write(out, where, exp(read(x, where, 0.0, DONE).to(tl.float32) - top, T) * share, DONE)


@triton.jit
def _pair(y, grad, where, POLICY: tl.constexpr = USUAL):
    return read(y, where, 0.0, POLICY).to(tl.float32), read(grad, where, 0.0, POLICY).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "cols"])
def softmax_backward(
    grad, y, grad_x, rows, cols,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr = 0, PHASES: tl.constexpr = 1,
    num_warps: tl.constexpr = 0,
):  # fmt: skip
    FOLD: tl.constexpr = folding(y.dtype.element_ty, num_warps, BLOCK, STEP)
    POLICY: tl.constexpr = DONE if STEP else USUAL
    _, span = locate(tl.program_id(0), rows, cols, ROWS, PHASES)
    main = piece(span, 0, BLOCK)
    kept, incoming = _pair(y, grad, main, POLICY)
    if PHASES > 1:
        edge = rim(span, FOLD)
        ends, end_grad = _pair(y, grad, edge)
    sums = fold_sum(kept * incoming, FOLD)
    if PHASES > 1:
        sums += ends * end_grad
    if STEP:
        count = steps(span, BLOCK, STEP)
        for index in range(count):
            part, part_grad = _pair(y, grad, step(span, index, BLOCK, STEP), AGAIN)
            sums += fold_sum(part * part_grad, FOLD)

    expected = row_sum(sums)
    write(grad_x, main, kept * (incoming - expected), POLICY)
    if PHASES > 1:
        write(grad_x, edge, ends * (end_grad - expected))
    if STEP:
        for index in range(count):
            where = step(span, count - 1 - index, BLOCK, STEP)
            again, again_grad = _pair(y, grad, where, DONE)
            write(grad_x, where, again * (again_grad - expected), DONE)
