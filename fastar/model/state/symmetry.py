"""Finds the entries of the state that permutation symmetry keeps equal, and lays out y.

A symmetric plateau is unstable, so roundoff or sampling noise would cause a spurious escape from
it. The flow therefore integrates one component for each class of equal entries.

The classes come from colour refinement: each pair of units (students and teachers) gets an integer
colour, and pairs of equal colour have equal overlaps at every α.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastar.model import Model
from fastar.model.matrices import label_exchangeable_vectors
from fastar.model.state.packing import NO_BASE, SCALE_INDEX, StateLayout
from fastar.model.state.start import Start
from fastar.model.teachers import Teachers
from fastar.numerics.arrays import Floats, Integers
from fastar.rules.contract import Size

# Random words for hashing colours, of which there are at most (K + M)² ≤ 2¹⁴.
_HASH_WORDS = np.random.default_rng(0).integers(2**63, size=(3, 2**14), dtype=np.uint64)


class _UnitLabels(NamedTuple):
    """A label for each student and teacher. Only units with equal labels can be exchanged."""

    students: tuple[int, ...]
    teachers: tuple[int, ...]
    variable_sizes: tuple[Size, ...]


def build_state_layout(model: Model, start: Start) -> StateLayout:
    """Return the layout of y for `model`, with the symmetries that `start` has."""
    return _build_layout(
        start, model.teachers, _label_units(model, start.state.variables), is_symmetric(model)
    )


def _label_units(model: Model, variables: Floats) -> _UnitLabels:
    """Label the units by their per-unit data keys, parameters and `variables`, not overlaps."""
    rows = {"K": [np.zeros(model.K)], "M": [model.data.spikes, *model.data.means]}
    for name, declared in model.rule.parameters.items():
        if declared.size in rows:
            schedule = model.schedules.get(name)
            scheduled_rows = schedule.values if schedule and schedule.values.ndim > 1 else ()
            rows[declared.size] += [model.parameter_values[name], *scheduled_rows]
    sizes = {name: variable.size for name, variable in model.rule.variables.items()}
    for name, entries in model.variable_slices.items():
        if (size := sizes[name]) in rows:
            rows[size].append(variables[entries])
    students, teachers = (list(zip(*rows[size], strict=True)) for size in "KM")
    student_labels, teacher_labels = (
        tuple(map(units.index, units)) for units in (students, teachers)
    )
    return _UnitLabels(student_labels, teacher_labels, tuple(sizes.values()))


@lru_cache(maxsize=8)  # the points of a sweep mostly share their start and their teachers
def _build_layout(
    start: Start, teachers: Teachers, labels: _UnitLabels, has_symmetry: bool
) -> StateLayout:
    Q, R, K = start.Q, start.R, len(start.Q)
    if has_symmetry:
        C = _colour_overlaps(
            np.block([[Q, R], [R.T, teachers.T]]), labels.students + labels.teachers
        )
        colours = _refine_colours(C, K)
    else:
        colours = np.arange((K + R.shape[1]) ** 2).reshape(K + R.shape[1], -1)
    # `along` and the symmetric `across` of one block, side by side. Each block repeats the classes.
    block_classes = _compute_ranks(
        np.hstack([colours[:K, K:], np.minimum(colours[:K, :K], colours[:K, :K].T)])
    )
    block_offsets = (block_classes.max() + 1) * np.arange(len(start.state.along))
    indices = 1 + block_classes + block_offsets[:, None, None]  # y[0] is the scale
    along, across = indices[..., :-K].copy(), indices[..., -K:].copy()
    unit_colours = {
        "K": colours.diagonal()[:K],
        "M": colours.diagonal()[K:][: len(labels.teachers)],
    }
    variables = np.zeros(0, np.int64)
    for size in labels.variable_sizes:
        classes = _compute_ranks(unit_colours[size]) if isinstance(size, str) else np.arange(size)
        variables = np.append(variables, variables.max(initial=indices.max()) + 1 + classes)
    multiplicities = np.bincount(np.append(indices, variables))
    multiplicities[SCALE_INDEX], scale_power = 1, np.zeros(len(multiplicities), np.int64)
    scale_power[along], scale_power[across] = 1, 2
    base_index = _assign_base_indices(
        along, _find_teacher_representatives(teachers.T, labels, has_symmetry), len(multiplicities)
    )
    student_indices, students = np.zeros((len(multiplicities), 2), np.int64), np.arange(K)
    student_indices[along, 0] = students[:, None]
    student_indices[across] = np.stack(np.meshgrid(students, students), axis=-1)
    return StateLayout(
        along, across, variables, base_index, scale_power, student_indices, 1 / multiplicities
    )


def _colour_overlaps(gram: Floats, labels: tuple[int, ...]) -> Integers:
    """Return integer colours that are equal for equal overlaps, with `labels` on the diagonal."""
    return _compute_ranks(gram) * len(gram) + np.diag(labels)


def _assign_base_indices(
    along: Integers, representatives: Integers, component_count: int
) -> Integers:
    """Return `StateLayout.base_index` for a y with `component_count` components.

    A student's overlap with teacher m is stored relative to that with `representatives[m]`. A base
    never has a base itself.
    """
    base = np.full(component_count, NO_BASE, np.int64)
    for index, first in zip(along.flat, along[..., representatives].flat, strict=True):
        root = first if base[first] == NO_BASE else base[first]
        if root != index and base[index] == NO_BASE and index not in base:
            base[index] = root
    return base


def is_symmetric(model: Model) -> bool:
    """Return whether `model` is invariant under permutations of students and of teachers."""
    return model.rule.symmetric and model.teachers.are_exchangeable


def classify_units(model: Model, variables: Floats) -> tuple[Integers, Integers]:
    """Return for each student, and each teacher, the first that differs only in its overlaps."""
    labels = _label_units(model, variables)
    return np.array(labels.students), np.array(labels.teachers)


def _find_teacher_representatives(T: Floats, labels: _UnitLabels, has_symmetry: bool) -> Integers:
    """Return for each teacher the first that is exchangeable with it, possibly itself.

    A variable of size "M" would carry part of the asymmetry, so it rules out all exchanges.
    """
    if not has_symmetry or "M" in labels.variable_sizes:
        return np.arange(len(T))
    return label_exchangeable_vectors(_colour_overlaps(T, labels.teachers))


def _refine_colours(C: Integers, K: int) -> Integers:
    """Return the stable Weisfeiler–Leman refinement of `C`, whose first `K` units are students.

    Two pairs keep the same colour while they form the same triangles with the other units.
    """
    is_teacher = np.arange(len(C)) >= K
    colours = _compute_ranks(4 * _compute_ranks(C) + 2 * is_teacher[:, None] + is_teacher)
    while True:
        # The matrix product hashes the multiset of (colours[i, k], colours[k, j]) over all k.
        refined = _compute_ranks(
            _HASH_WORDS[0, colours] + _HASH_WORDS[1, colours] @ _HASH_WORDS[2, colours]
        )
        if refined.max() == colours.max():
            return colours
        colours = refined


def _compute_ranks(values: np.ndarray) -> Integers:
    """Return the index of each entry of `values` among their sorted distinct values."""
    return np.searchsorted(np.unique(values), values)
