"""How the solver's vector y describes the students of one trajectory, and which y are feasible."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastar.compiler.kernel_interface import RuleFunctionTable
from fastar.compiler.tiles import ABSENT
from fastar.engines.field_distribution import FieldDistributions, create_distributions
from fastar.engines.flow.averaging.base import Averaging, Stencil
from fastar.engines.sampling.antithetic import AxisSymmetries
from fastar.model.state import Start, State, Students
from fastar.model.state.coordinates import pad_teachers, select_students
from fastar.model.state.packing import (
    NO_BASE,
    SCALE_INDEX,
    StateLayout,
    get_packed_entry,
    pack_state,
    unpack_state,
)
from fastar.model.state.state import (
    get_sphere_radii,
    project_to_sphere,
    squared_length,
    try_factorize_overlaps,
)
from fastar.model.state.symmetry import build_state_layout
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import kernel, routine
from fastar.problem import Arrays
from fastar.toolkit import overlap

# A quantity that has decayed below this fraction of its former size gets an absolute tolerance.
DECAYED_FRACTION = 1e-3
# An initial overlap below this fraction of the students' length is tracked to relative precision.
_SMALL_OVERLAP = 0.005
# An initial asymmetry this far above `Precision.small_asymmetry` never needs to be amplified.
_LARGE_ASYMMETRY_RATIO = 1e3
_ROUNDOFF = 1e-14  # relative, of a short sum of products


class FlowTolerances(NamedTuple):
    relative: float  # of one step
    resolution: float  # the averages do not resolve squared angles below this
    variable_floor: float  # the fraction of a variable's recent size that is its absolute tolerance
    asymmetry: float  # the absolute tolerance of an overlap asymmetry
    small_asymmetry: float  # see `Precision`
    amplified_asymmetry: float
    stencil: Stencil
    needs_eps_g: bool  # whether the solution ends where roundoff dominates ε_g


# What the flow decides before each step, and then holds through it.
_STEP_SETTINGS = np.dtype(
    (
        np.record,
        [
            ("invariant_count", "i8"),  # the rows of `StateSpace.invariants` that hold
            ("is_stiff", "i8"),
            ("is_infeasible", "i8"),  # whether the guard refused the last state that was tried
            ("non_finite_alpha", "f8"),  # just past the last α at which a rate was not finite
            ("tracks_length", "i8"),  # whether s follows the students' length
            ("amplifies_asymmetry", "i8"),
            ("stage_parts", "i8"),  # the parts of an average in each stage but a step's first
            ("total_parts", "i8"),  # in all the steps so far
            ("is_asymmetry_floored", "i8"),  # see `asymmetry_floor`
            ("next_floor_alpha", "f8"),  # from which the floor may be applied again
            ("start_alpha", "f8"),  # of the step
            ("decayed_asymmetry", "f8"),  # an absolute tolerance for the rest of the run
            ("scales_alpha", "f8"),  # at which `StateSpace.variable_scales` was updated
            ("Q", "f8"),  # of the longest student
            ("across_roundoff", "f8"),  # in units of that Q
            ("eps_g_roundoff", "f8"),
            ("guard_slack", "f8"),  # by how much, relative to `across`, a state may be infeasible
        ],
    )
)


class StateSpace(NamedTuple):
    rule: RuleFunctionTable  # for its ε_g, and what the flow equation reads of the model
    layout: StateLayout
    teachers: Floats  # those that the rule sees and the true ones, each once
    true_teachers: Floats
    shares: Floats  # of the inputs, in each block
    radii: Floats  # each student's Q on the sphere; else empty
    variable_scales: Floats  # the recent size of each variable
    invariants: Floats  # orthonormal rows c, for which the rule never moves Σ c_k J_k
    invariant_J: Floats  # a J that satisfies them, with NaN for coordinates that may move
    small_overlaps: Floats  # for each component of y that starts as one, its size; else 0
    noiseless: AxisSymmetries  # see `Averaging.noiseless`
    tolerances: FlowTolerances
    min_Q: float  # students that shrink below this have vanished
    settings: Any  # one record
    # Scratch:
    state: State
    students: Students
    other_students: Students
    distributions: FieldDistributions  # with the true teachers
    distribution_J: Floats  # a copy of the students in them
    student_factors: Floats


def get_decayed_asymmetry(asymmetry: float) -> float:
    """Return the level from which an autonomous flow does not bring this `asymmetry` back."""
    return min(1e-9 * asymmetry, 1e-12)


def create_state_space(
    averaging: Averaging, draws: Arrays, start: Start, rtol: float, needs_eps_g: bool
) -> StateSpace:
    """Return the space of a trajectory from `start`. `draws` are those of its repeat."""
    model, layout, along = (
        averaging.model,
        build_state_layout(averaging.model, start),
        start.state.along,
    )
    Q, T = float(start.Q.max()), float(model.teachers.T.max())
    length, rule, invariant_J = math.sqrt(Q or T), averaging.rule, Students.zeros(model).J
    is_stretched = model.has_decay or model.sphere or model.has_drift or rule.rows.dJ != ABSENT
    may_move = (
        is_stretched
        and np.abs(start.invariant_candidates @ along).max(initial=0) > _ROUNDOFF * length
    )
    invariant_J[..., : along.shape[-1]] = np.nan if may_move else along
    sizes = np.abs(pack_state(layout, start.state)) / length
    # A sampled rate is too noisy to track a small overlap by.
    is_small = sizes < _SMALL_OVERLAP * (not averaging.is_sampled)
    seen, true = (
        pad_teachers(model.teachers.observed_vectors, model),
        pad_teachers(model.teachers.true_vectors, model),
    )
    asymmetry = float(np.ptp(along, axis=-1).max()) / length
    return StateSpace(
        rule=rule,
        layout=layout,
        teachers=seen if np.array_equal(seen, true) else np.vstack([seen, true]),
        true_teachers=true,
        shares=model.data.shares,
        radii=get_sphere_radii(model, start.Q),
        variable_scales=np.zeros(model.variable_count),
        invariants=np.zeros((model.K, model.K)),
        invariant_J=invariant_J,
        small_overlaps=sizes
        * (is_small & (layout.scale_power == 1) & (layout.base_index == NO_BASE)),
        noiseless=averaging.get_noiseless_symmetries(draws),
        tolerances=_choose_tolerances(averaging, rtol, asymmetry, needs_eps_g),
        min_Q=max(1e-60 * min(Q or T, T), 1e-190),  # Q^(3/2) must not underflow
        settings=np.zeros(1, _STEP_SETTINGS),
        state=State.zeros(model),
        students=Students.zeros(model),
        other_students=Students.zeros(model),
        distributions=create_distributions(model, rule, model.teachers.true_vectors),
        distribution_J=np.zeros((model.data.cluster_count, *invariant_J.shape[1:])),
        student_factors=np.zeros(model.K),
    )


def _choose_tolerances(
    averaging: Averaging, rtol: float, asymmetry: float, needs_eps_g: bool
) -> FlowTolerances:
    """Return the tolerances for a start whose overlaps differ by `asymmetry` of its length."""
    precision = averaging.precision
    negligible, small = 0.01 * averaging.sampling_error * asymmetry, precision.small_asymmetry
    if averaging.bound.is_autonomous:
        negligible = max(negligible, get_decayed_asymmetry(asymmetry))
        small *= asymmetry < _LARGE_ASYMMETRY_RATIO * small
    return FlowTolerances(
        relative=rtol * precision.step_tolerance_factor,
        resolution=averaging.resolution,
        variable_floor=1.0 if averaging.is_sampled else DECAYED_FRACTION,
        asymmetry=negligible,
        small_asymmetry=small,
        amplified_asymmetry=precision.amplified_asymmetry,
        stencil=precision.stencil,
        needs_eps_g=needs_eps_g,
    )


@routine
def decode_state(space: StateSpace, y: Floats, state: State) -> None:
    """Set `state` from `y`, projected onto the invariants and the sphere."""
    unpack_state(space.layout, y, state)
    if space.settings[0].invariant_count:
        project_out_invariants(space, state.across, True)
    project_to_sphere(state, space.radii)


@routine
def factorize_state(
    space: StateSpace, state: State, students: Students, relative: float, absolute: float
) -> bool:
    """Do `try_factorize_overlaps`, and impose the invariants on `students` to the last digit."""
    is_feasible, J = try_factorize_overlaps(state, students, relative, absolute), students.J
    for row in range(space.settings[0].invariant_count):
        c = space.invariants[row]
        for b in range(len(J)):
            for column in range(J.shape[2]):
                _set_component(c, J[b, :, column], overlap(c, space.invariant_J[b, :, column]))
    return is_feasible


@routine
def decode_students(space: StateSpace, y: Floats, state: State, students: Students) -> bool:
    """Set `state` and `students` from `y`. Return whether any vectors have such overlaps.

    This is the negative-Q guard. It allows for ten times the roundoff of `across`.
    """
    settings = space.settings[0]
    decode_state(space, y, state)
    roundoff = 10 * (space.tolerances.resolution + settings.across_roundoff) * settings.Q
    return factorize_state(space, state, students, settings.guard_slack, roundoff)


def decode_outputs(space: StateSpace, ys: Floats) -> Students:
    """Return the students of each row of `ys`."""
    students = Students(*(np.empty((len(ys), *part.shape)) for part in space.students))
    _decode_outputs(space, ys, students)
    return students


@kernel
def _decode_outputs(space: StateSpace, ys: Floats, students: Students) -> None:
    for i in range(len(ys)):
        decode_state(space, ys[i], space.state)
        # Outputs are interpolated, so they may lie further outside than the guard allows.
        factorize_state(space, space.state, select_students(students, i), 0.1, 0.0)


@routine
def project_out_invariants(space: StateSpace, matrices: Floats, is_square: bool) -> None:
    """Project the invariants out of the row index of `matrices`, and the column if `is_square`."""
    for row in range(space.settings[0].invariant_count):
        c = space.invariants[row]
        for matrix in matrices:
            for column in range(matrix.shape[1]):
                _set_component(c, matrix[:, column], 0.0)
            for k in range(len(c) if is_square else 0):
                _set_component(c, matrix[k], 0.0)


@routine
def _set_component(c: Floats, vector: Floats, value: float) -> None:
    """Set the component of `vector` along the unit vector `c` to `value`, unless that is NaN."""
    old = overlap(c, vector)
    for k in range(0 if math.isnan(value) else len(c)):
        vector[k] = vector[k] - c[k] * old + c[k] * value


@routine
def project_to_domain(space: StateSpace, y: Floats) -> bool:
    """Move `y` to a feasible state, and return whether it changed.

    The guard lets a step end just outside the domain, which must not accumulate. `space.state`
    must be what `decode_students` has made of `y`.
    """
    settings, scale, has_changed = space.settings[0], math.exp(y[SCALE_INDEX]), False
    if len(space.radii):
        has_changed = _restore_radii(space, y)
    for b, across in enumerate(space.state.across):
        largest = 0.0
        for k in range(len(across)):
            largest = max(largest, across[k, k])
        # An `across` below the resolution is roundoff, which would make long steps fail.
        resolution = space.tolerances.resolution * settings.Q * space.shares[b]
        is_zero = settings.is_stiff and largest < resolution
        for k in range(len(across)):
            for j in range(k + 1):
                index = space.layout.across[b, k, j]
                excess = across[k, k] - scale**2 * y[index]
                if (j == k and excess > _ROUNDOFF * across[k, k]) or (is_zero and y[index] != 0):
                    y[index], has_changed = 0.0 if is_zero else across[k, k] / scale / scale, True
    return has_changed


@routine
def _restore_radii(space: StateSpace, y: Floats) -> bool:
    """Rescale the students in `y` if a length is off by 0.1 tolerances. Return whether it was."""
    layout, factors, has_changed = space.layout, space.student_factors, False
    unpack_state(layout, y, space.state)
    for k, radius in enumerate(space.radii):
        factors[k] = math.sqrt(radius / squared_length(space.state, k))
        has_changed |= abs(factors[k] - 1) > 0.1 * space.tolerances.relative
    for i in range(len(y) if has_changed else 0):
        for k in layout.student_indices[i, : layout.scale_power[i]]:
            y[i] *= factors[k]
    decode_students(space, y, space.state, space.students)
    return has_changed


@routine
def remove_radial_part(space: StateSpace, y: Floats, change: Floats) -> None:
    """Remove from a `change` of `y` the part that the projection onto the sphere would undo."""
    layout, factors = space.layout, space.student_factors
    for k, radius in enumerate(space.radii):
        growth = 0.0
        for b in range(len(layout.along)):
            growth += change[layout.across[b, k, k]]
            for index in layout.along[b, k]:
                growth += (
                    2 * get_packed_entry(layout, y, index) * get_packed_entry(layout, change, index)
                )
        factors[k] = growth * math.exp(2 * y[SCALE_INDEX]) / (2 * radius)
    for i in range(len(y) if len(space.radii) else 0):
        for k in layout.student_indices[i, : layout.scale_power[i]]:
            change[i] -= factors[k] * y[i]


@routine
def update_variable_scales(space: StateSpace, alpha: float) -> None:
    """Raise each scale to its variable in `space.state`, after letting it decay as α⁻²."""
    settings = space.settings[0]
    decay, settings.scales_alpha = ((1 + settings.scales_alpha) / (1 + alpha)) ** 2, alpha
    for i, value in enumerate(space.state.variables):
        space.variable_scales[i] = max(abs(value), decay * space.variable_scales[i])
