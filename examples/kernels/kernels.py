"""Ordinary Triton kernels. Nothing in them knows of kernelkiln."""

import triton
import triton.language as tl


@triton.jit
def add(lhs, rhs, out, rows, cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < rows * cols
    total = tl.load(lhs + offsets, mask=mask) + tl.load(rhs + offsets, mask=mask)
    tl.store(out + offsets, total, mask=mask)


@triton.jit
def gelu(x, out, rows, cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < rows * cols
    value = tl.load(x + offsets, mask=mask).to(tl.float32)
    tl.store(out + offsets, 0.5 * value * (1 + tl.erf(value * 0.7071067811865476)), mask=mask)


@triton.jit
def softmax(x, out, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * cols
    columns = tl.arange(0, BLOCK)
    mask = columns < cols
    row = tl.load(x + start + columns, mask=mask, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + start + columns, powers * (1 / tl.sum(powers, axis=0)), mask=mask)


@triton.jit
def matmul(a, b, out, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """`a`, `b` and `out` are tensor descriptors, which Hopper's copy engine (TMA) reads."""
    row = tl.program_id(0) * BLOCK_M
    column = tl.program_id(1) * BLOCK_N
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_K):
        total = tl.dot(a.load([row, k]), b.load([k, column]), total)
    out.store([row, column], total.to(out.dtype))
