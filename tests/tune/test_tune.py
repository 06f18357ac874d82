"""Whole runs of `tune` on the CPU."""

import json
import platform
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import import_wheel, run_cli
from tune.projects import APPEND, PICK, ROW_SUM, edit, project, rejections, saved, scale

from kernelkiln import KilnError, build_wheel, tune

GATHER = """
[tool.kernelkiln.kernels.gather]
source = "kernels.py:gather"
args = { table = "*fp32", index = "*i64", out = "*fp32", n = "i32" }
extents = { table = 50, index = "n", out = "n" }
grid = ["cdiv(n, BLOCK)"]
variants = [{ BLOCK = [16, 64], debug = true }]
"""


@pytest.mark.triton_versions
def test_the_command_finds_rules_that_a_build_follows(tmp_path):
    folder = project(tmp_path / "a café", PICK)
    report = json.loads(run_cli("tune", folder, "--json").stdout)
    assert report["target"] == f"cpu:{platform.machine()}"
    (variant,) = report["variants"]
    small, large = variant["rules"]
    assert (small["SMALL"], large) == (True, {"SMALL": False})
    # Between 500 and 2000, which disagree, it timed 1072 by itself.
    assert [each["arguments"]["n"] for each in variant["shapes"]] == [100, 500, 2000, 50000, 1072]
    assert 500 < int(small["when"].removeprefix("n <= ")) < 1072
    assert variant["speedup"] > 1

    wheel = build_wheel(folder).wheels[0]
    pick = import_wheel(wheel).load()["pick"]
    out = np.zeros(16, np.float32)
    for n in 20, 1000, 1001, 100000:
        pick(out, n)
        assert out[0] == n
    with pytest.raises(ValueError, match="variant 2: n <= 100000 is false"):
        pick(out, 100001)

    before = (folder / "tuning" / f"cpu-{platform.machine()}.toml").read_bytes()
    assert "An earlier run had timed 5 of the shapes" in run_cli("tune", folder).stdout
    assert (folder / "tuning" / f"cpu-{platform.machine()}.toml").read_bytes() == before


def test_every_kind_of_bad_candidate_is_survived_and_named(tmp_path):
    expected = {
        "crash": "crashed with signal",
        "hang": "did not finish in 3 s",
        "assert": "this candidate fails",
        "uncompilable": "does not compile",
        "wrong": "out differs from the default's in 1 of",
        "overrun": "writes outside out",
        "unmasked": "with n=4095, out differs",
    }
    folder = project(tmp_path, scale("slow", *expected, "rounded", more=", debug = true"))
    (variant,) = tune(folder, dtypes=["fp32"], timeout=3).variants
    reasons = rejections(variant)
    assert len(reasons) == len(expected)
    for mode, reason in expected.items():
        assert reason in reasons[f'MODE="{mode}"']
    assert variant.rules == ({"MODE": "rounded"},)


def test_buffers_are_restored_for_checking_and_for_timing(tmp_path):
    result = tune(project(tmp_path, APPEND))
    assert (result.variants[0].rejected, result.notes) == ((), ())


def test_a_block_too_small_for_the_rest_of_its_variant_is_rejected(tmp_path):
    tables = 'variants = [{ when = "cols <= 4000", BLOCK = [4096, 64] }]\n'
    tables += 'shapes = [{ rows = 8, cols = 64, stride = "cols" }]\n'
    (variant,) = tune(project(tmp_path, ROW_SUM, tables)).variants
    assert "cols=4000, stride=4000, out differs" in rejections(variant)["BLOCK=64"]
    assert variant.rules == ({"BLOCK": 4096},)


def test_a_condition_on_a_candidate_holds_for_each_rule(tmp_path):
    tables = 'variants = [{ when = "cols <= BLOCK", BLOCK = [16384, 64] }]\n'
    tables += 'shapes = [{ rows = 64, cols = 50, stride = "cols" }]\n'
    folder = project(tmp_path, ROW_SUM, tables)
    (variant,) = tune(folder).variants
    assert (variant.rules, variant.rejected) == (({"BLOCK": 64},), ())
    row_sum = import_wheel(build_wheel(folder).wheels[0]).load()["row_sum"]
    for cols in 64, 65, 16384:
        out = np.zeros(1, np.float32)
        row_sum(np.ones(cols, np.float32), out, 1, cols, cols)
        assert out[0] == cols


def test_inputs_follow_their_ranges_and_a_useless_sample_is_reported(tmp_path):
    shapes = """shapes = [
      { n = 30, index = { range = [5, 50] }, table = { range = [1.0, 2.0] } },
      { n = 31 },
      { n = 32, index = { range = [5, 50] }, table = { range = [-2.0, -1.0] } },
    ]"""
    result = tune(project(tmp_path, GATHER, shapes))
    assert [shape["arguments"] for shape in result.variants[0].shapes] == [{"n": 30}]
    assert "n=31, as its default fails" in result.notes[0]
    assert "an index is out of range" in result.notes[0]
    assert "nothing but NaN" in result.notes[1]


def test_hints_are_candidates(tmp_path):
    lists = [
        '[{ at = "for _ in range(300)", hint = "unroll=2" }]',
        '[{ at = "no such text", hint = "unroll=2" }]',
    ]
    folder = project(tmp_path, scale("slow", more=f", hints = [[], {', '.join(lists)}]"))
    result = tune(folder, dtypes=["fp32"])
    (variant,) = result.variants
    assert (variant.candidates, len(variant.rejected)) == (3, 1)
    assert "no such text" in variant.rejected[0].partition("does not compile")[2]
    assert saved(result)["scale"][0]["rules"][-1].keys() == {"hints"}


def test_a_descriptors_block_is_tuned(tmp_path):
    tables = """
    [tool.kernelkiln.kernels.transpose]
    source = "kernels.py:transpose"
    grid = ["cdiv(n, BLOCK)", "cdiv(n, BLOCK)"]
    variants = [{ BLOCK = [16, 32] }]
    shapes = [{ n = 80, x = { shape = ["n", "n"] }, out = { shape = ["n", "n"] } }]
    [tool.kernelkiln.kernels.transpose.args]
    x = "tensordesc<bf16[BLOCK, BLOCK]>"
    out = "tensordesc<bf16[BLOCK, BLOCK]>"
    n = "i32"
    """
    result = tune(project(tmp_path, tables))
    assert (result.variants[0].candidates, result.variants[0].rejected, result.notes) == (2, (), ())


def test_filters_keep_what_other_runs_saved(tmp_path):
    folder = project(tmp_path, PICK, scale("slow", "plain"))
    first = tune(folder, kernels=["scale"])
    assert [each["dtype"] for each in saved(first)["scale"]] == ["fp16", "fp32"]
    tune(folder, kernels=["pick"])
    last = saved(tune(folder, kernels=["scale"], dtypes=["bf16"]))
    assert [each["dtype"] for each in last["scale"]] == ["bf16", "fp16", "fp32"]
    assert len(last["pick"]) == 1

    edit(folder / "pyproject.toml", "kernels.pick]", "kernels.choose]")
    result = tune(folder, kernels=["scale"])
    assert list(saved(result)) == ["scale"]
    assert "rules for pick were dropped: the project has no such kernel" in result.notes[0]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes(tmp_path, monkeypatch, how):
    monkeypatch.setenv("KERNELKILN_CACHE", str(tmp_path / "cache"))
    folder = project(tmp_path, APPEND, PICK)
    script = f"""if True:
        import os
        from kernelkiln import tune
        def progress(done, total, name):
            if name.startswith("timed") and done == 3:
                os.kill(os.getpid(), {int(how)})
        tune({str(folder)!r}, progress=progress)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert run.returncode == -how
    assert "[[kernels.append]]" in next((folder / "tuning").iterdir()).read_text()
    result = tune(folder)
    assert result.resumed == 3
    assert list(saved(result)) == ["append", "pick"]


def test_no_cache_times_again(tmp_path):
    folder = project(tmp_path, APPEND)
    tune(folder)
    assert tune(folder, cache=False).resumed == 0


def test_a_recorded_kernel_keeps_what_its_caller_depends_on(tmp_path):
    tables = """
    [tool.kernelkiln.kernels.scale]
    source = "kernels.py:scale"
    args = { x = "*fp32", out = "*fp32", n = "i32" }
    variants = [
      { BLOCK = 64, MODE = "plain", enable_fp_fusion = [true, false] },
      { BLOCK = [128, 32], MODE = "plain", enable_fp_fusion = [true, false] },
    ]
    [[tool.kernelkiln.kernels.scale.shapes]]
    n = 100
    x = { shape = [10, 10], strides = [10, 1] }
    out = { shape = [100] }
    grid = [1]
    constants = { BLOCK = 128 }
    """
    result = tune(project(tmp_path, tables))
    (variant,) = result.variants
    assert (variant.variant, variant.candidates) == (2, 2)
    assert list(variant.rules[0]) == ["enable_fp_fusion"]
    assert "BLOCK keeps its first value: the caller's grid may depend on it" in result.notes[0]
    assert "no sample call reaches variant 1" in result.notes[1]


def test_traced_shapes_are_added_and_the_rest_reported(tmp_path):
    tables = 'variants = [{ when = "cols <= BLOCK", BLOCK = [1024, 512] }]\n'
    tables += 'shapes = [{ rows = 2, cols = 64, stride = "cols" }]\n'
    row = {"dtype": "fp32", "rows": 3, "cols": 300, "calls": 18}
    shapes = {"row": [row, {**row, "dtype": "bf16"}, {"M": 4}, {**row, "cols": 5000}], "ro": [row]}
    file = tmp_path / "shapes.json"
    file.write_text(json.dumps({"format": 1, "shapes": shapes}), encoding="utf-8-sig")
    result = tune(project(tmp_path, ROW_SUM, tables), shapes=file)
    assert result.variants[0].shapes[1]["arguments"] == {"rows": 3, "cols": 300, "stride": 300}
    notes = "\n".join(result.notes)
    for said in "not built for bf16", "does not take M", "ro: no kernel", "row[4]: no variant":
        assert said in notes


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (scale("plain"), {}, "no variant has a list of candidates"),
        (scale("plain", more=", num_warps = [4, 8]"), {}, "candidates that matters on cpu"),
        (scale("plain", "slow", shapes=""), {}, "no sample call reaches variant 1"),
        (scale("uncompilable", "plain"), {"dtypes": ["fp32"]}, "its default fails"),
        (scale("plain"), {"kernels": ["scael"]}, "Did you mean 'scale'"),
        (scale("plain"), {"dtypes": ["fp64"]}, "no kernel to tune has the dtype 'fp64'"),
        (scale("plain"), {"device": "cdua"}, "Did you mean 'cuda'"),
        (scale("plain"), {"device": "hip:gfx90a"}, "no device here to tune on for hip:gfx90a"),
        (scale("plain"), {"timeout": 0}, "timeout must be above 0"),
        (scale("plain"), {"shapes": "absent.json"}, "absent.json: No such file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_run_that_can_tune_nothing_says_why(tmp_path, tables, options, message):
    with pytest.raises(KilnError, match=message):
        tune(project(tmp_path, tables), **options)
    assert not (tmp_path / "tuning").exists()
