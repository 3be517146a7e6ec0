"""Checksums over every byte of a result, verified before HDF5 receives the byte.

HDF5's own checksums do not cover strings, attributes or its indexes, and they accept a chunk of
zeros. The checksum trailer is a CRC-32 for each block of the file, stored after the end address in
HDF5's superblock. HDF5 readers ignore it, and HDF5 writers truncate it. A file that a user has
edited thus has no trailer, like those of fastar 0.1.0, and is not reported as corrupt.

Blocks are verified as they are read. Verifying the whole file on opening would cost 0.6 s of CPU
per GB, six times as much as loading it and averaging ε_g, and would miss later corruption.
"""

import io
import os
import struct
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

BLOCK_BYTES = 2**13
_READ_BYTES = 2**20
_MIN_CHUNK_READ_BYTES = 2**16  # larger than any node of a chunk index

_CHECKSUM = struct.Struct("<I")
# Fields of a version 0 superblock: signature and version, flags, and the end of the HDF5 data.
_SUPERBLOCK = struct.Struct("<9s11xI16xQ")
_VERSION_0 = b"\x89HDF\r\n\x1a\n\0"
_OPEN_FOR_WRITING = 1

_HEAP_SIGNATURE = b"GCOL\x01\0\0\0"
# A heap object's index and size. The header of the heap itself has its size at the same offset.
_HEAP_HEADER = struct.Struct("<H6xQ")


class CorruptionError(OSError):
    """The file's bytes differ from those that were written."""


def append_checksum_trailer(file: BinaryIO) -> None:
    """Append the checksum trailer to `file`, which HDF5 has closed."""
    file.seek(0)
    buffers = iter(lambda: file.read(_READ_BYTES), b"")
    file.write(b"".join(map(_compute_checksums, buffers)))


def _compute_checksums(content: bytes) -> bytes:
    """Return the packed CRC-32 of each block of `content`."""
    view = memoryview(content)
    blocks = (view[start : start + BLOCK_BYTES] for start in range(0, len(view), BLOCK_BYTES))
    return b"".join(_CHECKSUM.pack(zlib.crc32(block)) for block in blocks)


def _count_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class ChecksumReader(io.RawIOBase):
    """A read-only view of the result `file` that raises `CorruptionError` on corrupt bytes.

    Without a trailer, only HDF5's global heaps are checked.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._position = file, 0
        self._size = file.seek(0, os.SEEK_END)
        superblock = self._read_at(0, _SUPERBLOCK.size).ljust(_SUPERBLOCK.size)
        version, flags, self._data_end = _SUPERBLOCK.unpack(superblock)
        self.has_trailer = (
            version == _VERSION_0 and flags != _OPEN_FOR_WRITING and self._data_end < self._size
        )
        trailer_size = _count_blocks(self._data_end) * _CHECKSUM.size
        if self.has_trailer and self._size < self._data_end + trailer_size:
            raise CorruptionError("its checksums are truncated")
        # True while a float dataset with Fletcher-32 checksums is read. Each large read is then a
        # chunk that HDF5 verifies, so only the block with its checksum is verified here.
        # Verifying the whole chunk twice would take 50% longer.
        self.is_chunk_checksum_trusted = False

    def verify_all(self) -> None:
        """Verify every block against the trailer, which must exist."""
        self._verify_range(0, self._data_end)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        self._file.seek(start)
        count = self._file.readinto(buffer)
        self._position = stop = start + count
        if self.has_trailer:
            is_chunk = self.is_chunk_checksum_trusted and count > _MIN_CHUNK_READ_BYTES
            self._verify_range(stop - _CHECKSUM.size if is_chunk else start, stop)
        elif not _is_heap_valid(self._read_at, start, self._size):
            raise CorruptionError(f"the string heap at byte {start:,} is corrupt")
        return count

    def _verify_range(self, start: int, stop: int) -> None:
        """Verify the blocks that overlap the bytes [`start`, `stop`)."""
        stop = min(_count_blocks(stop) * BLOCK_BYTES, self._data_end)
        for first in range(start - start % BLOCK_BYTES, stop, _READ_BYTES):
            size = min(_READ_BYTES, stop - first)
            checksum_offset = self._data_end + _count_blocks(first) * _CHECKSUM.size
            expected = self._read_at(checksum_offset, _count_blocks(size) * _CHECKSUM.size)
            if _compute_checksums(self._read_at(first, size)) != expected:
                raise CorruptionError(f"bytes {first:,} to {first + size:,} fail their checksum")

    def _read_at(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)


def _is_heap_valid(read: Callable[[int, int], bytes], start: int, file_size: int) -> bool:
    """Return False if a global heap with an invalid object size begins at `start`.

    HDF5 keeps strings in these heaps. HDF5 2.0 steps from each object to the next by its size, and
    loops forever if corruption has zeroed one. `read(start, count)` reads the file.
    """
    if read(start, len(_HEAP_SIGNATURE)) != _HEAP_SIGNATURE:
        return True
    _, size = _HEAP_HEADER.unpack(read(start, _HEAP_HEADER.size).ljust(_HEAP_HEADER.size))
    heap, offset = read(start, min(size, file_size)), _HEAP_HEADER.size
    while offset + _HEAP_HEADER.size <= len(heap):
        object_index, size = _HEAP_HEADER.unpack_from(heap, offset)
        # Object 0 is the free space, whose size includes its header. Others are padded to 8 bytes.
        step = _HEAP_HEADER.size + size + -size % 8 if object_index else size
        if not 0 < step <= len(heap) - offset:
            return False
        offset += step
    return True
