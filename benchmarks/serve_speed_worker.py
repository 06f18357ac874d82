"""One process of serve_speed.py: it records a workload, times its start, or times its kernels.

    python serve_speed_worker.py record|start|kernels WORKLOAD [PACKAGE]

The last two print "ready", wait for a line of input, and then print their figures as JSON.
"""

import contextlib
import functools
import importlib
import json
import statistics
import sys
import time

import torch
from _harness import host_times
from serve_speed_workloads import load_workload
from triton.runtime.jit import JITFunction

ROUNDS = 15
HOST_ROUNDS = 15
GRAPH_MICROSECONDS = 1500
MAX_LAUNCHES = 50


def wait_for_turn():
    torch.cuda.synchronize()
    print("ready", flush=True)
    sys.stdin.readline()


def run(workload, size):
    torch.manual_seed(0)
    return workload.run(size, "cuda")


@contextlib.contextmanager
def around_launches(wrapper):
    """Has `wrapper(launch, name, again)` make each launch. `again` repeats it from the start."""
    inner = JITFunction.run

    def wrapped(kernel, *arguments, grid, warmup, **named):
        launch = functools.partial(inner, kernel, *arguments, grid=grid, warmup=warmup, **named)
        return wrapper(launch, kernel.__name__, lambda: kernel[grid](*arguments, **named))

    JITFunction.run = wrapped
    try:
        yield
    finally:
        JITFunction.run = inner


def launches_of(workload, size):
    """The workload's result with Triton's JIT, and each kernel's first launch, to repeat."""
    launches = {}

    def note(launch, name, again):
        launches.setdefault(name, again)
        return launch()

    with around_launches(note):
        return run(workload, size).clone(), launches


def captured(launch, count):
    launch()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for _ in range(count):
            launch()
        graph.capture_end()
    return graph


def replay_microseconds(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # The timed replay then follows work of its own kind, with no gap.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def compare(launch, wheel):
    """Microseconds of one launch on the device and on the host, and whether it was reported."""
    once = replay_microseconds(captured(launch, 1))
    count = min(int(GRAPH_MICROSECONDS / once) + 1, MAX_LAUNCHES)
    graphs = {"jit": captured(launch, count), "jit again": captured(launch, count)}  # for the noise
    with wheel.serve(strict=True) as serving:
        graphs["served"] = captured(launch, count)
    device = {way: [] for way in graphs}
    for turn in range(ROUNDS):
        for way in sorted(graphs, reverse=bool(turn % 2)):
            device[way].append(replay_microseconds(graphs[way]) / count)
    host = {"jit": [], "served": []}
    for _ in range(HOST_ROUNDS):
        host["jit"].append(host_microseconds(launch))
        with wheel.serve(strict=True):
            host["served"].append(host_microseconds(launch))
    return {
        "device": {way: statistics.median(times) for way, times in device.items()},
        # A shared host slows down for milliseconds at a time, which a median would not leave out.
        "host": {way: min(times) for way, times in host.items()},
        "narrow": [found.reason for found in serving.narrow],
    }


def host_microseconds(launch):
    return host_times({"": launch}, count=20, rounds=3, settle=torch.cuda.synchronize)[""]


def time_kernels(workload, package):
    sizes = [*workload.recorded, *workload.other]
    compiled = [launches_of(workload, size) for size in sizes]
    wait_for_turn()
    importlib.invalidate_caches()
    wheel = importlib.import_module(package)
    for size, (expected, launches) in zip(sizes, compiled, strict=True):
        row = {"size": size, "recorded": size in workload.recorded}
        try:
            with wheel.serve(strict=True):
                difference = (run(workload, size).double() - expected.double()).norm()
            row["error"] = float(difference / expected.double().norm())
            row["kernels"] = {name: compare(launch, wheel) for name, launch in launches.items()}
        except RuntimeError as error:
            row["failure"] = str(error)
        yield row


def time_start(workload, package):
    """Milliseconds inside the first launches of a process, with the wheel's import and `serve`."""
    wait_for_turn()
    importlib.invalidate_caches()
    begun = time.perf_counter()
    if package:
        importlib.import_module(package).serve(strict=True)
    seconds = [time.perf_counter() - begun]

    def timed(launch, *_):
        begun = time.perf_counter()
        result = launch()
        seconds.append(time.perf_counter() - begun)
        return result

    with around_launches(timed):
        run(workload, workload.recorded[0])
    return sum(seconds) * 1e3


def main(mode, name, package=None):
    workload = load_workload(name)
    if mode == "record":
        if workload.warm_up:
            workload.warm_up("cuda")
        for size in workload.recorded:
            run(workload, size)
    elif mode == "start":
        print(json.dumps(time_start(workload, package)))
    else:
        print(json.dumps(list(time_kernels(workload, package))))


if __name__ == "__main__":
    main(*sys.argv[1:])
