"""Every kernel function of the library compiles for NVIDIA and for AMD.

All the variants would take a quarter of an hour. This compiles one of each function, in one dtype:
the first of those that set the most constants, as that reaches the most of the function's code.
"""

import shutil
import tomllib

import pytest
import tomlkit
from support import REPOSITORY

import kernelkiln


def inherited(tables, name, key):
    table = tables[name]
    if key not in table and "like" in table:
        return inherited(tables, table["like"], key)
    return table.get(key)


def serves(variant, target):
    names = variant.get("targets", [target])
    is_for_target = target in names or target.partition(":")[0] in names
    return is_for_target and "bf16" in variant.get("dtypes", ["bf16"])


def build(document, folder, target):
    shutil.copytree(REPOSITORY / "ops" / "kernels", folder / "kernels")
    (folder / "pyproject.toml").write_text(tomlkit.dumps(document), "utf-8")
    return kernelkiln.build_wheel(folder, targets=[target])


@pytest.mark.parametrize("target", ["cuda:sm_90", "hip:gfx942"])
def test_each_function_compiles(tmp_path, target):
    document = tomllib.loads((REPOSITORY / "ops" / "pyproject.toml").read_text("utf-8"))
    tool = document["tool"]["kernelkiln"]
    tables = tool["templates"] | tool["kernels"]
    by_source = {inherited(tables, name, "source"): name for name in tool["kernels"]}
    tool |= {"templates": tables, "kernels": {}, "forms": 0}
    for name in by_source.values():
        variants = [v for v in inherited(tables, name, "variants") or [{}] if serves(v, target)]
        if variants:
            chosen = {k: v for k, v in max(variants, key=len).items() if k != "dtypes"}
            table = {"like": name, "variants": [chosen], "shapes": []}
            dtypes = {"dtypes": ["bf16"]} if inherited(tables, name, "dtypes") else {}
            tool["kernels"][f"{name}_once"] = table | dtypes
    # Only the kernels for Hopper's copy engine have nothing for AMD.
    assert len(tool["kernels"]) >= len(by_source) - (target != "cuda:sm_90")
    result = build(document, tmp_path, target)
    assert len(result.wheels) == 1
    assert result.compiled + result.cached == len(tool["kernels"])


@pytest.mark.triton_versions
def test_three_programs_of_narrow_attention_fit_on_a_multiprocessor(tmp_path):
    """With two, it takes a quarter longer, and a small change to the source can tip it over."""
    document = tomllib.loads((REPOSITORY / "ops" / "pyproject.toml").read_text("utf-8"))
    tool = document["tool"]["kernelkiln"]
    table = tool["kernels"]["attention_tma"]
    narrow = [variant for variant in table["variants"] if variant["DIM"] == 64]
    tool["kernels"] = {"attention": table | {"variants": narrow, "dtypes": ["bf16"], "shapes": []}}
    (wheel,) = build(document, tmp_path, "cuda:sm_90").wheels
    (form,) = kernelkiln.inspect_wheel(wheel)["kernels"][0]["forms"]
    assert 3 * form["threads"] * form["registers"] <= 65536
