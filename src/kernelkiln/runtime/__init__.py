"""Loads and launches the kernels of one wheel, which holds a copy of this package as `_kiln`.

It imports the standard library only, and its own modules by relative name only.
"""

from __future__ import annotations

import os

from ._kernels import Kernels

__all__ = ["load"]

_loaded: dict[str, Kernels] = {}


def load() -> Kernels:
    """This wheel's kernels: a read-only mapping. Each is read from disk when it is first used."""
    if not _loaded:
        _loaded.setdefault("", Kernels(os.path.join(os.path.dirname(__file__), "data")))
    return _loaded[""]
