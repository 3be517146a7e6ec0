"""The deterministic part of a step, and its error estimate.

The method is the exponential Rosenbrock method `exprb43` (Hochbruck, Ostermann and Schweitzer, SIAM
Journal on Numerical Analysis 47, 2009). It is exact for a linear flow, so a step may span any
number of relaxation times, and a small deviation from a saddle grows at the correct rate.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from fastar.engines.diffusion.local_flow import (
    LocalFlow,
    compute_across_roundoff,
    compute_chart_rates,
)
from fastar.engines.diffusion.propagator import (
    Propagator,
    add_matvec,
    compute_max_norm,
    compute_phi_functions,
)
from fastar.model.schedule import get_alpha_before
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.numerics.ode.linalg import estimate_spectral_radius

# Per step, in chart coordinates. `test_large_N_limit_matches_flow` bounds the accumulated error by
# 2e-4.
_STEP_TOLERANCE = 3e-5
# The tolerance also includes this fraction of the noise's spread, which adds 1% to the variance.
_NOISE_FRACTION = 0.1
# It also includes this multiple of the squared spread, since the SDE itself has an error of order
# 1/N. Tuned.
SECOND_ORDER_FACTOR = 5.0
# Of an unstable direction in one step. At a saddle the estimated error is 0, but the noise is
# amplified by this growth, and must stay where the flow is linear. Tuned.
_MAX_LOG_GROWTH = 1.5
# The noise intensity is assumed linear in α within a step. A relative deviation at the midpoint
# changes the variance by two thirds of it (Simpson's rule minus the trapezoidal rule).
_MAX_INTENSITY_CURVATURE = 0.02
# In standard deviations. A shorter displacement is relaxation of the noise, which exceeds this once
# in 5e8 draws.
_MAX_NOISE_DEVIATIONS = 6.0

routine(get_alpha_before)


class RosenbrockStages(NamedTuple):
    """The intermediate results of one step, in chart coordinates."""

    slope: Floats  # the rates at the start
    trend: Floats  # their initial change per step, beyond the Jacobian's prediction
    u: Floats  # the latest stage, and finally the end of the step
    remainders: Floats  # the nonlinear part of the rates: midpoint, predicted end, end
    scratch: Floats  # two rows
    intensities: Floats  # of the noise, [start or midpoint or end, student]

    @classmethod
    def zeros(cls, size: int, K: int) -> Self:
        """Return zeroed stages for `size` coordinates and `K` students."""
        slope, trend, u = np.zeros((3, size))
        return cls(slope, trend, u, np.zeros((3, size)), np.zeros((2, size)), np.zeros((3, K)))


@routine
def compute_stages(
    flow: LocalFlow, propagator: Propagator, stages: RosenbrockStages, h: float, precision: float
) -> bool:
    """Set `stages.u` to the end of the step `h`; return False if a stage is infeasible.

    On success, `flow.evaluation` is at that end.
    """
    prevent_inlining()
    _, trend, u, (middle, predicted, final), scratch, intensities = stages
    phi, half, alpha = propagator.phi, propagator.half, flow.scalars[0].alpha
    end, combination = max(get_alpha_before(alpha + h), alpha), scratch[0]
    compute_phi_functions(propagator, h, flow.cancellation)
    # One finite difference along the trajectory gives the explicit dependence on α and the
    # Jacobian's error in that direction. To resolve that error, it is much longer than the
    # Jacobian's own.
    fraction = min(100 * max(precision, flow.min_difference_step), 0.05)
    trend.fill(0.0)
    _set_linear_prediction(fraction * h, phi, stages, 0.0)
    if not _compute_remainder(
        flow, propagator, stages, min(alpha + fraction * h, end), 0.0, combination
    ):
        return False
    _combine_vectors(1 / fraction, combination, 0.0, combination, trend)
    _set_linear_prediction(h / 2, half, stages, 0.5)
    if not _compute_remainder(flow, propagator, stages, min(alpha + h / 2, end), 0.5, middle):
        return False
    compute_noise_intensities(flow, intensities[1])
    _set_linear_prediction(h, phi, stages, 1.0)
    add_matvec(h, phi[1], middle, u)
    if not _compute_remainder(flow, propagator, stages, end, 1.0, predicted):
        return False
    _set_linear_prediction(h, phi, stages, 1.0)
    _combine_vectors(16.0, middle, -2.0, predicted, combination)
    add_matvec(h, phi[3], combination, u)
    _combine_vectors(-48.0, middle, 12.0, predicted, combination)
    add_matvec(h, phi[4], combination, u)
    if not _compute_remainder(flow, propagator, stages, end, 1.0, final):
        return False
    compute_noise_intensities(flow, intensities[2])
    return True


@routine
def _set_linear_prediction(
    h: float, phi: Floats, stages: RosenbrockStages, fraction: float
) -> None:
    """Set `stages.u` to the linear solution after `h`, which is this `fraction` of the step."""
    stages.u.fill(0.0)
    add_matvec(h, phi[1], stages.slope, stages.u)
    add_matvec(h * fraction, phi[2], stages.trend, stages.u)


@routine
def _compute_remainder(
    flow: LocalFlow,
    propagator: Propagator,
    stages: RosenbrockStages,
    alpha: float,
    fraction: float,
    out: Floats,
) -> bool:
    """Set `out` to the rates at `stages.u` minus their linear part; return whether they exist."""
    exists = compute_chart_rates(flow, alpha, stages.u, out)
    add_matvec(-1.0, propagator.A, stages.u, out)
    for i in range(len(out)):
        out[i] -= stages.slope[i] + fraction * stages.trend[i]
    return exists


@routine
def _combine_vectors(a: float, first: Floats, b: float, second: Floats, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = a * first[i] + b * second[i]


@routine
def compute_noise_intensities(flow: LocalFlow, out: Floats) -> None:
    """Set `out[student]` proportional to the rate at which its `across` gains variance."""
    evaluation, floor = flow.evaluation, 1e3 * compute_across_roundoff(flow.chart)
    for k in range(len(out)):
        squared_step = across = floor
        for b in range(len(evaluation.state.across)):
            squared_step += abs(evaluation.block_averages.diffusion[b, k, k])
            across += evaluation.state.across[b, k, k]
        out[k] = squared_step * across


@routine
def estimate_step_error(
    propagator: Propagator,
    stages: RosenbrockStages,
    h: float,
    precision: float,
    spread: Floats,
    is_below_one_bag: bool,
) -> float:
    """Return the error of the step `h` relative to the tolerance. It scales as h⁴.

    `spread` is that of the previous noise. The error is independent of this step's noise, so
    rejecting the step causes no bias.
    """
    prevent_inlining()
    (middle, predicted, final), phi, u = stages.remainders, propagator.phi, stages.u
    combination, error = stages.scratch[0], stages.scratch[1]
    growth = math.log(estimate_spectral_radius(phi[0], combination, error))
    error_norm = (max(growth, 0.0) / _MAX_LOG_GROWTH) ** 4
    # The embedded estimate is poor in directions that relax within the step, so φ_1 filters them
    # out. Their error is estimated from the difference between the last two remainders instead.
    _combine_vectors(-48.0, middle, 12.0, predicted, error)
    combination.fill(0.0)
    add_matvec(h, phi[4], error, combination)
    error.fill(0.0)
    add_matvec(1.0, phi[1], combination, error)
    error_norm = max(error_norm, _compute_error_norm(error, u, precision, spread))
    _combine_vectors(1.0, final, -1.0, predicted, combination)
    error.fill(0.0)
    add_matvec(h, phi[2], combination, error)
    error_norm = max(error_norm, _compute_error_norm(error, u, precision, spread))
    # While the state moves by more than its noise, the noise intensity must be nearly linear in α.
    is_moving = compute_max_norm(u) > _MAX_NOISE_DEVIATIONS * compute_max_norm(spread)
    if not is_below_one_bag and is_moving:
        at_start, at_midpoint, at_end = stages.intensities
        for k in range(len(at_start)):
            curvature = 1 - 2 * at_midpoint[k] / (at_start[k] + at_end[k])
            error_norm = max(error_norm, (curvature / _MAX_INTENSITY_CURVATURE) ** 2)
    return error_norm


@routine
def _compute_error_norm(error: Floats, u: Floats, precision: float, spread: Floats) -> float:
    """Return the largest ratio of an entry of `error` to its tolerance."""
    error_norm, max_spread = 0.0, compute_max_norm(spread)
    for i in range(len(u)):
        tolerance = (_STEP_TOLERANCE + precision) * (1 + abs(u[i])) + _NOISE_FRACTION * spread[i]
        tolerance += SECOND_ORDER_FACTOR * max_spread * (spread[i] + max_spread * abs(u[i]))
        error_norm = max(error_norm, abs(error[i]) / tolerance)
    return error_norm
