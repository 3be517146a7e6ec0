"""The protocols through which the runner uses an engine or an analysis.

A `Problem` is one table of a spec at one point of a sweep. Its constructor is cheap, compiles
nothing, and raises `SpecError` if the problem cannot be solved. A `Job` solves it, or a range of
its replicas, in time slices, and can be checkpointed between any two of them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
# The value that marks a missing entry of a dataset, by `ResultField.dtype`.
FILL_VALUES: dict[type, Any] = {float: math.nan, int: -1, str: ""}


class ResultField(NamedTuple):
    """The axes and type of one dataset of a result, before a sweep adds its own axes."""

    axes: tuple[str, ...]
    dtype: type = float  # float, int or str


class CostEstimate(NamedTuple):
    """The estimated cost of solving a problem."""

    seconds: float  # for all replicas, on one core of the reference CPU
    memory_bytes: int  # for each replica of a job
    max_threads: int  # the number of threads that it can keep busy


class Problem(Protocol):
    """One group of a result at one point of a sweep."""

    @property
    def method(self) -> str:
        """The name of the engine that solves it."""

    @property
    def replica_count(self) -> int:
        """The number of independent replicas: 1 unless its fields have a `replica` axis."""

    @property
    def replica_granularity(self) -> int:
        """A job leaves no SIMD lane idle if its number of replicas is a multiple of this."""

    def get_axes(self) -> Mapping[str, NDArray[Any]]:
        """Return the coordinates of every axis that the fields name."""

    def get_fields(self) -> Mapping[str, ResultField]:
        """Return the datasets of the result by name. A `replica` axis always comes first."""

    def estimate_cost(self) -> CostEstimate:
        """Return the estimated time, memory and parallelism, without compiling."""

    def compile_kernels(self) -> None:
        """Compile, or load from the cache, all code that its jobs need. May raise `RuleError`."""

    def create_job(self, replicas: range) -> Job:
        """Return a job for `replicas`, in its initial state."""


class Job(Protocol):
    """A computation in progress. Its result depends on neither the slices nor the thread count."""

    @property
    def progress(self) -> float:
        """The completed fraction of the work: exactly 1 if and only if the job has finished."""

    def advance(self, seconds: float, threads: int) -> None:
        """Work for about `seconds`, and at least one step, on up to `threads` threads.

        Release the GIL meanwhile, so that several jobs can advance concurrently.
        """

    def save_state(self) -> Arrays:
        """Return numeric arrays for `restore_state`. They are valid until the next `advance`."""

    def restore_state(self, saved: Arrays) -> None:
        """Make a new job resume from the `saved` state of one with equal problem and replicas."""

    def get_result(self) -> Arrays:
        """Return every field of the finished job. A `replica` axis has only this job's replicas."""

    def get_failure_message(self) -> str | None:
        """Return why some `status` of the finished job is not `ok`, or None."""


@runtime_checkable
class Interruptible(Protocol):
    """A job whose slice can be cancelled, since a single step may take arbitrarily long."""

    def interrupt(self) -> None:
        """Make the current and every later `advance` return soon. Any thread may call this.

        The step in progress is discarded, and the job can then be saved.
        """


class WarmStartProblem(Problem, Protocol):
    """A problem whose replicas can start from their end states in a shorter run.

    The result is bitwise identical to that of a run from α = 0.
    """

    @property
    def end_state_word_count(self) -> int:
        """The maximum number of int64 words in an end state; 0 if warm starts are unsupported."""

    def create_warm_start_job(
        self, replicas: range, skipped_output_count: int, end_states: NDArray[Any], /
    ) -> WarmStartJob:
        """Return a job for `replicas` that starts from `end_states[replica, word]`.

        Its result omits the first `skipped_output_count` values of α. All other values must lie
        after the end of the run that produced `end_states`.
        """


class WarmStartJob(Job, Interruptible, Protocol):
    """A job of a `WarmStartProblem`."""

    def get_end_states(self) -> NDArray[Any]:
        """Return the final int64[replica, word]. Only rows whose status is `ok` are valid."""


def restore_arrays(arrays: Arrays, saved: Arrays) -> None:
    """Copy `saved` into `arrays`, by name. A smaller saved array fills the leading indices."""
    for name, array in arrays.items():
        array[tuple(map(slice, saved[name].shape))] = saved[name]
