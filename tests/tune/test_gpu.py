import pytest
from support import gpu_target, import_wheel
from tune.projects import APPEND, PICK, project, rejections, scale

from kernelkiln import build_wheel, tune

pytestmark = pytest.mark.gpu


def test_tunes_on_a_gpu_through_a_lost_context(tmp_path):
    import torch

    # A failed assertion ends the context, as a bad address does.
    modes = "slow", "assert", "wrong", "overrun", "plain"
    folder = project(
        tmp_path, APPEND, PICK, scale(*modes, shapes="{ n = 1048576 }", more=", debug = true")
    )
    result = tune(folder, device="cuda", dtypes=["bf16"])
    assert result.target == gpu_target()
    append, pick, scaled = result.variants
    assert append.rejected == ()
    assert [rule["SMALL"] for rule in pick.rules] == [True, False]
    assert scaled.rules == ({"MODE": "plain"},)
    reasons = rejections(scaled)
    assert set(reasons) == {'MODE="assert"', 'MODE="wrong"', 'MODE="overrun"'}
    assert "assert" in reasons['MODE="assert"']
    assert "differs from the default's in 1 of" in reasons['MODE="wrong"']
    assert "writes outside out" in reasons['MODE="overrun"']

    built = build_wheel(folder, targets=[result.target])
    x = torch.randn(5000, device="cuda", dtype=torch.float16)
    out = torch.empty_like(x)
    import_wheel(built.wheels[0]).load()["scale"](x, out, 5000)
    assert torch.equal(out, x * 2)
