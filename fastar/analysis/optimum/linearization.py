"""The flow linearised along a trajectory: adjoint derivatives, and stabilising feedback.

A perturbation z of the state obeys dz/dτ = A z + b, where A is the Jacobian, b is a forcing term
and τ = ln(1 + α). Each interval of a mesh takes one step of the Radau IIA method of order 5, which
is stable however stiff A is (Hairer and Wanner, Solving Ordinary Differential Equations II, IV.5).
The steps of one piece compose to one linear map. One backward pass through those maps gives the
adjoint ∂(objective)/∂z, and from it the derivatives by all values.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastar.numerics.arrays import Floats

_NODES = np.array([0.4 - math.sqrt(6) / 10, 0.4 + math.sqrt(6) / 10, 1.0])
STAGE_COUNT = len(_NODES)
# Row i integrates the parabola through the nodes, from 0 to node i.
_WEIGHTS = (np.vander(_NODES, 4, True)[:, 1:] / [1, 2, 3]) @ np.linalg.inv(
    np.vander(_NODES, 3, True)
)
_MAX_INTERVAL = 0.5  # in τ


# The LQR cost of a deviation of the state, relative to that of a correction. It is low, so that a
# stable flow gets little feedback.
_STATE_COST = 0.03


def build_mesh(breakpoints: Floats, step_times: Floats, stride: int) -> Floats:
    """Return the ends of intervals that cross no `breakpoints` and span about `stride` steps.

    `step_times` are the solver's. The first and last breakpoints are the ends of the trajectory.
    """
    ends = [breakpoints[:1]]
    for first, last in pairwise(
        np.append(step_times.searchsorted(breakpoints[:-1]), len(step_times))
    ):
        count = -((first - last) // stride)
        ends.append(step_times[first + (last - first) * np.arange(1, count) // max(count, 1)])
    coarse = np.union1d(np.concatenate(ends), breakpoints)
    tau = np.log1p(coarse)
    extra = [
        np.expm1(
            np.linspace(tau[i], tau[i + 1], 2 + int((tau[i + 1] - tau[i]) / _MAX_INTERVAL))[1:-1]
        )
        for i in np.flatnonzero(np.diff(tau) > _MAX_INTERVAL)
    ]
    return np.sort(np.concatenate([coarse, *extra]))


def compute_nodes(ends: Floats) -> tuple[Floats, Floats]:
    """Return α[interval, node] at the Radau nodes, and dα/dτ there times the interval's Δτ."""
    begin, end = ends[:-1, None], ends[1:, None]
    span = np.log1p((end - begin) / (1 + begin))
    alpha = np.where(
        _NODES < 1, np.minimum(begin + (1 + begin) * np.expm1(span * _NODES), end), end
    )
    return alpha, span * (1 + alpha)


def compute_transfer_matrices(A: Floats, forcing: Floats, scales: Floats) -> Floats:
    """Return, for each interval, the matrix that maps z and the forcing amplitudes to the next z.

    `A[interval, node, :, :]` and `forcing[interval, node, :, term]` are rates times the dα of
    `compute_nodes`. `scales[interval, :]` are scales of z, which equilibrate the linear system.
    """
    (count, _, n, _), row_scales = A.shape, scales[:, None, :, None]
    coupling = np.einsum("ij,tjab->tiajb", _WEIGHTS, A / row_scales * row_scales.mT)
    system = np.eye(STAGE_COUNT * n) - coupling.reshape(count, STAGE_COUNT * n, STAGE_COUNT * n)
    integrated_forcing = np.einsum("ij,tjap->tiap", _WEIGHTS, forcing)
    sources = (
        np.concatenate([np.broadcast_to(np.eye(n), A.shape), integrated_forcing], axis=-1)
        / row_scales
    )
    stages = np.linalg.solve(system, sources.reshape(count, STAGE_COUNT * n, -1))
    return stages[:, -n:] * row_scales[:, 0]  # the last stage is the end of the step


def compose_transfer(total: Floats, transfer: Floats) -> None:
    """Update the transfer matrix `total` in place, so that `transfer` is applied after it."""
    n = len(total)
    total[...] = transfer[:, :n] @ total
    total[:, n:] += transfer[:, n:]


class TrajectoryLinearization(NamedTuple):
    """The linear map of each piece of a trajectory. The first three fields have a piece axis."""

    transition: Floats  # ∂z/∂z, from the start of the piece to its end
    control: Floats  # ∂z/∂value, [piece, :, parameter]
    curvature: Floats  # like `control`, from the rates' second derivative by the value
    final_adjoint: Floats  # ∂(objective)/∂z at the end

    def compute_derivatives(self, direct: Floats, feedback: Floats) -> Floats:
        """Return [kind, parameter, piece]: gradient, absolute sum of its terms, curvature.

        The curvature includes only the second derivatives by the values themselves. `direct` holds
        the objective's first and second derivatives by the last piece's values, at a fixed state. A
        perturbation z at the start of a piece changes its values by `feedback[piece] @ z`.
        """
        adjoint, end_adjoints = self.final_adjoint, np.empty(self.transition.shape[:2])
        first, second = np.zeros((2, *feedback.shape[:2]))
        first[-1], second[-1] = direct
        for i in reversed(range(len(end_adjoints))):
            end_adjoints[i] = adjoint
            adjoint = (
                adjoint @ self.transition[i] + (adjoint @ self.control[i] + first[i]) @ feedback[i]
            )
        terms = end_adjoints[..., None] * self.control
        curvature_terms = end_adjoints[..., None] * self.curvature
        sizes = np.abs(terms).sum(axis=1) + np.abs(first)
        return np.array([terms.sum(axis=1) + first, sizes, curvature_terms.sum(axis=1) + second]).mT


class LqrFeedback(NamedTuple):
    """State feedback that corrects each piece's values, to track a `reference` trajectory.

    The optimal trajectory may pass along a saddle. Any change of an early value then makes the cost
    jump, unless all later values compensate. Feedback supplies that compensation, and the corrected
    values are again an ordinary schedule. The fields hold flattened states at the start of each
    piece.
    """

    reference: Floats  # [piece, entry]
    scales: Floats  # [piece, entry]
    gains: Floats  # [parameter, piece, entry]

    @classmethod
    def from_flat(cls, flat: Floats, shape: tuple[int, ...]) -> LqrFeedback:
        """Return the feedback whose fields are concatenated in `flat`, for values of `shape`."""
        rows = flat.reshape(2 + shape[0], shape[1], -1)
        return cls(rows[0], rows[1], rows[2:])

    def compute_correction(self, piece: int, state: Floats) -> Floats:
        """Return the correction to the values of `piece`, logarithmic in large deviations."""
        deviation = (state - self.reference[piece]) / self.scales[piece]
        return self.gains[:, piece] @ np.arcsinh(deviation)

    def compute_jacobian(self, state: Floats) -> Floats:
        """Return the corrections' derivatives [parameter, piece, entry] at `state[piece]`."""
        return self.gains / np.hypot(self.scales, state - self.reference)


def compute_lqr_gains(
    linearization: TrajectoryLinearization, scales: Floats, value_scales: Floats
) -> Floats:
    """Return the linear-quadratic regulator's gains [piece, parameter, :], by Riccati recursion.

    `scales` are those of z at the start of each piece, and at the end of the last.
    `value_scales[parameter, piece]` is 0 for a value that must not change.
    """
    (piece_count, n, parameter_count), end_scales = linearization.control.shape, scales[1:, :, None]
    transition = linearization.transition * scales[:-1, None] / end_scales
    control = linearization.control * value_scales.T[:, None] / end_scales
    cost_to_go, gains = _STATE_COST * np.eye(n), np.empty((piece_count, parameter_count, n))
    for i in reversed(range(piece_count)):
        control_cost = np.eye(parameter_count) + control[i].T @ cost_to_go @ control[i]
        gains[i] = -np.linalg.solve(control_cost, control[i].T @ cost_to_go @ transition[i])
        closed_loop = transition[i] + control[i] @ gains[i]
        cost_to_go = (
            _STATE_COST * np.eye(n)
            + gains[i].T @ gains[i]
            + closed_loop.T @ cost_to_go @ closed_loop
        )
    return np.nan_to_num(
        gains * value_scales.T[..., None] / scales[:-1, None], posinf=0.0, neginf=0.0
    )
