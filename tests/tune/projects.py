"""Small projects whose candidates are slow, wrong or fatal on purpose."""

import tomllib

from support import write_project

KERNELS = """
import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr, MODE: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    value = tl.load(x + offsets, mask=mask).to(tl.float32) * 2
    if MODE == "slow":
        for _ in range(300):
            value = tl.where(value > 1e9, tl.sin(value), value)
    if MODE == "wrong":
        value = tl.where(offsets == n - 1, value + 1, value)
    if MODE == "rounded":
        value = value * 1.000001
    if MODE == "overrun":
        tl.store(out + n, 7.0)
    if MODE == "unmasked":
        mask = offsets < n // BLOCK * BLOCK
    if MODE == "crash":
        tl.store(out + n.to(tl.int64) * 2**44, 7.0)
    if MODE == "hang":
        for _ in range(n.to(tl.int64) * 2**40):
            value = tl.sin(value)
    if MODE == "assert":
        tl.device_assert(n < 0, "this candidate fails")
    tl.static_assert(MODE != "uncompilable")
    tl.store(out + offsets, value, mask=mask)


@triton.jit
def pick(out, n, SMALL: tl.constexpr):
    # One candidate is quick for small n, the other for large n.
    value = tl.arange(0, 16).to(tl.float32) + n
    for _ in range(tl.where((n < 1000) == SMALL, 0, 20000)):
        value = tl.where(value < 0, tl.sin(value), value)
    tl.store(out + tl.arange(0, 16), value)


@triton.jit
def row_sum(x, out, cols, stride, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * stride + columns, mask=columns < cols, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(row, axis=0))


@triton.jit
def append(x, count, log, n, BLOCK: tl.constexpr):
    # Run again and again without restoring, this leaves `log` and fails its assertion.
    place = tl.load(count)
    tl.device_assert(place < 3, "the log is full")
    tl.store(log + place, n)
    tl.store(count, place + 1)
    for first in range(0, n, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        tl.store(x + offsets, tl.load(x + offsets, mask=offsets < n) + 1, mask=offsets < n)


@triton.jit
def transpose(x, out, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    out.store([column, row], x.load([row, column]).T)


@triton.jit
def gather(table, index, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = tl.load(index + offsets, mask=offsets < n, other=5)
    tl.device_assert((places >= 5) & (places < 50), "an index is out of range")
    tl.store(out + offsets, tl.log(tl.load(table + places)), mask=offsets < n)
"""

SCALE = """
[tool.kernelkiln.kernels.scale]
source = "kernels.py:scale"
dtypes = ["fp32", "fp16", "bf16"]
args = { x = "*T", out = "*T", n = "i32" }
extents = { x = "n", out = "n" }
grid = ["cdiv(n, BLOCK)"]
"""
PICK = """
[tool.kernelkiln.kernels.pick]
source = "kernels.py:pick"
args = { out = "*fp32", n = "i32" }
extents = { out = "min(n, 16)" }
grid = [1]
variants = [{ when = "n < 16", SMALL = true }, { when = "n <= 100000", SMALL = [true, false] }]
shapes = [{ n = 100 }, { n = 500 }, { n = 2000 }, { n = 50000 }]
"""
ROW_SUM = """
[tool.kernelkiln.kernels.row_sum]
source = "kernels.py:row_sum"
args = { x = "*fp32", out = "*fp32", rows = "i32", cols = "i32", stride = "i32" }
extents = { x = "rows * stride", out = "rows" }
grid = ["rows"]
"""
APPEND = """
[tool.kernelkiln.kernels.append]
source = "kernels.py:append"
args = { x = "*fp32", count = "*i32", log = "*i32", n = "i32" }
extents = { x = "n", log = 3 }
grid = [1]
variants = [{ BLOCK = [16, 256], debug = true }]
shapes = [{ n = 1024, count = { values = [0] } }]
"""


def scale(*modes, shapes="{ n = 4096 }", more=""):
    listed = ", ".join(f'"{mode}"' for mode in modes)
    variant = f"{{ BLOCK = 256, MODE = [{listed}]{more} }}"
    return f"{SCALE}variants = [{variant}]\nshapes = [{shapes}]\n"


def project(folder, *tables):
    return write_project(folder, "".join(tables), kernels_py=KERNELS)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def saved(result):
    return tomllib.loads(result.file.read_text())["kernels"]


def rejections(variant):
    """Each reason, by the candidate's values."""
    return dict(line.split(": ", 1) for line in variant.rejected)
