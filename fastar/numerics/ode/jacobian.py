"""The Jacobian J = ∂f/∂y that the implicit stepper uses, and the factors of I − h J."""

import math
from typing import NamedTuple, Self

import numpy as np

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.linalg import factorize_lu, solve_lu
from fastar.numerics.ode.system import System

# The first increment, relative to its component, is near the square root of the machine epsilon.
_FIRST_INCREMENT, _MAX_INCREMENT = 1e-7, 0.1
# An increment that leaves the domain is reversed and shrunk by this factor.
_BOUNDARY_FACTOR = -1e-3
# One trial grows an increment by at most this factor, and ten trials span the range of the floats
# that a component's scale can take.
_MAX_INCREMENT_GROWTH, _MAX_INCREMENT_TRIALS = 1e4, 10


class Jacobian(NamedTuple):
    """J in the coordinates y / `increments`, in which no component dominates the others."""

    matrix: Floats
    increments: Floats  # of the finite differences; the next estimate starts from them
    lu: Floats  # the factors of I − h J
    pivots: Integers

    @classmethod
    def create(cls, size: int) -> Self:
        """Return zeros for a system of `size` components."""
        matrix, lu = np.zeros((2, size, size))
        return cls(matrix, np.zeros(size), lu, np.zeros(size, np.int64))


@routine
def estimate_jacobian(
    system: System,
    t: float,
    y: Floats,
    rhs_roundoff: Floats,
    distance: float,
    jacobian: Jacobian,
    scratch: Floats,
) -> None:
    """Set `jacobian` by moving each component of `y` by about `distance` tolerances.

    Differences are central where both sides lie in the domain, else one-sided. One that is below
    `rhs_roundoff` counts as 0. `scratch` has at least four rows like `y`.
    """
    centre, moved, forward, backward = scratch[0], scratch[1], scratch[2], scratch[3]
    system.move_inward(y, centre)
    system.move_inward(y, moved)
    for j in range(len(y)):
        increment = _find_increment(system, centre, moved, j, distance, abs(jacobian.increments[j]))
        side_count = 0
        for side, rates in ((1, forward), (-1, backward)):
            moved[j] = centre[j] + side * increment
            if system.compute_rates(t, moved, rates):
                side_count += 1
            else:
                system.compute_rates(t, centre, rates)
        jacobian.increments[j], moved[j] = increment, centre[j]
        for i in range(len(y)):
            change = forward[i] - backward[i]
            is_resolved = abs(change) > rhs_roundoff[i]
            jacobian.matrix[i, j] = change / max(side_count, 1) if is_resolved else 0.0
    for i in range(len(y)):
        for j in range(len(y)):
            jacobian.matrix[i, j] /= jacobian.increments[i]


@inline
def _find_increment(
    system: System, y: Floats, moved: Floats, j: int, target: float, guess: float
) -> float:
    """Return a change of y[j] that is within a factor 2 of `target` tolerances, if one exists.

    Only the system's norm knows which change is small. The search starts at `guess`, and rescales
    as if the distance were linear in the increment. `moved` equals `y`, except in component `j`.
    """
    first = _FIRST_INCREMENT * (abs(y[j]) or _FIRST_INCREMENT)
    largest, is_near_boundary = _MAX_INCREMENT * (abs(y[j]) + 1), False
    increment = min(guess, largest) or first
    for _ in range(_MAX_INCREMENT_TRIALS):
        moved[j] = y[j] + increment
        distance = system.compute_distance(y, moved)
        if distance == math.inf:
            is_near_boundary, guess = increment != guess, 0.0
            increment = _BOUNDARY_FACTOR * increment if is_near_boundary else first
        elif distance < 2 * target and (
            is_near_boundary or distance > target / 2 or abs(increment) >= largest
        ):
            break
        else:
            distance = max(distance, target / _MAX_INCREMENT_GROWTH)
            increment = min(abs(increment) * target / distance, largest)
    return (moved[j] - y[j]) or 1e-15 * abs(y[j]) or 1.0  # never 0: it is a divisor


@routine
def factorize_iteration_matrix(jacobian: Jacobian, h: float) -> None:
    """Set the factors of I − h J."""
    for i in range(len(jacobian.lu)):
        for j in range(len(jacobian.lu)):
            jacobian.lu[i, j] = -h * jacobian.matrix[i, j]
        jacobian.lu[i, i] += 1
    factorize_lu(jacobian.lu, jacobian.pivots)


@routine
def solve_iteration_matrix(jacobian: Jacobian, vector: Floats) -> None:
    """Replace `vector` by (I − h J)⁻¹ `vector`, which damps its fast, stable modes."""
    for i in range(len(vector)):
        vector[i] /= jacobian.increments[i]
    solve_lu(jacobian.lu, jacobian.pivots, vector)
    for i in range(len(vector)):
        vector[i] *= jacobian.increments[i]
