"""Cross entropy of logits against class numbers.

`saved` holds the mean's denominator, then each row's maximum, then the log of each row's sum of
exp(x - maximum). Kept apart, those two lose nothing when the logits are large.
"""

import triton
import triton.language as tl

from .functions import divide, exp
from .overlap import wait_for_earlier_kernels
from .rows import (
    fold_maxima,
    fold_sum,
    fold_sums,
    folding,
    held,
    locate,
    piece,
    read,
    read_all,
    rim,
    row_max,
    row_sum,
    widened,
    write,
)
from .softmax import NOTHING, powers_of, scan
from .split_rows import combined


@triton.jit
def _labels(target, weight, row, rows, cols, ignore_index, has_weight):
    """Each row's class, whether the row counts, whether the class exists, and its weight."""
    label = tl.load(target + row, mask=row < rows, other=0)
    counted = (row < rows) & (label != ignore_index)
    known = counted & (label >= 0) & (label < cols)
    worth = tl.load(weight + label, mask=known & (has_weight != 0), other=1.0)
    return label, counted, known, tl.where(known, worth, float("nan"))


@triton.jit
def _row_totals(
    x, span, kept, places, smoothing,
    ROWS: tl.constexpr, HELD: tl.constexpr, STEP: tl.constexpr, FOLD: tl.constexpr,
):  # fmt: skip
    """Each row's max(x) and sum(exp(x - max(x))), and its sum(x) if there is `smoothing`."""
    T: tl.constexpr = x.dtype.element_ty
    if STEP:
        if smoothing != 0:
            rest_tops, rest_masses, rest_sums = scan(x, span, ROWS, HELD, STEP, FOLD, "", True)
        else:
            rest_tops, rest_masses, rest_sums = scan(x, span, ROWS, HELD, STEP, FOLD, "", False)
    values = widened(kept)
    tops = fold_maxima(values, FOLD)
    if STEP:
        tops = tl.maximum(tops, rest_tops)
    top = row_max(tops)
    masses = fold_sums(powers_of(values, top, T), FOLD)
    if STEP:
        masses += rest_masses * exp(rest_tops - top, T)
    mass = row_sum(masses)
    total = tl.zeros_like(mass)
    if smoothing != 0:
        sums = rest_sums if STEP else tl.zeros_like(masses)
        for index in tl.static_range(len(places)):
            sums += fold_sum(tl.where(places[index][3], values[index], 0.0), FOLD)
        total = row_sum(sums)
    return top, mass, total


@triton.jit(do_not_specialize=["rows", "cols"])
def cross_entropy(
    x, target, weight, totals, saved, losses, out, rows, cols, ignore_index, smoothing,
    has_weight, reduced, mean, parts, alone,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr = 1, STEP: tl.constexpr = 0,
    PHASES: tl.constexpr = 1, SPLIT: tl.constexpr = False, num_warps: tl.constexpr = 0,
):  # fmt: skip
    """If `reduced`, `losses` gets the number of programs, then each one's loss and weight.

    If the first program is `alone` in having rows, it writes the reduced loss to `out` itself.
    With SPLIT, `totals` holds what `softmax_totals` found in the `parts` of each row.
    """
    wait_for_earlier_kernels()
    T: tl.constexpr = x.dtype.element_ty
    FOLD: tl.constexpr = folding(T, num_warps, BLOCK, STEP, ROWS)
    row, span = locate(tl.program_id(0), rows, cols, ROWS, PHASES)
    if not SPLIT:
        places = held(span, 0, BLOCK, PIECES, PHASES, FOLD)
        kept = read_all(x, places, NOTHING)
    label, counted, known, worth = _labels(
        target, weight, row, rows, cols, ignore_index, has_weight
    )
    chosen = tl.load(x + row * cols + label, mask=known, other=0.0).to(tl.float32)
    if SPLIT:
        top, mass, total = combined(totals, row, row < rows, parts, T)
    else:
        top, mass, total = _row_totals(
            x, span, kept, places, smoothing, ROWS, BLOCK * PIECES, STEP, FOLD
        )

    log_mass, gap = tl.log(mass), top - chosen
    if smoothing != 0:
        gap = (1 - smoothing) * gap + smoothing * (top - total / cols.to(tl.float32))
    loss = tl.where(counted, (gap + log_mass) * worth, 0.0)
    tl.store(saved + 1 + row, top, mask=row < rows)
    tl.store(saved + 1 + rows + row, log_mass, mask=row < rows)
    program, only = tl.program_id(0).to(tl.int64), tl.arange(0, 1)
    if reduced:
        # The roundings of a sum in fp32 would show in a result that is fp32 too.
        summed = tl.sum(loss.to(tl.float64 if tl.float32 == T else tl.float32), axis=0)
        summed, weights = summed.to(tl.float32), tl.sum(tl.where(counted, worth, 0.0), axis=0)
        if alone:
            denominator = tl.where(mean != 0, weights, 1.0)
            tl.store(saved + only, denominator, mask=program == 0)
            tl.store(out + only, tl.div_rn(summed, denominator), mask=program == 0)
        else:
            tl.store(losses, tl.num_programs(0).to(tl.float32, bitcast=True), mask=program == 0)
            tl.store(losses + 2 + 2 * program + only, summed)
            tl.store(losses + 3 + 2 * program + only, weights)
    else:
        tl.store(losses + row, loss, mask=row < rows)
        tl.store(saved, 1.0, mask=program == 0)


@triton.jit
def reduce_losses(losses, saved, out, mean, BLOCK: tl.constexpr):
    """Adds the programs' shares in a fixed order, so that a loss is the same on every run."""
    wait_for_earlier_kernels()
    count = tl.load(losses).to(tl.int32, bitcast=True).to(tl.int64)
    sums = tl.zeros((BLOCK, 2), tl.float64)
    for first in range(0, count, BLOCK):
        program = first + tl.arange(0, BLOCK)[:, None]
        share = tl.load(losses + 2 + 2 * program + tl.arange(0, 2)[None, :], program < count, 0.0)
        sums += share.to(tl.float64)
    total, worth = tl.split(tl.sum(sums, axis=0))
    denominator = tl.where(mean != 0, worth, 1.0)
    tl.store(saved, denominator.to(tl.float32))
    tl.store(out, (total / denominator).to(tl.float32))


@triton.jit
def _write_gradient(x, grad_x, where, value, is_label, row_facts, smoothing, floor):
    top, log_mass, factor = row_facts
    probability = exp(value.to(tl.float32) - top - log_mass, x.dtype.element_ty)
    excess = probability - floor
    write(grad_x, where, tl.where(is_label, excess + smoothing - 1, excess) * factor)


@triton.jit(do_not_specialize=["rows", "cols"])
def cross_entropy_backward(
    grad, wide_grad, x, target, weight, saved, grad_x, rows, cols, ignore_index, smoothing,
    has_weight, reduced, is_wide, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PHASES: tl.constexpr = 1, num_warps: tl.constexpr = 0,
):  # fmt: skip
    """The loss's gradient is `grad`, or `wide_grad` if it `is_wide`, that is, in fp32."""
    wait_for_earlier_kernels()
    FOLD: tl.constexpr = folding(x.dtype.element_ty, num_warps, BLOCK)
    blocks = tl.cdiv(cols // PHASES * PHASES, BLOCK).to(tl.int32)
    block = tl.program_id(0) % blocks
    row, span = locate(tl.program_id(0) // blocks, rows, cols, ROWS, PHASES)
    main = piece(span, block.to(tl.int64) * BLOCK, BLOCK)
    value = read(x, main)
    label, counted, _, worth = _labels(target, weight, row, rows, cols, ignore_index, has_weight)
    live = row < rows
    at = row * (1 - reduced)
    incoming = tl.load(grad + at, mask=live & (is_wide == 0), other=0.0).to(tl.float32)
    incoming += tl.load(wide_grad + at, mask=live & (is_wide != 0), other=0.0)
    factor = tl.where(counted, divide(incoming * worth, tl.load(saved), x.dtype.element_ty), 0.0)
    top, log_mass = tl.load(saved + 1 + row, live, 0.0), tl.load(saved + 1 + rows + row, live, 0.0)
    row_facts, floor = (top, log_mass, factor), smoothing / cols.to(tl.float32)
    # Comparing in 32 bits takes half the instructions.
    place = tl.minimum(tl.maximum(label - span[2] - block.to(tl.int64) * BLOCK, -1), BLOCK)
    is_label = tl.arange(0, BLOCK)[None, :] == place.to(tl.int32)
    _write_gradient(x, grad_x, main, value, is_label, row_facts, smoothing, floor)
    if PHASES > 1:  # noqa: SIM102 (the first test is settled while compiling)
        if block == 0:
            edge = rim(span, FOLD)
            ends = read(x, edge)
            _write_gradient(x, grad_x, edge, ends, edge[2] == label, row_facts, smoothing, floor)
