"""Loading a checkpoint as a result, with fill values for what is not yet computed.

The reader takes no lock and writes nothing to the run's directory. It keeps the file open, so its
view is unchanged when the run appends to the file, replaces it or removes it.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xarray import DataTree

from fastar.errors import FastarError
from fastar.problem import Arrays
from fastar.runner.storage.checkpoint import Checkpoint
from fastar.runner.storage.descriptors import GroupDescriptor, TaskOutput
from fastar.runner.storage.layout import (
    FORMAT_VERSION,
    PENDING,
    UNFINISHED,
    GroupLayout,
    ResultContents,
    RowBlock,
)
from fastar.runner.storage.records import TaskRecord, build_environment_attributes, parse_task_name
from fastar.runner.storage.tree import read_tree
from fastar.runner.storage.writer import write_result


class _SavedTask(NamedTuple):
    """A task that has a record in the checkpoint."""

    point: int
    replicas: range
    name: str
    progress: float


def read_checkpoint(path: Path) -> DataTree:
    """Return the checkpoint at `path` as a tree.

    It is converted to a temporary result file, so that large datasets are read lazily.
    """
    with (
        Checkpoint(path, keep_open=True) as checkpoint,
        tempfile.TemporaryDirectory(prefix="fastar-", ignore_cleanup_errors=True) as directory,
    ):
        result_path = Path(directory, "unfinished.h5")
        write_result(result_path, _assemble_contents(checkpoint))
        return read_tree(result_path)


def _assemble_contents(checkpoint: Checkpoint) -> ResultContents:
    description = _get_result_description(checkpoint)
    descriptors = [GroupDescriptor.from_json(group) for group in description["groups"]]
    tasks_by_group: dict[str, list[_SavedTask]] = {
        descriptor.layout.name: [] for descriptor in descriptors
    }
    for name, progress in checkpoint.get_progress().items():
        group, point, replicas = parse_task_name(name)
        tasks_by_group[group].append(_SavedTask(point, replicas, name, progress))
    groups = [(descriptor, tasks_by_group[descriptor.layout.name]) for descriptor in descriptors]
    completed_seconds = sum(
        _estimate_completed_seconds(descriptor, task)
        for descriptor, tasks in groups
        for task in tasks
    )
    total_seconds = sum(descriptor.estimated_seconds.sum() for descriptor in descriptors)
    return ResultContents(
        description["attributes"]
        | build_environment_attributes(checkpoint.environments)
        | {"progress": min(1.0, completed_seconds / total_seconds)},
        [
            (descriptor.layout, _generate_blocks(checkpoint, descriptor, tasks))
            for descriptor, tasks in groups
        ],
    )


def _get_result_description(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return the attributes and group descriptors in the header of `checkpoint`."""
    if checkpoint.header is None:
        raise FastarError(f"{checkpoint.path} is a checkpoint that is damaged at its start")
    description = checkpoint.header.get("result")
    if not description or description["attributes"]["format_version"] > FORMAT_VERSION:
        raise FastarError(
            f"{checkpoint.path} is a checkpoint of another version of fastar. "
            "Finish the run with that version, and open its result"
        )
    return description


def _get_status_shape(descriptor: GroupDescriptor, point: int) -> tuple[int, ...]:
    return descriptor.get_point_shape(point, descriptor.layout.fields["status"].axes)


def _estimate_completed_seconds(descriptor: GroupDescriptor, task: _SavedTask) -> float:
    replica_fraction = len(task.replicas) / math.prod(_get_status_shape(descriptor, task.point))
    return descriptor.estimated_seconds[task.point] * replica_fraction * task.progress


def _generate_blocks(
    checkpoint: Checkpoint, descriptor: GroupDescriptor, tasks: list[_SavedTask]
) -> Iterator[RowBlock]:
    """Return blocks that mark every point as pending, followed by those of the saved `tasks`."""
    pending = (
        TaskOutput(point, 0, {"status": np.full(_get_status_shape(descriptor, point), PENDING)})
        for point in range(len(descriptor.estimated_seconds))
    )
    outputs = (
        TaskOutput(task.point, task.replicas.start, _get_visible_arrays(descriptor.layout, record))
        for task in sorted(tasks, key=lambda task: (task.point, task.replicas.start))
        if (record := checkpoint.get(task.name))
    )
    return chain(descriptor.generate_blocks(pending), descriptor.generate_blocks(outputs))


def _get_visible_arrays(layout: GroupLayout, record: TaskRecord) -> Arrays:
    """Return the datasets to show for `record`: its result, or its partial result with a status."""
    if record.progress == 1:
        return record.arrays
    if not layout.has_replica_axis("status"):
        return record.partial_result | {"status": np.array(UNFINISHED)}
    if "eps_g" not in record.partial_result:
        return {}
    has_started = ~np.isnan(record.partial_result["eps_g"]).all(axis=1)
    return record.partial_result | {"status": np.where(has_started, UNFINISHED, PENDING)}
