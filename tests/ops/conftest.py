import platform
import sys

import pytest
import torch
from support import REPOSITORY, gpu_target, prebuilt, unpack

import kernelkiln


def host_target():
    if platform.machine() != "x86_64":
        return "cpu"
    level = {"AVX512": "v4", "AVX2": "v3"}.get(torch.backends.cpu.get_cpu_capability(), "v1")
    return f"cpu:x86_64-{level}"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with kiln_ops installed, built for this machine alone."""
    folder = tmp_path_factory.mktemp("ops")
    wheel = prebuilt("kiln_ops")
    if wheel is None:
        targets = [host_target(), *([gpu_target()] if torch.cuda.is_available() else [])]
        (wheel,) = kernelkiln.build_wheel(REPOSITORY / "ops", targets=targets, output=folder).wheels
    return unpack(wheel, folder / "site").parent


@pytest.fixture(scope="session")
def ops(site):
    sys.path.insert(0, str(site))
    import kiln_ops

    assert kiln_ops.__file__.startswith(str(site))
    return kiln_ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["float16", "bfloat16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
