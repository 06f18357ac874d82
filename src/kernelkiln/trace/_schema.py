"""The YAML schema that says which event args become typed columns."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml

from kernelkiln._errors import suggest
from kernelkiln.trace._errors import TraceError

_BUILT_IN = {
    path.stem.removeprefix("event_args_"): path
    for path in sorted((Path(__file__).parent / "schemas").glob("event_args_*.yaml"))
}
_MAX_BYTES = 1 << 20


class Field(msgspec.Struct, frozen=True):
    """HTA's `default_value` is accepted and not used: a missing value is null."""

    name: str
    raw_name: str
    value_type: Literal["Int", "Float", "String", "Object"]


def load_fields(schema: str | Path | None, groups: Sequence[str]) -> tuple[Field, ...]:
    """The fields in these groups of a schema, which is a file or a built-in version.

    Without groups: all of a user's file, or the built-in schema's `complete`.
    """
    name = max(_BUILT_IN) if schema is None else str(schema)
    if re.fullmatch(r"\d+(\.\d+)+", name):
        _check_version(name, "--schema")
    path = _BUILT_IN.get(name, Path(name))
    document = _read(path)
    fields = {key: _field(path, key, entry) for key, entry in document["AVAILABLE_ARGS"].items()}
    named = _groups(path, _read(_BUILT_IN[document["version"]])["GROUPS"], fields, own=False)
    named = _groups(path, document.get("GROUPS") or {}, fields, own=True, earlier=named)
    keys: list[str] = []
    for group in groups or (["complete"] if name in _BUILT_IN else []):
        if (group := group.replace(" ", "_")) not in named:
            raise TraceError(f"{path}: unknown group {group!r}. {suggest(group, named)}")
        keys += named[group]
    chosen = tuple(dict.fromkeys(fields[key] for key in (keys if groups or keys else fields)))
    seen: set[str] = set()
    for field in chosen:
        if field.name.lower() in seen:
            raise TraceError(f"{path}: two entries are named {field.name!r}. Rename one.")
        seen.add(field.name.lower())
    return chosen


def _check_version(version: object, where: object) -> None:
    if not isinstance(version, str) or version not in _BUILT_IN:
        given = isinstance(version, str | int | float)
        problem = f"unknown schema version {version}" if given else "it needs a `version`"
        raise TraceError(f"{where}: {problem}. Known versions: {', '.join(_BUILT_IN)}.")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise TraceError(f"{path}: no such schema file.")
    if path.stat().st_size > _MAX_BYTES:
        raise TraceError(f"{path}: larger than 1 MiB, which is the limit for a schema.")
    try:
        document = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise TraceError(f"{path}: not valid YAML: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("AVAILABLE_ARGS"), dict):
        raise TraceError(f"{path}: a schema needs a `version` and a mapping `AVAILABLE_ARGS`.")
    _check_version(document.get("version"), path)
    return document


def _field(path: Path, key: object, entry: object) -> Field:
    try:
        return msgspec.convert(entry, Field)
    except msgspec.ValidationError as error:
        raise TraceError(
            f"{path}: AVAILABLE_ARGS.{key}: {error}. An entry has a name, a raw_name and a "
            "value_type of Int, Float, String or Object."
        ) from None


def _groups(
    path: Path,
    written: object,
    fields: dict[str, Field],
    own: bool,
    earlier: dict[str, list[str]] | None = None,
) -> dict[str, list[str]]:
    """Groups by name. A file in HTA's format has none of its `own`, and gets the built-in ones."""
    try:
        members = msgspec.convert(written, dict[str, list[str]])
    except msgspec.ValidationError as error:
        raise TraceError(f"{path}: GROUPS must map names to lists of keys: {error}") from None
    named = dict(earlier or {})
    for group, patterns in members.items():
        keys: list[str] = []
        for pattern in patterns:
            found = named.get(pattern) or [
                k for k in fields if fnmatch.fnmatchcase(str(k), pattern)
            ]
            if own and not found:
                hint = suggest(pattern, [*map(str, fields), *named])
                raise TraceError(f"{path}: GROUPS.{group}: unknown member {pattern!r}. {hint}")
            keys += found
        named[group] = list(dict.fromkeys(keys))
    return named
