"""The example's wheel beside PyTorch eager on the CPU, and a rebuild beside a cold build.

Usage: python benchmarks/launch_cpu.py OUTPUT_FOLDER [--no-build-times]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from _harness import EXAMPLE, Report, host_times, load

import kernelkiln


def small_launch(report: Report, kernels) -> None:
    x, y, out = torch.randn(3, 1, 256)
    calls = {
        "ours": lambda: kernels["add"](x, y, out, 1, 256),
        "torch": lambda: torch.add(x, y, out=out),
    }
    report.add(
        "a launch on 256 elements, to torch.add(out=)", *host_times(calls, 5000).values(), "us", 1
    )


def operators(report: Report, kernels, dtype: torch.dtype, rows: int, cols: int) -> None:
    x, y, out = (torch.randn(rows, cols).to(dtype) for _ in range(3))
    pairs = {
        "add": ((x, y), lambda: torch.add(x, y, out=out)),
        "gelu": ((x,), lambda: torch._C._nn.gelu(x, out=out)),
        "softmax": ((x,), lambda: torch.softmax(x, -1, out=out)),
    }
    for name, (inputs, theirs) in pairs.items():
        calls = {"ours": lambda: kernels[name](*inputs, out, rows, cols), "torch": theirs}  # noqa: B023
        times = host_times(calls, count=max(1, 2**23 // x.numel()))
        what = f"{name}, {str(dtype)[6:]}, {rows} x {cols}, threads: {torch.get_num_threads()}"
        report.add(what, *times.values(), "us", 1)


def rebuild(report: Report, what: str, project: Path, scratch: Path) -> None:
    """The whole command, Python's start included."""
    env = {**os.environ, "KERNELKILN_CACHE": tempfile.mkdtemp(dir=scratch)}
    command = [sys.executable, "-m", "kernelkiln", "build", project, "-o", scratch / "dist"]
    times = []
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run(command, env=env, check=True, capture_output=True)
        times.insert(0, time.perf_counter() - start)
    report.add(f"rebuild of {what}, to a cold build", *times, "s", 0.1)


def main(output: Path, build_times: bool) -> None:
    most = torch.get_num_threads()
    level = torch.backends.cpu.get_cpu_capability()
    report = Report(output / "launch_cpu.json", torch=torch.__version__, cores=most, simd=level)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (wheel,) = kernelkiln.build_wheel(EXAMPLE, targets=["cpu"], output=scratch).wheels
        kernels = load(wheel, scratch / "site")
        small_launch(report, kernels)
        for threads in sorted({1, most}):
            torch.set_num_threads(threads)
            for dtype in torch.float32, torch.bfloat16:
                for shape in (64, 1024), (4096, 4096):
                    operators(report, kernels, dtype, *shape)
        if build_times:
            rebuild(
                report, "the starter project", kernelkiln.init_project(scratch / "new"), scratch
            )
            rebuild(report, "the example", EXAMPLE, scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--no-build-times" not in sys.argv)
