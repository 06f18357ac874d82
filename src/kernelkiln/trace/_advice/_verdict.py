"""One phrase for what limits a trace, and the sentences that support it."""

from collections import Counter

from kernelkiln.trace._advice._roofline import Measured
from kernelkiln.trace._result import Row

# The causes that are not kernels at work, by the kind of their finding: (verdict, where it goes).
WAITS = {
    "launch_bound": ("launch-bound", "spent waiting for the next launch"),
    "compile": ("stalled by compiling", "spent waiting for a compiler"),
    "data_loader": ("input-bound", "spent waiting for data"),
    "synchronisation": ("stalled by synchronisation", "after host synchronisations"),
    "host_code": ("host-bound", "in long stretches of host code"),
    "queued": (
        "mostly idle",
        "not the host's doing, and the trace does not show what the next kernels waited for",
    ),
}
# Idle time, communication or copying sets the verdict from this share on.
_DECISIVE_SHARE = 1 / 3
# Kernels below this share of their roofline are held back by something else.
_NEAR_THE_ROOF = 0.2


def roofline_times(measured: list[Measured]) -> Counter[str]:
    """The time of operators under each roof, and the least that the roof allows them."""
    times: Counter[str] = Counter()
    for one in measured:
        if not one.communicates:
            times["all"] += one.time
        if one.has_roofline:
            times.update({str(one.bound): one.time, f"least {one.bound}": round(one.least or 0)})
    return times


def verdict(shares: Counter[str], roofs: Counter[str], first: Row | None, by_name: bool) -> Row:
    """`shares` is the time by cause, and `first` is the first finding."""
    whole = shares.total() or 1
    idle = sum(shares[cause] for cause in WAITS)
    wait = max(WAITS, key=shares.__getitem__)
    talking = shares["communication"] + shares["pipeline_bubble"]
    rivals = {"idle": idle, "communication": talking, "copies": shares["copies"]}
    largest = max(rivals, key=rivals.__getitem__)
    summary = _breakdown(shares, idle, talking, by_name)
    if idle >= whole / 10:
        summary += f" The largest part of its idle time is {WAITS[wait][1]}."
    if rivals[largest] < min(_DECISIVE_SHARE * whole, shares["compute"] + 1):
        cause, (name, reason) = "fusion", _limit_of_kernels(roofs)
        summary += f" {reason}"
    elif largest == "idle":
        cause, name = wait, WAITS[wait][0]
        name = name if idle > whole / 2 else name.replace("mostly", "often")
    elif largest == "copies":
        cause, name = "pageable_copy", "copy-bound"
    elif shares["pipeline_bubble"] > shares["communication"]:
        cause, name = "pipeline_bubble", "stalled by pipeline bubbles"
    else:
        cause, name = "communication", "communication-bound"
    if first and first["kind"] != cause and first["saving_percent"] >= 1:
        summary += " The first finding has another cause: findings are ranked by their likely gain."
    return {"verdict": name, "summary": summary}


def _breakdown(shares: Counter[str], idle: int, talking: int, by_name: bool) -> str:
    whole = shares.total() or 1
    of_what = "the selected events' time" if by_name else "the time"
    parts = [f"computes for {shares['compute'] / whole:.0%} of {of_what}"]
    if talking >= whole / 200:
        parts.append(f"only communicates for {talking / whole:.0%}")
    if shares["copies"] >= whole / 200:
        parts.append(f"only copies for {shares['copies'] / whole:.0%}")
    rest = "" if by_name else f" and is idle for {idle / whole:.0%}"
    return f"The device {', '.join(parts)}{rest}."


def _limit_of_kernels(roofs: Counter[str]) -> tuple[str, str]:
    whole = roofs["all"] or 1
    covered = (roofs["compute"] + roofs["memory"]) / whole
    if covered < 0.5:
        part = f"Only {covered:.0%}" if covered >= 0.01 else "Next to none"
        reason = f"{part} of its kernels' time has a roofline, so what limits them is unknown."
        return "device-bound", reason
    reason = (
        f"Of its kernels' time, {roofs['compute'] / whole:.0%} is in operators limited by "
        f"arithmetic and {roofs['memory'] / whole:.0%} in operators limited by memory bandwidth"
    )
    bound = max(("compute", "memory"), key=roofs.__getitem__)
    reached = roofs[f"least {bound}"] / roofs[bound]
    reason += (
        f"; the {'former' if bound == 'compute' else 'latter'} reach {reached:.0%} of the peak."
    )
    decided = roofs[bound] > whole / 2 and reached >= _NEAR_THE_ROOF
    return f"{bound}-bound" if decided else "device-bound", reason
