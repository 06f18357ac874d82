"""The whole cycle on unmodified libraries: record, build, and train where nothing can compile."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import REPOSITORY, run_cli, run_python, unpack

import kernelkiln
from kernelkiln.runtime import _devices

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


def cycle(folder, model, device):
    """The served run's report. Neither its batch size nor its sequence length was recorded."""
    project, cache = folder / f"{model}-kernels", folder / "triton-cache"
    cache.mkdir()
    choice = ["--device", "cpu", "--target", f"cpu:{_devices.device('cpu', 0).archs[0]}"]
    program = sys.executable, MODELS, model, "--device", device, "--shape", "2x64", "--steps", "1"
    done = run_cli("record", "-o", project, *(choice if device == "cpu" else []), "--", *program)
    assert "cannot ship" not in done.stdout
    package = unpack(kernelkiln.build_wheel(project).wheels[0])
    paths = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")]).rstrip(":")
    bare = {"PATH": "", "CC": "", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": paths}
    served = train(model, device, "--serve", package.name, **bare)
    assert not list(cache.iterdir())
    assert served["hits"].keys() >= KERNELS[model]
    assert served["losses"][-1] < served["losses"][0]
    return served


@pytest.mark.parametrize("model", KERNELS)
def test_trains_on_a_cpu_as_under_the_jit(tmp_path, model):
    served = cycle(tmp_path, model, "cpu")
    assert served["losses"] == pytest.approx(train(model, "cpu", "--activate")["losses"], rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("model", KERNELS)
def test_trains_on_a_gpu_as_under_triton(tmp_path, model):
    with ThreadPoolExecutor() as pool:
        jit = pool.submit(train, model, "cuda", TRITON_CACHE_DIR=str(tmp_path / "jit-cache"))
        served = cycle(tmp_path, model, "cuda")
    print(f"served: {served}\nJIT: {jit.result()}")
    # In bf16, whose steps are 2**-8 apart, another config may sum in another order.
    assert served["losses"] == pytest.approx(jit.result()["losses"], rel=2**-8)
