"""Reading task outputs back from an existing result, so that an extension can reuse them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from fastar.problem import FILL_VALUES, Arrays, ResultField
from fastar.runner.storage.layout import END_STATE
from fastar.runner.storage.reader import get_members, read_values


class PreviousGroup:
    """One group of an open result. Each `point` is a flat index into its sweep."""

    def __init__(self, group: h5py.Group) -> None:
        self._datasets = get_members(group, h5py.Dataset)
        swept_axes = [self._datasets[name] for name in group.attrs["swept"].split()]
        self._shape = tuple(map(len, swept_axes))
        self._cache: Arrays = {}

    def read_text(self, name: str, point: int) -> NDArray[Any]:
        """Return the values of the string dataset `name` at `point`."""
        return np.array(self._read_cached(name)[self._unravel_point(point)], str)

    def has_end_states(self, point: int, replicas: int) -> bool:
        """Return whether the first `replicas` replicas at `point` all have a stored end state."""
        return END_STATE in self._datasets and bool(
            self._end_state_mask[self._unravel_point(point)][:replicas].all()
        )

    def read_end_states(self, point: int, replicas: range) -> NDArray[Any]:
        """Return the end states of `replicas` at `point`, as int64[replica, word]."""
        return self._datasets[END_STATE][
            *self._unravel_point(point), replicas.start : replicas.stop
        ]

    def read_task_arrays(
        self, point: int, replicas: range, fields: Mapping[str, ResultField], axes: Arrays
    ) -> Arrays:
        """Return `fields` for `replicas` at `point`, at the coordinates in `axes`.

        Selecting these coordinates removes the padding that a sweep adds.
        """
        axis_names = {axis for field in fields.values() for axis in field.axes} - {"replica"}
        indices = {axis: self._read_cached(axis).searchsorted(axes[axis]) for axis in axis_names}
        arrays = {}
        for name, field in fields.items():
            rows = [slice(replicas.start, replicas.stop)] * ("replica" in field.axes)
            source: Any = self._read_cached(name) if field.dtype is str else self._datasets[name]
            values: NDArray[Any] = np.asarray(
                source[*self._unravel_point(point), *rows], field.dtype
            )
            for dimension, axis in enumerate(field.axes):
                if axis != "replica" and len(indices[axis]) < values.shape[dimension]:
                    values = values.take(indices[axis], dimension)
            arrays[name] = values
        return arrays

    @cached_property
    def _end_state_mask(self) -> NDArray[np.bool_]:
        return self._datasets[END_STATE][..., 0] != FILL_VALUES[int]

    def _unravel_point(self, point: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(point, self._shape)))

    def _read_cached(self, name: str) -> NDArray[Any]:
        if name not in self._cache:
            self._cache[name] = read_values(self._datasets[name])
        return self._cache[name]
