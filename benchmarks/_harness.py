"""What the benchmarks of building and launching share: timing, reporting, and the example."""

import compileall
import importlib
import json
import platform
import statistics
import sys
import time
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "kernels"


def install(wheel: Path, site: Path) -> str:
    """Unpack and byte-compile a wheel, as pip does. Returns the package's name."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    compileall.compile_dir(site, quiet=1)
    return wheel.name.partition("-")[0]


def load(wheel: Path, site: Path):
    sys.path.insert(0, str(site))
    return importlib.import_module(install(wheel, site)).load()


def host_times(
    calls: Mapping[str, Callable[[], object]],
    count: int,
    rounds: int = 15,
    settle: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Microseconds for each call: the median of interleaved rounds, after one to warm up."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            settle()
            start = time.perf_counter()
            for _ in range(count):
                call()
            times[name].append((time.perf_counter() - start) / count * 1e6)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


class Report:
    """Ratios of our time to a peer's, each beside its target."""

    def __init__(self, file: Path, **machine: object) -> None:
        self.file, self.rows = file, []
        self.machine = {"python": platform.python_version(), **machine}
        print(", ".join(f"{key} {value}" for key, value in self.machine.items()))

    def add(self, what: str, ours: float, peer: float, unit: str, at_most: float | None) -> None:
        ratio = ours / peer
        verdict = (
            "" if at_most is None else f"{'met' if ratio <= at_most else 'MISSED'} ({at_most})"
        )
        print(f"{what:58} {ours:10.2f} {peer:10.2f} {unit:3} {ratio:8.4f}x  {verdict}", flush=True)
        self.rows.append(
            {"what": what, "ours": ours, "peer": peer, "unit": unit, "at_most": at_most}
        )
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps({"machine": self.machine, "rows": self.rows}, indent=1))
