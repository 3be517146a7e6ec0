"""A result loads intact or raises an error, after any failed write or later corruption."""

import signal
import threading
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import fastar
from fastar.problem import ResultField
from fastar.runner.storage import tree
from fastar.runner.storage.files import DiskError
from fastar.runner.storage.layout import GroupLayout, ResultContents, RowBlock
from fastar.runner.storage.reader import open_result
from fastar.runner.storage.writer import write_result
from tests.runner.execution.support import SMALL_SPEC, limit_file_size, list_file_names

SECTOR_BYTES = 512


def make_contents(replica_count, on_midpoint=lambda: None):
    """Return floats, integer fill values and strings, 16 kB per replica.

    `on_midpoint` is called when half of the blocks have been generated.
    """
    axes = {"replica": np.arange(replica_count), "alpha": np.arange(1000.0)}
    curves = ("replica", "alpha")
    fields = {
        "x": ResultField(curves),
        "n": ResultField(curves, int),
        "status": ResultField(("replica",), str),
    }

    def generate_blocks():
        for replica in range(replica_count):
            if replica == replica_count // 2:
                on_midpoint()
            yield RowBlock("x", replica, axes["alpha"][np.newaxis] / 7 + replica)
            yield RowBlock("n", replica, np.full((1, 1000), -1))
            yield RowBlock("status", replica, np.array(["ok"]))

    attributes = {"format_version": 1, "fastar_version": "0"}
    return ResultContents(attributes, [(GroupLayout("group", {}, axes, fields), generate_blocks())])


def zero_bytes(content, start, size=SECTOR_BYTES):
    return content[:start] + bytes(len(content[start : start + size])) + content[start + size :]


def verify_file(path):
    with open_result(path) as file:
        file.verify_integrity()


def test_corruption_in_any_sector_is_detected(tmp_path):
    expected = fastar.run(SMALL_SPEC, path := tmp_path / "result.h5")
    original = path.read_bytes()
    for start in range(0, len(original), SECTOR_BYTES):
        flipped = bytearray(original)
        flipped[min(start + start // SECTOR_BYTES, len(original) - 1)] ^= 1
        for corrupted in {zero_bytes(original, start), bytes(flipped), original[:start]} - {
            original
        }:
            path.write_bytes(corrupted)
            with pytest.raises(fastar.FastarError, match=r"damaged|truncated|not an HDF5"):
                verify_file(path)
            with suppress(fastar.FastarError):
                xr.testing.assert_identical(fastar.load(path), expected)


@pytest.mark.parametrize(("name", "whole_chunk"), [("x", False), ("x", True), ("n", False)])
def test_corruption_in_lazy_dataset_is_detected_on_read(tmp_path, monkeypatch, name, whole_chunk):
    monkeypatch.setattr(tree, "LAZY_BYTES", 10**5)
    write_result(path := tmp_path / "result.h5", make_contents(160))
    with h5py.File(path) as file:
        chunk = file["group"][name].id.get_chunk_info(2)
    span = (
        (chunk.byte_offset, chunk.size)
        if whole_chunk
        else (chunk.byte_offset + 10**5, SECTOR_BYTES)
    )
    lazy = fastar.load(path)["group"][name]
    path.write_bytes(zero_bytes(path.read_bytes(), *span))
    with pytest.raises(fastar.FastarError, match="is damaged"):
        lazy[chunk.chunk_offset[0]].load()


def test_corrupt_file_without_checksum_trailer_raises_fastar_error(tmp_path):
    original, path = Path(__file__).with_name("format-1.h5").read_bytes(), tmp_path / "old.h5"
    heap_offset = original.index(b"GCOL") + SECTOR_BYTES
    for start in (heap_offset, original.rindex(b"TREE"), original.rindex(b"DIMENSION_LIST")):
        path.write_bytes(zero_bytes(original, start))
        for read in (verify_file, fastar.load):
            with pytest.raises(fastar.FastarError, match="damaged"):
                read(path)


@pytest.mark.parametrize("replicas", [3, 700])
def test_full_disk_at_any_offset_preserves_old_file(tmp_path, replicas):
    write_result(path := tmp_path / "result.h5", make_contents(replicas))
    old = path.read_bytes()
    for max_bytes in np.linspace(0, len(old) - 1, 12).astype(int).tolist():
        with limit_file_size(max_bytes), pytest.raises(DiskError, match="File too large"):
            write_result(path, make_contents(replicas))
    assert path.read_bytes() == old and list_file_names(tmp_path) == ["result.h5"]


def test_sigint_during_write_leaves_no_file(tmp_path):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        write_result(tmp_path / "result.h5", make_contents(700, interrupt))
    assert list_file_names(tmp_path) == []
