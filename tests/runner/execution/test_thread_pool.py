"""Task splitting, thread allocation and errors, with fake problems."""

import math
import threading

import numpy as np
import pytest

from fastar.errors import RuleError
from fastar.runner.execution import resources
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.tasks import (
    TASK_BYTES,
    ProgressTracker,
    partition_tasks,
)
from fastar.runner.execution.thread_pool import ThreadScheduler
from fastar.runner.storage.checkpoint import MemoryStore
from tests.runner.execution.fake_problem import FakeProblem, create_tasks


def run_problems(problems, thread_count):
    tasks, store = create_tasks(problems), MemoryStore()
    ThreadScheduler(thread_count).run_tasks(
        lambda task: problems[task.point_index], ProgressTracker(tasks, {}), store, Supervisor()
    )
    return [store[task.name].arrays for task in tasks]


def test_single_parallel_task_gets_all_threads():
    thread_counts = []
    run_problems([FakeProblem(thread_counts.append, max_threads=100)], thread_count=8)
    assert thread_counts == [8, 8, 8]


def test_tasks_run_concurrently_and_a_parallel_task_gets_the_remaining_threads():
    barrier, thread_counts = threading.Barrier(3, timeout=30), {}

    def create_problem(name, max_threads):
        def record_and_wait(threads):
            thread_counts.setdefault(name, threads)
            barrier.wait()

        return FakeProblem(record_and_wait, max_threads=max_threads)

    problems = [create_problem("a", 1), create_problem("b", 1), create_problem("c", 100)]
    assert [result["status"][0] for result in run_problems(problems, thread_count=8)] == ["ok"] * 3
    assert thread_counts == {"a": 1, "b": 1, "c": 6}


def test_rule_error_fails_only_its_own_task():
    def raise_rule_error(threads):
        raise RuleError("`step` gives NaN")

    problems = [FakeProblem(), FakeProblem(raise_rule_error, replica_count=2)]
    succeeded, failed = run_problems(problems, thread_count=1)
    assert succeeded["status"].tolist() == ["ok"]
    assert failed["status"].tolist() == ["failed"] * 2
    assert failed["message"].item() == "`step` gives NaN"


def test_memory_error_propagates_instead_of_failing_the_task():
    with pytest.raises(MemoryError):
        run_problems([FakeProblem(lambda threads: np.empty(2**59))], thread_count=1)


def test_replicas_are_split_only_above_the_task_size():
    assert len(create_tasks([FakeProblem(replica_count=1000)])) == 1
    problem = FakeProblem(replica_count=1000, granularity=16, memory_bytes=TASK_BYTES // 100)
    tasks = create_tasks([problem])
    assert [replica for task in tasks for replica in task.replicas] == list(range(1000))
    assert {len(task.replicas) for task in tasks[:-1]} == {96}


@pytest.mark.parametrize("shard_count", [2, 3, 7, 50])
def test_shards_are_balanced_for_points_of_unequal_cost(shard_count):
    costs = np.geomspace(1, 1000, 12)
    problems = [FakeProblem(replica_count=800, granularity=16, seconds=cost) for cost in costs]
    tasks = create_tasks(problems, shard_count)
    partitions = partition_tasks(tasks, shard_count)
    assigned_names = [task.name for partition in partitions for task in partition]
    assert sorted(assigned_names) == sorted(task.name for task in tasks)
    loads = [sum(task.seconds for task in partition) for partition in partitions]
    assert math.isclose(sum(loads), costs.sum())
    assert max(loads) < 1.1 * np.mean(loads)


@pytest.mark.parametrize(
    ("cpus_per_task", "process_count", "expected"),
    [("", 1, 6), ("4", 1, 4), ("64", 1, 6), ("x", 3, 2), ("", 8, 1)],
)
def test_thread_count_respects_affinity_and_slurm(
    monkeypatch, cpus_per_task, process_count, expected
):
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(resources, "read_cgroup_cpu_limits", list)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", cpus_per_task)
    assert resources.get_default_thread_count(process_count) == expected


def test_memory_limit_reduces_the_worker_count(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    tasks = create_tasks([FakeProblem(replica_count=8, memory_bytes=20 * 2**20)])
    assert ThreadScheduler(8).count_workers(tasks) == 2
    assert ThreadScheduler(8, node_process_count=2).count_workers(tasks) == 1
