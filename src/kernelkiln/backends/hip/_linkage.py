"""How device libraries are compiled and linked for AMD."""

from collections.abc import Iterable
from pathlib import Path

import triton

from kernelkiln.backends.hip._libdevice import definitions
from kernelkiln.compiler._extern._portable._catalogue import module_text
from kernelkiln.compiler._extern._store import stored
from kernelkiln.compiler._records import Job


def extern_libs(symbols: Iterable[str], job: Job) -> dict[str, str]:
    """Triton's `extern_libs` option. It links a library only if its key is part of a symbol."""
    parts = definitions(symbols)
    if not parts:
        return {}
    ocml = Path(triton.__file__).parent / "backends/amd/lib/ocml.bc"
    return {"__kiln": str(stored(module_text(parts), "libdevice.ll")), "__kiln_": str(ocml)}
