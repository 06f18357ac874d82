"""A wheel beside Triton's JIT and PyTorch on a Hopper GPU: launches, start-up and device time.

Usage: python benchmarks/launch_gpu.py OUTPUT_FOLDER
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from _harness import EXAMPLE, Report, host_times, install, load
from liger_kernel.ops.rms_norm import _rms_norm_forward_kernel as rms_norm
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelkiln

sys.path.insert(0, str(EXAMPLE))
import kernels as jit

TARGET = "cuda:sm_90"
# PyTorch and the CUDA context are up before the clock starts, as they are in a serving process.
FIRST_RESULT = """
import time, torch
x = torch.ones(4, 1024, device="cuda", dtype=torch.bfloat16)
out = torch.empty_like(x)
torch.cuda.synchronize()
start = time.perf_counter()
{}
torch.cuda.synchronize()
elapsed = time.perf_counter() - start
assert (out == 2).all()
print(elapsed * 1e3)
"""
SIZED = """
[project]
name = "sized-{count}"
version = "1"
[tool.kernelkiln.kernels.add]
source = "{source}:add"
dtypes = ["bf16"]
args = {{ lhs = "*T", rhs = "*T", out = "*T", rows = "i64", cols = "i64" }}
grid = ["cdiv(rows * cols, BLOCK)"]
variants = [{variants}]
"""


def launches(report: Report, kernels) -> None:
    x, y, out = torch.randn(3, 4, 1024, device="cuda", dtype=torch.bfloat16)
    times = host_times(
        {
            "ours": lambda: kernels["add"](x, y, out, 4, 1024),
            "Triton's kernel[grid]": lambda: jit.add[4,](x, y, out, 4, 1024, BLOCK=1024),
            "torch.add(out=)": lambda: torch.add(x, y, out=out),
        },
        count=500,
        settle=torch.cuda.synchronize,
    )
    for peer, at_most in ("Triton's kernel[grid]", 0.3), ("torch.add(out=)", 0.65):
        report.add(f"host time of a launch, to {peer}", times["ours"], times[peer], "us", at_most)


def first_result(code: str, path: Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "PYTHONPATH": paths, "TRITON_CACHE_DIR": cache}
        return float(
            subprocess.check_output([sys.executable, "-c", FIRST_RESULT.format(code)], env=env)
        )


def start_up(report: Report, scratch: Path) -> None:
    """In the large wheel each variant has its own binary, and the call takes the last."""
    codes = {}
    for count in 1, 1000:
        others = "".join(f'{{ when = "cols == {n}", BLOCK = 1024 }},' for n in range(1, count))
        text = SIZED.format(
            count=count, source=EXAMPLE / "kernels.py", variants=others + "{ BLOCK = 1024 }"
        )
        (scratch / "pyproject.toml").write_text(text)
        name = install(
            kernelkiln.build_wheel(scratch, targets=[TARGET]).wheels[0], scratch / "sized"
        )
        codes[count] = f"import {name}; {name}.load()['add'](x, x, out, 4, 1024)"
    rounds = [[first_result(code, scratch / "sized") for code in codes.values()] for _ in range(3)]
    one, many = map(statistics.median, zip(*rounds, strict=True))
    cold = first_result("import kernels; kernels.add[4,](x, x, out, 4, 1024, BLOCK=1024)", EXAMPLE)
    report.add("import to first result, to Triton with an empty cache", one, cold, "ms", 0.01)
    report.add("the same with 1,000 variants", many, cold, "ms", 0.01)
    report.add("1,000 variants, to one", many, one, "ms", None)


def device_times(ours, theirs, repeats: int = 10) -> list[float]:
    """Microseconds by CUDA graph replay: the median of interleaved rounds."""
    graphs, times = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], [[], []]
    for graph, call in zip(graphs, (ours, theirs), strict=True):
        call()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                call()
    for turn in range(60):
        side = (turn + turn // 2) % 2  # A B B A, so that a drifting clock favours neither
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graphs[side].replay()
        end.record()
        end.synchronize()
        times[side].append(start.elapsed_time(end) * 1e3 / repeats)
    return [statistics.median(each) for each in times]


def device(report: Report, kernels) -> None:
    rows, cols, size = 16384, 4096, 4096
    x, y, out = torch.randn(3, rows, cols, device="cuda", dtype=torch.bfloat16)
    rstd, flat = torch.empty(rows, device="cuda"), (rows * cols // 1024,)
    a, b, c = x[:size], y[:size], out[:size]
    blocks = [128, 64], [64, 256], [128, 256]
    tiles = [TensorDescriptor.from_tensor(*each) for each in zip((a, b, c), blocks, strict=True)]
    norm = out, cols, x, cols, y[0]
    pairs = {
        "add": ((x, y, out, rows, cols), lambda: jit.add[flat](x, y, out, rows, cols, 1024)),
        "gelu": ((x, out, rows, cols), lambda: jit.gelu[flat](x, out, rows, cols, 1024)),
        "softmax": (
            (x, out, rows, cols),
            lambda: jit.softmax[rows,](x, out, cols, cols, num_warps=8),
        ),
        "rms_norm": (
            (*norm, rstd, rows, cols, 1e-6, 0.0),
            lambda: rms_norm[rows,](*norm, 1, rstd, 1, cols, 1e-6, 0.0, 0, True, cols, num_warps=8),
        ),
        "matmul": (
            (a, b, c, size, size, size),
            lambda: jit.matmul[32, 16](*tiles, size, 128, 256, 64, num_warps=8, num_stages=3),
        ),
    }
    for name, (arguments, theirs) in pairs.items():
        times = device_times(lambda: kernels[name](*arguments), theirs)  # noqa: B023
        report.add(f"device time of {name}, to Triton's JIT", *times, "us", 1.02)


def main(output: Path) -> None:
    versions = {"torch": torch.__version__, "triton": triton.__version__}
    report = Report(output / "launch_gpu.json", gpu=torch.cuda.get_device_name(), **versions)
    with tempfile.TemporaryDirectory() as scratch:
        (wheel,) = kernelkiln.build_wheel(EXAMPLE, targets=[TARGET], output=scratch).wheels
        kernels = load(wheel, Path(scratch, "site"))
        launches(report, kernels)
        device(report, kernels)
        start_up(report, Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
