"""What could be done about one capture. No stretch of idle time is counted in two findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kernelkiln.trace._advice._fusions import STREAMING_SHARE, Chain, find_chains
from kernelkiln.trace._advice._peaks import peaks_of
from kernelkiln.trace._analyses._idle import UNTRACED, Gaps
from kernelkiln.trace._analyses._time import Usage
from kernelkiln.trace._arrays import Array, Spans, follow
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._kinds import BLOCKING, DATA_LOADING, HOST, Kind

_COMPILING = re.compile(
    r"\(dynamo_timed\)|^_compile\.|CachingAutotuner\.(autotune|bench|precompile)|compile_fx"
    r"|triton/(compiler/compiler|runtime/autotuner)\.py\(\d+\): (compile|_bench)$|: do_bench$"
    r"|^(cu|hip)(Module|Library)Load|^nvrtc|Lazy Function Loading|aclopCompile$|@opCompile$"
)
# A longer wait is some piece of host code, not the cost of launching.
_LAUNCH_GAP_NS = 1_000_000


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    saving: float  # nanoseconds over the whole capture
    evidence: str
    next_step: str
    function: str | None = None


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.3g} {unit}" if nanoseconds < 1e12 else "over 1000 s"
    return f"{nanoseconds / 1e3:.3g} us"


def _leaders(times: Counter[str]) -> str:
    return ", ".join(f"{name} ({duration(time)})" for name, time in times.most_common(3))


def fusions(capture: Capture, overrides: Mapping[str, float], device: int) -> Iterator[Finding]:
    alike: dict[str, list[Chain]] = defaultdict(list)
    for chain in find_chains(capture):
        if chain.device == device:
            alike[chain.fusion.function].append(chain)
    gbps = peaks_of(capture.properties(capture.devices[device]), overrides).gbps
    for function, chains in alike.items():
        time = sum(sum(chain.time) for chain in chains)
        backward = sum(chain.time[1] for chain in chains)
        fused = sum(chain.fused_time(gbps) for chain in chains)
        largest = max(chains, key=lambda chain: sum(chain.time))
        names = " > ".join(capture.name_of(row).removeprefix("aten::") for row in largest.operators)
        basis = "taken to be as long as each chain's slowest kernel"
        if largest.tensor:
            names += f" on {largest.tensor.dtype.name}{list(largest.tensor.shape)}"
            basis = f"its bytes at {STREAMING_SHARE:.0%} of {gbps:g} GB/s" if gbps else basis
        evidence = (
            f"{len(chains)} chain(s) such as {names} run {sum(c.kernels for c in chains)} kernels "
            f"in {duration(time)}{f', {duration(backward)} of it backward' if backward else ''}. "
            f"Fused: about {duration(fused)}, {basis}."
        )
        action = f"Call kiln_ops.{function}."
        if largest.fusion.patched:
            action += " kiln_ops.patch(model) does so for Hugging Face Llama, Qwen and Mistral."
        if function == "scaled_dot_product_attention" and backward:
            action = "Call F.scaled_dot_product_attention; kiln_ops has only its forward pass."
        title = f"Fuse {largest.fusion.title}"
        yield Finding("fusion", title, time - fused, evidence, action, f"kiln_ops.{function}")


class Stalls:
    """Splits one device's idle time among its causes, the most specific first."""

    def __init__(self, capture: Capture, members: Array) -> None:
        self._capture = capture
        self._gaps = Gaps.of(capture, members)
        self._busy = capture.activity.spans(members)
        self._launches = len(members)
        self._typical_kernel = float(np.median(capture.activity.duration[members]))
        self._left = self._gaps.end - self._gaps.start
        self._claimed = Spans(np.empty(0, np.int64), np.empty(0, np.int64))

    def findings(self) -> Iterator[Finding]:
        yield from self._compiling()
        yield from self._loading()
        yield from self._synchronising()
        yield from self._launching()
        yield from self._host_code()

    def _claim(self, pattern: re.Pattern[str]) -> tuple[int, Counter[str]]:
        """The idle time during host events of this name, and those events' lengths by name."""
        capture, gaps = self._capture, self._gaps
        named = capture.is_named(pattern) & capture.is_kind(*HOST)
        rows = capture.in_window(np.flatnonzero(named & (capture.tree.above(named) < 0)))
        before = self._claimed
        self._claimed = before | Spans.union(capture.start[rows], capture.end[rows])
        share = self._claimed.within(gaps.start, gaps.end) - before.within(gaps.start, gaps.end)
        self._left = self._left - share
        # This also counts the wait before the device's first event, which is no gap.
        idle = (self._claimed | self._busy).total - (before | self._busy).total
        lengths: Counter[str] = Counter()
        for row in rows.tolist():
            lengths[capture.name_of(row)] += int(capture.end[row] - capture.start[row])
        return idle, lengths

    def _take(self, chosen: Array) -> int:
        taken = int(self._left[chosen].sum())
        self._left = np.where(chosen, 0, self._left)
        return taken

    def _compiling(self) -> Iterator[Finding]:
        idle, lengths = self._claim(_COMPILING)
        yield Finding(
            "compile",
            "Compiling or autotuning stalls the device",
            idle,
            f"The device was idle for {duration(idle)} during {_leaders(lengths)}.",
            "Warm up first, and look for recompiles with TORCH_LOGS=recompiles. For Triton "
            "kernels, `kernelkiln record` and `kernelkiln build` compile and tune ahead of time.",
        )

    def _loading(self) -> Iterator[Finding]:
        idle, lengths = self._claim(DATA_LOADING)
        yield Finding(
            "data_loader",
            "The device waits for the data loader",
            idle,
            f"The device was idle for {duration(idle)} during {_leaders(lengths)}.",
            "Raise num_workers and prefetch_factor, and set persistent_workers=True.",
        )

    def _synchronising(self) -> Iterator[Finding]:
        capture, gaps = self._capture, self._gaps
        blocking = capture.is_named(BLOCKING) & ~capture.is_named("Memcpy.*Async")
        calls = np.flatnonzero(blocking & (capture.kind == Kind.RUNTIME))
        if not len(calls) or not len(gaps.start):
            return
        # A call drained the queue if the device ran dry while the host was waiting in it.
        gap = np.searchsorted(gaps.start, capture.end[calls], "right") - 1
        drained = (gap >= 0) & (gaps.start[gap] > capture.start[calls]) & gaps.late[gap]
        gap, first = np.unique(gap[drained], return_index=True)
        calls = calls[drained][first]
        operators = follow(capture.outermost_operator, calls)
        culprits: Counter[str] = Counter()
        for row, time in zip(
            np.where(operators >= 0, operators, calls), self._left[gap], strict=True
        ):
            culprits[capture.name_of(row)] += int(time)
        idle = self._take(np.isin(np.arange(len(gaps.start)), gap))
        yield Finding(
            "synchronisation",
            "Host synchronisations drain the queue",
            idle,
            f"{len(gap)} blocking call(s) left the device idle for {duration(idle)}, "
            f"after {_leaders(culprits)}.",
            "Keep values on the device: put off .item(), .cpu(), printing and synchronize(), and "
            "avoid data-dependent shapes such as nonzero() and boolean indexing.",
        )

    def _launching(self) -> Iterator[Finding]:
        gaps = self._gaps
        chosen = gaps.late & (self._left > 0) & (self._left < _LAUNCH_GAP_NS)
        blamed = gaps.responsible(self._capture, chosen & (self._left == gaps.end - gaps.start))
        idle = self._take(chosen)
        yield Finding(
            "launch_bound",
            "Launch-bound: the host cannot keep the device fed",
            idle,
            f"{int(chosen.sum())} of {self._launches} device events were launched after the device "
            f"had run dry, leaving it idle for {duration(idle)}. The median one lasts "
            f"{duration(self._typical_kernel)}. Most host time: {_leaders(blamed)}.",
            'Capture a CUDA graph (torch.compile(mode="reduce-overhead")), fuse small operators, '
            "or use larger batches. The profiler slows the host, so confirm without it.",
        )

    def _host_code(self) -> Iterator[Finding]:
        chosen = self._gaps.late & (self._left >= _LAUNCH_GAP_NS)
        blamed = self._gaps.responsible(self._capture, chosen)
        idle = self._take(chosen)
        hint = " with_stack=True names the untraced code." if blamed[UNTRACED] > idle / 4 else ""
        yield Finding(
            "host_code",
            "Long stretches of host code leave the device idle",
            idle,
            f"{int(chosen.sum())} pause(s) of 1 ms or more add up to {duration(idle)}: "
            f"{_leaders(blamed)}.",
            f"Move this work off the launching thread, or start the next kernels before it.{hint}",
        )


def transfers(capture: Capture, members: Array) -> Iterator[Finding]:
    activity = capture.activity
    usage = Usage.of(activity, members)
    pageable = members[capture.is_named("^Memcpy.*Pageable")[activity.row[members]]]
    exposed = (activity.spans(pageable) | usage.kernels).total - usage.kernels.total
    yield Finding(
        "pageable_copy",
        "Copies use pageable memory",
        exposed,
        f"{len(pageable)} pageable copies took {duration(activity.duration[pageable].sum())}, "
        f"{duration(exposed)} of it with no kernel running.",
        "Pin the memory (pin_memory=True), and copy with non_blocking=True on a side stream.",
    )
    exposed = usage.kernels.total - usage.compute.total
    yield Finding(
        "communication",
        "Communication is not hidden behind compute",
        exposed,
        f"{duration(exposed)} of {duration(usage.communication.total)} of communication ran with "
        f"no compute beside it; {duration(usage.kernels.total - usage.communication.total)} of "
        "compute could still cover it, and any more is saved only by a faster transfer.",
        "Start collectives earlier (smaller buckets, prefetching, async_op=True) or send less. "
        "`trace collectives` separates transfer from waiting.",
    )
