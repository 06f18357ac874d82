"""Recipe -> pins -> toolchain."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from kernelkiln._files import write_atomically
from kernelkiln.toolchain import _archives, _bases, _environment, _fetch, _lock, _store
from kernelkiln.toolchain._fetch import Pin
from kernelkiln.toolchain._lock import Pins
from kernelkiln.toolchain._patches import Changed
from kernelkiln.toolchain._recipe import Recipe, Source, load_recipe
from kernelkiln.toolchain._source_build import build_tree, settings_key
from kernelkiln.toolchain._store import ToolchainError, log


class Record(Struct, frozen=True):
    """toolchain.json, which each toolchain holds beside its `site`."""

    triton: str
    backends: list[str]
    base: str
    """The key of the base that its large files are linked to."""
    pins: Pins
    changed: Changed


class Use(Struct, frozen=True):
    """The toolchain that a recipe last gave. The file's time says when."""

    recipe: str
    dev: bool
    id: str


@dataclass(frozen=True)
class BuiltToolchain:
    id: str
    path: Path
    """The folder that holds its `triton` package."""
    triton: str
    backends: tuple[str, ...]
    """Triton's own names for them, such as "nvidia"."""
    environment: dict[str, str]
    """The variables that make a Python process use it."""
    built: bool
    """False if it existed already."""
    seconds: float


def build_toolchain(
    recipe: str | Path, *, dev: bool = False, locked: bool = False, update: bool = False
) -> BuiltToolchain:
    """The toolchain of a recipe file or a built-in recipe's name, built unless it exists.

    `dev` adds the development patches. `locked` refuses to change the lock file, and `update`
    resolves requirements again instead of following it.
    """
    start = time.perf_counter()
    if locked and update:
        raise ToolchainError("--locked and --update contradict each other. Choose one.")
    loaded = load_recipe(recipe)
    with _store.holding(), blamed(loaded):
        pins = _lock.pin_recipe(loaded, update)
        if locked:
            _lock.check_locked(loaded, pins)
        identifier = toolchain_id(loaded, pins, dev)
        built: list[bool] = []

        def make(entry: Path) -> None:
            _assemble(loaded, pins, dev, entry, identifier)
            built.append(True)

        folder = _store.published("ready", identifier, make)
        record = read_record(folder)
        _lock.write_lock(loaded, pins)
        _note_use(loaded, dev, identifier)
        return BuiltToolchain(
            id=identifier,
            path=folder / "site",
            triton=record.triton,
            backends=tuple(record.backends),
            environment=_environment.variables(folder / "site"),
            built=bool(built),
            seconds=time.perf_counter() - start,
        )


@contextlib.contextmanager
def blamed(recipe: Recipe) -> Iterator[None]:
    """A project may have several recipes, so each error names its own."""
    try:
        yield
    except ToolchainError as error:
        if str(error).startswith(recipe.name):
            raise
        raise ToolchainError(f"{recipe.name}: {error}") from None


def toolchain_id(recipe: Recipe, pins: Pins, dev: bool) -> str:
    """It covers contents only, so a recipe that is moved or reformatted keeps it."""
    series = recipe.series(dev)
    packages = zip(pins.packages, recipe.packages, strict=True)
    return _store.digest(
        _store.platform_name(),
        _bases.base_key(recipe, pins, series),
        [patch.sha256 for patch in series],
        [(pinned.key, source.subdirectory) for pinned, source in packages],
        settings_key(recipe, pins.llvm) if any(map(_needs_build, pins.packages)) else None,
    )[:32]


def read_record(folder: Path) -> Record:
    try:
        record = msgspec.json.decode((folder / "toolchain.json").read_bytes(), type=Record)
        (_store.root() / "bases" / record.base).stat()
    except (OSError, msgspec.DecodeError) as error:
        raise ToolchainError(
            f"the toolchain {folder.name} is damaged ({error}). `kernelkiln toolchain gc` "
            "removes it, and the next build makes it again."
        ) from None
    return record


def _assemble(recipe: Recipe, pins: Pins, dev: bool, entry: Path, identifier: str) -> None:
    log.info("building the toolchain %s from %s", identifier, recipe.name)
    site, series = entry / "site", recipe.series(dev)
    changed = _bases.patched_copy(recipe, pins, series, site)
    for source, pinned in zip(recipe.packages, pins.packages, strict=True):
        _add_package(recipe, pins, source, pinned, site)
    for message in _environment.unmet_requirements(site):
        log.warning("%s", message)
    version, backends = _environment.try_import(site)
    _bases.relativize(site, _store.root() / "ready" / identifier / "site")
    record = Record(version, backends, _bases.base_key(recipe, pins, series), pins, changed)
    (entry / "toolchain.json").write_bytes(msgspec.json.encode(record))
    (entry / "toolchain.lock").write_bytes(_lock.lock_text({_store.platform_name(): pins}))


def _needs_build(package: Pin) -> bool:
    return not (package.file or "").endswith(".whl")


def _add_package(recipe: Recipe, pins: Pins, source: Source, pinned: Pin, site: Path) -> None:
    if not _needs_build(pinned):
        _archives.install_wheel(_fetch.archive(source, pinned), site)
        return
    with _store.scratch() as folder:
        tree = _fetch.copy_tree(source, pinned, folder / "tree")
        _archives.install_wheel(build_tree(recipe, pins.llvm, source, tree, folder), site)


def _note_use(recipe: Recipe, dev: bool, identifier: str) -> None:
    """Each Python has its own note, since its installed Triton may be the base."""
    file = _store.root() / "uses" / _store.digest(recipe.name, dev, sys.prefix)[:32]
    with contextlib.suppress(OSError):  # A read-only store has no garbage to collect.
        write_atomically(file, msgspec.json.encode(Use(recipe.name, dev, identifier)))
