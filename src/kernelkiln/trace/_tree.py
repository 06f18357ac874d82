"""Host events nested by containment, thread by thread."""

import numpy as np

from kernelkiln.trace._arrays import Array, Spans, follow, groups


class Tree:
    """Arrays are indexed by a capture's rows. Rows that are not on the host have no relatives."""

    def __init__(self, rows: Array, thread: Array, start: Array, end: Array) -> None:
        self._start, self._end = start, end
        self.parent = np.full(len(start), -1, np.int32)
        self.by_thread: dict[int, Array] = {}
        for (key,), members in groups(thread[rows]):
            own = rows[members]
            # At equal starts the longer event is the parent, then the one written first.
            own = own[np.lexsort((-end[own], start[own]))]
            self.by_thread[key] = own
            self.parent[own] = follow(own, _enclosing(start[own], end[own]))

    def nearest(self, wanted: Array) -> Array:
        """For each row, itself or its closest ancestor that is `wanted`."""
        found = np.where(wanted, np.arange(len(wanted), dtype=np.int32), self.parent)
        active = np.flatnonzero(found >= 0)
        while len(active := active[(found[active] >= 0) & ~wanted[found[active]]]):
            found[active] = found[found[active]]
        return found

    def above(self, wanted: Array) -> Array:
        """For each row, its closest ancestor that is `wanted`, never itself."""
        return follow(self.nearest(wanted), self.parent)

    def outermost(self, wanted: Array) -> Array:
        """For each row, itself or its farthest ancestor that is `wanted`."""
        return self.nearest(wanted & (self.above(wanted) < 0))

    def timeline(self, thread: int) -> tuple[Array, Array]:
        """The instants at which a thread's innermost event changes, and that event from then on."""
        rows = self.by_thread.get(thread, np.empty(0, np.int64))
        rows = rows[self._end[rows] > self._start[rows]]
        # Reversed and first, so that at one instant children end, then parents, then others start.
        instants = np.concatenate((self._end[rows[::-1]], self._start[rows]))
        order = np.argsort(instants, kind="stable")
        return instants[order], np.concatenate((self.parent[rows[::-1]], rows))[order]

    def innermost_at(self, threads: Array, instants: Array) -> Array:
        found = np.full(len(threads), -1)
        for (thread,), members in groups(threads):
            changes, rows = self.timeline(thread)
            found[members] = follow(rows, np.searchsorted(changes, instants[members], "right") - 1)
        return found

    def blame(self, thread: int, spans: Spans) -> tuple[Array, Array]:
        """Split `spans` among a thread's innermost events: their rows, and the time of each."""
        changes, rows = self.timeline(thread)
        shares = spans.within(changes[:-1], changes[1:])
        used = shares > 0
        outside = spans.total - shares.sum()
        return np.append(rows[:-1][used], -1), np.append(shares[used], outside)


def _enclosing(start: Array, end: Array) -> Array:
    """For events in order of start, the position of the last earlier one that contains each."""
    reach = np.maximum(end, start + 1)  # an event does not contain one that starts as it ends
    found = np.arange(-1, len(start) - 1)
    active = np.arange(1, len(start))
    while len(active := active[(found[active] >= 0) & (end[found[active]] < reach[active])]):
        found[active] = found[found[active]]
    return found


def depths(parent: Array) -> Array:
    depth = (parent >= 0).astype(np.int32)
    reached = parent.copy()
    active = np.flatnonzero(reached >= 0)
    while len(active):
        depth[active] += depth[reached[active]]
        reached[active] = reached[reached[active]]
        active = active[reached[active] >= 0]
    return depth
