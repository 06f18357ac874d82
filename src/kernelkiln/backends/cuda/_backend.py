"""NVIDIA GPUs."""

from collections.abc import Mapping
from typing import Any

from kernelkiln._errors import KilnError, suggest
from kernelkiln.compiler._backend import Assumption, Driver
from kernelkiln.compiler._records import Binary, Job

_ARCHS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")


class CudaBackend:
    driver = Driver("cuda", 2)
    assumptions: frozenset[Assumption] = frozenset({"aligned", "unit_stride"})
    options: Mapping[str, type] = {
        "num_warps": int,
        "num_stages": int,
        "num_ctas": int,
        "maxnreg": int,
        "enable_fp_fusion": bool,
        "enable_reflect_ftz": bool,
        "launch_cooperative_grid": bool,
        "launch_pdl": bool,
        "debug": bool,
    }

    def archs(self, requested: str | None) -> tuple[str, ...]:
        if requested is None:
            raise KilnError(f"cuda needs an architecture, as in cuda:sm_90. {suggest('', _ARCHS)}")
        if requested not in _ARCHS:
            raise KilnError(
                f"unknown cuda architecture {requested!r}. {suggest(requested, _ARCHS)}"
            )
        return (requested,)

    def host(self, arch: str) -> None:
        return None

    def linkage(self) -> Any:
        from kernelkiln.backends.cuda._linkage import LINKAGE

        return LINKAGE

    def compile(self, job: Job) -> Binary:
        from kernelkiln.backends.cuda._compile import compile_job

        return compile_job(job)
