"""Find the CPUs and the memory that the system, Slurm, cgroups and an MPI launcher allocate."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import psutil

from fastar.errors import FastarError
from fastar.numerics.jit.affinity import extend_affinity, get_allowed_cpus

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# The innermost launcher comes first: `mpiexec` may start fewer processes than Slurm has tasks.
_WORLD_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def get_default_thread_count(process_count: int = 1) -> int:
    """Return the number of CPUs for each of `process_count` processes with this CPU affinity."""
    node_limits = _read_positive_variables("SLURM_CPUS_ON_NODE")
    cpu_count = min([len(get_allowed_cpus()), *node_limits, *read_cgroup_cpu_limits()])
    task_limits = _read_positive_variables("SLURM_CPUS_PER_TASK")
    return min([max(1, cpu_count // process_count), *task_limits])


def get_memory_limit() -> int:
    """Return the bytes of memory available to all processes of this cluster job on this node."""
    mebibytes = _read_positive_variables("SLURM_MEM_PER_NODE")
    for per_cpu in _read_positive_variables("SLURM_MEM_PER_CPU"):
        cpu_counts = _read_positive_variables("SLURM_CPUS_ON_NODE", "SLURM_CPUS_PER_TASK")
        mebibytes.append(per_cpu * (cpu_counts[0] if cpu_counts else len(get_allowed_cpus())))
    slurm_limits = [size << 20 for size in mebibytes]
    return min([psutil.virtual_memory().total, *slurm_limits, *read_cgroup_memory_limits()])


def exceeds_memory(byte_count: float) -> bool:
    """Return whether `byte_count` exceeds the memory limit."""
    # Reading the limit takes as long as a small run, and Python itself needs more than 16 MiB.
    return byte_count > 2**24 and byte_count > get_memory_limit()


def check_world_size(world_size: int) -> None:
    """Raise `FastarError` if MPI's `world_size` is 1, but the launcher started more processes.

    That happens if the launcher is incompatible with the MPI library.
    """
    launched_count, *_ = _read_positive_variables(*_WORLD_SIZE_VARIABLES) or [1]
    if world_size == 1 < launched_count:
        raise FastarError(
            f"--mpi: the job has {launched_count} tasks, but MPI reports a world size of 1. Start "
            "them with the mpiexec of mpi4py's MPI library, or with srun --mpi=pmix or --mpi=pmi2"
        )


def use_idle_cpus(bound_cpus: set[int]) -> None:
    """Extend this rank's affinity to the launcher's, if that has more than `bound_cpus`.

    Open MPI binds each rank to one core. `bound_cpus` are those of all ranks on this node.
    """
    if "OMPI_COMM_WORLD_SIZE" in os.environ and psutil.LINUX:
        launcher_cpus = os.sched_getaffinity(os.getppid())
        if launcher_cpus > bound_cpus:
            extend_affinity(launcher_cpus)


def read_cgroup_memory_limits() -> Iterator[int]:
    """Yield each cgroup memory limit of this process, in bytes."""
    file_names = "memory.max", "memory.high", "memory.limit_in_bytes"
    for directory in _find_cgroup_directories("memory"):
        yield from _read_limits(directory, *file_names)


def read_cgroup_cpu_limits() -> Iterator[int]:
    """Yield each cgroup CPU quota of this process, rounded up to a number of CPUs."""
    for directory in _find_cgroup_directories("cpu"):
        match _read_limits(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                yield math.ceil(quota / period)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup for `controller`, and its ancestors, whose limits also apply."""
    for line in _read_text_or_empty(CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Version 1 has a hierarchy for each controller. Version 2 has one, and names none.
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = PurePosixPath(name.lstrip("/"))
            yield from (root / level for level in (cgroup, *cgroup.parents))


def _read_limits(directory: Path, *file_names: str) -> list[int]:
    """Return the positive integers in these files of `directory`. `max` and -1 mean no limit."""
    return _parse_positive_integers(
        word for name in file_names for word in _read_text_or_empty(directory / name).split()
    )


def _read_positive_variables(*names: str) -> list[int]:
    """Return the values of those environment variables in `names` that are positive integers."""
    return _parse_positive_integers(os.environ.get(name, "") for name in names)


def _parse_positive_integers(texts: Iterable[str]) -> list[int]:
    return [int(text) for text in texts if text.isdecimal() and int(text) > 0]


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
