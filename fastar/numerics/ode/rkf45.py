"""One explicit step: Fehlberg's Runge–Kutta pair of orders 4 and 5 (NASA TR R-315, 1969).

It steps in log time, τ = ln(1 + t), in which a power law is smooth.
"""

import math

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.system import System

ORDER = 5
FOURTH_ORDER_WEIGHTS = np.array([25 / 216, 0, 1408 / 2565, 2197 / 4104, -1 / 5, 0, 0])
FIFTH_ORDER_WEIGHTS = np.array([16 / 135, 0, 6656 / 12825, 28561 / 56430, -9 / 50, 2 / 55, 0])

# The last stage is the slope at the new state: it serves the interpolant and starts the next step.
NODES = np.array([0, 1 / 4, 3 / 8, 12 / 13, 1, 1 / 2, 1])
STAGE_WEIGHTS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0],
        [1 / 4, 0, 0, 0, 0, 0, 0],
        [3 / 32, 9 / 32, 0, 0, 0, 0, 0],
        [1932 / 2197, -7200 / 2197, 7296 / 2197, 0, 0, 0, 0],
        [439 / 216, -8, 3680 / 513, -845 / 4104, 0, 0, 0],
        [-8 / 27, 2, -3544 / 2565, 1859 / 4104, -11 / 40, 0, 0],
        FIFTH_ORDER_WEIGHTS,
    ]
)
STAGE_COUNT = len(NODES)
# A relative difference between two stages of under 500 ulp is dominated by roundoff.
_MIN_STAGE_DIFFERENCE = 1e-13


def _solve_interpolant_weights() -> Floats:
    """Return the matrix whose row p − 1 weights the stages in the interpolant's term in θ^p.

    It meets the order conditions through order 4, and the value and slope at both ends of the step.
    """
    A, c, stage, power = STAGE_WEIGHTS, NODES, np.eye(STAGE_COUNT), np.eye(4)
    trees = [  # the elementary weight, order and density of each rooted tree
        (c**0, 1, 1),
        (c, 2, 2),
        (c**2, 3, 3),
        (A @ c, 3, 6),
        (c**3, 4, 4),
        (c * (A @ c), 4, 8),
        (A @ c**2, 4, 12),
        (A @ A @ c, 4, 24),
    ]
    conditions = [(np.kron(power, w), power[order - 1] / density) for w, order, density in trees]
    conditions += [
        (np.kron(np.ones(4), stage), FIFTH_ORDER_WEIGHTS),
        (np.kron(power[0], stage), stage[0]),
        (np.kron(np.arange(1, 5), stage), stage[-1]),
    ]
    left, right = (np.concatenate(side) for side in zip(*conditions, strict=True))
    weights = np.linalg.lstsq(left, right, rcond=1e-10)[0]
    assert np.allclose(A.sum(axis=1), c) and np.allclose(left @ weights, right, 0, 1e-12)
    return weights.reshape(4, -1)


_INTERPOLANT_WEIGHTS = _solve_interpolant_weights()


@inline
def add_log_time(t: float, h: float) -> float:
    """Return the time that lies `h` after `t` in τ."""
    return t + (1 + t) * math.expm1(h)


@inline
def compute_log_span(t: float, end: float) -> float:
    """Return the length in τ from `t` to `end`."""
    return math.log1p((end - t) / (1 + t))


@routine
def _combine_stages(y: Floats, h: float, weights: Floats, k: Floats, out: Floats) -> None:
    """Set `out` to y + h Σ_s weights[s] k[s]."""
    for i in range(len(y)):
        total = 0.0
        for stage in range(len(k)):
            total += weights[stage] * k[stage, i]
        out[i] = y[i] + h * total


@routine
def take_rkf45_step(
    system: System,
    t: float,
    end: float,
    y: Floats,
    slope: Floats,
    k: Floats,
    fifth_order: Floats,
    fourth_order: Floats,
) -> int:
    """Step from `y` at `t`, where dy/dt is `slope`, to `end`.

    Set the stages `k` = dy/dτ and the solutions of both orders. Return the number of stages that
    lay in the domain; the solutions are valid only if that is `STAGE_COUNT`.
    """
    h = compute_log_span(t, end)
    for i in range(len(y)):
        k[0, i] = (1 + t) * slope[i]
    for stage in range(1, STAGE_COUNT):
        _combine_stages(y, h, STAGE_WEIGHTS[stage], k[:stage], fifth_order)
        time = min(add_log_time(t, NODES[stage] * h), end)
        if not system.compute_rates(time, fifth_order, k[stage]):
            return stage
        for i in range(len(y)):
            k[stage, i] *= 1 + time
    _combine_stages(y, h, FOURTH_ORDER_WEIGHTS, k, fourth_order)
    return STAGE_COUNT


@routine
def interpolate_step(y: Floats, h: float, k: Floats, theta: float, out: Floats) -> None:
    """Set `out` to the state at the fraction `theta` of a step from `y`, to fourth order."""
    for i in range(len(y)):
        out[i] = y[i]
    for stage in range(STAGE_COUNT):
        weight = 0.0
        for power in range(len(_INTERPOLANT_WEIGHTS) - 1, -1, -1):
            weight = (weight + _INTERPOLANT_WEIGHTS[power, stage]) * theta
        for i in range(len(y)):
            out[i] += h * weight * k[stage, i]


@routine
def estimate_dominant_rate(h: float, k: Floats, y: Floats, is_relative: bool) -> float:
    """Return the modulus of the Jacobian's dominant eigenvalue in τ, after a step to `y`.

    It is |Δk| / |Δy| between stages 4 and 6, which both lie at the step's end (Hairer and Wanner,
    Solving Ordinary Differential Equations II, section IV.2). If `is_relative`, each component is
    divided by its own size.
    """
    slope_squares = state_squares = 0.0
    for i in range(k.shape[1]):
        difference = 0.0
        for stage in range(STAGE_COUNT):
            difference += h * (FIFTH_ORDER_WEIGHTS[stage] - STAGE_WEIGHTS[4, stage]) * k[stage, i]
        if abs(difference) > _MIN_STAGE_DIFFERENCE * abs(y[i]):
            unit = abs(y[i]) + abs(h * k[6, i]) + abs(difference) if is_relative else 1.0
            slope_squares += ((k[6, i] - k[4, i]) / unit) ** 2
            state_squares += (difference / unit) ** 2
    return math.sqrt(slope_squares / state_squares) if state_squares > 0 else 0.0
