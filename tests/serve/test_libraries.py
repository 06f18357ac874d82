"""The whole cycle on unmodified libraries: record, build, and train where nothing can compile."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from serve.cycle import HOST
from support import REPOSITORY, prebuilt, run_cli, run_python, unpack

import kernelkiln

MODELS = REPOSITORY / "benchmarks" / "serve_models.py"
KERNELS = {
    "llama": {
        "_rms_norm_forward_kernel",
        "_rms_norm_backward_kernel",
        "_swiglu_forward_kernel",
        "_swiglu_backward_kernel",
        "_triton_rope",
        "liger_cross_entropy_kernel",
    },
    "gla": {
        "fused_recurrent_fwd_kernel",
        "fused_recurrent_bwd_kernel",
        "layer_norm_fwd_kernel",
        "layer_norm_bwd_kernel",
    },
}


def train(model, device, *more, **variables):
    done = run_python(MODELS, model, "--device", device, "--shape", "3x37", *more, env=variables)
    return json.loads(done.stdout.splitlines()[-1])


def record_and_build(folder, model, device):
    project = folder / f"{model}-kernels"
    choice = ["--device", "cpu", "--target", HOST] if device == "cpu" else []
    program = sys.executable, MODELS, model, "--device", device, "--shape", "2x64", "--steps", "1"
    assert "cannot ship" not in run_cli("record", "-o", project, *choice, "--", *program).stdout
    return kernelkiln.build_wheel(project).wheels[0]


def train_served(folder, wheel, model, device):
    """Neither its batch size nor its sequence length was recorded."""
    (cache := folder / "triton-cache").mkdir()
    package = unpack(wheel, folder / "site")
    paths = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")]).rstrip(":")
    bare = {"PATH": "", "CC": "", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": paths}
    served = train(model, device, "--serve", package.name, **bare)
    assert not list(cache.iterdir())
    assert served["hits"].keys() >= KERNELS[model]
    assert served["losses"][-1] < served["losses"][0]
    return served


@pytest.mark.parametrize("model", KERNELS)
def test_trains_on_a_cpu_as_under_the_jit(tmp_path, model):
    served = train_served(tmp_path, record_and_build(tmp_path, model, "cpu"), model, "cpu")
    assert served["losses"] == pytest.approx(train(model, "cpu", "--activate")["losses"], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("model", KERNELS)
def test_trains_on_a_gpu_as_under_triton(tmp_path, model):
    with ThreadPoolExecutor() as pool:
        jit = pool.submit(train, model, "cuda", "--untuned", TRITON_CACHE_DIR=str(tmp_path / "jit"))
        wheel = prebuilt(f"{model}_kernels") or record_and_build(tmp_path, model, "cuda")
        served = train_served(tmp_path, wheel, model, "cuda")
    print(f"served: {served}\nJIT: {jit.result()}")
    # In bf16, whose steps are 2**-8 apart, another config may sum in another order.
    assert served["losses"] == pytest.approx(jit.result()["losses"], rel=2**-8)
