"""Tiny made-up Tritons, patches and repositories."""

import base64
import difflib
import hashlib
import os
import subprocess
import textwrap
import zipfile

from support import run_python

CORE = "".join(f"def step{n}():\n    return {n}\n\n\n" for n in range(12))
FILES = {
    "triton/__init__.py": '__version__ = "3.6.0"\n',
    "triton/core.py": CORE,
    "triton/backends/nvidia/compiler.py": "WARPS = 4\n",
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


def make_wheel(folder, files=FILES, name="triton", version="3.6.0", points="", metadata=""):
    info = f"{name}-{version}.dist-info"
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": points,
    }
    files[f"{info}/RECORD"] = "".join(f"{k},sha256={_hash(v)},\n" for k, v in files.items())
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return wheel


def _hash(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def diff(path, before, after):
    old, new = f"a/{path}" if before else "/dev/null", f"b/{path}" if after else "/dev/null"
    return "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), old, new))


def core_patch(value, before=CORE):
    """Makes step1 return `value`."""
    return diff("python/triton/core.py", before, before.replace("return 1\n", f"return {value}\n"))


def write_recipe(folder, *patches, base=None, more="", name="recipe.toml"):
    base = base or make_wheel(folder).name
    names = [f"patches/{number}.patch" for number in range(1, len(patches) + 1)]
    write_files(folder, dict(zip(names, [""] * len(names), strict=True)))
    for file, patch in zip(names, patches, strict=True):
        (folder / file).write_bytes(patch.encode())
    text = f"base = '{base}'\npatches = {names}\n{textwrap.dedent(more)}"
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def evaluate(toolchain, module, expression):
    code = f"import {module}; print({expression})"
    return run_python("-B", "-c", code, env=toolchain.environment).stdout.strip()


def step1(toolchain):
    return evaluate(toolchain, "triton.core", "triton.core.step1()")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    environment = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-C", folder, *identity, *arguments]
    return subprocess.check_output(command, text=True, env=environment).strip()


def commit_all(folder):
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "A commit")
    return git(folder, "rev-parse", "HEAD")


def snapshot(folder):
    """Every file's contents, and the times and link count that a write or a hard link changes."""
    found = {}
    for path in folder.rglob("*"):
        if path.is_file() and "__pycache__" not in path.parts:
            status = path.stat()
            with path.open("rb") as file:
                contents = hashlib.file_digest(file, "sha1").hexdigest()
            found[path] = contents, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink
    return found


def leftovers(store):
    """What a failed build must not leave."""
    return [*(store / "ready").glob("*"), *(store / "scratch").glob("*")]


def source_tree(name, package, prepare="", **files):
    """A tree with a build system of its own, which wheels `package` after running `prepare`."""
    backend = f"""
import os, pathlib, shlex, subprocess, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
{textwrap.indent(textwrap.dedent(prepare), "    ")}
    top = pathlib.Path("{package}")
    with zipfile.ZipFile(f"{{folder}}/{name}-3.6.0-py3-none-any.whl", "w") as wheel:
        for path in top.rglob("*.*"):
            wheel.write(path, path.relative_to(top.parent))
        info = "{name}-3.6.0.dist-info"
        metadata = "Metadata-Version: 2.1\\nName: {name}\\nVersion: 3.6.0"
        wheel.writestr(f"{{info}}/METADATA", metadata)
        wheel.writestr(f"{{info}}/WHEEL", "Wheel-Version: 1.0\\nTag: py3-none-any")
        wheel.writestr(f"{{info}}/RECORD", "")
    return "{name}-3.6.0-py3-none-any.whl"
"""
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return {"pyproject.toml": system, "backend.py": backend, **files}
