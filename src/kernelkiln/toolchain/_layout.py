"""Where a file of Triton's repository ends up in its wheel."""

import re

_MOVES = (
    (r"(?:python/)?(triton/.+)", r"\1"),
    (r"third_party/proton/proton/(.+)", r"triton/profiler/\1"),
    (r"third_party/([^/]+)/backend/(.+)", r"triton/backends/\1/\2"),
    (r"third_party/[^/]+/(language|tools)/(.+)", r"triton/\1/extra/\2"),
)
_CPP = re.compile(r"\.(c|cc|cpp|cxx|cu|h|hh|hpp|inc|td|cmake)$|(^|/)CMakeLists\.txt$|^cmake/")
_NOT_SHIPPED = re.compile(
    r"(^|/)(test|tests|unittest|docs|tutorials|examples|\.github)/|\.(md|rst)$|(^|/)\.git\w+$"
)


def wheel_path(path: str) -> str | None:
    for pattern, place in _MOVES:
        if match := re.fullmatch(pattern, path):
            return match.expand(place)
    return None


def is_compiled(path: str) -> bool:
    """A back end's own folder holds C that ships as source, and is compiled at run time."""
    return bool(_CPP.search(path)) and not (wheel_path(path) or "").startswith("triton/backends/")


def is_left_out(path: str) -> bool:
    """Tests and docs, which an upstream patch carries and no wheel does."""
    return wheel_path(path) is None and bool(_NOT_SHIPPED.search(path))
