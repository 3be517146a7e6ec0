"""The solver's loop. Each pass prepares the state, and then attempts one step of three kinds:

- a *stationary* step, which only advances t, if f is below its own error;
- an explicit step, while the equation is not stiff;
- an implicit step, while it is.

The controller accepts or rejects the latter two, and chooses the next step size.
"""

import math

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import copy_array
from fastar.numerics.ode import rkf45, roundoff
from fastar.numerics.ode.control.base import MAX_FACTOR, TrialStep
from fastar.numerics.ode.equalities import find_equalities, restore_equalities
from fastar.numerics.ode.extrapolation import take_extrapolated_step
from fastar.numerics.ode.integration import (
    AT_BREAKPOINT,
    FINISHED,
    HALTED,
    RUNNING,
    STEP_FAILURE,
    UNBOUNDED_ERROR,
    Integration,
    count_attempts,
    count_jacobian_uses,
)
from fastar.numerics.ode.jacobian import estimate_jacobian
from fastar.numerics.ode.linalg import estimate_spectral_radius
from fastar.numerics.ode.local_error import estimate_local_error
from fastar.numerics.ode.stiffness import vote_after_explicit_step, vote_after_implicit_step
from fastar.numerics.ode.system import HALT, RESCALED, UNCHANGED, System

_MIN_STEP = 1e-100  # near t = 0, where the spacing of floats sets no limit
# At rest and in a stall, extrapolation would only amplify roundoff or jumps.
_LOW_ORDER = 2
# At the domain's boundary, rates up to this multiple of the measured roundoff count as 0. With the
# usual gain, 1 in 50 random models that converge there ends `unresolved` instead.
_BOUNDARY_GAIN = 1e3


@routine
def advance(system: System, run: Integration, attempt_count: int) -> None:
    """Attempt up to `attempt_count` steps. Set the outcome if `run` can go no further."""
    progress = run.progress[0]
    for _ in range(attempt_count):
        max_step = _begin_step(system, run)
        if progress.outcome != RUNNING:
            return
        if progress.steps < len(run.step_times):
            run.step_times[progress.steps] = progress.t
        h = min(run.controller.state[0].h, max_step)
        if _attempt_stationary_step(system, run, h):
            continue
        if progress.is_stiff:
            _attempt_implicit_step(system, run, h)
        else:
            _attempt_explicit_step(system, run, h)


@inline
def _begin_step(system: System, run: Integration) -> float:
    """Update the slope, the error bound, the outputs and the outcome. Return the largest step."""
    progress, work, control = run.progress[0], run.work, run.controller.state[0]
    is_stiff, is_stalled = progress.is_stiff == 1, _is_stalled(run)
    change, max_step = system.begin_step(control.epoch, is_stiff, is_stalled, progress.t, work.y)
    if change == HALT:
        progress.outcome = HALTED
        return 0.0
    if change == RESCALED:
        for vector in (run.roundoff.rhs, run.roundoff.state, run.controller.rate_error):
            vector.fill(0.0)
        run.roundoff.schedule[0].due_attempt = progress.jacobian_uses_left = 0
    if change != UNCHANGED or not progress.has_slope:
        progress.evaluations += 1
        progress.has_slope = system.compute_first_rates(progress.t, work.y, work.slope)
    if progress.has_slope:
        _update_error_bound(system, run)
    progress.outcome = _write_outputs_and_get_outcome(run)
    return max_step


@inline
def _update_error_bound(system: System, run: Integration) -> None:
    """If a measurement is due, measure the roundoff and have the system bound its effect."""
    progress, work, estimate = run.progress[0], run.work, run.roundoff
    t, attempt = progress.t, count_attempts(progress)
    if not (progress.is_stiff or roundoff.is_measurement_due(estimate, t, attempt)):
        return
    is_first = estimate.schedule[0].measured_at == 0
    progress.evaluations += 1
    roundoff.measure_rhs_roundoff(estimate, system, work, t, attempt, run.options.is_sampled)
    find_equalities(work.y, work.slope, estimate.rhs, run.equalities)
    if not progress.is_stiff:
        roundoff.accumulate_roundoff(estimate, t)
    step_error = run.controller.state[0].step_error
    progress.error_bound = system.compute_error_bound(t, work.y, estimate.state, step_error)
    if is_first and progress.error_bound < math.inf:
        # The bound at t = 0 knows nothing of the first step, within which these outputs lie.
        for i in range(progress.output_count):
            if run.outputs.times[i] > 0:
                run.outputs.error_bound[i] = progress.error_bound


@inline
def _write_outputs_and_get_outcome(run: Integration) -> int:
    """Write the outputs up to the present time, unless the error is unbounded."""
    progress, times, h = run.progress[0], run.outputs.times, run.controller.state[0].h
    if progress.error_bound == math.inf:
        return UNBOUNDED_ERROR
    while progress.output_count < len(times) and times[progress.output_count] <= progress.t:
        copy_array(run.work.y, run.outputs.y[_append_output(run)])
    if progress.output_count == len(times):
        return FINISHED
    if progress.t >= progress.breakpoint:
        return AT_BREAKPOINT
    # The stages of a step must be distinct floats.
    is_too_short = h < _MIN_STEP or rkf45.add_log_time(progress.t, h / 8) == progress.t
    if is_too_short or count_attempts(progress) >= progress.max_attempts or not progress.has_slope:
        return STEP_FAILURE
    return RUNNING


@inline
def _attempt_stationary_step(system: System, run: Integration, h: float) -> bool:
    """Advance t without changing y if f is below its roundoff or its sampling error.

    That error would otherwise add up to a drift. An autonomous system goes straight to the next
    breakpoint, and any other by `h`. Return whether t advanced.
    """
    progress, work, is_at_boundary = run.progress[0], run.work, system.is_at_boundary()
    if not (progress.is_at_rest or is_at_boundary or _is_stalled(run)):
        return False
    end = progress.breakpoint
    gain = _BOUNDARY_GAIN if is_at_boundary else roundoff.IMPLICIT_GAIN
    if not _is_negligible(system, run, work.slope, gain):
        return False
    if not run.is_autonomous:
        end = _truncate_step(progress.t, h, end)[1]
        progress.evaluations += 1
        is_in_domain = system.compute_rates(end, work.y, work.reference)
        if not (is_in_domain and _is_negligible(system, run, work.reference, gain)):
            return False
        progress.has_slope = False
    progress.steps, progress.implicit_steps = progress.steps + 1, progress.implicit_steps + 1
    progress.t = run.roundoff.schedule[0].measured_at = end  # the step has added no roundoff
    run.controller.state[0].h = MAX_FACTOR * h
    return True


@routine
def _is_negligible(system: System, run: Integration, slope: Floats, gain: float) -> bool:
    """Return whether the resolved components of `slope` move y by under one tolerance.

    That is up to the breakpoint, not in one step, since many steps may discard the same motion.
    """
    work, is_stalled = run.work, _is_stalled(run)
    dt = run.progress[0].breakpoint - run.progress[0].t
    for i in range(len(slope)):
        floor = max(gain * run.roundoff.rhs[i], run.controller.get_rate_floor(i) * is_stalled)
        work.new_y[i] = work.y[i] + dt * slope[i] * (abs(slope[i]) > floor)
    return system.compute_distance(work.y, work.new_y) <= 1


@inline
def _attempt_explicit_step(system: System, run: Integration, requested: float) -> None:
    """Attempt one RKF45 step of at most the `requested` size, and interpolate its outputs."""
    progress, work, times, t = run.progress[0], run.work, run.outputs.times, run.progress[0].t
    h, end = _truncate_step(t, requested, progress.breakpoint)
    stage_count = rkf45.take_rkf45_step(
        system, t, end, work.y, work.slope, work.stages, work.new_y, work.reference
    )
    progress.evaluations += min(stage_count, rkf45.STAGE_COUNT - 1)
    error = estimate_local_error(system, run, end) if stage_count == rkf45.STAGE_COUNT else math.inf
    step = TrialStep(h, end - t, error, rkf45.ORDER, False)
    run.controller.update_tolerance(system, work, step)
    if not _apply_controller(system, run, step, requested):
        return
    while times[progress.output_count] < end:
        theta = rkf45.compute_log_span(t, times[progress.output_count]) / h
        rkf45.interpolate_step(work.y, h, work.stages, theta, run.outputs.y[_append_output(run)])
    restore_equalities(run.equalities, work.new_y, run.roundoff, False)
    for i in range(len(work.y)):
        work.y[i], work.slope[i] = work.new_y[i], work.stages[-1, i] / (1 + end)
    progress.t = end
    vote_after_explicit_step(run, h)


@inline
def _attempt_implicit_step(system: System, run: Integration, requested: float) -> None:
    """Attempt one extrapolated step of at most the `requested` size.

    It has no interpolant, so it ends at the next output, unless the state is at rest.
    """
    progress, work, times, t = run.progress[0], run.work, run.outputs.times, run.progress[0].t
    was_at_rest, next_output = progress.is_at_rest, times[progress.output_count]
    limit = progress.breakpoint if was_at_rest else min(next_output, progress.breakpoint)
    h, end = _truncate_step(t, requested, limit)
    full_order = _LOW_ORDER if _is_stalled(run) else run.options.implicit_order
    order, dt = _LOW_ORDER if was_at_rest else full_order, end - t
    uses_left = _prepare_jacobian(system, run)
    step = TrialStep(h, dt, _take_implicit_step(system, run, end, order), order, True)
    run.controller.update_tolerance(system, work, step)
    tolerance = run.controller.state[0].tolerance_factor
    progress.is_at_rest = step.error <= tolerance and (
        roundoff.compute_excess_distance(run.roundoff, system, work, work.y, dt, True) <= tolerance
    )
    if was_at_rest and not progress.is_at_rest and (next_output < end or order < full_order):
        progress.rejected += 1  # the state moves after all, so repeat the step in full
        return
    if not _apply_controller(system, run, step, requested):
        return
    while times[progress.output_count] < end:
        theta, output = (times[progress.output_count] - t) / dt, run.outputs.y[_append_output(run)]
        for i in range(len(output)):
            output[i] = work.y[i] + theta * (work.new_y[i] - work.y[i])
    if run.options.is_sampled:  # its Jacobian can be unstable by chance, for many steps in a row
        run.roundoff.state.fill(0.0)
    roundoff.propagate_roundoff(run.roundoff, work.jacobian, dt, order)
    restore_equalities(run.equalities, work.new_y, run.roundoff, True)
    copy_array(work.new_y, work.y)
    progress.t, progress.has_slope, progress.jacobian_uses_left = end, False, uses_left
    progress.implicit_steps += 1
    vote_after_implicit_step(run)


@inline
def _prepare_jacobian(system: System, run: Integration) -> int:
    """Estimate the Jacobian if the last one is used up. Return its uses left after this step.

    The method keeps its order with an old Jacobian. After a rejected step, none are left.
    """
    progress, work, use_count = run.progress[0], run.work, run.progress[0].jacobian_uses_left
    if use_count == 0:
        distance, jacobian = run.options.difference_distance, work.jacobian
        estimate_jacobian(
            system, progress.t, work.y, run.roundoff.rhs, distance, jacobian, work.scratch
        )
        radius = estimate_spectral_radius(jacobian.matrix, work.scratch[0], work.scratch[1])
        progress.spectral_radius, use_count = radius, count_jacobian_uses(run)
        progress.evaluations += 2 * len(work.y)
    if not run.options.is_sampled:
        roundoff.include_state_precision(run.roundoff, work.jacobian, work.y)
    progress.jacobian_uses_left = 0
    return use_count - 1


@inline
def _take_implicit_step(system: System, run: Integration, end: float, order: int) -> float:
    """Set `new_y` by an extrapolated step of this `order` to `end`, and return its local error."""
    progress, work = run.progress[0], run.work
    # After only one substep, a fast mode has not forgotten the error of an old Jacobian.
    min_substep_count = 2 if count_jacobian_uses(run) > 1 and not progress.is_at_rest else 1
    is_in_domain, evaluation_count = take_extrapolated_step(
        system,
        progress.t,
        end,
        work.y,
        work.slope,
        run.is_autonomous,
        work.jacobian,
        min_substep_count,
        work.table[:order],
        work.scratch[0],
        work.scratch[1],
    )
    progress.evaluations += evaluation_count
    copy_array(work.table[0], work.new_y)
    copy_array(work.table[1], work.reference)
    return estimate_local_error(system, run, end) if is_in_domain else math.inf


@routine
def _apply_controller(system: System, run: Integration, step: TrialStep, requested: float) -> bool:
    """Have the controller choose the next step size, count `step`, and return whether it passed."""
    progress, control = run.progress[0], run.controller.state[0]
    is_at_rest = progress.is_at_rest == 1
    if run.controller.adapt_step_size(system, run.work, step, is_at_rest):
        progress.steps += 1
        if control.h > step.h:  # a truncated step is no evidence against the requested size
            control.h = max(control.h, requested)
        return True
    if step.error < math.inf:
        progress.rejected += 1
    else:
        progress.guarded += 1
    run.roundoff.schedule[0].due_attempt = 0  # roundoff may be the cause
    return False


@inline
def _is_stalled(run: Integration) -> bool:
    return run.progress[0].is_stiff == 1 and run.controller.state[0].is_stalled == 1


@inline
def _truncate_step(t: float, h: float, limit: float) -> tuple[float, float]:
    """Return the size and the end of a step from `t`: `h`, or less if that would pass `limit`."""
    is_truncated = h >= rkf45.compute_log_span(t, limit)
    end = limit if is_truncated else min(rkf45.add_log_time(t, h), limit)
    return rkf45.compute_log_span(t, end), end


@routine
def _append_output(run: Integration) -> int:
    """Record the errors of the next output, and return its index."""
    progress = run.progress[0]
    run.outputs.error_bound[progress.output_count] = progress.error_bound
    run.outputs.step_error[progress.output_count] = run.controller.state[0].step_error
    progress.output_count += 1
    return progress.output_count - 1
