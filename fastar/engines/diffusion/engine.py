"""The table `[simulation]` with the method `diffusion`: its problem, its job and its engine."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.engines.diffusion.kernel import ReplicaRows, StepLimits, advance_replicas
from fastar.engines.diffusion.local_flow import LocalFlow, count_chart_coordinates, create_chart
from fastar.engines.diffusion.noise_covariance import BAGS_PER_CLUSTER, create_covariance_estimator
from fastar.engines.diffusion.noise_increment import NoiseIncrement
from fastar.engines.diffusion.propagator import Propagator
from fastar.engines.diffusion.replica_state import ReplicaState, build_initial_rows
from fastar.engines.diffusion.rosenbrock import RosenbrockStages
from fastar.engines.diffusion.step import DiffusionWorkspace
from fastar.engines.flow.averaging.base import specialize_kernel
from fastar.engines.flow.averaging.monte_carlo import MonteCarloAveraging
from fastar.engines.flow.averaging.selection import choose_averaging
from fastar.engines.flow.breakpoint_scan import BreakpointScanner
from fastar.engines.flow.equation import FlowEvaluation
from fastar.engines.flow.invariants import LinearInvariants
from fastar.engines.simulation.engine import SimulationEngine
from fastar.engines.simulation.experiment import Experiment
from fastar.engines.simulation.job import SimulationJob
from fastar.engines.simulation.kernel_config import KernelConfig
from fastar.engines.simulation.problem import Simulation, require_supported
from fastar.engines.status import FAILED, UNDECIDED
from fastar.errors import SpecError
from fastar.model.schedule import count_breakpoints, list_breakpoints
from fastar.model.state import Start, Students
from fastar.model.state.state import get_sphere_radii
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.memory import PerThread, copy_per_thread

_MAX_DIMENSION = 1024  # order parameters; the cost of a step is cubic in their number
_MAX_SAMPLE_COUNT = 2**20  # bags in one average of a sampled flow
# A step of length 1 in α represents N patterns, so it needs about N samples.
_MAX_SAMPLED_N = 10**6
_STEPS_PER_E_FOLD, _STEPS_PER_BREAKPOINT = 6, 5  # typical counts, for estimates and progress only
# A replica fails after this many steps: 250 times those of a typical run to α = 1e12. Outputs count
# as breakpoints.
_MAX_STEP_COUNT, _EXTRA_STEPS_PER_BREAKPOINT = 50_000, 100
# Relative to 1 + α, for a rule that reads α: the stages sample α at only four points. Tuned.
_MAX_TIME_DEPENDENT_STEP = 0.2


_MAX_JUMP_COUNT = 100_000  # discontinuities of a rule that reads α


class DiffusionSimulation(Simulation):
    """A simulation by the SDE approximation. Bag counts stay floats, so they have no limit."""

    engine: DiffusionEngine

    def _convert_bag_counts(self, bags: Floats, N: int) -> Floats:
        return bags

    def _choose_engine(self, method: str) -> DiffusionEngine:
        return require_supported(DiffusionEngine(self.experiment))

    def compile_kernels(self) -> None:
        self._check_start()
        averaging = self.engine.averaging
        purpose = self.method, averaging.name
        averaging.bound.prepare_once(purpose, lambda: self.create_job(range(0)).compile())
        super().compile_kernels()

    def _check_start(self) -> None:
        """Raise `SpecError` if the start satisfies an invariant that the rule conserves.

        Any step error would move the students off that boundary, and could then grow.
        """
        start, invariants = self.experiment.start, self.experiment.start.invariant_candidates
        for alpha in (0.0, self.alpha[-1]):
            if len(invariants):
                students = start.state.to_students(self.model)
                checker = LinearInvariants(self.engine.averaging.bound)
                invariants = checker.select_conserved(invariants, students, alpha)
        if len(invariants):
            raise SpecError(
                "simulation.method: the rule keeps the initial students identical, or in the "
                "teachers' span, and the diffusion cannot conserve that; change [start], or use "
                "'overlaps'"
            )

    def create_job(self, replicas: range) -> SimulationJob:
        return DiffusionJob(self.engine, replicas)


class DiffusionJob(SimulationJob):
    """A `SimulationJob` that explains failures of the SDE's steps."""

    _engine: DiffusionEngine

    def get_failure_message(self) -> str | None:
        engine, status = self._engine, self._records.status
        for replica in np.flatnonzero((status == FAILED) | (status == UNDECIDED)).tolist():
            replica_state = engine.create_replica_state(self._units.rows[replica])
            alpha = float(replica_state.scalars["alpha"][0])
            step_count = int(replica_state.scalars["step_count"][0])
            if status[replica] == UNDECIDED:
                return (
                    f"from α = {alpha:g}, the sampling error of {engine.averaging.sample_count:,} "
                    "samples is too large relative to the finite-N noise; decrease simulation.N "
                    "or simulation.end"
                )
            students = replica_state.state.to_students(engine.model)
            just_after = alpha * (1 + 1e-6) + 1e-6
            return engine.averaging.bound.find_rule_error(students, just_after) or (
                f"SDE integration failed at α = {alpha:g} after {step_count:,} steps: the step "
                "size is too small. Possible causes are noise in a direction without a restoring "
                "force, and a rule that returns NaN"
            )
        return super().get_failure_message()


class DiffusionEngine(SimulationEngine):
    """The SDE engine. It counts work in steps, where the other engines count bags."""

    name, replicas_per_unit, bags_per_batch = "diffusion", 1, 1

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        model, end = self.model, float(experiment.record_bags[-1]) * self.model.L / self.N
        self.averaging = choose_averaging(
            model, "auto", _MAX_SAMPLE_COUNT, experiment.seed, "theory"
        )
        self._end, self._dimension = end, count_chart_coordinates(model)
        breakpoint_count = sum(
            count_breakpoints(schedule, end) for schedule in model.schedules.values()
        )
        adaptive_step_count = (
            _STEPS_PER_E_FOLD * (4 + math.log1p(end)) + _STEPS_PER_BREAKPOINT * breakpoint_count
        )
        self._expected_step_count = int(
            math.hypot(adaptive_step_count, len(experiment.record_bags))
        )
        self.seconds_per_pattern = self._estimate_step_seconds() / model.L
        self.bytes_per_replica = 8 * (self._dimension + 8) ** 2

    @property
    def bag_count(self) -> int:
        return self._expected_step_count

    def _estimate_step_seconds(self) -> float:
        """Return the CPU time of one step, from a fit to timings on the reference CPU."""
        model = self.model
        size = self._dimension
        flow_seconds = self.averaging.seconds_per_evaluation
        if self.averaging.is_sampled:
            flow_seconds *= min(
                max(4 * self.N / _MAX_SAMPLE_COUNT, 1 / self.averaging.part_count), 1
            )
        cluster_count = model.data.cluster_count
        bag_seconds = (
            MonteCarloAveraging(model, BAGS_PER_CLUSTER, 0).seconds_per_evaluation * 2
            + 3e-8 * cluster_count * size**2
        )
        return (size + 7) * flow_seconds + bag_seconds + 6e-9 * size**3 + 1e-5

    def get_unsupported_reason(self) -> str | None:
        experiment, teacher_feature = self.experiment, self.model.teachers.weight_space_feature
        is_too_noisy = self.averaging.is_sampled and self.N > _MAX_SAMPLED_N
        reasons = {
            "±1 inputs need 'weights'": experiment.has_binary_inputs,
            "save_weights needs 'weights'": experiment.save_weights,
            f"{teacher_feature} needs 'weights'": teacher_feature,
            f"{self._dimension:,} order parameters, more than {_MAX_DIMENSION:,}, need "
            "'overlaps' or 'weights'": self._dimension > _MAX_DIMENSION,
            f"this model has no exact flow, and at N > {_MAX_SAMPLED_N:,} its sampling error "
            "is too large relative to the finite-N noise; it needs 'overlaps'": is_too_noisy,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def get_rule_functions(self) -> RuleFunctionTable:
        return self.averaging.rule

    @cached_property
    def step_limits(self) -> StepLimits:
        bound = self.averaging.bound
        breakpoints = _find_breakpoints(bound, self.experiment.start, self._end)
        max_step_count = _MAX_STEP_COUNT + _EXTRA_STEPS_PER_BREAKPOINT * (
            len(breakpoints) + len(self.experiment.record_bags)
        )
        return StepLimits(
            breakpoints, _MAX_TIME_DEPENDENT_STEP if bound.reads_alpha else math.inf, max_step_count
        )

    def build_kernel_call(self, *arguments: Any) -> tuple[Any, ...]:
        workspace: DiffusionWorkspace = arguments[-1].first
        compiled = specialize_kernel(advance_replicas, workspace.flow.averager)
        return compiled, self.step_limits, *arguments

    def create_units(self, config: KernelConfig, start: Students) -> ReplicaRows:
        return ReplicaRows(build_initial_rows(self.model, start))

    def create_replica_state(self, row: Floats | float = 0.0) -> ReplicaState:
        """Return a new `ReplicaState` that holds a copy of `row`."""
        replica_state = ReplicaState.zeros(self.model)
        replica_state.row[:] = row
        return replica_state

    def allocate_scratch(self, config: KernelConfig, units: ReplicaRows, threads: int) -> PerThread:
        model = self.model
        averaging = self.averaging
        rule = config.rule
        replica_state = self.create_replica_state()
        evaluation, start = FlowEvaluation.zeros(model, rule), self.experiment.start
        with averaging.open_averager(
            averaging.create_sampling_state(0), 1, config.cancellation
        ) as averager:
            flow = LocalFlow(
                rule,
                averager,
                config.cancellation,
                evaluation,
                create_chart(
                    model, replica_state.state, replica_state.scales, averaging.resolution
                ),
                replica_state.scalars,
                squared_radii=get_sphere_radii(model, start.Q),
                min_difference_step=averaging.precision.forward_difference_step,
            )
        workspace = DiffusionWorkspace(
            replica_state,
            flow,
            Propagator.zeros(self._dimension),
            RosenbrockStages.zeros(self._dimension, model.K),
            create_covariance_estimator(
                averaging.bound, evaluation.block_averages, replica_state.width_ratios, config
            ),
            NoiseIncrement.zeros(self._dimension),
        )
        return copy_per_thread(threads, workspace)


def _find_breakpoints(bound: BoundRule, start: Start, end: float) -> Floats:
    """Return the first α after each jump of the flow up to `end`, followed by inf."""
    model, jumps = bound.model, [0.0]
    if bound.reads_alpha:
        scanner = BreakpointScanner(bound, start.state.to_students(model), end)
        while jumps[-1] < end:
            jumps.append(math.nextafter(scanner.find_next_breakpoint(jumps[-1]), math.inf))
            if len(jumps) > _MAX_JUMP_COUNT:
                raise SpecError(
                    f"simulation.end: the rule has over {_MAX_JUMP_COUNT:,} discontinuities before "
                    f"α = {jumps[-1]:g}, and a diffusion step must end at each; decrease it"
                )
    return list_breakpoints(model.schedules.values(), end, [*jumps, math.inf])
