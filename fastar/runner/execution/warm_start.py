"""Store the replicas' end states in a result, and start a longer simulation from them.

A result holds an end state as a row of int64 words: the word count, the words, and then padding.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastar.numerics.arrays import Integers
from fastar.problem import Arrays, Job, Problem, ResultField, WarmStartProblem
from fastar.runner.storage.layout import END_STATE, END_STATE_AXIS, GroupLayout, allocate_filled

# A group stores its end states if they fit in this size, or in this fraction of the group's size.
END_STATE_BUDGET_BYTES, END_STATE_BUDGET_FRACTION = 2**24, 0.1

_REUSED_PREFIX = "earlier/"  # marks the arrays of a saved state that come from the shorter run


def get_end_state_word_count(problem: Problem) -> int:
    """Return the maximum size of an end state of `problem`, or 0 if it has no warm start."""
    return getattr(problem, "end_state_word_count", 0)


def choose_end_state_width(layout: GroupLayout, problems: Sequence[Problem]) -> int:
    """Return the row length for the end states of `problems`, or 0 if `layout` stores none."""
    word_count = max(map(get_end_state_word_count, problems))
    byte_count = 8 * word_count * np.prod(layout.get_shape("status"), dtype=float)
    budget_bytes = max(END_STATE_BUDGET_BYTES, END_STATE_BUDGET_FRACTION * layout.nbytes)
    return word_count + 1 if 0 < byte_count <= budget_bytes else 0


def add_end_state_field(layout: GroupLayout, width: int) -> GroupLayout:
    """Return `layout` with a dataset for end states in rows of length `width`, unless that is 0."""
    if not width:
        return layout
    return replace(
        layout,
        axes={**layout.axes, END_STATE_AXIS: np.arange(width)},
        fields={**layout.fields, END_STATE: ResultField(("replica", END_STATE_AXIS), int)},
    )


def pack_end_states(end_states: Integers, width: int) -> Arrays:
    """Return `end_states[replica, word]` as a dataset of `width` columns; {} if they do not fit."""
    replica_count, word_count = end_states.shape
    if not 0 < word_count < width:
        return {}
    rows = allocate_filled((replica_count, width), int)
    rows[:, 0], rows[:, 1 : 1 + word_count] = word_count, end_states
    return {END_STATE: rows}


def unpack_end_states(rows: Integers) -> Integers:
    """Return the end states in `rows`, with zero columns if any replica has no end state."""
    return rows[:, 1 : 1 + max(int(rows[:, 0].min()), 0)]


def build_warm_start_state(outputs: Arrays, end_states: Integers) -> Arrays:
    """Return a saved state for a job that starts from `end_states`, and appends to `outputs`.

    Each array of `outputs` must have an α axis.
    """
    arrays = outputs | {END_STATE: end_states}
    return {_REUSED_PREFIX + name: array for name, array in arrays.items()}


def restore_job(problem: Any, replicas: range, saved: Arrays) -> Job:
    """Return a job of `problem` for `replicas`, in the state `saved`, which may be empty."""
    reused = {
        name.removeprefix(_REUSED_PREFIX): array
        for name, array in saved.items()
        if name.startswith(_REUSED_PREFIX)
    }
    job: Any = _AppendingJob(problem, replicas, reused) if reused else problem.create_job(replicas)
    if len(saved) > len(reused):
        job.restore_state(saved)
    return job


class _AppendingJob:
    """A `WarmStartJob` whose result is the `reused` outputs, followed along α by the new ones."""

    def __init__(self, problem: WarmStartProblem, replicas: range, reused: Arrays) -> None:
        self._reused, fields = reused, problem.get_fields()
        self._alpha_axes = {
            name: fields[name].axes.index("alpha") for name in reused if name != END_STATE
        }
        name, axis = next(iter(self._alpha_axes.items()))
        output_count = reused[name].shape[axis]
        self._job = job = problem.create_warm_start_job(replicas, output_count, reused[END_STATE])
        self._initial_progress = job.progress
        self.advance, self.interrupt = job.advance, job.interrupt
        self.restore_state, self.get_end_states = job.restore_state, job.get_end_states
        self.get_failure_message = job.get_failure_message

    @property
    def progress(self) -> float:
        gain = self._job.progress - self._initial_progress
        return max(0.0, gain / (1 - self._initial_progress))

    def save_state(self) -> Arrays:
        reused = {_REUSED_PREFIX + name: array for name, array in self._reused.items()}
        return self._job.save_state() | reused

    def get_result(self) -> Arrays:
        result = self._job.get_result()
        return result | {
            name: np.concatenate([self._reused[name], result[name]], axis)
            for name, axis in self._alpha_axes.items()
        }
