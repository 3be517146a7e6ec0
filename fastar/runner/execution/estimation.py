"""Estimate the time, memory and disk space of a run, for `fastar check`.

The problems' own cost estimates give the relative cost of the points of a sweep. They cannot know
the cost of a user's rule, so a calibration times some real jobs. Its result is the *slowdown*: the
measured time divided by the estimated time.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from fastar.compiler import pin_rules
from fastar.problem import Problem
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.resources import get_memory_limit
from fastar.runner.execution.tasks import TASK_BYTES, Task, create_point_task, slice_task
from fastar.runner.execution.thread_pool import TaskRunner, ThreadScheduler
from fastar.runner.spec import build_problem
from fastar.runner.spec.sweep import get_point

BASE_MEMORY_BYTES = 300 * 10**6  # Python, Numba and the compiled engines
TASK_OVERHEAD_BYTES = 5_000  # the Python objects of a task and its problem
MAX_COMPILE_SECONDS = 60  # with a cold cache
DISK_BYTES_PER_SECOND = 50e6  # into the checkpoint, and from there into the result
# The job scripts request a stop signal 120 s before the limit, and Slurm may send it 60 s earlier.
SIGNAL_LEAD_SECONDS = 180
SAFETY_FACTOR = 2  # for a slower CPU, and for threads that share a core

CALIBRATION_SECONDS = 10.0  # the budget for each method of each group, excluding compilation
MAX_CALIBRATION_BYTES = 2**30  # calibration often runs on a shared login node

_COST_QUANTILES = (0.5, 0.1, 0.9, 0.3, 0.7)  # select the points to time, in this order
_SLICE_SECONDS = 0.05
_CONFIRMATION_SECONDS = 0.5  # enough to confirm an estimate that is about right
_INITIAL_SAMPLE_COUNT, _SAMPLE_GROWTH_FACTOR = 10_000, 8

GroupMethod = tuple[str, str]  # the names of a group and of one of its methods


class ResourceEstimate(NamedTuple):
    """The resources that a run needs."""

    core_seconds: Mapping[str, float]  # by group
    wall_seconds: float
    time_limit_seconds: int  # to request from a batch scheduler, in whole minutes
    max_threads: int  # the number of threads that the run can keep busy
    memory_bytes: int
    file_bytes: int


class _Timing(NamedTuple):
    slowdown: float
    cpu_seconds: float  # that the measurement took


def estimate_resources(
    plan: RunPlan, thread_count: int, slowdowns: Mapping[GroupMethod, float]
) -> ResourceEstimate:
    """Return what `plan` needs on `thread_count` threads. A missing entry of `slowdowns` is 1."""
    tasks, group_seconds = [], defaultdict[str, float](float)
    for task in plan.split_tasks(partition_count=1):
        slowdown = slowdowns.get((task.group, plan.get_problem(task).method), 1.0)
        tasks.append(task._replace(seconds=task.seconds * slowdown))
        group_seconds[task.group] += tasks[-1].seconds
    worker_count = ThreadScheduler(thread_count).count_workers(tasks)
    core_seconds = sum(task.seconds for task in tasks)
    longest_seconds = max(task.seconds / min(task.max_threads, thread_count) for task in tasks)
    disk_seconds = plan.result_bytes / DISK_BYTES_PER_SECOND
    wall_seconds = max(core_seconds / thread_count, longest_seconds) + disk_seconds
    limit_seconds = SAFETY_FACTOR * wall_seconds + MAX_COMPILE_SECONDS + SIGNAL_LEAD_SECONDS
    # A task's memory counts twice, since checkpointing copies its state.
    job_bytes = 2 * sum(sorted(task.memory_bytes for task in tasks)[-worker_count:])
    return ResourceEstimate(
        group_seconds,
        wall_seconds,
        60 * math.ceil(limit_seconds / 60),
        sum(task.max_threads for task in tasks),
        BASE_MEMORY_BYTES + TASK_OVERHEAD_BYTES * len(tasks) + job_bytes,
        plan.result_bytes,
    )


def measure_slowdowns(plan: RunPlan) -> dict[GroupMethod, float]:
    """Return the slowdown of each group and method of `plan` that is small enough to time."""
    max_bytes = min(MAX_CALIBRATION_BYTES, get_memory_limit() / 4)
    candidates: dict[GroupMethod, list[Task]] = {}
    for point_task in plan.point_tasks:
        problem = plan.get_problem(point_task)
        if _create_calibration_task(point_task, problem).memory_bytes <= max_bytes:
            candidates.setdefault((point_task.group, problem.method), []).append(point_task)
    with pin_rules(plan.spec.rules.values()):
        return {key: _measure_mean_slowdown(plan, tasks) for key, tasks in candidates.items()}


def _measure_mean_slowdown(plan: RunPlan, point_tasks: Sequence[Task]) -> float:
    """Return the mean slowdown of a cost-weighted sample of `point_tasks`."""
    cumulative_seconds = np.cumsum([task.seconds for task in point_tasks])
    indices = cumulative_seconds.searchsorted(cumulative_seconds[-1] * np.array(_COST_QUANTILES))
    selected = [point_tasks[index] for index in indices]
    timings: dict[Task, _Timing] = {}
    for task in dict.fromkeys(selected):
        durations = [timing.cpu_seconds for timing in timings.values()]
        remaining_seconds = CALIBRATION_SECONDS - sum(durations)
        if remaining_seconds > max(durations, default=0):
            timings[task] = _time_point(plan, task, remaining_seconds)
    return fmean(timings[task].slowdown for task in selected if task in timings)


def _time_point(plan: RunPlan, point_task: Task, budget_seconds: float) -> _Timing:
    """Time the largest variant of `point_task` that is expected to fit in `budget_seconds`.

    A complete small job predicts the cost better than the start of a large one.
    """
    slowdown = cpu_seconds = 0.0
    for problem in _generate_variants(plan, point_task):
        variant_task = create_point_task(point_task.group, point_task.point_index, problem)
        task = _create_calibration_task(variant_task, problem)
        if slowdown * task.seconds > budget_seconds - cpu_seconds:
            break
        problem.compile_kernels()
        slowdown, job_seconds = _time_job(problem, task, budget_seconds - cpu_seconds)
        if job_seconds < _SLICE_SECONDS:  # lazy imports may dominate the first measurement
            slowdown = min(slowdown, _time_job(problem, task, budget_seconds).slowdown)
        cpu_seconds += job_seconds
    return _Timing(slowdown, cpu_seconds)


def _generate_variants(plan: RunPlan, point_task: Task) -> Iterator[Problem]:
    """Yield the problem with increasing `samples`, if its table sets that key; then unchanged."""
    spec, problem = plan.spec, plan.get_problem(point_task)
    group, point_index = point_task.group, point_task.point_index
    table = spec.get_table(group, get_point(spec.get_axes(group), point_index))
    sample_count = _INITIAL_SAMPLE_COUNT
    while problem.method == "monte-carlo" and 2 * sample_count < table.get("samples", 0):
        yield build_problem(spec, group, point_index, method=problem.method, samples=sample_count)
        sample_count *= _SAMPLE_GROWTH_FACTOR
    yield problem


def _create_calibration_task(point_task: Task, problem: Problem) -> Task:
    """Return a task with enough replicas of `point_task` to amortize the setup of a job.

    Their number is a multiple of `problem.replica_granularity`, if there are that many.
    """
    granularity = problem.replica_granularity
    fraction = min(_SLICE_SECONDS / point_task.seconds, TASK_BYTES / point_task.memory_bytes)
    replica_count = granularity * max(1, int(len(point_task.replicas) * fraction / granularity))
    task = slice_task(point_task, point_task.replicas[:replica_count])
    # A partly filled unit of `granularity` replicas costs as much as a full one.
    unit_count, total_count = (-(-len(each.replicas) // granularity) for each in (task, point_task))
    return task._replace(seconds=point_task.seconds * unit_count / total_count)


def _time_job(problem: Problem, task: Task, budget_seconds: float) -> _Timing:
    """Run `task` until it finishes, exceeds `budget_seconds` or confirms its estimate.

    Times are CPU times of this process, so other load on the node does not affect them.
    """
    runner, start_time = TaskRunner(problem, task, None), time.process_time()
    times, progress_values = [0.0], [0.0]
    # Only a simulation has a constant rate: a flow may restart with more samples.
    has_constant_rate = "replica" in problem.get_axes()
    while True:
        runner.advance(_SLICE_SECONDS, threads=1)
        times.append(elapsed := time.process_time() - start_time)
        progress_values.append(runner.progress)
        slowdown = _extrapolate_total_time(times, progress_values) / task.seconds
        is_confirmed = (
            has_constant_rate and elapsed > _CONFIRMATION_SECONDS and 2 / 3 < slowdown < 3 / 2
        )
        if runner.progress == 1 or elapsed > budget_seconds or is_confirmed:
            return _Timing(slowdown or max(elapsed / task.seconds, 1.0), elapsed)


def _extrapolate_total_time(times: list[float], progress_values: list[float]) -> float:
    """Return the time at which progress will reach 1, or 0 if there is no progress yet.

    Use the rate in the second half of `times`, which excludes the setup, unless it has stalled.
    """
    elapsed, progress = times[-1], progress_values[-1]
    recent_gain = progress - float(np.interp(elapsed / 2, times, progress_values))
    gain_per_elapsed = 2 * recent_gain if recent_gain > progress / 10 else progress
    return elapsed + elapsed * (1 - progress) / gain_per_elapsed if gain_per_elapsed else 0.0
