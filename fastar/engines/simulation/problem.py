"""The `Problem` of the table `[simulation]`, and the choice of its engine."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastar.engines.simulation.engine import SimulationEngine
from fastar.engines.simulation.experiment import Experiment, check_input_dimension
from fastar.engines.simulation.job import SimulationJob
from fastar.engines.simulation.overlap_space import OverlapSpace
from fastar.engines.simulation.weight_space import WeightSpace
from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.state import Start
from fastar.model.state.coordinates import count_coordinates
from fastar.model.state.datasets import declare_state_datasets, get_state_axes
from fastar.numerics.arrays import Floats, Integers
from fastar.problem import Arrays, CostEstimate, ResultField

ENGINES: dict[str, type[SimulationEngine]] = {
    engine.name: engine for engine in (OverlapSpace, WeightSpace)
}
MAX_PATTERNS = 1e18
# The method "auto" must not depend on the number of replicas, or a replica's numbers would. It
# selects overlap space if a whole pack costs at most this many times one replica in weight space.
_MAX_OVERLAP_COST_RATIO = 1.5
_MIN_AUTO_OVERLAP_N = 32  # below this, a single replica would spend most of its time on idle lanes


class Simulation:
    """A `WarmStartProblem` that simulates `replicas` independent runs, recorded at each `alpha`.

    The parameters from `N` to `save_weights` are the keys of `[simulation]`.
    """

    def __init__(
        self,
        model: Model,
        start: Start,
        alpha: Floats,
        N: int,
        replicas: int = 1,
        method: str = "auto",
        inputs: str = "gaussian",
        test_patterns: int = 0,
        save_weights: bool = False,
        seed: int = 0,
    ) -> None:
        self.model, self.alpha, self.replica_count = model, np.array(alpha, float), replicas
        self._teacher_count = model.teachers.count_vectors()
        check_input_dimension(model, N)
        record_bags = self._convert_bag_counts(np.floor(self.alpha * N / model.L + 0.5), N)
        self.experiment = Experiment(
            model, start, N, record_bags, seed, inputs == "binary", test_patterns, save_weights
        )
        self.engine = self._choose_engine(method)
        self.method, self.replica_granularity = self.engine.name, self.engine.replicas_per_unit

    def _convert_bag_counts(self, bag_counts: Floats, N: int) -> NDArray[Any]:
        """Return `bag_counts` as integers. Raise `SpecError` above `MAX_PATTERNS` patterns."""
        if (end := self.alpha[-1]) * N > MAX_PATTERNS:
            raise SpecError(
                f"simulation.end: α = {end:g} at N = {N} is more than {MAX_PATTERNS:g} patterns; "
                "end the simulation earlier, or use the method 'diffusion'"
            )
        return bag_counts.astype(np.int64)

    def _choose_engine(self, method: str) -> SimulationEngine:
        experiment = self.experiment
        if method != "auto":
            return require_supported(ENGINES[method](experiment))
        overlap_space, weight_space = OverlapSpace(experiment), WeightSpace(experiment)
        is_cheap = (
            overlap_space.seconds_per_bag <= _MAX_OVERLAP_COST_RATIO * weight_space.seconds_per_bag
        )
        if (
            is_cheap
            and experiment.N >= _MIN_AUTO_OVERLAP_N
            and not overlap_space.get_unsupported_reason()
        ):
            return overlap_space
        return weight_space

    def get_axes(self) -> Arrays:
        axes = {"replica": np.arange(self.replica_count), "alpha": self.alpha}
        axes |= get_state_axes(self.model)
        if self.experiment.save_weights:
            axes["student"] = np.arange(self.model.K)
            axes["teacher"] = np.arange(self._teacher_count)
            axes["input"] = np.arange(self.experiment.N)
        return axes

    def get_fields(self) -> dict[str, ResultField]:
        fields = dict.fromkeys(
            ("eps_g", *self.model.rule.observables), ResultField(("replica", "alpha"))
        )
        fields |= declare_state_datasets(self.model, "replica", "alpha")
        pattern_dtype = float if self.experiment.record_bags.dtype == float else int
        fields |= {
            "patterns": ResultField(("alpha",), pattern_dtype),
            "status": ResultField(("replica",), str),
        }
        if self.experiment.test_patterns:
            fields["eps_test"] = fields["eps_g"]
        if self.experiment.save_weights:
            fields["J"] = ResultField(("replica", "student", "input"))
            fields["B"] = ResultField(("replica", "teacher", "input"))
        return fields

    def estimate_cost(self) -> CostEstimate:
        engine, unit_count = self.engine, math.ceil(self.replica_count / self.replica_granularity)
        seconds_per_unit = engine.bag_count * engine.seconds_per_bag + engine.overhead_seconds
        model, metric_count = self.model, 1 + len(self.model.rule.observables)
        state_size = (
            model.data.block_count * model.K * count_coordinates(model) + model.variable_count
        )
        record_bytes = 48 * len(self.alpha) * (state_size + metric_count)
        return CostEstimate(
            float(unit_count * seconds_per_unit + 5e-4),
            engine.bytes_per_replica + record_bytes,
            unit_count,
        )

    def compile_kernels(self) -> None:
        experiment = self.experiment
        purpose = (
            self.method,
            experiment.has_binary_inputs,
            experiment.test_patterns > 0,
            experiment.has_optional_features,
        )
        for bound in (experiment.bound, *experiment.bound.observables.values()):
            bound.prepare_once(purpose, lambda: self.create_job(range(0)).compile())

    def create_job(self, replicas: range) -> SimulationJob:
        return SimulationJob(self.engine, replicas)

    @property
    def end_state_word_count(self) -> int:
        return self.engine.max_end_state_words + 1 if self.engine.end_state_fields else 0

    def create_warm_start_job(
        self, replicas: range, skipped: int, states: Integers
    ) -> SimulationJob:
        remaining = replace(self.experiment, record_bags=self.experiment.record_bags[skipped:])
        return SimulationJob(type(self.engine)(remaining), replicas, states)


def require_supported[E: SimulationEngine](engine: E) -> E:
    """Return `engine`. Raise `SpecError` if it cannot run its experiment."""
    if reason := engine.get_unsupported_reason():
        raise SpecError(f"simulation.method: {reason}, not {engine.name!r}")
    return engine
