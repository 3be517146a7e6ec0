"""The table `[theory]`: the flow as a `Problem` and its `Job`."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.averaging.selection import choose_averaging
from fastar.engines.flow.observables import estimate_measurement_seconds
from fastar.engines.flow.repeats import (
    INITIAL_SAMPLE_COUNT,
    Repeat,
    RepeatSummary,
    choose_sample_count,
    summarize_observable,
    summarize_repeats,
)
from fastar.engines.status import DIVERGED, FAILED, OK, UNDECIDED, get_status_names
from fastar.model import Model
from fastar.model.schedule import count_breakpoints
from fastar.model.state import Start, Students
from fastar.model.state.coordinates import count_coordinates
from fastar.model.state.datasets import (
    compute_state_datasets,
    declare_state_datasets,
    get_state_axes,
)
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag, Cancelled
from fastar.numerics.ode.integration import COUNTS
from fastar.problem import Arrays, CostEstimate, ResultField, restore_arrays
from fastar.rules.names import get_error_name

_TYPICAL_SAMPLE_COUNT = 2**15  # for each repeat, if the count is adaptive
_SECONDS_PER_BREAKPOINT = 1e-4  # to stop and restart the solver


class Theory:
    """The `Problem` of solving the flow of `model` from `start`, with outputs at `alpha`.

    The other arguments are the keys of `[theory]`. Without `samples`, a sampled flow adapts its
    sample count.
    """

    replica_count = replica_granularity = 1

    def __init__(
        self,
        model: Model,
        start: Start,
        alpha: Floats,
        method: str = "auto",
        rtol: float | None = None,
        samples: int | None = None,
        seed: int = 0,
    ) -> None:
        self.model, self.start, self.alpha = model, start, np.array(alpha, float)
        averaging = choose_averaging(model, method, samples, seed, "theory")
        self.averaging = averaging.split_samples(samples, INITIAL_SAMPLE_COUNT)
        self.is_adaptive = samples is None and averaging.is_sampled
        self.method, self.repeat_count = self.averaging.name, self.averaging.repeat_count
        self.rtol = self.averaging.precision.default_rtol if rtol is None else rtol

    def get_axes(self) -> dict[str, NDArray[Any]]:
        return {"alpha": self.alpha, **get_state_axes(self.model)}

    def get_fields(self) -> dict[str, ResultField]:
        names = "eps_g", *self.model.rule.observables
        curves = dict.fromkeys((*names, *map(get_error_name, names)), ResultField(("alpha",)))
        counts = dict.fromkeys(COUNTS, ResultField((), int))
        return (
            curves
            | declare_state_datasets(self.model, "alpha")
            | {"status": ResultField((), str)}
            | counts
        )

    def estimate_cost(self) -> CostEstimate:
        averaging, output_count = self.averaging, len(self.alpha)
        averaging = (
            averaging.replace_sample_count(_TYPICAL_SAMPLE_COUNT) if self.is_adaptive else averaging
        )
        rtol_factor = max((averaging.precision.default_rtol / self.rtol) ** 0.2, 1.0)
        evaluations = (
            averaging.evaluations_per_log_time * rtol_factor * (2 + math.log1p(self.alpha[-1]))
        )
        breakpoint_count = sum(
            count_breakpoints(s, self.alpha[-1]) for s in self.model.schedules.values()
        )
        evaluations += breakpoint_count * averaging.evaluations_per_log_time * rtol_factor
        seconds = evaluations * averaging.seconds_per_evaluation
        seconds += output_count * estimate_measurement_seconds(averaging)
        seconds += breakpoint_count * _SECONDS_PER_BREAKPOINT
        state_size = self.model.data.block_count * self.model.K * count_coordinates(self.model)
        memory = self.repeat_count * (
            8 * state_size * (5 * output_count + 2 * state_size) + averaging.scratch_bytes
        )
        return CostEstimate(
            self.repeat_count * seconds + 5e-4, memory, self.repeat_count * averaging.max_threads
        )

    def compile_kernels(self) -> None:
        purpose = self.method, len(self.start.invariant_candidates) > 0
        self.averaging.bound.prepare_once(purpose, lambda: TheoryJob(self).compile())

    def create_job(self, replicas: range) -> TheoryJob:
        return TheoryJob(self)


class TheoryJob:
    """The `Job` that solves all repeats, and again with more samples if they scatter too much."""

    def __init__(self, theory: Theory) -> None:
        self.theory, self._cancellation = theory, CancellationFlag.create()
        self._create_repeats(theory.averaging)

    def _create_repeats(self, averaging: Averaging) -> None:
        theory, self._averaging = self.theory, averaging
        self.repeats = [
            Repeat(averaging, theory.start, theory.alpha, theory.rtol, index, self._cancellation)
            for index in range(theory.repeat_count)
        ]

    @property
    def progress(self) -> float:
        fraction = sum(repeat.progress for repeat in self.repeats) / len(self.repeats)
        if not self.theory.is_adaptive or fraction == 1:
            return fraction
        return (
            fraction / 10
            if self._averaging.sample_count == INITIAL_SAMPLE_COUNT
            else 0.1 + 0.9 * fraction
        )

    def compile(self) -> None:
        """Compile all kernels that the job needs."""
        self.repeats[0].compile()
        self.get_result()

    def interrupt(self) -> None:
        """Make `advance` discard its steps in progress and return. Any thread may call this."""
        self._cancellation.set()

    def advance(self, seconds: float, threads: int) -> None:
        with suppress(Cancelled):
            self._advance_repeats(seconds, threads)
        if self.theory.is_adaptive and self.progress == 1:
            self._refine_sample_count()

    def _advance_repeats(self, seconds: float, threads: int) -> None:
        """Advance the repeats for about `seconds`, one for each thread.

        Threads share the samples of a repeat only if they outnumber the unfinished repeats.
        """
        unfinished = [repeat for repeat in self.repeats if repeat.progress < 1]
        queue, worker_count = iter(unfinished), min(threads, len(unfinished))
        deadline = time.perf_counter() + seconds

        def run_worker() -> None:
            for repeat in queue:
                repeat.advance(
                    max(deadline - time.perf_counter(), seconds / 4), threads // worker_count
                )
                if time.perf_counter() > deadline - seconds / 10:
                    break

        if worker_count <= 1:
            run_worker()
        else:
            with ThreadPoolExecutor(worker_count) as pool:
                futures = [pool.submit(run_worker) for _ in range(worker_count - 1)]
                run_worker()
                for future in futures:
                    future.result()

    def _refine_sample_count(self) -> None:
        """Restart the finished job with more samples, if its scatter requires that."""
        samples, summary = self._averaging.sample_count, self._summarize_repeats()
        scatter = 0.0 if self._combine_statuses(summary) in (DIVERGED, FAILED) else summary.scatter
        average_count = sum(repeat.trajectory.average_count for repeat in self.repeats)
        next_samples = choose_sample_count(
            samples, scatter, average_count, self._averaging.seconds_per_evaluation / samples
        )
        self._set_sample_count(next_samples)

    def _set_sample_count(self, samples: int) -> None:
        """Restart with `samples` bags per repeat if that is a change, reusing the bound rule."""
        if samples != self._averaging.sample_count:
            averaging = self._averaging.replace_sample_count(samples)
            averaging.bound = self._averaging.bound
            self._create_repeats(averaging)

    def save_state(self) -> Arrays:
        saved = {
            f"{name}{i}": a
            for i, r in enumerate(self.repeats)
            for name, a in r.get_checkpoint_views().items()
        }
        return saved | {"samples": np.array([self._averaging.sample_count])}

    def restore_state(self, saved: Arrays) -> None:
        self._set_sample_count(int(saved["samples"][0]))
        restore_arrays(self.save_state(), saved)

    def _sum_counter(self, name: str) -> int:
        return int(sum(repeat.trajectory.progress[name] for repeat in self.repeats))

    def _stack_students(self) -> Students:
        per_repeat = [repeat.trajectory.get_resolved_students() for repeat in self.repeats]
        return Students(*map(np.array, zip(*per_repeat, strict=True)))

    def _stack_measurements(self) -> Floats:
        """Return [ε_g and then each observable, value or error, repeat, output]."""
        return np.array([repeat.measurements for repeat in self.repeats]).transpose(1, 2, 0, 3)

    def _summarize_repeats(self, students: Students | None = None) -> RepeatSummary:
        eps_g, error_bounds = self._stack_measurements()[0]
        step_errors = _average_repeats([repeat.trajectory.step_errors for repeat in self.repeats])
        return summarize_repeats(
            eps_g, error_bounds, step_errors, students or self._stack_students()
        )

    def _combine_statuses(self, summary: RepeatSummary) -> int:
        """Return the job's status.

        If the repeats disagree, noise may have caused any of their statuses. The flow is then
        `UNDECIDED`, unless the rule has an error.
        """
        statuses = {repeat.status for repeat in self.repeats}
        if statuses == {DIVERGED}:
            return DIVERGED
        if summary.decided_count < len(summary.eps_g) or statuses == {OK, DIVERGED}:
            return FAILED if any(repeat.find_rule_error() for repeat in self.repeats) else UNDECIDED
        return FAILED if FAILED in statuses else max(statuses)

    def get_result(self) -> Arrays:
        model, students = self.theory.model, self._stack_students()
        summary = self._summarize_repeats(students)
        curves = {"eps_g": summary.eps_g, get_error_name("eps_g"): summary.error}
        for name, (values, error_bounds) in zip(
            model.rule.observables, self._stack_measurements()[1:], strict=True
        ):
            curves[name], curves[get_error_name(name)] = summarize_observable(
                values, error_bounds, summary
            )
        for values in (*curves.values(), *(part.swapaxes(0, 1) for part in students)):
            values[summary.decided_count :] = np.nan
        per_repeat = compute_state_datasets(model, students)
        return {
            **curves,
            **{name: a if name == "T" else _average_repeats(a) for name, a in per_repeat.items()},
            "status": get_status_names(self._combine_statuses(summary)),
            **{name: np.array(self._sum_counter(name)) for name in COUNTS},
        }

    def get_failure_message(self) -> str | None:
        if len(self.repeats) == 1 and self.repeats[0].status == OK:
            return None
        status = self._combine_statuses(summary := self._summarize_repeats())
        if status == UNDECIDED:
            first = min(summary.decided_count, np.isfinite(summary.eps_g).sum())
            return (
                f"from α = {self.theory.alpha[first]:g} the flow is decided by the noise of its "
                f"{self._averaging.sample_count * len(self.repeats):,} samples; "
                "a larger `samples` may resolve it"
            )
        if status in (OK, DIVERGED):
            return None
        failed = [repeat for repeat in self.repeats if repeat.status == status]
        return (
            next(filter(None, map(Repeat.find_rule_error, failed)), None)
            or failed[0].trajectory.describe_failure()
        )


def _average_repeats(repeats: Any) -> Floats:
    """Return the mean of `repeats` along axis 0. `np.mean` would slow a short flow down."""
    return sum(repeats[1:], repeats[0]) / len(repeats)
