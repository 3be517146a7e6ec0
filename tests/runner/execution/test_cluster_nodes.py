"""Conditions on a cluster node: CPU pinning, forks, resource limits and MPI launchers."""

import ctypes
import os
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from fastar.cli.examples import EXAMPLES_DIRECTORY
from fastar.cli.options import parse_duration
from fastar.errors import FastarError
from fastar.runner.execution import resources
from tests.runner.execution.support import (
    MPIEXEC,
    SMALL_SPEC,
    invoke_cli,
    launch_cli,
    requires_mpi,
    run_python,
    wait_for_exit,
    write_spec,
)
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    not psutil.LINUX or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)
MiB = 2**20

# Records, for each slice of a simulation, its thread count and the smallest affinity of any thread.
RECORD_AFFINITY = f"""
import os, psutil, fastar
from fastar.engines.simulation.weight_space import WeightSpace

kernel, records = WeightSpace.kernel, []

def recording_kernel(*arguments):
    kernel(*arguments)
    cpus = min(len(os.sched_getaffinity(thread.id)) for thread in psutil.Process().threads())
    records.append((arguments[-1].thread_count, cpus))

recording_kernel.overloads, recording_kernel.compile = kernel.overloads, kernel.compile
WeightSpace.kernel = staticmethod(recording_kernel)

def run_simulation(threads=None, end=1):
    spec = {SMALL_SPEC} | {{"alpha": {{"at": [end]}}, "simulation": {{"N": 20, "replicas": 2}}}}
    del spec["theory"]
    errors = fastar.run(spec, threads=threads)["simulation/eps_g"].values.tolist()
    return records[-1], errors
"""


@pytest.fixture
def fake_node(monkeypatch, tmp_path):
    """Simulate a node with 64 CPUs and no limits. Return a function that writes cgroup files."""
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)

    def write_cgroup_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_cgroup_files


def test_openmp_pins_no_thread():
    cpus = os.sched_getaffinity(0)
    pinning_variables = {
        "OMP_PROC_BIND": "true",
        "OMP_PLACES": "cores",
        "GOMP_CPU_AFFINITY": str(min(cpus)),
    }
    code = RECORD_AFFINITY + "print(run_simulation()[0], os.environ['OMP_PLACES'])"
    assert (
        run_python(code, **pinning_variables, KMP_AFFINITY="compact") == f"(2, {len(cpus)}) cores\n"
    )


def test_pinning_by_an_earlier_import_is_undone(tmp_path):
    """The package bundles its own OpenMP library, as wheels do."""
    ctypes.CDLL("libgomp.so.1")
    library = next(each.path for each in psutil.Process().memory_maps() if "/libgomp" in each.path)
    bundled = tmp_path / "libgomp-bundled.so.1"
    bundled.write_bytes(Path(library).read_bytes().replace(b"libgomp.so.1\0", b"libgomq.so.1\0"))
    load_library = f"import ctypes; ctypes.CDLL({str(bundled)!r})"
    code = f"{load_library}\n{RECORD_AFFINITY}\nprint(run_simulation()[0])"
    assert run_python(code, OMP_PROC_BIND="true") == f"(2, {len(os.sched_getaffinity(0))})\n"


RUN_IN_FORKS = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

def compute_rates():
    spec = {"model": {"rule": "ar", "lam": 0.1}, "theory": {"method": "monte-carlo"}}
    return fastar.flow(spec, threads=2)([[1.0]], [[0.5]])[0].tolist()

fork = get_context("fork")
for threads in (1, 2):
    _, errors = run_simulation(threads)
    with fork.Pool(1) as pool:
        (thread_count, _), child_errors = pool.apply_async(run_simulation, [2]).get(timeout=60)
    print(thread_count, child_errors == errors)
parent_rates = compute_rates()
with ProcessPoolExecutor(1, fork) as pool:
    print(pool.submit(run_simulation, 2).result(60)[1] == errors)
    print(pool.submit(compute_rates).result(60) == parent_rates)
"""


def test_forked_children_run_on_two_threads_after_their_parent_has():
    assert run_python(RECORD_AFFINITY + RUN_IN_FORKS).split() == [
        "2",
        "True",
        "2",
        "True",
        "True",
        "True",
    ]


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"MEM_PER_NODE": 300}, 300),
        ({"MEM_PER_CPU": 100, "CPUS_PER_TASK": 4}, 400),
        ({"MEM_PER_CPU": 100, "CPUS_PER_TASK": 2, "CPUS_ON_NODE": 6}, 600),
        ({"MEM_PER_CPU": 10, "MEM_PER_NODE": 0}, 640),
    ],
)
def test_memory_limit_follows_slurm_variables(fake_node, monkeypatch, variables, mebibytes):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert resources.get_memory_limit() == mebibytes * MiB


CGROUP_FILES = {
    "version 2, limits on ancestors": {
        "membership": "0::/slurm/job_7/step_0",
        "slurm/cpu.max": "250000 100000",
        "slurm/job_7/memory.max": 500 * MiB,
        "slurm/job_7/step_0/memory.max": "max",
        "slurm/job_7/step_0/cpu.max": "max 100000",
        "slurm/job_8/memory.max": MiB,
    },
    "version 2, in a container": {
        "membership": "0::/",
        "cpu.max": "300000 100000",
        "memory.high": 500 * MiB,
    },
    "version 1": {
        "membership": "5:memory:/job_7/step_0\n3:cpuacct,cpu:/user/7\n1:name=systemd:/other\n0::/",
        "memory/job_7/memory.limit_in_bytes": 500 * MiB,
        "memory/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
        "memory/other/memory.limit_in_bytes": MiB,
        "cpu/user/cpu.cfs_quota_us": -1,
        "cpu/user/cpu.cfs_period_us": 100_000,
        "cpu/user/7/cpu.cfs_quota_us": 150_000,
        "cpu/user/7/cpu.cfs_period_us": 50_000,
    },
    "version 1, in a container": {
        "membership": "5:memory:/docker/abc\n3:cpu:/docker/abc",
        "memory/memory.limit_in_bytes": 500 * MiB,
        "cpu/cpu.cfs_quota_us": 300_000,
        "cpu/cpu.cfs_period_us": 100_000,
    },
}


@pytest.mark.parametrize("name", CGROUP_FILES)
def test_limits_follow_cgroup_files(fake_node, name):
    assert resources.get_default_thread_count() == 64
    fake_node(CGROUP_FILES[name])
    assert (resources.get_default_thread_count(), resources.get_memory_limit()) == (3, 500 * MiB)


def test_suggested_time_limit_exceeds_the_signal_lead_time(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    limit = re.search(r"--time=([\d:-]+)", invoke_cli(tmp_path, "check", "spec.toml").output)[1]
    scripts = "".join(path.read_text() for path in EXAMPLES_DIRECTORY.glob("slurm/*"))
    signal_lead = max(map(int, re.findall(r"USR1@(\d+)", scripts)))
    slurm_margin, compile_seconds = 60, 60
    assert parse_duration(limit) > signal_lead + slurm_margin + compile_seconds


@requires_mpi
def test_world_size_1_under_a_larger_launcher_is_refused(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    environment = os.environ | {"SLURM_NTASKS": "4"}
    status, output = wait_for_exit(
        launch_cli(tmp_path, "run", "spec.toml", "--mpi", env=environment)
    )
    assert status == 2 and "4 tasks" in output and output.count("\n") == 1


def test_innermost_launcher_defines_the_expected_world_size(fake_node, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("PMI_SIZE", "1")
    resources.check_world_size(1)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    with pytest.raises(FastarError, match="3 tasks"):
        resources.check_world_size(1)


BOUND_RANK = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from fastar.runner.execution.mpi import join_world

with join_world(None) as world:
    print(len(os.sched_getaffinity(0)), world.root.scheduler.thread_count > 1)
"""


@requires_mpi
def test_rank_bound_by_open_mpi_uses_idle_cpus():
    output = run_python(BOUND_RANK, OMPI_COMM_WORLD_SIZE="1")
    assert output == f"{len(os.sched_getaffinity(0))} True\n"


LARGE_REPLY = """
import numpy as np
from fastar.runner.execution.mpi import join_world

with join_world(1) as world:
    if world:
        print(world.executor.submit(np.zeros, 2**31 + 1, np.uint8).result(250).size)
"""


@pytest.mark.slow
@requires_mpi
def test_rank_can_reply_with_more_than_two_gibibytes():
    assert int(run_python(LARGE_REPLY, command=[MPIEXEC, "-n", "2"])) == 2**31 + 1


def test_cli_starts_without_sigusr1():
    code = (
        "import enum, signal\n"
        "del signal.SIGUSR1\n"
        "signal.Signals = enum.IntEnum('Signals', {'SIGINT': 2, 'SIGTERM': 15})\n"
        "from fastar.cli import app; app(['--version'])"
    )
    assert run_python(code).startswith("fastar ")


def test_disabled_jit_is_refused_in_one_line(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    status, output = wait_for_exit(launch_cli(tmp_path, "run", "spec.toml", env=environment))
    assert status == 2 and "NUMBA_DISABLE_JIT" in output and output.count("\n") == 1


@pytest.mark.parametrize("package", ["numba", "llvmlite"])
def test_requirements_exclude_the_next_compiler_release(package):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = {
        requirement.name: requirement.specifier for requirement in map(Requirement, declared)
    }[package]
    major, minor, *_ = version(package).split(".")
    assert version(package) in allowed and f"{major}.{int(minor) + 1}" not in allowed
