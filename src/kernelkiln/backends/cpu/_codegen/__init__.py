"""Lowers TTIR to LLVM IR with explicit vectors.

A tensor is a lazy `Tile`: a recipe for the vector at any index. Loops appear only where a tensor
is consumed (a store, a reduction, a dot), so elementwise chains fuse, and code does not grow with
the block size. From the bottom up:

- `_builder`, `_arena`: LLVM text, and scratch memory.
- `_floats`, `_elementwise`, `_extern`: arithmetic on vectors.
- `_affine`, `_memory`: what is known of offsets and masks, and the accesses that this allows.
- `_index`, `_tiles`, `_sweep`: lazy tensors, and the loops that evaluate them.
- `_overlap`, `_caching`: whether one loop may load and store; prefetches and streaming stores.
- `_plan`, `_lowering`: which tensors get memory, and the walk over the operations.
- `_values`, `_access`, `_reduce`, `_dot`, `_atomics`, `_control`, `_debug`: a rule for each.
- `_microkernel`, `_system`: matrix products; `cpuid` and `write` without a C library.
- `_refusals`, `_kernel`: what cannot run, and the function that the launcher calls.
"""

from kernelkiln.backends.cpu._codegen._extern import scalar_symbols
from kernelkiln.backends.cpu._codegen._kernel import ENTRY, generate
from kernelkiln.backends.cpu._codegen._refusals import Refusal

__all__ = ["ENTRY", "Refusal", "generate", "scalar_symbols"]
