"""Builds that overlap or are cut short, `list` and `gc`."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import run_cli
from toolchain.fakes import FILES, core_patch, leftovers, make_wheel, step1, write_recipe

from kernelkiln import KilnError
from kernelkiln.toolchain import build_toolchain, collect_garbage, list_toolchains

pytestmark = pytest.mark.usefixtures("store")

# The trial import is a build's last step. With GATE set, it waits there until the pipe is closed.
GATED = """
import os
if "GATE" in os.environ:
    open(os.environ["GATE"]).read()
"""


@pytest.fixture
def gated(tmp_path):
    base = make_wheel(tmp_path, {**FILES, "triton/__init__.py": GATED})
    os.mkfifo(tmp_path / "gate")
    return write_recipe(tmp_path, core_patch(100), base=base.name), tmp_path / "gate"


def start(recipe, gate):
    return subprocess.Popen(
        [sys.executable, "-m", "kernelkiln", "toolchain", "build", recipe, "--json"],
        env={**os.environ, "GATE": str(gate)},
        stdout=subprocess.PIPE,
        start_new_session=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_toolchain_and_the_next_succeeds(gated, store, how):
    recipe, gate = gated
    with start(recipe, gate) as process, gate.open("w"):
        os.killpg(process.pid, how)
        assert process.wait()
    assert list_toolchains() == []
    assert bool(leftovers(store)) == (how == signal.SIGKILL)
    built = build_toolchain(recipe)
    assert step1(built) == "100"
    assert leftovers(store) == [built.path.parent]


def test_concurrent_builds_make_one_toolchain_and_gc_keeps_out(gated, store):
    recipe, gate = gated
    processes = [start(recipe, gate) for _ in range(3)]
    with gate.open("w"):
        assert list_toolchains() == []
        with pytest.raises(KilnError, match="a build is using the toolchains"):
            collect_garbage(days=0)
    results = [json.loads(process.communicate(timeout=120)[0]) for process in processes]
    assert sorted(each["built"] for each in results) == [False, False, True]
    assert [path.name for path in leftovers(store)] == list({each["id"] for each in results})


def test_gc_keeps_what_recipes_give_and_removes_the_rest(tmp_path, store):
    superseded = build_toolchain(write_recipe(tmp_path / "a", core_patch(100)))
    current = build_toolchain(recipe := write_recipe(tmp_path / "a", core_patch(200)))
    other = make_wheel(tmp_path, {**FILES, "triton/more.py": ""})
    orphan = build_toolchain(write_recipe(tmp_path, base=other))
    (tmp_path / "recipe.toml").unlink()
    caches = [store.parent / f"compiled-{each.id[:16]}-v1" for each in (current, orphan)]
    for cache in [*caches, store.parent / "compiled-v1"]:
        cache.mkdir()
    listed = {each.id: each.recipes for each in list_toolchains()}
    assert listed == {current.id: (str(recipe),), superseded.id: (), orphan.id: ()}

    planned = collect_garbage(dry_run=True)
    assert len(list_toolchains()) == 3
    assert collect_garbage() == planned
    assert set(planned.toolchains) == {superseded.id, orphan.id}
    assert [cache.exists() for cache in caches] == [True, False]
    assert len(list((store / "bases").iterdir())) == 1
    assert step1(current) == "200"
    assert current.id in run_cli("toolchain", "list").stdout

    removed = json.loads(run_cli("toolchain", "gc", "--all", "--json").stdout)
    assert removed["toolchains"] == [current.id]
    assert not [path for path in store.rglob("*") if path.is_file()]
    assert (store.parent / "compiled-v1").exists()


def test_gc_removes_what_is_old_or_damaged(tmp_path, store):
    built = build_toolchain(recipe := write_recipe(tmp_path))
    os.utime(next((store / "uses").iterdir()), (0, 0))
    assert collect_garbage().toolchains == (built.id,)
    (build_toolchain(recipe).path.parent / "toolchain.json").write_text("{")
    with pytest.raises(KilnError, match="is damaged"):
        build_toolchain(recipe)
    assert collect_garbage().toolchains == (built.id,)
    assert build_toolchain(recipe).built
