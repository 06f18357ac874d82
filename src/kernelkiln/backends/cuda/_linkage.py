"""How device libraries are compiled and linked for NVIDIA."""

from collections.abc import Iterable

from kernelkiln.compiler._records import Job


def extern_libs(symbols: Iterable[str], job: Job) -> dict[str, str]:
    """Triton's `extern_libs` option. It adds libdevice by itself."""
    return {f"kiln.{name}": path for name, path in job.libraries.items()}
