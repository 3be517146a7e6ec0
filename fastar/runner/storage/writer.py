"""Writing a result file in format 1: HDF5, followed by a checksum trailer."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import h5py
from numpy.typing import NDArray

from fastar.problem import FILL_VALUES
from fastar.runner.storage.checksums import append_checksum_trailer
from fastar.runner.storage.files import replace_atomically
from fastar.runner.storage.layout import (
    DTYPES,
    GroupLayout,
    ResultContents,
    RowBlock,
    write_blocks,
)

CHUNK_VALUES = 2**15


def write_result(path: Path, contents: ResultContents) -> None:
    """Write `contents` to `path`, atomically replacing any existing file."""
    with replace_atomically(path) as stream:
        deferring_file = _ErrorDeferringFile(stream)
        # Use a worker thread: on the main thread, Ctrl-C would make one of HDF5's writes fail.
        with ThreadPoolExecutor(1) as executor:
            try:
                executor.submit(_write_hdf5, deferring_file, contents).result()
            except BaseException as error:
                deferring_file.error = deferring_file.error or error  # also stops the worker
        deferring_file.raise_deferred_error()
        append_checksum_trailer(stream)


def _write_hdf5(deferring_file: _ErrorDeferringFile, contents: ResultContents) -> None:
    def iterate_until_error(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
        for block in blocks:
            deferring_file.raise_deferred_error()
            yield block

    with h5py.File(deferring_file, "w", libver="earliest", track_order=True) as file:
        file.attrs.update(contents.attributes)
        for layout, blocks in contents.groups:
            write_blocks(layout, _create_group(file, layout), iterate_until_error(blocks))


def _create_group(file: h5py.File, layout: GroupLayout) -> dict[str, h5py.Dataset]:
    """Create the group with `layout` in `file`, and return its unwritten datasets by name."""
    group = file.create_group(layout.name, track_order=True)
    group.attrs.update(layout.attributes)
    for name, coordinates in layout.axes.items():
        scale = _create_coordinates(group, name, coordinates, layout.swept_axes.get(name, {}))
        scale.make_scale(name)
    for name, (axis, values, attributes) in layout.auxiliary_coordinates.items():
        _create_coordinates(group, name, values, attributes).dims[0].attach_scale(group[axis])
    datasets = {}
    for name, field in layout.fields.items():
        shape = layout.get_shape(name)
        dataset = datasets[name] = group.create_dataset(
            name, shape, **_get_dataset_options(field.dtype, shape)
        )
        for dimension, axis in zip(dataset.dims, layout.get_axis_names(name), strict=True):
            dimension.attach_scale(group[axis])
    return datasets


def _create_coordinates(
    group: h5py.Group, name: str, values: NDArray[Any], attributes: Mapping[str, str]
) -> h5py.Dataset:
    is_text = values.dtype.kind in "UO"
    dataset = group.create_dataset(
        name,
        data=values.astype(object) if is_text else values,
        dtype=h5py.string_dtype() if is_text else None,
    )
    dataset.attrs.update(attributes)
    return dataset


def _get_dataset_options(dtype: type, shape: tuple[int, ...]) -> dict[str, Any]:
    if dtype is str:
        return {"dtype": h5py.string_dtype()}
    options = {"dtype": DTYPES[dtype], "fillvalue": FILL_VALUES[dtype]}
    # No compression: these floats compress poorly, and gzip would be slower than some engines.
    return options | ({"chunks": _choose_chunk_shape(shape), "fletcher32": True} if shape else {})


def _choose_chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a chunk shape of at most `CHUNK_VALUES` values for a dataset of `shape`.

    Trailing axes are kept whole if possible, so that a curve lies in one chunk. An axis is split
    evenly, since a partly used chunk occupies its full size.
    """
    chunk_shape: list[int] = []
    for size in reversed(shape):
        chunk_count = math.ceil(size / max(1, CHUNK_VALUES // math.prod(chunk_shape)))
        chunk_shape.insert(0, math.ceil(size / chunk_count))
    return tuple(chunk_shape)


class _ErrorDeferringFile(io.RawIOBase):
    """A file that hides write errors from HDF5, which crashes when it closes a file after one.

    From the first error on, writes go to memory, where HDF5 can read them back until it has closed
    the file. To bound that memory, the caller must call `raise_deferred_error` often.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = io.FileIO(file.fileno(), "r+", closefd=False)  # buffering would delay errors
        self._position = self._size = 0
        self._unwritten: list[tuple[int, bytes]] = []
        self.error: BaseException | None = None

    def raise_deferred_error(self) -> None:
        if self.error:
            raise self.error

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, buffer: Any) -> int:
        remaining = content = memoryview(buffer)
        try:
            self._file.seek(self._position)
            while remaining and not self.error:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            self.error = error
        if remaining:
            self._unwritten.append((self._position, bytes(content)))
        self._position += len(content)
        self._size = max(self._size, self._position)
        return len(content)

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer), self._position
        self._file.seek(start)
        count = self._file.readinto(target)
        target[count:] = bytes(len(target) - count)
        self._position = stop = start + len(target)
        for offset, content in self._unwritten:
            low, high = max(start, offset), min(stop, offset + len(content))
            if low < high:
                target[low - start : high - start] = content[low - offset : high - offset]
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            self._file.truncate(self._size)
        except OSError as error:
            self.error = self.error or error
        return self._size
