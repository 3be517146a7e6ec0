"""Reading result files, with a specific error for each way in which one can be invalid."""

import hashlib
import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.typing import NDArray

from fastar.errors import FastarError
from fastar.runner.storage.checksums import ChecksumReader
from fastar.runner.storage.layout import FORMAT_VERSION

NETCDF_ATTRIBUTE = "_NCProperties"  # at the root of every netCDF-4 file

# Root attributes that identify a result. Copying the file or adding attributes preserves them.
_ID_ATTRIBUTES = ("spec", "rule_digest", "engine_digest", "cpu", "created")


class UnreadableFileError(FastarError):
    """The operating system cannot read the file, so its contents may still be valid."""


class _UnexpectedMemberError(Exception):
    """The HDF5 object named in the message does not fit the layout of a result."""


class ResultFile(h5py.File):
    """An HDF5 file that is read from `stream` through a `ChecksumReader`.

    Opened by path, HDF5 would take a lock, which fails on many cluster file systems, and would
    share the file with any `h5py.File` that has it open.
    """

    def __init__(self, stream: io.FileIO) -> None:
        self._reader = ChecksumReader(stream)
        super().__init__(self._reader)

    def read_selection(self, name: str, key: tuple[Any, ...]) -> NDArray[Any]:
        """Return the elements of the dataset `name` that the index `key` selects."""
        dataset = self[name]
        # Fletcher-32 cannot distinguish the integer fill value, whose bits are all 1, from zeros.
        self._reader.is_chunk_checksum_trusted = dataset.fletcher32 and dataset.dtype.kind == "f"
        try:
            return dataset[key]
        finally:
            self._reader.is_chunk_checksum_trusted = False

    def verify_integrity(self) -> None:
        """Check the whole file against its checksum trailer or, if it has none, by reading it."""
        if self._reader.has_trailer:
            self._reader.verify_all()
        else:
            for group in get_members(self, h5py.Group).values():
                _read_whole_group(group)


def _open_stream(path: Path) -> io.FileIO:
    with _translate_read_errors(path):
        return io.FileIO(path)


@contextmanager
def open_result(path: Path) -> Iterator[ResultFile]:
    """Yield the result at `path`. Any error while reading it becomes a `FastarError`."""
    with _open_stream(path) as stream, _parse_result(path, stream) as file:
        yield file


@contextmanager
def _parse_result(path: Path, stream: io.FileIO) -> Iterator[ResultFile]:
    """Yield the result in `stream`, after checking its format version. Errors name `path`."""
    with _translate_read_errors(path), ResultFile(stream) as file:
        version = _decode_attribute(file.attrs.get("format_version"))
        if not isinstance(version, int) or "fastar_version" not in file.attrs:
            raise FastarError(f"{path} is an HDF5 file, but not a fastar result")
        if version > FORMAT_VERSION:
            raise FastarError(
                f"{path} has format {version}, from fastar {file.attrs['fastar_version']}; "
                f"this version reads format {FORMAT_VERSION}. Upgrade fastar to open it"
            )
        yield file


def _read_whole_group(group: h5py.Group) -> None:
    """Read all attributes and data of `group`, so that HDF5 applies its own checks."""
    read_attributes(group)
    for dataset in get_members(group, h5py.Dataset).values():
        read_attributes(dataset)
        read_axis_names(dataset)
        for selection in dataset.iter_chunks() if dataset.chunks else [()]:
            dataset[selection]


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that h5py raises on an invalid file at `path` to `FastarError`."""
    try:
        yield
    except _UnexpectedMemberError as name:
        raise FastarError(
            f"{path} has been edited or damaged: {name} is not a dataset with axes in a group"
        ) from None
    except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise UnreadableFileError(f"cannot read {path}: {os.strerror(error.errno)}") from None
        if not h5py.is_hdf5(path):
            raise FastarError(f"{path} is not a fastar result: it is not an HDF5 file") from None
        raise FastarError(f"{path} is damaged or truncated: {error}") from None


def get_members(group: h5py.Group, kind: type) -> dict[str, Any]:
    """Return the members of `group` by name. All must be instances of `kind`.

    Unlike `group.items()`, this raises an exception if a member is corrupt.
    """
    members = {name: group[name] for name in group}
    for member in members.values():
        if not isinstance(member, kind):
            raise _UnexpectedMemberError(member.name)
    return members


def read_axis_names(dataset: h5py.Dataset) -> list[str]:
    """Return the names of the dimension scales of `dataset`; none if it is a scale itself."""
    scales = [] if dataset.is_scale else [dimension.keys() for dimension in dataset.dims]
    if not all(scales):
        raise _UnexpectedMemberError(dataset.name)
    return [names[0] for names in scales]


def read_attributes(node: h5py.HLObject) -> dict[str, Any]:
    """Return the attributes of `node` as Python values, except HDF5's and netCDF's own."""
    return {
        name: _decode_attribute(node.attrs[name])
        for name in node.attrs
        if not (name.isupper() or name.startswith((NETCDF_ATTRIBUTE, "_Netcdf4")))
    }


def _decode_attribute(stored: Any) -> Any:
    """Return a Python value. netCDF stores a number as an array of one, and may store bytes."""
    array = np.asarray("" if isinstance(stored, h5py.Empty) else stored)
    value = array.item() if array.size == 1 else array.tolist()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_values(dataset: h5py.Dataset) -> NDArray[Any]:
    """Return all values of `dataset`, with strings decoded."""
    if h5py.check_string_dtype(dataset.dtype):
        return np.asarray(dataset.asstr()[()], object)
    return np.asarray(dataset[()])


def compute_result_id(attributes: Mapping[Any, Any]) -> str:
    """Return a short digest that identifies a result by its root `attributes`."""
    values = [str(attributes.get(name)) for name in _ID_ATTRIBUTES]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


class ResultHandle:
    """Repeated access to one result, which fails rather than read a different one at `path`.

    The result is identified by `result_id`, or else on first access. While the handle keeps the
    file open, the path may be replaced or removed. After pickling or a fork, it must reopen the
    path.
    """

    def __init__(self, path: Path, result_id: str | None = None) -> None:
        self._path, self._absolute_path = path, path.absolute()  # the latter survives a `chdir`
        self._result_id = result_id
        self._is_persistent = result_id is not None
        self._stream: io.FileIO | None = None
        self._pid = os.getpid()
        self._lock = threading.Lock()

    @contextmanager
    def open_file(self) -> Iterator[ResultFile]:
        """Yield the result file, holding this handle's lock."""
        if self._pid != os.getpid():  # a forked child must not share the parent's file offset
            self._pid, self._stream, self._lock = os.getpid(), None, threading.Lock()
        with self._lock:
            self._stream = self._stream or _open_stream(self._absolute_path)
            try:
                with _parse_result(self._path, self._stream) as file:
                    self._check_result_id(file)
                    yield file
            finally:
                if not self._is_persistent:
                    self.close()

    def keep_open(self) -> None:
        """Keep the file open between accesses, until `close`."""
        self._is_persistent = True

    def close(self) -> None:
        """Close the file. The next access reopens it."""
        if self._stream:
            self._stream.close()
        self._stream = None

    def __del__(self) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultHandle, (self._absolute_path, self._result_id)

    def _check_result_id(self, file: ResultFile) -> None:
        actual_id = compute_result_id(file.attrs)
        self._result_id = self._result_id or actual_id
        if actual_id != self._result_id:
            raise FastarError(
                f"cannot read a large dataset of {self._path}: another result has replaced the "
                "file since it was loaded. Give each run its own file, or first call the "
                "result's `load()` to read it into memory"
            )
