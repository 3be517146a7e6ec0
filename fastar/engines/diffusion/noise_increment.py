"""The noise of one step. A drawn increment is never rejected, which would bias its distribution."""

import math
from typing import NamedTuple, Self

import numpy as np

from fastar.engines.diffusion.local_flow import LocalFlow, compute_chart_rates, set_evaluation_state
from fastar.engines.diffusion.propagator import (
    Propagator,
    add_matvec,
    allocate_matrices,
    compute_max_norm,
)
from fastar.engines.diffusion.rosenbrock import RosenbrockStages
from fastar.model.state.coordinates import factorize_overlaps
from fastar.numerics.arrays import Floats, Singles, Words
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.numerics.jit.memory import allocate_aligned, round_up
from fastar.numerics.random.variates import NORMAL_CHUNK_SIZE, fill_normal

_MAX_HALVINGS = 20  # of noise that makes the state infeasible; 2⁻²⁰ of it is negligible


class NoiseIncrement(NamedTuple):
    """The Gaussian noise of one step and its covariance, in chart coordinates."""

    start_rate: Floats  # N times the noise's covariance per unit of α, at the start of the step
    end_rate: Floats  # the same at its end
    covariance: Floats  # N times the covariance of the whole step
    cholesky_factor: Floats
    normals: Singles
    spread: Floats  # the standard deviation of each coordinate
    noise: Floats
    side_rates: Floats  # the rates at the mean plus and minus the noise

    @classmethod
    def zeros(cls, size: int) -> Self:
        """Return a zeroed increment for `size` coordinates."""
        start_rate, end_rate, covariance = allocate_matrices(size, 3)
        normals = allocate_aligned((round_up(size, NORMAL_CHUNK_SIZE),), np.float32)
        vectors = np.zeros((4, size))
        cholesky_factor = np.zeros((size, size))
        return cls(
            start_rate,
            end_rate,
            covariance,
            cholesky_factor,
            normals,
            vectors[0],
            vectors[1],
            vectors[2:],
        )


@routine
def draw_noise(increment: NoiseIncrement, N: float, stream: Words) -> None:
    """Draw `increment.noise` from `stream`, with the covariance `increment.covariance / N`."""
    prevent_inlining()
    factorize_overlaps(
        increment.cholesky_factor[:, :0], increment.covariance, increment.cholesky_factor
    )
    fill_normal(stream, increment.normals)
    increment.noise.fill(0.0)
    add_matvec(1 / math.sqrt(N), increment.cholesky_factor, increment.normals, increment.noise)


@routine
def add_noise(
    flow: LocalFlow,
    propagator: Propagator,
    stages: RosenbrockStages,
    increment: NoiseIncrement,
    h: float,
    end: float,
) -> tuple[float, float]:
    """Set `flow.evaluation` to the mean plus the noise; return the norms of two corrections.

    The covariance assumes a linear flow. The true rates at plus and minus the noise correct that:
    their even part shifts the mean, and half their odd part stretches the noise. The shift is
    returned as inf if the noise had to be halved to keep the state feasible.
    """
    prevent_inlining()
    u = stages.u
    noise = increment.noise
    plus, minus = increment.side_rates
    point, change = stages.scratch
    halving_count = 0
    while not (
        _compute_perturbed_rates(flow, end, stages, 1.0, noise, plus)
        and _compute_perturbed_rates(flow, end, stages, -1.0, noise, minus)
    ):
        halving_count += 1
        if halving_count > _MAX_HALVINGS:
            set_evaluation_state(flow, u)
            return math.inf, math.inf
        for i in range(len(u)):
            noise[i] /= 2
    even, odd = plus, minus
    for i in range(len(u)):
        at_mean = stages.slope[i] + stages.trend[i] + stages.remainders[2, i]
        even[i], odd[i] = (plus[i] + minus[i]) / 2 - at_mean, (plus[i] - minus[i]) / 2
    add_matvec(-1.0, propagator.A, u, even)
    add_matvec(-1.0, propagator.A, noise, odd)
    point.fill(0.0)
    change.fill(0.0)
    add_matvec(h, propagator.phi[2], even, point)
    add_matvec(h / 2, propagator.phi[2], odd, change)
    shift, stretch = compute_max_norm(point), compute_max_norm(change)
    for i in range(len(u)):
        point[i] += u[i] + noise[i] + change[i]
        u[i] += noise[i]
    if not set_evaluation_state(flow, point):
        set_evaluation_state(flow, u)
    return math.inf if halving_count else shift, stretch


@routine
def _compute_perturbed_rates(
    flow: LocalFlow, alpha: float, stages: RosenbrockStages, sign: float, noise: Floats, out: Floats
) -> bool:
    """Set `out` to the rates at `stages.u + sign * noise`, and return whether they exist."""
    point = stages.scratch[0]
    for i in range(len(point)):
        point[i] = stages.u[i] + sign * noise[i]
    return compute_chart_rates(flow, alpha, point, out)
