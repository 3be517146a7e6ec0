"""Mapping task outputs to the datasets of a group, without the spec or the rule.

A checkpoint's header stores these descriptors as JSON, so that it can be loaded as a result.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastar.problem import Arrays, ResultField
from fastar.runner.storage.layout import (
    DTYPES,
    AuxiliaryCoordinate,
    GroupLayout,
    RowBlock,
    allocate_filled,
)

_TYPES = {kind.__name__: kind for kind in DTYPES}


class PointDescriptor(NamedTuple):
    """The method and the axis coverage of a sweep point. Many points share one descriptor."""

    method: str
    axis_indices: Arrays  # its indices on each of the group's axes that it covers only partly


class TaskOutput(NamedTuple):
    """The arrays of one task, for consecutive replicas of one sweep point."""

    point: int
    first_replica: int
    arrays: Arrays


@dataclass(frozen=True)
class GroupDescriptor:
    """The layout of a group, and the position of each sweep point's values in it."""

    layout: GroupLayout
    point_descriptors: Sequence[PointDescriptor]
    descriptor_indices: NDArray[Any]  # into `point_descriptors`, for each point
    estimated_seconds: NDArray[Any]  # for each point

    def get_point_descriptor(self, point: int) -> PointDescriptor:
        """Return the descriptor of the sweep point with the flat index `point`."""
        return self.point_descriptors[self.descriptor_indices[point]]

    def get_point_shape(self, point: int, axes: Sequence[str]) -> tuple[int, ...]:
        """Return the lengths of `axes` at `point`, without padding."""
        indices = self.get_point_descriptor(point).axis_indices
        return tuple(len(indices.get(axis, self.layout.axes[axis])) for axis in axes)

    def generate_blocks(self, outputs: Iterable[TaskOutput]) -> Iterator[RowBlock]:
        """Yield the row blocks for `outputs`, which are sorted by point and consumed lazily."""
        replica_count = len(self.layout.axes.get("replica", ()))
        for point, point_outputs in groupby(outputs, lambda output: output.point):
            descriptor = self.get_point_descriptor(point)
            point_arrays = {"method": np.array(descriptor.method)}
            for output in point_outputs:
                for name, values in output.arrays.items():
                    if self.layout.has_replica_axis(name):
                        first_row = point * replica_count + output.first_replica
                        yield RowBlock(name, first_row, self._pad_rows(descriptor, name, values))
                    else:
                        point_arrays.setdefault(name, values)
            for name, values in point_arrays.items():
                yield RowBlock(name, point, self._pad_rows(descriptor, name, values[np.newaxis]))

    def _pad_rows(self, descriptor: PointDescriptor, name: str, rows: NDArray[Any]) -> NDArray[Any]:
        """Return `rows` of the dataset `name`, padded with fill values to the group's axes."""
        axes, dtype = self.layout.fields[name]
        axes = axes[self.layout.has_replica_axis(name) :]
        shape = tuple(len(self.layout.axes[axis]) for axis in axes)
        if rows.shape[1:] == shape:
            return rows
        indices = [
            descriptor.axis_indices.get(axis, np.arange(size))
            for axis, size in zip(axes, shape, strict=True)
        ]
        padded = allocate_filled((len(rows), *shape), dtype)
        padded[np.ix_(np.arange(len(rows)), *indices)] = rows
        return padded

    def to_json(self) -> dict[str, Any]:
        """Return a JSON-serializable form. Its keys are part of the checkpoint format."""
        layout, auxiliary = self.layout, self.layout.auxiliary_coordinates.items()
        return {
            "name": layout.name,
            "swept": layout.swept_axes,
            "axes": _encode_vectors(layout.axes),
            "fields": {name: [axes, kind.__name__] for name, (axes, kind) in layout.fields.items()},
            "companions": {name: [axis, attributes] for name, (axis, _, attributes) in auxiliary},
            "companion_values": _encode_vectors({name: item.values for name, item in auxiliary}),
            "forms": [
                [method, _encode_vectors(indices)] for method, indices in self.point_descriptors
            ],
            "points": _encode_vectors(
                {"form_numbers": self.descriptor_indices, "seconds": self.estimated_seconds}
            ),
        }

    @classmethod
    def from_json(cls, group: Mapping[str, Any]) -> Self:
        """Return the descriptor that `to_json` serialized as `group`."""
        fields = {
            name: ResultField(tuple(axes), _TYPES[kind])
            for name, (axes, kind) in group["fields"].items()
        }
        values = _decode_vectors(group["companion_values"])
        auxiliary = {
            name: AuxiliaryCoordinate(axis, values[name], attributes)
            for name, (axis, attributes) in group["companions"].items()
        }
        axes, points = _decode_vectors(group["axes"]), _decode_vectors(group["points"])
        return cls(
            GroupLayout(group["name"], group["swept"], axes, fields, auxiliary),
            [PointDescriptor(method, _decode_vectors(item)) for method, item in group["forms"]],
            descriptor_indices=points["form_numbers"],
            estimated_seconds=points["seconds"],
        )


def _encode_vectors(vectors: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Return `vectors` for JSON: strings as a list, 0, 1, 2, … as its length, others in base64."""

    def encode_vector(vector: NDArray[Any]) -> Any:
        if vector.dtype.kind in "OU":
            return vector.tolist()
        if vector.dtype.kind == "i" and np.array_equal(vector, np.arange(len(vector))):
            return len(vector)
        return f"{vector.dtype.str} {b64encode(vector.tobytes()).decode()}"

    return {name: encode_vector(vector) for name, vector in vectors.items()}


def _decode_vectors(vectors: Mapping[str, Any]) -> Arrays:
    """Return the arrays that `_encode_vectors` encoded as `vectors`."""

    def decode_vector(vector: Any) -> NDArray[Any]:
        if isinstance(vector, list):
            return np.array(vector, object)
        if isinstance(vector, int):
            return np.arange(vector)
        dtype, content = vector.split(" ")
        return np.frombuffer(b64decode(content), dtype)

    return {name: decode_vector(vector) for name, vector in vectors.items()}
