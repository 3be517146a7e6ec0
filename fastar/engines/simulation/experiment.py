"""The engine-independent part of a simulation: settings, block sizes and initial students."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastar.compiler import BoundRule
from fastar.engines.simulation.metrics import Metric
from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.data import DRIFT_KEY, DataDistribution
from fastar.model.state import Start, Students
from fastar.numerics.arrays import Floats
from fastar.numerics.random.streams import StreamPurpose


@dataclass(frozen=True, eq=False)
class Experiment:
    """The model, the initial condition and the settings of `[simulation]`."""

    model: Model
    start: Start
    N: int
    # bags learned at each record; floats for the diffusion, where they may exceed int64
    record_bags: NDArray[Any]
    seed: int
    has_binary_inputs: bool
    test_patterns: int
    save_weights: bool

    @cached_property
    def bound(self) -> BoundRule:
        return BoundRule(self.model)

    @cached_property
    def has_optional_features(self) -> bool:
        """Whether the kernel needs `OptionalFeatures`."""
        model = self.model
        return (
            model.sphere
            or model.has_drift
            or not model.data.is_standard_normal
            or self.bound.shape.sets_dJ
        )

    @property
    def binary_test_count(self) -> int:
        """The ±1 test patterns per record. They need the weights, so the kernel evaluates them."""
        return self.test_patterns if self.has_binary_inputs else 0

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The errors and observables computed from the recorded states, by dataset name."""
        metrics = {"eps_g": Metric(self.bound)}
        if self.test_patterns and not self.has_binary_inputs:
            metrics["eps_test"] = Metric(self.bound, self.test_patterns)
        return metrics | {name: Metric(bound) for name, bound in self.bound.observables.items()}

    @property
    def measurement_seconds(self) -> float:
        """The estimated time to compute `metrics` at all records of one replica."""
        return len(self.record_bags) * sum(
            metric.seconds_per_record for metric in self.metrics.values()
        )


def get_block_sizes(model: Model, N: float) -> Floats:
    """Return the number of inputs in each block. Rounding cumulative shares keeps the sum `N`."""
    return _compute_block_sizes(model.data, N)


@lru_cache(maxsize=8)  # called several times for each point of a sweep
def _compute_block_sizes(data: DataDistribution, N: float) -> Floats:
    ends = np.floor(data.shares.cumsum() * N + 0.5)
    sizes = ends - np.concatenate([[0], ends[:-1]])
    sizes.setflags(write=False)
    return sizes


def find_sufficient_N(model: Model, min_block_size: int) -> int:
    """Return an N at and above which every block has at least `min_block_size` inputs."""
    N = math.ceil(min_block_size / model.data.shares.min() * (1 - 1e-14))
    return N + int(get_block_sizes(model, N).min() < min_block_size)


def check_input_dimension(model: Model, N: int) -> None:
    """Raise `SpecError` if `N` is too small for the vectors or the teacher drift of `model`."""
    teacher_axis_count, sizes = model.teachers.count_frame_axes(), get_block_sizes(model, N)
    min_block_size, subject = teacher_axis_count + model.K, "the students and teachers"
    if model.has_drift and 2 * teacher_axis_count > min_block_size:
        min_block_size, subject = 2 * teacher_axis_count, "the teachers and their drift"
    if sizes.min() < min_block_size:
        cause = f"{subject} need {min_block_size} dimensions"
        if len(sizes) > 1:
            cause += (
                f" in each block, and data.shares leaves block {sizes.argmin()} with "
                f"{sizes.min():.0f}; N = {find_sufficient_N(model, min_block_size)} is sufficient"
            )
        raise SpecError(f"simulation.N: {N} is too small: {cause}")
    schedule = model.schedules.get(DRIFT_KEY)
    if (drift := model.data.drift if schedule is None else schedule.values.max()) > N:
        raise SpecError(
            f"simulation.N: {N} is too small: with data.drift = {drift:g}, the teachers would "
            f"rotate by more than 90° per pattern; N = {math.ceil(drift)} is sufficient"
        )


def create_initial_students(experiment: Experiment, replicas: range) -> Students:
    """Return the initial students of `replicas`, with the replica as the leading axis.

    In each block, the coordinates refer to the teachers' axes, then to one axis for each student.
    """
    model, start = experiment.model, experiment.start
    K = model.K
    tracked_count = len(model.teachers.T)
    teacher_axis_count = model.teachers.count_frame_axes()
    start_J, variables = start.state.to_students(model)
    J = np.zeros((len(replicas), model.data.block_count, K, teacher_axis_count + K))
    J[..., :tracked_count], across_factors = start_J[..., :tracked_count], start_J[..., -K:]
    if start.is_random:
        _add_random_components(experiment, replicas, across_factors, J)
    else:
        J[..., -K:] = across_factors
    return Students(J, variables[None].repeat(len(replicas), axis=0))


def _add_random_components(
    experiment: Experiment, replicas: range, across_factors: Floats, J: Floats
) -> None:
    """Add `across_factors` times K independent Gaussian vectors to `J`, per replica and block."""
    model = experiment.model
    K = model.K
    teacher_axis_count = model.teachers.count_frame_axes()
    sizes = get_block_sizes(model, experiment.N)
    for replica_J, replica in zip(J, replicas, strict=True):
        key = np.random.SeedSequence(experiment.seed, spawn_key=(StreamPurpose.START, replica))
        rng = np.random.Generator(np.random.SFC64(key))
        for block_J, across_factor, size in zip(replica_J, across_factors, sizes, strict=True):
            block_J += (
                across_factor[:, :, None] * _draw_gaussian_vectors(rng, K, teacher_axis_count, size)
            ).sum(axis=1)
        if model.sphere:
            Q = np.square(replica_J).sum(axis=(0, 2))
            replica_J *= np.sqrt(experiment.start.Q.diagonal() / Q)[:, None]


def _draw_gaussian_vectors(
    rng: np.random.Generator, K: int, teacher_axis_count: int, N: float
) -> Floats:
    """Return the coordinates of `K` independent vectors in `N` dimensions with entries 𝒩(0, 1/N).

    This is the Bartlett decomposition: a vector has normal coordinates on all earlier axes, and its
    remainder defines a new axis, with a χ-distributed coordinate.
    """
    vectors = np.tril(rng.standard_normal((K, teacher_axis_count + K)), teacher_axis_count)
    k = np.arange(K)
    vectors[k, teacher_axis_count + k] = np.sqrt(rng.chisquare(N - teacher_axis_count - k))
    return vectors / np.sqrt(N)
