"""Makes `triton.cdiv` and its like quicker on the host, where nearly every grid calls them.

They are constexpr functions, whose every call imports a module and unwraps each argument. With
plain integers there is nothing to unwrap, and that work takes as long as a served launch's own.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..jitcall.patching import Layer, Patch


def patches(jit: ModuleType) -> list[Patch]:
    """For `triton.runtime.jit`. A Triton in which they are ordinary functions needs none."""
    owner = getattr(jit, "ConstexprFunction", None)
    return [Patch(owner, "__call__", _wrap_call, Layer.SERVE)] if owner else []


def _wrap_call(previous: Callable[..., object]) -> Callable[..., object]:
    def call(function: Any, /, *args: object, **named: object) -> object:
        if named:  # The compiler's own calls name a `_semantic`.
            return previous(function, *args, **named)
        for value in args:
            if type(value) is not int:
                return previous(function, *args)
        return function.fn(*args)

    return call
