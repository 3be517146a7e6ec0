"""Run tasks on MPI ranks, each of which has its own thread pool.

Only rank 0 accesses the checkpoint. It sends a batch of tasks with their saved states to each idle
rank, including itself. The rank runs the batch for about one checkpoint interval at most, and
returns the records. Rank 0 stores them, and queues the unfinished tasks again.

Each rank applies the time limit to its own batch, so it replies at the limit if one of its jobs has
advanced. Rank 0 cancels the other batches at the limit, once any reply has reported an advance.
"""

import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tomllib import loads
from typing import NamedTuple

from tomli_w import dumps

from fastar.compiler import pin_rules
from fastar.errors import ExitStatus, FastarError
from fastar.numerics.jit.affinity import get_allowed_cpus
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.provenance import get_code_version
from fastar.runner.execution.resources import (
    check_world_size,
    get_default_thread_count,
    use_idle_cpus,
)
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.tasks import ProgressTracker, Task, sort_longest_first
from fastar.runner.execution.thread_pool import POLL_SECONDS, ProblemLookup, ThreadScheduler
from fastar.runner.spec import Spec, build_problem
from fastar.runner.storage.checkpoint import MemoryStore, RecordStore

BATCH_SECONDS = 2.0  # of short tasks for each thread: enough to amortize the round trip
BATCH_BYTES = 2**26
MPI_BACKOFF_SECONDS = 1e-4  # some MPI libraries move only a few kB of a large message per poll


class TaskBatch(NamedTuple):
    """The work that rank 0 sends to a rank."""

    tasks: list[Task]
    records: MemoryStore  # the saved states of those `tasks` that have one
    checkpoint_seconds: float  # after this time, the rank finishes its slices and replies
    time_limit_seconds: float  # the time until the run's deadline; ranks do not share a clock


class BatchResult(NamedTuple):
    """A rank's reply to a `TaskBatch`."""

    records: MemoryStore
    errors: dict[Task, Exception]  # as in `ProgressTracker.errors`
    has_advanced: bool  # as in `Supervisor.has_advanced`


SubmitBatch = Callable[[TaskBatch], Future[BatchResult]]


@dataclass(frozen=True)
class MpiRank:
    """One process of the MPI job."""

    scheduler: ThreadScheduler
    is_cancelled: Callable[[], bool]  # whether rank 0 has called `MpiWorld.cancel_batches`

    def run_batch(
        self, get_problem: ProblemLookup, batch: TaskBatch, arrival_time: float
    ) -> BatchResult:
        """Run `batch` until it finishes, its time expires or rank 0 cancels it.

        `arrival_time` is the value of `time.monotonic` at which this rank received `batch`.
        """
        supervisor = Supervisor(
            checkpoint_seconds=math.inf,
            deadline=arrival_time + batch.time_limit_seconds,
            soft_deadline=time.monotonic() + batch.checkpoint_seconds,
            is_cancelled=self.is_cancelled,
        )
        progress = {name: record.progress for name, record in batch.records.items()}
        tracker = ProgressTracker(batch.tasks, progress)
        self.scheduler.run_tasks(get_problem, tracker, batch.records, supervisor)
        return BatchResult(batch.records, tracker.errors, supervisor.has_advanced)


@dataclass(frozen=True)
class MpiWorld:
    """Rank 0's handle on the MPI job."""

    size: int
    root: MpiRank
    executor: Executor  # runs functions on the other ranks
    cancel_batches: Callable[[], None]  # interrupts all current and future batches


_current_rank: list[MpiRank] = []  # set by `join_world`, for the functions that rank 0 submits


@contextmanager
def join_world(thread_count: int | None) -> Iterator[MpiWorld | None]:
    """Initialize MPI, with `thread_count` threads for each rank, or else its part of the CPUs.

    Yield the world on rank 0. The other ranks run batches until rank 0 leaves the block, and then
    yield None.
    """
    try:
        from mpi4py import MPI
        from mpi4py.futures import MPICommExecutor
        from mpi4py.run import set_abort_status
    except (ImportError, RuntimeError) as error:
        raise FastarError(
            f"--mpi needs an MPI library and mpi4py, which the extra `mpi` installs: {error}"
        ) from None
    world = MPI.COMM_WORLD
    check_world_size(world.size)
    # Rank 0 enters the barrier below while another of its threads exchanges tasks.
    thread_level = world.allreduce(MPI.Query_thread(), MPI.MIN)
    if thread_level < MPI.THREAD_MULTIPLE:
        if world.rank == 0:
            raise FastarError(
                "--mpi needs the thread level MPI_THREAD_MULTIPLE, and MPI provides a lower one. "
                "Unset MPI4PY_RC_THREAD_LEVEL, load another MPI library, or use --shard"
            )
        yield None
        return
    with ExitStack() as stack:
        try:
            node = world.Split_type(MPI.COMM_TYPE_SHARED)
            use_idle_cpus(bound_cpus=set().union(*node.allgather(get_allowed_cpus())))
            cpus = get_allowed_cpus()
            same_affinity_count = node.allgather(cpus).count(cpus)
            thread_count = thread_count or get_default_thread_count(same_affinity_count)
            scheduler = ThreadScheduler(thread_count, node_process_count=node.size)
            # A signal may reach only rank 0, so it broadcasts cancellation through a nonblocking
            # barrier: the other ranks enter it now and poll it, and rank 0 enters it to cancel.
            barrier_communicator, cancel_event = world.Dup(), threading.Event()
            enter_barrier = cache(barrier_communicator.Ibarrier)
            is_cancelled = enter_barrier().Test if world.rank else cancel_event.is_set
            _current_rank[:] = [MpiRank(scheduler, is_cancelled)]
            # Without pickle protocol 5, a message is limited to 2 GiB.
            executor = stack.enter_context(
                MPICommExecutor(world, use_pkl5=True, backoff=MPI_BACKOFF_SECONDS)
            )
        except Exception:
            # Without an abort, the other ranks and MPI_Finalize would deadlock.
            set_abort_status(ExitStatus.INTERNAL_ERROR)
            raise
        stack.callback(lambda: enter_barrier().Wait())

        def cancel_batches() -> None:
            cancel_event.set()
            enter_barrier()

        yield MpiWorld(world.size, _current_rank[0], executor, cancel_batches) if executor else None


@dataclass(frozen=True)
class MpiScheduler:
    """A `Scheduler` that runs the tasks of `plan` on all ranks of `world`."""

    world: MpiWorld
    plan: RunPlan

    @property
    def process_count(self) -> int:
        return self.world.size

    def run_tasks(
        self,
        get_problem: ProblemLookup,
        tracker: ProgressTracker,
        store: RecordStore,
        supervisor: Supervisor,
    ) -> None:
        spec, world = self.plan.spec, self.world
        message = _SpecMessage(dumps(self.plan.document), spec.directory, get_code_version(spec))
        with ThreadPoolExecutor(1) as local_executor:

            def submit_local(batch: TaskBatch) -> Future[BatchResult]:
                return local_executor.submit(
                    world.root.run_batch, get_problem, batch, time.monotonic()
                )

            def submit_remote(batch: TaskBatch) -> Future[BatchResult]:
                return world.executor.submit(_run_remote_batch, message, batch)

            ranks: list[SubmitBatch] = [submit_local, *[submit_remote] * (world.size - 1)]
            try:
                dispatch_batches(ranks, world, tracker, store, supervisor)
            finally:
                world.cancel_batches()
                store.commit()


def dispatch_batches(
    idle_ranks: list[SubmitBatch],
    world: MpiWorld,
    tracker: ProgressTracker,
    store: RecordStore,
    supervisor: Supervisor,
) -> None:
    """Implement `Scheduler.run_tasks`. `idle_ranks` has a function for each rank of `world`."""
    queue = deque(sort_longest_first(tracker.unfinished_tasks))
    running: dict[Future[BatchResult], tuple[SubmitBatch, list[Task]]] = {}
    fatal_error: BaseException | None = None  # raised once the other ranks' work is stored
    while queue or running:
        seconds_per_rank = tracker.remaining_seconds / world.size if idle_ranks and queue else 0.0
        while idle_ranks and queue:
            tasks = _pop_batch(queue, world.root.scheduler.thread_count, seconds_per_rank)
            records = {task.name: record for task in tasks if (record := store.get(task.name))}
            time_limit_seconds = supervisor.deadline - time.monotonic()
            batch = TaskBatch(
                tasks, MemoryStore(records), supervisor.checkpoint_seconds, time_limit_seconds
            )
            submit_batch = idle_ranks.pop()
            running[submit_batch(batch)] = submit_batch, tasks
        for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
            submit_batch, tasks = running.pop(future)
            idle_ranks.append(submit_batch)
            if error := future.exception():
                fatal_error = fatal_error or error
            else:
                result = future.result()
                supervisor.has_advanced |= result.has_advanced
                queue.extendleft(reversed(_store_result(tasks, result, tracker, store)))
                store.commit()
        supervisor.show_progress(tracker.progress)
        if fatal_error or supervisor.should_interrupt():
            world.cancel_batches()
            queue.clear()
    if fatal_error:
        raise fatal_error


def _pop_batch(queue: deque[Task], thread_count: int, seconds_per_rank: float) -> list[Task]:
    """Remove and return enough tasks of `queue` to occupy `thread_count` threads for a round trip.

    Stop early at `seconds_per_rank`, an equal part of the remaining work, to balance the load.
    """
    tasks: list[Task] = []
    seconds, memory_bytes, busy_thread_count = 0.0, 0, 0
    target_seconds = min(seconds_per_rank / 2, thread_count * BATCH_SECONDS)
    while queue and (
        not tasks
        or (busy_thread_count < thread_count and seconds < seconds_per_rank)
        or (seconds < target_seconds and memory_bytes < BATCH_BYTES)
    ):
        tasks.append(task := queue.popleft())
        seconds += task.seconds
        memory_bytes += task.memory_bytes
        busy_thread_count += task.max_threads
    return tasks


def _store_result(
    tasks: list[Task], result: BatchResult, tracker: ProgressTracker, store: RecordStore
) -> list[Task]:
    """Store the records and errors of `result`, and return those of `tasks` to queue again."""
    tracker.errors |= result.errors
    unfinished_tasks = []
    for task in tasks:
        if record := result.records.get(task.name):
            store[task.name] = record
            tracker.update(task, record.progress)
        if task not in result.errors and (not record or record.progress < 1):
            unfinished_tasks.append(task)
    return unfinished_tasks


class _SpecMessage(NamedTuple):
    """What another rank needs to build the same problems as rank 0."""

    spec_text: str
    directory: Path  # against which the spec's paths are resolved
    code_version: str


def _run_remote_batch(message: _SpecMessage, batch: TaskBatch) -> BatchResult:
    """Build, compile and run the problems of `batch`, on a rank other than 0."""
    arrival_time = time.monotonic()
    try:
        spec = _parse_spec_message(message)
        problems = {task: build_problem(spec, task.group, task.point_index) for task in batch.tasks}
        with pin_rules(spec.rules.values()):
            for problem in problems.values():
                problem.compile_kernels()
            result = _current_rank[0].run_batch(problems.__getitem__, batch, arrival_time)
    except FastarError, MemoryError:
        raise
    except Exception as error:
        raise _make_picklable(error) from None
    errors = {task: _make_picklable(error) for task, error in result.errors.items()}
    return result._replace(errors=errors)


@cache
def _parse_spec_message(message: _SpecMessage) -> Spec:
    spec = Spec(loads(message.spec_text), message.directory)
    if get_code_version(spec) != message.code_version:
        raise FastarError("the ranks differ in their version of fastar, or of the rule's file")
    return spec


def _make_picklable(error: Exception) -> Exception:
    """Return an exception with the text and traceback of `error`, which pickle may not restore."""
    copy = RuntimeError(f"an MPI rank raised {type(error).__name__}: {error}")
    copy.add_note("".join(traceback.format_exception(error)))
    return copy
