"""Each analysis on a small trace whose right answer can be worked out on paper."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln import trace
from kernelkiln.trace._arrays import Spans
from kernelkiln.trace._tree import Tree

from .samples import call, event, kernel, launched, load, op, pick, step, write

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
TWO_STEPS = [
    step(1, 100, 100),
    op("aten::mm", 105, 10),
    *launched("gemm", 110, 120, 40),
    *launched(ALL_REDUCE, 130, 150, 70, stream=9),
    step(2, 200, 100),
    op("aten::relu", 245, 10),
    *launched("relu", 250, 260, 10.25),
    *launched("Memcpy DtoH (Device -> Pinned)", 256, 275, 5, cat="gpu_memcpy", bytes=10_000),
]
INTERVALS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)), max_size=12)


def columns(intervals):
    start, length = np.array(intervals, np.int64).reshape(-1, 2).T
    return start, start + length


@given(INTERVALS, st.integers(0, 45), st.integers(0, 45))
def test_spans_behave_as_sets_of_instants(intervals, low, length):
    instants = {t for start, size in intervals for t in range(start, start + size)}
    spans = Spans.union(*columns(intervals))
    assert spans.total == len(instants)
    inside = spans.within(np.array([low]), np.array([low + length]))
    assert inside[0] == len(instants & set(range(low, low + length)))


@given(INTERVALS)
def test_a_parent_is_the_last_event_to_start_that_contains_its_child(intervals):
    start, end = columns(intervals)
    tree = Tree(np.arange(len(start)), np.zeros(len(start), int), start, end)
    order = sorted(range(len(start)), key=lambda row: (start[row], -end[row], row))
    for place, row in enumerate(order):
        around = [r for r in order[:place] if end[r] >= end[row] and end[r] > start[row]]
        assert tree.parent[row] == (around[-1] if around else -1)


def test_summary(tmp_path):
    (row,) = load(tmp_path, TWO_STEPS).summary()["devices"]
    expected = {"events": 4, "event_time_us": 125.25, "span_us": 160, "busy_us": 115.25}
    expected |= {"idle_us": 44.75, "compute_us": 50.25, "communication_us": 70}
    expected |= {"exposed_communication_us": 60, "exposed_memory_us": 5}
    expected |= {"idle_before_us": 20, "idle_after_us": 20}
    assert {key: row[key] for key in expected} == expected


def test_a_step_lasts_until_its_kernels_end(tmp_path):
    rows = load(tmp_path, TWO_STEPS).steps()["steps"]
    assert pick(rows, "step", "span_us", "busy_us") == [(1, 120, 100), (2, 80, 15.25)]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"steps": [2]}, {"relu", "Memcpy DtoH (Device -> Pinned)"}),
        ({"skip_last_step": True}, {"gemm", ALL_REDUCE}),
        ({"time_us": (40, 170)}, {ALL_REDUCE, "relu"}),
        ({"name": "^gem"}, {"gemm"}),
        ({"name": "aten::relu"}, {"relu"}),
    ],
)
def test_filters(tmp_path, options, names):
    assert {
        row["name"] for row in load(tmp_path, TWO_STEPS, **options).kernels()["kernels"]
    } == names


def test_filters_that_leave_holes_say_so(tmp_path):
    assert load(tmp_path, TWO_STEPS, steps=[1, 2]).summary().notes == []
    assert "counts as idle" in load(tmp_path, TWO_STEPS, steps=[1, 3]).summary().notes[0]


def test_overlap_and_types(tmp_path):
    loaded = load(tmp_path, TWO_STEPS)
    assert pick(loaded.overlap()["devices"], "overlapped_us", "exposed_us") == [(10, 60)]
    assert dict(pick(loaded.kernels()["types"], "type", "time_us")) == {
        "communication": 60,
        "compute": 40.25,
        "compute + communication": 10,
        "memory": 5,
    }


@pytest.mark.parametrize(
    ("name", "work"),
    [
        (ALL_REDUCE, "communication"),
        ("rccl_main_kernel(ncclDevComm*)", "communication"),
        ("HcclAllreduce", "communication"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<float, 16>(int)", "communication"),
        ("void dpsk::ep::internode::dispatch<false, 4>(int4*)", "communication"),
        ("void deep_ep::intranode::combine<__nv_bfloat16, 8>(int)", "communication"),
        ("hipblaslt_gemm", "compute"),
        ("void flash::flash_fwd_splitkv_combine_kernel<T>(P)", "compute"),
        ("void kernel<cutlass::SyncThreads, dma_t, AllReduceOp>()", "compute"),
        ("triton_poi_fused_all_reduce_add_3", "compute"),
    ],
)
def test_kernel_classes(tmp_path, name, work):
    assert load(tmp_path, [kernel(name, 1, 1)]).kernels()["kernels"][0]["type"] == work


def test_users_can_class_kernels(tmp_path):
    loaded = load(tmp_path, [kernel("my_p2p", 1, 3)], classes=[("communication", "^my_")])
    assert loaded.summary()["devices"][0]["communication_us"] == 3


def test_devices_stay_apart_and_host_events_stay_on_the_host(tmp_path):
    events = [kernel("a", 10, 10), kernel("b", 15, 10), kernel("a", 10, 1, device=1)]
    events += [op("triton_poi_fused_0", 1, 94, stream=0)]
    events += [kernel("Stream Sync", 1, 90, cat="cuda_sync")]
    rows = load(tmp_path, events).summary()["devices"]
    assert pick(rows, "device", "events", "event_time_us", "busy_us") == [
        (0, 2, 20, 15),
        (1, 1, 1, 1),
    ]


def test_kernel_statistics_merge_across_ranks(tmp_path):
    times = [[1, 2, 9], [4, 30]]
    for rank, own in enumerate(times):
        write(
            tmp_path / f"{rank}.json", [kernel("k", 1 + 50 * n, t) for n, t in enumerate(own)], rank
        )
    (row,) = trace.load(tmp_path).kernels()["kernels"]
    assert (row["calls"], row["min_us"], row["max_us"], row["mean_us"]) == (5, 1, 30, 9.2)
    assert row["std_us"] == round(np.std([1, 2, 9, 4, 30], ddof=1), 3)


def test_kernels_take_the_innermost_annotation(tmp_path):
    events = [*TWO_STEPS, event("user_annotation", "forward", 102, 20)]
    events += [kernel("unlinked", 400, 3), event("gpu_user_annotation", "drawn", 399, 9, 0, 7)]
    rows = load(tmp_path, events).kernels()["annotations"]
    assert pick(rows, "annotation", "total_us") == [
        ("ProfilerStep", 85.25),
        ("forward", 40),
        ("drawn", 3),
    ]


def test_idle_time_is_split_at_the_launch_and_blamed(tmp_path):
    events = [*TWO_STEPS, event("python_function", "slow.py(1): think", 210, 30)]
    result = load(tmp_path, events).idle()
    parts = ("host_wait_us", "launch_latency_us", "kernel_wait_us")
    assert pick(result["devices"], *parts) == [(30, 10, 4.75)]
    assert dict(pick(result["host_code"], "name", "wait_us")) == {
        "slow.py(1): think": 20,
        "aten::relu": 5,
        "(untraced host code)": 5,
    }


@pytest.mark.parametrize("api", ["cuLaunchKernelEx", "hipModuleLaunchKernel", "cudaGraphLaunch"])
def test_every_kind_of_launch_is_linked(tmp_path, api):
    loaded = load(tmp_path, [call(api, 1, 4, 9), *(kernel("k", 10 * n, 10, 9) for n in (1, 2, 3))])
    figures = ("launches", "device_events", "host_us", "device_us", "delay_us")
    assert pick(loaded.launches()["launches"], *figures) == [(1, 3, 4, 30, 5)]
    assert pick(loaded.critical_path()["paths"], "launch_us", "compute_us") == [(9, 30)]
    # Three wait for 9 us, two for 10 and one for 10.
    assert pick(loaded.queue()["streams"], "max", "mean") == [(3, round(57 / 29, 3))]


def test_a_full_queue(tmp_path):
    events = [one for n in range(1030) for one in launched("k", 1 + 3 * n, 5000 + n, 1)]
    (row,) = load(tmp_path, events).queue()["streams"]
    assert (row["max"], row["full_us"]) == (1030, 5006 - (1 + 3 * 1023))


def test_copy_bandwidth(tmp_path):
    def copy(start, time, size, stream):
        return kernel("Memcpy HtoD", start, time, stream=stream, cat="gpu_memcpy", bytes=size)

    rows = load(tmp_path, [copy(1, 10, 100_000, 1), copy(5, 30, 60_000, 2)]).copies()["copies"]
    assert pick(rows, "bytes", "mean_gbps", "peak_gbps") == [(160_000, 4, 12)]


def test_memory_timeline_keeps_its_peak(tmp_path):
    def allocation(at, change, total):
        args = {"Device Type": 1, "Device Id": 0, "Bytes": change, "Total Allocated": total}
        return {"ph": "i", "name": "[memory]", "pid": 100, "tid": 100, "ts": at, "args": args}

    events = [op("aten::mm", 15, 10), allocation(10, 5, 105), allocation(20, 50, 155)]
    result = load(tmp_path, [*events, allocation(30, -55, 100)]).memory(points=1)
    assert pick(result["peaks"], "device", "peak_allocated_bytes", "peak_operator") == [
        ("cuda:0", 155, "aten::mm")
    ]
    assert pick(result["timeline"], "time_us", "allocated_bytes") == [(10, 155)]


BACKWARD = [
    step(1, 1, 199),
    op("aten::mm", 5, 15),
    *launched("forward", 10, 20, 5),
    op("autograd::engine::evaluate_function: MmBackward0", 40, 30, tid=101),
    *launched("backward", 50, 60, 100, thread=101),
    op("aten::item", 80, 90),
    call("cudaStreamSynchronize", 85, 80, 777),
]


def test_the_tree_adopts_the_autograd_thread(tmp_path):
    rows = load(tmp_path, BACKWARD).tree(depth=2)["tree"]
    assert pick(rows, "depth", "kernels", "kernel_us", "kernel_span_us") == [
        (0, 2, 105, 140),
        (1, 1, 100, 100),
        (1, 1, 5, 5),
        (1, 0, 0, 0),
    ]


def test_the_critical_path_crosses_threads_and_synchronisations(tmp_path):
    result = load(tmp_path, BACKWARD).critical_path()
    parts = ("length_us", "host_us", "launch_us", "compute_us")
    assert pick(result["paths"], *parts) == [(199, 49 + 40, 10, 100)]
    on_path = dict(pick(result["events"], "name", "time_us"))
    assert (on_path["aten::mm"], on_path["aten::item"]) == (15, 10)
    assert "forward" not in on_path


@pytest.mark.parametrize("recorded", [True, False])
def test_the_critical_path_follows_waits_between_streams(tmp_path, recorded):
    events = [*launched("producer", 1, 5, 100, stream=1), call("cudaEventRecord", 4, 1, 50)]
    events += [call("cudaStreamWaitEvent", 6, 1, 51), *launched("consumer", 8, 107, 10, stream=2)]
    if recorded:
        # With the record, a bystander that happens to end later does not mislead.
        events += launched("bystander", 12, 90, 16, stream=3)
        waits = {"wait_on_stream": 1, "wait_on_cuda_event_record_corr_id": 50}
        events += [kernel("Stream Wait Event", 6, 1, 51, stream=2, cat="cuda_sync", **waits)]
    rows = load(tmp_path, events).critical_path()["events"]
    assert [row["name"] for row in rows if row["part"] == "compute"] == ["producer", "consumer"]


def test_frequent_sequences(tmp_path):
    events = []
    for n, names in enumerate(("abc", "abd", "abc", "ab")):
        events += [op("aten::thing", 100 * n + 1, 50)]
        for k, name in enumerate(names):
            events += launched(name, 100 * n + 5 + 5 * k, 100 * n + 30 + 5 * k, 2)
    rows = load(tmp_path, events).sequences(operator="thing")["sequences"]
    assert pick(rows, "kernels", "calls", "kernel_us") == [([*"abc"], 2, 12), ([*"abd"], 1, 6)]


def write_ranks(folder, lateness):
    """Each rank has its own clock. A collective ends 100 us after the last rank joins it."""
    sizes = {"Collective name": "allreduce", "In msg nelems": 10**6, "dtype": "Float"}
    for rank, late in enumerate(lateness):
        events = []
        for n in range(3):
            at = 10**6 * (len(lateness) - rank) + 1000 * n
            events += [step(n, at, 1000), *launched("gemm", at + 1, at + 10, 200 + late)]
            length = 100 + max(lateness) - late
            args = sizes | {"Group size": len(lateness)}
            events += launched(ALL_REDUCE, at + 5, at + 210 + late, length, **args)
        write(folder / f"{rank}.json", events, rank)
    return trace.load(folder)


def test_the_late_rank_is_found_without_comparing_clocks(tmp_path):
    loaded = write_ranks(tmp_path, [0, 20, 500, 0])
    rows = loaded.stragglers()["ranks"]
    assert [(r["rank"], r["delay_caused_us"]) for r in rows if r["straggler"]] == [(2, 3 * 480)]
    (row,) = loaded.collectives()["collectives"]
    assert (row["wait_us"], row["transfer_us"]) == (3 * (500 + 480 + 500), 12 * 100)
    assert (row["algorithm_gbps"], row["bus_gbps"]) == (40, 40 * 2 * 3 / 4)
    assert "Rank 2 holds up the others" in [row["title"] for row in loaded.advise()["findings"]]


def test_the_critical_path_names_the_rank_that_it_waits_for(tmp_path):
    for rank, late in enumerate((0, 300)):
        write(tmp_path / f"{rank}.json", launched(ALL_REDUCE, 1, 5 + late, 400 - late), rank)
    rows = trace.load(tmp_path).critical_path()["waits"]
    assert pick(rows, "rank", "waited_for_rank", "time_us") == [(0, 1, 300)]


def test_no_rank_is_accused_when_all_keep_up(tmp_path):
    assert not any(row["straggler"] for row in write_ranks(tmp_path, [0, 3]).stragglers()["ranks"])


def test_diff_is_per_step_and_knows_its_noise(tmp_path):
    def side(name, times, extra):
        events = []
        for n, time in enumerate(times):
            events += [step(n, 100 * n + 1, 90), *launched("k", 100 * n + 2, 100 * n + 10, time)]
            events += launched(extra, 100 * n + 6, 100 * n + 70, 1)
        return trace.load(write(tmp_path / name, events))

    result = trace.diff(side("a.json", [10, 12], "old"), side("b.json", [20, 22, 24], "new"))
    rows = {row["name"]: row for row in result["kernels"]}
    assert [rows[name]["status"] for name in ("k", "old", "new")] == [
        "unchanged",
        "deleted",
        "added",
    ]
    assert (rows["k"]["change_us"], rows["k"]["change_percent"]) == (11, 100)
    assert rows["k"]["noise_us"] == round(2 * (2 / 2 + 4 / 3) ** 0.5, 3)


def test_diff_needs_no_steps(tmp_path):
    before = trace.load(write(tmp_path / "a.json", [kernel("k", 1, 10)]))
    result = trace.diff(before, load(tmp_path, TWO_STEPS))
    assert pick(result["totals"][:1], "per", "before_us", "after_us") == [("capture", 10, 160)]


def test_counters_pair_with_driver_launches_too(tmp_path):
    fma = "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"
    tensor = "sm__ops_path_tensor_src_bf16.sum"
    events = [op("aten::mm", 1, 5), call("cuLaunchKernel", 2, 1, 1), op("aten::add", 10, 5)]
    events += [call("cudaLaunchKernel", 11, 1, 2)]
    events += [event("cuda_profiler_range", "a", 20, 1, **{fma: 4, tensor: 99})]
    events += [event("cuda_profiler_range", "b", 21, 1, **{fma: 1, tensor: 0})]
    rows = load(tmp_path, events).counters()["kernels"]
    assert pick(rows, "inner_operator", "flops", "tensor_flops") == [
        ("aten::mm", 8, 99),
        ("aten::add", 2, 0),
    ]


def test_analyses_that_do_not_apply_say_what_would_help(tmp_path):
    loaded = load(tmp_path, [op("aten::mm", 1, 5)])
    assert "ProfilerActivity.CUDA" in loaded.summary().notes[0]
    assert "schedule=" in loaded.steps().notes[0]
    assert "profile_memory=True" in loaded.memory().notes[0]
    assert loaded.tree()["tree"][0]["host_us"] == 5
    assert "no host events" in load(tmp_path, [kernel("k", 1, 1)]).tree().notes[0]


def test_export_adds_to_a_copy(tmp_path):
    loaded = load(tmp_path, TWO_STEPS)
    original = (tmp_path / "trace.json").read_bytes()
    loaded.export(tmp_path / "out.json.gz")
    copy = json.loads(gzip.decompress((tmp_path / "out.json.gz").read_bytes()))
    assert copy["traceEvents"][: len(TWO_STEPS)] == TWO_STEPS
    assert copy["deviceProperties"][0]["name"] == "NVIDIA H200"
    added = copy["traceEvents"][len(TWO_STEPS) :]
    assert sum(one["dur"] for one in added if one.get("cat") == "critical_path") == 200
    queue = [(e["ts"], e["args"]["value"]) for e in added if e["name"].endswith("stream 9")]
    assert queue == [(130, 1), (150, 0)]
    with pytest.raises(trace.TraceError, match="never overwritten"):
        loaded.export(tmp_path / "trace.json")
    assert (tmp_path / "trace.json").read_bytes() == original
