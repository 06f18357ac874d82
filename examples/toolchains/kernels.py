import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, m, n, k, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK_K):
        across = start + tl.arange(0, BLOCK_K)[None, :]
        down = start + tl.arange(0, BLOCK_K)[:, None]
        in_a, in_b = (rows < m) & (across < k), (down < k) & (cols < n)
        left = tl.load(a + rows * k + across, mask=in_a, other=0.0)  # @hint: dot_pad_only_k
        right = tl.load(b + down * n + cols, mask=in_b, other=0.0)  # @hint: npu: multibuffer
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + cols, total, mask=(rows < m) & (cols < n))
