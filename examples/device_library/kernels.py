import mymath  # the build makes this module out of mymath.c
import triton
import triton.language as tl


@triton.jit
def softplus(x, out, rows, cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < rows * cols
    tl.store(out + offsets, mymath.softplus(tl.load(x + offsets, inside)), inside)


@triton.jit
def polar(x, y, radius, angle, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    r, theta = mymath.to_polar(tl.load(x + offsets, inside), tl.load(y + offsets, inside))
    tl.store(radius + offsets, r, inside)
    tl.store(angle + offsets, theta, inside)
