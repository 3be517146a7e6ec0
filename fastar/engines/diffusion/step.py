"""One step of one replica.

A step computes the deterministic mean, and then adds the noise that the linearised flow propagates
to its end. The functions prevent inlining, or LLVM would take minutes to compile them as one.
"""

import math
from typing import NamedTuple

from fastar.engines.diffusion.local_flow import (
    LocalFlow,
    compute_chart_rates,
    compute_jacobian,
    estimate_stiffness,
    factorize_chart,
    set_evaluation_state,
    update_sampling_plan,
)
from fastar.engines.diffusion.noise_covariance import (
    CovarianceEstimator,
    estimate_covariance_rate,
    plan_covariance_sampling,
)
from fastar.engines.diffusion.noise_increment import NoiseIncrement, add_noise, draw_noise
from fastar.engines.diffusion.propagator import (
    Propagator,
    add_matvec,
    compute_max_norm,
    integrate_covariance,
)
from fastar.engines.diffusion.replica_state import ReplicaState, pool_covariance, rescale_variables
from fastar.engines.diffusion.rosenbrock import (
    SECOND_ORDER_FACTOR,
    RosenbrockStages,
    compute_noise_intensities,
    compute_stages,
    estimate_step_error,
)
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.status import FAILED, OK, UNDECIDED
from fastar.model.schedule import get_alpha_before
from fastar.model.state.state import copy_state, project_to_sphere
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.toolkit import overlap

# Step size control: Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section
# II.4.
_SAFETY, _MIN_FACTOR, _MAX_FACTOR = 0.85, 0.1, 4.0
_MAX_ATTEMPTS = 200  # per step: at _MIN_FACTOR each, they shorten it by a factor of 1e200
# Limits on the shift and stretch that the flow's curvature adds to the noise, relative to its
# spread. `add_noise` corrects both to first order, which leaves about their squares.
_MAX_SHIFT, _MAX_STRETCH = 0.25, 0.15
# In units of 1/√N, the order of the noise in a chart. Without a restoring force the noise grows
# beyond this, and must not loosen the limit on the shift. Tuned.
_TYPICAL_SPREAD = 4.0
# The remembered spread shrinks by at most this factor per step, so that one short step does not
# tighten the tolerance of the next. Tuned.
_SPREAD_DECAY = 0.7
# The variance that a sampled flow's own error adds to a step, relative to that of the noise. These
# widen the spread by 1% and 4%; 500 replicas measure a spread to 3%.
_TARGET_SAMPLING_VARIANCE, _MAX_SAMPLING_VARIANCE = 0.02, 0.08
# A shortfall is a step for which all samples are too few. Each divides the step size by 4, so more
# than this many are not outliers of the variance estimate. Tuned.
_MAX_SHORTFALLS = 20
# Relaxation times per step, after which e⁻⁶ of the earlier variance is left.
_MIN_POOLING_RELAXATIONS = 3.0
_STEPS_PER_PLAN = 8  # between pilot runs for the covariance; an old plan is still unbiased
_START_BAG_FRACTION = 0.25  # the covariance at the start has little weight in a long step
# Per replica, at two epochs per step. `seed_batch` takes 16 more bits, which leaves 24 for the
# replica index.
_EPOCH_BITS = 23


class DiffusionWorkspace(NamedTuple):
    """One thread's scratch data. The chart's origin is `replica_state.state`."""

    replica_state: ReplicaState
    flow: LocalFlow
    propagator: Propagator
    stages: RosenbrockStages
    estimator: CovarianceEstimator
    increment: NoiseIncrement


@routine
def take_step(
    config: KernelConfig, workspace: DiffusionWorkspace, replica_index: int, max_alpha: float
) -> int:
    """Advance the workspace's replica by one step, at most to `max_alpha`; return its status.

    If a sampled flow is too noisy, only adjust the sample count. After a cancellation, the replica
    state and the status are invalid.
    """
    prevent_inlining()
    # Three at a time, since Numba would copy a longer tuple.
    replica_state, flow, propagator = workspace.replica_state, workspace.flow, workspace.propagator
    stages, estimator, increment = workspace.stages, workspace.estimator, workspace.increment
    scalars = replica_state.scalars[0]
    evaluation = flow.evaluation
    precision = factorize_chart(flow.chart)
    epoch, scalars.step_count = 2 * int(scalars.step_count), scalars.step_count + 1
    if not _evaluate_start(workspace, replica_index, epoch):
        return FAILED
    if scalars.step_count % _STEPS_PER_PLAN == 1:
        plan_covariance_sampling(estimator, evaluation.distributions)
    estimate_covariance_rate(
        estimator,
        evaluation,
        flow.chart,
        scalars.alpha,
        (replica_index, epoch),
        _START_BAG_FRACTION,
        increment.start_rate,
    )
    if not compute_jacobian(flow, stages.slope, precision, stages.scratch, propagator.A):
        return FAILED
    end_alpha = _compute_mean(config, workspace, precision, max_alpha)
    if not end_alpha > scalars.alpha:
        return FAILED
    h, end = end_alpha - scalars.alpha, max(get_alpha_before(end_alpha), scalars.alpha)
    estimate_covariance_rate(
        estimator, evaluation, flow.chart, end, (replica_index, epoch + 1), 1.0, increment.end_rate
    )
    if h * scalars.stiffness > _MIN_POOLING_RELAXATIONS:
        pool_covariance(
            replica_state, stages.intensities[2], increment.start_rate, increment.end_rate
        )
    else:
        scalars.pooled_count = 0
    integrate_covariance(
        propagator,
        h,
        increment.start_rate,
        increment.end_rate,
        config.cancellation,
        increment.covariance,
    )
    for i in range(len(increment.spread)):
        increment.spread[i] = math.sqrt(abs(increment.covariance[i, i]) / config.N)
    if not math.isfinite(overlap(increment.spread, increment.spread)):
        return FAILED
    sampling_variance = (
        _estimate_sampling_variance(workspace, h, precision) if flow.averager.is_sampled else 0.0
    )
    if sampling_variance > _MAX_SAMPLING_VARIANCE:
        _adjust_part_count(workspace, h, sampling_variance)
        return UNDECIDED if scalars.shortfall_count > _MAX_SHORTFALLS else OK
    draw_noise(increment, config.N, estimator.sampler.batch.stream)
    shift, stretch = add_noise(flow, propagator, stages, increment, h, end)
    _limit_step_by_curvature(config, workspace, h, precision, shift, stretch)
    _adjust_part_count(workspace, h, sampling_variance)
    _commit_step(config, workspace, end_alpha)
    return OK


@routine
def _evaluate_start(workspace: DiffusionWorkspace, replica_index: int, epoch: int) -> bool:
    """Set `stages.slope` to the rates at the start of the step, and return whether they exist.

    For a sampled flow, also store an independent estimate of them in `increment.noise`.
    """
    prevent_inlining()
    flow, stages, alpha = workspace.flow, workspace.stages, workspace.replica_state.scalars[0].alpha
    stream_epoch = (replica_index << _EPOCH_BITS) + epoch % 2**_EPOCH_BITS
    distributions = flow.evaluation.distributions
    stages.u.fill(0.0)
    if flow.averager.is_sampled:
        set_evaluation_state(flow, stages.u)
        update_sampling_plan(flow, alpha)
        flow.averager.begin_epoch(stream_epoch + 1, alpha, distributions)
        compute_chart_rates(flow, alpha, stages.u, workspace.increment.noise)
        flow.averager.begin_epoch(stream_epoch, alpha, distributions)
    exists = compute_chart_rates(flow, alpha, stages.u, stages.slope)
    compute_noise_intensities(flow, stages.intensities[0])
    return exists


@routine
def _compute_mean(
    config: KernelConfig, workspace: DiffusionWorkspace, precision: float, max_alpha: float
) -> float:
    """Shorten the step until its error is acceptable; return its end, or its start on failure."""
    prevent_inlining()
    flow, propagator, stages = workspace.flow, workspace.propagator, workspace.stages
    scalars, spread = workspace.replica_state.scalars[0], workspace.replica_state.spread
    for _ in range(_MAX_ATTEMPTS):
        # Divide the remaining interval into equal steps, to avoid a tiny last one.
        step_count = (max_alpha - scalars.alpha) / scalars.h
        step_count = math.ceil(step_count) if step_count < 1e9 else step_count
        end_alpha = (
            max_alpha
            if step_count <= 1
            else scalars.alpha + (max_alpha - scalars.alpha) / step_count
        )
        h, error = end_alpha - scalars.alpha, math.inf
        if config.cancellation.is_set() or not h > 0:
            break
        if compute_stages(flow, propagator, stages, h, precision):
            is_below_one_bag = h * config.N < config.rule.L
            error = estimate_step_error(propagator, stages, h, precision, spread, is_below_one_bag)
        factor = min(max(_SAFETY / error**0.25, _MIN_FACTOR), _MAX_FACTOR)
        if error <= 1:
            scalars.h = max(h * factor, scalars.h * (factor == _MAX_FACTOR))
            return end_alpha
        scalars.h = h * (factor if error < math.inf else _MIN_FACTOR)
    return scalars.alpha


@routine
def _estimate_sampling_variance(workspace: DiffusionWorkspace, h: float, precision: float) -> float:
    """Return the variance that sampling the flow adds to the step, relative to the noise's."""
    increment, error = workspace.increment, workspace.stages.scratch[0]
    for i, slope in enumerate(workspace.stages.slope):
        increment.noise[i] -= slope
    error.fill(0.0)
    add_matvec(h / math.sqrt(2), workspace.propagator.phi[1], increment.noise, error)
    total, count = 0.0, 0
    for i, spread in enumerate(increment.spread):
        total, count = total + (error[i] / (spread + precision**2)) ** 2, count + (spread > 0)
    return total / max(count, 1)


@routine
def _adjust_part_count(workspace: DiffusionWorkspace, h: float, variance: float) -> None:
    """Adapt the number of parts to the relative sampling `variance`.

    If all parts are too few, shorten the step, so that new samples are drawn more often.
    """
    scalars = workspace.replica_state.scalars[0]
    max_part_count = float(workspace.flow.averager.part_count)
    if variance > _MAX_SAMPLING_VARIANCE and scalars.part_count == max_part_count:
        scalars.h, scalars.shortfall_count = h / 4, scalars.shortfall_count + 1
    # The variance is proportional to 1/part_count, so after halving it is still well below the
    # target.
    if variance > _TARGET_SAMPLING_VARIANCE:
        scalars.part_count = min(
            scalars.part_count * (4 if variance > 4 * _MAX_SAMPLING_VARIANCE else 2), max_part_count
        )
    elif variance < _TARGET_SAMPLING_VARIANCE / 8:
        scalars.part_count = max(scalars.part_count / 2, 1.0)


@routine
def _limit_step_by_curvature(
    config: KernelConfig,
    workspace: DiffusionWorkspace,
    h: float,
    precision: float,
    shift: float,
    stretch: float,
) -> None:
    """Shorten the next step if `shift` or `stretch` shows strong nonlinearity over the noise."""
    scalars = workspace.replica_state.scalars[0]
    spread = compute_max_norm(workspace.increment.spread)
    displacement = compute_max_norm(workspace.stages.u)
    typical_spread = _TYPICAL_SPREAD / math.sqrt(config.N)
    error_floor = (
        precision * (1 + displacement)
        + SECOND_ORDER_FACTOR * min(spread, typical_spread) ** 2 * displacement
    )
    excess = max(
        shift / (_MAX_SHIFT * min(spread, typical_spread) + error_floor),
        stretch / (_MAX_STRETCH * spread + error_floor),
    )
    scalars.h = min(scalars.h, max(h / math.sqrt(excess), h / 2, config.rule.L / config.N))


@routine
def _commit_step(config: KernelConfig, workspace: DiffusionWorkspace, alpha: float) -> None:
    """Copy the state of `flow.evaluation` to the replica, which is then at `alpha`."""
    prevent_inlining()
    replica_state = workspace.replica_state
    end_state = workspace.flow.evaluation.state
    scalars = workspace.replica_state.scalars[0]
    project_to_sphere(end_state, workspace.flow.squared_radii)
    copy_state(end_state, replica_state.state)
    for i, spread in enumerate(workspace.increment.spread):
        replica_state.spread[i] = max(spread, _SPREAD_DECAY * replica_state.spread[i])
    rescale_variables(replica_state, config.N, ((1 + scalars.alpha) / (1 + alpha)) ** 2)
    scalars.alpha, scalars.stiffness = alpha, estimate_stiffness(workspace.propagator.A)
