"""Checkpoints under corruption and without locks, and atomic replacement of files."""

import errno
import fcntl
import os
import stat

import numpy as np
import pytest

from fastar import FastarError
from fastar.runner.storage import checkpoint as checkpoint_module
from fastar.runner.storage import journal
from fastar.runner.storage.checkpoint import Checkpoint, TaskRecord
from fastar.runner.storage.files import DiskError, lock_output, replace_atomically
from tests.runner.execution.support import limit_file_size, list_file_names

ARRAYS = {
    "text": np.array(["ok", "diverged"]),
    "scalar": np.array(2**63 + 1, np.uint64),
    "odd": np.arange(3, dtype=np.int8),
    "strided": np.arange(24.0).reshape(2, 3, 4).T[::2],
    "empty": np.empty((0, 3)),
}


def create_checkpoint(path):
    checkpoint = Checkpoint(path)
    checkpoint.reset({"run": "this"})
    checkpoint.take_ownership()
    return checkpoint


def make_failing_function(error_code):
    def raise_error(*arguments):
        raise OSError(error_code, os.strerror(error_code))

    return raise_error


def test_arrays_round_trip_exactly_and_are_writable(tmp_path):
    with create_checkpoint(tmp_path / "a [?*].checkpoint") as checkpoint:
        checkpoint["task"] = TaskRecord(0.1, {"longer": np.zeros(1000)})
        checkpoint["task"] = TaskRecord(0.5, ARRAYS)
        checkpoint.commit()
    with Checkpoint(tmp_path / "a [?*].checkpoint") as checkpoint:
        record = checkpoint.get("task")
    assert record.progress == 0.5 and list(record.arrays) == list(ARRAYS)
    for name, array in record.arrays.items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
        assert array.flags.writeable and array.flags.aligned


@pytest.mark.parametrize("corruption", ["flip", "zero", "truncate"])
def test_corruption_at_any_byte_loses_only_affected_records(tmp_path, monkeypatch, corruption):
    monkeypatch.setattr(journal, "SEARCH_BYTES", 50)
    path, ends = tmp_path / "checkpoint", []
    with create_checkpoint(path) as checkpoint:
        for task in "abc":
            ends.append(path.stat().st_size)
            checkpoint[task] = TaskRecord(1.0, {"values": np.full(3, ord(task) / 7)})
            checkpoint.commit()
    original = path.read_bytes()
    entry_slices = list(map(slice, [0, *ends], [*ends, len(original)], strict=False))
    for offset in range(1, len(original), 3):
        replacement = {"flip": bytes([original[offset] ^ 4]), "zero": bytes(30), "truncate": b""}[
            corruption
        ]
        corrupted = (
            original[:offset]
            + replacement
            + (original[offset + len(replacement) :] if replacement else b"")
        )
        path.write_bytes(corrupted)
        header, *intact = (corrupted[entry] == original[entry] for entry in entry_slices)
        with Checkpoint(path) as reopened:
            values = {
                task: reopened.get_result(task)["values"].tolist()
                for task in reopened.get_progress()
            }
        expected_tasks = [
            task for task, is_intact in zip("abc", intact, strict=True) if header and is_intact
        ]
        assert values == {task: [ord(task) / 7] * 3 for task in expected_tasks}


def test_corruption_after_opening_is_detected_on_read(tmp_path):
    with create_checkpoint(path := tmp_path / "checkpoint") as checkpoint:
        checkpoint["task"] = TaskRecord(1.0, {"values": np.ones(10**4)})
        checkpoint.commit()
        path.write_bytes(path.read_bytes()[:-512] + bytes(512))
        with pytest.raises(FastarError, match="is damaged"):
            checkpoint.get_result("task")


def test_superseded_records_are_compacted(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "COMPACTION_MARGIN_BYTES", 0)
    with create_checkpoint(path := tmp_path / "checkpoint") as checkpoint:
        checkpoint["done"] = TaskRecord(1.0, ARRAYS)
        for step in range(10):
            checkpoint["task"] = TaskRecord(step / 10, {"state": np.full(10_000, step, float)})
            checkpoint.commit()
            assert path.stat().st_size < 2.1 * 80_000
        assert (checkpoint.get("task").arrays["state"] == 9).all()
    assert Checkpoint(path).get_progress() == {"done": 1.0, "task": 0.9}


def test_full_disk_preserves_exactly_the_committed_records(tmp_path):
    with create_checkpoint(path := tmp_path / "checkpoint") as checkpoint:
        checkpoint["task"] = TaskRecord(0.5, ARRAYS)
        checkpoint.commit()
        with limit_file_size(10**5), pytest.raises(DiskError, match="limit on file size"):
            checkpoint["task"] = TaskRecord(1.0, {"large": np.zeros(10**5)})
        checkpoint["later"] = TaskRecord(0.2, ARRAYS)
        checkpoint.commit()
    with Checkpoint(path) as checkpoint:
        with limit_file_size(100), pytest.raises(DiskError):
            checkpoint.take_ownership()
        assert list(checkpoint.get("task").arrays) == list(ARRAYS)
    assert Checkpoint(path).get_progress() == {"task": 0.5, "later": 0.2}
    assert list_file_names(tmp_path) == ["checkpoint"]


def test_first_writer_fails_after_second_takes_ownership(tmp_path):
    with create_checkpoint(path := tmp_path / "checkpoint") as first:
        first["shared"] = TaskRecord(1.0, ARRAYS)
        first.commit()
        with Checkpoint(path) as second:
            second.take_ownership()
            first["first's"] = second["second's"] = TaskRecord(0.5, ARRAYS)
            second.commit()
        with pytest.raises(FastarError, match="another run has taken it over"):
            first.commit()
    first.remove()
    assert Checkpoint(path).get_progress() == {"shared": 1.0, "second's": 0.5}


def test_concurrent_replacements_do_not_interleave(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FastarError, match="another run"), replace_atomically(path) as first:
        with replace_atomically(path) as second:
            second.write(b"second")
        first.write(b"first")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "second"}


def test_unsupported_directory_sync_is_ignored_but_io_error_is_raised(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            make_failing_function(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    with replace_atomically(tmp_path / "file") as stream:
        stream.write(b"old")
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.EIO))
    with (
        pytest.raises(DiskError, match="Input/output"),
        replace_atomically(tmp_path / "file") as stream,
    ):
        stream.write(b"new")
    assert (tmp_path / "file").read_text() == "old"


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EIO, 524])
def test_stale_lock_file_does_not_block_when_locks_are_unsupported(
    tmp_path, monkeypatch, error_code
):
    monkeypatch.setattr(fcntl, "flock", make_failing_function(error_code))
    (tmp_path / "file.lock").write_text("4321\nanother-node\n")
    (tmp_path / "file.partial-0123abcd").write_text("half")
    with lock_output(tmp_path / "file"), replace_atomically(tmp_path / "file") as stream:
        stream.write(b"whole")
    assert list_file_names(tmp_path) == ["file"]


def test_interrupted_replacement_leaves_only_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(tmp_path / "file") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_lock_is_exclusive_until_released(tmp_path):
    path = tmp_path / "file"
    with lock_output(path), pytest.raises(FastarError, match="another run"), lock_output(path):
        pass
    with lock_output(path):
        pass
    assert not list(tmp_path.iterdir())
