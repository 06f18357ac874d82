import pytest
from support import write_project

KERNELS = """
import triton
import triton.language as tl

@triton.jit
def fill(out):
    tl.store(out, 7.0)
"""
TABLES = """
[build-system]
requires = ["kernelkiln"]
build-backend = "kernelkiln.buildapi"

[tool.kernelkiln]
targets = ["cpu:x86_64-v1", "cpu:aarch64", "cuda:sm_90"]

[tool.kernelkiln.kernels.fill]
source = "kernels.py:fill"
args = { out = "*fp32" }
grid = ["1"]
"""


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path / "my projéct", TABLES, kernels_py=KERNELS)
