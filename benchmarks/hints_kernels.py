"""The kernels of hints.py. They carry no hints: the project that it writes attaches them."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    left = tl.load(x + offs, mask=offs < n)
    right = tl.load(y + offs, mask=offs < n)
    tl.store(out + offs, left + right, mask=offs < n)


@triton.jit
def add_table(x, y, out, n, BLOCK: tl.constexpr, TABLE: tl.constexpr):
    """Streams through x, and reads the first TABLE elements of y again and again."""
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    left = tl.load(x + offs, mask=offs < n)
    right = tl.load(y + tl.program_id(0) % (TABLE // BLOCK) * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + offs, left + right, mask=offs < n)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    start, offs = tl.program_id(0) * n, tl.arange(0, BLOCK)
    row = tl.load(x + start + offs, mask=offs < n, other=float("-inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(out + start + offs, e / tl.sum(e), mask=offs < n)


@triton.jit
def row_sum(x, out, n, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, n, BLOCK):
        offs = first + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * n + offs, mask=offs < n, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def copy_pages(x, index, out, n, BLOCK: tl.constexpr):
    """Gathers pages whose starts are read from memory, so that their alignment is unknown."""
    start = tl.load(index + tl.program_id(0))
    offs = tl.arange(0, BLOCK)
    tl.store(out + tl.program_id(0) * BLOCK + offs, tl.load(x + start + offs))


@triton.jit
def gather(x, index, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = tl.load(index + offs)
    tl.store(out + offs, tl.load(x + places))


@triton.jit
def matmul(x, y, out, n, BLOCK: tl.constexpr):
    left = tl.make_tensor_descriptor(x, [n, n], [n, 1], [BLOCK, 64])
    right = tl.make_tensor_descriptor(y, [n, n], [n, 1], [64, BLOCK])
    result = tl.make_tensor_descriptor(out, [n, n], [n, 1], [BLOCK, BLOCK])
    row, col = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for k in range(0, n, 64):
        total = tl.dot(left.load([row, k]), right.load([k, col]), total)
    result.store([row, col], total.to(tl.float16))
