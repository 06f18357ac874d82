"""Applying and checking patches, and their coverage."""

import json
import sys

import pytest
from support import run_cli
from toolchain.fakes import (
    CORE,
    FILES,
    commit_all,
    core_patch,
    diff,
    evaluate,
    git,
    leftovers,
    make_wheel,
    snapshot,
    step1,
    write_files,
    write_recipe,
)

from kernelkiln import KilnError
from kernelkiln.toolchain import build_toolchain, check_patches, patch_coverage

pytestmark = pytest.mark.usefixtures("store")


def test_a_series_from_git_applies_in_order_with_upstreams_paths(tmp_path):
    upstream = {
        "python/triton/core.py": CORE,
        "third_party/nvidia/backend/compiler.py": "WARPS = 4\n",
        "python/test/test_core.py": "old\n",
    }
    commit_all(repository := write_files(tmp_path / "upstream", upstream))
    git(repository, "mv", "python/triton/core.py", "python/triton/café.py")
    edits = {
        "third_party/nvidia/backend/compiler.py": "WARPS = 8\n",
        "third_party/nvidia/language/cuda/new.py": "NEW = 1\n",
        "python/test/test_core.py": "new\n",
    }
    commit_all(write_files(repository, edits))
    first = git(repository, "format-patch", "-1", "--stdout")
    second = diff("third_party/nvidia/backend/compiler.py", "WARPS = 8\n", "WARPS = 16\n")
    built = build_toolchain(write_recipe(tmp_path, first, second))
    modules = "triton.café as a, triton.backends.nvidia.compiler as b"
    assert evaluate(built, modules, "a.step1(), b.WARPS") == "1 16"
    assert (built.path / "triton/language/extra/cuda/new.py").is_file()
    assert not (built.path / "triton/core.py").exists()


def test_a_hunk_that_does_not_apply_is_named(tmp_path, store):
    before = CORE.replace("return 9", "return 'other'")
    after = before.replace("return 1\n", "return 100\n").replace("'other'", "900")
    recipe = write_recipe(tmp_path, diff("python/triton/core.py", before, after))
    message = r"(?s)1\.patch: .*python/triton/core\.py: hunk #2 \(@@ -35,7 \+35,7 @@\)"
    with pytest.raises(KilnError, match=message) as raised:
        build_toolchain(recipe)
    assert "hunk #1" not in str(raised.value)
    assert not leftovers(store)
    assert not (tmp_path / "recipe.lock").exists()


LINK = """diff --git a/python/triton/link b/python/triton/link
new file mode 120000
--- /dev/null
+++ b/python/triton/link
@@ -0,0 +1 @@
+../../..
"""


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        ([diff("python/triton/absent.py", "a\n", "b\n")], r"absent\.py: the base has no such file"),
        ([core_patch(100), core_patch(100)], "has this change already"),
        ([diff("python/triton/core.py", "", "new\n")], r"core\.py"),
        (["just some words\n"], "not a patch"),
        ([""], "not a patch"),
        ([core_patch(100)[:-30]], "not a patch"),
        ([diff("lib/Dialect/Ops.cpp", "a\n", "b\n")], r"Ops\.cpp belongs to Triton's C\+\+"),
        ([diff("python/src/ir.cc", "a\n", "b\n")], r"C\+\+"),
        ([diff("include/triton/Ops.td", "a\n", "b\n")], r"C\+\+"),
        ([core_patch(100) + diff("CMakeLists.txt", "a\n", "b\n")], r"C\+\+"),
        ([diff("setup.py", "a\n", "b\n")], r"setup\.py is not in a wheel"),
        ([diff("python/triton/../../../escaped.py", "", "x\n")], "leaves the tree"),
        ([diff("../escaped.py", "", "x\n")], "leaves the tree"),
        (["--- /dev/null\n+++ {folder}/escaped.py\n@@ -0,0 +1 @@\n+x\n"], "leaves the tree"),
        ([LINK], "leave the tree"),
    ],
)
def test_a_bad_patch_is_refused_and_leaves_nothing(tmp_path, store, patches, message):
    recipe = write_recipe(tmp_path, *(each.replace("{folder}", str(tmp_path)) for each in patches))
    with pytest.raises(KilnError, match=rf"(?s){len(patches)}\.patch: .*{message}"):
        build_toolchain(recipe)
    assert not leftovers(store)
    assert not [*tmp_path.rglob("escaped.py"), *store.parent.rglob("escaped.py")]


def test_the_users_repository_and_git_settings_play_no_part(tmp_path, monkeypatch):
    settings = "[core]\nautocrlf = true\n[apply]\nwhitespace = fix\n"
    repository = write_files(tmp_path / "repository", {"gitconfig": settings})
    recipe = write_recipe(tmp_path, core_patch("100  "))
    commit_all(repository)
    before = snapshot(repository)
    monkeypatch.setenv("KERNELKILN_CACHE", str(repository / "cache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(repository / "gitconfig"))
    monkeypatch.setenv("GIT_DIR", str(repository / ".git"))
    built = build_toolchain(recipe)
    assert b"return 100  \n" in (built.path / "triton/core.py").read_bytes()
    assert step1(built) == "100"
    assert snapshot(repository).items() >= before.items()


def test_check_tries_each_version_and_builds_nothing(tmp_path, store, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    make_wheel(tmp_path, {**FILES, "triton/core.py": "# moved down\n" * 9 + CORE}, version="3.7.0")
    changed = make_wheel(tmp_path, {**FILES, "triton/core.py": "other\n"}, version="3.8.0")
    recipe = write_recipe(tmp_path, core_patch(100))
    assert [each.applies for each in check_patches(recipe)] == [True]
    done = run_cli("toolchain", "check", recipe, "3.7.0", changed, "9.9", "--json", check=False)
    moved, broken, absent = json.loads(done.stdout)["bases"]
    assert (done.returncode, moved["applies"], broken["applies"]) == (1, True, False)
    assert broken["patch"] == "patches/1.patch"
    assert "core.py: hunk #1" in broken["problem"]
    assert "pip cannot download triton==9.9" in absent["problem"]
    assert not leftovers(store)
    assert not (tmp_path / "recipe.lock").exists()


BRANCHING = """\
def jit(function):
    return function

def sign(x):
    # A comment does not run.
    if x < 0:
        return -1
    return 1

@jit
def on_device(x):
    return x
"""


def test_coverage_counts_patched_lines_in_children_that_are_killed(tmp_path):
    added = diff("python/triton/added.py", "", BRANCHING)
    shifted = diff("python/triton/core.py", CORE, "# Moves the first patch's line.\n" + CORE)
    recipe = write_recipe(tmp_path, core_patch(100), added, shifted)
    child = "import os, triton.added as m; m.sign(3); os.kill(os.getpid(), 9)"
    parent = (
        f"import subprocess, sys, triton.core; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    result = patch_coverage(recipe, [sys.executable, "-c", parent])
    assert [(each.file, each.covered, each.missed) for each in result.files] == [
        ("triton/added.py", (1, 2, 4, 6, 8, 10, 11), (7,)),
        ("triton/core.py", (), (7,)),
    ]
    assert (result.status, round(result.percent)) == (0, 78)


def test_coverage_fails_below_a_bound_or_with_its_command(tmp_path):
    recipe = write_recipe(tmp_path, core_patch(100))

    def status(code):
        command = "--fail-under", 90, "--", sys.executable, "-c", f"import triton.core as m; {code}"
        return run_cli("toolchain", "coverage", recipe, *command, check=False).returncode

    assert [status("m.step1()"), status("m.step2()"), status("m.step1(); exit(3)")] == [0, 1, 1]
