"""Turns the measurements of ops_gpu.py into Markdown tables, with verdicts, and a chart.

    python benchmarks/ops_report.py FOLDER

It reads FOLDER/ops_gpu.json and writes FOLDER/ops-bandwidth.svg. The exit status is 1 if a target
is missed.
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from ops_cases import OTHERS, SHAPES, TABLE

WAYS = {"ours": "kiln_ops", "eager": "eager", "compile": "torch.compile", "liger": "Liger"}
COLOURS = {"ours": "#d55e00", "eager": "#999999", "compile": "#0072b2", "liger": "#009e73"}


def speedup(record):
    """The best peer's time over ours."""
    return min(us for way, us in record["us"].items() if way != "ours") / record["us"]["ours"]


def marked(record):
    ratio = speedup(record)
    return f"**{ratio:.2f}x**" if round(ratio, 2) < 1 else f"{ratio:.2f}x"


def table(header, rows):
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def size(shape):
    return " x ".join(map(str, shape))


class Results:
    def __init__(self, records):
        self.records = records
        (streaming,) = self.part("streaming")
        self.bandwidth = streaming["bytes"] / streaming["us"]["eager"]

    def part(self, part):
        return [record for record in self.records if record["part"] == part]

    def cell(self, part, name, shape):
        found = (r for r in self.part(part) if (r["name"], tuple(r["shape"])) == (name, shape))
        return next(found, None)

    def percent(self, record, way):
        return 100 * record["bytes"] / record["us"][way] / self.bandwidth

    def text(self, record):
        if record is None:
            return ""
        shares = [f"{self.percent(record, w):.0f}" if w in record["us"] else "-" for w in WAYS]
        return f"{shares[0]} ({'/'.join(shares[1:])}) {marked(record)}"

    def cells(self, part):
        return [self.cell(part, name, shape) for name in TABLE for shape in SHAPES]


def print_tables(results):
    for part in "forward", "backward":
        rows = [[size(s), *(results.text(results.cell(part, n, s)) for n in TABLE)] for s in SHAPES]
        table([part, *TABLE], rows)
    both = "forward", "backward"
    rows = [[n, *(results.text(results.cell(p, n, SHAPES[0])) for p in both)] for n in OTHERS]
    table([size(SHAPES[0]), *both], rows)
    for part in "attention", "gemm", "host", "llama":
        records = results.part(part)
        ways = sorted(records[0]["us"], key=lambda way: way != "ours")
        header = [part, "shape", *(f"{WAYS.get(way, way)}, µs" for way in ways), "speed-up"]
        times = [[f"{r['us'][way]:.1f}" for way in ways] for r in records]
        pairs = zip(records, times, strict=True)
        table(header, [[r["name"], size(r["shape"]), *t, marked(r)] for r, t in pairs])


def print_verdicts(results):
    forward, backward = ([*map(speedup, results.cells(p))] for p in ("forward", "backward"))
    least = {p: min(map(speedup, results.part(p))) for p in ("attention", "gemm", "host", "llama")}
    targets = [
        ("Forward, geometric mean of the 30 cells", geometric_mean(forward), 1.25),
        ("Forward, worst cell", min(forward), 0.95),
        ("Backward, geometric mean of the 30 cells", geometric_mean(backward), 1.0),
        ("Attention, worst shape", least["attention"], 0.7),
        ("Quantized GEMM, worst shape", least["gemm"], 0.8),
        ("Host time, worst operator", least["host"], 1.0),
        ("Llama training step", least["llama"], 1.25),
    ]
    rows = [[n, f"{x:.2f}x", f"{t}x", "met" if x >= t else "**missed**"] for n, x, t in targets]
    table(["Against the best peer", "Speed-up", "Target", ""], rows)
    return any(found < target for _, found, target in targets)


def draw(results, title, file):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "kiln_ops", "font.size": 9}
    figure, panels = plt.subplots(2, 3, figsize=(11, 6.5), sharey=True, layout="constrained")
    for name, panel in zip(TABLE, panels.flat, strict=True):
        records = [results.cell("forward", name, shape) for shape in SHAPES]
        for place, way in enumerate(WAYS):
            shares = [results.percent(r, way) if way in r["us"] else 0 for r in records]
            places = [index + 0.2 * place - 0.3 for index in range(len(SHAPES))]
            panel.bar(places, shares, 0.2, color=COLOURS[way], label=WAYS[way])
        for index, record in enumerate(records):
            colour = "#cc0000" if round(speedup(record), 2) < 1 else "black"
            panel.text(index, 106, f"{speedup(record):.2f}x", ha="center", color=colour)
        panel.set_xticks(range(len(SHAPES)), [f"{rows} x\n{cols}" for rows, cols in SHAPES])
        panel.set(title=name, ylim=(0, 114))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("% of streaming bandwidth")
    figure.suptitle(title)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(file, metadata={"Date": None})


def main(folder):
    measured = json.loads((Path(folder) / "ops_gpu.json").read_text())
    results = Results(measured["records"])
    print(measured["machine"], f"streaming: {results.bandwidth / 1000:.0f} GB/s\n")
    print_tables(results)
    title = (
        f"Forward kernels, bf16, {measured['machine']['gpu']}; above each, ours over the best peer"
    )
    draw(results, title, Path(folder) / "ops-bandwidth.svg")
    return print_verdicts(results)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
