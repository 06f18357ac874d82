from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import run_python
from triton.runtime.jit import JITFunction

import kernelkiln

pytestmark = pytest.mark.triton_versions
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def device(request):
    with kernelkiln.activate(request.param):
        yield request.param


@triton.jit
def affine(x, out, n, factor, bias=None, BLOCK: tl.constexpr = 64):
    tl.static_assert(BLOCK > 16, "too small a block")
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, mask=places < n) * factor
    if bias is not None:
        values += tl.load(bias)
    tl.store(out + places, values, mask=places < n)


class Pair(NamedTuple):
    first: object
    second: object


@triton.jit
def unpack_pair(pair, more):
    tl.store(pair.first, pair.second + more[0] + more[1][0])


def blocks(arguments):
    return (triton.cdiv(arguments["n"], arguments["BLOCK"]),)


def test_calls_are_specialised_as_triton_does(device):
    x = torch.arange(300.0, device=device)
    for start, n, factor in (0, 288, 2), (1, 288, 1), (0, 1, 0.5), (0, 17, 2**40), (0, 17, True):
        out = torch.zeros(n, device=device)
        affine[blocks](x[start:], out, n, factor, num_warps=2)
        assert torch.equal(out, x[start : start + n] * factor)
    affine[1,](n=3, factor=1, out=out, x=x, bias=x[5:], BLOCK=32)
    assert out[:4].tolist() == [5, 6, 7, 3]


def test_tuples(device):
    out = torch.zeros(1, device=device)
    unpack_pair[1,](Pair(out, 20), (1, (0.5,)))
    assert out.item() == 21.5


def test_a_reinterpreted_tensor(device):
    x = torch.ones(4, device=device)
    affine[1,](triton.reinterpret(x.view(torch.int32), tl.float32), x, 4, 3)
    assert x.tolist() == [3] * 4


def test_autotuning_skips_what_cannot_run_and_restores_inputs(device):
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32, 128)]
    tuned = triton.autotune(configs, key=["n"], restore_value=["x"], cache_results=True)(
        triton.heuristics({"factor": lambda arguments: arguments["n"] // 50})(affine)
    )
    x = torch.ones(100, device=device)
    tuned[blocks](x, x, 100)
    assert (x.tolist(), tuned.best_config in configs[1:]) == ([2] * 100, True)


def test_warmup_compiles_and_does_not_run(device):
    compiled = affine.warmup(torch.float32, torch.float32, 5, 2, BLOCK=32, grid=(1,))
    assert "tt.load" in compiled.asm["ttir"]
    x = torch.ones(5, device=device)
    compiled[1, 1, 1](x, x, 5, 2, None, 32)
    assert x.tolist() == [2] * 5


def test_mistakes_are_named(device):
    x = torch.ones(4, device=device)
    with pytest.raises(KeyError, match="Did you mean 'BLOCK'"):
        affine[1,](x, x, 4, 2, BLOKC=32)
    with pytest.raises(TypeError, match=r"affine\(\) missing 1 required .* 'factor'"):
        affine[1,](x, x, 4)
    with pytest.raises(TypeError, match="cannot take a list"):
        affine[1,]([1.0], x, 4, 2)
    with pytest.raises(
        kernelkiln.KilnError, match=r"(?s)test_activate.py:\d+: .*too small a block"
    ):
        affine[1,](x, x, 4, 2, BLOCK=8)


def test_activations_nest_and_leave_triton_as_it_was():
    before = JITFunction.run, triton.runtime.driver._active
    x = np.ones(4, np.float32)
    with kernelkiln.activate("cpu"):
        with kernelkiln.activate("cpu"):
            affine[1,](x, x, 4, 2)
        affine[1,](x, x, 4, 2)
        assert triton.runtime.driver.active.get_current_target().backend == "cpu"
    assert x.tolist() == [4] * 4
    assert (JITFunction.run, triton.runtime.driver._active) == before


def test_installing_and_importing_change_nothing_in_triton():
    script = """if True:
        import sys, triton
        print(sorted(triton.backends.backends), "kernelkiln" in sys.modules)
        run = triton.JITFunction.run
        from kernelkiln import activate
        print(run is triton.JITFunction.run)
    """
    assert run_python("-c", script).stdout == "['amd', 'nvidia'] False\nTrue\n"


@pytest.mark.parametrize(
    ("target", "message"), [("cpus", "Did you mean 'cpu'"), ("hip", "cannot activate hip")]
)
def test_what_cannot_be_activated(target, message):
    with pytest.raises(kernelkiln.KilnError, match=message):
        kernelkiln.activate(target)
