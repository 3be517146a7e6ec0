"""Parsing and linear algebra of overlap (Gram) matrices, which may be singular."""

import numpy as np
from numpy.typing import ArrayLike

from fastar.errors import SpecError
from fastar.numerics.arrays import Floats, Integers

# Relative to the scale of a matrix, a smaller eigenvalue or difference counts as roundoff.
GRAM_ROUNDOFF = 1e-13


def parse_matrix(key: str, value: ArrayLike, rows: int, columns: int) -> Floats:
    """Return `value` as a `rows` × `columns` matrix. A number or a flat list is the diagonal.

    Raise `SpecError`, naming `key`, if it has another shape or is not finite.
    """
    try:
        matrix = np.array(value, float)
    except ValueError:  # ragged
        matrix = np.empty(0)
    if not np.isfinite(matrix).all():
        raise SpecError(f"{key}: must be finite")
    if matrix.ndim == 0:
        return matrix * np.eye(rows, columns)
    if matrix.shape == (diagonal_size := min(rows, columns),):
        expanded = np.zeros((rows, columns))
        np.fill_diagonal(expanded, matrix)
        return expanded
    if matrix.shape != (rows, columns):
        raise SpecError(
            f"{key}: must be a number, or a matrix of {rows} rows of {columns}, "
            f"or its diagonal as a list of {diagonal_size}"
        )
    return matrix


def parse_gram_matrix(key: str, value: ArrayLike, size: int) -> Floats:
    """Return `parse_matrix` of `value`, which must be symmetric and positive semidefinite."""
    matrix = parse_matrix(key, value, size, size)
    tolerance = GRAM_ROUNDOFF * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > tolerance:
        raise SpecError(f"{key}: must be symmetric")
    if np.linalg.eigvalsh(matrix)[0] < -tolerance:
        raise SpecError(f"{key}: no vectors have these overlaps: an eigenvalue is negative")
    return (matrix + matrix.T) / 2


def label_exchangeable_vectors(gram: np.ndarray) -> Integers:
    """Return for each vector the lowest index with which a swap leaves `gram` unchanged."""

    def is_exchangeable(a: int, b: int) -> bool:
        order = np.arange(len(gram))
        order[[a, b]] = b, a
        return a == b or np.array_equal(gram[a], gram[b, order], equal_nan=True)

    return np.array(
        [next(a for a in range(b + 1) if is_exchangeable(a, b)) for b in range(len(gram))]
    )


def factorize_gram_matrix(gram: Floats) -> Floats:
    """Return row vectors with the overlaps `gram`, from its symmetric square root.

    Unlike a Cholesky factor, this preserves the permutation symmetries of `gram`.
    """
    scales = _get_scales(gram)
    return scales[:, None] * _compute_matrix_power(gram / np.outer(scales, scales), 0.5)


def pseudo_inverse(gram: Floats) -> Floats:
    """Return the inverse of `gram` on its range."""
    scales = np.outer(_get_scales(gram), _get_scales(gram))
    return _compute_matrix_power(gram / scales, -1) / scales


def _get_scales(gram: Floats) -> Floats:
    """Return the vectors' lengths if they differ widely, and otherwise ones.

    Without this equilibration, a short vector would be discarded as the roundoff of a long one.
    """
    squares = gram.diagonal()
    is_badly_scaled = squares.max() > 1e4 * squares.min() > 0
    return np.sqrt(squares) if is_badly_scaled else np.ones(len(gram))


def _compute_matrix_power(gram: Floats, exponent: float) -> Floats:
    """Return `gram` to the power `exponent`, omitting eigenvalues that are roundoff."""
    eigenvalues, vectors = np.linalg.eigh(gram)
    kept = eigenvalues > GRAM_ROUNDOFF * max(eigenvalues[-1], 0.0)
    return (vectors[:, kept] * eigenvalues[kept] ** exponent) @ vectors[:, kept].T
