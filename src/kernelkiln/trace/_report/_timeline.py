"""A capture's events for the page's timeline, thinned so that any trace makes a small page."""

from collections.abc import Iterator

import numpy as np

from kernelkiln.trace._analyses._memory import amount
from kernelkiln.trace._arrays import Array, Interner, groups
from kernelkiln.trace._capture import Capture
from kernelkiln.trace._kinds import STEP, Kind, Work, short_name
from kernelkiln.trace._result import Row, Tables

_MOST_LANES = 48
_MOST_NAMES = 3000
_NAME_LENGTH = 120
_HOST, _MARK = len(Work), len(Work) + 1  # colours, after those of the types of work


def timeline(capture: Capture, slices: int, files: frozenset[str]) -> Tables:
    if capture.label["file"] not in files:
        return {}
    lanes = list(_lanes(capture))
    kept = sorted(range(len(lanes)), key=lambda at: -len(lanes[at][1]))[:_MOST_LANES]
    names, drawn, left = Interner(), {}, slices
    # Small lanes first, so that what they do not need goes to the large ones.
    for waiting, at in zip(range(len(kept), 0, -1), reversed(kept), strict=True):
        title, rows, colours = lanes[at]
        drawn[at] = {"title": title} | _thinned(capture, rows, colours, left // waiting, names)
        left -= len(drawn[at]["gap"])
    first, last = capture.extent
    base = int(np.nan_to_num(amount(capture.metadata.get("baseTimeNanoseconds"))))
    texts = [short_name(capture.names[name])[:_NAME_LENGTH] for name in names]
    own = {"origin": first + base, "length": last - first, "names": texts}
    notes = []
    if len(lanes) > len(kept):
        notes.append(f"the timeline shows the {_MOST_LANES} busiest of {len(lanes)} lanes")
    lanes_drawn = [drawn[at] for at in sorted(drawn)]
    return {"timelines": [capture.label | own | {"lanes": lanes_drawn}], "notes": notes}


def _lanes(capture: Capture) -> Iterator[tuple[str, Array, Array]]:
    def lane(title: str, rows: Array, colour: int) -> Iterator[tuple[str, Array, Array]]:
        if len(rows):
            rows = rows[np.argsort(capture.start[rows], kind="stable")]
            yield title, rows, np.full(len(rows), colour)

    yield from lane("steps", capture.in_window(capture.steps[0]), _MARK)
    annotated = (capture.kind == Kind.ANNOTATION) & ~capture.is_named(STEP)
    marks = capture.select(Kind.ANNOTATION)
    marks = marks[capture.tree.outermost(annotated)[marks] == marks]
    calls = capture.select(Kind.OPERATOR, Kind.RUNTIME)
    calls = calls[
        capture.tree.outermost(capture.is_kind(Kind.OPERATOR, Kind.RUNTIME))[calls] == calls
    ]
    for title, rows, colour in (("annotations", marks, _MARK), ("host", calls, _HOST)):
        for (thread,), at in groups(capture.thread[rows]):
            yield from lane(f"{title} {capture.threads[thread][1]}", rows[at], colour)
    activity = capture.activity
    for label, at in capture.each_stream() if len(activity.row) else ():
        yield (
            f"device {label['device']} stream {label['stream']}",
            activity.row[at],
            activity.work[at],
        )


def _thinned(capture: Capture, rows: Array, colours: Array, most: int, names: Interner) -> Row:
    """Columns of slices. Where there are too many, runs of short ones become one slice each."""
    start, end = capture.start[rows] - capture.extent[0], capture.end[rows] - capture.extent[0]
    length = end - start
    opens = np.ones(len(rows), bool)
    grain = max(1, int(end.max() - start[0]) // max(1, 16 * most))
    while opens.sum() > max(most, 1):
        long = length >= grain
        opens[1:] = (start[1:] // grain != start[:-1] // grain) | long[1:] | long[:-1]
        grain += grain // 2 + 1
    first = np.flatnonzero(opens)
    # A merged slice is named and coloured after its longest event.
    longest = np.lexsort((-length, np.cumsum(opens)))[first]
    shown = [
        names[name] if name in names or len(names) < _MOST_NAMES else -1
        for name in capture.name[rows[longest]].tolist()
    ]
    spans = np.maximum.reduceat(end, first) - start[first]
    busy = np.add.reduceat(length, first) / np.maximum(spans, 1)
    return {
        "gap": np.diff(start[first], prepend=0).tolist(),
        "length": spans.tolist(),
        "name": shown,
        "colour": colours[longest].tolist(),
        "count": np.diff(first, append=len(rows)).tolist(),
        "tenths_busy": np.ceil(10 * busy).clip(1, 10).astype(int).tolist(),
    }
