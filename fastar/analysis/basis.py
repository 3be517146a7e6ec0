"""The subspaces of order parameters in which fixed points are searched for.

"full" has all overlaps. "symmetric" has the states that are unchanged when students and teachers
are renumbered together. "diagonal" also sets the off-diagonal overlaps to 0. It is in general not
invariant, so the flow is projected onto it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastar.analysis.coordinates import Coordinates
from fastar.compiler import BoundRule
from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.matrices import GRAM_ROUNDOFF, label_exchangeable_vectors
from fastar.model.model import count_overlaps
from fastar.model.state import Start, State
from fastar.model.state.start import build_initial_variables
from fastar.model.state.symmetry import classify_units, is_symmetric
from fastar.numerics.arrays import Floats, Integers

MAX_DIMENSION = 700


class SubspaceBasis(Coordinates):
    """The coordinates of the subspace `name`, or of one of the blocks from `list_blocks`.

    `start` supplies what the flow conserves: the variables for which `is_dynamic` is false, and on
    the sphere the students' lengths. There, a point specifies only each student's direction, and
    `mode_indices` lists the independent coordinates.
    """

    def __init__(self, model: Model, start: Start, is_dynamic: np.ndarray, name: str) -> None:
        rows = (*_build_overlap_rows(model, name), _build_variable_rows(model, is_dynamic, name))
        super().__init__(rows, 1, model.K)
        self.model, self.start, self.is_dynamic, self.name = model, start, is_dynamic, name
        self.constant_variables = np.where(is_dynamic, 0.0, start.state.variables)
        self.squared_radii = start.Q.diagonal() if model.sphere else None
        # On the sphere, the diagonal of `across` is determined by the other coordinates.
        is_diagonal = self.rows[1][:, :: model.K + 1].any(axis=1)
        self._radial_indices = self._ends[0] + np.flatnonzero(is_diagonal & model.sphere)
        self.mode_indices: Integers = np.delete(np.arange(self.size), self._radial_indices)

    def with_name(self, name: str) -> SubspaceBasis:
        """Return the basis of the subspace or block `name`, for the same model and start."""
        return SubspaceBasis(self.model, self.start, self.is_dynamic, name)

    def list_blocks(self) -> list[tuple[SubspaceBasis, int]]:
        """Return the diagonal blocks of the full Jacobian at a point, with their multiplicities.

        The first is this subspace, and only the symmetric one has others. At its points, the
        Jacobian commutes with renumbering the units. By Schur's lemma it then has one small block
        for each irreducible representation of the permutations, repeated as often as that has
        dimensions. So the cost of the whole spectrum does not grow with the number of overlaps.
        """
        K = self.model.K
        dimensions = {
            "standard": K - 1,
            "symmetric pairs": K * (K - 3) // 2,
            "antisymmetric pairs": (K - 1) * (K - 2) // 2,
        }
        others = dimensions.items() if self.name == "symmetric" else ()
        return [(self, 1), *((self.with_name(name), count) for name, count in others if count > 0)]

    @cached_property
    def variable_indices(self) -> Integers:
        """For each coordinate, the index of the variable that it changes, or -1 for an overlap."""
        stops = [entries.stop for entries in self.model.variable_slices.values()]
        first_entries = [np.flatnonzero(row)[0] for row in self.rows[2]]
        indices = np.searchsorted(stops, first_entries, side="right")
        return np.concatenate([np.full(self._ends[1], -1), indices])

    def split_point(self, point: Floats) -> tuple[Floats, Floats, Floats]:
        """Return `along`, `across` and the variables of `point`, without the block axis."""
        along, across, variables = self.expand(point)
        return along[..., 0, :, :], across[..., 0, :, :], variables

    def to_state(self, point: Floats) -> State:
        """Return the state at `point`, with the constant variables, rescaled to any sphere."""
        along, across, variables = self.split_point(point)
        if self.squared_radii is not None:
            with np.errstate(all="ignore"):
                squared_lengths = _compute_squared_lengths(along, across)
                factors = np.sqrt(self.squared_radii / squared_lengths)[..., None]
            along, across = along * factors, across * factors * factors.mT
        return State(
            along[..., None, :, :], across[..., None, :, :], variables + self.constant_variables
        )

    def project_to_sphere(self, point: Floats) -> Floats:
        """Return `point` with the students rescaled to the sphere, if the model has one."""
        return point if self.squared_radii is None else self.project(*self.to_state(point))

    def compute_max_length(self, point: Floats) -> float:
        """Return the length of the longest student at `point`."""
        return float(np.sqrt(abs(_compute_squared_lengths(*self.split_point(point)[:2])).max()))

    def compute_variable_scales(self, variables: Floats) -> Floats:
        """Return a scale for each entry of `variables`: its variable's peak, now or initially."""
        scales, declared = np.ones(len(variables)), build_initial_variables(self.model, {})
        for entries in self.model.variable_slices.values():
            initial_scale = (
                abs(self.start.state.variables[entries]).max() or abs(declared[entries]).max()
            )
            scales[entries] = max(initial_scale or 1.0, abs(variables[entries]).max())
        return scales

    def compute_scales(self, variables: Floats, length: float) -> Floats:
        """Return a scale for each coordinate, near these `variables` and students of `length`."""
        scales = length**self.length_powers
        scales[self._ends[1] :] = np.abs(self.rows[2]) @ self.compute_variable_scales(variables)
        return scales

    def compute_scales_at(self, point: Floats, length: float) -> Floats:
        """Return `compute_scales` for the variables of `point`."""
        return self.compute_scales(self.split_point(point)[2], length)

    def compute_tangents(self, along: Floats) -> Floats:
        """Return a unit step for each of `mode_indices`, tangent to the sphere at `along`."""
        steps = np.eye(self.size)
        if len(self._radial_indices):
            along_steps, across_steps, _ = self.split_point(steps)
            Q_changes = 2 * (along_steps * along).sum(axis=-1) + across_steps.diagonal(
                axis1=1, axis2=2
            )
            steps[:, self._radial_indices] -= Q_changes @ np.linalg.pinv(
                Q_changes[self._radial_indices]
            )
        return steps[self.mode_indices]

    def has_identical_units(self, model: Model) -> bool:
        """Return whether the units of `model` differ only in overlaps and dynamic variables."""
        has_equal_radii = self.squared_radii is None or not np.ptp(self.squared_radii)
        return (
            has_equal_radii
            and not np.concatenate(classify_units(model, self.constant_variables)).any()
        )

    def is_symmetric_subspace_invariant(self, model: Model) -> bool:
        """Return whether the flow of `model` stays within the symmetric subspace."""
        T = model.teachers.T
        is_independent = np.linalg.eigvalsh(T)[0] > GRAM_ROUNDOFF * T.max()
        is_exchangeable = (
            model.K == model.M and is_independent and not label_exchangeable_vectors(T).any()
        )
        is_rule_symmetric = is_symmetric(model) or (
            model.K == 1 and model.teachers.are_exchangeable
        )
        return bool(is_exchangeable and is_rule_symmetric and self.has_identical_units(model))


def choose_basis(
    models: Sequence[Model], start: Start, requested: str | None, key: str
) -> SubspaceBasis:
    """Return one basis for all `models`, of the `requested` subspace.

    The default is "symmetric" if that is invariant, else "full". Raise `SpecError`, naming the
    spec's `key`, if the flow has no fixed points or the models do not allow the subspace.
    """
    model, table, T = models[0], key.partition(".")[0], models[0].teachers.T
    if scheduled_key := next(iter(model.schedules), None):
        name = scheduled_key if "." in scheduled_key else f"model.{scheduled_key}"
        raise SpecError(f"{table}: {name} has a schedule, so the flow has no fixed points")
    if model.data.block_count > 1:
        raise SpecError(
            f"{table}: fixed points require one block of inputs, but [data] has "
            f"{model.data.block_count}; let [theory] run to a large α instead"
        )
    bound_rules = [BoundRule(each) for each in models]
    if bound_rules[0].reads_alpha:
        raise SpecError(f"{table}: the rule reads p.alpha, so its flow has no fixed points")
    is_dynamic = np.any([each.find_updated_variables() for each in bound_rules], axis=0)
    diagonal = SubspaceBasis(model, start, is_dynamic, "diagonal")
    is_invariant = all(map(diagonal.is_symmetric_subspace_invariant, models))
    requirement = (
        "units that are alike in their sized parameters, variables, radii, means and spikes"
    )
    if requested == "symmetric" and not is_invariant:
        raise SpecError(
            f"{key}: the symmetric subspace needs K = M, a permutation-symmetric rule, "
            f"interchangeable, independent teachers, and {requirement}; use 'full'"
        )
    is_square = model.K == model.M and model.teachers.are_exchangeable
    if requested == "diagonal" and not (is_square and np.array_equal(T, T[0, 0] * np.eye(len(T)))):
        raise SpecError(
            f"{key}: the diagonal subspace needs a committee with K = M, and a number for T"
        )
    if requested == "diagonal" and not all(map(diagonal.has_identical_units, models)):
        raise SpecError(f"{key}: the diagonal subspace needs {requirement}")
    name = requested or ("symmetric" if is_invariant else "full")
    size = is_dynamic.sum() + count_overlaps(model) * (name == "full")
    if size > MAX_DIMENSION:
        raise SpecError(
            f"{key}: the {name} space has {size} dimensions; the limit is {MAX_DIMENSION}"
        )
    return diagonal.with_name(name)


def _compute_squared_lengths(along: Floats, across: Floats) -> Floats:
    return np.square(along).sum(axis=-1) + across.diagonal(axis1=-2, axis2=-1)


def _build_overlap_rows(model: Model, name: str) -> tuple[Floats, Floats]:
    """Return orthogonal bases, as rows, of the flattened matrices `along` and `across`."""
    K = model.K
    if name == "full":
        eigenvalues, vectors = np.linalg.eigh(model.teachers.tracked_vectors.T @ model.dual_basis)
        along = np.kron(np.eye(K), vectors[:, eigenvalues > 0.5].T).astype(np.float64)
        unit_matrices = np.eye(K * K).reshape(K, K, K, K)[np.triu_indices(K)]
        return along, (unit_matrices + unit_matrices.transpose(0, 2, 1)).reshape(
            len(unit_matrices), -1
        )
    matrices = np.array([matrix for matrix in _list_basis_matrices(K, name) if matrix.any()])
    is_symmetric_matrix = (matrices == matrices.mT).all(axis=(1, 2))
    return matrices.reshape(-1, K * K), matrices[is_symmetric_matrix].reshape(-1, K * K)


def _list_basis_matrices(K: int, name: str) -> list[Floats]:
    """Return the K × K matrices that span the subspace or the block `name`. Some may be 0.

    Those of a block all transform in the same way when the units are renumbered.
    """
    identity, ones = np.eye(K), np.ones(K)
    if name == "diagonal":
        return [identity]
    if name == "symmetric":
        return [identity, 1 - identity]
    contrast = identity[0] - identity[1]
    if name == "standard":
        rows = np.outer(contrast, ones) * (1 - identity)
        return [np.diag(contrast), rows + rows.T, rows - rows.T]
    if name == "symmetric pairs":
        pairs = np.outer(contrast, identity[2] - identity[3])
        return [pairs + pairs.T]
    pairs = np.outer(contrast, identity[1] - identity[2])
    return [pairs - pairs.T]


def _build_variable_rows(model: Model, is_dynamic: np.ndarray, name: str) -> Floats:
    """Return an orthogonal basis, as rows, of the dynamic variables in the subspace `name`."""
    rows: list[Floats] = []
    for variable, entries in model.variable_slices.items():
        axes = np.eye(len(is_dynamic))[entries]
        is_per_unit = isinstance(model.rule.variables[variable].size, str)
        if name in ("diagonal", "symmetric") and is_per_unit:
            rows.append(axes.sum(axis=0))
        elif name in ("diagonal", "symmetric", "full"):
            rows.extend(axes)
        elif name == "standard" and is_per_unit:
            rows.append(axes[0] - axes[1])
    masked = np.reshape(rows, (len(rows), len(is_dynamic))) * is_dynamic
    return masked[masked.any(axis=1)]
