"""A small library of ordinary Triton code, on NumPy arrays. Tests record and serve copies of it."""

import numpy as np
import triton
import triton.language as tl

GAIN = tl.constexpr(2.0)


@triton.jit
def amplify(value):
    return value * GAIN


@triton.jit
def negate(value):
    return -value


@triton.jit
def scale_kernel(x, out, bias, n, stride, factor, BLOCK: tl.constexpr, BATCH: tl.constexpr = 1):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = amplify(tl.load(x + offsets * stride, offsets < n)) * factor
    if bias is not None:
        value += tl.load(bias + offsets, offsets < n)
    tl.store(out + offsets, value, offsets < n)


def scale(x, bias=None, block=64, factor=1.5, **more):
    out = np.zeros(len(x), x.dtype)
    stride = x.strides[0] // x.itemsize
    scale_kernel[(triton.cdiv(len(x), block),)](x, out, bias, len(x), stride, factor, block, **more)
    return out


@triton.jit
def apply_kernel(x, out, FUNCTION: tl.constexpr, SHAPE: tl.constexpr, VIA: tl.constexpr):
    offsets = tl.arange(0, SHAPE[0])
    tl.store(out + offsets, FUNCTION(tl.load(x + offsets).to(VIA)))


def apply(x, function, via=tl.float32):
    out = np.zeros_like(x)
    apply_kernel[(1,)](x, out, function, (len(x),), via)
    return out


@triton.jit
def unflatten(SIZE: tl.constexpr):
    return tl.program_id(0) % SIZE, tl.program_id(0) // SIZE


@triton.jit
def swap_kernel(x, out, T, B: tl.constexpr, D: tl.constexpr):
    batch, step = unflatten(B)
    columns = tl.arange(0, D)
    row = tl.load(x + (batch * T + step) * D + columns)
    tl.store(out + step * (B * D) + batch * D + columns, row)


def swap(x):
    batch, steps, width = x.shape
    out = np.zeros((steps, batch, width), x.dtype)
    swap_kernel[(batch * steps,)](x, out, steps, batch, width)
    return out


timed = []


def _rigged(call, quantiles):
    """Small blocks win on short rows, and large ones on long rows."""
    call()
    size, block = timed[-1]
    return [float(block if size < 500 else -block)] * 3


@triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})
@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=warps) for block in (32, 128) for warps in (2, 4)],
    key=["n"],
    do_bench=_rigged,
    pre_hook=lambda args, reset_only=False: timed.append((args["n"], args["BLOCK"])),
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def shift_kernel(x, out, bias, n, BLOCK: tl.constexpr, HAS_BIAS: tl.constexpr, EVEN: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + offsets) if EVEN else tl.load(x + offsets, offsets < n)
    if HAS_BIAS:
        value += tl.load(bias)
    tl.store(out + offsets, value + 1, offsets < n)


def shift(x, bias=None):
    out = np.zeros_like(x)
    shift_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, bias=bias, n=len(x))
    return out


def workload():
    x = np.arange(1000, dtype=np.float32)
    scale(x[:200])
    scale(x[:200], bias=x)
    scale(x[:200], block=256)
    scale(x[:200].astype(np.float64))
    apply(x[:8], negate)
    swap(x[:48].reshape(2, 3, 8))
    shift(x[:100])
    shift(x)
