"""Where a device's time went: in all, by step, and how much communication was hidden."""

from dataclasses import dataclass

import numpy as np

from kernelkiln.trace._arrays import Array, Spans, groups, percent, us
from kernelkiln.trace._capture import Activity, Capture
from kernelkiln.trace._errors import NotApplicableError
from kernelkiln.trace._kinds import Kind, Work
from kernelkiln.trace._result import Row, Tables

NO_STEPS = "no steps; give the profiler a schedule= and call its step() after each iteration"


@dataclass(frozen=True)
class Usage:
    """When one device was doing each kind of work."""

    busy: Spans
    compute: Spans
    communication: Spans
    kernels: Spans  # compute or communication

    @staticmethod
    def of(activity: Activity, members: Array) -> "Usage":
        compute = activity.spans(members, Work.COMPUTE)
        communication = activity.spans(members, Work.COMMUNICATION)
        return Usage(activity.spans(members), compute, communication, compute | communication)

    def breakdown(self, start: Array, end: Array) -> list[Row]:
        parts = (self.busy, self.compute, self.communication, self.kernels)
        shares = zip(end - start, *(part.within(start, end) for part in parts), strict=True)
        return [
            {
                "span_us": us(span),
                "busy_us": us(busy),
                "idle_us": us(span - busy),
                "compute_us": us(compute),
                "communication_us": us(communication),
                "exposed_communication_us": us(kernels - compute),
                "exposed_memory_us": us(busy - kernels),
                "busy_percent": percent(busy, span),
            }
            for span, busy, compute, communication, kernels in shares
        ]


def summary(capture: Capture) -> Tables:
    activity = capture.activity
    first, last = capture.extent
    whole = {
        "events": len(capture.site),
        "steps": len(capture.steps[0]),
        "duration_us": us(last - first),
    }
    tables: Tables = {"devices": [], "captures": [capture.label | whole], "notes": []}
    try:
        devices = list(capture.each_device())
    except NotApplicableError as reason:
        return tables | {"notes": [str(reason)]}
    for label, members in devices:
        usage = Usage.of(activity, members)
        start, end = usage.busy.start[:1], usage.busy.end[-1:]
        totals = {"events": len(members), "event_time_us": us(activity.duration[members].sum())}
        edges = {
            "idle_before_us": us(start[0] - first),
            "idle_after_us": us(last - end[0]),
            "device_name": capture.properties(label["device"]).get("name") or None,
        }
        tables["devices"].append(label | totals | usage.breakdown(start, end)[0] | edges)
    if len(copies := capture.select(Kind.RUNTIME_COPY)):
        time = us((capture.end[copies] - capture.start[copies]).sum())
        tables["notes"].append(
            f"{len(copies)} copy tasks ({time} us) do not count as busy, as in Ascend's own "
            "totals; `trace copies` lists them"
        )
    return tables


def steps(capture: Capture) -> Tables:
    """A step's window runs until both its host code and its kernels are done, and none overlap."""
    marks, numbers = capture.steps
    if not len(marks):
        raise NotApplicableError(NO_STEPS)
    kept = np.flatnonzero(np.isin(marks, capture.in_window(marks)))
    host = [
        {"step": int(number), "host_us": us(capture.end[mark] - capture.start[mark])}
        for mark, number in zip(marks, numbers, strict=True)
    ]
    activity = capture.activity
    if not len(activity.row):
        notes = ["no device events, so steps have host times only"]
        return {"steps": [capture.label | host[at] for at in kept], "notes": notes}
    rows = []
    step = capture.step_of(activity.row)
    position = {number: at for at, number in enumerate(numbers.tolist())}
    for label, members in capture.each_device():
        start, end = capture.start[marks], capture.end[marks]
        counts = np.zeros(len(marks), np.int64)
        for (number,), at in groups(step[members]):
            if number in position:
                end[position[number]] = max(end[position[number]], activity.end[members[at]].max())
                counts[position[number]] = len(at)
        end = np.maximum.accumulate(end)
        start[1:] = np.maximum(start[1:], end[:-1])
        parts = Usage.of(activity, members).breakdown(start, end)
        rows += [label | host[at] | {"events": int(counts[at])} | parts[at] for at in kept]
    return {"steps": rows}


def overlap(capture: Capture) -> Tables:
    activity = capture.require_activity()
    if not (activity.work == Work.COMMUNICATION).any():
        raise NotApplicableError("no communication kernels; --class can name your own")
    devices, kernels = [], []
    for label, members in capture.each_device():
        usage = Usage.of(activity, members)
        devices.append(label | _hidden(usage.communication, usage.compute))
        members = members[activity.work[members] == Work.COMMUNICATION]
        for (name,), at in groups(activity.name[members]):
            own = {"name": capture.names[name], "calls": len(at)}
            kernels.append(label | own | _hidden(activity.spans(members[at]), usage.compute))
    return {"devices": devices, "kernels": kernels}


def _hidden(communication: Spans, compute: Spans) -> Row:
    hidden = compute.within(communication.start, communication.end).sum()
    return {
        "communication_us": us(communication.total),
        "overlapped_us": us(hidden),
        "exposed_us": us(communication.total - hidden),
        "overlap_percent": percent(hidden, communication.total),
    }
