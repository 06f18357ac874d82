"""The kernels that benchmarks/tune.py tunes."""

import triton
import triton.language as tl


@triton.jit
def swiglu(gate, up, out, rows, cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < rows * cols
    g = tl.load(gate + offsets, mask=mask).to(tl.float32)
    tl.store(out + offsets, g * tl.sigmoid(g) * tl.load(up + offsets, mask=mask), mask=mask)


@triton.jit
def rms_norm(x, out, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * cols
    squares = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, cols, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        value = tl.load(x + start + columns, mask=columns < cols, other=0.0).to(tl.float32)
        squares += value * value
    scale = tl.rsqrt(tl.sum(squares, axis=0) / cols + 1e-6)
    for first in range(0, cols, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        value = tl.load(x + start + columns, mask=columns < cols).to(tl.float32)
        tl.store(out + start + columns, value * scale, mask=columns < cols)


@triton.jit
def matmul(a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        k = first + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0.0)
        right = tl.load(
            b + k[:, None] * N + columns, mask=(k[:, None] < K) & (columns < N), other=0.0
        )
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, mask=(rows < M) & (columns < N))
