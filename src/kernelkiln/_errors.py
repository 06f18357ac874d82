"""The root of every error that kernelkiln reports, and the wording that errors share."""

import difflib
from collections.abc import Iterable


class KilnError(Exception):
    """Bad input or a failed step. The message says where, what was found and what to do."""


class ProjectError(KilnError):
    """A project file that cannot be built as it is written."""


class CompileError(KilnError):
    """A kernel that does not compile. The message starts with its file and line."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown NAME": the nearest spelling, then the valid choices."""
    choices = sorted(set(known))
    if not choices:
        return "There is none to choose from."
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    more = ", ..." if len(choices) > 40 else ""
    return f"{guess}Choose from: {', '.join(choices[:40])}{more}."
