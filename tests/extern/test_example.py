"""examples/device_library: one C file, in one wheel, for all three back ends."""

import zipfile

import pytest
import torch
from support import REPOSITORY, import_wheel, prebuilt

import kernelkiln


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if found := prebuilt("device_library"):
        return found
    folder = tmp_path_factory.mktemp("dist")
    kernelkiln.build_wheel(REPOSITORY / "examples" / "device_library", output=folder, jobs=1)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_code_for_every_back_end(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = " ".join(archive.namelist())
    assert all(backend in names for backend in ("cpu", "cuda", "hip"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_matches_torch(wheel, device, tmp_path):
    copy = tmp_path / wheel.name
    copy.write_bytes(wheel.read_bytes())
    kernels = import_wheel(copy).load()
    x, y = 20 * torch.randn(2, 3001, generator=torch.Generator().manual_seed(0)).to(device)
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        values = x.to(dtype)
        wanted = torch.logaddexp(values.double(), torch.zeros_like(values).double()).to(dtype)
        result = kernels.run_unary("softplus", values)
        info = torch.finfo(dtype)
        torch.testing.assert_close(result, wanted, rtol=4 * info.eps, atol=info.tiny)
    radius, angle = torch.empty_like(x), torch.empty_like(x)
    kernels["polar"](x, y, radius, angle, len(x))
    torch.testing.assert_close(radius, torch.hypot(x, y))
    torch.testing.assert_close(angle, torch.atan2(y, x))
