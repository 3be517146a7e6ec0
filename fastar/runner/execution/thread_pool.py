"""Run tasks on the threads of this process.

Each worker thread advances one task at a time, in slices. Kernels release the GIL, so workers run
in parallel. A task that can use several threads is given those that no other task needs.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastar.errors import FastarError
from fastar.problem import Arrays, Interruptible, Job, Problem
from fastar.runner.execution.resources import get_memory_limit
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.tasks import ProgressTracker, Task, sort_longest_first
from fastar.runner.execution.warm_start import (
    get_end_state_word_count,
    pack_end_states,
    restore_job,
)
from fastar.runner.storage.checkpoint import RecordStore
from fastar.runner.storage.records import TaskRecord

SLICE_SECONDS = 0.2
POLL_SECONDS = 0.1  # the interval at which a scheduler checks for a stop, and reports progress
MAX_CHECKPOINT_OVERHEAD = 0.01  # of a task's time; a large state is saved less often than requested

ProblemLookup = Callable[[Task], Problem]


class Scheduler(Protocol):
    """Runs tasks: on threads, or on MPI ranks."""

    @property
    def process_count(self) -> int:
        """The number of processes among which it distributes the tasks."""

    def run_tasks(
        self,
        get_problem: ProblemLookup,
        tracker: ProgressTracker,
        store: RecordStore,
        supervisor: Supervisor,
    ) -> None:
        """Advance the unfinished tasks of `tracker`, and commit their records to `store`.

        Return when each has finished or is in `tracker.errors`, or when `supervisor` stops the run.
        """


@dataclass(frozen=True)
class ThreadScheduler:
    """A `Scheduler` that uses `thread_count` threads of this process."""

    thread_count: int
    node_process_count: int = 1  # the processes that share the memory limit, including this one
    process_count = 1

    def run_tasks(
        self,
        get_problem: ProblemLookup,
        tracker: ProgressTracker,
        store: RecordStore,
        supervisor: Supervisor,
    ) -> None:
        if tracker.unfinished_tasks:
            _WorkerPool(self, get_problem, tracker, store, supervisor).run()

    def count_workers(self, tasks: list[Task]) -> int:
        """Return how many of `tasks` can run concurrently, given the threads and the memory."""
        if min(self.thread_count, len(tasks)) == 1:
            return 1
        available_bytes = get_memory_limit() // self.node_process_count
        # Checkpointing may copy a task's state.
        bytes_per_worker = 2 * max(task.memory_bytes for task in tasks) + 1
        return max(1, min(self.thread_count, len(tasks), available_bytes // bytes_per_worker))


class _WorkerPool:
    """The state of one call of `ThreadScheduler.run_tasks`."""

    def __init__(
        self,
        scheduler: ThreadScheduler,
        get_problem: ProblemLookup,
        tracker: ProgressTracker,
        store: RecordStore,
        supervisor: Supervisor,
    ) -> None:
        self._thread_count, self._get_problem = scheduler.thread_count, get_problem
        self._tracker, self._store, self._supervisor = tracker, store, supervisor
        tasks = tracker.unfinished_tasks
        self._worker_count = scheduler.count_workers(tasks)
        self._queue = deque(sort_longest_first(tasks))
        # The unfinished tasks that can use only one thread, and those that can use more.
        self._serial_tasks = {task for task in tasks if task.max_threads == 1}
        self._parallel_tasks = set(tasks) - self._serial_tasks
        self._stop_event = threading.Event()  # once it is set, workers start no further slice
        self._active_runners: set[TaskRunner] = set()

    def run(self) -> None:
        """Run the workers until they finish or are stopped, and commit the store."""
        executor = ThreadPoolExecutor(self._worker_count, "fastar")
        workers: list[Future[None]] = []
        try:
            workers += (executor.submit(self._run_worker) for _ in range(self._worker_count))
            self._monitor_workers(workers)
        finally:
            self._stop_event.set()
            # This is repeated, since a runner that is still creating its job misses an interrupt.
            while not all(worker.done() for worker in workers):
                for runner in list(self._active_runners):
                    runner.interrupt()
                wait(workers, POLL_SECONDS)
            executor.shutdown()
            self._store.commit()
        for worker in workers:
            worker.result()

    def _monitor_workers(self, workers: list[Future[None]]) -> None:
        """Report progress and commit the store, until `workers` end or must be interrupted."""
        commit_time = time.monotonic()
        while True:
            done, running = wait(workers, POLL_SECONDS, FIRST_EXCEPTION)
            has_failed = any(worker.exception() for worker in done)
            if has_failed or not running or self._supervisor.should_interrupt():
                return
            if self._supervisor.should_stop():
                self._stop_event.set()
            self._supervisor.show_progress(self._tracker.progress)
            if time.monotonic() - commit_time > self._supervisor.checkpoint_seconds:
                self._store.commit()
                commit_time = time.monotonic()

    def _run_worker(self) -> None:
        """Run tasks from the queue until it is empty or the pool stops."""
        while not self._stop_event.is_set():
            try:
                task = self._queue.popleft()
            except IndexError:
                return
            runner = TaskRunner(self._get_problem(task), task, self._store.get(task.name))
            self._active_runners.add(runner)
            try:
                self._run_task(task, runner)
            except FastarError, MemoryError:
                raise  # a failure of the disk or the memory affects all tasks
            except Exception as error:
                # The job's state may be inconsistent, so the task keeps its last saved record.
                traceback.clear_frames(error.__traceback__)  # releases the job's arrays
                self._tracker.errors[task] = error
            self._active_runners.discard(runner)
            self._serial_tasks.discard(task)
            self._parallel_tasks.discard(task)

    def _run_task(self, task: Task, runner: TaskRunner) -> None:
        """Advance `task` until it finishes or the pool stops. Save it periodically and on exit."""
        interval = self._supervisor.checkpoint_seconds
        next_save_time = time.monotonic() + interval
        while True:
            runner.advance(min(SLICE_SECONDS, interval), self._allocate_threads(task))
            self._tracker.update(task, runner.progress)
            self._supervisor.has_advanced = True
            if runner.progress == 1 or self._stop_event.is_set():
                break
            if (start_time := time.monotonic()) > next_save_time:
                self._store[task.name] = runner.create_record()
                self._store.commit()
                now = time.monotonic()
                next_save_time = now + max(interval, (now - start_time) / MAX_CHECKPOINT_OVERHEAD)
        self._store[task.name] = runner.create_record()

    def _allocate_threads(self, task: Task) -> int:
        """Return the number of threads for the next slice of `task`."""
        serial_count, parallel_count = len(self._serial_tasks), len(self._parallel_tasks)
        if serial_count + parallel_count > self._worker_count:  # some tasks are still queued
            return min(task.max_threads, self._thread_count // self._worker_count)
        available_count = (self._thread_count - serial_count) // max(parallel_count, 1)
        return max(1, min(task.max_threads, available_count))


class TaskRunner:
    """Advances the job of `task`, resuming from `saved_record` if given, and creates its records.

    A `FastarError` in the job finishes the task with the status `failed`. Other errors propagate.
    """

    def __init__(self, problem: Problem, task: Task, saved_record: TaskRecord | None) -> None:
        self._problem, self._task, self._saved_record = problem, task, saved_record
        self._job: Job | None = None
        self._final_record: TaskRecord | None = None
        self.progress = 0.0

    def advance(self, seconds: float, threads: int) -> None:
        """Run one slice of about `seconds` on `threads` threads. The first call creates the job."""
        try:
            job = self._job = self._job or self._create_job()
            job.advance(seconds, threads)
            self.progress = job.progress
            if self.progress == 1:
                result = job.get_result() | self._pack_end_states(job)
                self._finish_task(result, job.get_failure_message())
        except FastarError as error:
            shape = [len(self._task.replicas) for _ in self._problem.get_fields()["status"].axes]
            self._finish_task({"status": np.full(shape, "failed")}, str(error))

    def interrupt(self) -> None:
        """Interrupt the job, if it exists and is `Interruptible`. Any thread may call this."""
        if isinstance(self._job, Interruptible):
            self._job.interrupt()

    def create_record(self) -> TaskRecord:
        """Return the result of the finished task, or else its state. Call `advance` first."""
        if self._final_record:
            return self._final_record
        assert self._job is not None
        partial_result = self._get_partial_result(self._job)
        return TaskRecord(self.progress, self._job.save_state(), partial_result=partial_result)

    def _create_job(self) -> Job:
        record, self._saved_record = self._saved_record, None  # releases the saved arrays
        return restore_job(self._problem, self._task.replicas, record.arrays if record else {})

    def _get_partial_result(self, job: Job) -> Arrays:
        """Return the fields that are valid before `job` ends: those with an α axis, and `T`."""
        fields = self._problem.get_fields()
        if names := {name for name, field in fields.items() if "alpha" in field.axes}:
            names.add("T")
            # They are optional, so an error here must not prevent the saving of the state.
            with suppress(Exception), np.errstate(all="ignore"):
                return {name: array for name, array in job.get_result().items() if name in names}
        return {}

    def _pack_end_states(self, job: Any) -> Arrays:
        width = self._task.end_state_width
        is_stored = width and get_end_state_word_count(self._problem)
        return pack_end_states(job.get_end_states(), width) if is_stored else {}

    def _finish_task(self, result: Mapping[str, ArrayLike], failure_message: str | None) -> None:
        arrays = {name: np.asarray(values) for name, values in result.items()}
        if failure_message:
            arrays["message"] = np.array(failure_message)
        self.progress, self._final_record = 1.0, TaskRecord(1.0, arrays)
