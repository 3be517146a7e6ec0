"""The record of a task (its progress, arrays and compute environment) and its serialization."""

import platform
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
from pydantic_core import from_json, to_json

from fastar.problem import Arrays

_ALIGNMENT = 16  # bytes; sufficient for any dtype
_PARTIAL_PREFIX = "reached/"  # marks the arrays of `partial_result` in a serialized record


class ComputeEnvironment(NamedTuple):
    """The software and the CPU of a process. Each field is a root attribute of a result."""

    python_version: str
    numpy_version: str
    numba_version: str
    platform: str
    cpu: str


@cache
def get_current_environment() -> ComputeEnvironment:
    """Return the environment of this process."""
    import numba  # imported lazily, so that reading a checkpoint needs no Numba
    from llvmlite.binding import get_host_cpu_name

    system = f"{platform.system()} {platform.machine()}"
    cpu = numba.config.CPU_NAME or get_host_cpu_name()
    return ComputeEnvironment(
        platform.python_version(), np.__version__, numba.__version__, system, cpu
    )


def build_environment_attributes(environments: Collection[ComputeEnvironment]) -> dict[str, str]:
    """Return a result's attributes: for each field, its distinct values in `environments`.

    An environment that was read from a result may already hold several comma-separated values.
    """
    attributes = {}
    for name in ComputeEnvironment._fields:
        values = {value for item in environments for value in getattr(item, name).split(", ")}
        attributes[name] = ", ".join(sorted(values))
    return attributes


def format_task_name(group: str, point: int, replicas: range) -> str:
    """Return the name of the task for `replicas` at the sweep point `point` of `group`."""
    return f"{group}/{point}/{replicas.start}-{replicas.stop}"


def parse_task_name(name: str) -> tuple[str, int, range]:
    """Return the group, the point and the replicas of the task called `name`."""
    group, point, replicas = name.split("/")
    return group, int(point), range(*map(int, replicas.split("-")))


@dataclass(frozen=True)
class TaskRecord:
    """A task's `arrays`: its result if `progress` is 1, and otherwise its saved state."""

    progress: float
    arrays: Arrays
    environment: ComputeEnvironment = field(default_factory=get_current_environment)
    partial_result: Arrays = field(default_factory=dict)  # datasets so far, for `load`


def serialize_record(task: str, record: TaskRecord) -> bytearray:
    """Return `record` of `task` as a line of JSON metadata, followed by the aligned array data."""
    arrays = record.arrays | {
        _PARTIAL_PREFIX + name: array for name, array in record.partial_result.items()
    }
    index = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = to_json([task, float(record.progress), tuple(record.environment), index])
    content = bytearray(header + b"\n")
    for array in arrays.values():
        content += bytes(-len(content) % _ALIGNMENT)
        content += np.ascontiguousarray(array).data
    return content


def deserialize_record(content: bytearray) -> tuple[str, TaskRecord]:
    """Return the task name and the record in `content`. The arrays are views of `content`."""
    offset = content.index(b"\n") + 1
    task, progress, environment, index = from_json(content[:offset])
    record = TaskRecord(progress, {}, ComputeEnvironment(*environment))
    for name, dtype, shape in index:
        offset += -offset % _ALIGNMENT
        target = record.partial_result if name.startswith(_PARTIAL_PREFIX) else record.arrays
        array = np.ndarray(shape, dtype, content, offset)
        target[name.removeprefix(_PARTIAL_PREFIX)] = array
        offset += array.nbytes
    return task, record
