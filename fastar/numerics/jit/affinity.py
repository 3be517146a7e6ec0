"""CPU affinity. Importing this module loads OpenMP with thread pinning disabled.

With `OMP_PROC_BIND` or a similar variable, OpenMP pins the thread that loads it to one CPU, which
new threads and processes inherit. It also pins all teams to the same CPUs, and fastar runs
several teams concurrently.
"""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress

import psutil

_PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def get_allowed_cpus() -> set[int]:
    """Return the CPUs on which the calling thread may run."""
    return os.sched_getaffinity(0) if psutil.LINUX else set(range(os.cpu_count() or 1))


def extend_affinity(cpus: set[int]) -> None:
    """Add `cpus` to the affinity mask of every thread of this process. Linux only."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):  # the thread has exited
            os.sched_setaffinity(thread.id, os.sched_getaffinity(thread.id) | cpus)


def _load_openmp_unpinned() -> None:
    """Load Numba's OpenMP library, and unpin the threads that an earlier import has pinned."""
    removed_variables = {
        name: os.environ.pop(name) for name in _PINNING_VARIABLES if name in os.environ
    }
    try:
        with suppress(ImportError):  # without OpenMP, Numba uses its own thread pool
            from numba.np.ufunc import omppool  # noqa: F401
    finally:
        os.environ.update(removed_variables)
    if removed_variables and psutil.LINUX:
        extend_affinity(set(_list_openmp_cpus()))


def _list_openmp_cpus() -> Iterator[int]:
    """Yield the CPUs in the place list of each OpenMP library that this process has loaded."""
    for mapping in psutil.Process().memory_maps():
        if re.search(r"/lib[gi]?omp[^/]*\.so[.\d]*$", mapping.path):
            openmp = ctypes.CDLL(mapping.path)
            with suppress(AttributeError):  # an auxiliary library, or one older than OpenMP 4.5
                for place_index in range(openmp.omp_get_num_places()):
                    cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place_index))()
                    openmp.omp_get_place_proc_ids(place_index, cpus)
                    yield from cpus


_load_openmp_unpinned()
