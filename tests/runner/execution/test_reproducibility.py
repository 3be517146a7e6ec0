"""The datasets are bitwise identical however a spec is run, stopped or killed."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from fastar.cli.examples import EXAMPLES_DIRECTORY
from fastar.runner.storage.checkpoint import Checkpoint
from tests.runner.execution.support import (
    FASTAR_COMMAND,
    MPIEXEC,
    SMALL_SPEC,
    assert_same_bits,
    invoke_cli,
    launch_cli,
    list_file_names,
    override_spec,
    requires_mpi,
    wait_for_exit,
    wait_for_new_work,
    write_spec,
)

# All four engines, for a few seconds: long enough to be stopped inside their tasks.
SPEC = override_spec(
    SMALL_SPEC,
    alpha={"at": [0, 1, 10, 100, 1000, 4000]},
    theory={"samples": 1e5},
    simulation={"N": 100, "replicas": 37},
    sweep={"theory.method": ["exact", "monte-carlo"], "simulation.method": ["overlaps", "weights"]},
)
RUN = ("run", "spec.toml")
FREQUENT_CHECKPOINTS = ("--checkpoint-every", "0.02")
MPI_COMMAND = [MPIEXEC, "-n", "3", *FASTAR_COMMAND]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    write_spec(directory, SPEC)
    assert invoke_cli(directory, *RUN, "--threads", 1).exit_code == 0
    return directory / "spec.h5"


@pytest.fixture
def directory(tmp_path, reference):
    """Yield a directory with the spec. A test must leave only the reference result beside it."""
    write_spec(tmp_path, SPEC)
    yield tmp_path
    assert_same_bits(tmp_path / "spec.h5", reference)
    assert list_file_names(tmp_path) == ["spec.h5", "spec.toml"]


def read_saved_progress(directory):
    with Checkpoint(directory / "spec.h5.checkpoint") as checkpoint:
        return list(checkpoint.get_progress().values())


def assert_resumes(directory):
    assert not (directory / "spec.h5").exists()
    resumed = invoke_cli(directory, *RUN)
    assert resumed.exit_code == 0 and "Resuming" in resumed.output


@pytest.mark.parametrize("threads", [2, 7])
def test_result_is_independent_of_the_thread_count(directory, threads):
    assert invoke_cli(directory, *RUN, "--threads", threads).exit_code == 0


def test_merged_shards_give_the_same_result(directory):
    for shard in ("2/3", "0/3", "1/3"):
        assert invoke_cli(directory, *RUN, "--shard", shard).exit_code == 0
    assert invoke_cli(directory, "merge", "spec.toml").exit_code == 0


@requires_mpi
def test_mpi_gives_the_same_result(directory):
    status, output = wait_for_exit(
        launch_cli(directory, *RUN, "--mpi", *FREQUENT_CHECKPOINTS, command=MPI_COMMAND)
    )
    assert status == 0 and output.count("Wrote") == 1


@requires_mpi
def test_mpi_run_stopped_by_a_signal_to_rank_0_resumes_without_mpi(directory):
    process = launch_cli(
        directory, *RUN, "--mpi", *FREQUENT_CHECKPOINTS, "--threads", 1, command=MPI_COMMAND
    )
    wait_for_new_work(process, directory / "spec.h5.checkpoint")
    ranks = psutil.Process(process.pid).children(recursive=True)
    next(rank for rank in ranks if rank.environ().get("PMI_RANK") == "0").terminate()
    assert wait_for_exit(process)[0] == 75
    assert_resumes(directory)


@requires_mpi
def test_mpi_run_advances_under_the_shortest_time_limit(directory):
    process = launch_cli(directory, *RUN, "--mpi", "--time-limit", 1e-3, command=MPI_COMMAND)
    assert wait_for_exit(process)[0] == 75
    assert sum(read_saved_progress(directory)) > 0
    assert_resumes(directory)


def test_run_resumes_after_kills_at_random_times(directory):
    rng, was_killed_within_a_task = random.Random(0), False
    for threads in (1, 2, 1, 2, 1):
        process = launch_cli(directory, *RUN, *FREQUENT_CHECKPOINTS, "--threads", threads)
        wait_for_new_work(process, directory / "spec.h5.checkpoint")
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate()
        if (directory / "spec.h5").exists():
            break
        was_killed_within_a_task |= any(
            0 < progress < 1 for progress in read_saved_progress(directory)
        )
    assert was_killed_within_a_task
    assert invoke_cli(directory, *RUN).exit_code == 0


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 75), ("SIGUSR1", 75), ("SIGINT", 130)])
def test_run_resumes_after_a_stop_signal(directory, name, status):
    process = launch_cli(directory, *RUN, *FREQUENT_CHECKPOINTS, "--threads", 1)
    wait_for_new_work(process, directory / "spec.h5.checkpoint")
    process.send_signal(signal.Signals[name])
    exit_status, output = wait_for_exit(process)
    assert exit_status == status and f"Stopped by {name}" in output
    assert_resumes(directory)


def test_repeated_runs_finish_under_the_shortest_time_limit(directory):
    statuses = [invoke_cli(directory, *RUN, "--time-limit", 1e-3).exit_code]
    assert sum(read_saved_progress(directory)) > 0
    while statuses[-1] == 75 and len(statuses) < 1000:
        statuses.append(invoke_cli(directory, *RUN, "--time-limit", 1e-3).exit_code)
    assert statuses[0] == 75 and statuses[-1] == 0


def test_second_run_with_the_same_output_is_refused(directory):
    first = launch_cli(directory, *RUN, *FREQUENT_CHECKPOINTS, "--threads", 1)
    wait_for_new_work(first, directory / "spec.h5.checkpoint")
    first.send_signal(signal.SIGSTOP)
    second = invoke_cli(directory, *RUN, "--overwrite", "--set", "seed=1")
    first.send_signal(signal.SIGCONT)
    assert second.exit_code == 2 and "being written by another run" in second.output
    assert wait_for_exit(first)[0] == 0


@requires_mpi
def test_slurm_scripts_give_the_same_result(directory, tmp_path_factory):
    """With a mock of srun, the array's shards merge, and the other scripts find it finished."""
    mock_directory = tmp_path_factory.mktemp("mock_directory")
    (mock_directory / "srun").write_text(
        f'#!/bin/sh\necho "$1" "$2"\nshift 2\nexec "{MPIEXEC}" -n 2 "$@"\n'
    )
    (mock_directory / "srun").chmod(0o755)
    path = os.pathsep.join(
        [str(mock_directory), str(Path(sys.executable).parent), os.environ["PATH"]]
    )

    def run_script(script, *arguments, **slurm):
        environment = os.environ | {"PATH": path, "SLURM_CPUS_PER_TASK": "2"} | slurm
        command = ["bash", EXAMPLES_DIRECTORY / "slurm" / script, *arguments, "spec.toml"]
        return subprocess.check_output(command, cwd=directory, env=environment, text=True)

    for index in "01":
        assert f"Shard {index}/2" in run_script("array.sh", "2", SLURM_ARRAY_TASK_ID=index)
    assert invoke_cli(directory, "merge", "spec.toml").exit_code == 0
    assert "already finished" in run_script("node.sh")
    output = run_script("mpi.sh")
    assert "already finished" in output and "--kill-on-bad-exit=1" in output
