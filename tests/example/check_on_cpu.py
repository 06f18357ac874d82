"""Run in an environment that has only NumPy and the example's wheel: applies saved calls."""

import ctypes
import importlib.util
import pickle
import shutil
import sys
from pathlib import Path

import example_kernels
import numpy as np


class BFloat16:
    """NumPy has no bf16, so this relabels the DLPack export of an array of 16-bit integers."""

    def __init__(self, bits):
        self.bits = bits

    def __dlpack__(self):
        capsule = self.bits.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


assert not any(map(importlib.util.find_spec, ["triton", "kernelkiln", "llvmlite", "torch"]))
assert not any(map(shutil.which, ["cc", "gcc", "clang"]))
file = Path(sys.argv[1])
calls = pickle.loads(file.read_bytes())
for name, arguments in calls:
    is_bits = [isinstance(each, np.ndarray) and each.dtype == np.int16 for each in arguments]
    passed = [
        BFloat16(each) if bits else each for each, bits in zip(arguments, is_bits, strict=True)
    ]
    example_kernels.load()[name](*passed)
file.write_bytes(pickle.dumps(calls))
