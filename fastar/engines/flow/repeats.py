"""The repeats of a flow: solves them, combines them, and chooses their sample count."""

import math
import time
from typing import NamedTuple

import numpy as np

from fastar.compiler.tiles import propagate_nan
from fastar.engines.batch_size import BatchSizeEstimator
from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.observables import (
    compute_observable_error_bound,
    compute_standard_error,
    estimate_measurement_seconds,
    measure_observable,
)
from fastar.engines.flow.trajectory import Trajectory
from fastar.engines.status import FAILED
from fastar.model.state import Start, Students
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag
from fastar.problem import Arrays

# An error bound below this multiple of `rtol` is within the solver's own error, and reported as 0.
_NEGLIGIBLE_RTOL_MULTIPLE = 100
# If the repeats' ε_g or states have a larger relative scatter, sampling noise decides the solution.
_MAX_SCATTER = 0.25

INITIAL_SAMPLE_COUNT = 2**13  # bags for each repeat
# Each target is the largest relative standard error of ε_g, with its budget: seconds on the
# reference CPU, or a number of bags if that is more. The first target gets only one attempt.
_ERROR_TARGETS = ((5e-4, 2.0, 5e7), (2e-2, 20.0, 5e8))
_MIN_DENSE_OUTPUTS = 50  # see `_compute_max_scatter`
_CONVERGENCE_ORDER = 0.75  # the error falls about as this power of the sample count


class Repeat:
    """The trajectory of repeat `index`, with ε_g and the observables at its outputs `alpha`."""

    def __init__(
        self,
        averaging: Averaging,
        start: Start,
        alpha: Floats,
        rtol: float,
        index: int,
        cancellation: CancellationFlag,
    ) -> None:
        self._averaging, self._alpha, self._rtol, self._index = averaging, alpha, rtol, index
        self._cancellation = cancellation
        self.trajectory = Trajectory(
            averaging, start, alpha, rtol, index, cancellation=cancellation
        )
        self._observables = averaging.bound, *averaging.bound.observables.values()
        # [ε_g and then each observable, value or error, output]. The error is the part that the
        # scatter of the repeats does not show.
        self.measurements = np.full((len(self._observables), 2, len(alpha)), np.nan)
        self._measured_count = np.zeros(1, np.int64)
        self._batch_size = BatchSizeEstimator(estimate_measurement_seconds(averaging))

    @property
    def progress(self) -> float:
        """The fraction of the work that is done, which is 1 only once all outputs are measured."""
        solver_progress = self.trajectory.progress
        if (
            not self.trajectory.is_running
            and self._measured_count[0] == solver_progress["output_count"]
        ):
            return 1.0
        return 0.999 * math.log1p(solver_progress["t"]) / (math.log1p(self._alpha[-1]) + 1e-9)

    @property
    def status(self) -> int:
        """The trajectory's status, or `FAILED` if a measurement is not finite."""
        return self.trajectory.status if self._find_nonfinite_measurement() is None else FAILED

    def compile(self) -> None:
        """Compile the solver and the measurements."""
        self.trajectory.compile()
        self._measure_outputs(slice(0))

    def advance(self, seconds: float, threads: int) -> None:
        """Work for about `seconds`: integrate to the end, and then measure the outputs."""
        trajectory, deadline = self.trajectory, time.perf_counter() + seconds
        while trajectory.is_running:
            trajectory.advance(seconds / 2, threads)
            if time.perf_counter() > deadline - seconds / 2:
                return
        with self._batch_size.time_batch(seconds) as output_count:
            first = self._measured_count[0]
            last = min(first + output_count, trajectory.progress["output_count"])
            self._measure_outputs(slice(first, last))
            self._measured_count[0] = last

    def _measure_outputs(self, outputs: slice) -> None:
        """Set `measurements` at `outputs`. A value below its error bound becomes 0."""
        averaging, alpha = self._averaging, self._alpha[outputs]
        students = self.trajectory.get_students(outputs)
        for bound, out in zip(self._observables, self.measurements[..., outputs], strict=True):
            value, standard_error = measure_observable(
                averaging, students, alpha, self._index, bound, self._cancellation
            )
            if bound is averaging.bound:
                error_bound = self.trajectory.error_bounds[outputs]
            else:
                error_bound = compute_observable_error_bound(averaging, students, alpha, bound)
            is_significant = error_bound > min(_NEGLIGIBLE_RTOL_MULTIPLE * self._rtol, 1e-3) * abs(
                value
            )
            out[0] = np.where(abs(value) < error_bound, 0.0, value)
            out[1] = np.where(is_significant, error_bound, propagate_nan(value)) + standard_error

    def get_checkpoint_views(self) -> Arrays:
        """Return views of the whole state. Assign to them to restore it."""
        return self.trajectory.get_checkpoint_views() | {
            "measurements": self.measurements,
            "measured_count": self._measured_count,
        }

    def find_rule_error(self) -> str | None:
        """Return the error in the rule that made this repeat fail, if there is one."""
        if (indices := self._find_nonfinite_measurement()) is not None:
            output, observable = indices
            students = self.trajectory.get_students(slice(output, output + 1)).select(0)
            return self._observables[observable].explain_failure(students, self._alpha[output])
        return self.trajectory.find_rule_error() if self.trajectory.status == FAILED else None

    def _find_nonfinite_measurement(self) -> tuple[int, int] | None:
        """Return the output and the observable of the first measurement that is not finite."""
        finite = np.isfinite(self.measurements[:, 0, : self._measured_count[0]].T)
        return None if finite.all() else divmod(int(finite.argmin()), finite.shape[1])


class RepeatSummary(NamedTuple):
    """The mean ε_g over the repeats with its error, at each output."""

    eps_g: Floats
    error: Floats
    decided_count: int  # the number of outputs before the scatter exceeds `_MAX_SCATTER`
    scatter: float  # the largest relative standard error of ε_g; inf if any output is undecided
    bias: Floats  # relative, of any mean over the repeats


def summarize_repeats(
    eps_g: Floats, error_bounds: Floats, step_errors: Floats, students: Students
) -> RepeatSummary:
    """Return the summary of `eps_g[repeat, output]`, given its `error_bounds` and the `students`.

    Noise in a rate multiplies ε_g, so the mean is geometric. The remaining bias is of second order
    in the scatter. It is added in quadrature to the relative `step_errors` and the standard error.
    """
    count, error_bound = len(eps_g), error_bounds.max(axis=0)
    if count == 1:
        return RepeatSummary(
            eps_g[0], error_bound, len(error_bound), 0.0, np.zeros(len(error_bound))
        )
    with np.errstate(all="ignore"):
        geometric = np.exp(np.log(eps_g).mean(axis=0))
        mean = np.where((eps_g > error_bounds).all(axis=0), geometric, eps_g.mean(axis=0))
        deviation = eps_g.std(axis=0, ddof=1)
        scatter = np.where(deviation > error_bound, deviation / np.abs(mean), 0.0)
        is_undecided = np.maximum(scatter, _compute_state_scatter(students)) > _MAX_SCATTER
    bias = np.hypot(scatter**2 / 2, step_errors)
    error = np.hypot(deviation / math.sqrt(count), np.abs(mean) * bias) + error_bound
    if is_undecided.any():
        return RepeatSummary(mean, error, int(is_undecided.argmax()), math.inf, bias)
    return RepeatSummary(
        mean, error, len(mean), _compute_max_scatter(scatter) / math.sqrt(count), bias
    )


def summarize_observable(
    values: Floats, error_bounds: Floats, summary: RepeatSummary
) -> tuple[Floats, Floats]:
    """Return the mean and the error of `values[repeat, output]`, with the bias of `summary`.

    An observable may have either sign, so the mean is arithmetic.
    """
    mean = values.mean(axis=0)
    error = np.hypot(compute_standard_error(values), mean * summary.bias)
    return mean, error + error_bounds.max(axis=0)


def _compute_max_scatter(scatter: Floats) -> float:
    """Return the largest `scatter`. On a dense grid, it must persist for three outputs.

    A spike comes from one step's perturbation of a stiff mode, and says little about the samples
    needed.
    """
    if len(scatter) < _MIN_DENSE_OUTPUTS:
        return float(scatter.max())
    return float(np.lib.stride_tricks.sliding_window_view(scatter, 3).min(axis=1).max())


def _compute_state_scatter(students: Students) -> Floats:
    """Return the largest relative scatter of the repeats' overlaps and variables, at each output.

    Repeats that specialise to different teachers may have equal ε_g, but the flow has only one
    solution.
    """
    J, variables, K = students.concatenate_blocks(), students.variables, students.J.shape[-2]
    along_frame, Q = Students(students.J[..., :-K], variables).concatenate_blocks(), J @ J.mT
    mean_Q = np.trace(Q, axis1=-2, axis2=-1).mean(axis=0) / K
    along_deviation, Q_deviation = (
        a.std(axis=0, ddof=1).max(axis=(-2, -1)) for a in (along_frame, Q)
    )
    # Students that have vanished count as equal.
    mean_Q = np.maximum(mean_Q, 1e-12 * np.fmax.accumulate(mean_Q))
    # A variable that stays near 0 has no scale but that of the fields.
    scale = np.fmax(np.fmax.accumulate(np.abs(variables).max(axis=0)), np.sqrt(mean_Q)[:, None] / 5)
    variable_scatter = (variables.std(axis=0, ddof=1) / scale).max(axis=-1, initial=0)
    return np.fmax(
        np.fmax(along_deviation / np.sqrt(mean_Q), Q_deviation / mean_Q / 2), variable_scatter
    )


def choose_sample_count(
    samples: int, scatter: float, average_count: float, seconds_per_bag: float
) -> int:
    """Return the bags per repeat for the next attempt, or `samples` if there is to be none.

    The last attempt used `samples` bags in each of `average_count` averages, and gave the relative
    standard error `scatter`. A new count is 2ⁿ or 3·2ⁿ.
    """
    for target_error, seconds, bag_budget in _ERROR_TARGETS[samples > INITIAL_SAMPLE_COUNT :]:
        required = samples * (scatter / target_error) ** (1 / _CONVERGENCE_ORDER)
        affordable = max(seconds / seconds_per_bag, bag_budget) / max(average_count, 1)
        if required > samples / 2 and affordable > 2 * samples:
            chosen = min(max(required, 3 * samples), affordable)
            power = 2 ** math.floor(math.log2(chosen))
            return power if chosen < 1.5 * power else 3 * power // 2
    return samples
