"""A verdict, and findings ranked by the time that they could save, over all ranks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kernelkiln.trace._advice import _findings, _roofline, _verdict
from kernelkiln.trace._advice._findings import Finding
from kernelkiln.trace._advice._fusions import find_chains
from kernelkiln.trace._advice._stalls import Stalls
from kernelkiln.trace._analyses import _collectives, _communication
from kernelkiln.trace._analyses._time import NO_STEPS, Usage
from kernelkiln.trace._arrays import duration_text, percent, us
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._kinds import Kind, Work
from kernelkiln.trace._result import Row, Tables

_WORTH_REPORTING = 0.001  # of the time on a device
# A saving of idle time is the most that could be gained, and the profiler inflates it. Other
# savings are what is likely to be gained. So in the ranking, the former counts for this share.
_IDLE_WEIGHT = 0.75


@dataclass(frozen=True)
class Device:
    label: Row
    steps: float
    shares: Counter[str]  # nanoseconds by cause
    roofs: Counter[str]
    findings: list[Finding]
    by_name: bool


def measure(capture: Capture, overrides: Mapping[str, float]) -> Tables:
    activity = capture.require_activity()
    steps, by_name = _steps_of_work(capture), capture.selection.name is not None
    chains, measured = find_chains(capture), _roofline.measure(capture, overrides)
    sides = _communication.members(capture) if (activity.work == Work.COMMUNICATION).any() else []
    devices = []
    for place, (label, members) in enumerate(capture.each_device()):
        device, usage = int(activity.device[members[0]]), Usage.of(activity, members)
        shares = Counter(compute=usage.compute.total, copies=usage.busy.total - usage.kernels.total)
        waits = list(_findings.communication(capture, sides[place], usage)) if sides else []
        if not by_name:
            stalls = Stalls(capture, members)
            waits += stalls.findings()
            shares["queued"] = stalls.unexplained
        shares.update({finding.kind: int(finding.saving) for finding in waits})
        peaks = _roofline.device_peaks(capture, device, overrides)
        fusable = _findings.fusions(capture, [c for c in chains if c.device == device], peaks)
        findings = [*waits, *fusable, _findings.pageable_copies(capture, members, usage)]
        roofs = _verdict.roofline_times([one for one in measured if one.device == device])
        devices.append(Device(label, steps, shares, roofs, findings, by_name))
    notes = [] if steps else [f"savings are for the whole capture: it has {NO_STEPS}"]
    if by_name:
        notes.append("idle time is not judged, since --name leaves out the events in between")
    if not (capture.kind == Kind.OPERATOR).any():
        notes.append("no operators, so no fusions; profile with ProfilerActivity.CPU as well")
    elif not any(
        "Input Dims" in args for args in capture.args(capture.select(Kind.OPERATOR)[:500])
    ) and all(one.shapes is None for one in measured):
        notes.append("no input shapes, so fusions are rough; profile with record_shapes=True")
    return {"devices": devices, "members": sides, "notes": notes}


def _steps_of_work(capture: Capture) -> float:
    """How many steps' worth of device events there are: some may lie outside the marked steps."""
    step = capture.step_of(capture.activity.row)
    marked = step[step >= 0]
    return len(np.unique(marked)) * len(step) / len(marked) if len(marked) else 0


def merge(tables: Tables) -> Tables:
    devices: list[Device] = tables["devices"]
    if not devices:
        return {}
    shares = sum((device.shares for device in devices), Counter[str]())
    time = shares.total() / len(devices)
    steps = sum(device.steps for device in devices) / len(devices)
    alike: dict[str, list[tuple[Row, Finding]]] = defaultdict(list)
    for device in devices:
        for finding in device.findings:
            alike[finding.title].append((device.label, finding))
    several = len({device.label["rank"] for device in devices}) > 1
    rows: list[Row] = []
    for seen in alike.values():
        label, worst = max(seen, key=lambda pair: pair[1].saving)
        saving = sum(finding.saving for _, finding in seen) / len(devices)
        where = f"Rank {label['rank']}: " if several else ""
        rows.append(_row(worst, saving, time, steps) | {"evidence": where + worst.evidence})
    rows += [_row(finding, finding.saving, time, steps) for finding in _stragglers(tables)]
    rows = [row for row in rows if row["saving_us"] * 1000 > _WORTH_REPORTING * time > 0]
    rows.sort(key=_rank, reverse=True)
    notes = []
    if rows and (largest := max(rows, key=lambda row: row["saving_us"])) is not rows[0]:
        notes.append(
            f'"{largest["title"]}" could save more than the first finding, but its figure is an '
            f"upper bound, and counts for {_IDLE_WEIGHT:.0%} in the ranking"
        )
    if not rows:
        notes.append(
            f"no stall or fusion was found that would save {_WORTH_REPORTING:.1%} of the time; "
            "`trace ops` shows how far each operator is from its roofline"
        )
    roofs = sum((device.roofs for device in devices), Counter[str]())
    verdict = _verdict.verdict(shares, roofs, rows[0] if rows else None, devices[0].by_name)
    return {"findings": rows, "verdict": [verdict], "notes": notes}


def _rank(row: Row) -> float:
    return float(row["saving_us"] * (_IDLE_WEIGHT if row["kind"] in _verdict.WAITS else 1))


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
    found = _collectives.stragglers(tables)
    doubts = "".join(f" Note that {note}." for note in found["notes"])
    return [
        Finding(
            "straggler",
            f"{_collectives.name_of(row)} holds up the others",
            row["delay_caused_us"] * 1000,
            f"It came last to {row['came_last']} of {row['collectives']} collectives, and the next "
            f"to last rank waited {duration_text(row['delay_caused_us'] * 1000)} for it. That wait "
            f"is also part of the exposed communication.{doubts}",
            "Compare its trace with another rank's (`trace diff`), and check its share of the "
            "data, its host's load and its device's clocks.",
        )
        for row in found["ranks"]
        if row["straggler"]
    ]
