"""Orthonormal coordinates on a linear subspace of the states."""

from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from fastar.model.state import State
from fastar.model.state.packing import StateLayout
from fastar.numerics.arrays import Floats, Integers


def flatten_state(state: State) -> Floats:
    """Return `along`, `across` and the variables end to end, as [..., entry]."""
    leading = state.variables.shape[:-1]
    overlaps = (part.reshape(*leading, -1) for part in (state.along, state.across))
    return np.concatenate([*overlaps, state.variables], axis=-1)


class Coordinates:
    """A point is a vector: the coordinates of `along`, then of `across`, then of the variables.

    `rows` holds a matrix for each of these three parts. Its rows are the basis vectors, flattened,
    and must be orthogonal. Points, displacements and rates all convert in the same way.
    """

    def __init__(self, rows: tuple[Floats, ...], block_count: int, K: int) -> None:
        self.rows = tuple(part / np.linalg.norm(part, axis=1, keepdims=True) for part in rows)
        counts = [len(part) for part in rows]
        self.size, self._ends = sum(counts), (counts[0], counts[0] + counts[1])
        self.length_powers = np.repeat([1, 2, 0], counts)  # the dimension of each coordinate
        self._along_shape = block_count, K, rows[0].shape[1] // (block_count * K)
        self._across_shape = block_count, K, K

    @classmethod
    def from_layout(cls, layout: StateLayout, is_dynamic: np.ndarray) -> Self:
        """Return one coordinate for each class of entries that `layout` keeps equal.

        Variables for which `is_dynamic` is false get none.
        """

        def list_indicators(classes: Integers, is_included: np.ndarray | bool = True) -> Floats:
            included = np.unique(classes[np.broadcast_to(is_included, classes.shape)])
            return 1.0 * ((included[:, None] == classes) & is_included)

        overlaps = (list_indicators(part.ravel()) for part in (layout.along, layout.across))
        block_count, K, _ = layout.along.shape
        return cls((*overlaps, list_indicators(layout.variables, is_dynamic)), block_count, K)

    def expand(self, point: Floats) -> State:
        """Return the state with the coordinates `point[..., :]`; it is 0 outside the subspace."""
        (first, second), leading = self._ends, point.shape[:-1]
        return State(
            (point[..., :first] @ self.rows[0]).reshape(*leading, *self._along_shape),
            (point[..., first:second] @ self.rows[1]).reshape(*leading, *self._across_shape),
            point[..., second:] @ self.rows[2],
        )

    def project(self, along: Floats, across: Floats, variables: Floats) -> Floats:
        """Return the coordinates [..., :] of the orthogonal projection of a state."""
        (first, second, third), shape = self.rows, (*variables.shape[:-1], -1)
        parts = along.reshape(shape) @ first.T, across.reshape(shape) @ second.T
        return np.concatenate([*parts, variables @ third.T], axis=-1)

    def average_scales(self, scales: State) -> Floats:
        """Return, for each coordinate, the mean of `scales` over the entries that it moves."""
        return flatten_state(scales) @ np.square(self.matrix).T

    @cached_property
    def matrix(self) -> Floats:
        """The basis vectors as rows, in the order of `flatten_state`."""
        return np.asarray(block_diag(*self.rows), np.float64)

    @cached_property
    def student_masks(self) -> np.ndarray:
        """[class of students, coordinate]: whether the coordinate moves their `along`."""
        block_count, K, frame_size = self._along_shape
        masks = np.zeros((block_count * K, self.size), bool)
        masks[:, : self._ends[0]] = self.rows[0].reshape(-1, len(masks), frame_size).any(axis=2).T
        return np.unique(masks, axis=0)
