"""A verdict, and findings ranked by the time that they could save, over all ranks."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from kernelkiln.trace._advice._findings import Finding, Stalls, duration, fusions, transfers
from kernelkiln.trace._analyses import _collectives
from kernelkiln.trace._analyses._time import NO_STEPS, Usage
from kernelkiln.trace._arrays import Array, percent, us
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._kinds import Kind, Work
from kernelkiln.trace._result import Row, Tables, largest_first

_WORTH_REPORTING = 0.001  # of the time on a device
_VERDICTS = {
    "compute": "compute-bound",
    "communication": "communication-bound",
    "memory": "copy-bound",
    "launch_bound": "launch-bound",
    "compile": "stalled by compiling",
    "data_loader": "input-bound",
    "synchronisation": "stalled by synchronisation",
    "host_code": "host-bound",
    "idle": "mostly idle",
}
_WAITS = {
    "launch_bound": "spent waiting for the next launch",
    "compile": "spent waiting for a compiler",
    "data_loader": "spent waiting for data",
    "synchronisation": "after host synchronisations",
    "host_code": "in long stretches of host code",
    "idle": "between kernels that were already launched",
}


def measure(capture: Capture, overrides: Mapping[str, float]) -> Tables:
    activity = capture.require_activity()
    steps = _steps_of_work(capture)
    devices = []
    for label, members in capture.each_device():
        stalls = list(Stalls(capture, members).findings())
        fusable = fusions(capture, overrides, int(activity.device[members[0]]))
        findings = [*stalls, *fusable, *transfers(capture, members)]
        devices.append((label, steps, _shares(capture, members, stalls), findings))
    notes = [] if steps else [f"savings are for the whole capture: it has {NO_STEPS}"]
    if not (capture.kind == Kind.OPERATOR).any():
        notes.append("no operators, so no fusions; profile with ProfilerActivity.CPU as well")
    elif not any(
        "Input Dims" in args for args in capture.args(capture.select(Kind.OPERATOR)[:500])
    ):
        notes.append("no input shapes, so fusions are rough; profile with record_shapes=True")
    communicates = (activity.work == Work.COMMUNICATION).any()
    sides = _collectives.members(capture) if communicates else []
    return {"devices": devices, "members": sides, "notes": notes}


def _steps_of_work(capture: Capture) -> float:
    """How many steps' worth of device events there are: some may lie outside the marked steps."""
    step = capture.step_of(capture.activity.row)
    marked = step[step >= 0]
    return len(np.unique(marked)) * len(step) / len(marked) if len(marked) else 0


def _shares(capture: Capture, members: Array, stalls: list[Finding]) -> Counter[str]:
    """The device's time by cause. Waits before its first event and after its last may add to it."""
    usage = Usage.of(capture.activity, members)
    shares = Counter({finding.kind: int(finding.saving) for finding in stalls})
    span = int(usage.busy.end[-1] - usage.busy.start[0])
    shares["idle"] = max(0, span - usage.busy.total - shares.total())
    shares["compute"] = usage.compute.total
    shares["communication"] = usage.kernels.total - usage.compute.total
    shares["memory"] = usage.busy.total - usage.kernels.total
    return shares


def merge(tables: Tables) -> Tables:
    devices = tables["devices"]
    if not devices:
        return {}
    shares = sum((own for _, _, own, _ in devices), Counter[str]())
    time = shares.total() / len(devices)
    steps = sum(count for _, count, _, _ in devices) / len(devices)
    alike: dict[str, list[tuple[Row, Finding]]] = defaultdict(list)
    for label, _, _, findings in devices:
        for finding in findings:
            alike[finding.title].append((label, finding))
    several = len({label["rank"] for label, *_ in devices}) > 1
    rows: list[Row] = []
    for seen in alike.values():
        label, worst = max(seen, key=lambda pair: pair[1].saving)
        saving = sum(finding.saving for _, finding in seen) / len(devices)
        where = f"Rank {label['rank']}: " if several else ""
        rows.append(_row(worst, saving, time, steps) | {"evidence": where + worst.evidence})
    rows += [_row(finding, finding.saving, time, steps) for finding in _stragglers(tables)]
    rows = [row for row in rows if row["saving_us"] * 1000 > _WORTH_REPORTING * time]
    notes = (
        [] if rows else [f"nothing was found that would save {_WORTH_REPORTING:.1%} of the time"]
    )
    findings = largest_first(rows, "saving_us")
    return {"findings": findings, "verdict": [_verdict(shares)], "notes": notes}


def _row(finding: Finding, saving: float, time: float, steps: float) -> Row:
    return {
        "kind": finding.kind,
        "title": finding.title,
        "function": finding.function,
        "saving_us": us(saving),
        "saving_per_step_us": us(saving / steps) if steps else None,
        "saving_percent": percent(saving, time),
        "estimate": True,
        "evidence": finding.evidence,
        "next_step": finding.next_step,
    }


def _stragglers(tables: Tables) -> list[Finding]:
    return [
        Finding(
            "straggler",
            f"Rank {row['rank']} holds up the others",
            row["delay_caused_us"] * 1000,
            f"It came last to {row['came_last']} of {row['collectives']} collectives, and the next "
            f"to last rank waited {duration(row['delay_caused_us'] * 1000)} for it. That wait is "
            "also part of the exposed communication.",
            "Compare its trace with another rank's (`trace diff`), and check its share of the "
            "data, its host's load and its device's clocks.",
        )
        for row in _collectives.stragglers(tables)["ranks"]
        if row["straggler"]
    ]


def _verdict(shares: Counter[str]) -> Row:
    whole = shares.total() or 1
    working = {key: shares[key] for key in ("compute", "communication", "memory")}
    waiting = {key: shares[key] for key in _VERDICTS if key not in working}
    idle = sum(waiting.values())
    # Idle time counts as one cause against the others, and is then named after its largest part.
    side = waiting if idle > max(working.values()) else working
    cause = max(side, key=side.__getitem__)
    parts = [f"computes for {shares['compute'] / whole:.0%} of the time"]
    if shares["communication"] >= whole / 200:
        parts.append(f"only communicates for {shares['communication'] / whole:.0%}")
    if shares["memory"] >= whole / 200:
        parts.append(f"only copies for {shares['memory'] / whole:.0%}")
    summary = f"The device {', '.join(parts)} and is idle for {idle / whole:.0%}."
    if idle >= whole / 10:
        wait = _WAITS[max(waiting, key=waiting.__getitem__)]
        summary += f" The largest part of its idle time is {wait}."
    return {"verdict": _VERDICTS[cause], "summary": summary}
