"""Checks `symmetric=True`. A false claim would keep the flow on an unstable plateau."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastar.compiler.tiles import ABSENT
from fastar.compiler.validation.invariance import InvarianceCheck
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.numerics.arrays import Floats, Integers
from fastar.rules.contract import Size, resolve_size


class _UnitOrder(NamedTuple):
    """A permutation of the students and of the teachers, as the source index of each unit."""

    students: Integers
    teachers: Integers

    def get_array_sources(self, *sizes: Size) -> Integers:
        """Return the source index of each entry, for concatenated arrays of `sizes`."""
        source = np.zeros(0, np.int64)
        for size in sizes:
            order = resolve_size(size, *self) if isinstance(size, str) else np.arange(size)
            source = np.append(source, len(source) + order)
        return source

    def get_matrix_sources(self, columns: Size) -> Integers:
        """Return the source index of each entry, for a flattened K × `columns` matrix."""
        order = self.get_array_sources(columns)
        return np.add.outer(self.students * len(order), order).ravel()


class SymmetryCheck(InvarianceCheck):
    """Evaluates the same patterns under several permutations of the units."""

    claim = "symmetric=True"
    reorders_arithmetic = True

    def __init__(
        self, instance: RuleInstance, roles: tuple[str, ...], width: int, is_thorough: bool
    ) -> None:
        super().__init__(instance, roles, width, is_thorough)
        self._unit_orders = _list_generators(instance.model.K, instance.model.M)
        self._row_sources = [_get_row_sources(instance, order) for order in self._unit_orders]
        step_sources = np.array([_get_step_sources(instance, order) for order in self._unit_orders])
        # An index that undoes each variant's permutation of the steps.
        self._inverse_index = (
            np.arange(len(step_sources))[:, None],
            slice(None),
            step_sources.argsort(),
        )

    def _make_variants(self, instance: RuleInstance) -> Iterator[Floats]:
        return (self._base_tiles[:, 0, source] for source in self._row_sources)

    def _describe_variant(self, variant: int) -> str:
        students = self._unit_orders[variant].students
        units = "students" if (students != np.arange(len(students))).any() else "teachers"
        return f"when the {units} are renumbered"

    def _get_hint(self, instance: RuleInstance) -> str:
        rule, units = instance.model.rule, {instance.model.M: "M", instance.model.K: "K"}
        sizes = {"normals": rule.normals, "uniforms": rule.uniforms}
        sizes |= dict((*instance.shape.layout.lists, *instance.shape.variables))
        for name, size in sizes.items():
            if isinstance(size, int) and size > 1 and size in units:
                return f"; if `{name}` has a number for each unit, give its size as {units[size]!r}"
        return ""

    def _apply_role(self, instance: RuleInstance, role: str, tiles: Floats) -> None:
        if "T" not in instance.shape.reads and not instance.shape.layout.lists:
            instance.apply_to_tiles(role, tiles)
            return
        for variant, order in zip(tiles, self._unit_orders, strict=True):
            values = instance.shape.layout.permute_units(instance.values, *order)
            instance._replace(values=values).apply_to_tiles(role, variant)

    def _align_steps(self, steps: Floats) -> Floats:
        return steps[self._inverse_index]


def _list_generators(K: int, M: int) -> list[_UnitOrder]:
    """Return the identity, and a swap and a rotation of each kind of unit.

    These generate all permutations of `K` students and `M` teachers.
    """

    def list_permutations(count: int) -> list[Integers]:
        swap, rotation = np.r_[1, 0, 2:count], np.roll(np.arange(count), 1)
        return [swap, rotation][: count - 1]

    students, teachers = np.arange(K), np.arange(M)
    return [
        _UnitOrder(students, teachers),
        *(_UnitOrder(permutation, teachers) for permutation in list_permutations(K)),
        *(_UnitOrder(students, permutation) for permutation in list_permutations(M)),
    ]


def _get_row_sources(instance: RuleInstance, order: _UnitOrder) -> Integers:
    """Return the source index of each row of a tile that is permuted by `order`."""
    rows, rule, source = (
        instance.shape.rows,
        instance.model.rule,
        np.arange(instance.shape.rows.total),
    )
    for first_row, entries in (
        (0, order.get_array_sources("K", "M")),
        (rows.normal, order.get_array_sources(rule.normals, rule.uniforms)),
        (rows.variables, order.get_array_sources(*(size for _, size in instance.shape.variables))),
        (rows.Q, order.get_matrix_sources("K")),
        (rows.R, order.get_matrix_sources("M")),
    ):
        if first_row != ABSENT:
            source[first_row : first_row + len(entries)] = first_row + entries
    return source


def _get_step_sources(instance: RuleInstance, order: _UnitOrder) -> Integers:
    """Return the source index of each step, f and then d, under `order`."""
    source = order.get_array_sources("K", *(size for _, size in instance.shape.variables))
    return (
        np.append(source, len(source) + order.get_matrix_sources("K"))
        if instance.shape.sets_dJ
        else source
    )
