"""The forward operators of kiln_ops beside eager PyTorch, on the CPU.

python benchmarks/ops_cpu.py WHEEL FOLDER
"""

import functools
import importlib
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from _harness import Report, host_times, install
from ops_cases import TABLE, cases, draw


def main(wheel, folder):
    with tempfile.TemporaryDirectory() as site:
        sys.path.insert(0, site)
        ops = importlib.import_module(install(Path(wheel), Path(site)))
        level, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        file = Path(folder) / "ops_cpu.json"
        report = Report(file, torch=torch.__version__, simd=level, threads=threads)

        def compare(what, ours, eager, inputs, count):
            calls = {"ours": ours, "eager": eager}
            calls = {way: functools.partial(call, *inputs) for way, call in calls.items()}
            times = host_times(calls, count, rounds=41)
            report.add(what, times["ours"], times["eager"], "us", 1.0)

        for dtype in torch.float32, torch.bfloat16:
            for rows, cols, count in (256, 3584, 3), (1, 3584, 200):
                for name in (*TABLE, "add", "apply_rope", "dynamic_quantize"):
                    case = cases(ops, None)[name]
                    inputs = [draw(letter, rows, cols, "cpu", dtype) for letter in case.inputs]
                    compare(f"{name} {rows} x {cols} {dtype}", case.ours, case.eager, inputs, count)
            ways = ops.scaled_dot_product_attention, F.scaled_dot_product_attention
            compare(f"attention {dtype}", *ways, torch.randn(3, 1, 8, 512, 64, dtype=dtype), 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
