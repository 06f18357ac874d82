"""The decoding kernels, with the constants that they have on a Hopper GPU, run on the CPU.

Much of their code serves only those constants, and would otherwise need a GPU to be tested.
"""

import os
import shutil
import subprocess
import sys
import tomllib

import tomlkit
from serve.cycle import HOST
from support import REPOSITORY

import kernelkiln

KERNELS = "paged_attention", "step_attention", "merge_attention", "decode_linear"
LAUNCH_AS_ON_A_GPU = """
from . import _decode_linear, _key_splits

assert _decode_linear._fuses_norm and _key_splits._limits
_decode_linear._fuses_norm = lambda x: len(x) <= 1
_key_splits._limits = lambda device: _key_splits._gpu_limits(processors=132)
"""


def test_the_tests_of_decoding_pass_with_them(site, tmp_path):
    """`site` has filled the cache with the other kernels."""
    project = tmp_path / "ops"
    shutil.copytree(REPOSITORY / "ops", project, ignore=shutil.ignore_patterns("dist"))
    document = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))
    for table in map(document["tool"]["kernelkiln"]["kernels"].get, KERNELS):
        table["variants"] = [
            {key: value for key, value in variant.items() if key not in ("targets", "maxnreg")}
            for variant in table["variants"]
            if {"cuda", "cuda:sm_90"} & set(variant["targets"])
        ]
    (project / "pyproject.toml").write_text(tomlkit.dumps(document), "utf-8")
    with (project / "kiln_ops" / "__init__.py").open("a", encoding="utf-8") as package:
        package.write(LAUNCH_AS_ON_A_GPU)
    kernelkiln.build_wheel(project, targets=[HOST])

    files = "tests/ops/test_decoding.py", "tests/ops/test_generate.py"
    chosen = "-m", "not gpu", "-k", "cpu"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, *files],
        cwd=REPOSITORY,
        env=os.environ | {"KERNELKILN_TEST_WHEELS": str(project / "dist")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
