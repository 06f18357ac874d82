"""Prepares a trace as HolisticTraceAnalysis does, and restates our results under its names."""

import gzip
import json
import math
import re

from kernelkiln import trace

from .samples import SHARED, write

TYPES = {"compute": "COMPUTATION", "communication": "COMMUNICATION", "memory": "MEMORY"}


def read(path):
    """HTA's rows, with its rounding."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    rounds = any(isinstance(event.get("ts"), float) for event in events)
    rows = [e for e in events if "dur" in e and e.get("cat", "Trace") != "Trace"]
    for row in rows:
        row["args"] = {k: v for k, v in row.get("args", {}).items() if k in KEPT_ARGS}
        if rounds:
            end = math.floor(row["ts"] + row["dur"])
            row["ts"] = math.ceil(row["ts"])
            row["dur"] = end - row["ts"]
    return rows


KEPT_ARGS = {
    "stream",
    "correlation",
    "device",
    "wait_on_stream",
    "wait_on_cuda_event_record_corr_id",
}


def stream(row):
    value = row["args"].get("stream", -1)
    return value if isinstance(value, int) else -1


def is_linked_device_row(row):
    linked = stream(row) >= 0 and row["args"].get("correlation", -1) >= 0
    return linked or row["name"] in ("Event Sync", "Context Sync")


def trim(rows, keep_last_step):
    """Drop the last step, and device rows whose launch is gone."""
    cut = math.inf if keep_last_step else max(r["ts"] for r in rows if "ProfilerStep#" in r["name"])
    host = [row for row in rows if not is_linked_device_row(row) and row["ts"] < cut]
    kept = {row["args"].get("correlation", -1) for row in host}
    return host + [r for r in rows if is_linked_device_row(r) and r["args"]["correlation"] in kept]


def go_by_stream(rows):
    """HTA takes the rows with a stream, and only those, for the work of one device."""
    rows = [row for row in rows if stream(row) != -1 or row["cat"] != "mtia_ccp_events"]
    marked = {"cat": "kernel", "pid": 0}
    return [
        row | marked | {"args": row["args"] | {"device": 0}} if stream(row) != -1 else row
        for row in rows
    ]


def forget_launches(rows, known):
    return [r for r in rows if r["cat"] not in RUNTIME_CATEGORIES or r["name"] in known]


RUNTIME_CATEGORIES = ("cuda_runtime", "cuda_driver", "mtia_runtime")
KNOWN_LAUNCHES = {"cudaLaunchKernel", "cudaLaunchKernelExC", "cudaMemcpyAsync", "cudaMemsetAsync"}
KNOWN_LAUNCHES |= {"runFunction - job_prep_and_submit_for_execution"}
KNOWN_TO_QUEUE = KNOWN_LAUNCHES | {"cuLaunchKernel", "cuLaunchKernelEx", "hipLaunchKernel"}
KNOWN_TO_QUEUE |= {"hipExtModuleLaunchKernel", "hipMemcpyAsync", "hipMemsetAsync"}
KNOWN_TO_QUEUE |= {"hipMemcpyWithStream"}
CLASSES_BY_NAME = [
    ("communication", "^(nccl|hccl|hip)|ncclKernel"),
    ("memory", "^(Memcpy|Memset|dma)"),
    ("other", "Memcpy|Memset|dma|Sync|^(Stream Wait Event|runFunction|job_exe|packet|pe_exe)"),
    ("compute", ""),
]


class Prepared:
    """One set of traces, rounded and trimmed as HTA does, with the named flaws imitated."""

    def __init__(self, name, expected, folder, flaws):
        files = zip(expected["ranks"], expected["rank_files"], strict=True)
        self._whole = {rank: read(SHARED / "public" / name / file) for rank, file in files}
        self._folder, self._flaws = folder, flaws
        names = {row["name"] for rows in self._whole.values() for row in rows}
        self._trims = sum("ProfilerStep#" in name for name in names) > 1
        self.rows = self._trimmed(keep_last_step=False)
        self.trace = self._load("trimmed", self.rows)

    def _trimmed(self, keep_last_step):
        if not self._trims:
            return self._whole
        return {rank: trim(rows, keep_last_step) for rank, rows in self._whole.items()}

    def _load(self, label, ranks, change=list):
        paths = [write(self._folder / f"{label}{n}.json", change(r), n) for n, r in ranks.items()]
        by_name = self._flaws & {"classes by name", "stream rows"}
        return trace.load(paths, jobs=1, classes=CLASSES_BY_NAME if by_name else ())

    def figures(self, expected):
        working = queued = launching = self.trace
        change = go_by_stream if "stream rows" in self._flaws else list
        if "stream rows" in self._flaws:
            working = self._load("streams", self.rows, change)
        if "unknown launches" in self._flaws:
            launching = self._load("l", self.rows, lambda r: forget_launches(r, KNOWN_LAUNCHES))
            queued = self._load("q", self.rows, lambda r: forget_launches(r, KNOWN_TO_QUEUE))
        figures = dict(temporal(working, "temporal"))
        if any("with_last_step" in key for key in expected):
            whole = self._load("whole", self._trimmed(keep_last_step=True), change)
            figures.update(temporal(whole, "temporal_with_last_step"))
        idling = working if "mtia" in expected["files"][0] else self.trace
        for part in (overlap(working), kernels(working), idle(idling)):
            figures.update(part)
        return figures | dict(launches(launching)) | dict(queue(queued))

    def negative_time(self):
        """Microseconds of the negative durations and gaps that HTA adds into its sums."""
        total = 0
        for rows in self._whole.values():
            reached = {}
            for row in sorted((r for r in rows if stream(r) != -1), key=lambda r: r["ts"]):
                total += max(0, -row["dur"]) + max(0, reached.get(stream(row), 0) - row["ts"])
                reached[stream(row)] = row["ts"] + row["dur"]
        return total


def temporal(loaded, section):
    for row in loaded.summary()["devices"]:
        times = {
            "idle_time": row["idle_us"],
            "compute_time": row["compute_us"],
            "non_compute_time": row["busy_us"] - row["compute_us"],
        }
        yield f"rank{row['rank']}.{section}.kernel_time_us", row["span_us"]
        for name, time in times.items():
            yield f"rank{row['rank']}.{section}.{name}_us", time
            yield f"rank{row['rank']}.{section}.{name}_pctg", 100 * time / (row["span_us"] or 1)


def overlap(loaded):
    for row in loaded.overlap()["devices"]:
        yield f"rank{row['rank']}.comm_comp_overlap_pctg", row["overlap_percent"]


def kernels(loaded):
    result = loaded.kernels()
    whole = sum(row["time_us"] for row in result["types"])
    for row in result["types"]:
        name = " overlapping ".join(TYPES[part] for part in row["type"].split(" + "))
        yield f"kernel_type.{name}.sum_us", row["time_us"]
        yield f"kernel_type.{name}.pctg", 100 * row["time_us"] / whole
    for row in loaded.kernels(by_rank=True)["kernels"]:
        for ours, theirs in KERNEL_COLUMNS.items():
            yield f"rank{row['rank']}.top_kernels.{row['name']}.{theirs}", row[ours]


KERNEL_COLUMNS = {
    "total_us": "sum_us",
    "max_us": "max_us",
    "min_us": "min_us",
    "mean_us": "mean_us",
    "std_us": "stddev",
}


def idle(loaded):
    for row in loaded.idle()["streams"]:
        prefix = f"rank{row['rank']}.idle.stream{row['stream']}"
        # HTA does not split a gap at the moment of the launch.
        yield f"{prefix}.host_wait_us", row["host_wait_us"] + row["launch_latency_us"]
        yield f"{prefix}.kernel_wait_us", row["kernel_wait_us"]
        yield f"{prefix}.other_us", row["other_us"]


def launches(loaded):
    names = {"host": "cpu_duration", "device": "gpu_duration", "delay": "launch_delay"}
    for row in loaded.launches()["launches"]:
        prefix = f"rank{row['rank']}.launch"
        yield f"{prefix}.count", row["launches"]
        yield f"{prefix}.short_kernels", row["short_kernels"]
        yield f"{prefix}.runtime_outliers", row["slow_calls"]
        yield f"{prefix}.delay_outliers", row["long_delays"]
        for ours, theirs in names.items():
            yield f"{prefix}.{theirs}_sum_us", row[f"{ours}_us"]
            yield f"{prefix}.{theirs}_median_us", row[f"{ours}_median_us"]
            yield f"{prefix}.{theirs}_max_us", row[f"{ours}_max_us"]


def queue(loaded):
    rows = loaded.queue()["streams"]
    for rank in {row["rank"] for row in rows}:
        yield f"rank{rank}.queue.max", max(row["max"] for row in rows if row["rank"] == rank)


def comparable(expected):
    figures = {
        key: value
        for key, value in expected.items()
        if re.match(r"kernel_type\.|rank\d+\.(?!rows_kept|device_rows_kept|queue.min)", key)
        and value is not None
    }
    for row in expected.get("top_kernels", []):
        for column in KERNEL_COLUMNS.values():
            figures[f"rank{row['rank']}.top_kernels.{row['name']}.{column}"] = row[column]
    return figures


def same(key, theirs, ours):
    """Equal, to the digits that each side keeps. An absent figure is 0."""
    half_digit = 0.05 if key.endswith(".pctg") else 0.005 if key.endswith("pctg") else 0.00055
    return abs((theirs or 0) - (ours or 0)) <= half_digit + 1e-9
