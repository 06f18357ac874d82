"""Write a Triton kernel once. Ship it as a wheel that starts at once and needs no compiler.

What `__all__` lists here and in `trace`, `toolchain`, `plugin` and `buildapi` is public. The rest
is private and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kernelkiln._errors import KilnError

if TYPE_CHECKING:
    from kernelkiln.build._build import build_wheel
    from kernelkiln.build._doctor import diagnose
    from kernelkiln.build._init import init_project
    from kernelkiln.build._inspect import inspect_wheel
    from kernelkiln.build._record._record import record_project
    from kernelkiln.build._tune._tune import tune
    from kernelkiln.compiler._extern._generate import write_stubs
    from kernelkiln.jit._activate import activate

__version__ = "0.1.0"
__all__ = [
    "KilnError",
    "__version__",
    "activate",
    "build_wheel",
    "diagnose",
    "init_project",
    "inspect_wheel",
    "record_project",
    "tune",
    "write_stubs",
]

# Imported on first use: `kernelkiln.trace` must work where Triton is not installed.
_HOMES = {
    "activate": "jit._activate",
    "build_wheel": "build._build",
    "diagnose": "build._doctor",
    "init_project": "build._init",
    "inspect_wheel": "build._inspect",
    "record_project": "build._record._record",
    "tune": "build._tune._tune",
    "write_stubs": "compiler._extern._generate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
