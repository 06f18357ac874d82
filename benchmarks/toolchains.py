"""What a toolchain costs, beside installing the same wheels with pip.

python benchmarks/toolchains.py OUTPUT_FOLDER
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "toolchains"
REPEATS = 5


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def kiln(*arguments):
    return seconds("kernelkiln", *arguments)


def measure_patched(project):
    recipe, figures = project / "patched.toml", {}
    figures["first toolchain from the installed Triton, s"] = kiln("toolchain", "build", recipe)
    patch = next((project / "patches").iterdir())
    patch.write_text(patch.read_text().replace("asked", "wanted"))
    figures["after editing its patch, s"] = kiln("toolchain", "build", recipe)

    build = "build", project, "--target", "cuda:sm_90"
    pairs = [(kiln(*build), kiln(*build, "--toolchain", "installed")) for _ in range(REPEATS + 1)]
    inside, outside = map(statistics.median, zip(*pairs[1:], strict=True))
    figures["cached build with the toolchain, s"] = inside
    figures["cached build without, s"] = outside
    figures["an existing toolchain adds, s (target: under 1)"] = inside - outside
    return figures


def measure_ascend(scratch):
    """Neither side downloads: the toolchain is built once to fetch its wheels, then again."""
    kiln("toolchain", "build", "ascend")
    store = scratch / "cache" / "toolchains-v1"
    for part in "ready", "bases":
        shutil.rmtree(store / part)
    ours = kiln("toolchain", "build", "ascend")
    wheels = store.glob("downloads/*/*.whl")
    peer = seconds(
        "pip", "install", "--no-deps", "--no-index", "--target", scratch / "pip", *wheels
    )
    return {
        "ascend toolchain from downloaded wheels, s": ours,
        "pip install --target of the same wheels, s": peer,
        "pip / kernelkiln": peer / ours,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["KERNELKILN_CACHE"] = str(scratch / "cache")
        figures = measure_patched(shutil.copytree(EXAMPLE, scratch / "project"))
        figures |= measure_ascend(scratch)
    for name, value in figures.items():
        print(f"{name:52} {value:6.2f}")
    output.mkdir(parents=True, exist_ok=True)
    machine = {"machine": platform.machine(), "cores": os.cpu_count()}
    (output / "toolchains.json").write_text(json.dumps({**machine, **figures}, indent=2) + "\n")


if __name__ == "__main__":
    main()
