"""Device time by operator, shape and module, set against the device's roofline."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelkiln.trace._advice._costs import Cost, cost_of, rule_for
from kernelkiln.trace._advice._peaks import Peaks, peaks_of
from kernelkiln.trace._advice._underfill import underfilled
from kernelkiln.trace._analyses._memory import amount
from kernelkiln.trace._analyses._tensors import Inputs, inputs_of
from kernelkiln.trace._arrays import Array, follow, groups, percent, us
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._errors import NotApplicableError
from kernelkiln.trace._kinds import Kind
from kernelkiln.trace._result import Row, Tables, largest_first

NO_SHAPES = "no input shapes; profile with record_shapes=True"
_NO_OPERATOR = "(no operator)"
_MODULE = "nn.Module: "
_OFF_DEVICE = r"^Memcpy (HtoD|DtoH|HtoH|PtoP)"
_TF32 = r"tf32|tensorop_s1688|_XF32|_S_MX_"
_ON_MATRIX_UNITS = ("matmul", "convolution", "attention")


@dataclass(frozen=True)
class Units:
    """The operator calls to which time is charged, in order of row."""

    row: Array
    time: Array
    kernels: Array
    device: Array  # index into Capture.devices; -1 where the time is the host's
    off_device: Array  # it copies over a link, so the device's bandwidth is not its limit
    tf32: Array
    inputs: list[Inputs]


def units_of(capture: Capture) -> Units:
    """The outermost operator that has a cost rule, since that covers the ones inside it."""
    has_rule = np.array([rule_for(name) is not None for name in capture.names])[capture.name]
    ruled = capture.tree.outermost(has_rule & (capture.kind == Kind.OPERATOR))
    activity = capture.activity
    if not len(activity.row):
        rows = capture.select(Kind.OPERATOR)
        rows = rows[ruled[rows] == rows]
        none = np.zeros(len(rows), np.int64)
        time = capture.end[rows] - capture.start[rows]
        return Units(rows, time, none, none - 1, none, none, list(inputs_of(capture, rows)))
    owner = np.where(ruled >= 0, ruled, capture.innermost_operator)
    owner = follow(owner, capture.caller[activity.row])
    rows, first, which = np.unique(owner, return_index=True, return_inverse=True)
    time = np.zeros(len(rows), np.int64)
    np.add.at(time, which, activity.duration)
    off_device, tf32 = (
        np.bincount(which, capture.is_named(p)[activity.row]) > 0 for p in (_OFF_DEVICE, _TF32)
    )
    inputs = [Inputs()] * int(rows[0] < 0) + list(inputs_of(capture, rows[rows >= 0]))
    return Units(rows, time, np.bincount(which), activity.device[first], off_device, tf32, inputs)


def measure(capture: Capture, overrides: Mapping[str, float]) -> Tables:
    units = units_of(capture)
    if not (units.row >= 0).any():
        raise NotApplicableError(
            "no operator is linked to device work; profile with ProfilerActivity.CPU as well, "
            "outside CUDA graphs"
        )
    notes = [] if len(capture.activity.row) else ["no device events, so times are the host's"]
    if all(inputs.text is None for inputs in units.inputs):
        notes.append(f"{NO_SHAPES} for FLOPs, bytes and the roofline")
    peaks = {
        index: peaks_of(capture.properties(capture.devices[index]) if index >= 0 else {}, overrides)
        for index in np.unique(units.device).tolist()
    }
    for known in peaks.values():
        if known.gbps is None:
            notes.append(f"no peaks are known for {known.name}; give --peak gbps=N --peak bf16=N")
    name = follow(capture.name, units.row)
    same_inputs = np.array([id(inputs) for inputs in units.inputs])
    operators = []
    for (text, _, device, *flags), at in groups(
        name, same_inputs, units.device, units.off_device, units.tf32
    ):
        operator = capture.names[text] if text >= 0 else _NO_OPERATOR
        inputs = units.inputs[at[0]]
        row = {"operator": operator, "shapes": inputs.text, "calls": len(at)}
        row |= {"kernels": int(units.kernels[at].sum()), "time": int(units.time[at].sum())}
        operators.append(row | _bounds(cost_of(operator, inputs), len(at), peaks[device], *flags))
    modules = _modules(capture)
    if not modules and len(capture.activity.row):
        notes.append("no module frames; profile with with_stack=True for time by module")
    return {
        "shapes": operators,
        "modules": modules,
        "underfilled": underfilled(capture) if len(capture.activity.row) else [],
        "peaks": [_peak_row(known) for known in peaks.values()],
        "notes": notes,
    }


def _peak_row(peaks: Peaks) -> Row:
    return {
        "device": peaks.name,
        "gbps": peaks.gbps,
        "tflops": peaks.tflops,
        "source": peaks.source,
    }


def _bounds(cost: Cost | None, calls: int, peaks: Peaks, off_device: int, tf32: int) -> Row:
    """The cost of all the calls, and the least time that the device could take over it."""
    if cost is None:
        return {"family": None, "flops": None, "bytes": None, "bound": None, "least": None}
    flops, moved = cost.flops and cost.flops * calls, cost.bytes * calls
    row = {"family": cost.family, "flops": flops, "bytes": moved, "bound": None, "least": None}
    rate = peaks.tflops.get("tf32" if tf32 and cost.dtype == "fp32" else cost.dtype)
    on_matrix_units = cost.family in _ON_MATRIX_UNITS
    if peaks.gbps is None or off_device or (on_matrix_units and rate is None):
        return row
    computing = (flops or 0) / rate / 1000 if on_matrix_units and rate else 0
    moving = moved / peaks.gbps
    bound = "compute" if computing > moving else "memory"
    return row | {"bound": bound, "least": max(computing, moving)}


def merge(tables: Tables) -> Tables:
    whole = sum(row["time"] for row in tables["shapes"])
    shapes = [
        {"operator": operator, "shapes": text, "family": family}
        | _figures(rows, whole)
        | {"bound": bound}
        for (operator, text, family, bound), rows in _grouped(
            tables["shapes"], "operator", "shapes", "family", "bound"
        ).items()
    ]
    operators = [
        {"operator": operator} | _figures(rows, whole)
        for (operator,), rows in _grouped(tables["shapes"], "operator").items()
    ]
    modules = [
        {"module": module}
        | {key: us(sum(row[key] for row in rows)) for key in ("time_us", "self_us", "backward_us")}
        for (module,), rows in _grouped(tables["modules"], "module").items()
    ]
    for row in operators:
        row["saving_us"] = None
    by_name = {row["operator"]: row for row in operators}
    for row in shapes:
        if row["saving_us"] is not None:
            total = by_name[row["operator"]]
            total["saving_us"] = round((total["saving_us"] or 0) + row["saving_us"], 3)
    return {
        "shapes": largest_first(shapes, "time_us"),
        "operators": largest_first(operators, "time_us"),
        "modules": largest_first(modules, "time_us"),
        "underfilled": largest_first(tables["underfilled"], "time_us"),
        "peaks": list({row["device"]: row for row in tables["peaks"]}.values()),
    }


def _grouped(rows: list[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[tuple(row[key] for key in keys)].append(row)
    return found


def _figures(rows: list[Row], whole: int) -> Row:
    def total(key: str) -> Any:
        return None if any(row[key] is None for row in rows) else sum(row[key] for row in rows)

    time, flops, moved, least = map(total, ("time", "flops", "bytes", "least"))
    return {
        "calls": total("calls"),
        "kernels": total("kernels"),
        "time_us": us(time),
        "percent": percent(time, whole),
        "flops": flops,
        "bytes": moved,
        "tflops": round(flops / time / 1000, 6) if flops is not None and time else None,
        "gbps": round(moved / time, 3) if moved is not None and time else None,
        "roofline_percent": None if least is None else percent(least, time),
        "saving_us": None if least is None else us(max(0, time - least)),
    }


def forward_of(capture: Capture) -> Array:
    """For each row under an autograd node, the forward operator that made the node."""
    is_node = capture.is_named("^autograd::engine::evaluate_function")
    origin = np.full(len(is_node), -1, np.int32)
    if not is_node.any():
        return origin
    node = capture.tree.nearest(is_node)
    rows = np.flatnonzero((capture.kind == Kind.OPERATOR) & (is_node | (node < 0)))
    numbers = np.array([amount(args.get("Sequence number")) for args in capture.args(rows)])
    rows, numbers = rows[numbers >= 0], numbers[numbers >= 0]
    order = np.argsort(capture.start[rows], kind="stable")
    # An operator that makes no node shows the number that the next node will get.
    makers: dict[float, int] = {}
    for row, number in zip(rows[order].tolist(), numbers[order].tolist(), strict=True):
        if is_node[row]:
            origin[row] = makers.get(number, -1)
        else:
            makers[number] = row
    return follow(origin, node)


def _modules(capture: Capture) -> list[Row]:
    """Nanoseconds by path of module classes. Backward kernels go to their forward's module."""
    is_module = capture.is_named(f"^{re.escape(_MODULE)}")
    if not is_module.any():
        return []
    activity = capture.activity
    caller = capture.caller[activity.row]
    forward = follow(forward_of(capture), caller)
    module = follow(capture.tree.nearest(is_module), np.where(forward >= 0, forward, caller))
    above, duration = capture.tree.above(is_module), activity.duration
    times: dict[str, Counter[str]] = defaultdict(Counter)
    for (row, backward), at in groups(module, forward >= 0):
        path: list[str] = []
        while row >= 0:
            path.insert(0, re.sub(r"_\d+$", "", capture.name_of(row).removeprefix(_MODULE)))
            row = above[row]
        time = int(duration[at].sum())
        for depth in range(1, len(path) + 1):
            own = time * (depth == len(path))
            times["/".join(path[:depth])].update(
                time_us=time, self_us=own, backward_us=time * backward
            )
    return [{"module": path} | dict(time) for path, time in times.items()]
