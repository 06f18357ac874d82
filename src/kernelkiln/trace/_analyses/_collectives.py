"""Collectives matched across ranks: transfer, waiting, and the ranks that are waited for.

Clocks of different hosts are never compared. A collective ends at about the same moment on every
rank, so the rank on which it is shortest came last, and the others waited for the difference.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelkiln.trace._analyses._memory import amount
from kernelkiln.trace._analyses._tensors import dtype_named
from kernelkiln.trace._arrays import follow, percent, us
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._errors import NotApplicableError
from kernelkiln.trace._kinds import Work, short_name
from kernelkiln.trace._result import Row, Tables, largest_first

_OPERATION = re.compile(r"allreduce|allgather|reducescatter|alltoall|broadcast|sendrecv|reduce")
_POINT_TO_POINT = ("send", "recv")
# A straggler is waited for during this share of the trace, and twice as long as the other ranks.
_STRAGGLER_PERCENT = 2.0


class Key(NamedTuple):
    """The same on every rank that takes part in one collective."""

    group: str
    operation: str
    step: int
    position: int


class Call(NamedTuple):
    key: Key
    row: int
    duration: int
    size: int | None  # bytes in the larger of its input and output
    ranks: int | None


@dataclass(frozen=True)
class Member:
    """The collectives of one device in one capture."""

    label: Row
    began: int
    span: int
    calls: list[Call]


class Wait(NamedTuple):
    member: int
    call: Call
    time: int | None  # None where no other rank's side of it was loaded
    last: int  # the member that came last


def members(capture: Capture) -> list[Member]:
    activity = capture.require_activity()
    rows = activity.row[activity.work == Work.COMMUNICATION]
    if not len(rows):
        raise NotApplicableError("no communication kernels")
    # Older profilers describe a collective on the operator that launches it, not on its kernel.
    described = follow(
        capture.tree.nearest(capture.is_named("^record_param_comms")), capture.caller
    )
    args = capture.args_by_row(np.append(rows, described[rows]))
    world = capture.metadata.get("distributedInfo")
    world_size = world.get("world_size") if isinstance(world, dict) else None
    found = []
    for label, at in capture.each_device():
        rows = activity.row[at[activity.work[at] == Work.COMMUNICATION]]
        seen: Counter[tuple[str, str, int]] = Counter()
        calls = []
        for row, step in zip(rows.tolist(), capture.step_of(rows).tolist(), strict=True):
            own = args.get(described[row], {}) | args[row]
            group = f"{own.get('Process Group Name', '')} {own.get('Process Group Ranks', '')}"
            family = group.strip(), _operation(own, capture.name_of(row)), step
            seen[family] += 1
            ranks = amount(own.get("Group size", None if family[0] else world_size))
            time = int(capture.end[row] - capture.start[row])
            size = int(ranks) if ranks > 0 else None
            calls.append(Call(Key(*family, seen[family]), row, time, _bytes(own), size))
        span = int(activity.end[at].max() - activity.start[at[0]])
        found.append(Member(label, capture.extent[0], span, calls))
    return found


def measure(capture: Capture) -> Tables:
    return {"members": members(capture)}


def _operation(args: dict[str, Any], kernel: str) -> str:
    name = str(args.get("Collective name") or short_name(kernel))
    known = _OPERATION.search(name.lower().replace("_", ""))
    return known[0] if known else name


def _bytes(args: dict[str, Any]) -> int | None:
    counts = [amount(args.get(key)) for key in ("In msg nelems", "Out msg nelems", "count")]
    counts = [count for count in counts if count >= 0]
    dtype = dtype_named(args.get("dtype", args.get("data_type")))
    return int(max(counts)) * dtype.size if counts and dtype else None


def waits(group: list[Member]) -> list[Wait]:
    """Match calls by process group, operation, step and order."""
    repeats: Counter[tuple[object, object]] = Counter()
    sides: dict[tuple[int, Key], list[tuple[int, Call]]] = defaultdict(list)
    counts: Counter[tuple[int, tuple[Any, ...]]] = Counter()
    for index in sorted(range(len(group)), key=lambda index: group[index].began):
        label = group[index].label
        # A rank's second capture is matched with the other ranks' second, not with its own first.
        who = (label["file"] if label["rank"] is None else label["rank"], label["device"])
        repeats[who] += 1
        for call in group[index].calls:
            sides[repeats[who], call.key].append((index, call))
            counts[index, call.key[:3]] += 1
    found = []
    for (_, key), calls in sides.items():
        # Where ranks saw different numbers of calls, the n-th is not the same call on each.
        alike = len({counts[index, key[:3]] for index, _ in calls}) == 1
        matched = alike and len(calls) > 1 and key.operation not in _POINT_TO_POINT
        last, shortest = min(calls, key=lambda side: side[1].duration)
        for index, call in calls:
            time = call.duration - shortest.duration if matched else None
            found.append(Wait(index, call, time, last))
    return found


def _bus_factor(operation: str, ranks: int | None) -> float | None:
    """nccl-tests' factors, which make the bandwidths of different collectives comparable."""
    if operation in ("broadcast", "reduce", *_POINT_TO_POINT):
        return 1.0
    passes = {"allreduce": 2, "allgather": 1, "reducescatter": 1, "alltoall": 1}.get(operation)
    return passes * (ranks - 1) / ranks if passes and ranks else None


def collectives(tables: Tables) -> Tables:
    alike: dict[tuple[str, str, int | None, int | None], list[Wait]] = defaultdict(list)
    for wait in waits(tables["members"]):
        call = wait.call
        alike[call.key.operation, call.key.group, call.ranks, call.size].append(wait)
    rows = []
    for (operation, group, ranks, size), calls in alike.items():
        time = sum(wait.call.duration for wait in calls)
        waited = [wait.time for wait in calls if wait.time is not None]
        transfer = time - sum(waited)
        rate = size * len(calls) / transfer if size and transfer else None
        factor = _bus_factor(operation, ranks)
        rows.append(
            {"collective": operation, "group": group.split(" ")[0] or None, "ranks": ranks}
            | {"bytes": size, "calls": len(calls), "time_us": us(time)}
            | {
                "wait_us": us(sum(waited)) if waited else None,
                "transfer_us": us(transfer) if waited else None,
                "algorithm_gbps": round(rate, 3) if rate else None,
                "bus_gbps": round(rate * factor, 3) if rate and factor else None,
            }
        )
    notes = []
    if any(row["wait_us"] is None for row in rows):
        notes.append(
            "collectives without another rank's trace have no wait_us, and their bandwidth is a "
            "lower bound; load every rank"
        )
    if any(row["bytes"] is None for row in rows):
        notes.append("collectives without sizes have no bandwidth; profile with record_shapes=True")
    return {"collectives": largest_first(rows, "time_us"), "notes": notes}


def stragglers(tables: Tables) -> Tables:
    group: list[Member] = tables["members"]
    matched = [wait for wait in waits(group) if wait.time is not None]
    if not matched:
        notes = ["stragglers need the same collectives in the traces of two or more ranks"]
        return {"ranks": [], "notes": notes}
    waited, calls, last = Counter[int](), Counter[int](), Counter[int]()
    others: dict[tuple[int, Key], list[int]] = defaultdict(list)
    for wait in matched:
        calls[wait.member] += 1
        waited[wait.member] += wait.time or 0
        if wait.member == wait.last:
            last[wait.member] += 1
        else:
            others[wait.last, wait.call.key].append(wait.time or 0)
    caused: Counter[int] = Counter()
    for (member, _), times in others.items():
        caused[member] += min(times)  # had it been on time, the next to last would be waited for
    rows, total = [], caused.total()
    for index in sorted(calls):
        share = percent(caused[index], group[index].span) or 0.0
        typical = (total - caused[index]) / (len(calls) - 1)
        figures = {
            "straggler": share >= _STRAGGLER_PERCENT and caused[index] > 2 * typical,
            "collectives": calls[index],
            "came_last": last[index],
            "delay_caused_us": us(caused[index]),
            "delay_caused_percent": share,
            "waited_us": us(waited[index]),
        }
        rows.append(group[index].label | figures)
    return {"ranks": largest_first(rows, "delay_caused_us")}
