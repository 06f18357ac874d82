"""Rewrites one JSON value, as profilers really write it, into strict JSON."""

import json
import re
from collections import Counter

from kernelkiln.trace._reader._source import MAX_NESTING

_SPACE = re.compile(rb"[\s,]*")
_COLON = re.compile(rb"\s*:\s*")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_BARE = re.compile(rb"[^,\]}]*")
_LITERAL = re.compile(rb"true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE](?:-\d+|\+?\d\d?))?")
_CONTROL = re.compile(r"[\x00-\x1f]")
# An unescaped quote is told from the closing one by what follows it.
_CLOSING = {
    b"}": re.compile(rb'"(?=\s*(?:,\s*"[^"\n]{0,256}"\s*:|,?\s*\}\s*(?:[,\]}{]|\Z)))'),
    b"]": re.compile(rb'"(?=\s*[,\]])'),
}
_LOOKAHEAD = 512


class IncompleteError(Exception):
    """The text ends before the value does."""


class BeyondRepairError(Exception):
    """The text has no reading as JSON."""


class TooDeepError(Exception):
    """The value nests beyond MAX_NESTING."""


class Repairer:
    """Reads values out of `text`. Unless `final`, more text follows it."""

    def __init__(self, text: bytes, final: bool) -> None:
        self._text = text
        self._final = final
        self._at = 0
        self._repairs: Counter[str] = Counter()

    def container(self, start: int) -> tuple[bytes, int, Counter[str]]:
        """The strict form of the object or array at `start`, its end, and the repairs made."""
        self._at, self._repairs = start, Counter()
        return self._container(1), self._at, self._repairs

    def _next(self) -> bytes:
        if self._at >= len(self._text):
            raise IncompleteError
        return self._text[self._at : self._at + 1]

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        found = pattern.match(self._text, self._at)
        if found is None:
            raise IncompleteError if self._near_end(self._at) else BeyondRepairError
        self._at = found.end()
        return found[0]

    def _near_end(self, position: int) -> bool:
        return position + (1 if self._final else _LOOKAHEAD) > len(self._text)

    def _container(self, depth: int) -> bytes:
        if depth > MAX_NESTING:
            raise TooDeepError
        opening = self._next()
        closing = b"}" if opening == b"{" else b"]"
        self._at += 1
        items: list[bytes] = []
        while True:
            self._take(_SPACE)
            if self._next() == closing:
                self._at += 1
                return opening + b",".join(items) + closing
            key = self._key() if closing == b"}" else b""
            items.append(key + self._value(closing, depth))

    def _key(self) -> bytes:
        if self._next() == b'"' and not _STRING.match(self._text, self._at):
            raise IncompleteError
        quoted = self._take(_STRING)
        self._take(_COLON)
        return self._strict_string(quoted[1:-1]) + b":"

    def _value(self, closing: bytes, depth: int) -> bytes:
        first = self._next()
        if first in b"{[":
            return self._container(depth + 1)
        if first == b'"':
            return self._string(closing)
        if first == b"}" and closing == b"]":
            raise BeyondRepairError
        bare = self._take(_BARE).strip()
        if _LITERAL.fullmatch(bare):
            return bare
        self._repairs["value"] += 1
        return b"null"

    def _string(self, closing: bytes) -> bytes:
        start = self._at
        strict = _STRING.match(self._text, start)
        if not self._final and (strict is None or self._near_end(strict.end())):
            raise IncompleteError
        end = strict and _CLOSING[closing].match(self._text, strict.end() - 1)
        end = end or _CLOSING[closing].search(self._text, start + 1)
        if end is None:
            raise IncompleteError
        self._at = end.end()
        return self._strict_string(self._text[start + 1 : end.start()])

    def _strict_string(self, content: bytes) -> bytes:
        text = content.decode(errors="replace")
        if text.encode() != content:
            self._repairs["utf8"] += 1
        if _CONTROL.search(text):
            self._repairs["control"] += 1
        try:
            text = json.loads(f'"{text}"', strict=False)
        except ValueError:
            # The writer escaped nothing here, so even the \t of C:\temp is meant literally.
            self._repairs["escape"] += 1
        strict = json.dumps(text, ensure_ascii=False)
        encoded = strict.encode(errors="replace")
        if encoded.decode() != strict:
            self._repairs["utf8"] += 1
        return encoded
