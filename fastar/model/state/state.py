"""The order parameters, in a representation that avoids cancellation near perfect learning."""

import math
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from fastar.model import Model
from fastar.model.state.coordinates import (
    Students,
    compute_factorization_residual,
    count_coordinates,
    factorize_all_overlaps,
    factorize_overlaps,
)
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import copy_array
from fastar.toolkit import overlap

_INITIAL_SHIFT_FRACTION = 4.0**-10  # the first shift of the diagonal, relative to the tolerance


class State(NamedTuple):
    """In each block, Q = along alongᵀ + across and R = along Bᵀ, for teachers with coordinates B.

    Near perfect learning `across` is a tiny fraction of Q, so it is never found by subtraction.
    Rates of change have the same form.
    """

    along: Floats  # [..., block, student, axis of the teachers' frame]
    across: Floats  # [..., block, student, student]: overlaps of the parts outside that frame
    variables: Floats  # [..., entry]

    @classmethod
    def zeros(cls, model: Model, *leading: int) -> Self:
        """Return zero-filled states of `model`, with the batch shape `leading`."""
        student_shape, frame_size = (model.data.block_count, model.K), len(model.teachers.T)
        shapes = (*student_shape, frame_size), (*student_shape, model.K), (model.variable_count,)
        return cls(*(np.zeros((*leading, *shape)) for shape in shapes))

    @classmethod
    def full(cls, model: Model, value: float, *leading: int) -> Self:
        """Return states of `model` filled with `value`, with the batch shape `leading`."""
        states = cls.zeros(model, *leading)
        for part in states:
            part.fill(value)
        return states

    @classmethod
    def from_students(cls, students: Students, model: Model) -> Self:
        """Invert `to_students`. The order of summation does not depend on the leading axes."""
        along, orthogonal = np.split(students.J, [len(model.teachers.T)], axis=-1)
        products = (
            column[..., :, None] * column[..., None, :] for column in np.moveaxis(orthogonal, -1, 0)
        )
        return cls(along.copy(), reduce(np.add, products), students.variables)

    def select(self, index: Any) -> Self:
        """Return the states at `index` of the leading axes."""
        return type(self)(*(part[index] for part in self))

    def to_students(self, model: Model) -> Students:
        """Return coordinates with these overlaps, by `factorize_overlaps`."""
        J = np.empty((*self.along.shape[:-1], count_coordinates(model)))
        along, across = (np.array(a.reshape(-1, *a.shape[-2:]), order="C") for a in self[:2])
        factorize_all_overlaps(along, across, J.reshape(-1, *J.shape[-2:]))
        return Students(J, self.variables.copy())


@inline
def select_state(states: State, index: int | tuple[int, int]) -> State:
    """Return `states.select(index)`, in compiled code."""
    return State(states.along[index], states.across[index], states.variables[index])


@routine
def copy_state(source: State, target: State) -> None:
    """Copy the arrays of `source` into those of `target`."""
    copy_array(source.along, target.along)
    copy_array(source.across, target.across)
    copy_array(source.variables, target.variables)


@routine
def squared_length(state: State, k: int) -> float:
    """Return Q[`k`, `k`] of `state`, summed over the blocks."""
    total = 0.0
    for b in range(len(state.along)):
        total += overlap(state.along[b, k], state.along[b, k]) + state.across[b, k, k]
    return total


@routine
def compute_size(state: State) -> float:
    """Return Σ Q_kk plus the squares of the variables, by which a state is judged to diverge."""
    total = 0.0
    for k in range(state.along.shape[1]):
        total += squared_length(state, k)
    for value in state.variables:
        total += value * value
    return total


@routine
def project_to_sphere(state: State, radii: Floats) -> None:
    """Scale each student k of `state` to Q_kk = `radii[k]`. Empty `radii` change nothing."""
    for k, radius in enumerate(radii):
        factor = math.sqrt(radius / squared_length(state, k))
        for b in range(len(state.along)):
            for c in range(state.along.shape[2]):
                state.along[b, k, c] *= factor
            for j in range(state.along.shape[1]):
                state.across[b, k, j] *= factor
                state.across[b, j, k] *= factor


def get_sphere_radii(model: Model, Q: Floats) -> Floats:
    """Return the Q_kk that `model` keeps from the starting `Q`: none without the sphere."""
    return Q.diagonal().copy() if model.sphere else np.zeros(0)


@routine
def try_factorize_overlaps(state: State, students: Students, rtol: float, atol: float) -> bool:
    """Set `students` from `state`, and return whether its overlaps are valid within tolerance.

    A solver step can leave `across` slightly indefinite. Its diagonal is then raised in place, in
    growing increments, until it factorizes. Return False if the shift needed exceeds about `rtol`
    times the diagonal entry plus `atol`.
    """
    is_valid = True
    for i in range(len(state.variables)):
        students.variables[i] = state.variables[i]
    for b in range(len(state.along)):
        is_valid &= _try_factorize_block(state.along[b], state.across[b], students.J[b], rtol, atol)
    return is_valid


@inline
def _try_factorize_block(
    along: Floats, across: Floats, J: Floats, rtol: float, atol: float
) -> bool:
    """Apply `try_factorize_overlaps` to one block."""
    total_fraction, fraction = 0.0, min(_INITIAL_SHIFT_FRACTION, 1e-15 / (rtol + 1e-300))
    is_valid = True
    while not _factorize_and_verify(along, across, J):
        if total_fraction >= 1:
            return False
        max_diagonal = 0.0
        for k in range(len(J)):
            max_diagonal = max(max_diagonal, abs(across[k, k]))
        for k in range(len(J)):
            tolerance = rtol * abs(across[k, k]) + atol + 1e-14 * max_diagonal
            is_valid &= across[k, k] >= -tolerance
            across[k, k] = 0.0 if across[k, k] < 0 else across[k, k] + fraction * tolerance
        total_fraction, fraction = total_fraction + fraction, 4 * fraction
    return is_valid


@inline
def _factorize_and_verify(along: Floats, across: Floats, J: Floats) -> bool:
    """Set `J`, and return whether it reproduces `across` to a relative 10⁻¹⁴."""
    is_accurate = True
    factorize_overlaps(along, across, J)
    for k in range(len(J)):
        for j in range(k + 1):
            residual = compute_factorization_residual(across, J, k, j)
            is_accurate &= residual**2 <= 1e-28 * abs(across[k, k] * across[j, j])
    return is_accurate
