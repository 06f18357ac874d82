"""kiln_ops.generate beside transformers, and decoding attention beside PyTorch's, on an NVIDIA GPU.

    python benchmarks/decode_gpu.py WHEEL FOLDER [attention] [1B] [8B]

The models are Llamas with random bf16 weights. Point TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR
at empty folders, so that the first compiled call is a cold one.
"""

import functools
import importlib
import itertools
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from _harness import Report, install
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

PROMPT, NEW = 512, 256
HALF = {"device": "cuda", "dtype": torch.bfloat16}
SIZES = {
    "1B": {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
    "8B": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}
LEAST_BANDWIDTH = {"1B": 0.6, "8B": 0.85}


def make_model(size):
    config = LlamaConfig(
        **SIZES[size],
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=size == "1B",
        pad_token_id=0,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def generation(generate, batch, **options):
    prompts = torch.randint(3, 100_000, (batch, PROMPT), device="cuda")
    options |= {"max_new_tokens": NEW, "min_new_tokens": NEW}
    return lambda: generate(prompts, attention_mask=torch.ones_like(prompts), **options)


def token_time(call, rounds=3):
    """Milliseconds for a whole call, with its prompt, over the number of new tokens."""
    return statistics.median(seconds(call) for _ in range(rounds)) * 1e3 / NEW


def bandwidth():
    """Bytes a second that a large copy reads and writes."""
    source, target = torch.randn(2, 2**29, device="cuda")
    best = min(seconds(lambda: [target.copy_(source) for _ in range(10)]) for _ in range(3))
    return 20 * source.nbytes / best


def reading_time(model):
    """Milliseconds to read every weight that a step multiplies by."""
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return sum(module.weight.nbytes for module in linears) / bandwidth() * 1e3


def measure_model(ops, report, size):
    model = make_model(size)
    ours = functools.partial(ops.generate, model)
    first = seconds(generation(ours, 1))
    floor, greedy = reading_time(model), token_time(generation(ours, 1))
    target = round(1 / LEAST_BANDWIDTH[size], 3)
    report.add(f"{size}: a token, against reading the weights", greedy, floor, "ms", target)
    sampled = token_time(generation(ours, 1, do_sample=True, top_p=0.9))
    report.add(f"{size}: a sampled token, against a greedy one", sampled, greedy, "ms", None)
    for batch in (1, 8, 32) if size == "1B" else ():
        compiled = generation(model.generate, batch, cache_implementation="static")
        first_compiled = seconds(compiled)
        if batch == 1:
            report.add(f"{size}: the first call, against compiled", first, first_compiled, "s", 0.1)
        times = token_time(generation(ours, batch)), token_time(compiled)
        what = f"{size}: a step at batch {batch}, against compiled"
        report.add(what, *times, "ms", 0.25 if batch == 1 else None)


def graph_time(calls):
    """Microseconds for one of the calls, when a graph of them all is replayed."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    torch.cuda.synchronize()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    spans = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return statistics.median(spans) * 1e3 / len(calls)


def attention_inputs(batch, keys, dim):
    """One query for 32 heads, and enough sets of 8 heads of keys that none stays in L2."""
    count = min(math.ceil(2**28 / (batch * keys * dim * 32)), 64)
    sets = itertools.cycle(torch.randn(count, 2, batch, 8, keys, dim, **HALF))
    return torch.randn(batch, 32, 1, dim, **HALF), list(itertools.islice(sets, max(count, 4)))


def unpaged_time(function, query, sets):
    return graph_time([functools.partial(function, query, *kv, enable_gqa=True) for kv in sets])


def paged_time(ops, query, sets, page):
    """The same memory, read as pages in a random order."""
    _, batch, heads, keys, dim = sets[0].shape
    table = torch.randperm(batch * keys // page, device="cuda").int().view(batch, -1)
    where = table, table.new_full((batch,), keys)
    caches = [kv.view(2, -1, heads, page, dim).transpose(2, 3) for kv in sets]
    attend = functools.partial(ops.paged_attention, query[:, :, 0])
    return graph_time([functools.partial(attend, *kv, *where) for kv in caches])


def measure_attention(ops, report):
    for dim, batch, keys in itertools.product((64, 128), (1, 3, 8, 18, 32), (512, 3072, 32768)):
        inputs, peers = attention_inputs(batch, keys, dim), []
        for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
            with sdpa_kernel(backend):
                peers.append(unpaged_time(F.scaled_dot_product_attention, *inputs))
        for name, ours in (
            ("unpaged", unpaged_time(ops.scaled_dot_product_attention, *inputs)),
            ("pages of 64", paged_time(ops, *inputs, 64)),
            ("pages of 16", paged_time(ops, *inputs, 16)),
        ):
            what = f"attention, {name}, batch {batch}, {keys} keys of {dim}"
            report.add(what, ours, min(peers), "us", round(1 / 0.95, 3))


def main():
    wheel, folder, *parts = sys.argv[1:]
    torch.manual_seed(0)
    report = Report(Path(folder, "decode_gpu.json"), device=torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as site:
        sys.path.insert(0, site)
        ops = importlib.import_module(install(Path(wheel), Path(site)))
        for part in parts or [*SIZES, "attention"]:
            if part == "attention":
                measure_attention(ops, report)
            else:
                measure_model(ops, report, part)


if __name__ == "__main__":
    main()
