"""Where caches live, and how a file is replaced without ever being seen half written."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def cache_dir(part: str) -> Path:
    """One part of the user's cache folder, which KERNELKILN_CACHE overrides. Not created here."""
    root = os.environ.get("KERNELKILN_CACHE") or platformdirs.user_cache_dir("kernelkiln")
    return Path(root).absolute() / part


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`; it replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)
