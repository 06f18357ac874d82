"""Sends `kernel[grid](...)` calls to aarch64 code under qemu-user. Tensors are copied both ways."""

import contextlib
import functools
import inspect
import io
import math
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cpu.offline import compile_for
from elftools.elf.elffile import ELFFile
from triton.runtime.jit import JITFunction, mangle_type

import kernelkiln

BASE, LIMIT = 1 << 32, 1 << 28
HERE = Path(__file__).parent
_folder = tempfile.TemporaryDirectory()


@functools.cache
def runner():
    path = Path(_folder.name, "runner")
    headers = Path(kernelkiln.__file__).parent / "runtime" / "native"
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-none"]
    flags = [
        "-O1",
        "-static",
        "-nostdlib",
        "-ffreestanding",
        f"-DBASE={BASE}L",
        f"-DLIMIT={LIMIT}L",
    ]
    subprocess.run([*compiler, *flags, f"-I{headers}", HERE / "runner.c", "-o", path], check=True)
    return path


class Memory(bytearray):
    def __init__(self):
        super().__init__(64)
        self.guards = []

    def place_guarded(self, data, address):
        """Append the data at its own offset in a page, between two pages that fault."""
        self.guards.append(BASE + self.place(bytes(4096)))
        start = self.place(bytes(address % 4096) + data) + address % 4096
        self.guards.append(BASE + self.place(bytes(4096)))
        return start

    def place(self, data):
        """Append the data on a page of its own, and return its offset."""
        self.extend(bytes(-len(self) % 4096))
        self.extend(data)
        return len(self) - len(data)

    def load(self, binary):
        """The kernel's offset. Its library needs no relocation, so copying its segments is all."""
        library = ELFFile(io.BytesIO(binary.image))
        assert library.get_section_by_name(".rela.dyn") is None
        start = self.place(b"")
        for segment in library.iter_segments("PT_LOAD"):
            self.extend(bytes(start + segment["p_vaddr"] - len(self)))
            self.extend(segment.data().ljust(segment["p_memsz"], b"\0"))
        (symbol,) = library.get_section_by_name(".dynsym").get_symbol_by_name(binary.symbol)
        return start + symbol["st_value"]


def spelling(value):
    return tuple(map(spelling, value)) if isinstance(value, tuple) else mangle_type(value)


@functools.cache
def compiled(function, types, constants, options):
    return compile_for("aarch64", function, *types, options=dict(options), **dict(constants))


def run(function, *arguments, grid, warmup, **options):
    given = inspect.signature(function.fn).bind(*arguments).arguments
    constants = {each.name: given.pop(each.name) for each in function.params if each.is_constexpr}
    types = spelling(tuple(given.values()))
    binary = compiled(function, types, tuple(constants.items()), tuple(options.items()))
    memory, storages, cells = Memory(), {}, b""
    entry = memory.load(binary)
    for value in (x for each in given.values() for x in (each if type(each) is tuple else [each])):
        if isinstance(value, torch.Tensor):
            whole = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage())
            if whole.data_ptr() not in storages:
                start = memory.place_guarded(whole.numpy().tobytes(), whole.data_ptr())
                storages[whole.data_ptr()] = whole, start
            value = BASE + storages[whole.data_ptr()][1] + value.data_ptr() - whole.data_ptr()
        cells += struct.pack("<f4x" if isinstance(value, float) else "<q", value)
    arena = memory.place_guarded(bytes(binary.launch.shared), -binary.launch.shared)
    guards = b"".join(struct.pack("<q", page) for page in [*memory.guards, 0])
    addresses = entry, memory.place(cells), arena, memory.place(guards)
    head = *(BASE + each for each in addresses), math.prod(grid), *(*grid, 1, 1)[:3]
    struct.pack_into("<5q3I", memory, 0, *head)
    command = ["qemu-aarch64", "-cpu", "cortex-a53", runner()]
    after = subprocess.run(command, input=memory, stderr=subprocess.PIPE, check=True).stderr
    for whole, start in storages.values():
        whole.numpy().data[:] = after[start : start + len(whole)]
    return SimpleNamespace(asm=binary.stages)


@contextlib.contextmanager
def emulated():
    pytest.importorskip("ziglang")
    if not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-user")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield
