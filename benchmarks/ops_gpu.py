"""kiln_ops beside eager PyTorch, torch.compile and Liger, on an NVIDIA GPU.

    python benchmarks/ops_gpu.py WHEEL FOLDER [PART...]

It writes FOLDER/ops_gpu.jsonl, which ops_report.py reads. The parts are rows, attention, gemm, host
and llama. Processes compile the peers side by side, and then take turns to measure.
"""

import functools
import gc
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
from ops_cases import FEW_ROWS, OTHER_SHAPE, OTHERS, TABLE, cases, draw, shapes
from torch.nn.attention import SDPBackend, sdpa_kernel

HALF = {"device": "cuda", "dtype": torch.bfloat16}
# The device waits so long for the host, which may take longer to launch a graph than that runs.
HEAD_START_CYCLES = 400_000


def graph_times(ways, quick, length=4):
    """Microseconds for one call of each way, which is a list of calls.

    Each list is captured in a graph of `length` calls. The graphs are replayed in turns, so that
    whatever slows the device for a while slows them all, and each gets the median.
    """
    for call in itertools.chain(*ways.values()):
        call()
    if quick:
        return dict.fromkeys(ways, 0.0)
    graphs, spans = {way: torch.cuda.CUDAGraph() for way in ways}, {way: [] for way in ways}
    for way, calls in ways.items():
        graphs[way].capture_begin()
        for call in itertools.islice(itertools.cycle(calls), length):
            call()
        graphs[way].capture_end()
    for _ in range(9):
        for way, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(HEAD_START_CYCLES)
            graph.replay()  # The timed replay then follows work of its own kind, with no gap.
            start.record()
            graph.replay()
            end.record()
            spans[way].append((start, end))
    torch.cuda.synchronize()
    return {
        way: statistics.median(start.elapsed_time(end) for start, end in pairs) * 1000 / length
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
    # Of many rows, two sets of inputs take turns, so that neither stays in the L2 cache.
    count, length = 1 if quick else 2, 20 if height == FEW_ROWS else 4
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
                # Many processes compile at once, so they keep only what warms up the profiler.
                calls[way] = [] if quick and not (loss and way == "liger") else made
            except RuntimeError as error:
                if way != "liger":
                    raise
                refusals[way] = str(error)[:100]
        times = {"liger": kernel_time(calls.pop("liger"))} if loss and calls.get("liger") else {}
        if calls:
            times |= graph_times(calls, quick, length)
            facts = {"bytes": passes * 2 * height * cols, "us": times, "refused": refusals}
            yield {"part": direction, "name": name, "shape": [height, cols], **facts}


def streaming(ops, quick):
    x, out = torch.randn(2, 2**28, **HALF)
    times = graph_times({"eager": [lambda: torch.neg(x, out=out)]}, quick)
    yield {"part": "streaming", "bytes": 2**30, "us": times, "gpu": torch.cuda.get_device_name()}


def torch_attention(backend, *inputs, **named):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **named)


def attention(ops, quick):
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    sizes = [(4, 8, 4096, 4096), (16, 32, 1024, 1024), (3, 8, 3001, 3001), (32, 8, 1, 4096)]
    for (batch, shared, queries, keys), dim, causal in itertools.product(sizes, (64, 128), (0, 1)):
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


@functools.cache
def training_step(ops, way):
    """A Llama at the sizes of Llama 3.2 1B. Liger changes classes, so each way has its process."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    if way == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    counts = {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(**sizes, **counts, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(128256, (4, 2048))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if way == "ours":
        ops.patch(model, fuse_loss=True)
    forward = torch.compile(model) if way == "compile" else model

    def step(updates=True):
        loss = forward(tokens, labels=tokens).loss
        loss.backward()
        if updates:
            optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def llama(ops, quick, way):
    step = training_step(ops, way)
    if quick:
        if way in ("compile", "liger"):
            step(updates=False)
        return
    losses, spans = [step() for _ in range(3)], []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(9):
        start = time.perf_counter()
        step()  # Reading the loss waits for the device.
        spans.append((time.perf_counter() - start) * 1e6)
    facts = {"peak_bytes": torch.cuda.max_memory_allocated(), "losses": losses}
    training_step.cache_clear()
    yield {"part": "llama", "name": way, "us": {way: statistics.median(spans)}, **facts}


def work(site, tasks, barrier, turn, file):
    sys.path.insert(0, site)
    import kiln_ops

    torch._dynamo.config.recompile_limit = 256
    if tasks[0][0] is not llama:
        torch._functorch.config.donated_buffer = False  # A backward is run more than once.
    torch.cuda.set_stream(torch.cuda.Stream())

    def measure(quick):
        for function, *arguments in tasks:
            try:
                yield from function(kiln_ops, quick, *arguments)
            except Exception:
                yield {"part": "failure", "name": f"{function.__name__}{arguments}"}
                traceback.print_exc(limit=-4)
        gc.collect()
        torch.cuda.empty_cache()
        time.sleep(0.1)  # Timings taken straight after memory is freed are up to 10% slow.

    list(measure(quick=True))
    print(f"{time.strftime('%X')} compiled {len(tasks)} tasks", flush=True)
    barrier.wait()
    with turn, file.open("a", buffering=1) as lines:
        for record in measure(quick=False):
            print(json.dumps(record), file=lines)
    barrier.wait()  # A process that is ending would disturb the one that measures.


def main(wheel, folder, *parts):
    parts = parts or ("rows", "attention", "gemm", "host", "llama")
    tasks = [(task,) for task in (gemm, attention, host) if task.__name__ in parts]
    if "rows" in parts:
        tasks += [(streaming,), *((rows, name, *OTHER_SHAPE) for name in OTHERS)]
        tasks += [(rows, name, *shape) for name in TABLE for shape in shapes(name)]
    count = min(len(tasks), 15, os.cpu_count())
    groups = [tasks[index::count] for index in range(count)]
    if "llama" in parts:
        groups += [[(llama, way)] for way in ("ours", "liger", "compile", "eager")]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    file, context = Path(folder) / "ops_gpu.jsonl", multiprocessing.get_context("fork")
    file.parent.mkdir(parents=True, exist_ok=True)
    machine = {name: version(name) for name in ("torch", "triton", "liger_kernel", "transformers")}
    file.write_text(json.dumps({"part": "machine", **machine}) + "\n")
    with tempfile.TemporaryDirectory() as site:
        install(Path(wheel), Path(site))
        shared = context.Barrier(len(groups), timeout=1800), context.Lock(), file
        workers = [context.Process(target=work, args=(site, group, *shared)) for group in groups]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    return any(worker.exitcode for worker in workers) or '"failure"' in file.read_text()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
