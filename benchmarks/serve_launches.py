"""Host time of one launch, served and with Triton's JIT, in interleaved rounds. See serve.py.

With no `--serve`, it launches each kernel once, for `kernelkiln record`.
"""

import argparse
import contextlib
import importlib
import json
import statistics
import time

import torch
import triton
import triton.language as tl

ROUNDS, CALLS = 15, 300


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    tl.store(out + offsets, tl.load(x + offsets, mask) + tl.load(y + offsets, mask), mask)


@triton.jit
def rms_norm(
    y, y_stride, x, x_stride, w, w_stride, rstd, rstd_stride, cols, eps, offset,
    CENTRED: tl.constexpr, AFFINE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, columns < cols, 0).to(tl.float32)
    if CENTRED:
        values -= tl.sum(values) / cols
    scale = tl.rsqrt(tl.sum(values * values) / cols + eps)
    tl.store(rstd + row * rstd_stride, scale)
    if AFFINE:
        values *= offset + tl.load(w + columns * w_stride, columns < cols)
    tl.store(y + row * y_stride + columns, values * scale, columns < cols)


tuned_add = triton.autotune([triton.Config({"BLOCK": n}) for n in (512, 1024)], ["n"])(add)


def calls(device):
    x, y, out = (torch.ones(4096, device=device, dtype=torch.bfloat16) for _ in range(3))
    rstd = torch.empty(4, device=device)

    def grid(meta):
        return ((meta["n"] + meta["BLOCK"] - 1) // meta["BLOCK"],)

    return {
        "add, 5 arguments": lambda: add[(4,)](x, y, out, 4096, BLOCK=1024),
        "rms_norm, 14 arguments": lambda: rms_norm[(4,)](
            out, 1024, x, 1024, y, 1, rstd, 1, 1024, 1e-6, 0.0, False, True, BLOCK=1024, num_warps=4
        ),
        "add through @autotune": lambda: tuned_add[grid](x, y, out, 4096),
    }


def microseconds(call):
    for _ in range(20):
        call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", metavar="PACKAGE")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    launches = calls(given.device)
    for call in launches.values():
        call()
    if not given.serve:
        return
    wheel = importlib.import_module(given.serve)
    scopes = {"triton": contextlib.nullcontext, "served": lambda: wheel.serve(strict=True)}
    times = {name: {way: [] for way in scopes} for name in launches}
    for _ in range(ROUNDS):
        for way, scope in scopes.items():
            with scope():
                for name, call in launches.items():
                    times[name][way].append(microseconds(call))
    medians = {name: {k: statistics.median(v) for k, v in t.items()} for name, t in times.items()}
    print(json.dumps({"us": medians}))


if __name__ == "__main__":
    main()
