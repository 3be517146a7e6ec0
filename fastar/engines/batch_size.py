"""Size kernel calls to fit a time slice, since a signal is handled only between calls."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MIN_SECONDS_PER_UNIT = 1e-10  # the clock may report 0, and the estimate is a divisor
_MAX_UNIT_COUNT = 2**62  # fits a kernel's int64


class BatchSizeEstimator:
    """Estimates the time per unit of work from the last batch, starting at `seconds_per_unit`."""

    def __init__(self, seconds_per_unit: float) -> None:
        self._seconds_per_unit = seconds_per_unit

    @contextmanager
    def time_batch(self, seconds: float) -> Iterator[int]:
        """Yield the number of units, at least 1, that take about `seconds`, and time the block."""
        unit_count, start_time = self._count_units(seconds), time.perf_counter()
        yield unit_count
        measured = (time.perf_counter() - start_time) / unit_count
        # A batch that ran out of work appears too fast, so the estimate at most halves.
        self._seconds_per_unit = max(measured, self._seconds_per_unit / 2, _MIN_SECONDS_PER_UNIT)

    def run_batch(self, seconds: float, work: Callable[[int], int]) -> None:
        """Call `work` with the number of units that take about `seconds`, and time the call.

        `work` returns the number of units that it completed.
        """
        start_time = time.perf_counter()
        completed_count = work(self._count_units(seconds))
        measured = (time.perf_counter() - start_time) / max(completed_count, 1)
        self._seconds_per_unit = max(measured, _MIN_SECONDS_PER_UNIT)

    def _count_units(self, seconds: float) -> int:
        return int(min(max(seconds / self._seconds_per_unit, 1), _MAX_UNIT_COUNT))
