"""Keeps a target's tuning file up to date during a run."""

from collections.abc import Sequence

from kernelkiln._errors import KilnError
from kernelkiln.build._tune import _file
from kernelkiln.build._tune._apply import Checker
from kernelkiln.build._tune._contests import Contest
from kernelkiln.build._tune._file import Rule, Tuned
from kernelkiln.compiler._records import Target
from kernelkiln.compiler._units import Description
from kernelkiln.project._model import Project


class Saved:
    """The file is rewritten after each variant, so an interrupt loses none."""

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
