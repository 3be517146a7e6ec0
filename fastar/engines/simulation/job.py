"""A running simulation of a range of replicas, and the end states from which it can be extended."""

from typing import Any

import numpy as np

from fastar.engines.batch_size import BatchSizeEstimator
from fastar.engines.simulation.engine import SimulationEngine
from fastar.engines.simulation.experiment import create_initial_students
from fastar.engines.simulation.kernel_config import WorkAssignment
from fastar.engines.simulation.metrics import MetricSeries
from fastar.engines.simulation.records import Records
from fastar.engines.status import FAILED, OK, get_status_names
from fastar.model.state.datasets import compute_state_datasets
from fastar.numerics.arrays import Integers
from fastar.numerics.jit.compilation import precompile_kernel
from fastar.numerics.jit.memory import round_up
from fastar.numerics.jit.parallel import use_thread_team
from fastar.problem import Arrays, restore_arrays

_COST_SAFETY_FACTOR = 4  # on the first cost estimate, since a user's rule may be slower


class SimulationJob:
    """A `WarmStartJob` that alternates between the engine's kernel and measuring its records."""

    def __init__(
        self, engine: SimulationEngine, replicas: range, end_states: Integers | None = None
    ) -> None:
        """Start `replicas` at α = 0, or at the `end_states` of a run with an earlier end."""
        experiment, model = engine.experiment, engine.model
        self._engine, self._experiment, self._replica_count = engine, experiment, len(replicas)
        self._config = config = engine.create_config(replicas.start)
        padded_replicas = range(
            replicas.start, replicas.start + round_up(len(replicas), engine.replicas_per_unit)
        )
        self._units = engine.create_units(
            config, create_initial_students(experiment, padded_replicas)
        )
        unit_count = len(padded_replicas) // engine.replicas_per_unit
        self._records = Records.allocate(
            model, unit_count, len(padded_replicas), len(config.record_bags)
        )
        if end_states is not None:
            _unpack_end_states(end_states, engine, self._units, self._records)
        self._series = {
            name: MetricSeries(metric, config, self._records, replicas)
            for name, metric in experiment.metrics.items()
        }
        # The total work of one unit, where learning one bag counts as 1.
        self._bags_per_unit = engine.count_total_work(config, self._units) // model.L + 1
        self._batch_sizes = BatchSizeEstimator(_COST_SAFETY_FACTOR * engine.seconds_per_bag)

    @property
    def progress(self) -> float:
        if not len(self._find_unfinished_units()) and not self._has_backlog():
            return 1.0
        work_done, seconds_per_bag = self._records.work_done, self._engine.seconds_per_bag
        done_seconds = work_done.sum(dtype=float) / self._config.rule.L * seconds_per_bag
        done_seconds += sum(series.completed_seconds for series in self._series.values())
        total_seconds = len(work_done) * self._bags_per_unit * seconds_per_bag
        total_seconds += self._replica_count * self._experiment.measurement_seconds
        return min(float(done_seconds / total_seconds), 0.999)

    def compile(self) -> None:
        """Compile the kernels for learning, measuring and building the result."""
        empty_assignment = WorkAssignment(np.zeros(0, np.int64), 0)
        precompile_kernel(*self._build_kernel_call(empty_assignment, 1))
        for series in self._series.values():
            series.measure_backlog(1)
        self.get_result()

    def advance(self, seconds: float, threads: int) -> None:
        if not self._has_backlog():
            self._run_kernel(seconds, threads)
        for series in self._series.values():
            series.advance(seconds)

    def interrupt(self) -> None:
        """Make this and every later `advance` return soon. Any thread may call it."""
        self._config.cancellation.set()

    def _find_unfinished_units(self) -> Integers:
        return np.flatnonzero(self._records.next_record < len(self._config.record_bags))

    def _has_backlog(self) -> bool:
        return any(series.backlog.any() for series in self._series.values())

    def _run_kernel(self, seconds: float, thread_count: int) -> None:
        """Learn for about `seconds`, on the units with the least work done.

        Each thread completes as many units as fit in the time, or else advances part of one.
        """
        unfinished = self._find_unfinished_units()
        unfinished = unfinished[self._records.work_done[unfinished].argsort(kind="stable")]
        with (
            use_thread_team(min(thread_count, len(unfinished))) as team_size,
            self._batch_sizes.time_batch(seconds) as bags_per_thread,
        ):
            selected = unfinished[: team_size * max(bags_per_thread // self._bags_per_unit, 1)]
            bag_budget = round_up(
                min(bags_per_thread, self._bags_per_unit), self._config.bags_per_batch
            )
            kernel, *arguments = self._build_kernel_call(
                WorkAssignment(selected, bag_budget), team_size
            )
            kernel(*arguments)

    def _build_kernel_call(self, assignment: WorkAssignment, thread_count: int) -> tuple[Any, ...]:
        scratch = self._engine.allocate_scratch(self._config, self._units, thread_count)
        return self._engine.build_kernel_call(
            self._config, self._units, self._records, assignment, scratch
        )

    def save_state(self) -> Arrays:
        units = self._engine.get_checkpoint_arrays(self._config, self._units)
        return units | self._get_record_arrays(int(self._records.record_count.max()))

    def restore_state(self, saved: Arrays) -> None:
        restore_arrays(
            self._units._asdict() | self._get_record_arrays(len(self._config.record_bags)), saved
        )

    def _get_record_arrays(self, record_count: int) -> Arrays:
        """Return the arrays of the records and metrics, with the first `record_count` states."""
        return self._records.get_checkpoint_arrays(self._replica_count, record_count) | {
            f"{metric_name}.{name}": array
            for metric_name, series in self._series.items()
            for name, array in series.get_checkpoint_arrays().items()
        }

    def get_result(self) -> Arrays:
        model, status = self._experiment.model, self._get_final_status()[0]
        students = self._records.states.select(np.s_[: self._replica_count]).to_students(model)
        return {
            **compute_state_datasets(
                model, students, self._engine.get_tracked_teachers(self._units)
            ),
            **self._get_metrics(),
            "patterns": self._config.record_bags * model.L,
            "status": get_status_names(status),
            **self._engine.get_extra_datasets(self._config, self._units, status),
        }

    def get_end_states(self) -> Integers:
        states = _pack_end_states(self._engine, self._units, self._records)[: self._replica_count]
        # A failed replica advances with the rest of its unit, so its state would depend on them.
        states[self._records.status[: self._replica_count] != OK] = 0
        return states

    def get_failure_message(self) -> str | None:
        experiment = self._experiment
        model = self._engine.model
        status, failure_bag = self._get_final_status()
        for replica in np.flatnonzero(status == FAILED).tolist():
            bound, state = experiment.bound, experiment.start.state
            if record_count := self._records.record_count[replica]:
                state = self._records.states.select((replica, record_count - 1))
            for name, observable in bound.observables.items():
                if not np.isfinite(self._series[name].values[replica, :record_count]).all():
                    bound = observable
            alpha = failure_bag[replica] * model.L / experiment.N
            return bound.explain_failure(state.to_students(model), alpha)
        return None

    def _get_metrics(self) -> Arrays:
        values = {name: series.values for name, series in self._series.items()}
        return values | self._engine.get_kernel_errors(self._units)

    def _get_final_status(self) -> tuple[Integers, Integers]:
        """Return each replica's status, and the bag at which it failed or diverged.

        A replica with a non-finite metric at any of its records has failed.
        """
        records = self._records
        record_bags = self._config.record_bags
        unpadded = slice(self._replica_count)
        status = records.status[unpadded].copy()
        failure_bag = records.failure_bag[unpadded].astype(record_bags.dtype)
        is_recorded = np.arange(len(record_bags)) < records.record_count[unpadded, None]
        replica, record = np.nonzero(is_recorded & ~np.isfinite(sum(self._get_metrics().values())))
        status[replica], failure_bag[replica] = FAILED, record_bags[record]
        return status, failure_bag


def _pack_end_states(engine: SimulationEngine, units: Any, records: Records) -> Integers:
    """Return int64[replica, word]: the number of bags learned, then `engine.end_state_fields`."""
    bags = records.bags_learned[:, None, None].repeat(engine.replicas_per_unit, axis=1)
    states = np.concatenate([bags, *_view_end_state_words(engine, units, records)], axis=2)
    return states.reshape(-1, states.shape[2])


def _unpack_end_states(
    states: Integers, engine: SimulationEngine, units: Any, records: Records
) -> None:
    """Write `states` from `_pack_end_states` into `units` and `records`.

    The padding lanes of the last unit get copies of the last replica.
    """
    unit_count = len(records.bags_learned)
    padded = np.pad(
        states, ((0, unit_count * engine.replicas_per_unit - len(states)), (0, 0)), "edge"
    )
    remaining = padded.reshape(unit_count, engine.replicas_per_unit, -1)
    records.bags_learned[:], remaining = remaining[:, 0, 0], remaining[..., 1:]
    records.work_done[:] = records.bags_learned * engine.model.L
    for words in _view_end_state_words(engine, units, records):
        words[:], remaining = np.split(remaining, [words.shape[2]], axis=2)


def _view_end_state_words(engine: SimulationEngine, units: Any, records: Records) -> list[Integers]:
    """Return int64 views [unit, replica, word] of the end-state arrays [unit, ..., replica]."""
    unit_count = len(records.bags_learned)
    arrays = (getattr(units, name).view(np.int64) for name in engine.end_state_fields)
    unit_size = engine.replicas_per_unit
    return [array.reshape(unit_count, array[0].size // unit_size, unit_size).mT for array in arrays]
