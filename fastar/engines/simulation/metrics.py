"""Errors and observables of a simulation, computed from its recorded states.

They are measured in time slices of their own, outside the learning kernel, since one record may
need 10⁹ test patterns, and one bag may produce 10⁶ records.
"""

import time
from typing import NamedTuple

import numpy as np

from fastar.compiler import BoundRule
from fastar.engines.batch_size import BatchSizeEstimator
from fastar.engines.measurement.generalisation_error import (
    compute_generalisation_errors,
    estimate_error_seconds,
)
from fastar.engines.measurement.held_out_error import (
    compute_held_out_errors,
    create_held_out_progress,
    estimate_test_pattern_seconds,
)
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.simulation.records import Records
from fastar.numerics.arrays import Integers
from fastar.numerics.random.streams import StreamPurpose
from fastar.problem import Arrays

_ERROR_SAMPLE_COUNT = 2**16  # for each record of a rule that has no exact ε_g
_CHUNK_SECONDS = 0.02  # between two checks for the deadline and for cancellation
_COST_SAFETY_FACTOR = 10  # on the first cost estimate, since a user's function may be far slower


class Metric(NamedTuple):
    """The mean error of `bound` on `test_pattern_count` Gaussian patterns; its ε_g if that is 0.

    An observable is measured as the ε_g of a rule that has the observable as its error.
    """

    bound: BoundRule
    test_pattern_count: int = 0

    @property
    def work_per_record(self) -> int:
        """The work to measure one record, where one test pattern or one ε_g counts as 1."""
        return max(self.test_pattern_count, 1)

    @property
    def seconds_per_record(self) -> float:
        """The estimated time to measure one record."""
        test_seconds = self.test_pattern_count * estimate_test_pattern_seconds(self.bound.model)
        return test_seconds or estimate_error_seconds(self.bound.model, _ERROR_SAMPLE_COUNT)


class MetricSeries:
    """The values of one metric at the records of `replicas`, as `values[replica, record]`."""

    def __init__(
        self, metric: Metric, config: KernelConfig, records: Records, replicas: range
    ) -> None:
        self._metric, self._config = metric, config
        self._records, self._replicas = records, replicas
        self.values = np.full((len(replicas), len(config.record_bags)), np.nan)
        self._measured_count = np.zeros(len(replicas), np.int64)
        self._test_progress = create_held_out_progress()
        self._seconds_per_record = metric.seconds_per_record
        self._batch_sizes = BatchSizeEstimator(
            _COST_SAFETY_FACTOR * self._seconds_per_record / metric.work_per_record
        )

    @property
    def backlog(self) -> Integers:
        """Each replica's number of unmeasured records. Learning pauses while there are any."""
        return self._records.record_count[: len(self._replicas)] - self._measured_count

    @property
    def completed_seconds(self) -> float:
        """The estimated time of the measurements done so far, for reporting progress."""
        return self._seconds_per_record * (
            self._measured_count.sum()
            + self._test_progress.pattern_count[0] / self._metric.work_per_record
        )

    def advance(self, seconds: float) -> None:
        """Measure records of the backlog for about `seconds`."""
        deadline = time.perf_counter() + seconds
        while self.backlog.any():
            self._batch_sizes.run_batch(min(seconds, _CHUNK_SECONDS), self.measure_backlog)
            if time.perf_counter() > deadline or self._config.cancellation.is_set():
                break

    def measure_backlog(self, work_budget: int) -> int:
        """Measure complete records or part of one within `work_budget`; return the work done."""
        test_pattern_count = self._metric.test_pattern_count
        work_per_record = self._metric.work_per_record
        tests_done = self._test_progress.pattern_count
        remaining_work = work_per_record - int(tests_done[0])
        complete_record_count = 0 if tests_done[0] else work_budget // work_per_record
        replica, record = self._select_backlog(max(complete_record_count, 1))
        bound, config, records = self._metric.bound, self._config, self._records
        students = records.states.select((replica, record)).to_students(bound.model)
        bag_counts = config.record_bags[record]
        alpha = bag_counts * config.rule.L / config.N
        owner = self._replicas.start + replica
        if test_pattern_count:
            key = config.seed, StreamPurpose.TESTS, owner, bag_counts.view(np.int64)
            errors = compute_held_out_errors(
                bound,
                students,
                alpha,
                key,
                test_pattern_count,
                self._test_progress,
                min(work_budget, remaining_work),
            )
        else:
            shared_key = config.seed, StreamPurpose.ERROR, owner
            errors = compute_generalisation_errors(
                bound, students, alpha, shared_key, _ERROR_SAMPLE_COUNT
            )
        if not tests_done[0]:  # a view of `_test_progress`: 0 if the records are now complete
            self.values[replica, record] = errors
            np.add.at(self._measured_count, replica, 1)
        return len(replica) * min(work_budget, remaining_work)

    def _select_backlog(self, count: int) -> tuple[Integers, Integers]:
        """Return the replica indices and record indices of the first `count` unmeasured records."""
        backlog = self.backlog
        ends = backlog.cumsum()
        backlog_indices = np.arange(min(count, ends[-1] if len(ends) else 0))
        replica = ends.searchsorted(backlog_indices, side="right")
        return replica, self._measured_count[replica] + backlog_indices - (ends - backlog)[replica]

    def get_checkpoint_arrays(self) -> Arrays:
        """Return the arrays that hold the state of this series, by name."""
        arrays = {"values": self.values, "measured_count": self._measured_count}
        return arrays | self._test_progress._asdict()
