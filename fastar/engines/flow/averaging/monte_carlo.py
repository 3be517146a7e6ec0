"""The method `monte-carlo`: averages over sampled bags, for any rule."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastar.compiler.applicability import has_bags
from fastar.compiler.kernel_interface import FieldDistribution, RuleFunctionTable, evaluate_formula
from fastar.engines.field_distribution import FieldDistributions, get_distribution
from fastar.engines.flow.averaging.base import STATELESS_EPOCH, Averaging, Precision
from fastar.engines.flow.averaging.exact import (
    FormulaOutput,
    add_response_drift,
    create_formula_output,
)
from fastar.engines.flow.averaging.sampler import Sampler, count_parts, reduce_parts, sample_parts
from fastar.engines.flow.equation import Averages, select_averages
from fastar.engines.sampling.antithetic import AxisSymmetries
from fastar.engines.sampling.batch import (
    SampleSource,
    count_bags_per_cluster,
    create_sample_batches,
    create_sample_source,
)
from fastar.engines.sampling.pilot import (
    NEAR_SYMMETRY_DISTANCE,
    PilotRun,
    compute_axis_asymmetry,
    plan_step_sampling,
)
from fastar.engines.sampling.plan import (
    MIN_WIDTH,
    SamplingPlan,
    compute_nearest_angle,
    create_sampling_plans,
    get_cluster_plan,
)
from fastar.engines.sampling.threshold_scan import find_field_thresholds
from fastar.model.state.coordinates import count_coordinates
from fastar.model.state.symmetry import is_symmetric
from fastar.numerics.arrays import Floats
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.parallel import use_thread_team
from fastar.numerics.jit.vector import WIDE_LANES
from fastar.numerics.ode.integration import SolverOptions
from fastar.problem import Arrays
from fastar.toolkit import length

# The fraction of the samples that gives the change of the rates within a step. The seven such
# evaluations of an explicit step then cost under half of its first, which uses all samples.
_STAGE_FRACTION = 1 / 16
# A plan is kept until a logarithmic feature of the state has changed by this much. Widths follow
# the state between plans, and a pilot run chooses their ratios only to within a factor 2.
_REPLAN_DISTANCE = math.log(1.5)


class MonteCarloAverager(NamedTuple):
    """The `Averager` that samples bags, and renews its plans as the state moves."""

    sampler: Sampler
    known_output: FormulaOutput  # scratch for the response of the rule's known term
    plan_features: Floats  # [cluster, :]: ln(1 + α) and the state's features at the last pilot run
    may_permute: bool  # whether antithetic samples may permute the teachers' axes
    part_count: int
    stage_part_count: int
    is_sampled: bool = True
    # Each step has new samples, so a decade of α averages at least 15 sets of them.
    # `test_calibration` measures the remaining bias.
    max_explicit_step: float = 0.15

    def begin_epoch(self, epoch: int, alpha: float, distributions: FieldDistributions) -> bool:
        sampler, has_new_plan = self.sampler, False
        is_new_epoch, sampler.epoch[0] = sampler.epoch[0] != epoch, epoch
        for c, plan_features in enumerate(self.plan_features):
            distribution = get_distribution(distributions, c)
            # A solution at rest keeps its epoch. A new plan, due to time alone, would perturb it.
            log_time = math.log1p(alpha) if is_new_epoch else plan_features[0]
            features = (log_time, *_compute_state_features(distribution, sampler.source.frame_size))
            is_outdated = epoch == STATELESS_EPOCH
            for i, feature in enumerate(features):
                is_outdated |= not abs(feature - plan_features[i]) < _REPLAN_DISTANCE
            if is_outdated:
                for i, feature in enumerate(features):
                    plan_features[i] = feature
                plan, batch = get_cluster_plan(sampler.plans, c), sampler.batches.first
                pilot = PilotRun(sampler.source, sampler.repeat, distribution, plan, batch)
                plan_step_sampling(pilot, self.may_permute)
                has_new_plan = True
        return is_new_epoch or has_new_plan

    def compute_cluster_averages(
        self, distributions: FieldDistributions, part_count: int, out: Averages
    ) -> None:
        sampler, rule, output = self.sampler, self.sampler.source.rule, self.known_output
        for c, weight in enumerate(distributions.weights):
            if not weight:
                continue
            distribution = get_distribution(distributions, c)
            sample_parts(sampler, distributions, c, part_count)
            reduce_parts(sampler, distribution.J, c, part_count, select_averages(out, c))
            if rule.known:  # add the exact mean of the control variate
                nan_if_raised = evaluate_formula(rule.response, rule, distribution, output.buffer)
                coefficient = sampler.plans.known_coefficient[c, 0] + nan_if_raised
                add_response_drift(
                    output.response, coefficient, distribution.J, distribution.B, out.drift[c]
                )


@routine
def _compute_state_features(
    distribution: FieldDistribution, frame_size: int
) -> tuple[float, float, float]:
    """Return the logarithms of the quantities on which a plan depends.

    They are the students' largest length, their least angle to a teacher, and their least asymmetry
    in the teachers' `frame_size` axes.
    """
    max_length, min_angle, min_asymmetry = 1e-300, 1.0, 2 * NEAR_SYMMETRY_DISTANCE
    for student in distribution.J:
        max_length = max(max_length, length(student))
        min_angle = min(min_angle, compute_nearest_angle(student, distribution.B))
    for c in range(frame_size):
        for other in range(c + 1):
            min_asymmetry = min(min_asymmetry, compute_axis_asymmetry(distribution.J, c, other))
    return (
        math.log(max_length),
        math.log(min_angle + MIN_WIDTH),
        math.log(max(min_asymmetry, MIN_WIDTH)),
    )


class MonteCarloAveraging(Averaging):
    """Averages over `sample_count` sampled bags."""

    name, is_sampled, repeat_count, evaluations_per_log_time = "monte-carlo", True, 10, 25
    # The averages are precise to about 10⁻³. Under a discontinuous rule they are also step
    # functions of the state, so a finite difference must move many samples across a threshold.
    # Values without a derivation are tuned.
    precision = Precision(
        default_rtol=1e-4,  # a fifth of the standard error that the choice of samples aims at
        step_tolerance_factor=0.2,
        small_asymmetry=0.1,  # here the noise is about 1% of the asymmetry
        amplified_asymmetry=0.03,  # below it, too few signs would differ between the students
        stencil=(  # the cubic through f(±1) and f(±2)
            (1.0, 2 / 3, -1 / 6, -1 / 6),
            (-1.0, -2 / 3, -1 / 6, 1 / 6),
            (2.0, -1 / 12, 1 / 6, 1 / 12),
            (-2.0, 1 / 12, 1 / 6, -1 / 12),
        ),
        difference_steps=(1e-3, 0.03),  # the first is in `across`, a squared length: 0.03²
        forward_difference_step=2e-2,  # near the square root of the noise
        root_tolerance=1e-2,  # ten times the noise
        min_root_distance=0.05,  # 5 `root_tolerance`
        rest_tolerance=0.02,  # 2 `root_tolerance`
        min_bracket_width=3.2e-3,  # three times the noise
        horizons=(1e7,),  # only one, since each decade costs at least 15 sets of samples
    )

    def get_unsupported_reason(self) -> None:
        return None

    @property
    def seconds_per_evaluation(self) -> float:
        """A fit to timings on the reference CPU."""
        model, coordinate_count = self.model, count_coordinates(self.model)
        cluster_count = model.data.cluster_count
        bag_ns = (
            0.6 * model.K if cluster_count == 1 else cluster_count * coordinate_count
        ) * has_bags(model)
        pattern_ns = (1.3 + 0.15 * model.K) * coordinate_count + 0.7 * model.normal_count + bag_ns
        bag_count = cluster_count * count_bags_per_cluster(model, self.sample_count)
        return bag_count * model.L * 1e-9 * pattern_ns

    @property
    def part_count(self) -> int:
        return count_parts(count_bags_per_cluster(self.model, self.sample_count), self.model.L)

    @property
    def max_threads(self) -> int:
        return self.part_count

    @property
    def stage_part_count(self) -> int:
        """See `Averager.stage_part_count`."""
        return max(int(self.part_count * _STAGE_FRACTION), 1)

    @property
    def scratch_bytes(self) -> int:
        return 2048 * self.model.L * (count_coordinates(self.model) + self.model.K**2)

    @property
    def sampling_error(self) -> float:
        return 1 / math.sqrt(self.sample_count * self.model.L)

    @property
    def resolution(self) -> float:
        """A rule that reads R may take an angle from its cosine, which resolves θ² to 1e-15.

        Any other resolves θ itself to 1e-14, or ten times `MIN_WIDTH`.
        """
        return 1e-15 if "R" in self.bound.shape.reads else 1e-28

    @property
    def rule(self) -> RuleFunctionTable:
        return self.bound.get_function_table(
            "step", "bag", "known", "response", "eps_g", width=WIDE_LANES
        )

    def get_solver_options(self, rtol: float) -> SolverOptions:
        """Return options with long finite differences, so that many samples cross a threshold."""
        return SolverOptions(
            implicit_order=4, difference_distance=0.3 / rtol, max_attempts=20_000, is_sampled=True
        )

    def create_sampling_state(self, repeat: int) -> Arrays:
        plans = self._create_plans()
        return {
            "repeat": np.array([repeat], np.int64),
            "epoch": np.array([-1], np.int64),
            "width_ratios": plans.width_ratios,
            "known_coefficient": plans.known_coefficient,
            "plan_features": np.full((self.model.data.cluster_count, 4), np.nan),
            "orbit": plans.symmetries.orbit,
            "reflection": plans.symmetries.reflection,
        }

    def invalidate_plan(self, sampling_state: Arrays) -> None:
        sampling_state["plan_features"].fill(np.nan)  # the next step then makes a pilot run

    def get_noiseless_symmetries(self, sampling_state: Arrays) -> AxisSymmetries:
        declared = super().get_noiseless_symmetries(sampling_state).orbit
        orbit = declared if is_symmetric(self.model) else sampling_state["orbit"][0]
        return AxisSymmetries(orbit, sampling_state["reflection"][0])

    def _create_plans(self) -> SamplingPlan:
        """Return initial plans. Alignment does not reduce the noise of a bag's composition."""
        thresholds = find_field_thresholds(self.bound, "step", "bag")
        return create_sampling_plans(self.model, thresholds, use_alignment=not has_bags(self.model))

    @cached_property
    def _source(self) -> SampleSource:
        return create_sample_source(self.model, self.rule, self.sample_count, self.seed)

    @contextmanager
    def open_averager(
        self, sampling_state: Arrays, threads: int, cancellation: CancellationFlag
    ) -> Iterator[MonteCarloAverager]:
        model = self.model
        plans = self._create_plans()._replace(
            symmetries=AxisSymmetries(sampling_state["orbit"], sampling_state["reflection"]),
            width_ratios=sampling_state["width_ratios"],
            known_coefficient=sampling_state["known_coefficient"],
        )
        source = self._source._replace(cancellation=cancellation)
        repeat, epoch = int(sampling_state["repeat"][0]), sampling_state["epoch"]
        sums = Averages.zeros(model, source.rule, model.data.cluster_count, self.part_count)
        first_mean_index = model.K * model.data.is_centred
        with use_thread_team(min(threads, self.max_threads)) as team_size:
            batches = create_sample_batches(source, team_size)
            yield MonteCarloAverager(
                Sampler(source, repeat, epoch, plans, batches, sums, first_mean_index),
                known_output=create_formula_output(model, self.rule),
                plan_features=sampling_state["plan_features"],
                # The state's layout enforces a declared symmetry, at no cost.
                may_permute=not is_symmetric(model),
                part_count=self.part_count,
                stage_part_count=self.stage_part_count,
            )
