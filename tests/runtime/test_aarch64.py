"""A cross-compiled wheel, launcher and threads included, in an aarch64 Python under qemu."""

import shutil
import subprocess

import pytest
from support import REPOSITORY, unpack

QEMU = shutil.which("qemu-aarch64")
ROOT = REPOSITORY / ".venv" / "aarch64"
SCRIPT = """
import array, platform, probes
from mocks.gpu import PlainTensor

def tensor(dtype, values):
    return PlainTensor((1, 0), dtype, [len(values)], values.buffer_info()[0])

kernels = probes.load()
seen, counts = array.array("d", [0] * 8), array.array("q", [0] * 60_000)
kernels["scalars"](tensor("fp64", seen), -3, 0.5, 1.5, 2.5, 0.1, True, -7, 2**63)
for _ in range(10):
    kernels["count"](tensor("i64", counts), 1000, 20, 3)
print(platform.machine(), *seen, set(counts))
"""


@pytest.mark.skipif(
    not (QEMU and ROOT.exists()),
    reason="needs qemu-user, and `.ci/aarch64-python .venv/aarch64`",
)
def test_a_wheel_runs_on_aarch64(build_probes):
    site = unpack(build_probes("cpu:aarch64")).parent
    command = [QEMU, "-L", ROOT, ROOT / "usr/bin/python3", "-B", "-c", SCRIPT]
    env = {"PYTHONPATH": f"{site}:{REPOSITORY / 'tests'}", "KERNELKILN_NUM_THREADS": "3"}
    printed = subprocess.check_output(command, env=env, text=True, timeout=300)
    assert printed == f"aarch64 -3.0 0.5 1.5 2.5 0.1 1.0 -7.0 {2.0**63} {{10}}\n"
