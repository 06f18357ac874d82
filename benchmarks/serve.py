"""Records, builds and serves a Llama patched by Liger, beside Triton's JIT. Needs an NVIDIA GPU.

    python benchmarks/serve.py OUTPUT_FOLDER [--project RECORDED_PROJECT]

Every run is a new process with an empty Triton cache. The served ones have nothing on PATH.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import kernelkiln

HERE = Path(__file__).parent
RECORDED, MEASURED = "2x64", "3x50"


def build(project, site):
    wheel = kernelkiln.build_wheel(project, output=site).wheels[0]
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    compileall.compile_dir(site, quiet=1)  # as pip does
    return wheel.name.partition("-")[0]


def record(project, *arguments):
    command = [sys.executable, "-m", "kernelkiln", "record", "-o", project, "--", sys.executable]
    subprocess.run([*command, *arguments], check=True, stdout=sys.stderr)
    return project


def report_of(site, *arguments, **variables):
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "TRITON_CACHE_DIR": cache, "PYTHONPATH": paths, **variables}
        printed = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
        return {**json.loads(printed.splitlines()[-1]), "cache_entries": len(os.listdir(cache))}


def first_step(scratch, project):
    """Milliseconds above a steady step. What `serve()` itself takes is counted as well."""
    models, site = HERE / "serve_models.py", scratch / "site"
    project = project or record(scratch / "llama-kernels", models, "llama", "--shape", RECORDED)
    common = "--shape", MEASURED, "--steps", "8"
    package = build(project, site)
    runs = {
        "plain": report_of(site, models, "plain", *common),
        "jit": report_of(site, models, "llama", *common),
        "served": report_of(site, models, "llama", *common, "--serve", package, PATH=""),
    }
    above = {
        name: 1e3 * (run["setup"] + run["seconds"][0] - statistics.median(run["seconds"][1:]))
        for name, run in runs.items()
    }
    jit, served = (above[name] - above["plain"] for name in ("jit", "served"))
    print(f"first step above a steady one: plain PyTorch {above['plain']:.0f} ms")
    print(f"  beyond that: JIT {jit:.0f} ms, served {served:.0f} ms")
    print(f"  {jit / served:.0f}x smaller (target: 20x)" if served > 0 else "  none is left")
    return runs


def host_time(scratch):
    launches, site = HERE / "serve_launches.py", scratch / "site"
    package = build(record(scratch / "launch-kernels", launches), site)
    times = report_of(site, launches, "--serve", package)["us"]
    for name, each in times.items():
        ratio = each["served"] / each["triton"]
        figures = f"Triton {each['triton']:.1f} us, served {each['served']:.1f} us"
        print(f"host time of {name}: {figures}, {ratio:.2f}x (target: 0.5x)")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--project", type=Path, help="the Llama's project, if it is recorded")
    parser.add_argument("--only", choices=["first-step", "host-time"])
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "host-time": lambda: host_time(Path(folder)),
            "first-step": lambda: first_step(Path(folder), given.project),
        }
        for name in [given.only] if given.only else parts:
            figures = json.dumps(parts[name](), indent=2)
            (given.output / f"serve-{name}.json").write_text(figures)


if __name__ == "__main__":
    main()
