"""The symmetries of a model's units, and the permutation that gives a replica a standard order."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from xarray import Dataset, DataTree

from fastar.curves.results import list_learned_variables, parse_spec
from fastar.numerics.arrays import Floats, Integers
from fastar.runner.storage.layout import parse_swept_values

type ReplicaMask = NDArray[np.bool_]

UNIT_AXES = ("student", "student2", "teacher")
COSINE_TOLERANCE = 0.2  # cosines to orthogonal teachers that differ by less may be noise
_DIAGONAL_BONUS = 0.05  # in tolerances: ties go to the student with the teacher's own index
_ANTIPARALLEL_WEIGHT = 0.9  # of a parallel and an antiparallel student, the first is assigned

# A result does not record its rule's declaration, and importing a rule imports Numba.
# A test compares these two tables with the declarations of the built-in rules.
SYMMETRIC_RULES = ("ar", "sgd")
PER_TEACHER_KEYS = ("model.v_teacher", "data.means", "data.spikes")


class UnitSymmetry(NamedTuple):
    """The transformations of the units that leave a model unchanged."""

    permutes_students: bool
    permutes_teachers: bool  # those that T does not distinguish
    flips_signs: bool  # whether a student may be antiparallel to its teacher at no cost


class UnitPermutation(NamedTuple):
    """A signed permutation for each replica; all arrays are [replica, new index]."""

    students: NDArray[np.integer]  # the old indices
    teachers: NDArray[np.integer]
    signs: NDArray[np.integer]  # of the students

    @classmethod
    def make_identity(cls, replica_count: int, K: int, M: int) -> Self:
        """Return the identity on `K` students and `M` teachers, for `replica_count` replicas."""
        rows = np.arange(K), np.arange(M), np.ones(K)
        return cls(*(np.tile(row.astype(np.int8), (replica_count, 1)) for row in rows))

    def select_replicas(self, replicas: ReplicaMask | slice) -> Self:
        """Return the permutations of `replicas`."""
        return type(self)(*(array[replicas] for array in self))

    def differs_from_identity(self) -> ReplicaMask:
        """Return for each replica whether any unit changes its index or its sign."""
        identity = self.make_identity(1, self.students.shape[1], self.teachers.shape[1])
        return np.logical_or.reduce(np.hstack(self) != np.hstack(identity), axis=1)

    def drop_reordering(self) -> Self:
        """Return the sign flips alone, with every unit at its old index."""
        (replica_count, K), M = self.students.shape, self.teachers.shape[1]
        signs = np.take_along_axis(self.signs, self.students.argsort(), 1)
        return self.make_identity(replica_count, K, M)._replace(signs=signs)

    def permute_values(
        self, values: Floats, axes: Sequence[Hashable] = ("student", "teacher"), is_odd: bool = True
    ) -> Floats:
        """Return `values` [replica, *axes, ...] permuted, and with students' signs if `is_odd`."""
        replicas = np.arange(len(values))[:, None]
        for axis_index, axis in enumerate(axes, 1):
            if axis in UNIT_AXES:
                order = self.teachers if axis == "teacher" else self.students
                permuted = np.moveaxis(values, axis_index, 1)[replicas, order]
                if is_odd and axis != "teacher":
                    permuted *= np.expand_dims(self.signs, tuple(range(2, permuted.ndim)))
                values = np.moveaxis(permuted, 1, axis_index)
        return values

    def compose_with_inverse(self, reference: Self) -> Self:
        """Return each permutation followed by the inverse of the single one in `reference`."""
        students, teachers = reference.students[0].argsort(), reference.teachers[0].argsort()
        signs = (self.signs * reference.signs)[:, students]
        return type(self)(self.students[:, students], self.teachers[:, teachers], signs)


def infer_symmetry(result: DataTree, group: Dataset) -> UnitSymmetry:
    """Return the symmetry of the model that the spec of `result` gives at the point of `group`."""
    spec = parse_spec(result)
    teachers = all(_is_uniform(_get_setting(spec, group, key)) for key in PER_TEACHER_KEYS)
    if _get_setting(spec, group, "model.rule") not in SYMMETRIC_RULES:
        return UnitSymmetry(permutes_students=False, permutes_teachers=teachers, flips_signs=True)
    activation = _get_setting(spec, group, "model.activation")
    learns_second_layer = "v" in list_learned_variables(group)
    students = learns_second_layer or _is_uniform(_get_setting(spec, group, "start.v"))
    # An even activation ignores the sign, and a learned second layer absorbs that of an odd one.
    flips_signs = activation == "square" or (learns_second_layer and activation != "relu")
    return UnitSymmetry(students, teachers, flips_signs)


def _get_setting(spec: dict[str, Any], group: Dataset, key: str) -> Any:
    """Return the value of `key` at the point of `group`, or its schedule's values in `spec`."""
    for coordinate in group.coords.values():
        if coordinate.attrs.get("key") == key:
            lists = coordinate.attrs.get("values")
            return parse_swept_values(lists)[coordinate.item()] if lists else coordinate.item()
    table, _, name = key.partition(".")
    return spec.get("schedule", {}).get(key, {}).get("values", spec.get(table, {}).get(name))


def _is_uniform(value: Any) -> bool:
    """Return whether `value`, or each list nested in it, is the same for all units."""
    if not isinstance(value, list):
        return True
    if any(isinstance(row, list) for row in value):
        return all(map(_is_uniform, value))
    return not np.ptp(value)


def find_standard_order(
    rho: Floats,
    T: Floats,
    teacher_classes: Integers,
    may_flip: ReplicaMask,
    reference: UnitPermutation | None = None,
) -> UnitPermutation:
    """Return the permutations that put each teacher's student on the diagonal of `rho`.

    `rho` is [replica, student, teacher], and `T` the teachers' overlaps. Teachers with equal
    `teacher_classes` are sorted, the best learnt first. Signs change only where `may_flip`. With a
    `reference`, the target is the order that it was computed from. A replica gets the identity if
    its cosines would change by no more than the tolerance.
    """
    cosines, tolerance = np.nan_to_num(rho / np.sqrt(T.diagonal())), compute_cosine_tolerance(T)
    # Without sign flips, no permutation changes the cosines by more than their range.
    minima, maxima = cosines.min(axis=(1, 2)), cosines.max(axis=(1, 2))
    can_change = (maxima - minima > tolerance) | (may_flip & (minima < 0))
    can_change |= reference is not None and (reference.signs < 0).any()
    replicas = np.flatnonzero(can_change)
    cosines = cosines[replicas]
    candidate = _sort_units(cosines, tolerance, teacher_classes, may_flip[replicas])
    if reference is not None:
        candidate = candidate.compose_with_inverse(reference)
    is_significant = (
        np.abs(candidate.permute_values(cosines) - cosines).max(axis=(1, 2)) > tolerance
    )
    permutation = UnitPermutation.make_identity(*rho.shape)
    for target, source in zip(permutation, candidate, strict=True):
        target[replicas[is_significant]] = source[is_significant]
    return permutation


def compute_cosine_tolerance(T: Floats) -> float:
    """Return the least significant difference of cosines, smaller if teachers in `T` align."""
    lengths = np.sqrt(T.diagonal())
    max_cosine = (T / np.outer(lengths, lengths))[~np.eye(len(T), dtype=bool)].max(initial=0)
    return COSINE_TOLERANCE * max(1 - max_cosine, 1e-3)


def assign_students(scores: Floats) -> Integers:
    """Return each teacher's student, or −1, maximising the sum of `scores` [replica, k, m]."""
    replica_count, K, M = scores.shape
    # Each unit of the smaller layer gets a partner. If their best ones differ, those are optimal.
    costs = -scores if K <= M else -scores.swapaxes(1, 2)
    partners = costs.argmin(axis=2)
    has_conflict = (np.diff(np.sort(partners)) == 0).any(axis=1)
    if has_conflict.any():
        partners[has_conflict] = [linear_sum_assignment(cost)[1] for cost in costs[has_conflict]]
    if K > M:
        return partners
    students = np.full((replica_count, M), -1)
    np.put_along_axis(students, partners, np.arange(K), 1)
    return students


def _sort_units(
    cosines: Floats, tolerance: float, teacher_classes: Integers, may_flip: ReplicaMask
) -> UnitPermutation:
    """Return the standard order of `cosines`, with parameters as in `find_standard_order`."""
    replica_count, K, M = cosines.shape
    unsigned = np.maximum(cosines, -_ANTIPARALLEL_WEIGHT * cosines)
    scores = np.where(may_flip[:, None, None], unsigned, cosines)
    assigned = assign_students(scores + _DIAGONAL_BONUS * tolerance * np.eye(K, M))
    teachers = _sort_teachers(np.round(scores / tolerance), assigned, teacher_classes)
    students = _sort_students(
        np.take_along_axis(scores, teachers[:, None, :], 2),
        np.take_along_axis(assigned, teachers, 1),
    )
    permutation = UnitPermutation(students, teachers, np.ones((replica_count, K), int))
    permuted = permutation.permute_values(cosines)
    is_antiparallel = -permuted.min(axis=2) > np.maximum(permuted.max(axis=2), COSINE_TOLERANCE / 2)
    permutation.signs[may_flip[:, None] & is_antiparallel & (np.arange(K) < M)] = -1
    return permutation


def _sort_teachers(scores: Floats, assigned: Integers, classes: Integers) -> Integers:
    """Return the teachers' order: within each of `classes`, by `assigned` and then by `scores`."""
    keys = -scores.sum(axis=1), -scores.max(axis=1), assigned < 0
    ranked = np.lexsort((*keys, np.broadcast_to(classes, assigned.shape)))
    return ranked[:, classes.argsort(kind="stable").argsort()]


def _sort_students(scores: Floats, assigned: Integers) -> Integers:
    """Return the students' order: the `assigned` ones, then the rest by teacher and by `scores`."""
    _, K, M = scores.shape
    is_assigned = assigned[:, None, :] == np.arange(K)[:, None]
    nearest = np.where(scores.max(axis=2) > COSINE_TOLERANCE, np.abs(scores).argmax(axis=2), M)
    rank = np.where(is_assigned.any(axis=2), is_assigned.argmax(axis=2), M + nearest)
    return np.lexsort((-scores.max(axis=2), rank))
