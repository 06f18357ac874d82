"""Sorts sample calls into contests: one variant's candidates, for one dtype, over its shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelkiln._errors import ProjectError
from kernelkiln.build import _plan
from kernelkiln.build._plan import Entry
from kernelkiln.build._tune import _choices
from kernelkiln.build._tune._apply import family
from kernelkiln.build._tune._calls import Call
from kernelkiln.build._tune._choices import Choice
from kernelkiln.build._tune._samples import Sample
from kernelkiln.compiler._records import Target
from kernelkiln.compiler._units import Description
from kernelkiln.project import _expressions
from kernelkiln.project._model import Kernel, Project, Variant

MAX_CALLS = 64
_LARGEST_EDGE = 2**24
_SMALLEST_SIZE = 65
"""Below this, an integer is as likely a count of heads or a mode, which cannot be just anything."""
_PROBE_BYTES = 2**28


@dataclass(frozen=True)
class Contest:
    choices: list[Choice]
    entries: list[Entry]
    """One for each choice, the default first."""
    calls: list[Call]
    probes: list[Call]
    """Calls that are checked but not timed, since the rules will cover them too."""

    def __str__(self) -> str:
        kernel, variant, dtype, _ = self.entries[0]
        return f"{kernel.name}{f'_{dtype}' if dtype else ''}, variant {variant.number}"


def holds(variant: Variant, integers: Mapping[str, int]) -> bool:
    try:
        return bool(_expressions.evaluate(variant.when or "1", {**variant.integers(), **integers}))
    except ArithmeticError:
        return False


def sizes_of(kernel: Kernel) -> list[str]:
    """The arguments that the grid or the size of a tensor depends on."""
    texts = [*(kernel.grid or ()), *kernel.extents.values()]
    tables = (each for shape in kernel.shapes for each in shape.values() if isinstance(each, dict))
    shapes = (table["shape"] for table in tables if isinstance(table.get("shape"), list))
    texts += [size for shape in shapes for size in shape if isinstance(size, str)]
    read = {name for text in texts for name in _expressions.names(text)}
    return [name for name in kernel.args if name in read and "stride" not in name.lower()]


class Planner:
    def __init__(self, project: Project, target: Target, described: Description) -> None:
        self.project, self.target, self.described = project, target, described
        self.notes: list[str] = []

    def contests(
        self, kernel: Kernel, samples: Sequence[Sample], dtypes: Sequence[str]
    ) -> Iterator[Contest]:
        """`dtypes` are those that the user asked for, if any."""
        function = self.described.functions[kernel.source]
        idle, entered = set(), set()
        if not any(each.candidates or each.hint_candidates for each in kernel.variants):
            return
        timed = _timed_dtypes(kernel, samples, dtypes)
        if left := {each.dtype for each in samples if each.dtype in kernel.dtypes} - set(timed):
            self.notes.append(f"{kernel.name}: shapes for {min(map(str, left))} are not used")
        for dtype in timed:
            variants = list(_plan.variants_for(self.project, kernel, dtype, self.target))
            taken = self._sorted(samples, dtype, variants)
            for count, variant in enumerate(variants, 1):
                choices = _choices.choices(self.project, kernel, variant, function, self.target)
                for key, why in _choices.held(kernel, variant, function).items():
                    self.notes.append(f"{kernel.name}: {key} keeps its first value: {why}.")
                if len(choices) > 1 and variant.number in taken:
                    entered.add(variant.number)
                    yield self._contest(variants[:count], dtype, choices, taken[variant.number])
                elif len(choices) > 1:
                    idle.add(variant.number)
        if numbers := ", ".join(map(str, sorted(idle - entered))):
            self.notes.append(
                f"{kernel.name}: no sample call reaches variant {numbers}. Add one to `shapes`."
            )

    def _sorted(
        self, samples: Sequence[Sample], dtype: str | None, variants: Sequence[Variant]
    ) -> dict[int, list[Sample]]:
        """The samples by the number of the variant that takes them."""
        taken: dict[int, list[Sample]] = {}
        for sample in samples if variants else ():
            if dtype and sample.dtype not in (None, dtype):
                continue
            if variant := _taker(sample, dtype, variants):
                taken.setdefault(variant.number, []).append(sample)
            else:
                self.notes.append(str(sample.node.error(f"no variant for {self.target} takes it")))
        return taken

    def _contest(
        self,
        variants: Sequence[Variant],
        dtype: str | None,
        choices: list[Choice],
        samples: Sequence[Sample],
    ) -> Contest:
        """For the last of `variants`."""
        kernel, variant = samples[0].kernel, variants[-1]
        pairs = [(sample, sample.call(dtype, variant.integers())) for sample in samples]
        pairs = sorted({repr(pair[1]): pair for pair in pairs}.values(), key=lambda p: p[1].bytes)
        if len(pairs) > MAX_CALLS:
            self.notes.append(
                f"{kernel.name}: {MAX_CALLS} of variant {variant.number}'s {len(pairs)} shapes "
                "are timed, spread from the smallest to the largest"
            )
            pairs = [pairs[i * (len(pairs) - 1) // (MAX_CALLS - 1)] for i in range(MAX_CALLS)]
        calls = [call for _, call in pairs]
        function = self.described.functions[kernel.source]
        varied = _choices.constants_in_play(kernel, variant, function).intersection(choices[0])
        probes = _probes(*pairs[0], variants, dtype) if varied else ()
        limit = max(_PROBE_BYTES, calls[-1].bytes)
        chosen = [_choices.chosen(variant, choice) for choice in choices]
        return Contest(
            choices,
            [_plan.entry(kernel, each, dtype, self.target, self.described) for each in chosen],
            calls,
            [probe for probe in probes if probe.bytes <= limit and probe not in calls],
        )


def _timed_dtypes(
    kernel: Kernel, samples: Sequence[Sample], asked: Sequence[str]
) -> list[str | None]:
    """Unless the user says which: those that samples name, and the first of each other family."""
    if not kernel.dtypes:
        return [None]
    if asked:
        return [dtype for dtype in kernel.dtypes if dtype in asked]
    named = {sample.dtype for sample in samples}
    timed: list[str | None] = [dtype for dtype in kernel.dtypes if dtype in named]

    def group(dtype: str | None) -> object:
        return family(dtype), [dtype in each.dtypes for each in kernel.variants]

    for dtype in kernel.dtypes:
        if group(dtype) not in map(group, timed):
            timed.append(dtype)
    return timed


def _taker(sample: Sample, dtype: str | None, variants: Sequence[Variant]) -> Variant | None:
    integers = {key: each for key, each in sample.scalars(dtype).items() if isinstance(each, int)}
    agreeing = [
        variant
        for variant in variants
        if all(
            value in variant.candidates.get(key, [variant.values.get(key, value)])
            for key, value in sample.constants.items()
        )
        and holds(variant, integers)
    ]
    return min(agreeing, key=lambda each: len(sample.constants.keys() - each.values), default=None)


def _probes(
    sample: Sample, call: Call, variants: Sequence[Variant], dtype: str | None
) -> Iterator[Call]:
    """The calls that most often show a block size wrong: ragged ones, and the largest allowed.

    They are for the last of `variants`, and so for none before it.
    """
    integers, (*earlier, variant) = call.integers, variants

    def takes(values: Mapping[str, int]) -> bool:
        return holds(variant, values) and not any(holds(each, values) for each in earlier)

    ragged = dict(integers)
    free = [name for name in integers if not isinstance(sample.node.value[name], str)]
    for name in sizes_of(sample.kernel):
        if name in free and integers[name] >= _SMALLEST_SIZE:
            steps = (integers[name] - 2**power for power in range(integers[name].bit_length() - 1))
            fitting = (value for value in steps if takes({**ragged, name: value}))
            ragged[name] = next(fitting, integers[name])
    bounded = [name for name in free if name in _expressions.names(variant.when or "1")]
    edges = [{**integers, name: _edge(variant, integers, name)} for name in bounded]
    for changed in [ragged, *edges]:
        try:
            scalars = {name: value for name, value in changed.items() if value != integers[name]}
            probe = sample.resized(scalars, sample.node).call(dtype, variant.integers())
        except ProjectError:
            continue  # The sample does not say how its tensors follow the sizes.
        if takes(probe.integers):
            yield probe


def _edge(variant: Variant, integers: Mapping[str, int], name: str) -> int:
    """The largest value that the variant takes, or the present one if there is no bound."""
    value = integers[name]
    for power in reversed(range(_LARGEST_EDGE.bit_length())):
        if holds(variant, {**integers, name: value + 2**power}):
            value += 2**power
    return value if value < _LARGEST_EDGE else integers[name]
