"""`kernelkiln demo` from an installation outside the checkout."""

import shutil
import site
import subprocess
import venv

import pytest
from support import REPOSITORY, run_python


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, with nothing that was built."""
    folder = tmp_path_factory.mktemp("sources") / "kernel kiln"
    shutil.copytree(
        REPOSITORY / "src", folder / "src", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    for name in "pyproject.toml", "hatch_build.py", "README.md", ".gitignore":
        shutil.copy(REPOSITORY / name, folder)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for command in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Sources"]:
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_demo(repository, tmp_path, origin):
    pip, offline = ["-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    requirement = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run_python("-m", "build", "--no-isolation", "-o", tmp_path, repository)  # through an sdist
        (requirement,) = tmp_path.glob("kernelkiln-*-abi3-manylinux_2_17_*.whl")
    # The new environment borrows the dependencies, but not the editable install's .pth file.
    venv.create(tmp_path / "venv")
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run(
        [python, *pip, "install", "-q", "--ignore-installed", *offline, requirement], check=True
    )
    assert (packages / "kernelkiln" / "runtime" / "_launcher.abi3.so").exists()
    done = subprocess.run(
        [python.with_name("kernelkiln"), "demo"],
        cwd=tmp_path,
        env={"HOME": str(tmp_path), "PATH": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "no triton or kernelkiln" in done.stdout
    assert "All values match" in done.stdout
