"""Dependent launches: from sm_90 on, a kernel can start while the one before it still runs.

A kernel with `launch_pdl` must wait before it writes, and before it relies on anything that an
earlier kernel may write. On other devices, starting and waiting do nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# About as many programs as a GPU runs at one time.
_LAST_PROGRAMS = tl.constexpr(4096)


@triton.jit
def start_next_kernel():
    """The next kernel starts once every program has called this or has ended.

    The signal takes as long as starting a program does, so only the last programs give it.
    """
    if tl.target_info.cuda_capability_geq(9):  # noqa: SIM102 (this is settled while compiling)
        if tl.num_programs(0) - tl.program_id(0) <= _LAST_PROGRAMS:
            gdc_launch_dependents()


@triton.jit
def wait_for_earlier_kernels(START_NEXT: tl.constexpr = True):
    """A kernel with few, long programs should start the next one only near its own end.

    Otherwise the next one's programs crowd onto whichever multiprocessors are free first.
    """
    if START_NEXT:
        start_next_kernel()
    if tl.target_info.cuda_capability_geq(9):
        gdc_wait()
