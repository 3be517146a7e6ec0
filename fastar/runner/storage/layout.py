"""The layout of a result, and the writing of its datasets in blocks of rows."""

import dataclasses
import math
import tomllib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastar.problem import FILL_VALUES, ResultField

FORMAT_VERSION = 1

DTYPES: dict[type, Any] = {float: np.float64, int: np.int64, str: object}

# The statuses that occur only in a checkpoint: not started, and started but not finished.
PENDING, UNFINISHED = "pending", "unfinished"

# The dataset from which an extension continues, and its axis. `load` omits both.
END_STATE, END_STATE_AXIS = PRIVATE_NAMES = "_end_state", "_word"

# The keywords of xarray's `sel`, `isel`, `reindex` and `interp`. For an axis of such a name,
# `sel(tolerance=0.1)` would set the option and return every row.
XARRAY_KEYWORDS = frozenset(
    {"self", "indexers", "method", "tolerance", "drop", "missing_dims", "copy", "fill_value"}
    | {"coords", "assume_sorted", "kwargs", "method_non_numeric"}
)

BUFFER_BYTES = 2**22  # per dataset, in `write_blocks`
_BYTES_PER_VALUE = {float: 8, int: 8, str: 40}
_BYTES_PER_DATASET = 3000


class RowBlock(NamedTuple):
    """Consecutive rows of one dataset. A row is one point of the sweep, or one replica of it."""

    field: str
    first_row: int
    rows: NDArray[Any]


class AuxiliaryCoordinate(NamedTuple):
    """The values of a key that is swept together with the key of `axis`."""

    axis: str
    values: NDArray[Any]
    attributes: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class GroupLayout:
    """The axes and datasets of one group of a result, without the datasets' values."""

    name: str
    swept_axes: Mapping[str, Mapping[str, str]]  # the sweep's axes, with their attributes
    axes: Mapping[str, NDArray[Any]]  # the coordinates of all axes
    fields: Mapping[str, ResultField]  # their axes exclude the swept axes
    auxiliary_coordinates: Mapping[str, AuxiliaryCoordinate] = dataclasses.field(
        default_factory=dict
    )

    @property
    def attributes(self) -> dict[str, str]:
        """The HDF5 attributes of the group."""
        return {"swept": " ".join(self.swept_axes)}

    def get_axis_names(self, field: str) -> tuple[str, ...]:
        """Return the axes of the dataset `field`, starting with the swept axes."""
        return (*self.swept_axes, *self.fields[field].axes)

    def get_shape(self, field: str) -> tuple[int, ...]:
        """Return the shape of the dataset `field`."""
        return tuple(len(self.axes[axis]) for axis in self.get_axis_names(field))

    def has_replica_axis(self, field: str) -> bool:
        """Return whether the dataset `field` has a row for each replica."""
        return self.fields[field].axes[:1] == ("replica",)

    @property
    def nbytes(self) -> int:
        """The approximate size of the group, in a file or in memory."""
        return sum(coordinates.nbytes for coordinates in self.axes.values()) + sum(
            math.prod(self.get_shape(name)) * _BYTES_PER_VALUE[field.dtype] + _BYTES_PER_DATASET
            for name, field in self.fields.items()
        )


class ResultContents(NamedTuple):
    """A whole result. Each group's blocks may be generated lazily, and are consumed once."""

    attributes: Mapping[str, Any]
    groups: Sequence[tuple[GroupLayout, Iterable[RowBlock]]]


def allocate_filled(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Return an array of `shape` that holds the fill value of `dtype`: float, int or str."""
    return np.full(shape, FILL_VALUES[dtype], DTYPES[dtype])


def make_unique_name(name: str, taken: Collection[Any]) -> str:
    """Return `name` with underscores appended until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name


def name_swept_axes(keys: Sequence[str], taken: Collection[str]) -> dict[str, str]:
    """Return the axis name for each of the swept `keys`, avoiding the names in `taken`.

    It is the last part of the key if that is unambiguous, and otherwise the whole key.
    """
    short_names = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter([*short_names.values(), *taken, *XARRAY_KEYWORDS])
    names = {key: name for key, name in short_names.items() if counts[name] == 1}
    for key in keys:
        if key not in names:
            names[key] = make_unique_name(key.replace(".", "_"), {*taken, *names.values()})
    return names


@lru_cache(maxsize=8)
def parse_swept_values(attribute: str) -> list[Any]:
    """Return the lists or matrices in an axis's `values` attribute, which is TOML."""
    return tomllib.loads(f"values = {attribute}")["values"]


def write_blocks(
    layout: GroupLayout, datasets: Mapping[str, Any], blocks: Iterable[RowBlock]
) -> None:
    """Write `blocks` into `datasets`, which are arrays or HDF5 datasets with `layout`."""
    writers = {
        name: _BufferedRowWriter(layout, name, dataset) for name, dataset in datasets.items()
    }
    for block in blocks:
        writers[block.field].add_block(block)
    for writer in writers.values():
        writer.flush()


class _BufferedRowWriter:
    """Writes rows to one dataset, coalescing consecutive blocks to reduce the number of writes."""

    def __init__(self, layout: GroupLayout, field: str, dataset: Any) -> None:
        self._dataset = dataset
        self._rows_shape = dataset.shape[: len(layout.swept_axes) + layout.has_replica_axis(field)]
        self._dtype = DTYPES[layout.fields[field].dtype]
        self._pending: list[NDArray[Any]] = []
        self._start = self._stop = self._byte_count = 0

    def add_block(self, block: RowBlock) -> None:
        if block.first_row != self._stop or self._byte_count > BUFFER_BYTES:
            self.flush()
            self._start = block.first_row
        # Copy, since a view would keep the task's whole result in memory.
        self._pending.append(block.rows.astype(self._dtype))
        self._stop = block.first_row + len(block.rows)
        self._byte_count += self._pending[-1].nbytes

    def flush(self) -> None:
        if not self._pending:
            return
        rows = np.concatenate(self._pending)
        self._pending, self._byte_count = [], 0
        for slices, shape in split_into_hyperslabs(self._rows_shape, self._start, self._stop):
            slab, rows = np.split(rows, [math.prod(shape)])
            self._dataset[slices] = slab.reshape(shape + slab.shape[1:])[()]


def split_into_hyperslabs(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[slice, ...], tuple[int, ...]]]:
    """Yield the slices and shapes of a few hyperslabs that cover a flat range of an array.

    The array has `shape`, and the range is [`start`, `stop`) in row-major order.
    """
    while start < stop:
        origin = [int(index) for index in np.unravel_index(start, shape)] if shape else []
        extents = [1] * len(shape)
        for axis in reversed(range(len(shape))):
            extents[axis] = min(shape[axis] - origin[axis], (stop - start) // math.prod(extents))
            if extents[axis] < shape[axis]:
                break
        yield (
            tuple(
                slice(first, first + extent) for first, extent in zip(origin, extents, strict=True)
            ),
            tuple(extents),
        )
        start += math.prod(extents)
