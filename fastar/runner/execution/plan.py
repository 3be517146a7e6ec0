"""Plan a run: build its problems, its tasks and the layout of its result, and check their sizes."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastar.compiler import pin_rules
from fastar.errors import SpecError
from fastar.problem import Arrays, Problem, ResultField
from fastar.runner.execution.display import format_size
from fastar.runner.execution.resources import exceeds_memory, get_memory_limit
from fastar.runner.execution.tasks import Task, create_point_task, split_point_tasks
from fastar.runner.execution.warm_start import add_end_state_field, choose_end_state_width
from fastar.runner.spec import Document, Spec, SweepAxis, build_problem, build_recorded_spec
from fastar.runner.spec.sweep import count_points, get_point, get_point_index, group_axes_by_line
from fastar.runner.spec.sweep_size import check_sweep_size, find_largest_point
from fastar.runner.spec.tables import GROUPS
from fastar.runner.storage.descriptors import GroupDescriptor, PointDescriptor
from fastar.runner.storage.layout import AuxiliaryCoordinate, GroupLayout, name_swept_axes
from fastar.runner.storage.records import TaskRecord

MAX_RESULT_BYTES = 10**13
SHRINK_HINT = "Ask for fewer points, replicas or values of alpha"

_TEXT_FIELD = ResultField((), str)


class RunPlan:
    """All that is known about a run of `spec` before it starts.

    The constructor raises `SpecError` if a point is invalid or the run is too large.
    """

    problems: dict[str, list[Problem]]  # by group, then by point index
    point_tasks: list[Task]  # one for each problem, with all its replicas
    layouts: list[GroupLayout]  # one for each group
    result_bytes: int
    document: Document  # the spec with its defaults, as the result records it
    extended_result_id: str | None = None  # of the result that this run extends, if any

    def __init__(self, spec: Spec) -> None:
        if not spec.groups:
            raise SpecError(f"nothing to run: add one of [{'], ['.join(GROUPS)}], even if empty")
        self.spec = spec
        for group in spec.groups:
            check_sweep_size(spec, group)
        if spec.sweep or "simulation" in spec.groups:  # otherwise building all problems is cheap
            _check_largest_points(spec)
        with pin_rules(spec.rules.values()):  # choosing a method may call the rule, at every point
            self.problems = {group: _build_problems(spec, group) for group in spec.groups}
        self.point_tasks = [
            create_point_task(group, point_index, problem)
            for group, problems in self.problems.items()
            for point_index, problem in enumerate(problems)
        ]
        _check_memory((task, self.get_problem(task)) for task in self.point_tasks)
        largest = {
            group: _select_largest(spec, group, self.problems[group]) for group in spec.groups
        }
        self.layouts = _build_layouts(spec, largest)
        self._add_end_states()
        self.result_bytes = sum(layout.nbytes for layout in self.layouts)
        _check_result_size(self.result_bytes)
        self.document = build_recorded_spec(spec, self.problems)

    @cached_property
    def group_descriptors(self) -> list[GroupDescriptor]:
        """For each group, the mapping from its points' values to indices in its layout."""
        return [
            _build_group_descriptor(
                layout,
                self.problems[layout.name],
                [task.seconds for task in self.point_tasks if task.group == layout.name],
            )
            for layout in self.layouts
        ]

    def get_problem(self, task: Task) -> Problem:
        """Return the problem to which `task` belongs."""
        return self.problems[task.group][task.point_index]

    def split_tasks(self, partition_count: int) -> list[Task]:
        """Return the run's tasks in result order, sized for `partition_count` ranks or shards."""
        return split_point_tasks(self.point_tasks, self.problems, partition_count)

    def read_reusable_records(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, TaskRecord]]:
        """Yield each of `tasks` for which the extended result has data, with a record of it."""
        return iter(())

    def _add_end_states(self) -> None:
        """Add the end states to the layout and the tasks of each group that stores them."""
        widths = {
            layout.name: choose_end_state_width(layout, self.problems[layout.name])
            for layout in self.layouts
        }
        self.layouts = [add_end_state_field(layout, widths[layout.name]) for layout in self.layouts]
        self.point_tasks = [
            task._replace(end_state_width=widths[task.group]) for task in self.point_tasks
        ]


def _build_problems(spec: Spec, group: str) -> list[Problem]:
    return [build_problem(spec, group, i) for i in range(count_points(spec.get_axes(group)))]


def _check_largest_points(spec: Spec) -> None:
    """Reject most oversized runs early, by building only the largest and last point of a group."""
    largest = {}
    for group in spec.groups:
        axes = spec.get_axes(group)
        point = find_largest_point(axes)
        problem = build_problem(spec, group, get_point_index(axes, point))
        table = spec.get_table(group, point)
        build_problem(spec, group, count_points(axes) - 1)  # a range is most often invalid there
        _check_memory([(create_point_task(group, 0, problem), problem)])
        if table.get("save_weights"):  # check before the layout allocates an axis of length N
            _check_result_size(8 * count_points(axes) * table["replicas"] * table["N"])
        largest[group] = [problem]
    _check_result_size(sum(layout.nbytes for layout in _build_layouts(spec, largest)))


def _check_result_size(byte_count: int) -> None:
    if byte_count > MAX_RESULT_BYTES:
        raise SpecError(
            f"the result would take at least {format_size(byte_count)}; the limit is "
            f"{format_size(MAX_RESULT_BYTES)}. {SHRINK_HINT}"
        )


def _check_memory(points: Iterable[tuple[Task, Problem]]) -> None:
    """Raise `SpecError` if even the smallest task of one of `points` exceeds the memory limit."""
    requirements = [
        (task.memory_bytes * min(1, problem.replica_granularity / len(task.replicas)), task.group)
        for task, problem in points
    ]
    required_bytes, group = max(requirements, key=lambda requirement: requirement[0])
    if exceeds_memory(required_bytes):
        keys = "N, the model's size" if group == "simulation" else "the model's size"
        raise SpecError(
            f"{group}: needs at least {format_size(required_bytes)} of memory, and there is "
            f"{format_size(get_memory_limit())}. Lower {keys} or the number of values of alpha"
        )


def _select_largest(spec: Spec, group: str, problems: list[Problem]) -> list[Problem]:
    """Return those of `problems` with the largest swept `replicas` and `N`.

    Their axes contain those of the others, and these long axes are slow to merge.
    """
    axes = spec.get_axes(group)
    largest = find_largest_point(axes)
    keys = [axis.key for axis in axes if axis.line in ("simulation.replicas", "simulation.N")]
    return [
        problem
        for index, problem in enumerate(problems)
        if all(get_point(axes, index)[key] == largest[key] for key in keys)
    ]


def _build_layouts(spec: Spec, problems: Mapping[str, Sequence[Problem]]) -> list[GroupLayout]:
    """Return a layout for each group of `problems`, with the swept axes of `spec`."""
    schemas = {group: _merge_schemas(members) for group, members in problems.items()}
    used_names = {name for axes, fields in schemas.values() for name in (*axes, *fields)}
    names = name_swept_axes([axis.key for axis in spec.sweep], used_names | problems.keys())
    layouts = []
    for group, (axes, fields) in schemas.items():
        swept, coordinates, auxiliary = {}, {}, dict[str, AuxiliaryCoordinate]()
        # Of keys that are swept together, the first names the axis, and the others are auxiliary.
        for first, *others in group_axes_by_line(spec.get_axes(group)).values():
            name = names[first.key]
            coordinates[name], swept[name] = _build_coordinate(first)
            for axis in others:
                auxiliary[names[axis.key]] = AuxiliaryCoordinate(name, *_build_coordinate(axis))
        layouts.append(GroupLayout(group, swept, coordinates | axes, fields, auxiliary))
    return layouts


def _merge_schemas(problems: Sequence[Problem]) -> tuple[Arrays, dict[str, ResultField]]:
    """Return the union of the axes and fields of `problems`, each field in its widest type."""
    axes: Arrays = {}
    fields: dict[str, ResultField] = {}
    for problem in problems:
        for name, field in problem.get_fields().items():
            widest_type = fields.setdefault(name, field).dtype
            if widest_type is not field.dtype and np.can_cast(widest_type, field.dtype):
                fields[name] = field
        for name, values in problem.get_axes().items():
            merged = axes.setdefault(name, values)
            if merged is not values and not np.array_equal(merged, values):
                axes[name] = np.union1d(merged, values)
    return axes, fields | {"method": _TEXT_FIELD, "message": _TEXT_FIELD}


def _build_coordinate(axis: SweepAxis) -> tuple[NDArray[Any], dict[str, str]]:
    """Return the values and attributes of `axis`. Lists and matrices are labelled by index."""
    if any(isinstance(value, list) for value in axis.values):
        return np.arange(len(axis.values)), {"key": axis.key, "values": str(axis.values)}
    is_text = isinstance(axis.values[0], str)
    return np.array(axis.values, object if is_text else None), {"key": axis.key}


def _build_group_descriptor(
    layout: GroupLayout, problems: Sequence[Problem], seconds: Sequence[float]
) -> GroupDescriptor:
    """Return the indices in `layout` of each of `problems`, whose estimated costs are `seconds`.

    Points with the same method and indices share one `PointDescriptor`.
    """
    descriptors: list[PointDescriptor] = []
    index_by_key: dict[Hashable, int] = {}
    descriptor_indices = np.empty(len(problems), np.int32)
    for point_index, problem in enumerate(problems):
        axis_indices = {
            name: np.searchsorted(layout.axes[name], values)
            for name, values in problem.get_axes().items()
            if len(values) < len(layout.axes[name])
        }
        key = problem.method, *((name, indices.tobytes()) for name, indices in axis_indices.items())
        if key not in index_by_key:
            index_by_key[key] = len(descriptors)
            descriptors.append(PointDescriptor(problem.method, axis_indices))
        descriptor_indices[point_index] = index_by_key[key]
    return GroupDescriptor(layout, descriptors, descriptor_indices, np.array(seconds))
