"""Builds a source tree into a wheel, with the tree's own build system."""

import platform
import shlex
from pathlib import Path

from packaging.tags import platform_tags

from kernelkiln._files import write_atomically
from kernelkiln.toolchain import _archives, _fetch, _programs, _store
from kernelkiln.toolchain._fetch import Pin
from kernelkiln.toolchain._recipe import Recipe, Source
from kernelkiln.toolchain._store import ToolchainError, log


def chosen_llvm(recipe: Recipe) -> Source | None:
    """The build for the newest glibc that runs here, or else the one for plain linux_ARCH."""
    if not (builds := recipe.build.llvm):
        return None
    tags = sorted(platform_tags(), key=lambda tag: tag.startswith("linux_"))
    for tag in tags:
        if tag in builds:
            return builds[tag]
    raise ToolchainError(
        f"{recipe.file}: build.llvm has {', '.join(builds)}, and none of them runs here. "
        f"Add {tags[0]}, an older manylinux, or {tags[-1]}."
    )


def settings_key(recipe: Recipe, llvm: Pin | None) -> str:
    """All that a build reads besides its tree. What it links is this machine's libc."""
    settings, source = recipe.build, chosen_llvm(recipe)
    return _store.digest(
        (settings.environment, settings.cmake_args, settings.isolation),
        (llvm.key, source.subdirectory) if llvm and source else None,
        (_store.platform_name(), platform.libc_ver()),
    )


def _environment(recipe: Recipe, llvm: Pin | None) -> dict[str, str]:
    """The variables that Triton's setup.py reads, then the recipe's own."""
    # Triton's build downloads into TRITON_HOME, which is the user's home by default.
    environment = {"TRITON_HOME": str(_store.root() / "build-home")}
    if recipe.build.cmake_args:
        arguments = shlex.join(recipe.build.cmake_args)
        environment |= {"TRITON_APPEND_CMAKE_ARGS": arguments, "CMAKE_ARGS": arguments}
    if llvm and (source := chosen_llvm(recipe)):

        def unpack(entry: Path) -> None:
            with _store.scratch() as folder:
                archive = _fetch.archive(source, llvm)
                _archives.unpack_tree(archive, folder / "llvm").rename(entry / "llvm")

        top = _store.published("sources", llvm.key, unpack) / "llvm" / source.subdirectory
        environment["LLVM_SYSPATH"] = str(top)
        environment |= {"LLVM_INCLUDE_DIRS": f"{top}/include", "LLVM_LIBRARY_DIR": f"{top}/lib"}
    return environment | recipe.build.environment


def build_tree(recipe: Recipe, llvm: Pin | None, source: Source, tree: Path, scratch: Path) -> Path:
    """The wheel of `source`, whose private copy is `tree`. It is left under `scratch`."""
    environment, output = _environment(recipe, llvm), scratch / "wheel"
    log.info("building %s", source.spelling)
    options = ["--verbose", "--wheel-dir", str(output)]
    options += [] if recipe.build.isolation else ["--no-build-isolation"]
    try:
        _programs.pip("wheel", *options, tree / source.subdirectory, environment=environment)
    except _programs.ProgramError as error:
        saved = _store.root() / "logs" / f"{_store.digest(source.location)[:16]}.log"
        write_atomically(saved, error.output.encode())
        # pip's own closing lines would push the compiler's out of view.
        cause = _programs.ProgramError(error.output.partition("error: subprocess-exited")[0])
        raise ToolchainError(
            f"{source.spelling} does not build:\n{cause}\nThe whole log is in {saved}"
        ) from None
    return next(output.glob("*.whl"))
