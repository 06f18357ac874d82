"""Kernels that show what the launcher passed them."""

import triton
import triton.language as tl


@triton.jit
def scalars(out, tiny, half, brain, single, double, flag, whole, wide):
    tl.store(out, tiny.to(tl.float64))
    tl.store(out + 1, half.to(tl.float64))
    tl.store(out + 2, brain.to(tl.float32).to(tl.float64))
    tl.store(out + 3, single.to(tl.float64))
    tl.store(out + 4, double)
    tl.store(out + 5, flag.to(tl.float64))
    tl.store(out + 6, whole.to(tl.float64))
    tl.store(out + 7, wide.to(tl.float64))


@triton.jit
def scale(x, out, cols, stride, factor, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * cols
    columns = tl.arange(0, BLOCK)
    values = tl.load(x + (row + columns) * stride, mask=columns < cols)
    tl.store(out + row + columns, values * factor, mask=columns < cols)


@triton.jit
def count(out):
    place = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    tl.atomic_add(out + place * tl.num_programs(0) + tl.program_id(0), 1)


@triton.jit
def spin(out, steps):
    value = tl.load(out + tl.program_id(0))
    for _ in range(steps):
        value = value * 0.5 + 1
    tl.store(out + tl.program_id(0), value)


@triton.jit
def copy_tile(source, target):
    place = [tl.program_id(0) * 32, 0]
    target.store(place, source.load(place))


@triton.jit
def describe_on_device(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [32, 64])
    target = tl.make_tensor_descriptor(out, [rows, 64], [64, 1], [32, 64])
    target.store([tl.program_id(0) * 32, 0], source.load([tl.program_id(0) * 32, 0]))


@triton.jit
def square(x, out, N: tl.constexpr):
    places = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + places)
    tl.store(out + places, tl.dot(tile, tl.load(x + N * N + places)))
