"""The eigenvalues of fixed points in the full space, and the selection of points to list."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fastar.analysis.basis import SubspaceBasis
from fastar.analysis.roots import are_equivalent, get_length_scale, get_teacher_length
from fastar.analysis.subspace_flow import SubspaceFlow
from fastar.numerics.arrays import Floats

# The error of a zero eigenvalue, relative to the largest: roundoff divided by the shortest step.
_ROUNDOFF = 1e-7
# If the error grows as step^p with p ≥ 1/2, it is at most 1/(√2 − 1) times the change that
# doubling the step makes. p is 1/2 for ReLU units at the boundary, and at a Jordan block.
_TRUNCATION_FACTOR = 3.0
_ZERO_FREQUENCY = 1e-3  # relative; a Jordan block splits a zero eigenvalue by up to √_ROUNDOFF
_STANDARD_ERRORS = 4.0  # with ten repeats, a zero eigenvalue exceeds this with probability 0.003


class Spectrum(NamedTuple):
    """The linearisation of the flow at one fixed point."""

    eigenvalues: np.ndarray  # complex, by descending real part
    signs: Floats  # of their real parts; 0 where the error of the eigenvalue includes 0
    is_free: np.ndarray  # for each coordinate of the subspace, whether a zero mode moves it

    @property
    def unstable_count(self) -> int:
        return int((self.signs > 0).sum())


class StabilityAnalysis:
    """Linear stability analysis in one subspace, given a `SubspaceFlow` for each repeat."""

    def __init__(self, flows: Sequence[SubspaceFlow]) -> None:
        self._flows, self._blocks = flows, flows[0].basis.list_blocks()
        self._spectra: dict[bytes, Spectrum] = {}

    def compute_spectrum(self, points: Floats) -> Spectrum:
        """Return the spectrum at `points[repeat, :]`, or at one point for all repeats."""
        flow = self._flows[0]
        points = np.broadcast_to(points, (len(self._flows), flow.basis.size))
        if (key := points.tobytes()) not in self._spectra:
            entry = flow.journal.run_part(partial(self._linearize, points))
            is_free, rest = np.split(entry, [flow.basis.size])
            real, imaginary, signs = rest.reshape(3, -1)
            self._spectra[key] = Spectrum(real + 1j * imaginary, signs, is_free > 0)
        return self._spectra[key]

    def select_points(self, points: list[Floats], max_count: int) -> tuple[list[Floats], int]:
        """Return at most `max_count` of `points` by descending ε_g, and the number of families.

        A continuous family of equivalent points counts once, and is represented by the point
        whose length is nearest to a teacher's. If too many remain, prefer distinct ε_g, then
        stability.
        """
        flow = self._flows[0]
        basis, precision, teacher_length = flow.basis, flow.precision, get_teacher_length(flow)
        points = sorted(
            points, key=lambda p: abs(np.log(get_length_scale(flow, p) / teacher_length))
        )
        # The ε_g of an untrained student sets the scale of the roundoff of the others.
        K, variables = flow.model.K, basis.start.state.variables
        untrained = basis.project(
            0 * basis.start.state.along, teacher_length**2 * np.eye(K), variables
        )
        entry = flow.journal.run_part(lambda: flow.measure_error(np.array([untrained, *points])))
        errors, tolerance = entry[1:], precision.root_tolerance * np.nan_to_num(abs(entry[0]))
        is_equal = np.isclose(
            errors[:, None], errors, rtol=precision.min_root_distance, atol=tolerance
        )
        kept: list[int] = []
        for i, point in enumerate(points):
            if not any(is_equal[i, j] and self._are_one_family(point, points[j]) for j in kept):
                kept.append(i)

        def compute_rank(i: int) -> tuple[int, bool, float]:
            earlier_count = sum(is_equal[i, j] for j in kept if j < i)
            return earlier_count, self.compute_spectrum(points[i]).unstable_count > 0, errors[i]

        listed = sorted(kept, key=compute_rank)[:max_count] if len(kept) > max_count else kept
        return [points[i] for i in sorted(listed, key=lambda i: -errors[i])], len(kept)

    def _are_one_family(self, point: Floats, other: Floats) -> bool:
        """Return whether `point` and `other` are equally unstable and differ only in zero modes."""
        first, second = self.compute_spectrum(point), self.compute_spectrum(other)
        if first.unstable_count != second.unstable_count:
            return False
        if not (first.is_free.any() and second.is_free.any()):
            return False
        is_fixed = ~(first.is_free | second.is_free)
        return are_equivalent(self._flows[0], point * is_fixed, other * is_fixed)

    def _linearize(self, points: Floats) -> Floats:
        """Return the concatenated fields of the `Spectrum` at `points`, as a journal entry."""
        jacobians = [self._compute_jacobians(points, block) for block, _ in self._blocks]
        rows = np.hstack([_estimate_eigenvalues(each) for each in jacobians])
        values, signs = rows[0], _resolve_signs(rows[0], rows[1:-1].real, rows[-1].real)
        mode_counts = [len(block.mode_indices) for block, _ in self._blocks]
        is_oscillating = np.abs(values.imag) > _ZERO_FREQUENCY * np.abs(values).max()
        zero_count = int(((signs == 0) & ~is_oscillating)[: mode_counts[0]].sum())
        is_free = self._find_free_coordinates(jacobians[0][0].mean(axis=0), zero_count)
        multiplicities = np.repeat([count for _, count in self._blocks], mode_counts)
        values, signs = values.repeat(multiplicities), signs.repeat(multiplicities)
        order = np.argsort(values)[::-1]
        return np.concatenate([is_free, values.real[order], values.imag[order], signs[order]])

    def _compute_jacobians(self, points: Floats, block: SubspaceBasis) -> Floats:
        """Return the Jacobians of `block` [step, repeat, :, :]: default steps, each doubled."""
        return np.array(
            [
                [
                    flow.compute_jacobian(point, get_length_scale(flow, point), block, factors)
                    for flow, point in zip(self._flows, points, strict=True)
                ]
                for factors in ((1, 1), (2, 1), (1, 2))
            ]
        )

    def _find_free_coordinates(self, jacobian: Floats, zero_count: int) -> np.ndarray:
        """Return which coordinates the `zero_count` slowest modes of `jacobian` move.

        Units may be renumbered, so all overlaps count as one, and so do a variable's entries.
        """
        flow, basis = self._flows[0], self._flows[0].basis
        if not zero_count:
            return np.zeros(basis.size, bool)
        values, vectors = np.linalg.eig(jacobian)
        weights = np.abs(vectors[:, np.argsort(np.abs(values))[:zero_count]]).max(axis=1)
        is_moved = weights > np.sqrt(flow.precision.root_tolerance)
        return np.isin(basis.variable_indices, basis.variable_indices[basis.mode_indices][is_moved])


def count_unstable_modes(jacobian: Floats) -> int:
    """Return how many eigenvalues of `jacobian` have a real part above their roundoff."""
    values = np.linalg.eigvals(jacobian)
    return int((values.real > _ROUNDOFF * np.abs(values).max()).sum())


def _estimate_eigenvalues(jacobians: Floats) -> np.ndarray:
    """Return four rows, for the mean over the repeats of `jacobians[step, repeat]`.

    They are its eigenvalues in ascending order, their changes when each step is doubled, and the
    jackknife standard errors of their real parts.
    """
    count, means = jacobians.shape[1], jacobians.mean(axis=1)
    values, *coarse = np.sort_complex(np.linalg.eigvals(means))
    standard_errors = np.zeros(len(values))
    if count > 1:
        leave_one_out = np.linalg.eigvals((count * means[0] - jacobians[0]) / (count - 1))
        standard_errors = np.sort(leave_one_out.real).std(axis=0) * np.sqrt(count - 1)
    return np.array([values, *(coarse - values), standard_errors])


def _resolve_signs(values: np.ndarray, changes: Floats, standard_errors: Floats) -> Floats:
    """Return the signs of the real parts of `values`, or 0 where their error includes 0.

    `changes` and `standard_errors` come from `_estimate_eigenvalues`. Normal to the boundary, a
    rule of signs has an eigenvalue that diverges as the step shrinks. Its sign is certain, and it
    is excluded from the roundoff scale.
    """
    real, sizes, total_change = values.real, np.abs(values), np.abs(changes).sum(axis=0)
    scale = sizes[total_change <= 0.1 * sizes].max(initial=0.0)
    is_divergent = (changes[0] * real < 0) & (np.abs(real) > np.sqrt(_ROUNDOFF) * scale)
    truncation = _TRUNCATION_FACTOR * np.where(is_divergent, np.abs(changes[1]), total_change)
    error = _ROUNDOFF * scale + truncation + _STANDARD_ERRORS * standard_errors
    return np.sign(real) * (np.abs(real) > error)
