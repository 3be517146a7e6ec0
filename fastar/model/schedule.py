"""Schedules: parameter values that depend on α.

`find_segment`, `is_ramp` and `evaluate_schedule` are also compiled into kernels, so that Python and
compiled code agree. The breakpoints of all schedules together divide a run into stages.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from fastar.numerics.arrays import Floats

SHAPES = ("steps", "linear", "log")
STEPS, LINEAR, LOG = range(3)

# A breakpoint counts as reached at this multiple of it, which absorbs roundoff in α:
# 49 × (1/49) reaches 1, and 0.3 reaches 3 × 0.1.
_BREAKPOINT_FACTOR = 1 - 1e-15
_RAMP_SAMPLE_COUNT = 64  # shared by all ramps, but each gets at least two


class Schedule(NamedTuple):
    """A value that is interpolated between breakpoints, and constant after the last one."""

    breakpoints: Floats  # increasing from 0
    values: Floats  # [breakpoint], or [breakpoint, entry] for a list; encoded as a rule reads them
    shape: int = STEPS  # the interpolation: none, linear, or log value against log(1 + α)
    period: float = 0.0  # 0 if it does not repeat


class ScheduleSegment(NamedTuple):
    """The interval of a schedule between two consecutive breakpoints."""

    breakpoint_index: int  # of the breakpoint at which it starts
    period_start: float  # the α at which the current period starts
    end: float  # the α of the next breakpoint, or inf


def split_schedule(schedule: Schedule) -> list[Schedule]:
    """Return one scalar schedule for each entry of `schedule`. Only those can be evaluated."""
    if schedule.values.ndim == 1:
        return [schedule]
    return [schedule._replace(values=column.copy()) for column in schedule.values.T]


def find_segment(schedule: Schedule, alpha: float) -> ScheduleSegment:
    """Return the segment of `schedule` that contains `alpha`, by bisection."""
    breakpoints, period, period_start, end = schedule.breakpoints, schedule.period, 0.0, math.inf
    if period:
        period_count = np.floor(alpha / period)
        period_count += (period_count + 1) * period * _BREAKPOINT_FACTOR <= alpha
        period_start, end = period_count * period, (period_count + 1) * period
    low, high = 0, len(breakpoints)
    while high - low > 1:
        middle = (low + high) // 2
        candidate = period_start + breakpoints[middle]
        if candidate * _BREAKPOINT_FACTOR <= alpha:
            low = middle
        else:
            high, end = middle, min(end, candidate)
    return ScheduleSegment(low, period_start, end)


def is_ramp(schedule: Schedule, segment: ScheduleSegment) -> bool:
    """Return whether the value of `schedule` changes within `segment`."""
    i, values = segment.breakpoint_index, schedule.values
    return schedule.shape != STEPS and i + 1 < len(values) and values[i] != values[i + 1]


def evaluate_schedule(schedule: Schedule, alpha: float) -> float:
    """Return the value of the scalar `schedule` at `alpha`."""
    segment = find_segment(schedule, alpha)
    i, breakpoints = segment.breakpoint_index, schedule.breakpoints
    if not is_ramp(schedule, segment):
        return schedule.values[i]
    first, last = schedule.values[i], schedule.values[i + 1]
    elapsed, duration = (
        max(alpha - segment.period_start - breakpoints[i], 0.0),
        breakpoints[i + 1] - breakpoints[i],
    )
    if schedule.shape == LINEAR:
        value = first + (last - first) * (elapsed / duration)
    else:
        fraction = math.log1p(elapsed / (1 + breakpoints[i])) / math.log1p(
            duration / (1 + breakpoints[i])
        )
        value = first ** (1 - fraction) * last**fraction
    # Clamp, so that roundoff cannot violate the parameter's bounds.
    return min(max(value, min(first, last)), max(first, last))


def get_alpha_before(breakpoint_alpha: float) -> float:
    """Return the largest α at which `breakpoint_alpha` does not yet count as reached."""
    return math.nextafter(breakpoint_alpha * _BREAKPOINT_FACTOR, 0)


def count_breakpoints(schedule: Schedule, end: float) -> float:
    """Return how many breakpoints of `schedule` lie in 0 < α ≤ `end`."""
    if not schedule.period:
        return float(find_segment(schedule, end).breakpoint_index)
    period_count, remainder = divmod(float(end), schedule.period)
    count_per_period = np.count_nonzero(schedule.breakpoints < schedule.period)
    return period_count * count_per_period + find_segment(schedule, remainder).breakpoint_index


def get_last_breakpoint(schedule: Schedule) -> float:
    """Return the last breakpoint of `schedule`, or inf if it is periodic."""
    return math.inf if schedule.period else float(schedule.breakpoints[-1])


class Stage(NamedTuple):
    """An interval of α that contains no breakpoint of any schedule."""

    end: float  # the next breakpoint, or inf
    is_constant: bool


def find_stage(schedules: Collection[Schedule], alpha: float) -> Stage:
    """Return the stage of `schedules` that contains `alpha`."""
    schedules = [entry for schedule in schedules for entry in split_schedule(schedule)]
    segments = [find_segment(schedule, alpha) for schedule in schedules]
    end = min((segment.end for segment in segments), default=math.inf)
    return Stage(end, not any(map(is_ramp, schedules, segments, strict=False)))


def list_breakpoints(
    schedules: Collection[Schedule], end: float, others: Iterable[float]
) -> Floats:
    """Return 0, the breakpoints of `schedules` in every period, and `others`, sorted and distinct.

    The last of the schedules' breakpoints is the first at or past `end`, or inf.
    """
    breakpoints = [0.0]
    while breakpoints[-1] < end:
        breakpoints.append(find_stage(schedules, breakpoints[-1]).end)
    return np.unique([*breakpoints, *others])


def merge_breakpoints(schedules: Collection[Schedule]) -> list[float]:
    """Return 0 and the sorted breakpoints in the first period of `schedules`, which share it."""
    return sorted({0.0}.union(*(schedule.breakpoints.tolist() for schedule in schedules)))


def list_sample_times(schedules: Collection[Schedule]) -> list[float]:
    """Return each breakpoint and some α along each ramp, for `schedules` of equal period."""
    breakpoints = merge_breakpoints(schedules)
    ramps = [(a, b) for a, b in pairwise(breakpoints) if not find_stage(schedules, a).is_constant]
    fractions = np.linspace(0, 1 - 1e-9, 1 + max(_RAMP_SAMPLE_COUNT // max(len(ramps), 1), 2))[1:]
    return sorted(
        breakpoints + [a + fraction * (b - a) for a, b in ramps for fraction in fractions.tolist()]
    )


def group_by_period(schedules: Mapping[str, Schedule]) -> list[dict[str, Schedule]]:
    """Return `schedules` partitioned into groups of equal period."""
    groups: dict[float, dict[str, Schedule]] = {}
    for name, schedule in schedules.items():
        groups.setdefault(schedule.period, {})[name] = schedule
    return list(groups.values())


def evaluate_schedules(schedules: Mapping[str, Schedule], alpha: float) -> dict[str, Any]:
    """Return the value of each of `schedules` at `alpha`: a float, or a tuple for a list."""

    def evaluate_entries(schedule: Schedule) -> Any:
        numbers = tuple(
            float(evaluate_schedule(entry, alpha)) for entry in split_schedule(schedule)
        )
        return numbers[0] if schedule.values.ndim == 1 else numbers

    return {name: evaluate_entries(schedule) for name, schedule in schedules.items()}


def iterate_joint_values(schedules: Mapping[str, Schedule]) -> Iterator[dict[str, Any]]:
    """Yield each distinct combination of values that `schedules` take at their sample times.

    For schedules with different periods, every combination is assumed to occur.
    """

    def list_distinct_values(group: dict[str, Schedule]) -> list[dict[str, Any]]:
        samples = (evaluate_schedules(group, alpha) for alpha in list_sample_times(group.values()))
        return list({tuple(values.values()): values for values in samples}.values())

    for parts in product(*map(list_distinct_values, group_by_period(schedules))):
        yield {name: value for part in parts for name, value in part.items()}
