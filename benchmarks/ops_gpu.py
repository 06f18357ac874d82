"""kiln_ops beside eager PyTorch, torch.compile and Liger, on an NVIDIA GPU.

    python benchmarks/ops_gpu.py WHEEL FOLDER [PART...]

It writes FOLDER/ops_gpu.json, which ops_report.py reads. The parts are rows, attention, gemm, host
and llama. Processes compile the peers side by side, and then take turns to measure.
"""

import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path

import torch
import torch.nn.functional as F
from _harness import host_times, install
from ops_cases import OTHERS, SHAPES, TABLE, cases, draw
from torch.nn.attention import SDPBackend, sdpa_kernel

HALF = {"device": "cuda", "dtype": torch.bfloat16}
CALLS = 4  # In each graph.


def graph_times(ways, quick):
    """Microseconds for one call of each way, which is a list of calls.

    Each list is captured in a graph. The graphs are replayed in turns, so that whatever slows the
    device for a while slows them all, and each gets the median.
    """
    for call in itertools.chain(*ways.values()):
        call()
    if quick:
        return dict.fromkeys(ways, 0.0)
    graphs, spans = {way: torch.cuda.CUDAGraph() for way in ways}, {way: [] for way in ways}
    for way, calls in ways.items():
        graphs[way].capture_begin()
        for call in itertools.islice(itertools.cycle(calls), CALLS):
            call()
        graphs[way].capture_end()
    for _ in range(9):
        for way, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # It keeps the device busy while the timed one is queued.
            start.record()
            graph.replay()
            end.record()
            spans[way].append((start, end))
    torch.cuda.synchronize()
    return {
        way: statistics.median(start.elapsed_time(end) for start, end in pairs) * 1000 / CALLS
        for way, pairs in spans.items()
    }


def kernel_time(calls):
    """For a peer that waits for the device, and so cannot be captured: its kernels' time alone."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls * 3:
            call()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / len(calls) / 3


def backward_call(function, inputs, letters, with_forward):
    leaves = [t.requires_grad_() for t, c in zip(inputs, letters, strict=True) if c in "xvqk"]
    if with_forward:
        return lambda: torch.autograd.grad(function(*inputs), leaves)
    output = function(*inputs)
    outputs = output if isinstance(output, tuple) else (output,)
    gradients = [torch.randn_like(each) for each in outputs]
    return lambda: torch.autograd.grad(outputs, leaves, gradients, retain_graph=True)


@functools.cache
def compiled(function):
    return torch.compile(lambda *inputs: function(*inputs), dynamic=False, fullgraph=True)


@functools.cache
def all_cases(ops):
    from liger_kernel.transformers import functional

    return cases(ops, functional)


def rows(ops, quick, name, height, cols):
    case = all_cases(ops)[name]
    ways = {"ours": case.ours, "eager": case.eager, "compile": compiled(case.eager)}
    ways |= {"liger": case.liger} if case.liger else {}
    loss = name == "cross_entropy"
    # Enough sets of inputs that none is still in the L2 cache when its turn comes again.
    count = 1 if quick else max(1, 2**27 // (height * cols))
    for direction, passes in ("forward", case.forward), ("backward", case.backward):
        calls, refusals = {}, {}
        for way, function in ways.items() if passes else ():
            sets = [[draw(c, height, cols, "cuda") for c in case.inputs] for _ in range(count)]
            try:
                made = [
                    functools.partial(function, *inputs)
                    if direction == "forward"
                    else backward_call(function, inputs, case.inputs, loss)
                    for inputs in sets
                ]
                made[0]()
                calls[way] = [] if quick else made  # Many processes compile at once: save memory.
            except RuntimeError as error:
                if way != "liger":
                    raise
                refusals[way] = str(error)[:100]
        times = {"liger": kernel_time(calls.pop("liger"))} if loss and calls.get("liger") else {}
        if calls:
            times |= graph_times(calls, quick)
            facts = {"bytes": passes * 2 * height * cols, "us": times, "refused": refusals}
            yield {"part": direction, "name": name, "shape": [height, cols], **facts}


def streaming(ops, quick):
    x, out = torch.randn(2, 2**28, **HALF)
    times = graph_times({"eager": [lambda: torch.neg(x, out=out)]}, quick)
    yield {"part": "streaming", "bytes": 2**30, "us": times}


def torch_attention(backend, *inputs, **named):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **named)


def attention(ops, quick):
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    shapes = [(4, 8, 4096, 4096), (16, 32, 1024, 1024), (3, 8, 3001, 3001), (32, 8, 1, 4096)]
    for (batch, shared, queries, keys), dim, causal in itertools.product(shapes, (64, 128), (0, 1)):
        if causal and queries == 1:
            continue
        inputs = torch.randn(batch, 32, queries, dim, **HALF)
        inputs = inputs, *torch.randn(2, batch, shared, keys, dim, **HALF)
        named = {"is_causal": bool(causal), "enable_gqa": shared < 32}
        ours = functools.partial(ops.scaled_dot_product_attention, *inputs, **named)
        theirs = {
            way: [functools.partial(torch_attention, backend, *inputs, **named)]
            for way, backend in backends.items()
        }
        times = graph_times({"ours": [ours], **theirs}, quick)
        shape = [batch, 32, shared, queries, keys, dim]
        yield {
            "part": "attention",
            "name": "causal" if causal else "full",
            "shape": shape,
            "us": times,
        }


def int_mm(a, b, a_scale, b_scale):
    return (torch._int_mm(a, b.T) * a_scale * b_scale).bfloat16()


def gemm(ops, quick):
    for m, n, k in (4096, 4096, 4096), (8192, 8192, 8192), (512, 14336, 4096), (32, 8192, 8192):
        a, b = (torch.randint(-128, 128, (r, k), device="cuda", dtype=torch.int8) for r in (m, n))
        inputs = a, b, torch.rand(m, 1, device="cuda"), torch.rand(n, device="cuda")
        ways = {"ours": ops.quantized_linear, "eager": int_mm, "compile": compiled(int_mm)}
        times = graph_times({w: [functools.partial(f, *inputs)] for w, f in ways.items()}, quick)
        yield {"part": "gemm", "name": "quantized_linear", "shape": [m, n, k], "us": times}


def host(ops, quick):
    chosen = {name: case for name, case in all_cases(ops).items() if "fp8" not in name}
    for name, case in chosen.items():
        inputs = [draw(letter, 1, 4096, "cuda") for letter in case.inputs]
        ways = {"ours": case.ours, "eager": case.eager}
        calls = {way: functools.partial(function, *inputs) for way, function in ways.items()}
        times = host_times(calls, 1 if quick else 200, 11, torch.cuda.synchronize)
        yield {"part": "host", "name": name, "shape": [1, 4096], "us": times}


def llama(ops, quick):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, **counts, use_cache=False)).bfloat16()
        tokens = torch.randint(128256, (4, 1024))
    optimizer, times, peaks = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), {}, {}
    for way in "eager", "ours":
        if way == "ours":
            ops.patch(model)
        torch.cuda.reset_peak_memory_stats()
        spans = []
        for _ in range(1 if quick else 15):
            torch.cuda.synchronize()
            start = time.perf_counter()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            spans.append((time.perf_counter() - start) * 1e6)
        times[way], peaks[way] = statistics.median(spans[-11:]), torch.cuda.max_memory_allocated()
    yield {"part": "llama", "name": "step", "shape": [4, 1024], "us": times, "peak_bytes": peaks}


def work(site, tasks, barrier, turn, results):
    sys.path.insert(0, site)
    import kiln_ops

    torch._dynamo.config.recompile_limit = 64
    torch._functorch.config.donated_buffer = False  # A backward is run more than once.
    torch.cuda.set_stream(torch.cuda.Stream())

    def measure(quick):
        for function, *arguments in tasks:
            try:
                yield from function(kiln_ops, quick, *arguments)
            except Exception:
                yield {"part": "failure", "name": f"{function.__name__}{arguments}"}
                traceback.print_exc(limit=-4)
            torch.cuda.empty_cache()
            time.sleep(0.1)  # Timings taken straight after memory is freed are up to 10% slow.

    list(measure(quick=True))
    barrier.wait()
    with turn:
        results.put(list(measure(quick=False)))
    barrier.wait()  # A process that is ending would disturb the one that measures.


def main(wheel, folder, *parts):
    parts = parts or ("rows", "attention", "gemm", "host", "llama")
    tasks = [(each,) for each in (llama, gemm, attention, host) if each.__name__ in parts]
    if "rows" in parts:
        tasks += [(rows, name, *SHAPES[0]) for name in reversed(OTHERS)]
        tasks += [(rows, name, *shape) for name in TABLE for shape in SHAPES] + [(streaming,)]
    count, context = min(len(tasks), 15, os.cpu_count()), multiprocessing.get_context("fork")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as site:
        install(Path(wheel), Path(site))
        shared = context.Barrier(count), context.Lock(), context.Queue()
        for index in range(count):
            arguments = (site, tasks[index::count], *shared)
            context.Process(target=work, args=arguments, daemon=True).start()
        records = [record for _ in range(count) for record in shared[2].get(timeout=900)]
    machine = {"gpu": torch.cuda.get_device_name()}
    machine |= {each: version(each) for each in ("torch", "triton", "liger_kernel", "transformers")}
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "ops_gpu.json").write_text(json.dumps({"machine": machine, "records": records}))
    return any(record["part"] == "failure" for record in records)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
