"""examples/kernels, with Liger's unmodified RMSNorm, against PyTorch."""

import pickle
import subprocess
import venv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import REPOSITORY, gpu_target, import_wheel, prebuilt, run_python

import kernelkiln

EXAMPLE = REPOSITORY / "examples" / "kernels"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SHAPES = [(1, 1), (37, 1024), (5, 1001), (64, 4096)]


class Call(NamedTuple):
    name: str
    arguments: list
    output: int
    expected: torch.Tensor


def calls(dtype, rows, cols, device):
    x, y = torch.randn(2, rows, cols, device=device).to(dtype)
    weight, rstd = torch.randn(cols, device=device).to(dtype), torch.empty(rows, device=device)

    def out():
        return torch.full_like(x, torch.nan)

    yield Call("add", [x, y, out(), rows, cols], 2, x + y)
    yield Call("gelu", [x, out(), rows, cols], 1, F.gelu(x.double()).to(dtype))
    yield Call("softmax", [x, out(), rows, cols], 1, x.double().softmax(-1).to(dtype))
    # Small enough that the result shows whether eps arrived. Liger rounds before the weight.
    small = x * 1e-3
    normed = F.rms_norm(small.double(), (cols,), eps=1e-6).to(dtype) * weight
    yield Call(
        "rms_norm", [out(), cols, small, cols, weight, rstd, rows, cols, 1e-6, 0.0], 0, normed
    )


def check(call, found):
    # RMSNorm rounds twice, so it may be a second step of its dtype away.
    steps = {"rtol": 2 * torch.finfo(found.dtype).eps, "atol": 1e-5}
    twice = call.name == "rms_norm" and found.dtype != torch.float32
    torch.testing.assert_close(found, call.expected, **(steps if twice else {}))


def as_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    return (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()


def test_on_the_cpu_with_no_triton_no_kernelkiln_and_no_compiler(tmp_path):
    (wheel,) = kernelkiln.build_wheel(EXAMPLE, targets=["cpu"], output=tmp_path).wheels
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run_python(
        "-m", "pip", "--python", python, "install", "--no-index", wheel, env={"PYTHONPATH": ""}
    )
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (next(tmp_path.glob("venv/lib/*/site-packages")) / path.name).symlink_to(path)
    torch.manual_seed(0)
    listed = [call for dtype in DTYPES for shape in SHAPES for call in calls(dtype, *shape, "cpu")]
    file = tmp_path / "calls"
    file.write_bytes(pickle.dumps([(c.name, [*map(as_numpy, c.arguments)]) for c in listed]))
    script = Path(__file__).with_name("check_on_cpu.py")
    subprocess.run([python, script, file], env={"PATH": str(python.parent)}, check=True)
    for call, (_, arguments) in zip(listed, pickle.loads(file.read_bytes()), strict=True):
        check(call, torch.from_numpy(arguments[call.output]).view(call.expected.dtype))


@pytest.mark.triton_versions
def test_it_builds_for_hopper_with_no_gpu(tmp_path):
    built = kernelkiln.build_wheel(
        EXAMPLE, targets=["cuda:sm_90"], output=tmp_path, keep_ir=tmp_path
    )
    ptx = (tmp_path / "cuda-sm_90" / "matmul_bf16.v1.generic.ptx").read_text()
    assert ("cp.async.bulk.tensor" in ptx, "wgmma" in ptx) == (True, True)
    assert len(kernelkiln.inspect_wheel(built.wheels[0])["kernels"]) == 5


@pytest.fixture(scope="module")
def gpu_wheel(tmp_path_factory):
    if gpu_target() != "cuda:sm_90":
        pytest.skip("the example's matmul is for Hopper")
    options = {"targets": [gpu_target()], "output": tmp_path_factory.mktemp("example")}
    return prebuilt("example_kernels") or kernelkiln.build_wheel(EXAMPLE, **options).wheels[0]


def gpu_calls(dtype):
    torch.manual_seed(0)
    for shape in SHAPES:
        yield from calls(dtype, *shape, "cuda")
    for m, n, k in [(512, 768, 256), (77, 40, 200)] if dtype != torch.float32 else []:
        # Small whole numbers, so that the order of summing cannot matter.
        a, b = (torch.randint(-3, 4, s, device="cuda").to(dtype) for s in ((m, k), (k, n)))
        out = torch.full((m, n), torch.nan, dtype=dtype, device="cuda")
        yield Call("matmul", [a, b, out, m, n, k], 2, (a.double() @ b.double()).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_side_stream(gpu_wheel, dtype):
    kernels, side = import_wheel(gpu_wheel).load(), torch.cuda.Stream()
    for call in list(gpu_calls(dtype)) * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            # A launch on any other stream would come first, and then be overwritten.
            torch.cuda._sleep(5_000_000)
            call.arguments[call.output].fill_(torch.nan)
            kernels[call.name](*call.arguments)
            check(call, call.arguments[call.output])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_first_calls_under_graph_capture(gpu_wheel, dtype):
    kernels, listed = import_wheel(gpu_wheel).load(), list(gpu_calls(dtype))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in listed:
            kernels[call.name](*call.arguments)
    assert all(call.arguments[call.output].isnan().all() for call in listed)
    graph.replay()
    for call in listed:
        check(call, call.arguments[call.output])
