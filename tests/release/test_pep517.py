"""`pip wheel` and `python -m build`, with this environment in place of an isolated one."""

import platform
import tarfile

import numpy as np
import pytest
from support import import_wheel, run_python
from toolchain.fakes import commit_all, core_patch, write_files, write_recipe

from kernelkiln import build_wheel, buildapi


def extend(project, text):
    with (project / "pyproject.toml").open("a", encoding="utf-8") as file:
        file.write(text)


def test_pip_gives_this_processors_wheel_byte_for_byte(project, tmp_path):
    options = "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path / "out"
    run_python("-m", "pip", "wheel", *options, project)
    (wheel,) = (tmp_path / "out").iterdir()
    assert wheel.stem.endswith(platform.machine())
    assert sorted(path.name for path in project.iterdir()) == ["kernels.py", "pyproject.toml"]
    build_wheel(project)
    assert wheel.read_bytes() == (project / "dist" / wheel.name).read_bytes()


def test_build_makes_a_source_distribution_and_a_working_wheel_from_it(project):
    write_files(project, {"demo_kernels/__init__.py": "ANSWER = 42"})
    version = f"1.0.dev3+g{commit_all(project)[:8]}"
    target = "cpu:x86_64-v1" if platform.machine() == "x86_64" else "cpu"
    settings = "-Cversion-suffix=.dev3", "-Cgit-hash=true", f"-Ctarget={target}"
    run_python("-m", "build", "--no-isolation", "--skip-dependency-check", *settings, project)
    assert (project / f"dist/demo_kernels-{version}.tar.gz").is_file()
    (wheel,) = (project / "dist").glob(f"demo_kernels-{version}-*.whl")
    package, out = import_wheel(wheel), np.zeros(1, np.float32)
    package.load()["fill"](out)
    assert (package.ANSWER, out[0]) == (42, 7)


def test_a_source_distribution_has_what_a_build_needs_and_no_more(project, monkeypatch):
    write_recipe(project / "chains", core_patch(100))
    extend(project, "[tool.kernelkiln.toolchains]\ncuda = 'chains/recipe.toml'\nnpu = 'ascend'\n")
    junk = ".env", "dist/old.whl", "env/pyvenv.cfg", "__pycache__/a.pyc", "ir/kept.ptx"
    write_files(project, {**dict.fromkeys(junk, ""), ".gitignore": "*.whl\nir/", "helper.py": ""})
    commit_all(project)
    monkeypatch.chdir(project)
    sdist = project / "dist" / buildapi.build_sdist("dist")
    first = sdist.read_bytes()
    with tarfile.open(sdist) as archive:
        assert [name.removeprefix("demo_kernels-1.0/") for name in archive.getnames()] == [
            "PKG-INFO",
            "chains/patches/1.patch",
            "chains/recipe.toml",
            "chains/triton-3.6.0-py3-none-any.whl",
            "helper.py",
            "kernels.py",
            "pyproject.toml",
        ]
        assert archive.extractfile("demo_kernels-1.0/PKG-INFO").readline().endswith(b": 2.2\n")
    (project / "helper.py").touch()
    buildapi.build_sdist("dist")
    assert sdist.read_bytes() == first


def test_a_source_distribution_that_could_not_be_built_from_is_refused(project, monkeypatch):
    write_files(project.parent, {"outside.c": ""})
    extend(project, "[tool.kernelkiln.extern.mine]\nsource = '../outside.c'\n")
    monkeypatch.chdir(project)
    with pytest.raises(SystemExit, match=r"outside\.c is outside the project"):
        buildapi.build_sdist("dist")
    assert not (project / "dist").exists()
    monkeypatch.setenv("PATH", "")
    assert buildapi.get_requires_for_build_wheel()[0].startswith("ziglang")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"targets": "cpu"}, "Did you mean 'target'"), ({"git-hash": "maybe"}, "true or false")],
)
def test_a_bad_setting_is_refused(project, monkeypatch, settings, message):
    monkeypatch.chdir(project)
    with pytest.raises(SystemExit, match=message):
        buildapi.build_wheel("dist", settings)
