"""The initial condition: the table `[start]`, converted to a `State`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.keys import parse_sized_list
from fastar.model.matrices import GRAM_ROUNDOFF, parse_gram_matrix, parse_matrix
from fastar.model.state.coordinates import Students, split_into_blocks
from fastar.model.state.state import State
from fastar.numerics.arrays import Floats

_SPAN_TOLERANCE = 1e-15  # a smaller fraction of Q outside the teachers' span is roundoff


@dataclass(frozen=True, eq=False)
class Start:
    """The initial overlaps as given, and the state that they describe."""

    Q: Floats
    R: Floats  # with the tracked vectors
    state: State
    is_random: bool = False

    @cached_property
    def size(self) -> float:
        """Σ Q_kk plus the squares of the variables."""
        return float(self.Q.trace() + np.square(self.state.variables).sum())

    @cached_property
    def invariant_candidates(self) -> Floats:
        """Orthonormal rows c for which Σ c_k J_k lies in the teachers' span, up to roundoff."""
        eigenvalues, vectors = np.linalg.eigh(
            _normalise_overlaps(self.state.across.sum(axis=0), self.Q)
        )
        return np.linalg.qr(
            vectors[:, eigenvalues < GRAM_ROUNDOFF] / _get_lengths(self.Q)[:, None]
        ).Q.T


def build_start(model: Model, settings: Mapping[str, Any]) -> Start:
    """Return the start of `model` from `settings`, the keys of `[start]`.

    The components along the teachers are divided among the blocks by `teacher_shares`, and the
    orthogonal components by `shares`.
    """
    Q = parse_gram_matrix("start.Q0", settings.get("Q0", 1.0), model.K)
    R = parse_matrix("start.R0", settings.get("R0", 0.0), model.K, model.M)
    if model.sphere and not Q.diagonal().min() > 0:
        raise SpecError(
            f"start.Q0: student {Q.diagonal().argmin()} has zero length, but model.sphere is true"
        )
    R = model.teachers.compute_initial_overlaps(R)
    along, across = split_overlaps(model, Q, R, "start.R0")
    variables = build_initial_variables(model, settings, "start.")
    state = State(
        split_into_blocks(along, model), model.data.shares[:, None, None] * across, variables
    )
    return Start(Q, R, state, settings.get("random", False))


def build_initial_variables(
    model: Model, settings: Mapping[str, Any], key_prefix: str = ""
) -> Floats:
    """Return the concatenated variables, from `settings` or else from the rule's declarations.

    `key_prefix` precedes a variable's name in error messages.
    """
    values = [
        parse_sized_list(
            key_prefix + name, settings.get(name, declared.start), declared.size, model.K, model.M
        )
        for name, declared in model.rule.variables.items()
    ]
    return np.concatenate([[], *values])


def split_overlaps(model: Model, Q: Floats, R: Floats, key: str) -> tuple[Floats, Floats]:
    """Return `along` and `across` for the overlaps `Q` and `R`, in a single block.

    Raise `SpecError`, naming `key`, if no vectors have these overlaps.
    """
    along, is_parallel = _solve_along(model, Q, R)
    if np.abs(along @ model.teachers.tracked_vectors.T - R).max() > 1e-9 * np.abs(R).max():
        raise SpecError(
            f"{key}: the teachers are linearly dependent, and these overlaps are not "
            "related in the same way"
        )
    across, lengths = Q - along @ along.T, np.sqrt(np.abs(Q.diagonal()))
    # Between students that are parallel to teachers, a tiny `across` is roundoff.
    is_tiny = abs(_normalise_overlaps(across, Q)) < GRAM_ROUNDOFF
    across[np.logical_or.outer(is_parallel, is_parallel) & is_tiny] = 0.0
    eigenvalues, vectors = np.linalg.eigh(_normalise_overlaps(across, Q))
    if not eigenvalues[0] >= -GRAM_ROUNDOFF or R[lengths == 0].any():
        raise SpecError(
            f"{key}: too large for the students' lengths: no vectors have these overlaps "
            "(Q − R T⁻¹ Rᵀ has a negative eigenvalue)"
        )
    is_roundoff = eigenvalues < _SPAN_TOLERANCE
    if is_roundoff.any():
        across = (
            (vectors * np.where(is_roundoff, 0.0, eigenvalues))
            @ vectors.T
            * np.outer(lengths, lengths)
        )
    return along, (across + across.T) / 2


def _solve_along(model: Model, Q: Floats, R: Floats) -> tuple[Floats, np.ndarray]:
    """Return `along`, and a mask of the students that are parallel to a teacher.

    The rows of those students are exact multiples of that teacher.
    """
    along, T, tracked = R @ model.dual_basis, model.teachers.T, model.teachers.tracked_vectors
    for _ in range(4):  # iterative refinement, for nearly dependent teachers
        if np.abs(residual := R - along @ tracked.T).max() > GRAM_ROUNDOFF * np.abs(R).max():
            along += residual @ model.dual_basis
    multiples, is_parallel = R / np.maximum(T.diagonal(), 1e-300), np.zeros(len(R), bool)
    for k, m in np.argwhere(
        abs(multiples * R - Q.diagonal()[:, None]) < _SPAN_TOLERANCE * multiples * R
    ):
        if np.allclose(R[k], multiples[k, m] * T[m], rtol=_SPAN_TOLERANCE, atol=0):
            along[k], is_parallel[k] = multiples[k, m] * tracked[m], True
    return along, is_parallel


def build_start_from_state(model: Model, state: State) -> Start:
    """Return the `Start` of `model` that begins at `state`."""
    Q = state.along @ state.along.mT + state.across
    R = state.along @ split_into_blocks(model.teachers.tracked_vectors, model).mT
    return Start(Q.sum(axis=0), R.sum(axis=0), state)


def merge_blocks(model: Model, students: Students) -> Students:
    """Return students in a single block that have the same total Q and R as `students`."""
    if model.data.block_count == 1:
        return students
    J, frame_size = students.concatenate_blocks(), len(model.teachers.T)
    along = np.tensordot(np.sqrt(model.data.teacher_shares), students.J[..., :frame_size], 1)
    across = J @ J.T - along @ along.T
    return State(along[None], across[None], students.variables).to_students(model)


def _normalise_overlaps(across: Floats, Q: Floats) -> Floats:
    """Return `across` as if every student had unit length."""
    return across / np.outer(lengths := _get_lengths(Q), lengths)


def _get_lengths(Q: Floats) -> Floats:
    """Return each student's length from `Q`, with 1 in place of 0."""
    return np.sqrt(np.where(Q.diagonal() > 0, Q.diagonal(), 1.0))
