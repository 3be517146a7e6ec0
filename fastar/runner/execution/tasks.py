"""Split problems into tasks, and partition those among shards, identically on every machine."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastar.errors import SpecError
from fastar.problem import Problem
from fastar.runner.storage.records import format_task_name

TASK_BYTES = 2**24  # a point whose replicas need more memory is split into several tasks
TASKS_PER_PARTITION = 8  # enough for the partitions to have about equal cost
MAX_TASKS = 2_000_000


class Task(NamedTuple):
    """A range of replicas of one group at one point: the unit of scheduling and checkpointing."""

    group: str
    point_index: int
    replicas: range
    seconds: float  # estimated, on one core
    memory_bytes: int
    max_threads: int  # the number of threads that it can keep busy
    end_state_width: int = 0  # the row length of the result's end states; 0 if it stores none

    @property
    def name(self) -> str:
        """The key of the task's record in a store."""
        return format_task_name(self.group, self.point_index, self.replicas)


def create_point_task(group: str, point_index: int, problem: Problem) -> Task:
    """Return the task for all replicas of `problem`, which is point `point_index` of `group`."""
    seconds, bytes_per_replica, max_threads = problem.estimate_cost()
    seconds = min(max(seconds, 1e-6), 1e100)  # keeps sums and quotients of costs finite
    replicas = range(problem.replica_count)
    memory_bytes = int(bytes_per_replica) * len(replicas)
    return Task(group, point_index, replicas, seconds, memory_bytes, max_threads)


def split_point_tasks(
    tasks: Sequence[Task], problems: Mapping[str, Sequence[Problem]], partition_count: int
) -> list[Task]:
    """Return `tasks` in order, split to fit `TASK_BYTES` and to balance `partition_count` loads.

    `problems` holds their problems, by group and point index.
    """
    max_seconds = sum(task.seconds for task in tasks) / (partition_count * TASKS_PER_PARTITION)
    chunk_sizes = []  # in replicas
    for task in tasks:
        fraction = min(1.0, TASK_BYTES / max(task.memory_bytes, 1))
        if partition_count > 1:
            fraction = min(fraction, max_seconds / task.seconds)
        size = len(task.replicas)
        if fraction != 1:
            granularity = problems[task.group][task.point_index].replica_granularity
            size = granularity * max(1, int(fraction * size / granularity))
        chunk_sizes.append(size)
    pairs = list(zip(tasks, chunk_sizes, strict=True))
    if (count := sum(math.ceil(len(task.replicas) / size) for task, size in pairs)) > MAX_TASKS:
        raise SpecError(
            f"simulation.replicas: to fit in memory, these replicas and points make {count:,} "
            f"tasks; the limit is {MAX_TASKS:,}"
        )
    return [
        slice_task(task, task.replicas[start : start + size])
        for task, size in pairs
        for start in range(0, len(task.replicas), size)
    ]


def slice_task(task: Task, replicas: range) -> Task:
    """Return the task for the subrange `replicas` of `task`, with proportional costs."""
    fraction = len(replicas) / len(task.replicas)
    return task._replace(
        replicas=replicas,
        seconds=task.seconds * fraction,
        memory_bytes=math.ceil(task.memory_bytes * fraction),
        max_threads=max(1, math.ceil(task.max_threads * fraction)),
    )


def sort_longest_first(tasks: Sequence[Task]) -> list[Task]:
    """Return `tasks` by decreasing cost, an order that leaves little idle time at the end."""
    return sorted(tasks, key=lambda task: -task.seconds)


def partition_tasks(tasks: Sequence[Task], partition_count: int) -> list[list[Task]]:
    """Return `partition_count` lists of `tasks` with about equal cost.

    Each task, longest first, is assigned to the partition with the least load so far.
    """
    partitions: list[list[Task]] = [[] for _ in range(partition_count)]
    load_heap = [(0.0, index) for index in range(partition_count)]
    for task in sort_longest_first(tasks):
        load, index = load_heap[0]
        partitions[index].append(task)
        heapq.heapreplace(load_heap, (load + task.seconds, index))
    return partitions


class ProgressTracker:
    """The progress of `tasks`, starting from `initial_progress`, which is keyed by task name.

    Any thread may update its own task.
    """

    def __init__(self, tasks: Sequence[Task], initial_progress: Mapping[str, float]) -> None:
        self._total_seconds = sum(task.seconds for task in tasks)
        self._remaining: dict[Task, float] = {}  # the estimated seconds of each unfinished task
        self.errors: dict[Task, Exception] = {}  # the internal errors of unfinished tasks
        for task in tasks:
            self.update(task, initial_progress.get(task.name, 0.0))

    def update(self, task: Task, progress: float) -> None:
        """Record that the fraction `progress` of `task` is complete."""
        if progress < 1:
            self._remaining[task] = task.seconds * (1 - progress)
        else:
            self._remaining.pop(task, None)

    @property
    def unfinished_tasks(self) -> list[Task]:
        return list(self._remaining)

    @property
    def remaining_seconds(self) -> float:
        return sum(list(self._remaining.values()))  # `list` takes an atomic snapshot

    @property
    def progress(self) -> float:
        """The completed fraction of all tasks, weighted by estimated cost."""
        return 1 - self.remaining_seconds / self._total_seconds if self._total_seconds else 1.0
