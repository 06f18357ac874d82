"""Products of a few rows with large weights, whose time is that of reading the weights."""

import triton
import triton.language as tl

from .functions import gelu, gelu_tanh, silu
from .overlap import start_next_kernel, wait_for_earlier_kernels
from .products import by_dots, by_streams, by_threads, read_ahead

SILU, GELU = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _activate(x, activation, T: tl.constexpr):
    if activation == SILU:
        result = silu(x, T)
    elif activation == GELU:
        result = gelu(x, T)
    else:
        result = gelu_tanh(x, T)
    return result


@triton.jit
def decode_linear(
    x, norm, w0, w1, w2, b0, b1, b2, residual, out,
    rows, depth, n0, n1, n2, has_norm, biases, activation, has_residual, settled, eps,
    ROWS: tl.constexpr, OUTS: tl.constexpr, DEPTH: tl.constexpr, GATED: tl.constexpr = False,
    THREADS: tl.constexpr = 0, NORM: tl.constexpr = False, STREAMS: tl.constexpr = 0,
    WARPS: tl.constexpr = 1,
):  # fmt: skip
    """The products with up to three weights, of n0, n1 and n2 rows, side by side.

    Bit i of `biases` says whether weight i has a bias. With an `activation`, which needs a GATED
    variant, n1 and n2 are 0, and the product with w0 is the gate for that with w1.

    Only a variant with THREADS and NORM applies a norm. If no earlier kernel writes the weights and
    biases, they are `settled`, and the first of them are read while those kernels finish.
    """
    start_next_kernel()
    block, first_row = tl.program_id(0), 0
    if rows > ROWS:
        # Neighbouring programs take the same weights, so that those come from memory only once.
        row_blocks = tl.cdiv(rows, ROWS)
        block, first_row = block // row_blocks, block % row_blocks * ROWS
    blocks0, blocks1 = tl.cdiv(n0, OUTS), tl.cdiv(n1, OUTS)
    if GATED or block < blocks0:
        weight, bias, has_bias, size, place = w0, b0, biases & 1, n0, 0
    elif block < blocks0 + blocks1:
        weight, bias, has_bias, size, place = w1, b1, biases & 2, n1, n0
        block -= blocks0
    else:
        weight, bias, has_bias, size, place = w2, b2, biases & 4, n2, n0 + n1
        block -= blocks0 + blocks1
    RUN: tl.constexpr = OUTS // STREAMS if STREAMS else OUTS
    first, gap = block * RUN, tl.cdiv(size, OUTS) * RUN
    count, skipped = size - first, first.to(tl.int64) * depth
    source = (weight + skipped, w1 + skipped) if GATED else (weight + skipped,), count, depth
    output, row = tl.arange(0, OUTS)[:, None], first_row + tl.arange(0, ROWS)[None, :]
    if STREAMS:
        output = output // RUN * gap + output % RUN
    offsets = row.to(tl.int64) * (n0 + n1 + n2) + place + first + output
    mask = (output < count) & (row < rows)

    if settled == 0:
        wait_for_earlier_kernels(START_NEXT=False)
    if THREADS:
        ahead = read_ahead(source, (norm, has_norm), 0, OUTS, DEPTH)
    shift = tl.load(bias + first + output, mask=(output < count) & (has_bias != 0), other=0.0)
    if GATED:
        added = tl.load(b1 + first + output, mask=(output < count) & (biases & 2 != 0), other=0.0)
    wait_for_earlier_kernels(START_NEXT=False)

    if not GATED:
        added = tl.load(residual + offsets, mask=mask & (has_residual != 0), other=0.0)
    x += first_row.to(tl.int64) * depth
    if THREADS:
        products = by_threads(x, source, (norm, has_norm), ahead, eps, THREADS, NORM)
    elif STREAMS:
        products = by_streams(x, source, gap, OUTS, DEPTH, STREAMS)
    else:
        products = by_dots(x, rows - first_row, source, OUTS, DEPTH, ROWS, WARPS)
    result = products[0] + shift.to(tl.float32)
    if GATED:
        gate = _activate(result, activation, out.dtype.element_ty)
        result = gate * (products[1] + added.to(tl.float32))
    else:
        result += added.to(tl.float32)
    tl.store(out + offsets, result, mask=mask)
