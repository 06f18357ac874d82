"""Our results equal HTA's once its input handling, and the listed flaws, are imitated."""

import json
import re

import pytest

from .hta import Prepared, comparable, same
from .samples import PUBLIC_SETS, SHARED, needs_shared

pytestmark = needs_shared

# Imitated by changing the input, after which the figures must be equal:
# Sync markers and torch.compile's host event count as device work; copies without a stream do not.
STREAM_ROWS = "stream rows"
# Driver, HIP, cooperative and graph launches are not on HTA's list.
UNKNOWN_LAUNCHES = "unknown launches"
# multimem_all_reduce counts as compute.
CLASSES = "classes by name"
# These cannot be imitated, so the difference is bounded by the flaw's own size:
# Durations of -1 from its rounding, and negative gaps between overlapping kernels, enter its sums.
NEGATIVE = "negative times"
# A launch and a kernel start in the same microsecond are taken in no fixed order.
TIES = "ties"

FLAWS = {
    "hta_amd_trace": {UNKNOWN_LAUNCHES},
    "hta_cp_alexnet": {STREAM_ROWS},
    "hta_cp_cuda_event_sync": {STREAM_ROWS},
    "hta_cp_cuda_event_sync_multi_stream": {STREAM_ROWS, TIES},
    "hta_cp_simple_add": {STREAM_ROWS},
    "hta_mtia_inference_trace": {STREAM_ROWS, UNKNOWN_LAUNCHES, NEGATIVE},
    "hta_mtia_trace_single_rank": {STREAM_ROWS, NEGATIVE},
    "hta_trace_diff_test": {UNKNOWN_LAUNCHES, NEGATIVE},
    "hta_triton_example": {STREAM_ROWS, UNKNOWN_LAUNCHES},
    "tl_b200_eager": {STREAM_ROWS, CLASSES, UNKNOWN_LAUNCHES, NEGATIVE},
    "tl_compile_triton": {STREAM_ROWS, UNKNOWN_LAUNCHES},
    "tl_h100_bert": {UNKNOWN_LAUNCHES},
    "tl_h100_qwen": {UNKNOWN_LAUNCHES, NEGATIVE},
    "tl_mi210_gpu_only": {UNKNOWN_LAUNCHES},
    "tl_mi300_bert": {UNKNOWN_LAUNCHES},
    "tl_mi300_resnet": {UNKNOWN_LAUNCHES, NEGATIVE},
    "tl_sglang_decode": {UNKNOWN_LAUNCHES},
    "tl_vllm_decode_graph": {UNKNOWN_LAUNCHES},
}
# HTA gives no weight to host time between operators or in blocking calls, so its critical path is
# short everywhere and often takes another route. In these sets both cross the same kernels.
SAME_ROUTE = {
    "hta_cp_alexnet",
    "hta_cp_cuda_event_sync_multi_stream",
    "hta_ns_resolution_trace",
    "hta_trace_compare_base",
    "hta_trace_compare_test",
}


@pytest.mark.parametrize("name", [name for name in PUBLIC_SETS if "ascend" not in name])
def test_results_equal_htas(name, tmp_path):
    expected = json.loads((SHARED / "public" / name / "hta_results.json").read_text())
    flaws = FLAWS.get(name, set())
    prepared = Prepared(name, expected, tmp_path, flaws)
    for rank, rows in prepared.rows.items():
        assert len(rows) == expected[f"rank{rank}.rows_kept"], "the test trims as HTA does"

    ours = prepared.figures(expected)
    different = {
        key: (theirs, ours.get(key, 0))
        for key, theirs in comparable(expected).items()
        if not same(key, theirs, ours.get(key))
    }
    if TIES in flaws:
        theirs, own = different.pop("rank0.queue.max")
        assert theirs == own + 1
    if NEGATIVE in flaws:
        assert different
        limit = prepared.negative_time()
        for key, (theirs, own) in list(different.items()):
            if re.search(r"(_us|stddev)$", key):
                assert abs(theirs - own) <= limit, key
                del different[key]
            elif key.endswith("pctg"):
                assert abs(theirs - own) <= 0.1, key
                del different[key]
    assert different == {}
    if "critical_path.length_us" in expected:
        check_critical_path(name, expected, prepared.trace)


def check_critical_path(name, expected, loaded):
    theirs = {key.removeprefix("critical_path."): value for key, value in expected.items()}
    annotation = theirs["annotation"]
    instances = (theirs["instance"],) * 2 if annotation else None
    path = loaded.critical_path(annotation=annotation, instances=instances)["paths"][0]
    assert path["length_us"] >= theirs["first_to_last_node_us"] >= theirs["length_us"]
    if name in SAME_ROUTE:
        assert path["compute_us"] + path["memory_us"] == theirs["gpu_compute_bound_us"]
        assert path["launch_us"] == theirs["gpu_kernel_launch_overhead_us"]
