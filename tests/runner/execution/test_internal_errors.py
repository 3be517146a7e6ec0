"""A bug in fastar gives a short message and status 70, and loses no finished work."""

import os

import pytest
from numba import TypingError

import fastar
from fastar import plots
from fastar.engines.simulation.problem import Simulation
from fastar.runner.storage.checkpoint import Checkpoint
from tests.runner.execution.support import (
    MPIEXEC,
    SMALL_SPEC,
    assert_same_bits,
    invoke_cli,
    launch_cli,
    override_spec,
    patch_command,
    requires_mpi,
    wait_for_exit,
    write_spec,
)

RUN = ("run", "spec.toml", "--threads", 1)
SWEEP_SPEC = override_spec(SMALL_SPEC, theory=None, sweep={"seed": [0, 1, 2]})


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.delenv("FASTAR_TRACEBACK", raising=False)
    return write_spec(tmp_path, SWEEP_SPEC).parent


def raise_typing_error(*arguments, **keywords):
    raise TypingError("Cannot unify two types\n" + "a line of Numba's report\n" * 400)


def assert_short_report(status, output):
    assert status == 70
    assert len(output.splitlines()) <= 4 and len(output) < 500
    assert "internal error" in output and "FASTAR_TRACEBACK=1" in output


def count_finished_tasks(directory):
    with Checkpoint(directory / "spec.h5.checkpoint") as checkpoint:
        return list(checkpoint.get_progress().values()).count(1)


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("method", ["__init__", "compile_kernels", "create_job"])
def test_error_in_any_phase_is_reported(directory, monkeypatch, command, method):
    monkeypatch.setattr(Simulation, method, raise_typing_error)
    result = invoke_cli(directory, command, "spec.toml")
    assert_short_report(result.exit_code, result.stderr)
    assert "TypingError: Cannot unify two types" in result.stderr
    monkeypatch.setenv("FASTAR_TRACEBACK", "1")
    result = invoke_cli(directory, command, "spec.toml")
    assert result.exit_code == 70 and "in raise_typing_error" in result.stderr


def test_error_in_one_task_lets_the_others_finish_and_is_retried(directory, monkeypatch):
    fastar.run(SWEEP_SPEC, directory / "expected.h5", threads=1)
    create_job, calls = Simulation.create_job, []

    def fail_first_job(problem, replicas):
        calls.append(replicas)
        return (raise_typing_error if len(calls) == 1 else create_job)(problem, replicas)

    monkeypatch.setattr(Simulation, "create_job", fail_first_job)
    result = invoke_cli(directory, *RUN)
    assert_short_report(result.exit_code, result.stderr)
    assert count_finished_tasks(directory) == 2
    assert invoke_cli(directory, *RUN).exit_code == 0 and len(calls) == 4
    assert_same_bits(directory / "spec.h5", directory / "expected.h5")


def test_python_api_raises_the_original_error(monkeypatch):
    monkeypatch.setattr(Simulation, "create_job", raise_typing_error)
    with pytest.raises(TypingError):
        fastar.run(SWEEP_SPEC, threads=1)


def test_error_in_plotting_keeps_the_result(directory, monkeypatch):
    monkeypatch.setattr(plots, "save_figure", raise_typing_error)
    result = invoke_cli(directory, *RUN, "--plot")
    assert_short_report(result.exit_code, result.stderr)
    assert (fastar.load(directory / "spec.h5")["simulation/status"] == "ok").all()


BREAK_RANK_1 = """
import os
from fastar.runner.execution import mpi, thread_pool

class UnpicklableError(Exception):
    def __init__(self, text, code):
        super().__init__(text)

def raise_unpicklable_error(*arguments, **keywords):
    raise UnpicklableError("injected", 0)

if os.environ["PMI_RANK"] == "1":
    {target} = raise_unpicklable_error
"""


def run_with_broken_rank(directory, target):
    command = [MPIEXEC, "-n", "2", *patch_command(BREAK_RANK_1.format(target=target))]
    return wait_for_exit(launch_cli(directory, *RUN, "--mpi", command=command))


@requires_mpi
@pytest.mark.parametrize("target", ["thread_pool.TaskRunner.advance", "mpi.build_problem"])
def test_error_on_another_rank_keeps_the_work_of_rank_0(directory, target):
    status, output = run_with_broken_rank(directory, target)
    assert_short_report(status, output)
    assert "UnpicklableError: injected" in output
    assert Checkpoint(directory / "spec.h5.checkpoint").get_progress()


@requires_mpi
def test_error_during_mpi_setup_aborts_all_ranks(directory):
    status, output = run_with_broken_rank(
        directory, "mpi.get_default_thread_count = mpi.ThreadScheduler"
    )
    assert status == 70 and "internal error" in output


@requires_mpi
def test_mpi_below_thread_multiple_is_refused_once(directory):
    environment = os.environ | {"MPI4PY_RC_THREAD_LEVEL": "serialized"}
    command = [MPIEXEC, "-n", "2", *patch_command("")]
    status, output = wait_for_exit(
        launch_cli(directory, *RUN, "--mpi", command=command, env=environment)
    )
    assert status == 2 and "MPI_THREAD_MULTIPLE" in output and output.count("\n") == 1
