"""Recipes, ids, lock files and packages, on a made-up Triton."""

import json
import shutil
import tomllib

import pytest
from support import run_cli
from toolchain.fakes import (
    FILES,
    core_patch,
    diff,
    evaluate,
    leftovers,
    make_wheel,
    sha256,
    snapshot,
    step1,
    write_recipe,
)

from kernelkiln import KilnError
from kernelkiln.toolchain import _store, build_toolchain

pytestmark = pytest.mark.usefixtures("store")


def test_a_toolchain_is_built_once_and_again_when_its_patch_is_edited(tmp_path):
    recipe = write_recipe(tmp_path, core_patch(100))
    first, again = build_toolchain(recipe), build_toolchain(recipe)
    assert (first.built, again.built, again.id, first.triton) == (True, False, first.id, "3.6.0")
    edited = build_toolchain(write_recipe(tmp_path, core_patch(200)))
    assert edited.built
    assert edited.id != first.id
    assert (step1(first), step1(edited)) == ("100", "200")


def test_the_id_covers_the_base_the_order_the_packages_and_the_platform(tmp_path, monkeypatch):
    one, two = (diff(f"python/triton/{name}.py", "", "x = 1\n") for name in ("one", "two"))
    other = make_wheel(tmp_path / "other", {**FILES, "triton/more.py": ""})
    package = make_wheel(tmp_path, {"vendor.py": ""}, "vendor")
    recipes = [
        write_recipe(tmp_path / "a", one, two),
        write_recipe(tmp_path / "b", two, one),
        write_recipe(tmp_path / "c", one, two, base=other),
        write_recipe(tmp_path / "d", one, two, more=f"packages = ['{package}']"),
    ]
    ids = {build_toolchain(recipe).id for recipe in recipes}
    monkeypatch.setattr(_store, "platform_name", lambda: "cp399-linux_riscv64")
    assert len(ids | {build_toolchain(recipes[0]).id}) == 5
    assert len(tomllib.loads((tmp_path / "a/recipe.lock").read_text())["platforms"]) == 2


def test_a_recipe_moved_and_saved_on_windows_keeps_its_id(tmp_path):
    clean = build_toolchain(write_recipe(tmp_path / "a", core_patch(100)))
    patch = "\ufeff" + core_patch(100).replace("\n", "\r\n")
    recipe = write_recipe(tmp_path / "my récipe", patch)
    text = recipe.read_text().replace("patches/", "patches\\")
    recipe.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert build_toolchain(recipe).id == clean.id


def test_development_patches_apply_only_on_request(tmp_path):
    (tmp_path / "dev.patch").write_text(core_patch(7))
    recipe = write_recipe(tmp_path, more="dev_patches = ['dev.patch']")
    assert step1(build_toolchain(recipe)) == "1"
    assert step1(build_toolchain(recipe, dev=True, locked=True)) == "7"


def test_the_lock_file_has_every_hash_and_nothing_else_is_written(tmp_path):
    package = make_wheel(tmp_path, {"vendor.py": ""}, "vendor")
    recipe = write_recipe(tmp_path, core_patch(100), more=f"packages = ['{package.name}']")
    before = snapshot(tmp_path)
    build_toolchain(recipe)
    after = snapshot(tmp_path)
    del after[tmp_path / "recipe.lock"]
    assert after == before
    (pins,) = tomllib.loads((tmp_path / "recipe.lock").read_text())["platforms"].values()
    assert pins["base"]["sha256"] == sha256(tmp_path / "triton-3.6.0-py3-none-any.whl")
    assert pins["patches"][0]["sha256"] == sha256(tmp_path / "patches/1.patch")
    assert pins["packages"][0]["sha256"] == sha256(package)


def test_locked_refuses_to_change_the_lock_file(tmp_path):
    build_toolchain(write_recipe(tmp_path, core_patch(100)))
    lock = (tmp_path / "recipe.lock").read_bytes()
    with pytest.raises(KilnError, match="out of date"):
        build_toolchain(write_recipe(tmp_path, core_patch(200)), locked=True)
    assert (tmp_path / "recipe.lock").read_bytes() == lock


def test_a_wheel_that_changed_since_it_was_locked_is_refused_until_update(tmp_path):
    recipe = write_recipe(tmp_path)
    first = build_toolchain(recipe)
    make_wheel(tmp_path, {**FILES, "triton/more.py": ""})
    with pytest.raises(KilnError, match=r"(?s)hash mismatch.*the lock file has.*--update"):
        build_toolchain(recipe)
    assert build_toolchain(recipe, update=True).id != first.id


def test_a_requirement_follows_the_lock_file(tmp_path, monkeypatch, store):
    index = tmp_path / "index"
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    make_wheel(index)
    recipe = write_recipe(tmp_path, base="triton>=3")
    first = build_toolchain(recipe)
    make_wheel(index, {"triton/__init__.py": '__version__ = "3.7.0"'}, version="3.7.0")
    shutil.rmtree(store.parent)
    assert build_toolchain(recipe).id == first.id

    shutil.rmtree(store.parent)
    make_wheel(index, {**FILES, "triton/swapped.py": ""})
    with pytest.raises(KilnError, match="hash mismatch"):
        build_toolchain(recipe)
    assert not leftovers(store)
    assert build_toolchain(recipe, update=True).triton == "3.7.0"


def test_a_package_adds_a_back_end_and_those_of_the_installed_triton_are_hidden(tmp_path, caplog):
    files = {
        "triton/backends/toy/compiler.py": "NAME = 'toy'",
        "toy-1.data/purelib/aid.py": "X = 5",
    }
    points = "[triton.backends]\ntoy = triton.backends.toy\n"
    package = make_wheel(tmp_path, files, "toy", "1", points, "Requires-Dist: absent-thing\n")
    fork = make_wheel(tmp_path, name="triton_fork")
    more = f"packages = ['{package.name}', 'other; sys_platform == \"win32\"']"
    built = build_toolchain(write_recipe(tmp_path, base=fork.name, more=more))
    modules = "aid, importlib.metadata as m, triton.backends.toy.compiler as c"
    shown = evaluate(built, modules, "aid.X, c.NAME, m.entry_points(group='triton.backends').names")
    assert shown == "5 toy {'toy'}"
    assert "toy asks for absent-thing" in caplog.text


def test_a_package_may_not_overwrite_the_base(tmp_path, store):
    fork = make_wheel(tmp_path, {"triton/core.py": "mine = 1"}, "fork")
    with pytest.raises(KilnError, match=r"would overwrite triton/core\.py"):
        build_toolchain(write_recipe(tmp_path, more=f"packages = ['{fork.name}']"))
    assert not leftovers(store)


def test_a_triton_that_does_not_import_is_not_published(tmp_path, store):
    base = make_wheel(tmp_path, {"triton/__init__.py": "import undeclared_thing"})
    with pytest.raises(KilnError, match="provides undeclared_thing to `packages`"):
        build_toolchain(write_recipe(tmp_path, base=base.name))
    assert not leftovers(store)


def test_large_files_are_shared_yet_can_be_patched_and_the_cache_moved(
    tmp_path, store, monkeypatch
):
    large = "first = 1\n" + "# padding\n" * 120_000
    base = make_wheel(tmp_path, {**FILES, "triton/large.py": large})
    plain = build_toolchain(recipe := write_recipe(tmp_path, base=base, name="plain.toml"))
    patch = diff("python/triton/large.py", large[:50], large[:50].replace("= 1", "= 2"))
    patched = build_toolchain(write_recipe(tmp_path, patch, base=base))
    assert (plain.path / "triton/large.py").is_symlink()
    assert evaluate(patched, "triton.large as m", "m.first") == "2"
    monkeypatch.setenv("KERNELKILN_CACHE", str(store.parent.rename(tmp_path / "moved")))
    moved = build_toolchain(recipe)
    assert (moved.built, evaluate(moved, "triton.large as m", "m.first")) == (False, "1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "its format is 2"),
        ("patchs = []", "Did you mean 'patches'"),
        ("patches = 'one.patch'", "patches: expected a list"),
        ("patches = ['absent.patch']", r"patches\[1\]: .*absent.patch is not a file"),
        ("base = 3.6", "base: expected a string"),
        ("base = 'triton = 3.6'", "is not a requirement"),
        ("base = '--index-url=x'", "is not a requirement"),
        ("base = 'absent.whl'", "absent.whl does not exist"),
        ("base = './recipe.toml'", "is not one of .whl"),
        ("base = 'x.whl#sha256=abc'", "not a SHA-256"),
        ("packages = ['git+./repo@main']", "not pinned to a commit"),
        ("packages = ['name @ git+file:///repo']", "not pinned to a commit"),
        ("base = './#subdirectory=../up'", "leaves the tree"),
        ("[build]\ncmake_args = []", "only a source tree is built"),
        ("base = './'\nbuild.llvm.linux_x86_64 = './'", "URL#sha256=HASH"),
        ("base = ", "not valid TOML"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(KilnError, match=f"recipe.toml: .*{message}"):
        build_toolchain(tmp_path / "recipe.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 9", "its format is 9"),
        ('sha256 = "', 'sha256 = "../', "is not one"),
        ("source", "sauce", "Delete the file"),
    ],
)
def test_a_bad_lock_file_is_refused(tmp_path, old, new, message):
    build_toolchain(recipe := write_recipe(tmp_path))
    lock = tmp_path / "recipe.lock"
    lock.write_text(lock.read_text().replace(old, new))
    with pytest.raises(KilnError, match=message):
        build_toolchain(recipe)


def test_the_command_prints_json_alone_and_errors_without_a_traceback(tmp_path):
    printed = run_cli("toolchain", "build", write_recipe(tmp_path), "--json").stdout
    assert json.loads(printed)["built"] is True
    failed = run_cli("toolchain", "build", tmp_path / "recipy.toml", check=False)
    assert failed.returncode == 1
    assert "Did you mean 'recipe.toml'" in failed.stderr
    assert "Traceback" not in failed.stderr
