"""An append-only file of checksummed entries, in which corruption affects only the entries hit.

Each entry consists of a marker, a length, a checksum and the content. The marker is random for each
file. It distinguishes the file from a replacement at the same path, and lets a reader resynchronize
after a corrupt entry. A reader therefore needs no lock, even during appends.
"""

import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

MARKER_BYTES = 16
SEARCH_BYTES = 2**20

_SIGNATURE = b"fastar"
_ENTRY_HEADER = struct.Struct(f"<{MARKER_BYTES}sQI")


class EntryLocation(NamedTuple):
    """The byte offset and the size of an entry, including its header."""

    start: int
    size: int


def generate_marker() -> bytes:
    """Return a random marker for a new journal."""
    return _SIGNATURE + secrets.token_bytes(MARKER_BYTES - len(_SIGNATURE))


def is_journal(path: Path) -> bool:
    """Return whether `path` is a readable file that starts with a journal's signature."""
    try:
        with path.open("rb") as file:
            return read_marker(file).startswith(_SIGNATURE)
    except OSError, ValueError:
        return False


def read_marker(file: BinaryIO) -> bytes:
    """Return the marker of the first entry of `file`."""
    file.seek(0)
    return file.read(MARKER_BYTES)


def append_entry(file: BinaryIO, marker: bytes, content: bytearray) -> EntryLocation:
    """Append `content` to `file` as an entry with `marker`, and return its location."""
    start = file.seek(0, os.SEEK_END)
    file.write(_ENTRY_HEADER.pack(marker, len(content), _compute_checksum(marker, content)))
    file.write(content)
    return EntryLocation(start, _ENTRY_HEADER.size + len(content))


def read_entry(file: BinaryIO, marker: bytes, start: int, max_size: int) -> bytearray | None:
    """Return the content of the entry at `start`, or None if it is corrupt or over `max_size`."""
    file.seek(start)
    if len(header := file.read(_ENTRY_HEADER.size)) < _ENTRY_HEADER.size:
        return None
    entry_marker, length, checksum = _ENTRY_HEADER.unpack(header)
    if entry_marker != marker or _ENTRY_HEADER.size + length > max_size:
        return None
    content = bytearray(length)
    file.readinto(content)  # type: ignore[attr-defined]
    return content if _compute_checksum(marker, content) == checksum else None


def scan_entries(
    file: BinaryIO, marker: bytes, end: int
) -> Iterator[tuple[EntryLocation, bytearray]]:
    """Yield the location and content of each intact entry in the first `end` bytes of `file`."""
    start = 0
    while start < end:
        if (content := read_entry(file, marker, start, end - start)) is None:
            start = _find_marker(file, marker, start + 1, end)
        else:
            location = EntryLocation(start, _ENTRY_HEADER.size + len(content))
            yield location, content
            start += location.size


def _find_marker(file: BinaryIO, marker: bytes, start: int, end: int) -> int:
    """Return the offset of the next `marker` from `start`, or `end` if there is none."""
    for window_start in range(start, end, SEARCH_BYTES):
        file.seek(window_start)
        if (offset := file.read(SEARCH_BYTES + MARKER_BYTES).find(marker)) >= 0:
            return window_start + offset
    return end


def _compute_checksum(marker: bytes, content: bytearray) -> int:
    return zlib.crc32(content, zlib.crc32(marker))  # the marker makes an all-zero entry fail
