"""Hinted kernels beside their unhinted twins, with inputs and references, as one project.

As a script it takes a wheel and names of cases, and runs them for compute-sanitizer to watch.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from hints import hinted
from support import import_wheel, write_project

PACKAGE = "hint_cases"
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "i32": torch.int32, "i8": torch.int8}

# Each iteration reads what the one before has written.
CARRY = """
@triton.jit
def kernel(out, n, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    for row in range(n - 1):  # <loop>
        above = tl.load(out + row * BLOCK + offs)  # <load>
        tl.store(out + (row + 1) * BLOCK + offs, above + 1)
"""

# The loaded tile is first needed after its memory has been overwritten.
MOVE = """
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    old = tl.load(x + offs, mask=offs < n)  # <load>
    tl.store(x + offs, 0, mask=offs < n)
    tl.store(out + offs, old, mask=offs < n)
"""

# Two tiles of different orders in flight at once, one through a helper, with a tile as `other`.
TRANSPOSED_ADD = """
@triton.jit
def fetch(pointers, mask, other):
    return tl.load(pointers, mask=mask, other=other)  # <load>

@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    rows, cols = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < n) & (cols < n)
    straight = fetch(x + rows * n + cols, inside, (rows - cols).to(x.dtype.element_ty))
    turned = tl.load(x + cols * n + rows, mask=inside, other=3)  # <load>
    tl.store(out + rows * BLOCK + cols, straight + turned)
"""


# Small tiles take the layouts of what they are broadcast into, so several threads hold each value.
SCALED = """
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    steps = tl.arange(0, BLOCK)
    scale = tl.load(x + steps, mask=steps < n, other=2)  # <load>
    tile = tl.zeros([BLOCK, BLOCK], tl.int32)
    if n > 8:
        tile += tl.load(x + steps, mask=steps < n, other=-1)[None, :]  # <load>
    tl.store(out + steps[:, None] * BLOCK + steps, tile * scale[:, None] + 1)
"""


def _random(dtype, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(-20, 20, shape, generator=generator).to(dtype)


# Each gives the tensors, of which the last is the output, the grid, and the expected output.
def _softmax(dtype, n, block):
    x = _random(dtype, 5, n) - 6  # A masked lane that read as 0 would be the row's maximum.
    return [x, torch.zeros_like(x)], (5, 1), x.double().softmax(1)


def _row_sum(dtype, n, block):
    x = _random(dtype, 3, n)
    return [x, x.new_zeros(3)], (3, 1), x.double().sum(1) + -n % block


def _gather(dtype, n, block):
    x, starts = _random(dtype, n), torch.arange(n // 4).flip(0) * 4
    index = (starts[:, None] + torch.arange(4)).flatten()
    return [x, index.int(), torch.zeros_like(x)], (n // block, 1), x[index]


def _matmul(dtype, n, block):
    a, b = _random(dtype, 2, n, n) / 4
    return [a, b, torch.zeros_like(a)], (n // block, n // block), a.double() @ b.double()


def _carry(dtype, n, block):
    out = _random(dtype, n, block)
    return [out], (1, 1), out[:1] + torch.arange(n)[:, None]


def _move(dtype, n, block):
    x = _random(dtype, n)
    return [x, torch.zeros_like(x)], (-(-n // block), 1), x


def _transposed_add(dtype, n, block):
    x, steps = _random(dtype, n, n), torch.arange(block)
    expected = (steps[:, None] - steps + 3).double()
    expected[:n, :n] = x.double() + x.double().T
    return [x, x.new_zeros(block, block)], (1, 1), expected


def _scaled(dtype, n, block):
    x = _random(dtype, n)
    scale, row = (torch.cat([x, x.new_full([block - n], other)]) for other in (2, -1))
    return [x, x.new_zeros(block, block)], (1, 1), scale[:, None] * row * (n > 8) + 1


class Subject(NamedTuple):
    source: str
    tensors: str
    inputs: object
    sizes: tuple[int, ...]
    dtype: str = "fp32"
    block: int = 1024
    options: str = ""
    gpu_only: bool = False


_SOFTMAX = Subject(hinted.SOFTMAX, "x out", _softmax, (1024, 1008, 1001, 1))
_MATMUL = Subject(hinted.MATMUL, "a b out", _matmul, (256,), "fp16", 64)
SUBJECTS = {
    "softmax": _SOFTMAX,
    "softmax_half": _SOFTMAX._replace(dtype="fp16"),
    "softmax_tiny": _SOFTMAX._replace(block=16, sizes=(16, 11)),
    "row_sum": Subject(hinted.ROW_SUM, "x out", _row_sum, (8192, 5136, 3001, 7)),
    "gather": Subject(hinted.GATHER, "x index out", _gather, (4096,)),
    "matmul": _MATMUL._replace(options=", num_stages = 1"),
    "tma": _MATMUL._replace(source=hinted.TMA_MATMUL, block=128, gpu_only=True),
    "carry": Subject(CARRY, "out", _carry, (9,), "i32"),
    "move": Subject(MOVE, "x out", _move, (4096, 3000), "i8"),
    "transposed": Subject(TRANSPOSED_ADD, "x out", _transposed_add, (64, 48, 33), block=64),
    "scaled": Subject(SCALED, "x out", _scaled, (64, 37, 5), "i32", 64),
}
CASES = {
    "staged": ("softmax", {"load": "shared_memory"}),
    "staged_half": ("softmax_half", {"load": "dma, evict_first"}),
    "staged_tiny": ("softmax_tiny", {"load": "shared_memory"}),
    "evicting": ("softmax", {"load": "evict_first", "store": "evict_last"}),
    "global": ("softmax", {"load": "cache_global", "store": "cache_global"}),
    "streaming": ("softmax", {"load": "streaming", "store": "streaming"}),
    "pipelined": ("row_sum", {"loop": "num_stages=4"}),
    "buffered": ("row_sum", {"load": "multibuffer, evict_last"}),
    "unrolled": ("row_sum", {"loop": "unroll=3", "load": "dma"}),
    "all_at_once": ("row_sum", {"loop": "unroll=2, num_stages=3", "load": "shared_memory"}),
    "promised": ("gather", {"index": "multiple_of=4, contiguous=4"}),
    "staged_dot": ("matmul", {"load": "shared_memory, dot_pad_only_k", "loop": "bind_sub_block"}),
    "pipelined_dot": ("matmul", {"loop": "num_stages=3"}),
    "specialized": ("tma", {"loop": "warp_specialize"}),
    "carried": ("carry", {"loop": "num_stages=4", "load": "dma"}),
    "moved": ("move", {"load": "shared_memory"}),
    "staged_small": ("scaled", {"load": "shared_memory"}),
    "staged_twice": ("transposed", {"load": "shared_memory"}),
}


def names(gpu):
    return [name for name, (subject, _) in CASES.items() if gpu or not SUBJECTS[subject].gpu_only]


def write(folder, gpu):
    twins = {CASES[name][0]: (CASES[name][0], {}) for name in names(gpu)}
    tables, files = [], {}
    for name, (key, hints) in (twins | {name: CASES[name] for name in names(gpu)}).items():
        subject = SUBJECTS[key]
        kinds = {t: "i32" if t == "index" else subject.dtype for t in subject.tensors.split()}
        args = "".join(f'{tensor} = "*{kind}", ' for tensor, kind in kinds.items())
        files[f"case_{name}_py"] = hinted.HEAD + hinted.fill(subject.source, **hints)
        tables += [
            f'[tool.kernelkiln.kernels.{name}]\nsource = "case_{name}.py:kernel"',
            f'args = {{ {args}n = "i32", across = "i32", down = "i32" }}',
            'grid = ["across", "down"]',
            f"variants = [{{ BLOCK = {subject.block}{subject.options if gpu else ''} }}]",
        ]
    return write_project(folder, "\n".join(tables), name=PACKAGE, **files)


def check(kernels, name, device):
    """The hinted kernel gives its twin's very bits, and those are right."""
    key = CASES[name][0]
    subject = SUBJECTS[key]
    for n in subject.sizes:
        tensors, grid, expected = subject.inputs(DTYPES[subject.dtype], n, subject.block)
        outputs = []
        for kernel in kernels[name], kernels[key]:
            copies = [tensor.to(device, copy=True) for tensor in tensors]
            kernel(*copies, n, *grid)
            outputs.append(copies[-1].cpu())
        assert torch.equal(*outputs), f"{name} differs from {key} at n = {n}"
        rtol, atol = (2e-3, 1e-4) if subject.dtype == "fp16" else (1e-4, 1e-6)
        torch.testing.assert_close(outputs[0].double(), expected.double(), rtol=rtol, atol=atol)


if __name__ == "__main__":
    loaded = import_wheel(Path(sys.argv[1])).load()
    for case in sys.argv[2:]:
        check(loaded, case, "cuda")
    print(f"{len(sys.argv) - 2} cases ran")
