"""The bytes of a trace file, plain or gzip, and the limits on them."""

import gzip
import zlib
from collections import Counter
from pathlib import Path
from typing import BinaryIO

from kernelkiln.trace._errors import TraceError

MAX_EVENT_BYTES = 64 << 20
MAX_NESTING = 256
MAX_TEXT_BYTES = 256 << 30
# Real traces shrink 10 to 30 times. The ratio refuses a bomb long before MAX_TEXT_BYTES would.
MAX_EXPANSION = 250
EXPANSION_CHECKED_FROM = MAX_EVENT_BYTES


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


class Source:
    """Reads a file's text, or the bytes from `start` to `stop` of a plain file."""

    def __init__(self, path: Path, file: BinaryIO, start: int = 0, stop: int | None = None) -> None:
        self.path = path
        self.damage: Counter[str] = Counter()
        self._file = file
        self._gzip = gzip.GzipFile(fileobj=file) if is_gzip(path) else None
        self._left = MAX_TEXT_BYTES + 1 if stop is None else stop - start
        self._given = 0
        file.seek(start)

    def read(self, size: int) -> bytes:
        """Up to `size` bytes; none at the end, or where a damaged archive stops being readable."""
        size = min(size, self._left)
        data = self._file.read(size) if self._gzip is None else self._inflate(self._gzip, size)
        self._left = max(0, self._left - len(data))
        self._given += len(data)
        if self._given > MAX_TEXT_BYTES:
            raise TraceError(
                f"{self.path}: more than {MAX_TEXT_BYTES >> 30} GiB of text, which is the limit. "
                "Profile fewer steps."
            )
        return data

    def _inflate(self, archive: gzip.GzipFile, size: int) -> bytes:
        pieces = []
        try:
            # read() would throw away what it had inflated on meeting the damage; read1() cannot.
            while size > 0 and (piece := archive.read1(size)):
                pieces.append(piece)
                size -= len(piece)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damage["gzip"] = 1
            self._left = 0
        if self._given > max(EXPANSION_CHECKED_FROM, MAX_EXPANSION * self._file.tell()):
            raise TraceError(
                f"{self.path}: decompresses to more than {MAX_EXPANSION} times its size, which is "
                "the limit. If it really is a trace, gunzip it first."
            )
        return b"".join(pieces)
