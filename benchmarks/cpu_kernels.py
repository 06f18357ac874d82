"""The kernels that cpu_speed.py times. They are written as they would be for a GPU."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    total = tl.load(x + offsets, mask).to(tl.float32) + tl.load(y + offsets, mask).to(tl.float32)
    tl.store(out + offsets, total, mask)


@triton.jit
def gelu(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    values = tl.load(x + offsets, mask).to(tl.float32)
    tl.store(out + offsets, 0.5 * values * (1 + tl.erf(values * 0.7071067811865476)), mask)


@triton.jit
def softmax(x, out, rows, cols, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * cols + columns, columns < cols
    values = tl.load(x + offsets, mask, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(out + offsets, powers / tl.sum(powers, 0), mask)


@triton.jit
def layer_norm(x, weight, bias, out, rows, cols, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * cols + columns, columns < cols
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    centred = tl.where(mask, values - tl.sum(values, 0) / cols, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / cols + 1e-5)
    gain = tl.load(weight + columns, mask).to(tl.float32)
    shift = tl.load(bias + columns, mask).to(tl.float32)
    tl.store(out + offsets, centred * scale * gain + shift, mask)


@triton.jit
def matmul(a, b, out, m, n, k, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))
