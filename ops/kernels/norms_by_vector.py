"""The norms' forward for a CPU, where a row stays in the cache but not in registers.

Each pass is a loop over vectors of a few registers, and only its last step is masked. The pass that
writes a row also makes the first pass over the next, so that reading and writing overlap.
"""

import triton
import triton.language as tl

from .functions import average, inverse_root
from .rows import read_vector


@triton.jit
def _sweep(BODY: tl.constexpr, sums, arguments, cols, CENTER: tl.constexpr):
    """`sums = BODY(sums, arguments, columns, mask, CENTER)` for each vector of a row."""
    WIDTH: tl.constexpr = sums[0].shape[0]
    lane, whole = tl.arange(0, WIDTH), cols // WIDTH * WIDTH
    for start in range(0, whole, WIDTH):
        sums = BODY(sums, arguments, start + lane, None, CENTER)
    if whole < cols:
        sums = BODY(sums, arguments, whole + lane, lane < (cols - whole).to(tl.int32), CENTER)
    return sums


@triton.jit
def _add_residual(sums, tensors, column, mask, CENTER: tl.constexpr):
    x, residual, total = tensors
    added = read_vector(x + column, mask) + read_vector(residual + column, mask)
    tl.store(total + column, added, mask=mask)
    return sums


@triton.jit
def _add_values(sums, x, column, mask, CENTER: tl.constexpr):
    """Sums the values for a layer norm, and their squares for an RMS norm."""
    value = read_vector(x + column, mask)
    return (sums[0] + value if CENTER else tl.fma(value, value, sums[0]),)


@triton.jit
def _add_deviations(sums, arguments, column, mask, CENTER: tl.constexpr):
    x, mean = arguments
    deviation = read_vector(x + column, mask) - mean
    if mask is not None:
        deviation = tl.where(mask, deviation, 0.0)
    return sums[0] + deviation, tl.fma(deviation, deviation, sums[1])


@triton.jit
def _write(sums, arguments, column, mask, CENTER: tl.constexpr):
    x, coming, out, affine, mean, rstd, offset = arguments
    weight, bias, has_weight, has_bias = affine
    value = read_vector(x + column, mask)
    result = (value - mean if CENTER else value) * rstd
    if has_weight:
        scale = read_vector(weight + column, mask)
        result *= scale if CENTER else scale + offset
    elif not CENTER:
        result *= 1.0 + offset
    if CENTER:  # noqa: SIM102 (this is settled while compiling)
        if has_bias:
            result += read_vector(bias + column, mask)
    tl.store(out + column, result, mask=mask)
    return _add_values(sums, coming, column, mask, CENTER)


@triton.jit
def normalize_by_vector(
    sources, affine, out, first, last, cols, eps, offset, CENTER: tl.constexpr, WIDTH: tl.constexpr
):
    """The rows from `first` to `last`."""
    T: tl.constexpr = out.dtype.element_ty
    x, residual, total, fused = sources
    zeros = tl.zeros((WIDTH,), tl.float32)
    start = first * cols
    if fused:
        tensors = x + start, residual + start, total + start
        _sweep(_add_residual, (zeros,), tensors, (last - first) * cols, CENTER)
        x = total
    summed = tl.sum(_sweep(_add_values, (zeros,), x + start, cols, CENTER)[0])
    for row in range(first, last):
        here, coming = x + row * cols, x + tl.minimum(row + 1, last - 1) * cols
        mean, variance = 0.0, average(summed, cols, T)
        if CENTER:
            mean = average(summed, cols, T)
            sums = _sweep(_add_deviations, (zeros, zeros), (here, mean), cols, CENTER)
            drift = average(tl.sum(sums[0]), cols, T)  # The rounding error of the first pass.
            variance = tl.maximum(average(tl.sum(sums[1]), cols, T) - drift * drift, 0.0)
            mean += drift
        rstd = inverse_root(variance + eps, T)
        arguments = here, coming, out + row * cols, affine, mean, rstd, offset
        summed = tl.sum(_sweep(_write, (zeros,), arguments, cols, CENTER)[0])
