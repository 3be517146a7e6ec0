"""Atomic file writes that are safe against a kill, a full disk and a concurrent run.

Correctness does not depend on locks, which a cluster file system may lack or confine to one node. A
process writes only to files that it created, and publishes them by renaming.
"""

import errno
import glob
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastar.errors import FastarError
from fastar.paths import parse_user_path

# Failures of the storage device, as opposed to an invalid path or an unsupported operation.
DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)

_TAG_DIGITS = 8  # random hexadecimal digits in the name of a partial file


class DiskError(FastarError):
    """A write failed with one of `DISK_ERRNOS`. Previously saved data is intact."""


def make_ownership_error(path: Path) -> FastarError:
    """Return the error for a run whose file at `path` another run has replaced or removed."""
    return FastarError(f"stopped writing {path}: another run has taken it over, or it was removed")


def append_suffix(path: Path, suffix: str) -> Path:
    """Return `path` with ".`suffix`" appended to its name."""
    return path.with_name(f"{path.name}.{suffix}")


def resolve_symlink(path: str | os.PathLike[str]) -> Path:
    """Return the user's `path`, or its target if it is a symbolic link.

    Writing to the result then replaces the target and preserves the link.
    """
    expanded = parse_user_path(path)
    try:
        return Path(os.path.realpath(expanded.parent / expanded.readlink()))
    except OSError:  # not a symbolic link
        return expanded


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into a `DiskError` or `FastarError` that names `path`."""
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror or error}"
        if error.errno == errno.EFBIG:
            message += " for the limit on file size"
        raise (DiskError if error.errno in DISK_ERRNOS else FastarError)(message) from None


def check_output_path(path: Path) -> None:
    """Raise `FastarError` if `path` has no parent directory, or exists and is no regular file."""
    with translate_write_errors(path):
        if not path.parent.is_dir():
            raise FastarError(f"cannot write {path}: there is no directory {path.parent}")
        if path.exists() and not path.is_file():
            kind = "a directory" if path.is_dir() else "not a regular file"
            raise FastarError(f"cannot write {path}: it is {kind}")


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Check that `path` is writable, and lock it if the file system supports locks.

    Raise `FastarError` if another run holds the lock.
    """
    from filelock import FileLock, Timeout  # slow to import, and `--help` needs this module

    check_output_path(path)
    with translate_write_errors(path):
        tempfile.TemporaryFile(dir=path.parent).close()
    lock_path = append_suffix(path, "lock")
    with ExitStack() as stack:
        try:
            # A soft lock would survive a killed job, and block all other nodes.
            stack.enter_context(FileLock(lock_path, timeout=0, fallback_to_soft=False))
        except Timeout:
            raise FastarError(f"{path} is being written by another run") from None
        except OSError:
            pass  # locks are unsupported: a second run takes ownership from the first
        # Unlink before releasing. This is race-free, since FileLock rejects an unlinked file.
        stack.callback(try_remove_file, lock_path)
        yield


@contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and synced to disk."""
    remove_partial_files(path)
    partial_path = append_suffix(path, f"partial-{secrets.token_hex(_TAG_DIGITS // 2)}")
    with translate_write_errors(path):
        try:
            with partial_path.open("x+b") as file:
                yield file
                file.flush()
                sync_to_disk(file.fileno())
            try:
                partial_path.replace(path)
            except FileNotFoundError:
                raise make_ownership_error(path) from None
        finally:
            try_remove_file(partial_path)
        _sync_directory(path.parent)


def remove_partial_files(path: Path) -> None:
    """Remove the temporary files of other writers of `path`. A live writer fails at its rename."""
    for partial_path in path.parent.glob(
        f"{glob.escape(path.name)}.partial-{'[0-9a-f]' * _TAG_DIGITS}"
    ):
        try_remove_file(partial_path)


def try_remove_file(path: Path) -> None:
    """Remove the file at `path`, ignoring any `OSError`."""
    with suppress(OSError):
        path.unlink()


def sync_to_disk(descriptor: int) -> None:
    """Call fsync on the file or directory `descriptor`, if the file system supports it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in DISK_ERRNOS:
            raise


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` durable, before the superseded checkpoint is removed."""
    with suppress(PermissionError):  # a writable directory need not be readable
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_to_disk(descriptor)
        finally:
            os.close(descriptor)
