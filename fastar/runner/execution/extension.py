"""Plan a run that extends an existing result, and reuses all that it would compute identically."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastar.errors import FastarError, RecomputedWarning, SpecError, warn_caller
from fastar.model.schedule import get_alpha_before
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays, Problem, ResultField
from fastar.rules.loading import BUILT_IN_NAMES
from fastar.runner.execution import existing_result
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.point_matching import (
    IncompatibleExtensionError,
    PointMatcher,
    PointPair,
)
from fastar.runner.execution.provenance import list_rule_names
from fastar.runner.execution.tasks import Task, slice_task, split_point_tasks
from fastar.runner.execution.warm_start import (
    build_warm_start_state,
    get_end_state_word_count,
    pack_end_states,
    unpack_end_states,
)
from fastar.runner.spec import Document, Spec
from fastar.runner.storage.files import check_output_path
from fastar.runner.storage.previous_result import PreviousGroup
from fastar.runner.storage.reader import ResultHandle, compute_result_id, read_attributes
from fastar.runner.storage.records import ComputeEnvironment, TaskRecord

_COPY_COST_FRACTION = 1e-6  # the cost of copying a finished point, relative to computing it


class _ReusablePart(NamedTuple):
    """The part of an old point that one point of the plan reuses."""

    point_index: int  # in the old result
    replica_count: int
    output_count: int | None  # the leading outputs before a warm start; None if all are reused
    remaining_fraction: float  # of the cost of these replicas


def create_plan(spec: Spec, output_path: Path, extend: bool, overwrite: bool) -> RunPlan:
    """Return the plan for `spec`: an `ExtensionPlan` if `extend` is set and `output_path` exists.

    Raise `FastarError` if `overwrite` is also set, or if `output_path` is invalid.
    """
    if extend and overwrite:
        raise FastarError("a result can be extended or overwritten, but not both")
    check_output_path(output_path)
    return ExtensionPlan(spec, output_path) if extend and output_path.exists() else RunPlan(spec)


class ExtensionPlan(RunPlan):
    """A plan for `spec` whose tasks start from the contents of the result at `output_path`.

    The constructor raises `FastarError` if the result has data that `spec` would drop, and warns
    about points that must be recomputed.
    """

    def __init__(self, spec: Spec, output_path: Path) -> None:
        super().__init__(spec)
        self._output_path, self._result_handle = output_path, ResultHandle(output_path)
        self._reusable_parts: dict[tuple[str, int], _ReusablePart] = {}  # by group and new point
        with self._result_handle.open_file() as file:
            file.verify_integrity()
            self._attributes = read_attributes(file)
            if not existing_result.describe_run_difference(self, output_path, self._attributes):
                return
            try:
                groups = {name: PreviousGroup(file[name]) for name in file}
                messages = self._find_reusable_parts(groups)
            except IncompatibleExtensionError as error:
                raise FastarError(
                    f"cannot extend {output_path}: {error}. An extension keeps all that a result "
                    f"has. {existing_result.OVERWRITE_HINT}"
                ) from None
            except SpecError as error:
                raise FastarError(
                    f"cannot extend {output_path}: its spec is not valid here: {error}. "
                    f"{existing_result.OVERWRITE_HINT}"
                ) from None
        self.extended_result_id = compute_result_id(self._attributes)
        for message in messages:
            warn_caller(message, RecomputedWarning)

    def split_tasks(self, partition_count: int) -> list[Task]:
        tasks = [task for each in self.point_tasks for task in self._split_old_and_new(each)]
        return split_point_tasks(tasks, self.problems, partition_count)

    def read_reusable_records(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, TaskRecord]]:
        if not self._reusable_parts:
            return
        environment = ComputeEnvironment._make(
            self._attributes[name] for name in ComputeEnvironment._fields
        )
        with self._result_handle.open_file() as file:
            groups = {name: PreviousGroup(file[name]) for name in file}
            for task in tasks:
                part = self._reusable_parts.get((task.group, task.point_index))
                if part and task.replicas.stop <= part.replica_count:
                    problem, group = self.get_problem(task), groups[task.group]
                    if part.output_count is None:
                        progress, arrays = 1.0, _read_task_result(problem, task, group, part)
                    else:
                        progress, arrays = 0.0, _read_warm_start_state(problem, task, group, part)
                    yield task, TaskRecord(progress, arrays, environment)

    def _find_reusable_parts(self, groups: dict[str, PreviousGroup]) -> list[str]:
        """Fill `_reusable_parts` from `groups`, and return messages on what must be recomputed."""
        path, attributes = self._output_path, self._attributes
        recorded_spec = existing_result.parse_recorded_spec(path, attributes)
        default_keys = existing_result.find_default_keys(self, attributes, recorded_spec)
        rule_names = {
            name: self._match_rule(name, recorded_spec) for name in list_rule_names(recorded_spec)
        }
        matcher = PointMatcher(self, recorded_spec, rule_names, default_keys)
        pairs = {name: matcher.pair_points(name) for name in groups}
        version = existing_result.describe_other_version(
            self, attributes, recorded_spec, default_keys
        )
        if version:
            return [f"{path} was made by {version}, so all of it is computed again"]
        recompute_counts: Counter[tuple[str, str]] = Counter()
        for name, group in groups.items():
            for point_index, pair in pairs[name].items():
                if reason := _get_recompute_reason(self.problems[name][point_index], group, pair):
                    recompute_counts[name, reason] += 1
                else:
                    self._reusable_parts[name, point_index] = _get_reusable_part(group, pair)
        return [
            f"{name}: {count:,} of the points in {path} must be computed again: {reason}"
            for (name, reason), count in recompute_counts.items()
        ]

    def _match_rule(self, recorded_name: str, recorded_spec: Document) -> str:
        """Return this spec's name for the rule `recorded_name`, whose file is never read."""
        differences = {
            name: existing_result.describe_rule_difference(
                self.spec, name, self._attributes, recorded_spec, recorded_name
            )
            for name in self.spec.rules
            if name not in BUILT_IN_NAMES and recorded_name not in BUILT_IN_NAMES
        }
        if differences and all(differences.values()):
            reason = next(iter(differences.values()))
            raise IncompatibleExtensionError(f"it is the result of another run: {reason}")
        return next((name for name in differences if not differences[name]), recorded_name)

    def _split_old_and_new(self, point_task: Task) -> Iterator[Task]:
        """Yield a task for the reusable replicas of `point_task`, and one for the others."""
        old_count = 0
        if part := self._reusable_parts.get((point_task.group, point_task.point_index)):
            old_task = slice_task(point_task, range(old_count := part.replica_count))
            yield old_task._replace(seconds=old_task.seconds * part.remaining_fraction)
        if new_replicas := point_task.replicas[old_count:]:
            yield slice_task(point_task, new_replicas)


def _get_recompute_reason(problem: Problem, group: PreviousGroup, pair: PointPair) -> str | None:
    """Return why the old point of `pair` may not equal `problem`'s result bitwise, or None."""
    old, new = pair
    statuses = group.read_text("status", old.point_index).ravel()[: old.replica_count]
    if "failed" in statuses:
        return "the status was 'failed'"
    if group.read_text("method", old.point_index) != problem.method:
        return f"the method is now {problem.method!r}"
    if key := pair.find_unequal_key():
        return f"{key} is not exactly the same"
    can_warm_start = bool(get_end_state_word_count(problem))
    # A schedule of [data] changes how patterns are drawn, even while its value is constant.
    if any("." in name for name in old.model.schedules.keys() ^ new.model.schedules.keys()):
        return "a schedule of [data] was added or removed"
    if problem.method == "weights" and old.model.has_decay != new.model.has_decay:
        return "weight space rounds differently in a run that has weight decay at any α"
    change_alpha, key = pair.find_schedule_change()
    if key and not can_warm_start:
        return f"the method {problem.method!r} depends on the whole schedule of {key}"
    if key:
        output_alphas = _read_output_alphas(group, pair)
        if output_alphas[0] > get_alpha_before(change_alpha) or output_alphas[-1] > change_alpha:
            return f"the schedule of {key} changes before the end of the last bag"
        if output_alphas[-1] > get_alpha_before(change_alpha) and old.end == new.end:
            return f"the schedule of {key} changes at the last output"
    if np.array_equal(old.alpha, new.alpha):
        return None
    if not can_warm_start:
        return f"the steps of the method {problem.method!r} depend on the values of α"
    if new.end <= old.end or not np.isin(new.alpha[new.alpha <= old.end], old.alpha).all():
        return "there are new values of α before the old end"
    if (statuses != "ok").any():
        return "a replica had diverged"
    if not group.has_end_states(old.point_index, old.replica_count):
        return "the end states were too large to keep"
    return None


def _get_reusable_part(group: PreviousGroup, pair: PointPair) -> _ReusablePart:
    """Return the part of the old point of `pair` that the new one reuses."""
    old, new = pair
    if np.array_equal(old.alpha, new.alpha):
        return _ReusablePart(old.point_index, old.replica_count, None, _COPY_COST_FRACTION)
    reusable, (change_alpha, _) = old.alpha, pair.find_schedule_change()
    if change_alpha < math.inf:  # an output on a new breakpoint is measured with the new values
        reusable = old.alpha[_read_output_alphas(group, pair) <= get_alpha_before(change_alpha)]
    output_count = int(np.isin(new.alpha, reusable).sum())
    return _ReusablePart(old.point_index, old.replica_count, output_count, 1 - old.end / new.end)


def _read_output_alphas(group: PreviousGroup, pair: PointPair) -> Floats:
    """Return patterns/N at each output of the old simulation, which records at bag boundaries."""
    old, fields = pair.old, {"patterns": ResultField(("alpha",))}
    arrays = group.read_task_arrays(old.point_index, range(0), fields, {"alpha": old.alpha})
    return arrays["patterns"] / old.settings["simulation.N"]


def _read_task_result(
    problem: Problem, task: Task, group: PreviousGroup, part: _ReusablePart
) -> Arrays:
    """Return the arrays of the finished `task`, from `part` of the old `group`."""
    fields, axes = problem.get_fields(), dict(problem.get_axes())
    arrays = group.read_task_arrays(part.point_index, task.replicas, fields, axes)
    if group.has_end_states(part.point_index, part.replica_count):
        end_states = unpack_end_states(group.read_end_states(part.point_index, task.replicas))
        arrays |= pack_end_states(end_states, task.end_state_width)
    message = group.read_text("message", part.point_index)
    return arrays | ({"message": message} if message.item() else {})


def _read_warm_start_state(
    problem: Problem, task: Task, group: PreviousGroup, part: _ReusablePart
) -> Arrays:
    """Return a saved state from which `task` continues `part` of the old `group`."""
    fields = {name: field for name, field in problem.get_fields().items() if "alpha" in field.axes}
    axes = dict(problem.get_axes())
    axes["alpha"] = axes["alpha"][: part.output_count]
    end_states = unpack_end_states(group.read_end_states(part.point_index, task.replicas))
    outputs = group.read_task_arrays(part.point_index, task.replicas, fields, axes)
    return build_warm_start_state(outputs, end_states)
