"""The objective, ε_g or an observable at the end of a trajectory, and its derivatives."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastar.analysis.base import ADVANCE_SECONDS, Journal
from fastar.analysis.coordinates import Coordinates, flatten_state
from fastar.analysis.jacobian import ParameterStencil, StateStencil, StepSizes
from fastar.analysis.optimum.controls import ControlSpace
from fastar.analysis.optimum.linearization import (
    STAGE_COUNT,
    LqrFeedback,
    TrajectoryLinearization,
    build_mesh,
    compose_transfer,
    compute_lqr_gains,
    compute_nodes,
    compute_transfer_matrices,
)
from fastar.compiler import BoundRule
from fastar.engines.flow.averaging.base import Averaging
from fastar.engines.flow.observables import compute_observable_error_bound, measure_observable
from fastar.engines.flow.rates import RateEvaluator
from fastar.engines.flow.trajectory import Trajectory
from fastar.engines.measurement.exact_error import has_exact_error
from fastar.engines.status import FAILED, OK
from fastar.errors import RuleError
from fastar.model.schedule import get_alpha_before, list_breakpoints
from fastar.model.state import Start, State
from fastar.model.state.symmetry import build_state_layout
from fastar.numerics.arrays import Floats, Integers

_BOUNDARY_STEP_RATIO = 1 / 40  # of a finite difference's step at the boundary to its step elsewhere
_STEP_TIME_CAPACITY = 2**20
_MAX_CHUNK_SIZE = 2**21  # array entries held at once, of linear systems or stencil points


class SearchTolerances(NamedTuple):
    """The accuracy of an optimisation. All fields but `stride` are relative."""

    rtol: float
    stride: int  # solver steps per interval of the adjoint's mesh
    state_step: float  # of a finite difference in the state
    value_step: float  # of a finite difference in a value
    min_value_fraction: float  # of the typical size; a smaller value gets the step of that size
    min_improvement: float  # of the cost, to justify another round of the optimiser
    scalar_tolerance: float  # of the search for a single constant


FINE_TOLERANCES = SearchTolerances(
    rtol=1e-8,
    stride=6,
    state_step=1e-5,
    value_step=1e-4,
    min_value_fraction=1e-2,
    min_improvement=1e-6,
    scalar_tolerance=1e-7,
)
FAST_TOLERANCES = FINE_TOLERANCES._replace(rtol=1e-5, stride=2)
COARSE_TOLERANCES = FAST_TOLERANCES._replace(rtol=1e-4, min_improvement=1e-2)
SAMPLED_TOLERANCES = SearchTolerances(
    rtol=1e-4,
    stride=3,
    state_step=0.03,
    value_step=0.03,
    min_value_fraction=0.1,
    min_improvement=1e-3,
    scalar_tolerance=3e-3,
)


class ObjectiveDefinition(NamedTuple):
    """The quantity `name` at `alpha`, on the trajectory from `start`."""

    averaging: Averaging
    start: Start
    alpha: float
    name: str  # "eps_g", or an observable's

    def get_bound_rule(self, averaging: Averaging) -> BoundRule:
        """Return the bound rule of `averaging` whose error function is the quantity."""
        return averaging.bound.observables.get(self.name, averaging.bound)

    @property
    def is_sampled(self) -> bool:
        """Whether the flow or the quantity is a Monte Carlo estimate."""
        return self.averaging.is_sampled or not has_exact_error(
            self.get_bound_rule(self.averaging).model
        )


class Candidate(NamedTuple):
    """Values to evaluate: `nominal[parameter, piece]`, corrected by `feedback` if there is any."""

    nominal: Floats
    feedback: LqrFeedback | None = None


class _Sensitivities(NamedTuple):
    """The linearisation of a trajectory, and the corrected `values` that it used."""

    values: Floats
    coordinates: Coordinates
    states: State  # at the start of each piece, and at the end
    linearization: TrajectoryLinearization
    direct: Floats  # see `TrajectoryLinearization.compute_derivatives`


class Objective:
    """Evaluates candidates. `typical_sizes[parameter, 1]` is always a scale for the values.

    A sampled flow uses a repeat index that no result uses, so the result's samples are independent.
    """

    def __init__(
        self,
        definition: ObjectiveDefinition,
        controls: ControlSpace,
        exact_tolerances: SearchTolerances,
        journal: Journal,
    ) -> None:
        """`exact_tolerances` apply to whatever is not sampled."""
        self.definition, self.controls, self.journal = definition, controls, journal
        self._flow_tolerances = (
            SAMPLED_TOLERANCES if definition.averaging.is_sampled else exact_tolerances
        )
        self.tolerances = SAMPLED_TOLERANCES if definition.is_sampled else exact_tolerances
        self._repeat, self._end = definition.averaging.repeat_count, np.array([definition.alpha])
        self._cached: tuple[Candidate, Trajectory, Floats] | None = None

    def compute_value(self, candidate: Candidate) -> Floats:
        """Return the objective, its error bound and the corrected values, as one flat array.

        The objective is inf if the trajectory ends early.
        """
        trajectory, values = self._integrate_cached(candidate)
        if trajectory.status != OK:
            return np.array([math.inf, 0.0, *values.flat])
        averaging, students = trajectory.averaging, trajectory.get_students(slice(1))
        bound = self.definition.get_bound_rule(averaging)
        (value,), _ = measure_observable(
            averaging, students, self._end, self._repeat, bound, self.journal.cancellation
        )
        if not math.isfinite(value):
            cause = bound.explain_failure(students.select(0), self.definition.alpha)
            raise RuleError(f"at {self.controls.format_values(values)}: {cause}")
        if bound is averaging.bound:
            return np.array([value, trajectory.error_bounds[0], *values.flat])
        (roundoff,) = compute_observable_error_bound(averaging, students, self._end, bound)
        return np.array([value, roundoff, *values.flat])

    def compute_derivatives(self, candidate: Candidate, typical_sizes: Floats) -> Floats:
        """Return `TrajectoryLinearization.compute_derivatives` by the nominal values, or NaN.

        The cost is almost independent of the number of pieces.
        """
        if not (sensitivities := self._linearize(candidate, typical_sizes)):
            return np.full((3, *candidate.nominal.shape), np.nan)
        jacobian = np.zeros((*candidate.nominal.shape, sensitivities.coordinates.size))
        is_free = True
        if candidate.feedback:
            flat_states = flatten_state(sensitivities.states)[:-1]
            is_free = ~self.controls.is_on_bound(sensitivities.values) | (
                sensitivities.values == candidate.nominal
            )
            jacobian = (
                candidate.feedback.compute_jacobian(flat_states)
                @ sensitivities.coordinates.matrix.T
            )
            jacobian *= ~self.controls.is_on_bound(sensitivities.values)[..., None]
        derivatives = sensitivities.linearization.compute_derivatives(
            sensitivities.direct, jacobian.swapaxes(0, 1)
        )
        derivatives[0] *= is_free
        return derivatives

    def design_feedback(self, candidate: Candidate, typical_sizes: Floats) -> Floats:
        """Return the corrected values and a flat `LqrFeedback` that tracks their trajectory.

        Return an empty array if the trajectory ends early.
        """
        if not (sensitivities := self._linearize(candidate, typical_sizes)):
            return np.zeros(0)
        values = sensitivities.values
        coordinates = sensitivities.coordinates
        scales = _compute_state_scales(sensitivities.states)
        value_scales = np.maximum(
            np.abs(values), self._flow_tolerances.min_value_fraction**2 * typical_sizes
        ) * ~self.controls.is_on_bound(values)
        gains = (
            compute_lqr_gains(
                sensitivities.linearization, coordinates.project(*scales), value_scales
            )
            @ coordinates.matrix
        )
        reference = flatten_state(sensitivities.states)[:-1]
        flat_scales = flatten_state(scales)[:-1]
        return np.concatenate(
            [values, reference, flat_scales, gains.swapaxes(0, 1) * flat_scales], axis=None
        )

    def _linearize(self, candidate: Candidate, typical_sizes: Floats) -> _Sensitivities | None:
        """Integrate again with outputs at the mesh nodes; return the sensitivities, or None."""
        cached_trajectory, _ = self._integrate_cached(candidate)
        start = self.definition.start
        controls = self.controls
        # A rule that reads α may jump at the end of any step.
        stride = (
            1 if cached_trajectory.averaging.bound.reads_alpha else self._flow_tolerances.stride
        )
        alpha, dalpha = compute_nodes(
            ends := build_mesh(self._breakpoints, cached_trajectory.step_times, stride)
        )
        trajectory, values = self._integrate(candidate, cached_trajectory.averaging, alpha.ravel())
        if trajectory.status != OK:
            return None
        averaging, model = trajectory.averaging, trajectory.averaging.model
        states = State.from_students(trajectory.get_students(slice(None)), model)
        # Evaluate an interval's last node just before its end, which may be a breakpoint.
        alpha = np.minimum(alpha, [[get_alpha_before(end)] for end in ends[1:].tolist()])
        steps = self._flow_tolerances.value_step * np.maximum(
            np.abs(values), self._flow_tolerances.min_value_fraction * typical_sizes
        )
        stencil = ParameterStencil(values, steps, controls.low, controls.high)
        averagings = [self._create_averaging(point) for point in stencil.points]
        node_indices = np.arange(alpha.size)
        rates = [
            self._compute_rates(each, states, alpha.ravel(), node_indices) for each in averagings
        ]
        is_dynamic = (states.variables != start.state.variables).any(axis=0)
        variable_rates = np.reshape(
            [each.variables for each in rates], (len(values), 3, *states.variables.shape)
        )
        is_dynamic |= np.ptp(variable_rates, axis=1).any(axis=(0, 1))
        coordinates = Coordinates.from_layout(build_state_layout(model, start), is_dynamic)
        pieces = controls.at.searchsorted(alpha[:, 1]) - 1
        projected = np.array([coordinates.project(*each) for each in rates])
        forcing = np.nan_to_num(stencil.differentiate(projected, pieces.repeat(STAGE_COUNT)))
        maps = self._compute_maps(
            averaging, coordinates, states, alpha, dalpha, pieces, np.concatenate(forcing, axis=-1)
        )
        transition, control, curvature = np.split(maps, [coordinates.size, -len(values)], axis=-1)
        final_state, scales = states.select([-1]), _compute_variable_scales(states.variables)[-1:]
        final_stencil = self._build_stencil(
            coordinates, final_state, scales, self.tolerances.state_step
        )
        measured = self._measure_objective(averaging, final_stencil.points)
        final_adjoint = final_stencil.differentiate(measured, nan_as_zero=True).ravel()
        measured = np.array([self._measure_objective(each, final_state) for each in averagings])
        direct = stencil.differentiate(measured[..., None], pieces[-1:])[:, 0, 0]
        boundary_states = states.select(
            STAGE_COUNT * np.append(ends.searchsorted(controls.at), len(alpha)) - 1
        )
        for part, initial in zip(boundary_states, start.state, strict=True):
            part[0] = initial
        linearization = TrajectoryLinearization(transition, control, curvature, final_adjoint)
        return _Sensitivities(values, coordinates, boundary_states, linearization, direct)

    def _compute_maps(
        self,
        averaging: Averaging,
        coordinates: Coordinates,
        states: State,
        alpha: Floats,
        dalpha: Floats,
        pieces: Integers,
        forcing: Floats,
    ) -> Floats:
        """Return each piece's transfer matrix, from `forcing[node, coordinate, term]`.

        `alpha` and `dalpha` come from `compute_nodes`, and `pieces` has each interval's piece
        index.
        """
        n, variable_scales = coordinates.size, _compute_variable_scales(states.variables)
        maps = np.tile(np.eye(n, n + forcing.shape[-1]), (len(self.controls.at), 1, 1))
        row_size = max(STAGE_COUNT * n, 2 * coordinates.matrix.shape[1])
        chunk = max(_MAX_CHUNK_SIZE // (STAGE_COUNT * n * row_size), 1)
        for first in range(0, len(alpha), chunk):
            dt = dalpha[first : first + chunk, :, None, None]
            indices = STAGE_COUNT * first + np.arange(dt.size)
            stencil = self._build_stencil(
                coordinates,
                states.select(indices),
                variable_scales[indices],
                self._flow_tolerances.state_step,
            )
            epochs = indices.repeat(2 * n)
            rates = self._compute_rates(averaging, stencil.points, alpha.flat[epochs], epochs)
            A = stencil.differentiate(coordinates.project(*rates), nan_as_zero=True)
            A, b = (dt * a.reshape(len(dt), STAGE_COUNT, n, -1) for a in (A, forcing[indices]))
            scales = stencil.steps[::STAGE_COUNT]
            for piece, transfer in zip(
                pieces[first:], compute_transfer_matrices(A, b, scales), strict=False
            ):
                compose_transfer(maps[piece], transfer)
        return maps

    def _build_stencil(
        self, coordinates: Coordinates, states: State, variable_scales: Floats, state_step: float
    ) -> StateStencil:
        sizes = StepSizes(_BOUNDARY_STEP_RATIO * state_step, state_step)
        resolution = self.definition.averaging.resolution
        return StateStencil(coordinates, states, variable_scales, sizes, resolution)

    def _compute_rates(
        self, averaging: Averaging, states: State, alpha: Floats, epochs: Integers
    ) -> State:
        rates = RateEvaluator(
            averaging, self._repeat, self.journal.threads, self.journal.cancellation
        )
        return rates.evaluate_states(states, alpha, epochs)

    def _measure_objective(self, averaging: Averaging, states: State) -> Floats:
        students = states.to_students(averaging.model)
        bound = self.definition.get_bound_rule(averaging)
        return measure_observable(
            averaging, students, self._end, self._repeat, bound, self.journal.cancellation
        )[0]

    def _integrate_cached(self, candidate: Candidate) -> tuple[Trajectory, Floats]:
        """Return `_integrate` to the end, cached since derivatives usually follow the value."""
        if not (self._cached and self._cached[0] is candidate):
            averaging = self._create_averaging(candidate.nominal)
            trajectory, values = self._integrate(
                candidate, averaging, self._end, _STEP_TIME_CAPACITY
            )
            if trajectory.status == FAILED and (rule_error := trajectory.find_rule_error()):
                raise RuleError(f"at {self.controls.format_values(values)}: {rule_error}")
            self._cached = candidate, trajectory, values
        return self._cached[1:]

    def _create_averaging(self, values: Floats) -> Averaging:
        base = self.definition.averaging
        return base.replace_model(self.controls.apply_values(base.model, values))

    def _integrate(
        self, candidate: Candidate, averaging: Averaging, alpha: Floats, step_time_capacity: int = 0
    ) -> tuple[Trajectory, Floats]:
        """Return the trajectory with outputs at `alpha`, and the values after feedback.

        `averaging` must be that of the nominal values.
        """
        start, controls, values = self.definition.start, self.controls, candidate.nominal.copy()
        rtol = self._flow_tolerances.rtol
        trajectory = Trajectory(
            averaging,
            start,
            alpha,
            rtol,
            self._repeat,
            needs_eps_g=False,
            step_time_capacity=step_time_capacity,
            cancellation=self.journal.cancellation,
        )
        piece = 1
        while trajectory.is_running:
            trajectory.advance(ADVANCE_SECONDS, self.journal.threads)
            if (
                candidate.feedback
                and piece < len(controls.at)
                and trajectory.has_reached(controls.at[piece])
            ):
                flat_state = flatten_state(
                    State.from_students(trajectory.get_current_students(), averaging.model)
                )
                values[:, piece] += np.nan_to_num(
                    candidate.feedback.compute_correction(piece, flat_state)
                )
                values, piece = values.clip(controls.low, controls.high), piece + 1
                trajectory.switch_averaging(self._create_averaging(values))
        return trajectory, values

    @cached_property
    def _breakpoints(self) -> Floats:
        """The breakpoints of the pieces and of the model's own schedules, and both ends."""
        schedules = self.definition.averaging.model.schedules.values()
        breakpoints = list_breakpoints(schedules, self.definition.alpha, self.controls.at)
        return np.unique(np.minimum(breakpoints, self.definition.alpha))


def _compute_variable_scales(variables: Floats) -> Floats:
    """Return a scale for each of `variables[state, entry]`, along one trajectory.

    An entry that keeps its sign, as a rate does, is its own scale, so that no step crosses 0.
    """
    sizes = np.abs(variables)
    largest = np.where(sizes.any(axis=0), sizes.max(axis=0), 1.0)
    return np.where((variables * variables[0] > 0).all(axis=0), sizes, largest)


def _compute_state_scales(states: State) -> State:
    """Return a scale for each entry: the student's length in `along`, its width in `across`."""
    along, across, variables = states
    squared_widths = across.diagonal(axis1=-2, axis2=-1)
    lengths = np.sqrt(np.square(along).sum(axis=-1) + squared_widths)[..., None] + 1e-50
    widths = np.sqrt(squared_widths)[..., None] + 1e-8 * lengths
    return State(lengths + 0 * along, widths * widths.mT, _compute_variable_scales(variables))
