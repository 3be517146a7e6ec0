"""Students as low-dimensional vectors that have the overlaps of the N-dimensional ones.

The first coordinates lie in the teachers' frame. The last K are orthogonal to it, and hold a
Cholesky factor of `across`. Each block of the inputs has its own frame.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fastar.model import Model
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, kernel, routine
from fastar.toolkit import overlap


class Students(NamedTuple):
    """The coordinates and variables of K students, with optional leading batch axes."""

    J: Floats  # [..., block, student, coordinate]
    variables: Floats  # [..., entry]

    @classmethod
    def zeros(cls, model: Model, *leading: int) -> Self:
        """Return zero-filled students of `model`, with the batch shape `leading`."""
        J = np.zeros((*leading, model.data.block_count, model.K, count_coordinates(model)))
        return cls(J, np.zeros((*leading, model.variable_count)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the leading axes."""
        return self.J.shape[:-3]

    def select(self, index: Any) -> Self:
        """Return the students at `index` of the leading axes."""
        return type(self)(self.J[index], self.variables[index])

    def flatten(self) -> Self:
        """Return contiguous arrays with exactly one leading axis, as kernels expect."""
        count = math.prod(self.shape)
        return type(self)(
            *(np.ascontiguousarray(a).reshape(count, *a.shape[len(self.shape) :]) for a in self)
        )

    def concatenate_blocks(self) -> Floats:
        """Return J[..., student, :], with the coordinates of all blocks concatenated."""
        *leading, block_count, K, size = self.J.shape
        return self.J.swapaxes(-3, -2).reshape(*leading, K, block_count * size)


@inline
def select_students(students: Students, i: int) -> Students:
    """Return `students.select(i)`, in compiled code."""
    return Students(students.J[i], students.variables[i])


@inline
def total_overlap(J: Floats, k: int, j: int) -> float:
    """Return Q[`k`, `j`], summed over the blocks of `J`."""
    total = 0.0
    for b in range(len(J)):
        for c in range(J.shape[2]):
            total += J[b, k, c] * J[b, j, c]
    return total


def count_coordinates(model: Model) -> int:
    """Return the number of coordinates of a student of `model` in one block."""
    return model.teachers.observed_vectors.shape[1] + model.K


def pad_teachers(B: Floats, model: Model) -> Floats:
    """Return the teachers `B`, padded with zeros to the students' number of coordinates."""
    padded = np.zeros((len(B), count_coordinates(model)))
    padded[:, : B.shape[1]] = B
    return padded


def split_into_blocks(B: Floats, model: Model) -> Floats:
    """Return `B[..., teacher, :]` as [..., block, teacher, :], scaled by each block's share."""
    return np.sqrt(model.data.teacher_shares)[:, None, None] * B[..., None, :, :]


@routine
def ensure_nonzero_lengths(J: Floats) -> None:
    """Give each zero-length student in `J` a tiny last coordinate, the same for all.

    Formulas and angles divide by a student's length.
    """
    for b in range(len(J)):
        for k in range(J.shape[1]):
            if overlap(J[b, k], J[b, k]) < 1e-200:
                J[b, k, -1] = 1e-100


@routine
def factorize_overlaps(along: Floats, across: Floats, J: Floats) -> None:
    """Set `J` to `along`, followed by a Cholesky factor of the lower triangle of `across`.

    `across` may be singular. If it is indefinite, off-diagonal entries of the factor are clipped,
    and `compute_factorization_residual` gives the resulting error.
    """
    K, offset = len(J), J.shape[1] - len(J)
    for k in range(K):
        for c in range(J.shape[1]):
            J[k, c] = along[k, c] if c < along.shape[1] else 0.0
        remainder = across[k, k]
        for j in range(k):
            if J[j, offset + j] > 0 and remainder > 0:
                covariance = across[k, j] - overlap(
                    J[k, offset : offset + j], J[j, offset : offset + j]
                )
                entry = min(abs(covariance) / J[j, offset + j], math.sqrt(remainder))
                J[k, offset + j], remainder = (
                    math.copysign(entry, covariance),
                    remainder - entry * entry,
                )
        # A remainder of the size of roundoff becomes 0. Multiplying by 0 preserves a NaN.
        J[k, offset + k] = (
            math.sqrt(remainder) if remainder > 2e-15 * abs(across[k, k]) else remainder * 0.0
        )


@inline
def compute_factorization_residual(across: Floats, J: Floats, k: int, j: int) -> float:
    """Return the absolute error with which the factor in `J` reproduces `across[k, j]`."""
    return abs(overlap(J[k, -len(J) :], J[j, -len(J) :]) - across[k, j])


@kernel
def factorize_all_overlaps(along: Floats, across: Floats, J: Floats) -> None:
    """Apply `factorize_overlaps` along the first axis of the arrays."""
    for i in range(len(J)):
        factorize_overlaps(along[i], across[i], J[i])
