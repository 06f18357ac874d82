"""How near tuned rules come to the best candidate, on shapes that tuning never saw.

    python benchmarks/tune.py OUTPUT_FOLDER [--device cpu|cuda]

It tunes three kernels, builds their wheel, and builds a second wheel in which each candidate is a
kernel of its own. Both are then timed in a way that shares no code with the tuner.
"""

import argparse
import itertools
import json
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import _harness
import tomlkit

from kernelkiln import build_wheel, tune

GOAL = 1.05
ROUNDS = 7
ELEMENTS = "rows * cols"
KERNELS = {
    "swiglu": {
        "extents": {"gate": ELEMENTS, "up": ELEMENTS, "out": ELEMENTS},
        "grid": [f"cdiv({ELEMENTS}, BLOCK)"],
    },
    "rms_norm": {"extents": {"x": ELEMENTS, "out": ELEMENTS}, "grid": ["rows"]},
    "matmul": {
        "extents": {"a": "M * K", "b": "K * N", "out": "M * N"},
        "grid": ["cdiv(M, BM)", "cdiv(N, BN)"],
    },
}


def table(names, rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def lattice(names, *axes):
    return table(names, itertools.product(*axes))


# For each kernel: the candidates, the shapes for tuning, and the shapes for judging.
CASES = {
    "cuda": {
        "swiglu": (
            lattice("BLOCK num_warps", [1024, 256, 2048, 8192], [4, 8]),
            lattice("rows cols", [1, 32, 512, 8192], [1024, 8192]),
            lattice("rows cols", [4, 100, 1500, 6000], [3072, 11008]),
        ),
        "rms_norm": (
            [
                *lattice("BLOCK num_warps", [1024, 4096, 16384], [4, 16]),
                {"BLOCK": 512, "num_warps": 2},
            ],
            lattice("rows cols", [8, 256, 4096], [512, 2048, 4096, 16384]),
            lattice("rows cols", [20, 600, 3000], [768, 3072, 5120, 12288]),
        ),
        "matmul": (
            table(
                "BM BN BK num_warps num_stages",
                [
                    (128, 128, 32, 4, 4),
                    (128, 256, 64, 8, 3),
                    (128, 128, 64, 8, 4),
                    (64, 128, 64, 4, 4),
                    (64, 64, 128, 4, 4),
                    (16, 64, 128, 4, 4),
                ],
            ),
            lattice("M N K", [16, 64, 256, 1024, 4096], [1024, 4096, 8192], [4096]),
            lattice("M N K", [8, 100, 700, 3000], [2048, 6144], [3072]),
        ),
    },
    "cpu": {
        "swiglu": (
            lattice("BLOCK", [1024, 64, 256, 4096, 16384]),
            lattice("rows cols", [1, 16, 256], [256, 4096]),
            lattice("rows cols", [2, 7, 100, 400], [768, 3000]),
        ),
        "rms_norm": (
            lattice("BLOCK", [1024, 64, 256, 4096]),
            lattice("rows cols", [8, 256], [128, 512, 2048, 8192]),
            lattice("rows cols", [20, 150], [192, 768, 3072, 5120]),
        ),
        "matmul": (
            table(
                "BM BN BK",
                [(64, 64, 32), (16, 64, 64), (32, 128, 64), (128, 128, 128), (256, 256, 128)],
            ),
            lattice("M N K", [8, 32, 128, 512], [128, 512, 1024], [512]),
            lattice("M N K", [12, 60, 250, 768], [256, 768], [384]),
        ),
    },
}
DTYPES = {"cuda": ("bf16", "bfloat16"), "cpu": ("fp32", "float32")}


def write_project(folder, device, kernels):
    """`kernels` gives each name its function, its one variant and its shapes."""
    tables = {}
    for name, (function, variant, shapes) in kernels.items():
        args = dict.fromkeys(KERNELS[function]["extents"], f"*{DTYPES[device][0]}")
        tables[name] = {
            "source": f"kernels.py:{function}",
            "args": args | dict.fromkeys(CASES[device][function][1][0], "i32"),
            **KERNELS[function],
            "variants": [variant],
            "shapes": shapes,
        }
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("tune_kernels.py"), folder / "kernels.py")
    project = {"name": folder.name, "version": "1"}
    document = {"project": project, "tool": {"kernelkiln": {"kernels": tables}}}
    (folder / "pyproject.toml").write_text(tomlkit.dumps(document))
    return folder


def load(folder, target):
    return _harness.load(build_wheel(folder, targets=[target]).wheels[0], folder / "site")


def arguments(torch, device, function, shape):
    sizes = [
        torch.Size(shape[name] for name in extent.split(" * "))
        for extent in KERNELS[function]["extents"].values()
    ]
    dtype = getattr(torch, DTYPES[device][1])
    return [*(torch.randn(size, dtype=dtype, device=device) for size in sizes), *shape.values()]


def cpu_timers(torch, kernels, make):
    call = make()

    def timer(kernel):
        def seconds():
            times, end = [], time.perf_counter() + 0.01
            while len(times) < 3 or time.perf_counter() < end:
                start = time.perf_counter()
                kernel(*call)
                times.append(time.perf_counter() - start)
            return statistics.median(times)

        return seconds

    return [timer(kernel) for kernel in kernels]


def gpu_timers(torch, kernels, make):
    """Each replays a CUDA graph whose launches have their own tensors, none of them in L2."""
    calls = [make()]
    size = sum(each.nbytes for each in calls[0] if torch.is_tensor(each))
    calls += [make() for _ in range(min(max(2**28 // size, 2), 16) - 1)]
    flush = torch.ones(2**27, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timer(kernel):
        kernel(*calls[0])
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for call in calls:
                kernel(*call)
            graph.capture_end()

        def seconds():
            flush.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / len(calls)

        return seconds

    return [timer(kernel) for kernel in kernels]


def judge(torch, device, function, tuned, separate):
    candidates, seen, unseen = CASES[device][function]
    kernels = [tuned[function], *(separate[f"{function}{i}"] for i in range(len(candidates)))]
    for shape in unseen:
        assert shape not in seen
        timers = (cpu_timers if device == "cpu" else gpu_timers)(
            torch, kernels, lambda shape=shape: arguments(torch, device, function, shape)
        )
        rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        ours, *theirs = (min(column) * 1e6 for column in zip(*rounds, strict=True))
        yield {"kernel": function, "shape": shape, "tuned_us": ours, "candidates_us": theirs}


def summary(rows):
    """Each is a geometric mean of the time over that of the best candidate for the shape."""

    def mean(pick):
        return statistics.geometric_mean(pick(row) / min(row["candidates_us"]) for row in rows)

    return {
        "tuned": mean(lambda row: row["tuned_us"]),
        "default": mean(lambda row: row["candidates_us"][0]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", choices=list(CASES), default="cpu")
    options = parser.parse_args()
    device, cases = options.device, CASES[options.device]
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        listed = {name: (name, {"configs": case[0]}, case[1]) for name, case in cases.items()}
        single = {
            f"{name}{index}": (name, candidate, [])
            for name, case in cases.items()
            for index, candidate in enumerate(case[0])
        }
        folders = [
            write_project(Path(scratch, name), device, kernels)
            for name, kernels in (("tuned", listed), ("separate", single))
        ]
        result = tune(folders[0], device=device, cache=False)
        shutil.copy(result.file, options.output)
        wheels = pool.map(load, folders, [result.target] * 2)
        import torch  # Meanwhile, and not before: tuning needs none in this process.

        wheels = list(wheels)
        rows = [row for name in cases for row in judge(torch, device, name, *wheels)]
    means = {name: summary([row for row in rows if row["kernel"] == name]) for name in cases}
    means["all"] = summary(rows)
    variants = [vars(each) for each in result.variants]
    report = {"device": result.device, "means": means, "shapes": rows, "tuning": variants}
    (options.output / f"tune-{device}.json").write_text(json.dumps(report, indent=1))
    print(f"{result.device}: tuned in {result.seconds:.1f} s", *result.notes, sep="\n")
    print(f"Time over the best candidate's, on {len(rows)} unseen shapes, in geometric mean:")
    for name, mean in means.items():
        print(f"  {name:10} tuned {mean['tuned']:.3f}  default {mean['default']:.3f}")
    print(f"The goal of {GOAL} is {'met' if means['all']['tuned'] <= GOAL else 'MISSED'}.")


if __name__ == "__main__":
    main()
