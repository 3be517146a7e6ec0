"""Measures ε_g and the observables at states of the flow, to the precision of its averages."""

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.bound_rule import make_observable_models
from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.error_bound import SAFETY_FACTOR, STATE_PRECISION
from fastar.engines.measurement.exact_error import compute_exact_errors, has_exact_error
from fastar.engines.measurement.generalisation_error import (
    compute_sampled_errors,
    estimate_error_seconds,
)
from fastar.model.state import Students
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.random.streams import StreamPurpose

_MAX_SAMPLES = 2**22  # for one value: a standard error of at most 5e-4 standard deviations
_SAMPLE_SET_COUNT = 16  # independent sets, whose scatter gives the error if the flow has no repeats


def measure_observable(
    averaging: Averaging,
    students: Students,
    alpha: Floats,
    repeat: int,
    bound: BoundRule | None = None,
    cancellation: CancellationFlag | None = None,
) -> tuple[Floats, Floats]:
    """Return the ε_g of `bound` at `students`, and its standard error within this `repeat`.

    `bound` is an observable, or by default the flow's rule. The error is 0 for a formula, and for a
    sampled flow, whose repeats show it. Raise `Cancelled` if `cancellation` is set while samples
    are drawn.
    """
    bound = bound or averaging.bound
    if has_exact_error(bound.model):
        return compute_exact_errors(bound, students, alpha), np.zeros(students.shape)
    set_count, sample_count = _count_sample_sets(averaging), _count_samples_per_set(averaging)
    keys = [(averaging.seed, StreamPurpose.FLOW_ERROR, repeat + i) for i in range(set_count)]
    values = np.array(
        [
            compute_sampled_errors(bound, students, alpha, key, sample_count, cancellation)
            for key in keys
        ]
    )
    return values.mean(axis=0), compute_standard_error(values)


def compute_standard_error(values: Floats) -> Floats:
    """Return the standard error of the mean of `values` along axis 0, or 0 for a single value."""
    return values.std(axis=0) / max(len(values) - 1, 1) ** 0.5


def compute_observable_error_bound(
    averaging: Averaging, students: Students, alpha: Floats, bound: BoundRule
) -> Floats:
    """Return a bound on the error that roundoff in `students` gives the observable `bound`.

    It is the change of the formula under a perturbation of the size that the flow does not resolve,
    times `SAFETY_FACTOR`. Without a formula it is 0.
    """
    if not has_exact_error(bound.model):
        return np.zeros(students.shape)
    J, diagonal = students.J * (1 + STATE_PRECISION), np.arange(-averaging.model.K, 0)
    unresolved = (averaging.resolution + STATE_PRECISION**2) * np.square(J).sum(axis=-1)
    J[..., diagonal, diagonal] = np.sqrt(np.square(J[..., diagonal, diagonal]) + unresolved)
    perturbed = compute_exact_errors(
        bound, Students(J, students.variables * (1 + STATE_PRECISION)), alpha
    )
    return SAFETY_FACTOR * np.abs(perturbed - compute_exact_errors(bound, students, alpha))


def estimate_measurement_seconds(averaging: Averaging) -> float:
    """Return the estimated time to measure ε_g and all observables at one state."""
    models = averaging.model, *make_observable_models(averaging.model).values()
    return sum(
        estimate_error_seconds(m, _count_samples_per_set(averaging) * _count_sample_sets(averaging))
        for m in models
    )


def _count_samples_per_set(averaging: Averaging) -> int:
    return min(2 * averaging.sample_count, _MAX_SAMPLES // _count_sample_sets(averaging))


def _count_sample_sets(averaging: Averaging) -> int:
    return 1 if averaging.is_sampled else _SAMPLE_SET_COUNT
