"""Stores for the results and saved states of tasks, until the whole result is written.

A checkpoint is a journal: a header followed by records, of which the latest for each task is
current. A run never appends to a file that another run created. It copies the intact records to a
new file and renames that over the old one. If the old file's writer is still running, it fails at
its next commit.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, Self

from fastar.errors import FastarError
from fastar.problem import Arrays
from fastar.runner.storage import journal
from fastar.runner.storage.files import (
    make_ownership_error,
    replace_atomically,
    sync_to_disk,
    translate_write_errors,
    try_remove_file,
)
from fastar.runner.storage.records import (
    ComputeEnvironment,
    TaskRecord,
    deserialize_record,
    serialize_record,
)

COMPACTION_MARGIN_BYTES = 2**20  # superseded records may exceed current ones by this much


class RecordStore(Protocol):
    """A thread-safe mapping from task names to records."""

    def get(self, task: str, /) -> TaskRecord | None:
        """Return the latest record of `task`, or None."""

    def __setitem__(self, task: str, record: TaskRecord, /) -> None:
        """Store `record` as the latest of `task`."""

    def commit(self) -> None:
        """Make all stored records durable."""


class MemoryStore(dict[str, TaskRecord]):
    """The store of a run without an output file."""

    def commit(self) -> None:
        """Do nothing: this store is not durable."""


class _IndexEntry(NamedTuple):
    """A task's current record: its progress, and its location in the journal."""

    progress: float
    location: journal.EntryLocation


class Checkpoint:
    """A `RecordStore` in the file at `path`, read-only until `take_ownership` is called.

    A missing file is an empty checkpoint. After `close`, the next access reopens the file. With
    `keep_open`, the file must exist and stays open from construction, so it remains readable after
    a run has replaced or removed it.
    """

    def __init__(self, path: Path, keep_open: bool = False) -> None:
        self.path = path
        self.header: dict[str, Any] | None = None  # identifies the run; None if missing or corrupt
        self.environments: set[ComputeEnvironment] = set()  # of all records, even superseded
        self.is_damaged = False  # whether the file has bytes outside intact entries
        self._index: dict[str, _IndexEntry] = {}
        self._marker = b""
        self._mode = "rb"
        self._superseded_bytes = 0
        self._lock = threading.Lock()
        try:
            self._file = path.open("rb")
            self._load_index(self._file)
        except OSError as error:
            self.close()
            if keep_open or not isinstance(error, FileNotFoundError):
                raise FastarError(f"cannot read {path}: {error.strerror}") from None
        if not keep_open:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the file, if it is open."""
        if file := vars(self).pop("_file", None):
            with suppress(OSError):  # a failed flush loses only uncommitted records
                file.close()

    def get_progress(self) -> dict[str, float]:
        """Return the progress of each task that has a record."""
        return {task: entry.progress for task, entry in self._index.items()}

    def get(self, task: str, /) -> TaskRecord | None:
        with self._lock_for_io():
            return deserialize_record(self._read_entry(task))[1] if task in self._index else None

    def get_result(self, task: str) -> Arrays:
        """Return the result arrays of `task`. Raise `FastarError` if it is unfinished."""
        record = self.get(task)
        if record is None or record.progress < 1:
            raise FastarError(f"{self.path} has no result for {task}")
        return record.arrays

    def reset(self, header: dict[str, Any]) -> None:
        """Drop all records and set `header`. The file is unchanged until `take_ownership`."""
        self.header, self.environments, self.is_damaged, self._index = header, set(), False, {}

    def take_ownership(self) -> None:
        """Replace the file by a compacted copy that only this object may write."""
        marker, new_index = journal.generate_marker(), {}
        header_json = json.dumps([self.header, sorted(self.environments)])
        with replace_atomically(self.path) as file:
            journal.append_entry(file, marker, bytearray(header_json.encode()))
            for task, entry in self._index.items():
                location = journal.append_entry(file, marker, self._read_entry(task))
                new_index[task] = _IndexEntry(entry.progress, location)
            self.close()
        self._marker, self._index, self._mode = marker, new_index, "r+b"
        self._superseded_bytes, self.is_damaged = 0, False

    def __setitem__(self, task: str, record: TaskRecord, /) -> None:
        content = serialize_record(task, record)
        with self._lock_for_io():
            location = journal.append_entry(self._file, self._marker, content)
            self._index_record(task, record, location)

    def commit(self) -> None:
        with self._lock_for_io():
            self._file.flush()
            sync_to_disk(self._file.fileno())
            self._open_verified("rb").close()  # raises if another run has replaced the file
            file_size = self._file.seek(0, os.SEEK_END)
            if 2 * self._superseded_bytes > file_size + COMPACTION_MARGIN_BYTES:
                self.take_ownership()

    def remove(self) -> None:
        """Delete the file, unless another run has taken ownership of it."""
        self.close()
        with suppress(FastarError, OSError):
            self._open_verified("rb").close()
            try_remove_file(self.path)

    @cached_property
    def _file(self) -> BinaryIO:
        return self._open_verified(self._mode)

    def _open_verified(self, mode: str) -> Any:
        """Open the path in `mode`. Raise `FastarError` if the file is missing or was replaced."""
        with suppress(FileNotFoundError):
            file: Any = self.path.open(mode)
            if journal.read_marker(file) == self._marker:
                return file
            file.close()
        raise make_ownership_error(self.path)

    @contextmanager
    def _lock_for_io(self) -> Iterator[None]:
        with self._lock, translate_write_errors(self.path):
            yield

    def _load_index(self, file: BinaryIO) -> None:
        """Read the header of `file`, and index its intact records."""
        self._marker = journal.read_marker(file)
        size, intact_bytes = file.seek(0, os.SEEK_END), 0
        for location, content in journal.scan_entries(file, self._marker, size):
            if location.start == 0:
                self.header, environments = json.loads(content)
                self.environments.update(ComputeEnvironment(*fields) for fields in environments)
            elif self.header is None:
                break  # without a header, the records cannot be attributed to a run
            else:
                self._index_record(*deserialize_record(content), location)
            intact_bytes += location.size
        self.is_damaged = intact_bytes < size

    def _index_record(self, task: str, record: TaskRecord, location: journal.EntryLocation) -> None:
        if task in self._index:
            self._superseded_bytes += self._index[task].location.size
        self._index[task] = _IndexEntry(record.progress, location)
        self.environments.add(record.environment)

    def _read_entry(self, task: str) -> bytearray:
        content = journal.read_entry(self._file, self._marker, *self._index[task].location)
        if content is None:
            raise FastarError(f"{self.path} is damaged; run it again to recompute the lost records")
        return content
