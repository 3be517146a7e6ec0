"""The disk cache of compiled code. An unreadable or unwritable file only costs a compilation.

Numba's own cache raises in both cases, and runs whatever machine code a corrupt file holds. The
classes here override private methods of Numba's cache classes.
"""

import hashlib
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastar.numerics.jit.internals import caching, dumps

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _ChecksummedFiles(caching.IndexDataCacheFile):
    """A function's index and data files. Each starts with a checksum of its remaining bytes."""

    def _load_index(self) -> dict[Any, str]:
        stamp, overloads = self._load_data(self._index_name) or (None, {})
        return overloads if stamp == self._source_stamp else {}

    def _save_index(self, overloads: dict[Any, str]) -> None:
        self._save_data(self._index_name, (self._source_stamp, overloads))

    def _load_data(self, name: str) -> Any:
        with suppress(OSError):
            content = Path(self._data_path(name)).read_bytes()
            checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(pickled).digest():
                return pickle.loads(pickled)
        return None

    def _save_data(self, name: str, data: Any) -> None:
        path, pickled = Path(self._data_path(name)), dumps(data)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._open_for_write(path) as file:
                file.write(hashlib.sha256(pickled).digest() + pickled)


class _Locator(caching.InTreeCacheLocator):
    """A locator that only provides the function's file names and source stamp."""

    def ensure_cache_path(self) -> None:
        """Do nothing. The base class would create a directory beside the source."""


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class DiskCache(caching.FunctionCache):
    """The cache of `function`, in a `directory` that need not exist or be writable."""

    _impl_class = _CacheImplementation

    def __init__(self, directory: Path, function: Any) -> None:
        super().__init__(function)
        locator = self._impl.locator
        # The stamp is a hash of the source, so several installations can share this path.
        path = directory / function.__module__
        self._cache_path = path
        self._cache_file = _ChecksummedFiles(
            path, self._impl.filename_base, locator.get_source_stamp()
        )
