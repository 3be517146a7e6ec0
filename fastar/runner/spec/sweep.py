"""The axes of a sweep, and the points of their Cartesian product.

A *line* is one entry of [sweep]. It names one key, or several keys that vary together, and each of
its *rows* has one value for each key. Every key has a `SweepAxis`. The points are the product of
the lines.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from fastar.errors import SpecError
from fastar.runner.spec.document import Document, split_keys
from fastar.runner.spec.limits import MAX_POINTS
from fastar.runner.spec.tables import TABLE_NAMES, Flag, TableSchema
from fastar.runner.spec.validation import suggest_table, validate_table
from fastar.runner.spec.values import (
    RangeValue,
    format_value,
    make_integer_validator,
    make_real_validator,
    round_coordinate,
)

# For each swept key, an index into its axis. An omitted key has index 0.
SweepPoint = dict[str, int]


class SweepAxis(NamedTuple):
    """One swept key and its values."""

    key: str  # "seed" or "table.name"
    values: list[Any]
    line: str  # its entry in [sweep]: the key, or "table.name, table.name" for several

    @property
    def table(self) -> str:
        """The table of the key; "" for the root."""
        return self.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        """The key without its table."""
        return self.key.rpartition(".")[2]


class _RangeSchema(TableSchema):
    """A range of values: `{ from, to, count, log }`."""

    start: Annotated[float, make_real_validator(at_least=-1e100, at_most=1e100)] = Field(
        alias="from"
    )
    to: Annotated[float, make_real_validator(at_least=-1e100, at_most=1e100)]
    count: Annotated[int, make_integer_validator(2, MAX_POINTS)]
    log: Flag = False


def parse_axes(sweep: Document) -> list[SweepAxis]:
    """Return the axes of the flattened `sweep` table. `Spec` validates their values later."""
    axes: list[SweepAxis] = []
    for line, entry in sweep.items():
        for axis in _parse_line(line, entry):
            _check_key(axis)
            if any(axis.key == other.key for other in axes):
                raise SpecError(f"sweep: {axis.key} is swept twice")
            axes.append(axis)
        if (point_count := count_points(axes)) > MAX_POINTS:
            raise SpecError(
                f"sweep: has {point_count:,} points or more; the limit is {MAX_POINTS:,}"
            )
    return axes


def serialize_axes(axes: Sequence[SweepAxis]) -> Document:
    """Return the [sweep] table for `axes`: the inverse of `parse_axes`."""
    return {
        line: list(map(list, list_rows(line_axes))) if line_axes[1:] else line_axes[0].values
        for line, line_axes in group_axes_by_line(axes).items()
    }


def _parse_line(line: str, entry: Any) -> list[SweepAxis]:
    """Return an axis for each key in `line`, with its values from `entry`."""
    if len(keys := split_keys(line)) == 1:
        return [SweepAxis(line, _parse_values(line, entry), line)]
    rows = entry if isinstance(entry, list) and entry else [entry]
    for row in rows:
        if not (isinstance(row, list) and len(row) == len(keys)):
            raise SpecError(
                f'sweep."{line}": must be a list of rows, each with a value for each of its '
                f"{len(keys)} keys, as in {[[n] * len(keys) for n in (2, 3)]}; "
                f"{format_value(row)} is no such row"
            )
    return [SweepAxis(key, [row[column] for row in rows], line) for column, key in enumerate(keys)]


def _check_key(axis: SweepAxis) -> None:
    """Raise `SpecError` if the key of `axis` is not in a table that can be swept."""
    tables = [name for name in TABLE_NAMES if name not in ("schedule", "sweep")]
    if axis.key == "seed" or axis.table in tables:
        return
    if axis.key == "title":
        raise SpecError("sweep: the title cannot be swept")
    if axis.key.partition(".")[0] == "schedule":
        raise SpecError(f"sweep: {axis.key} cannot be swept, nor can any part of a schedule")
    suggestion = suggest_table(axis.table, [axis.name])
    table = suggestion if suggestion in tables else "model"
    raise SpecError(
        f'sweep: {axis.key!r} is not of the form "table.key". Did you mean "{table}.{axis.name}"?'
    )


def _parse_values(key: str, entry: Any) -> list[Any]:
    """Return the values of the single swept `key`, whose `entry` is a list or a range."""
    label = f'sweep."{key}"'
    if isinstance(entry, list) and entry:
        return entry
    if not isinstance(entry, dict):
        raise SpecError(
            f"{label}: must be a list of values, or a range such as "
            f"{{ from = 0.1, to = 1, count = 10 }}, not {format_value(entry)}"
        )
    return expand_range(label, entry)


def expand_range(label: str, entry: dict[str, Any]) -> list[Any]:
    """Return the values of the range `entry`. `label` names it in error messages."""
    first, last, count, is_logarithmic = validate_table(label, _RangeSchema, entry).values()
    if is_logarithmic and min(first, last) <= 0:
        raise SpecError(f"{label}: a range with log = true must lie above 0")
    values = (np.geomspace if is_logarithmic else np.linspace)(first, last, count)
    if not is_logarithmic:
        values[np.abs(values) < 1e-14 * abs(last - first)] = 0.0  # roundoff at a zero crossing
    return [
        RangeValue(value) for value in (first, *map(round_coordinate, values[1:-1].tolist()), last)
    ]


def group_axes_by_line(axes: Sequence[SweepAxis]) -> dict[str, list[SweepAxis]]:
    """Return `axes` grouped by their line, in order."""
    lines: dict[str, list[SweepAxis]] = {}
    for axis in axes:
        lines.setdefault(axis.line, []).append(axis)
    return lines


def list_rows(line_axes: Sequence[SweepAxis]) -> list[tuple[Any, ...]]:
    """Return the rows of the line whose axes are `line_axes`."""
    return list(zip(*(axis.values for axis in line_axes), strict=True))


def select_lines(
    axes: Sequence[SweepAxis], predicate: Callable[[SweepAxis], bool]
) -> list[SweepAxis]:
    """Return the `axes` of every line in which some axis satisfies `predicate`."""
    lines = {axis.line for axis in axes if predicate(axis)}
    return [axis for axis in axes if axis.line in lines]


def count_points(axes: Sequence[SweepAxis]) -> int:
    """Return the number of points that `axes` span."""
    return math.prod(_get_line_lengths(axes).values())


def get_point(axes: Sequence[SweepAxis], index: int) -> SweepPoint:
    """Return the point with the flat `index` in `axes`, in row-major order over the lines."""
    rows = {}
    for line, length in reversed(_get_line_lengths(axes).items()):
        index, rows[line] = divmod(index, length)
    return {axis.key: rows[axis.line] for axis in axes}


def get_point_index(axes: Sequence[SweepAxis], point: SweepPoint) -> int:
    """Return the flat index of `point` in `axes`: the inverse of `get_point`.

    If the keys of one line have different rows, the highest is used.
    """
    index = 0
    for line_axes in group_axes_by_line(axes).values():
        index = index * len(line_axes[0].values) + max(point[axis.key] for axis in line_axes)
    return index


def _get_line_lengths(axes: Sequence[SweepAxis]) -> dict[str, int]:
    return {axis.line: len(axis.values) for axis in axes}


def describe_point(axes: Sequence[SweepAxis], point: SweepPoint) -> str:
    """Return "key = value, …" for `point` on `axes`."""
    return ", ".join(f"{axis.key} = {format_value(axis.values[point[axis.key]])}" for axis in axes)
