"""One solution of the flow equation: runs the solver from each breakpoint to the next."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastar.engines.batch_size import BatchSizeEstimator
from fastar.engines.flow.asymmetry_floor import create_floor, has_floor_grown
from fastar.engines.flow.averaging.base import Averaging, specialize_kernel
from fastar.engines.flow.breakpoint_scan import BreakpointScanner
from fastar.engines.flow.equation import FlowEvaluation
from fastar.engines.flow.error_bound import DECAY_HISTORY
from fastar.engines.flow.invariants import LinearInvariants
from fastar.engines.flow.state_space import (
    create_state_space,
    decode_outputs,
    get_decayed_asymmetry,
)
from fastar.engines.flow.system import Flow
from fastar.engines.status import DIVERGED, FAILED, OK, UNRESOLVED
from fastar.model.schedule import Stage, find_stage, get_alpha_before
from fastar.model.state import Start, State, Students
from fastar.model.state.divergence import build_divergence_threshold
from fastar.model.state.packing import compute_max_asymmetry, pack_state
from fastar.model.state.state import compute_size
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag, Cancelled
from fastar.numerics.jit.compilation import precompile_kernel
from fastar.numerics.ode import integration as ode
from fastar.numerics.ode.rkf45 import compute_log_span
from fastar.numerics.ode.solver import advance
from fastar.problem import Arrays

_STATUS = {ode.HALTED: DIVERGED, ode.STEP_FAILURE: FAILED, ode.UNBOUNDED_ERROR: UNRESOLVED}
# Each breakpoint allows more attempts: one of a schedule may start a new transient. Those found in
# a rule can be endless, so they raise the limit only up to the last number.
_ATTEMPTS_PER_STAGE, _ATTEMPTS_PER_JUMP, _MAX_ATTEMPTS = 1000, 50, 1_000_000
# A solution that stops is at a pole if d ln(size)/d ln α, and its size over the initial one, exceed
# these. No power law comes near the first.
_POLE_EXPONENT, _POLE_GROWTH = 1e6, 100.0
_MIN_ACCEPTED_FRACTION = 0.75  # of the attempts; noise rejects about half, and a smooth f few
# The end of an invariant is located to this relative precision in α, or else in the students.
_ALPHA_PRECISION, _STUDENT_PRECISION = 1e-12, 1e-10


class Trajectory:
    """The solution from `start` for one `repeat` of an averaging, with outputs at `alpha`.

    If it `needs_eps_g`, it ends where roundoff dominates ε_g. Once `cancellation` is set, `advance`
    undoes the steps of that call and raises `Cancelled`.
    """

    def __init__(
        self,
        averaging: Averaging,
        start: Start,
        alpha: Floats,
        rtol: float,
        repeat: int = 0,
        needs_eps_g: bool = True,
        step_time_capacity: int = 0,
        cancellation: CancellationFlag | None = None,
    ) -> None:
        model, bound = averaging.model, averaging.bound
        self.averaging, self._sampling_state = averaging, averaging.create_sampling_state(repeat)
        self._start, self._rtol = start, rtol
        space = create_state_space(averaging, self._sampling_state, start, rtol, needs_eps_g)
        y, options = pack_state(space.layout, start.state), averaging.get_solver_options(rtol)
        self._run = ode.Integration.create(
            y, alpha, bound.is_autonomous, options, step_time_capacity
        )
        self.progress: Any = self._run.get_progress()
        self._pace = BatchSizeEstimator(8 * averaging.seconds_per_evaluation)
        self._flow = Flow(
            averager=None,  # type: ignore[arg-type]  # each slice brings one, for its threads
            cancellation=cancellation or CancellationFlag.create(),
            space=space,
            evaluation=FlowEvaluation.zeros(model, space.rule),
            ceiling=build_divergence_threshold(model, start),
            is_autonomous=bound.is_autonomous,
            reads_time=not bound.is_autonomous,
            asymmetry_floor=create_floor(space, y) if model.schedules else np.zeros(0),
            history=np.zeros(1, DECAY_HISTORY),
            correction=np.zeros(len(y)),
            scratch=np.zeros(len(y)),
            scratch_rates=np.zeros(len(y)),
        )
        self._jumps: BreakpointScanner | None = None
        self._cached_stage = math.inf, Stage(math.inf, True)  # from which α on, and which
        if bound.reads_alpha:
            self._jumps = BreakpointScanner(bound, start.state.to_students(model), alpha[-1])
        self.progress["breakpoint"] = self._find_breakpoint(0.0)
        if len(start.invariant_candidates):
            self._invariant_test = LinearInvariants(bound)
            students = start.state.to_students(model)
            self._invariants = self._invariant_test.select_conserved(
                start.invariant_candidates, students, 0.0
            )

    @property
    def is_running(self) -> bool:
        return bool(self.progress["outcome"] in (ode.RUNNING, ode.AT_BREAKPOINT))

    @property
    def status(self) -> int:
        status = _STATUS.get(self.progress["outcome"], OK)
        if status != OK and self._is_at_pole():
            return DIVERGED
        return UNRESOLVED if status == FAILED and self._is_limited_by_roundoff() else status

    @property
    def average_count(self) -> float:
        """The work so far, in whole averages."""
        return float(self._flow.space.settings["total_parts"][0] / self.averaging.part_count)

    @property
    def error_bounds(self) -> Floats:
        """The bound on the rounding error of ε_g, at each output."""
        return self._run.outputs.error_bound

    @property
    def step_times(self) -> Floats:
        """The α at which each step began, up to the capacity that was requested."""
        return self._run.step_times[: self.progress["steps"]]

    @property
    def step_errors(self) -> Floats:
        """The relative error that the steps have given a sampled flow, at each output."""
        return self._rtol + self._flow.space.tolerances.relative * self._run.outputs.step_error

    def get_students(self, outputs: slice) -> Students:
        """Return the students at these `outputs`, with NaN for those not reached."""
        return decode_outputs(self._flow.space, self._run.outputs.y[outputs])

    def get_current_students(self) -> Students:
        """Return the students at the present α."""
        return decode_outputs(self._flow.space, self._run.work.y[None]).select(0)

    def get_resolved_students(self) -> Students:
        """Return those of all outputs, with 0 for one that has shrunk below the resolution."""
        space, students = self._flow.space, self.get_students(slice(None))
        Q = np.einsum("abkc,abkc->ak", students.J, students.J)
        min_Q = 30 * space.tolerances.resolution * Q.max(axis=1, keepdims=True) + space.min_Q
        students.J.swapaxes(1, 2)[(min_Q > Q) & (min_Q < self._start.Q.diagonal())] = 0.0
        return students

    def has_reached(self, alpha: float) -> bool:
        """Return whether it waits at the schedule's breakpoint `alpha`, or is past it."""
        return self._alpha >= get_alpha_before(alpha)

    def switch_averaging(self, averaging: Averaging) -> None:
        """Switch to an `averaging` whose schedules differ only after the next breakpoint."""
        space = self._flow.space._replace(rule=averaging.rule)
        self.averaging, self._flow = averaging, self._flow._replace(space=space)

    def compile(self) -> None:
        """Compile the solver for this type of averaging."""
        with self.averaging.open_averager(
            self._sampling_state, 1, self._flow.cancellation
        ) as averager:
            flow = self._flow._replace(averager=averager)
            precompile_kernel(specialize_kernel(advance, averager), flow, self._run, 0)

    def advance(self, seconds: float, threads: int) -> None:
        """Step for about `seconds`, or up to the next breakpoint."""
        if self.progress["outcome"] == ode.AT_BREAKPOINT:
            self._cross_breakpoint()
        if self.averaging.model.schedules:
            is_constant = self._get_stage(self._alpha).is_constant
            reads_time = self.averaging.bound.reads_alpha or not is_constant
            self._flow = self._flow._replace(reads_time=reads_time)
            self._run = self._run._replace(is_autonomous=not reads_time)
        with self.averaging.open_averager(
            self._sampling_state, threads, self._flow.cancellation
        ) as averager:
            flow = self._flow._replace(averager=averager)
            if len(self._invariants):
                self._attempt_step_with_invariants(flow)
            else:
                self._pace.run_batch(seconds, partial(self._attempt_steps, flow))

    def get_checkpoint_views(self) -> Arrays:
        """Return views of the whole state. Assign to them to restore it."""
        views = self._state_views | self._run.get_output_views()
        views |= {"invariants": self._flow.space.invariants}
        return views | (self._jumps.get_checkpoint_views() if self._jumps else {})

    def find_rule_error(self) -> str | None:
        """Return the error in the rule that made the trajectory fail, if there is one."""
        students, bound = self.get_current_students(), self.averaging.bound
        just_after = self._alpha * (1 + 1e-6) + 1e-6
        if self.progress["has_slope"] or self._flow.space.settings["is_infeasible"][0]:
            return bound.find_rule_error(students, just_after)
        return bound.explain_failure(students, just_after)

    def describe_failure(self) -> str:
        """Return the message for the status `failed` or `unresolved`."""
        Q = np.square(self.get_current_students().concatenate_blocks()).sum(axis=1).max()
        location = f"past α = {self._alpha:g}, where Q = {Q:.3g}"
        if has_floor_grown(self._flow.space, self._flow.asymmetry_floor, self._run.work.y):
            return (
                f"the flow cannot be resolved {location}: the asymmetry of the overlaps R grows "
                "again, after it had decayed below the tolerance"
            )
        if self.progress["outcome"] == ode.UNBOUNDED_ERROR:
            return f"the flow cannot be resolved {location}: rounding errors would dominate ε_g"
        attempt_count, h = ode.count_attempts(self.progress), self._run.controller.state["h"][0]
        if self.status == UNRESOLVED:
            cause = f"rounding errors or jumps in the rates limit the step size to {h:.3g}"
            return f"the flow cannot be resolved {location}: {cause}"
        cause = "the rates are not finite"
        if attempt_count >= self.progress["max_attempts"]:
            cause = f"it has reached the limit of {attempt_count:,} attempts, at step size {h:.3g}"
        return f"integration failed {location}, after {self.progress['steps']:,} steps: {cause}"

    @property
    def _alpha(self) -> float:
        return float(self.progress["t"])

    @property
    def _invariants(self) -> Floats:
        space = self._flow.space
        return space.invariants[: space.settings["invariant_count"][0]]

    @_invariants.setter
    def _invariants(self, rows: Floats) -> None:
        space = self._flow.space
        space.invariants[: len(rows)], space.settings["invariant_count"] = rows, len(rows)

    @cached_property
    def _state_views(self) -> Arrays:
        """Views of all that a step changes, except its outputs."""
        flow = self._flow
        views = {
            "settings": flow.space.settings.view(np.int64),
            "history": flow.history.view(np.int64),
            "correction": flow.correction,
            "variable_scales": flow.space.variable_scales,
        }
        return self._run.get_state_views() | views | self._sampling_state

    def _is_at_pole(self) -> bool:
        """Return whether the solution becomes infinite at an α just beyond the present one."""
        y, slope, dt = self._run.work.y, self._run.work.slope, self._alpha / _POLE_EXPONENT
        increment = min(dt, 1e-3 * np.abs(y).max() / (np.abs(slope).max() + 1e-300))
        students = decode_outputs(self._flow.space, np.stack([y, y + increment * slope]))
        states = State.from_students(students, self.averaging.model)
        size, next_size = compute_size(states.select(0)), compute_size(states.select(1))
        is_large = size > _POLE_GROWTH * self._start.size
        return bool(is_large and (next_size - size) * dt > increment * size)

    def _is_limited_by_roundoff(self) -> bool:
        """Return whether roundoff is why the solver could not step, although the rates are finite.

        If attempts are left, the step is below the spacing of floats at α, or y has become
        infeasible. If none are, many rejections show that the error estimate was noise.
        """
        if self._flow.space.settings["non_finite_alpha"][0] > self._alpha:
            return False
        attempt_count = ode.count_attempts(self.progress)
        is_noisy = self.progress["steps"] < _MIN_ACCEPTED_FRACTION * attempt_count
        has_attempts = attempt_count < self.progress["max_attempts"]
        return bool(has_attempts or (is_noisy and not self.averaging.is_sampled))

    def _get_stage(self, alpha: float) -> Stage:
        """Return the stage of the schedules that is in force at `alpha`."""
        since, stage = self._cached_stage
        if not since <= alpha <= get_alpha_before(stage.end):
            self._cached_stage = alpha, find_stage(self.averaging.model.schedules.values(), alpha)
        return self._cached_stage[1]

    def _find_breakpoint(self, alpha: float) -> float:
        """Return the last α before the next stage, the next jump of the rule, or the end."""
        end = self._run.outputs.times[-1]
        last = min(get_alpha_before(self._get_stage(alpha).end), end)
        return min(last, self._jumps.find_next_breakpoint(min(alpha, end))) if self._jumps else last

    def _cross_breakpoint(self) -> None:
        progress, stage_end = self.progress, self._get_stage(self._alpha).end
        if self.has_reached(stage_end):
            self._begin_stage(stage_end)
        else:
            self._run.cross_breakpoint(self._find_breakpoint(math.nextafter(self._alpha, math.inf)))
            if progress["max_attempts"] < _MAX_ATTEMPTS:
                progress["max_attempts"] += _ATTEMPTS_PER_JUMP

    def _begin_stage(self, alpha: float) -> None:
        """Continue at `alpha`, where the rule's parameters change."""
        self._run.cross_breakpoint(self._find_breakpoint(alpha))
        self.progress["t"] = alpha
        self.progress["max_attempts"] += _ATTEMPTS_PER_STAGE
        space = self._flow.space
        space.settings["next_floor_alpha"] = alpha
        if self._get_stage(alpha) == (math.inf, True) and not self.averaging.bound.reads_alpha:
            asymmetry = compute_max_asymmetry(space.layout, self._run.work.y)
            space.settings["decayed_asymmetry"] = get_decayed_asymmetry(asymmetry)
        self.averaging.invalidate_plan(self._sampling_state)
        if len(self._invariants):
            self._invariants = self._select_conserved_invariants(self.get_current_students())

    def _select_conserved_invariants(self, students: Students) -> Floats:
        return self._invariant_test.select_conserved(self._invariants, students, self._alpha)

    def _attempt_steps(self, flow: Flow, attempt_count: int) -> int:
        """Attempt up to `attempt_count` steps, and return how many were attempted."""
        before = ode.count_attempts(self.progress)
        self._snapshot = [array.copy() for array in self._state_views.values()]
        specialize_kernel(advance, flow.averager)(flow, self._run, attempt_count)
        if flow.cancellation.is_set():
            self._roll_back()
            raise Cancelled
        return ode.count_attempts(self.progress) - before

    def _roll_back(self) -> None:
        """Undo the latest call of `_attempt_steps`."""
        for array, before in zip(self._state_views.values(), self._snapshot, strict=True):
            array[...] = before
        self._run.outputs.y[self.progress["output_count"] :] = np.nan

    def _attempt_step_with_invariants(self, flow: Flow) -> None:
        """Attempt one step, and undo it if an invariant fails at its end.

        The invariant is released if that step was negligible, and else a shorter one is tried.
        """
        begin = self._alpha
        self._attempt_steps(flow, 1)
        if (end := self._alpha) == begin:
            return
        students = self.get_current_students()
        conserved = self._select_conserved_invariants(students)
        if len(conserved) == len(self._invariants):
            return
        self._roll_back()
        J, change = students.J, np.abs(students.J - self.get_current_students().J).max()
        is_instant = end - begin <= _ALPHA_PRECISION * (1e-3 + end)
        if is_instant or 0 < change < _STUDENT_PRECISION * np.abs(J).max():
            self._invariants, self.progress["has_slope"] = conserved, False
        else:
            self._run.controller.state["h"] = compute_log_span(begin, end) / 4
            self.progress["is_at_rest"] = False
