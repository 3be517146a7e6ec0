"""The base class of the analyses, and the job that runs one in resumable slices.

An analysis is a deterministic function whose expensive work is divided into *parts*, such as one
root search or one trajectory. A `Journal` records the result of each finished part, and a
checkpoint holds those results. Each slice of a job calls the function from the top: recorded parts
return at once, and new parts run until the slice ends. A cancelled part is discarded.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from threadpoolctl import ThreadpoolController

from fastar.engines.flow.averaging.selection import choose_averaging
from fastar.engines.flow.problem import TheoryJob
from fastar.errors import RuleError
from fastar.model import Model
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag, Cancelled
from fastar.problem import FILL_VALUES, Arrays, ResultField

ADVANCE_SECONDS = 0.1  # of one call that advances a trajectory within a part
_MAX_REPLAY_FRACTION = 0.05  # a slice is lengthened until replay takes less of its time
_PARTS_PER_LATER_REPEAT = 4  # for the progress bar; such a repeat starts from the first's results


_get_blas_controller = cache(ThreadpoolController)
_blas_lock, _blas_limit = threading.Lock(), ExitStack()
_blas_users: list[None] = []  # one item per thread inside `_limit_blas_threads`


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to the calling thread: on small matrices its own threads only busy-wait.

    The limit is process-wide, so the first thread to enter sets it and the last to exit removes it.
    """
    with _blas_lock:
        if not _blas_users:
            _blas_limit.enter_context(_get_blas_controller().limit(limits=1, user_api="blas"))
        _blas_users.append(None)
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users.pop()
            if not _blas_users:
                _blas_limit.close()


class Journal:
    """The results of the finished parts of an analysis, in the order in which it requests them."""

    def __init__(self) -> None:
        self.entries: list[Floats] = []
        self.cancellation = CancellationFlag.create()
        self._theory_job: TheoryJob | None = None
        self.start_slice(math.inf, 1)

    def start_slice(self, seconds: float, threads: int) -> None:
        """Rewind to the first entry, and allow new parts to start for `seconds`, on `threads`."""
        self.threads, self._slice_seconds, self._slice_start = threads, seconds, time.perf_counter()
        self._index = 0
        self._deadline: float | None = None

    def run_part(
        self,
        compute: Callable[[], ArrayLike],
        label: ArrayLike = (),
        continues_previous: bool = False,
    ) -> Floats:
        """Return the result of `compute` as a flat array, from the next entry if there is one.

        An entry with another `label` is dropped, with all later ones: on another CPU, a search may
        take another path. Raise `Cancelled` if the job is interrupted, or if the slice has ended.
        The first new part of a slice always runs, and so does one that `continues_previous`, that
        is, reuses what the previous part has left in memory.
        """
        self.cancellation.raise_if_set()
        entries, label = self.entries, np.ravel(label)
        if self._index < len(entries) and not np.array_equal(
            entries[self._index][: len(label)], label
        ):
            del entries[self._index :]
        if self._index == len(entries):
            now = time.perf_counter()
            if self._deadline is None:
                replay_seconds = now - self._slice_start
                self._deadline = now + max(
                    self._slice_seconds, replay_seconds / _MAX_REPLAY_FRACTION
                )
            elif now > self._deadline and not continues_previous:
                raise Cancelled
            entries.append(np.append(label, np.array(compute(), float)))
        self._index += 1
        return entries[self._index - 1][len(label) :]

    def finish_job(self, job: TheoryJob) -> Arrays:
        """Run `job` to its end within a part, and return its result. `interrupt` reaches it too."""
        self._theory_job = job
        while job.progress < 1:
            self.cancellation.raise_if_set()
            job.advance(ADVANCE_SECONDS, self.threads)
        return job.get_result()

    def interrupt(self) -> None:
        """Make the part in progress, and every later one, raise `Cancelled`."""
        self.cancellation.set()
        if self._theory_job:
            self._theory_job.interrupt()


class Analysis:
    """A `Problem` that is solved by one deterministic function, `solve`.

    A sampled flow is analysed once per repeat, each with its own samples. The spread of the repeats
    gives the error. `table` is the spec's table name, for error messages.
    """

    replica_count = replica_granularity = 1
    # The typical number of journal entries of the first repeat, for the progress bar.
    expected_part_count = 1
    default_sample_count = 2**15  # per repeat

    def __init__(
        self, model: Model, method: str, samples: int | None, seed: int, table: str
    ) -> None:
        self.model, self.seed, self.table = model, seed, table
        averaging = choose_averaging(model, method, samples, seed, table)
        self.averaging = averaging.split_samples(samples, self.default_sample_count)
        self.method, self.repeat_count = self.averaging.name, self.averaging.repeat_count

    def get_axes(self) -> dict[str, NDArray[Any]]:
        return {}

    def get_fields(self) -> dict[str, ResultField]:
        raise NotImplementedError

    def solve(self, journal: Journal) -> Arrays:
        """Return the result. All expensive work must go through `journal.run_part`."""
        raise NotImplementedError

    def create_job(self, replicas: range) -> AnalysisJob:
        return AnalysisJob(self)

    def create_empty_result(self, status: str) -> Arrays:
        """Return a result with `status`, and the fill value in every other dataset."""
        axes, result = self.get_axes(), {}
        for name, field in self.get_fields().items():
            shape = [len(axes[axis]) for axis in field.axes]
            result[name] = np.full(shape, FILL_VALUES[field.dtype])
        return result | {"status": np.array(status)}


class AnalysisJob:
    """A `Job` that calls `Analysis.solve` once per slice, until a call returns."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._journal = analysis, Journal()
        self._result: Arrays = {}
        self._failure: str | None = None

    @property
    def progress(self) -> float:
        expected = self._analysis.expected_part_count + _PARTS_PER_LATER_REPEAT * (
            self._analysis.repeat_count - 1
        )
        return 1.0 if self._result else min(len(self._journal.entries) / expected, 0.99)

    @_limit_blas_threads()
    def advance(self, seconds: float, threads: int) -> None:
        """Run new parts for about `seconds`, and at least one, unless the job is interrupted."""
        self._journal.start_slice(seconds, threads)
        try:
            with suppress(Cancelled):
                self._result = self._analysis.solve(self._journal)
        except RuleError as error:
            self._result, self._failure = self._analysis.create_empty_result("failed"), str(error)

    def interrupt(self) -> None:
        """Make `advance` discard the part in progress and return. Any thread may call this."""
        self._journal.interrupt()

    def save_state(self) -> Arrays:
        entries = self._journal.entries
        sizes = np.array([len(entry) for entry in entries], np.int64)
        return {"numbers": np.concatenate([np.zeros(0), *entries]), "sizes": sizes}

    def restore_state(self, saved: Arrays) -> None:
        self._journal.entries = np.split(saved["numbers"], np.cumsum(saved["sizes"]))[:-1]

    def get_result(self) -> Arrays:
        return self._result

    def get_failure_message(self) -> str | None:
        return self._failure
