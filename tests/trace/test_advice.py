"""Findings on the recorded Llama traces, and on small traces with one fault each."""

import json
from pathlib import Path

import pytest

from kernelkiln import trace
from kernelkiln.project.load import load_project
from kernelkiln.tuning.samples import own_samples
from kernelkiln.tuning.traced import traced_samples

from .samples import (
    SHARED,
    annotation,
    bf16,
    call,
    event,
    kernel,
    launched,
    load,
    needs_shared,
    op,
    pick,
    recorded,
    shaped,
    step,
)


def fusions(result):
    return {row["function"]: row for row in result["findings"] if row["kind"] == "fusion"}


def test_eager_llama_should_fuse_cross_entropy_first():
    found = fusions(trace.load(recorded("llama_train_eager")).advise())
    assert list(found) == [
        f"kiln_ops.{name}" for name in ("cross_entropy", "rms_norm", "apply_rope", "swiglu")
    ]
    # Three steps of four layers: two norms in each and a last one, and rope on q and on k.
    assert [int(row["evidence"].split()[0]) for row in found.values()] == [3, 27, 24, 12]


def test_the_predicted_saving_is_near_what_fusing_by_compiler_saved():
    eager, compiled = (trace.load(recorded(f"llama_train_{how}")) for how in ("eager", "compiled"))
    predicted = sum(row["saving_per_step_us"] for row in fusions(eager.advise()).values())

    def small_kernels(loaded):
        rows = loaded.kernels()["kernels"]
        kept = ("nvjet", "cudnn", "multi_tensor")
        return sum(row["total_us"] for row in rows if not any(k in row["name"] for k in kept)) / 3

    assert predicted == pytest.approx(small_kernels(eager) - small_kernels(compiled), rel=0.3)


def test_eager_decoding_is_launch_bound():
    result = trace.load(recorded("llama_decode_eager")).advise()
    assert result["verdict"][0]["verdict"] == "launch-bound"
    assert result["findings"][0]["kind"] == "launch_bound"


@pytest.mark.parametrize("name", ["llama_train_compiled", "llama_train_liger"])
def test_what_is_fused_already_is_not_advised(name):
    assert fusions(trace.load(recorded(name)).advise()) == {}


def test_shapes_are_exported_for_tune(tmp_path):
    trace.load(recorded("llama_train_eager")).shapes(tmp_path / "shapes.json")
    document = json.loads((tmp_path / "shapes.json").read_text())
    assert document["format"] == 1
    shapes = document["shapes"]
    assert shapes["rms_norm"] == [{"dtype": "bf16", "rows": 4096, "cols": 2048, "calls": 27}]
    assert shapes["cross_entropy"] == [{"dtype": "bf16", "rows": 4096, "cols": 128256, "calls": 3}]
    assert {"dtype": "bf16", "M": 4096, "N": 128256, "K": 2048, "calls": 3} in shapes["matmul"]
    assert shapes["swiglu"] == [{"dtype": "bf16", "size": 4096 * 8192, "calls": 12}]
    assert pick(shapes["rope"], "rows", "q_heads", "k_heads", "half") == [(4096, 32, 8, 32)]
    assert pick(shapes["attention"], "group", "M", "causal", "calls") == [(4, 1024, 1, 12)]
    assert not {"silu", "softmax", "mul"} & set(shapes), "these belong to chains"


def chain(names, shape=(4800, 1000)):
    events = []
    for n, name in enumerate(names.split()):
        inputs = {"Input Dims": [shape] * 2, "Input type": ["c10::Half"] * 2} if shape else {}
        events += [op(f"aten::{name}", 1 + 5 * n, 4, **inputs)]
        events += launched(f"{name}_kernel", 2 + 5 * n, 100 + 50 * n, 50)
    return events


@pytest.mark.parametrize(
    ("names", "function", "kernels", "passes"),
    [
        ("to pow mean add rsqrt mul to mul", "rms_norm", 8, 2),
        ("mean sub pow mean add sqrt div mul add", "layer_norm", 9, 2),
        ("mul neg cat mul add", "apply_rope", 5, 2),
        ("silu linear mul", "swiglu", 2, 3),
        ("gelu mul", "geglu", 2, 3),
        ("mul pow mul add mul tanh add mul", "gelu", 8, 2),
        ("add layer_norm", "add_layer_norm", 2, 4),
        ("add rms_norm", "add_rms_norm", 2, 4),
        ("log_softmax nll_loss", "cross_entropy", 2, 1),
    ],
)
def test_a_fused_chain_costs_its_bytes_over_the_bandwidth(
    tmp_path, names, function, kernels, passes
):
    found = fusions(load(tmp_path, chain(f"linear {names} linear")).advise())
    # One pass is 9.6 MB at 80% of 4800 GB/s, and a kernel takes 2 us to start and finish.
    expected = 50 * kernels - (2 + 2.5 * passes)
    assert pick(found.values(), "function", "saving_us", "estimate") == [
        (f"kiln_ops.{function}", expected, True)
    ]


def test_unfused_attention_keeps_the_time_of_its_products(tmp_path):
    (row,) = fusions(load(tmp_path, chain("matmul div add softmax to matmul")).advise()).values()
    assert (row["function"], row["saving_us"]) == ("kiln_ops.scaled_dot_product_attention", 200)


def test_savings_per_step_allow_for_work_outside_the_steps(tmp_path):
    events = [*chain("silu mul " * 4), step(1, 31, 10)]
    (row,) = fusions(load(tmp_path, events).advise()).values()
    assert row["saving_per_step_us"] == row["saving_us"] / 4


def test_a_broken_chain_is_not_advised(tmp_path):
    assert fusions(load(tmp_path, chain("pow mean sort add rsqrt mul")).advise()) == {}


def test_without_shapes_a_fusion_is_still_found_and_the_option_is_named(tmp_path):
    result = load(tmp_path, chain("silu mul", shape=None)).advise()
    assert fusions(result)["kiln_ops.swiglu"]["saving_us"] == 50
    assert any("record_shapes=True" in note for note in result.notes)


def pause(*during):
    """The device is idle from 110 us to 5110 us."""
    return [*launched("a", 1, 10, 100), *during, *launched("b", 5105, 5110, 100)]


@pytest.mark.parametrize(
    ("events", "kind", "saving", "evidence"),
    [
        (pause(op("compile_fx (dynamo_timed)", 110, 4995)), "compile", 4995, "compile_fx"),
        (
            pause(event("python_function", "triton/runtime/autotuner.py(1): _bench", 50, 5000)),
            "compile",
            4940,
            "autotuner",
        ),
        (pause(op("enumerate(DataLoader)#_Iter.__next__", 200, 4900)), "data_loader", 4900, "enum"),
        (
            pause(op("aten::item", 20, 95), call("cudaStreamSynchronize", 21, 92, 5)),
            "synchronisation",
            5000,
            "aten::item",
        ),
        (pause(event("python_function", "a.py(1): plot", 9, 5000)), "host_code", 5000, "plot"),
        (
            [one for n in range(11) for one in launched("k", 1 + 20 * n, 5 + 20 * n, 2)],
            "launch_bound",
            180,
            "10 of 11",
        ),
        (
            [
                kernel("k", 1, 30),
                kernel("Memcpy HtoD (Pageable -> Device)", 21, 50, cat="gpu_memcpy"),
            ],
            "pageable_copy",
            40,
            "1 pageable",
        ),
        (
            [kernel("k", 1, 100), kernel("ncclDevKernel_AllGather", 91, 50, stream=8)],
            "communication",
            40,
            "40 us of 50 us",
        ),
    ],
)
def test_each_stall_is_found_and_measured(tmp_path, events, kind, saving, evidence):
    first, *others = load(tmp_path, events).advise()["findings"]
    assert (first["kind"], first["saving_us"]) == (kind, saving)
    assert evidence in first["evidence"]
    assert first["next_step"]
    assert saving + sum(row["saving_us"] for row in others) <= 5000, "no time is counted twice"


def test_a_device_that_is_kept_busy_gets_no_advice(tmp_path):
    events = [one for n in range(5) for one in launched("k", 1 + 3 * n, 20 + 100 * n, 100)]
    result = load(tmp_path, events).advise()
    assert (result["verdict"][0]["verdict"], list(result["findings"])) == ("device-bound", [])


def unfused_attention(heads=8, length=2000, dim=64):
    """It runs from 50 to 650 us, and fusing it saves 577."""
    q, scores = bf16(heads, length, dim), bf16(heads, length, length)
    events = [shaped("aten::bmm", 10, 8, q, bf16(heads, dim, length)), *launched("a", 11, 50, 100)]
    events += [shaped("aten::_safe_softmax", 20, 8, scores), *launched("b", 21, 150, 400)]
    events += [shaped("aten::bmm", 30, 8, scores, q), *launched("c", 31, 550, 100)]
    return events


def attention(tmp_path, *outer):
    (row,) = fusions(load(tmp_path, [*outer, *unfused_attention()]).advise()).values()
    return row


def test_fused_attention_costs_its_own_roofline(tmp_path):
    flops = 4 * 8 * 2000 * 2000 * 64
    fused = 2 + flops / (0.4 * 989.5e6)
    assert attention(tmp_path)["saving_us"] == pytest.approx(600 - fused, abs=1e-3)


def test_attention_that_fell_back_is_not_told_to_call_what_it_calls(tmp_path):
    outer = op("aten::scaled_dot_product_attention", 1, 45)
    row = attention(tmp_path, outer, op("aten::_scaled_dot_product_attention_math", 2, 43))
    assert "called already" in row["next_step"]


@needs_shared
def test_owlv2_loses_about_as_much_to_attention_as_to_its_loader():
    result = trace.load(SHARED / "public" / "tl_h100_owlv2").advise()
    attention, loader = result["findings"][:2]
    assert (result["verdict"][0]["verdict"], loader["kind"]) == ("input-bound", "data_loader")
    # With no workers, the device waits about 123 ms for each of the four batches after the first.
    assert loader["saving_us"] == pytest.approx(4 * 123_000, rel=0.01)
    assert attention["title"] == "Fuse attention"
    # Its kernels take 493 ms. On an H100, fusing an attention of this shape saved 3,670 us a call.
    assert attention["saving_us"] == pytest.approx(120 * 3670, rel=0.1)
    assert any(loader["title"] in note and "upper bound" in note for note in result.notes)


@pytest.mark.parametrize(("wait", "first"), [(620, "fusion"), (820, "data_loader")])
def test_idle_time_comes_first_only_if_it_is_clearly_larger(tmp_path, wait, first):
    loader = op("enumerate(DataLoader)#_Iter.__next__", 650, wait)
    events = [*unfused_attention(), loader, *launched("next", 650 + wait, 655 + wait, 10)]
    assert load(tmp_path, events).advise()["findings"][0]["kind"] == first


@pytest.mark.parametrize(
    ("rows", "time", "verdict"),
    [(1, 10, "memory-bound"), (4096, 200, "compute-bound"), (1, 500, "device-bound")],
)
def test_a_busy_device_is_bound_by_what_its_roofline_says(tmp_path, rows, time, verdict):
    product = shaped("aten::mm", 1, 5, bf16(rows, 4096), bf16(4096, 4096))
    result = load(tmp_path, [product, *launched("gemm", 2, 9, time)]).advise()
    assert result["verdict"][0]["verdict"] == verdict


def test_a_verdict_of_idle_time_agrees_with_the_first_finding():
    result = trace.load(recorded("llama_train_eager")).advise()
    assert result["verdict"][0]["verdict"] == "launch-bound"
    assert result["findings"][0]["kind"] == "launch_bound"


@pytest.mark.parametrize(
    "late",
    [
        launched("b", 150, 90_000, 100),
        [call("hipMemcpyWithStream", 150, 90_000, 9), kernel("Memcpy", 90_000, 100, 9)],
    ],
)
def test_a_kernel_that_starts_long_after_its_launch_is_not_the_hosts_fault(tmp_path, late):
    loaded = load(tmp_path, [*launched("a", 1, 10, 100), *late])
    result = loaded.advise()
    assert loaded.idle()["devices"][0]["host_wait_us"] == 40
    assert (result["verdict"][0]["verdict"], list(result["findings"])) == ("mostly idle", [])


@pytest.mark.parametrize(
    "name",
    [
        "torch/_inductor/compile_fx.py(1860): run",
        "CUDAGraphNode.replay (dynamo_timed)",
        "Torch-Compiled Region: 0/0",
    ],
)
def test_running_compiled_code_is_not_compiling(tmp_path, name):
    result = load(tmp_path, pause(event("python_function", name, 50, 5000))).advise()
    assert [row["kind"] for row in result["findings"]] == ["host_code"]


def test_what_is_done_already_is_not_advised(tmp_path):
    first = trace.load(recorded("mlp_cuda_graph")).advise()["findings"][0]
    assert "of the device events already" in first["next_step"]
    first = trace.load(recorded("llama_train_compiled")).advise()["findings"][0]
    assert "compiled already" in first["next_step"]
    loader = annotation("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 200, 4900)
    assert "raise num_workers" in load(tmp_path, pause(loader)).advise()["findings"][0]["next_step"]


@pytest.mark.parametrize("options", [{"name": "^first$|^third$"}, {"steps": [1, 3]}])
def test_what_a_filter_leaves_out_is_not_taken_for_a_stall(tmp_path, options):
    events = []
    for n, name in enumerate(("first", "second", "third")):
        events += [
            step(n + 1, 5000 * n + 1, 4999),
            *launched(name, 5000 * n + 2, 5000 * n + 9, 5000),
        ]
    result = load(tmp_path, events, **options).advise()
    assert (result["verdict"][0]["verdict"], list(result["findings"])) == ("device-bound", [])


def test_the_critical_path_says_when_it_blames_a_host_beside_a_busy_device(tmp_path):
    events = [one for n in range(4) for one in launched("k", 1 + 1010 * n, 5 + 1010 * n, 1000)]
    result = load(tmp_path, events).critical_path()
    assert result["paths"][0]["host_us"] > 3000
    assert "the device was busy during host code that is 74%" in result.notes[0]


def test_tune_takes_the_rope_and_attention_shapes_for_the_operator_library(tmp_path):
    trace.load(recorded("llama_train_eager")).shapes(tmp_path / "shapes.json")
    project = load_project(Path(__file__).parents[2] / "ops")
    kernels = [project.kernels[name] for name in ("rope", "attention")]
    own = {kernel.name: own_samples(project, kernel) for kernel in kernels}
    samples, _ = traced_samples(tmp_path / "shapes.json", kernels, own)
    scalars = {sample.kernel.name: sample.scalars("bf16") for sample in samples}
    assert (scalars["rope"]["dim"], scalars["rope"]["q_batch"]) == (64, 1024 * 32 * 64)
    assert (scalars["attention"]["dim"], scalars["attention"]["k_batch"]) == (64, 8 * 1024 * 64)
