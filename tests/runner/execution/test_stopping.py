"""Signals and the time limit stop the thread scheduler and the MPI dispatcher by the same rules."""

import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastar.runner.execution.mpi import MpiRank, MpiWorld, dispatch_batches
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.tasks import ProgressTracker
from fastar.runner.execution.thread_pool import ThreadScheduler
from fastar.runner.storage.checkpoint import MemoryStore
from tests.runner.execution.fake_problem import FakeProblem, create_tasks

TIMEOUT_SECONDS = 30  # the duration of a step that a test expects to be interrupted


class SlowProblem(FakeProblem):
    """A problem whose three steps take `step_seconds`. An interrupted step is discarded."""

    def __init__(self, *step_seconds):
        super().__init__()
        self.step_seconds, self.interrupted = step_seconds, threading.Event()

    def advance(self, seconds, threads):
        if not self.interrupted.wait(self.step_seconds[self.slice_count]):
            self.slice_count += 1

    def interrupt(self):
        self.interrupted.set()

    def save_state(self):
        return {}


def create_blocked_problem():
    return SlowProblem(*[TIMEOUT_SECONDS] * 3)


def run_on_threads(get_problem, tracker, store, supervisor):
    ThreadScheduler(2).run_tasks(get_problem, tracker, store, supervisor)


def run_on_ranks(get_problem, tracker, store, supervisor):
    """Run the MPI dispatcher with two ranks, which are threads of this process."""
    cancel_event = threading.Event()
    rank = MpiRank(ThreadScheduler(1), cancel_event.is_set)
    with ThreadPoolExecutor(2) as executor:

        def submit_batch(batch):
            return executor.submit(rank.run_batch, get_problem, batch, time.monotonic())

        world = MpiWorld(2, rank, executor, cancel_event.set)
        dispatch_batches([submit_batch] * 2, world, tracker, store, supervisor)


@pytest.fixture(params=[run_on_threads, run_on_ranks])
def run_problems(request):
    """Return a function that runs two problems concurrently, and returns their saved progress."""

    def run_problems(problems, time_limit=math.inf, **options):
        tasks, store, start_time = create_tasks(problems), MemoryStore(), time.monotonic()
        supervisor = Supervisor(deadline=start_time + time_limit, **options)
        tracker = ProgressTracker(tasks, {})
        request.param(lambda task: problems[task.point_index], tracker, store, supervisor)
        assert time.monotonic() - start_time < TIMEOUT_SECONDS / 3
        return [store[task.name].progress for task in tasks]

    return run_problems


def test_signal_interrupts_even_the_first_step(run_problems):
    problems = [create_blocked_problem(), create_blocked_problem()]
    assert run_problems(problems, received_signal=signal.SIGTERM) == [0, 0]


@pytest.mark.parametrize("fast_index", [0, 1])
def test_time_limit_interrupts_all_jobs_once_one_has_advanced(run_problems, fast_index):
    problems = [create_blocked_problem(), create_blocked_problem()]
    problems[fast_index] = SlowProblem(0, TIMEOUT_SECONDS, TIMEOUT_SECONDS)
    progress = run_problems(problems, time_limit=0.3)
    assert (progress[fast_index], progress[1 - fast_index]) == (1 / 3, 0)


def test_time_limit_counts_a_task_that_finished_earlier(run_problems):
    assert run_problems([SlowProblem(0, 0, 0), create_blocked_problem()], time_limit=0.5) == [1, 0]


def test_time_limit_waits_for_the_first_step(run_problems):
    problems = [SlowProblem(0.7, TIMEOUT_SECONDS, TIMEOUT_SECONDS), create_blocked_problem()]
    assert run_problems(problems, time_limit=0) == [1 / 3, 0]


def test_checkpoint_interval_interrupts_no_step(run_problems):
    problems = [SlowProblem(0, 0.4, 0), SlowProblem(0.4, 0, 0)]
    assert run_problems(problems, checkpoint_seconds=0.01) == [1, 1]
    assert not any(problem.interrupted.is_set() for problem in problems)
