"""A damaged or unwritable compile cache causes a recompilation, and no error."""

import errno
import os

import numba
import pytest

from fastar.numerics.jit import compilation


def cube(x):
    return x * x * x


def compile_kernel():
    compiled = compilation.kernel(cube)
    assert compiled(2.0) == 8
    return bool(compiled.stats.cache_hits)


def compile_cfunc():
    with compilation.use_disk_cache() as cached:
        compiled = numba.cfunc("float64(float64)", cache=cached)(cube)
    assert compiled.ctypes(2.0) == 8
    return bool(compiled.cache_hits)


@pytest.fixture(params=[compile_kernel, compile_cfunc])
def hits_cache(request, monkeypatch, tmp_path):
    """Return a function that compiles `cube`, and returns whether that was a cache hit."""
    monkeypatch.setattr(compilation, "get_cache_directory", lambda: tmp_path)
    return request.param


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:256] + bytes(512) + content[768:],
    "one bit": lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_damaged_cache_file_is_recompiled_and_replaced(hits_cache, tmp_path, suffix):
    assert not hits_cache()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    for name, corrupt in CORRUPTIONS.items():
        path.write_bytes(corrupt(path.read_bytes()))
        assert not hits_cache(), name
        assert hits_cache(), name


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_unreadable_and_irreplaceable_cache_file_is_a_miss(hits_cache, tmp_path, suffix):
    hits_cache()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.unlink()
    path.mkdir()
    assert not hits_cache()


def test_exceeded_quota_leaves_no_cache_file(hits_cache, tmp_path, monkeypatch):
    def raise_quota_error(source, target):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "replace", raise_quota_error)
    assert not hits_cache()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
