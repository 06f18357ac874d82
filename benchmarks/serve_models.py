"""Trains a small model whose kernels belong to an unmodified library, and reports as JSON.

    python benchmarks/serve_models.py llama --device cuda --shape 2x64 [--serve PACKAGE]

`llama` is Hugging Face's, patched by Liger. `plain` is the same with no Triton kernel, and `gla` is
a gated linear attention layer of fla-core. The report is the last line of the output.
"""

import argparse
import contextlib
import importlib
import json
import time

import torch

VOCABULARY = 1024


def llama(device, dtype, patched=True):
    from transformers import LlamaConfig, LlamaForCausalLM

    if patched:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation="eager",
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device, dtype)
    return model, lambda tokens: model(input_ids=tokens, labels=tokens).loss


def gla(device, dtype, heads=2, width=32):
    from fla.modules import RMSNorm
    from fla.ops.simple_gla import fused_recurrent_simple_gla

    hidden = heads * width
    model = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Embedding(VOCABULARY, hidden),
            "project": torch.nn.Linear(hidden, 3 * hidden + heads),
            "norm": RMSNorm(hidden),
            "head": torch.nn.Linear(hidden, VOCABULARY),
        }
    ).to(device, dtype)

    def loss(tokens):
        *qkv, gate = model.project(model.embed(tokens)).split(hidden, -1)
        q, k, v = (each.unflatten(-1, (heads, width)) for each in qkv)
        decay = torch.nn.functional.logsigmoid(gate.float())
        mixed, _ = fused_recurrent_simple_gla(q, k, v, decay)
        logits = model.head(model.norm(mixed.flatten(-2))).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    return model, loss


MODELS = {"llama": llama, "plain": lambda *given: llama(*given, patched=False), "gla": gla}


def train(name, device, shape, steps, wait):
    torch.manual_seed(0)
    model, loss_of = MODELS[name](device, torch.bfloat16 if device == "cuda" else torch.float32)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2)
    tokens = torch.randint(VOCABULARY, shape).to(device)
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    if wait:
        print("ready", flush=True)
        input()
    losses, seconds = [], []
    for _ in range(steps):
        synchronize()
        start = time.perf_counter()
        loss = loss_of(tokens)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return {"losses": losses, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--shape", default="2x64", help="batch size x sequence length")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--serve", metavar="PACKAGE", help="serve this wheel, strictly")
    parser.add_argument("--activate", action="store_true", help="use kernelkiln's JIT")
    parser.add_argument("--untuned", action="store_true", help="autotuners take their first config")
    parser.add_argument(
        "--wait", action="store_true", help='print "ready", then train after a line'
    )
    given = parser.parse_args()
    if given.untuned:
        tuner = importlib.import_module("triton.runtime").Autotuner
        tuner.prune_configs = lambda self, _: self.configs[:1]
    scope, setup = contextlib.nullcontext(), 0.0
    if given.serve:
        importlib.import_module("triton")  # The library would import it in any case.
        start = time.perf_counter()
        scope = importlib.import_module(given.serve).serve(strict=True)
        setup = time.perf_counter() - start
    elif given.activate:
        scope = importlib.import_module("kernelkiln").activate(given.device)
    with scope:
        shape = tuple(map(int, given.shape.split("x")))
        report = train(given.model, given.device, shape, given.steps, given.wait)
    print(json.dumps({**report, "setup": setup, "hits": scope.hits if given.serve else {}}))


if __name__ == "__main__":
    main()
