"""Two traces side by side, per step, with an estimate of the noise between steps."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from kernelkiln.trace._analyses import _time
from kernelkiln.trace._analyses._kernels import title
from kernelkiln.trace._analyses._tensors import inputs_of
from kernelkiln.trace._arrays import Array, Interner, groups, percent
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._errors import NotApplicableError
from kernelkiln.trace._kinds import Kind, short_name
from kernelkiln.trace._result import Row, Tables

METRICS = {
    "time": "span_us",
    "busy": "busy_us",
    "idle": "idle_us",
    "compute": "compute_us",
    "exposed_communication": "exposed_communication_us",
}


@dataclass
class Sums:
    """Over samples, each of which is one step of one capture or a whole capture."""

    calls: int = 0
    time: float = 0.0
    squares: float = 0.0

    def mean_and_variance(self, samples: int) -> tuple[float, float | None]:
        """The mean per sample, and the variance of that mean."""
        mean = self.time / samples
        spread = max(0.0, self.squares - samples * mean**2)
        return mean, spread / (samples - 1) / samples if samples > 1 else None


def step_count(capture: Capture) -> Tables:
    return {"steps": [len(capture.in_window(capture.steps[0]))]}


def measure(capture: Capture, by_step: bool, short: bool, shapes: bool) -> Tables:
    host = capture.select(Kind.OPERATOR, Kind.ANNOTATION, Kind.RUNTIME)
    labels = [short_name(name) for name in capture.names] if short else capture.names
    device = capture.activity.row
    keys = [(labels[name], None) for name in capture.name[device].tolist()]
    kernels = _sums(capture, device, keys, by_step)
    texts = (inputs.text for inputs in inputs_of(capture, host)) if shapes else [None] * len(host)
    titles = [title(name) for name in capture.names]
    named = [(titles[n], text) for n, text in zip(capture.name[host].tolist(), texts, strict=True)]
    return {
        "samples": [len(capture.in_window(capture.steps[0])) if by_step else 1],
        "totals": _totals(capture, by_step),
        "kernels": kernels,
        "operators": _sums(capture, host, named, by_step),
    }


def _sums(capture: Capture, rows: Array, keys: list[Any], by_step: bool) -> list[tuple[Any, Sums]]:
    numbers = Interner()
    key = np.array([numbers[one] for one in keys], np.int64)
    step = capture.step_of(rows) if by_step else np.zeros(len(rows), np.int64)
    time = (capture.end[rows] - capture.start[rows]) / 1000
    names, found = list(numbers), []
    inside = np.flatnonzero(step >= 0)
    for (number,), at in groups(key[inside]):
        _, sample = np.unique(step[inside[at]], return_inverse=True)
        totals = np.bincount(sample, time[inside[at]])
        found.append((names[number], Sums(len(at), float(totals.sum()), float(totals @ totals))))
    return found


def _totals(capture: Capture, by_step: bool) -> list[Row]:
    if by_step:
        return [{"span_us": row["host_us"]} | row for row in _time.steps(capture)["steps"]]
    summary = _time.summary(capture)
    if not summary["devices"] and capture.is_kind(Kind.KERNEL).any():
        raise NotApplicableError("the filters leave no device event")
    return summary["devices"] or [{"span_us": summary["captures"][0]["duration_us"]}]


def compare(before: Tables, after: Tables, by_step: bool) -> Tables:
    totals = []
    for metric, column in METRICS.items():
        old, new = ([r[column] for r in side["totals"] if column in r] for side in (before, after))
        if old and new:
            variances = [np.var(v, ddof=1) / len(v) if len(v) > 1 else None for v in (old, new)]
            label = {"metric": metric, "per": "step" if by_step else "capture"}
            totals.append(label | _change(median(old), median(new), *variances))
    if not totals:
        return {"notes": ["one side has nothing to compare"]}
    return {
        "totals": totals,
        "kernels": _by_name(before, after, "kernels"),
        "operators": _by_name(before, after, "operators"),
        "notes": []
        if by_step
        else [f"whole captures are compared, since one has {_time.NO_STEPS}"],
    }


def _by_name(before: Tables, after: Tables, table: str) -> list[Row]:
    sides: dict[Any, tuple[Sums, Sums]] = defaultdict(lambda: (Sums(), Sums()))
    for index, side in enumerate((before, after)):
        for key, sums in side[table]:
            total = sides[key][index]
            total.calls += sums.calls
            total.time += sums.time
            total.squares += sums.squares
    old_samples, new_samples = sum(before["samples"]), sum(after["samples"])
    rows = []
    for (name, shapes), (old, new) in sides.items():
        old_time, old_variance = old.mean_and_variance(old_samples)
        new_time, new_variance = new.mean_and_variance(new_samples)
        calls = round(old.calls / old_samples, 3), round(new.calls / new_samples, 3)
        rows.append(
            {"name": name}
            | ({"shapes": shapes} if shapes is not None else {})
            | {"status": _status(*calls), "calls_before": calls[0], "calls_after": calls[1]}
            | _change(old_time, new_time, old_variance, new_variance)
        )
    return sorted(rows, key=lambda row: -abs(row["change_us"]))


def _status(before: float, after: float) -> str:
    if not before or not after:
        return "added" if after else "deleted"
    return "unchanged" if before == after else "increased" if after > before else "decreased"


def _change(before: float, after: float, old_variance: Any, new_variance: Any) -> Row:
    known = old_variance is not None and new_variance is not None
    return {
        "before_us": round(before, 3),
        "after_us": round(after, 3),
        "change_us": round(after - before, 3),
        "change_percent": percent(after - before, before),
        "noise_us": round(2 * math.sqrt(old_variance + new_variance), 3) if known else None,
    }
