"""Hints that a project file attaches, and hints in builds: reports and cache keys."""

import json

import numpy as np
import pytest
from hints import hinted
from hints.hinted import statuses
from support import run_cli, write_project

import kernelkiln
from kernelkiln import KilnError

CUDA = "cuda:sm_80"
SOURCE = """
@triton.jit
def fetch(p):
    return tl.load(p)  # <helper>

@triton.jit
def kernel(x, out, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    a = tl.load(x + offs)  # <first>
    b = tl.load(
        x + BLOCK + offs  # the second half
    )
    tl.store(out + offs, a + b + fetch(x + 2 * BLOCK + offs))
"""
TABLES = """
[tool.kernelkiln.kernels.total]
source = "kernels.py:kernel"
args = { x = "*fp32", out = "*fp32" }
grid = ["1"]
variants = [{ BLOCK = 128 }]
"""


def attach(*tables, prefix="", **slots):
    return hinted.build(hinted.load(prefix + SOURCE, **slots).kernel, CUDA, hints=tables)


@pytest.mark.parametrize(
    ("naming", "line"),
    [
        ({"at": "a = "}, 12),
        ({"at": "tl.load(x+BLOCK + offs)"}, 13),
        ({"at": "tl.load", "occurrence": 2}, 13),
        ({"at": "tl.load", "function": "fetch"}, 7),
    ],
)
def test_a_table_names_a_statement_wherever_it_has_moved(naming, line):
    for shift in 0, 3:
        (report,) = attach({**naming, "hint": "evict_last"}, prefix="#\n" * shift).hints
        assert (report.line, report.status) == (line + (shift and shift + 1), "applied")


def test_a_later_table_overrides_an_earlier_one_and_a_comment():
    tables = {"at": "a =", "hint": "evict_first"}, {"at": "a =", "hint": "evict_last"}
    binary = attach(*tables, first="cuda: evict_first")
    assert [status for _, status in statuses(binary)] == [*["not applicable"] * 2, "applied"]
    assert "evict_first" not in hinted.listing(binary)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"at": "a =", "hints": "dma"}, r"unknown key 'hints'\. Did you mean 'hint'\?"),
        ({"hint": "dma"}, "the key 'at' is missing"),
        ({"at": 12, "hint": "dma"}, "at must be a string, not 12"),
        ({"at": "a =", "hint": "dma", "occurrence": True}, "occurrence must be an integer"),
        ({"at": "a = tl.lod(x", "hint": "dma"}, r"The nearest is\n.*py:12: in kernel: a = "),
        ({"at": "the second half", "hint": "dma"}, "no statement contains"),
        ({"at": "tl.load", "hint": "dma"}, r"(?s)in 3 of the statements.*3\. .*py:7: in fetch"),
        ({"at": "tl.load", "hint": "dma", "occurrence": 0}, "from 1 to 3"),
        ({"at": "tl.load", "hint": "dma", "function": "fech"}, r"Did you mean 'fetch'\?"),
        ({"at": "a =", "hint": "dam"}, r"py:12: .*project file.*\n.*Did you mean 'dma'\?"),
        ({"at": "offs =", "hint": "dma"}, r"py:11: .*project file.*\n.*dma needs a tl\.load"),
    ],
)
def test_a_bad_table(table, message):
    with pytest.raises(KilnError, match=message):
        attach(table)


def project_with(folder, more="", **slots):
    source = hinted.HEAD + hinted.fill(SOURCE, **slots).lstrip().rstrip("\n")
    return write_project(folder, TABLES + more, kernels_py=source)


def test_build_and_inspect_report_each_hint_for_each_target(tmp_path):
    more = 'hints = [{ at = "tl.store", hint = "cache_global" }]'
    project = project_with(tmp_path, more, helper="dot_pad_only_k")
    built = run_cli("build", project, "--target", CUDA, "--target", "hip:gfx942")
    said = " ".join((built.stdout + built.stderr).split())
    assert "kernels.py:16: cache_global in total on cuda:sm_80: applied: " in said
    assert "kernels.py:16: cache_global in total on hip:gfx942: without effect: " in said
    assert "kernels.py:7: dot_pad_only_k in total on hip:gfx942: not applicable: " in said
    wheel = next((project / "dist").glob("*.whl"))
    shown = " ".join(run_cli("inspect", wheel, env={"COLUMNS": "200"}).stdout.split())
    assert "kernels.py:16 cache_global hip:gfx942 without effect the amdgcn is the same" in shown
    assert '"status": "applied"' in json.dumps(kernelkiln.inspect_wheel(wheel))


def test_an_edited_hint_is_rebuilt_and_an_unchanged_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELKILN_CACHE", str(tmp_path / "cache"))

    def build(*more, **slots):
        result = kernelkiln.build_wheel(
            project_with(tmp_path / "p", *more, **slots), targets=[CUDA]
        )
        return result.compiled, " ".join(result.notes)

    for text, sign in ("evict_last", "L1::evict_last"), ("cache_global", "ld.global.cg"):
        compiled, notes = build(helper=text)  # on the helper's last line
        assert compiled == 1
        assert sign in notes
    assert build(helper="cache_global") == (0, notes)
    compiled, notes = build('hints = [{ at = "a =", hint = "dma" }]', helper="cache_global")
    assert compiled == 1
    assert "cp.async" in notes


def test_activate_keys_its_cache_by_a_helpers_comment():
    x, out = np.ones(384, np.float32), np.zeros(128, np.float32)
    with kernelkiln.activate("cpu"):
        for number, slots in enumerate([{}, {"helper": "dma"}, {}]):
            kernel = hinted.load(SOURCE, name="one_and_the_same", **slots).kernel
            compiled = kernel[1,](x, out, BLOCK=128)
            assert ("llvm.prefetch" in compiled.asm["ll"]) == (number == 1)
    assert (out == 3).all()
