"""Every kernel function of the library compiles for NVIDIA and for AMD.

All the variants would take a quarter of an hour. This compiles one of each function, in one dtype:
the first of those that set the most constants, as that reaches the most of the function's code.
"""

import re
import shutil
import subprocess
import tomllib
import zipfile

import pytest
import tomlkit
import triton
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


def hopper_forms(folder, name, chosen):
    """The bf16 binaries of those variants of a kernel that are `chosen`."""
    document = tomllib.loads((REPOSITORY / "ops" / "pyproject.toml").read_text("utf-8"))
    tool = document["tool"]["kernelkiln"]
    table = tool["kernels"][name]
    variants = [{k: v for k, v in each.items() if k != "dtypes"} for each in table["variants"]]
    changes = {"variants": list(filter(chosen, variants)), "dtypes": ["bf16"], "shapes": []}
    tool["kernels"] = {name: table | changes}
    (wheel,) = build(document, folder, "cuda:sm_90").wheels
    return kernelkiln.inspect_wheel(wheel)["kernels"][0]["forms"]


@pytest.mark.triton_versions
def test_three_programs_of_narrow_attention_fit_on_a_multiprocessor(tmp_path):
    """With two, it takes a quarter longer, and a small change to the source can tip it over."""
    (form,) = hopper_forms(tmp_path, "attention_tma", lambda variant: variant["DIM"] == 64)
    assert 3 * form["threads"] * form["registers"] <= 65536


@pytest.mark.triton_versions
def test_paged_decoding_has_room_for_the_blocks_that_it_reads_ahead(tmp_path):
    """Triton drops its pipeline in silence if it cannot follow how the pages are found."""

    def chosen(variant):
        return variant.get("SINGLE") and variant["BLOCK_N"] == 128 and variant["RUN"] == 16

    block = 2 * 64 * 128 * 2
    assert (
        max(form["shared"] for form in hopper_forms(tmp_path, "paged_attention", chosen))
        > 2 * block
    )


@pytest.mark.triton_versions
def test_paged_decoding_sets_each_uniform_register_that_it_adds_to(tmp_path):
    """ptxas 12.8 can drop the start of a product's descriptor, if two tiles share an address."""

    def chosen(variant):
        return variant.get("SINGLE") and (variant["BLOCK_N"], variant["RUN"]) == (128, 64)

    hopper_forms(tmp_path, "paged_attention", chosen)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        binaries = [wheel.extract(name, tmp_path) for name in wheel.namelist() if ".cubin" in name]
    assert binaries
    for binary in binaries:
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, binary], text=True)
        updates = list(re.finditer(r"UIADD3 (UR\d+), UP\d, \1,", code))
        assert "HGMMA" in code
        for update in updates:
            assert re.search(rf"\b{update[1]}\b", code[: update.start()]), update[0]
