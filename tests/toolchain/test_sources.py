"""Git, downloads, archives and builds from source. Every server is the test's own."""

import contextlib
import functools
import http.server
import io
import os
import platform
import shutil
import tarfile
import threading

import pytest
from toolchain.fakes import (
    FILES,
    commit_all,
    diff,
    evaluate,
    git,
    leftovers,
    make_wheel,
    sha256,
    snapshot,
    source_tree,
    write_files,
    write_recipe,
)

from kernelkiln import KilnError
from kernelkiln.toolchain import _programs, build_toolchain, check_patches

pytestmark = pytest.mark.usefixtures("store")

ANSWER = """\
#include "llvm/Version.h"
extern "C" int answer() { return LLVM_VERSION + FROM_ARGUMENT + FROM_ENVIRONMENT + 0; }
"""
CMAKE_TREE = source_tree(
    "triton",
    "python/triton",
    """
    arguments = shlex.split(os.environ["TRITON_APPEND_CMAKE_ARGS"])
    subprocess.run(["cmake", "-S", ".", "-B", "build", *arguments], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    """,
    **{
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.16)
            project(toy CXX)
            add_library(toy SHARED lib/answer.cpp)
            target_include_directories(toy PRIVATE $ENV{LLVM_SYSPATH}/include)
            target_compile_definitions(toy PRIVATE
                "FROM_ARGUMENT=${TOY_NUMBER}" FROM_ENVIRONMENT=$ENV{TOY_NUMBER})
            set_target_properties(toy PROPERTIES
                LIBRARY_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/python/triton)
        """,
        "lib/answer.cpp": ANSWER,
        "python/triton/__init__.py": """
            import ctypes
            __version__ = "3.6.0"
            answer = ctypes.CDLL(f"{__path__[0]}/libtoy.so").answer
        """,
    },
)
PLAIN_TREE = source_tree("triton", "triton", **FILES)


def make_tar(path, members):
    """A member is its text, or a link's target in a tuple."""
    with tarfile.open(path, "w:gz") as archive:
        for name, text in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(text, tuple):
                entry.type, entry.linkname, text = tarfile.SYMTYPE, text[0], ""
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path


@contextlib.contextmanager
def serving(folder, failures=()):
    """Serves a folder. Its first answers are `failures`: a status, or "cut" for half a file."""
    pending, requests = list(failures), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.failure = pending.pop(0) if pending else None
            self.send_error(self.failure) if isinstance(self.failure, int) else super().do_GET()

        def copyfile(self, source, output):
            output.write(source.read(100 if self.failure else -1))

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake and a C++ compiler")
def test_a_pinned_tree_is_patched_and_built_by_cmake_with_the_right_llvm(tmp_path, store):
    commit = commit_all(repository := write_files(tmp_path / "upstream", CMAKE_TREE))
    commit_all(write_files(repository, {"lib/answer.cpp": "a later commit"}))
    write_files(repository, {"CMakeLists.txt": "an uncommitted edit"})
    before, builds = snapshot(repository), ""
    for tag, version in ("linux", 1000), ("manylinux_2_17", 2000), ("manylinux_2_999", 3000):
        header = {"llvm-abc/include/llvm/Version.h": f"#define LLVM_VERSION {version}"}
        archive = make_tar(tmp_path / f"{tag}.tar.gz", header)
        builds += f"{tag}_{platform.machine()} = '{archive.name}#sha256={sha256(archive)}'\n"
    settings = "cmake_args = ['-DTOY_NUMBER=100 + 200']\nenvironment = { TOY_NUMBER = '40' }"
    recipe = write_recipe(
        tmp_path,
        diff("lib/answer.cpp", ANSWER, ANSWER.replace("+ 0", "+ 5")),
        base=f"git+./upstream@{commit}",
        more=f"[build]\n{settings}\n[build.llvm]\n{builds}",
    )
    built = build_toolchain(recipe)
    assert evaluate(built, "triton", "triton.answer()") == "2345"
    assert snapshot(repository) == before
    assert "TOY_NUMBER" not in os.environ
    lock = (tmp_path / "recipe.lock").read_text()
    assert commit in lock
    assert sha256(tmp_path / "manylinux_2_17.tar.gz") in lock

    shutil.rmtree(repository)
    assert not build_toolchain(recipe).built
    assert check_patches(recipe)[0].applies
    recipe.write_text(recipe.read_text().replace("100 + 200", "undeclared_name"))
    with pytest.raises(KilnError, match=r"(?s)does not build.*undeclared_name.*whole log is in"):
        build_toolchain(recipe)
    assert leftovers(store) == [built.path.parent]


@pytest.mark.parametrize(
    ("tag", "message"),
    [(f"linux_{platform.machine()}", "hash mismatch"), ("macosx_11_0_arm64", "none of them runs")],
)
def test_a_wrong_llvm_is_refused(tmp_path, store, tag, message):
    write_files(tmp_path / "tree", PLAIN_TREE)
    make_tar(tmp_path / "llvm.tar.gz", {"include/x.h": ""})
    more = f"build.llvm.{tag} = 'llvm.tar.gz#sha256={'0' * 64}'"
    with pytest.raises(KilnError, match=message):
        build_toolchain(write_recipe(tmp_path, base="./tree", more=more))
    assert not leftovers(store)


def test_packages_come_from_git_and_from_a_folder_that_is_left_untouched(tmp_path):
    tree = source_tree("pinned", "pinned", **{"pinned/__init__.py": "X = 1"})
    write_files(tmp_path / "repository/inner", tree)
    commit = commit_all(tmp_path / "repository")
    prepare = "pathlib.Path('litter').touch()"
    tree = source_tree("local", "local", prepare, **{"local/__init__.py": "X = 2"})
    before = snapshot(folder := write_files(tmp_path / "local", tree))
    url = f"pinned @ git+{(tmp_path / 'repository').as_uri()}@{commit}#subdirectory=inner"
    recipe = write_recipe(tmp_path, more=f"packages = ['{url}', 'local']")
    assert evaluate(build_toolchain(recipe), "pinned, local", "pinned.X, local.X") == "1 2"
    assert snapshot(folder) == before
    write_files(folder, {"local/__init__.py": "X = 3"})
    with pytest.raises(KilnError, match="out of date"):
        build_toolchain(recipe, locked=True)


def test_git_is_tried_three_times_and_cleaned_up_after(tmp_path, store, monkeypatch):
    commit = commit_all(write_files(tmp_path / "elsewhere", PLAIN_TREE))
    recipe = write_recipe(tmp_path, base=f"git+./upstream@{commit}")
    with pytest.raises(KilnError, match=r"cannot fetch .* after 3 attempts"):
        build_toolchain(recipe)
    assert not [*leftovers(store), *(store / "sources").iterdir()]

    real, attempts = _programs.git, []

    def returning_at_the_third(folder, *arguments, **options):
        attempts.extend(arguments[:1] if arguments[0] == "init" else ())
        if len(attempts) == 3 and (tmp_path / "elsewhere").exists():
            (tmp_path / "elsewhere").rename(tmp_path / "upstream")
        return real(folder, *arguments, **options)

    monkeypatch.setattr(_programs, "git", returning_at_the_third)
    assert check_patches(recipe)[0].applies
    assert len(attempts) == 3


def test_a_pin_must_be_a_commit_of_the_repository(tmp_path, store):
    commit_all(repository := write_files(tmp_path / "upstream", PLAIN_TREE))
    git(repository, "tag", "--annotate", "v1", "--message", "v1")
    tag = git(repository, "rev-parse", "v1")
    for pin, message in ("1" * 40, "has no commit"), (tag, "is not a commit"):
        with pytest.raises(KilnError, match=message):
            build_toolchain(write_recipe(tmp_path, base=f"git+./upstream@{pin}"))
    assert not [*leftovers(store), *(store / "sources").iterdir()]


def test_a_patch_cannot_write_through_a_trees_link(tmp_path):
    outside = write_files(tmp_path / "outside", {"file": "mine\n"})
    (write_files(tmp_path / "upstream", PLAIN_TREE) / "link").symlink_to(outside)
    base = f"git+./upstream@{commit_all(tmp_path / 'upstream')}"
    with pytest.raises(KilnError, match="leaves the tree through a link"):
        build_toolchain(write_recipe(tmp_path, diff("link/file", "mine\n", "yours\n"), base=base))
    assert (outside / "file").read_text() == "mine\n"


def test_a_download_is_retried_and_then_works_offline(tmp_path):
    wheel = make_wheel(tmp_path)
    with serving(tmp_path, [503, "cut"]) as (url, requests):
        recipe = write_recipe(tmp_path, base=f"{url}/{wheel.name}")
        assert build_toolchain(recipe).built
    assert len(requests) == 3
    assert sha256(wheel) in (tmp_path / "recipe.lock").read_text()
    assert not build_toolchain(recipe).built


def test_a_bad_download_leaves_nothing(tmp_path, store):
    def fails(base, message):
        with pytest.raises(KilnError, match=message):
            build_toolchain(write_recipe(tmp_path, base=base))
        assert not [*leftovers(store), *(store / "downloads").glob("*")]

    wheel = make_wheel(tmp_path)
    with serving(tmp_path) as (url, _):
        fails(f"{url}/{wheel.name}#sha256={'0' * 64}", f"(?s)hash mismatch.*{sha256(wheel)}")
        fails(f"{url}/absent.whl", "(?s)after 1 attempt:.*404")
    fails(f"{url}/{wheel.name}", "after 3 attempts")


@pytest.mark.parametrize(
    "members",
    [
        {"../escaped": ""},
        {"{folder}/escaped": ""},
        {"link": ("{folder}",), "link/escaped": ""},
        {"link": ("../..",), "link/escaped": ""},
    ],
)
def test_an_archive_may_not_leave_its_tree(tmp_path, store, members):
    members = {
        name.format(folder=tmp_path): text and (text[0].format(folder=tmp_path),)
        for name, text in members.items()
    }
    bases = [make_tar(tmp_path / "tree.tar.gz", members)]
    bases += [make_wheel(tmp_path, {**FILES, **members})] if "link" not in members else []
    for base in bases:
        with pytest.raises(KilnError, match="leaves the tree"):
            build_toolchain(write_recipe(tmp_path, base=base))
    assert not [*leftovers(store), *tmp_path.rglob("escaped"), *store.parent.rglob("escaped")]


def test_a_base_that_is_no_triton_for_this_machine_is_refused(tmp_path):
    damaged = make_wheel(tmp_path, version="1")
    damaged.write_bytes(damaged.read_bytes()[:200])
    cases = {
        damaged: "is damaged",
        make_wheel(tmp_path, {"other.py": ""}, "other"): "holds no `triton` package",
        make_wheel(tmp_path).rename(tmp_path / "triton-1-cp39-cp39-win32.whl"): "this platform",
    }
    for base, message in cases.items():
        with pytest.raises(KilnError, match=message):
            build_toolchain(write_recipe(tmp_path, base=base))
