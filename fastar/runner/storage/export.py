"""CSV export. Each float is written with the fewest digits that round-trip exactly."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic_core import SchemaSerializer, core_schema

from fastar.problem import FILL_VALUES
from fastar.runner.storage.layout import (
    allocate_filled,
    make_unique_name,
    parse_swept_values,
)

# Small enough for the text to fit in the CPU cache, and for the allocator to reuse its memory.
_BATCH_CELLS = 2**12

# A tenth faster than `pydantic_core.to_json`, which infers the type of each value.
_FLOAT_SERIALIZER = SchemaSerializer(
    core_schema.list_schema(core_schema.list_schema(core_schema.float_schema())),
    core_schema.CoreConfig(ser_json_inf_nan="null"),
)

# A `bytes` fragment of each CSV row. An axis along which it is constant has length 1.
RowFragments = NDArray[np.object_]


class CsvTable(NamedTuple):
    """The rows of one group: one for each combination of coordinates on `row_axes`.

    A dataset's other axes become columns: Q_0_0, Q_0_1 and so on.
    """

    row_axes: Sequence[str]
    batches: Iterator[xr.Dataset]  # consecutive rows, loaded in memory; at least one batch


class _ColumnSet(NamedTuple):
    """The columns of one dataset or coordinate: one for each element of `shape`."""

    name: str
    shape: tuple[int, ...] = ()


def write_csv(tables: Mapping[str, CsvTable], stream: BinaryIO) -> None:
    """Write `tables` to `stream` under one shared header, holding one batch of each in memory."""
    tables = {
        name: CsvTable(row_axes, map(partial(_drop_final_values, row_axes=row_axes), batches))
        for name, (row_axes, batches) in tables.items()
    }
    first_batches = {name: next(table.batches) for name, table in tables.items()}
    coordinate_columns = [
        _ColumnSet(coordinate)
        for name, batch in first_batches.items()
        for coordinate in _list_row_coordinates(batch, tables[name].row_axes)
    ]
    dataset_columns = [
        _get_column_set(str(name), array.variable, tables[group].row_axes)
        for group, batch in first_batches.items()
        for name, array in batch.data_vars.items()
    ]
    header = list(dict.fromkeys([*coordinate_columns, *dataset_columns]))
    stream.write(b",".join(map(_format_text_cell, _list_column_titles(header))) + b"\n")
    for name, table in tables.items():
        for batch in chain([first_batches.pop(name)], table.batches):
            stream.writelines(_format_batch(name, batch, table.row_axes, header))


def _drop_final_values(batch: xr.Dataset, row_axes: Sequence[str]) -> xr.Dataset:
    """Return `batch` without an optimum's final ε_g, if `row_axes` include α.

    In other groups the same column holds ε_g at the row's α. `curve` ends with the final value.
    """
    if "alpha" not in row_axes:
        return batch
    names = [name for name in ("eps_g", "eps_g_err") if name in batch.data_vars]
    return batch.drop_vars([name for name in names if "alpha" not in batch[name].dims])


def _list_row_coordinates(batch: xr.Dataset, row_axes: Sequence[str]) -> list[str]:
    """Return the coordinates that identify a row: each axis, and the keys swept with it."""
    names = []
    for axis in row_axes:
        names.append(axis)
        names += [str(name) for name, array in batch.coords.items() if array.dims == (axis,)]
    return list(dict.fromkeys(names))


def _get_column_set(name: str, variable: xr.Variable, row_axes: Sequence[str]) -> _ColumnSet:
    return _ColumnSet(
        name, tuple(size for axis, size in variable.sizes.items() if axis not in row_axes)
    )


def _list_column_titles(header: Sequence[_ColumnSet]) -> Iterable[str]:
    """Return a unique title for each column of `header`, after the column "group"."""
    titles = {"group": None}
    for name, shape in header:
        for index in np.ndindex(shape):
            titles[make_unique_name("_".join(map(str, (name, *index))), titles)] = None
    return titles


def _format_batch(
    group: str, batch: xr.Dataset, row_axes: Sequence[str], header: Sequence[_ColumnSet]
) -> Iterator[bytes]:
    """Return the CSV lines for `batch` of `group`, in chunks, with the columns of `header`."""
    arrays = {}
    for name in [*_list_row_coordinates(batch, row_axes), *map(str, batch.data_vars)]:
        variable = batch.variables[name]
        values = _reshape_to_rows(variable, row_axes)
        if "values" in variable.attrs:  # a swept list or matrix, whose coordinate is an index
            values = _list_swept_cells(variable.attrs["values"])[values]
        elif values.dtype.kind == "i" and name in batch.data_vars:
            values = np.where(values == FILL_VALUES[int], b"", values.astype(bytes))
        arrays[_get_column_set(name, variable, row_axes)] = values
    shape = tuple(batch.sizes[axis] for axis in row_axes)
    cells = _format_cells([arrays.get(columns, _make_empty_columns(columns)) for columns in header])
    fragments: list[Any] = [
        _format_text_cell(group),
        *chain.from_iterable((b",", fragment) for fragment in cells),
        b"\n",
    ]
    rows = np.stack(
        [np.broadcast_to(fragment, shape) for fragment in _merge_fragments(fragments, shape)],
        axis=-1,
    )
    if not (is_observed := _find_observed_rows(batch, row_axes)).all():
        rows = rows[np.broadcast_to(is_observed, shape)]
    column_count = sum(math.prod(columns.shape) for columns in header)
    chunks = _split_rows(rows.reshape(-1, rows.shape[-1]), column_count)
    return (b"".join(chunk.ravel().tolist()) for chunk in chunks)


@lru_cache(maxsize=8)
def _list_swept_cells(attribute: str) -> NDArray[np.object_]:
    """Return a cell for each value in an axis's `values` attribute: a number, or a list as text."""
    values = parse_swept_values(attribute)
    return np.array([str(value) if isinstance(value, list) else value for value in values], object)


def _split_rows(rows: NDArray[Any], column_count: int) -> Iterator[NDArray[Any]]:
    """Yield `rows`, of `column_count` CSV cells each, in chunks of about `_BATCH_CELLS` cells."""
    step = max(1, _BATCH_CELLS // column_count)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _reshape_to_rows(variable: xr.Variable, row_axes: Sequence[str]) -> NDArray[Any]:
    """Return the values of `variable` with a dimension for each row axis, and one for columns."""
    lengths = [variable.sizes.get(axis, 1) for axis in row_axes]
    return variable.transpose(*row_axes, ..., missing_dims="ignore").values.reshape(*lengths, -1)


def _make_empty_columns(columns: _ColumnSet) -> NDArray[Any]:
    return allocate_filled((math.prod(columns.shape),), float)


def _find_observed_rows(batch: xr.Dataset, row_axes: Sequence[str]) -> NDArray[np.bool_]:
    """Return a mask of the rows of `batch` that are not padding."""
    status = _reshape_to_rows(batch.variables["status"], row_axes)[..., 0]
    missing = [
        np.isnan(_reshape_to_rows(array.variable, row_axes)).all(axis=-1)
        for array in batch.data_vars.values()
        if set(row_axes) <= set(array.dims) and array.dtype.kind == "f"
    ]
    is_empty = np.logical_and.reduce(missing) if missing else np.False_
    return np.asarray((status != "") & ((status != "ok") | ~is_empty))


def _format_cells(arrays: Sequence[NDArray[Any]]) -> Iterator[RowFragments]:
    """Yield a fragment for each run of adjacent `arrays` with equal dtype kind and row shape.

    Arrays are formatted before broadcasting, so a value that many rows share is formatted once.
    """
    runs = groupby(arrays, lambda array: (array.dtype.kind, array.shape[:-1]))
    for (kind, shape), adjacent in runs:
        values = np.concatenate(list(adjacent), axis=-1)
        rows = values.reshape(-1, values.shape[-1])
        chunks = _split_rows(rows, rows.shape[1])
        format_rows = _format_float_rows if kind == "f" else _format_text_rows
        texts = chain.from_iterable(map(format_rows, chunks))
        yield np.fromiter(texts, object, len(rows)).reshape(shape)


def _format_float_rows(rows: NDArray[Any]) -> list[bytes]:
    """Return each of `rows` as comma-separated floats, with NaN as an empty cell.

    The JSON serializer is exact and many times faster than `repr`, but JSON has no infinity, so
    rows that contain one use `repr`.
    """
    text = _FLOAT_SERIALIZER.to_json(rows.tolist())
    if np.isfinite(rows).all():
        return text[2:-2].split(b"],[")
    lines = text[2:-2].replace(b"null", b"").split(b"],[")
    for row in np.flatnonzero(np.isinf(rows).any(axis=1)):
        lines[row] = ",".join(map(repr, rows[row].tolist())).replace("nan", "").encode()
    return lines


def _format_text_rows(rows: NDArray[Any]) -> list[bytes]:
    if rows.dtype.kind == "S":  # integers, which need no quotes
        return list(map(b",".join, rows.tolist()))
    return [b",".join(map(_format_text_cell, row)) for row in rows.tolist()]


def _merge_fragments(
    fragments: Sequence[bytes | RowFragments], shape: tuple[int, ...]
) -> list[RowFragments]:
    """Concatenate adjacent `fragments` while the result is smaller than the row grid `shape`.

    This reduces the number of fragments that must be joined for every row.
    """
    merged = [np.array(b"", object)]
    for fragment in fragments:
        texts = np.asarray(fragment, object)
        if np.broadcast(merged[-1], texts).size < math.prod(shape):
            merged[-1] = np.asarray(merged[-1] + texts, object)
        else:
            merged.append(texts)
    return merged


@lru_cache(typed=True)
def _format_text_cell(value: str | int) -> bytes:
    """Return `value` as a CSV cell, escaped so that a spreadsheet cannot run it as a formula."""
    if not isinstance(value, str) or value.removeprefix("-").isdecimal():
        return str(value).encode()
    if value.startswith(("=", "+", "-", "@", "\t", "\r")):
        value = f"'{value}"
    line = io.StringIO()
    csv.writer(line).writerow([value, ""])
    return line.getvalue().removesuffix(",\r\n").encode()
