"""A set of address ranges that refuses overlaps."""

from bisect import bisect_left, bisect_right

_LONGEST_RUN = 512


class DisjointRanges:
    """Keeps the starts sorted in short runs, so that no change shifts more than one run."""

    def __init__(self) -> None:
        # An empty range below every address gives each real one a predecessor.
        self._ends = {-1: -1}
        self._runs = [[-1]]
        self._run_starts = [-1]

    def add(self, start: int, end: int) -> int | None:
        """Add [start, end), which is not empty, or return the start of a range that it overlaps."""
        # The ranges are disjoint, so of those that start before `end`, the last reaches furthest.
        index = bisect_left(self._run_starts, end) - 1
        run = self._runs[index]
        position = bisect_left(run, end)
        predecessor = run[position - 1]
        if self._ends[predecessor] > start:
            return predecessor
        self._ends[start] = end
        run.insert(position, start)
        if len(run) > _LONGEST_RUN:
            self._split(index)
        return None

    def remove(self, start: int) -> None:
        del self._ends[start]
        index = bisect_right(self._run_starts, start) - 1
        run = self._runs[index]
        del run[bisect_left(run, start)]
        if run:
            self._run_starts[index] = run[0]
        else:
            del self._runs[index], self._run_starts[index]

    def _split(self, index: int) -> None:
        run = self._runs[index]
        lower, upper = run[: len(run) // 2], run[len(run) // 2 :]
        self._runs[index : index + 1] = lower, upper
        self._run_starts.insert(index + 1, upper[0])
