"""Project -> candidates -> times -> rules -> tuning file."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kernelkiln._errors import KilnError, suggest
from kernelkiln.build import _toolchains
from kernelkiln.build._compiler import Progress, compiling
from kernelkiln.build._tune import _file, _rules
from kernelkiln.build._tune._apply import Checker
from kernelkiln.build._tune._calls import Call
from kernelkiln.build._tune._choices import label
from kernelkiln.build._tune._contests import Contest, Planner, sizes_of
from kernelkiln.build._tune._file import Rule, Tuned
from kernelkiln.build._tune._process import Bench, RunError
from kernelkiln.build._tune._race import Race
from kernelkiln.build._tune._samples import Sample, own_samples
from kernelkiln.build._tune._target import find_target
from kernelkiln.build._tune._traced import traced_samples
from kernelkiln.compiler._backend import backend
from kernelkiln.compiler._records import Target
from kernelkiln.compiler._units import Description
from kernelkiln.project import _expressions
from kernelkiln.project._load import load_project
from kernelkiln.project._model import Kernel, Project


@dataclass(frozen=True)
class TunedVariant:
    kernel: str
    variant: int
    dtype: str | None
    candidates: int
    rules: tuple[dict[str, Any], ...]
    """As in the tuning file."""
    speedup: float
    """Of the rules over the default, in geometric mean, on the shapes that were timed."""
    shapes: tuple[dict[str, Any], ...]
    """For each: its integer `arguments`, and `default_us`, `tuned_us` and `best_us`."""
    rejected: tuple[str, ...]
    """Each candidate that failed, with the reason."""


@dataclass(frozen=True)
class TuneResult:
    file: Path
    target: str
    device: str
    variants: tuple[TunedVariant, ...]
    resumed: int
    """How many shapes an earlier run had timed."""
    seconds: float
    notes: tuple[str, ...]
    """What was left out, and why."""


def tune(
    project: str | Path,
    *,
    device: str | None = None,
    kernels: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    shapes: str | Path | None = None,
    timeout: float = 10.0,
    jobs: int | None = None,
    cache: bool = True,
    progress: Progress | None = None,
) -> TuneResult:
    """Time a project's candidates on this machine, and save the winners for later builds."""
    start = time.perf_counter()
    if not 0 < timeout <= 86400:
        raise KilnError(f"the timeout must be above 0 and at most 86400 seconds, not {timeout}")
    loaded = load_project(project)
    chosen = _chosen_kernels(loaded, kernels, dtypes)
    samples, notes = _samples(loaded, chosen, shapes)
    target, said = find_target(loaded, device)
    saved = _Saved(loaded, target)
    narrowed = replace(loaded, kernels={kernel.name: kernel for kernel in chosen})
    with contextlib.closing(Bench(backend(target.backend).driver.device_type)) as bench:
        with (
            _toolchains.chosen(narrowed, [str(target)]) as toolchains,
            compiling(narrowed, toolchains) as compiler,
        ):
            described = compiler.described[target]
            planner = Planner(narrowed, target, described)
            contests = [c for k in chosen for c in planner.contests(k, samples[k.name], dtypes)]
            notes += [*said, *planner.notes, *saved.drop_stale(narrowed, described)]
            name = bench.device()
            entries = [entry for contest in contests for entry in contest.entries]
            results = iter(compiler.compile(entries, jobs, progress=progress, keep_going=True))
        advance = _counter(sum(len(contest.calls) for contest in contests), progress)
        variants, resumed = [], 0
        for contest in contests:
            race = Race(contest, [next(results) for _ in contest.entries], bench, timeout, cache)
            if timed := _run(race, described, advance, notes):
                rules, summary = _decide(race, timed)
                saved.put(contest, rules, described, f"{name}, Triton {described.triton}")
                variants.append(summary)
            resumed += race.resumed
    notes = list(dict.fromkeys(notes))
    if not variants:
        notes = notes or [f"no variant has a list of candidates that matters on {target}"]
        raise KilnError("\n  ".join([f"{loaded.file}: nothing was tuned:", *notes]))
    seconds = time.perf_counter() - start
    return TuneResult(
        saved.file, saved.target, name, tuple(variants), resumed, seconds, tuple(notes)
    )


def _chosen_kernels(project: Project, names: Sequence[str], dtypes: Sequence[str]) -> list[Kernel]:
    for name in names:
        if name not in project.kernels:
            raise KilnError(f"unknown kernel {name!r}. {suggest(name, project.kernels)}")
    chosen = [project.kernels[name] for name in sorted(set(names or project.kernels))]
    known = {dtype for kernel in chosen for dtype in kernel.dtypes}
    for dtype in dtypes:
        if dtype not in known:
            raise KilnError(f"no kernel to tune has the dtype {dtype!r}. {suggest(dtype, known)}")
    return chosen


def _samples(
    project: Project, kernels: Sequence[Kernel], file: str | Path | None
) -> tuple[dict[str, list[Sample]], list[str]]:
    samples = {kernel.name: own_samples(project, kernel) for kernel in kernels}
    traced, notes = traced_samples(Path(file), kernels, samples) if file else ([], [])
    for sample in traced:
        samples[sample.kernel.name].append(sample)
    return samples, notes


def _counter(total: int, progress: Progress | None) -> Callable[[str], None]:
    done = iter(range(1, total + 1))
    return lambda name: progress(next(done), total, name) if progress else None


_Timed = list[tuple[Call, dict[int, float]]]


def _run(
    race: Race, described: Description, advance: Callable[[str], None], notes: list[str]
) -> _Timed:
    contest, timed = race.contest, []
    if 0 in race.rejected:
        notes.append(f"{contest} is not tuned, as its default fails: {race.rejected[0]}")
        return []
    with tempfile.TemporaryDirectory(prefix="kernelkiln-tune-") as folder:
        race.stage(Path(folder), described.functions[contest.entries[0].kernel.source])
        for probe in contest.probes:
            with contextlib.suppress(RunError):  # A made-up call may be none that the kernel takes.
                race.run(probe, timed=False)
        for call in contest.calls:
            try:
                timed.append((call, race.run(call, timed=True)))
            except RunError as error:
                why = str(error).removeprefix("c0: ")
                notes.append(f"{contest} is not timed with {call}, as its default fails: {why}")
            advance(f"timed {contest} with {call}")
    return timed


def _decide(race: Race, timed: _Timed) -> tuple[list[Rule], TunedVariant]:
    choices, (kernel, variant, dtype, _) = race.contest.choices, race.contest.entries[0]
    times = [
        [math.inf if i in race.rejected else seconds.get(i, math.inf) for i in range(len(choices))]
        for _, seconds in timed
    ]
    sizes = sizes_of(kernel)
    # Seeds, offsets and strides vary too, but a rule about them would only fit noise.
    telling = {*sizes, *_expressions.names(variant.when or "1")}
    unsized = [name for name in kernel.args if "stride" not in name.lower() and "seed" not in name]
    telling.update(() if kernel.grid and kernel.extents else unsized)
    shapes = [{k: v for k, v in call.integers.items() if k in telling} for call, _ in timed]
    fitted = _rules.fit(shapes, sizes, times)
    rows: list[dict[str, Any]] = []
    for (call, _), row in zip(timed, times, strict=True):
        winner = next(i for when, i in fitted if _expressions.evaluate(when or "1", call.integers))
        figures = {"default_us": row[0], "tuned_us": row[winner], "best_us": min(row)}
        rows.append({"arguments": call.integers} | {k: v * 1e6 for k, v in figures.items()})
    rules = [Rule(when, choices[winner]) for when, winner in fitted]
    return rules, TunedVariant(
        kernel=kernel.name,
        variant=variant.number,
        dtype=dtype,
        candidates=len(choices),
        rules=tuple(map(_file.rule_table, rules)),
        speedup=statistics.geometric_mean(row["default_us"] / row["tuned_us"] for row in rows),
        shapes=tuple(rows),
        rejected=tuple(f"{label(choices[i])}: {why}" for i, why in sorted(race.rejected.items())),
    )


class _Saved:
    """The target's tuning file. It is rewritten after each variant, so an interrupt loses none."""

    def __init__(self, project: Project, target: Target) -> None:
        self.file, self.target = _file.path_for(project, target), _file.tuning_target(target)
        self._project = project
        self._read()

    def _read(self) -> list[Tuned]:
        found, tuned = _file.read_tuning(self.file) if self.file.exists() else (self.target, [])
        if found != self.target:
            raise KilnError(
                f"{self.file} was tuned for {found}, not for {self.target}. Rename or delete it."
            )
        return tuned

    def drop_stale(self, narrowed: Project, described: Description) -> list[str]:
        """Of the kernels being tuned, and of those that are gone, drop what no build would use."""
        checker, kept, notes = Checker(narrowed, described), [], []
        others = self._project.kernels.keys() - narrowed.kernels.keys()
        for each in self._read():
            problem = None if each.kernel in others else checker.variants(each)[1]
            if problem:
                why = problem.removesuffix(" Tune again.")
                notes.append(f"{self.file}: rules for {each.kernel} were dropped: {why}")
            else:
                kept.append(each)
        if notes:
            _file.write_tuning(self.file, self.target, kept)
        return notes

    def put(
        self, contest: Contest, rules: Sequence[Rule], described: Description, device: str
    ) -> None:
        kernel, default, dtype, _ = contest.entries[0]
        source = _file.source_digest(kernel, described)
        definition = _file.definition_digest(kernel, default)
        new = Tuned(kernel.name, default.number, dtype, source, definition, device, tuple(rules))
        by_key = {(each.kernel, each.definition, each.dtype): each for each in [*self._read(), new]}
        _file.write_tuning(self.file, self.target, by_key.values())
