"""The error norm of the flow. Each function returns a change in units of its tolerance."""

import math

from fastar.engines.field_distribution import update_nonzero_distributions
from fastar.engines.flow.error_bound import STATE_PRECISION
from fastar.engines.flow.state_space import DECAYED_FRACTION, StateSpace, decode_students
from fastar.engines.measurement.exact_error import average_cluster_errors, has_error_function
from fastar.engines.sampling.antithetic import REFLECTED_ALONG
from fastar.model.state import Students
from fastar.model.state.packing import NO_BASE, SCALE_INDEX, compute_max_asymmetry
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.memory import copy_array
from fastar.toolkit import angle, length, overlap

# A difference between overlaps has a relative tolerance only if it is nonzero and free of sampling
# noise. Otherwise it counts as at least this large.
_MIN_NOISY_DIFFERENCE = 0.1
# The tolerance of s itself. Two states that have both overflowed or vanished differ only in that.
_SCALE_TOLERANCE = 0.1


@routine
def compute_flow_distance(space: StateSpace, y: Floats, other: Floats) -> float:
    """Return the largest relative change from `y` to `other` of the quantities that decide a curve.

    These are ε_g, the variables, and in each cluster the lengths, the angles and the differences
    from which specialisation grows. A norm on Q and R would say nothing of an ε_g that lies in
    their eighth digit. The result is inf if either state is infeasible.
    """
    tolerances = space.tolerances
    if not _enter_state(space, y, space.students):
        return math.inf
    before, eps_g = space.distribution_J, _compute_eps_g(space)
    copy_array(space.distributions.J, before)
    if not _enter_state(space, other, space.other_students):
        return math.inf
    after, is_standard_normal = space.distributions.J, space.distributions.inputs.is_standard_normal
    largest = abs(y[SCALE_INDEX] - other[SCALE_INDEX]) / _SCALE_TOLERANCE
    largest = max(largest, _compare_small_overlaps(space, y, other))
    for c in range(len(before)):
        teachers = space.teachers if is_standard_normal else space.distributions.B[c]
        largest = max(largest, _compare_lengths_and_angles(space, before[c], after[c], teachers))
        largest = max(largest, _compare_specialisation(space, before[c], after[c]))
    for b in range(0 if is_standard_normal else len(space.shares)):
        largest = max(largest, _compare_block(space, b))
    for i, scale in enumerate(space.variable_scales):
        old, new = space.students.variables[i], space.other_students.variables[i]
        size = max(abs(old), abs(new), tolerances.variable_floor * scale)
        allowed = (tolerances.relative + STATE_PRECISION) * size + 1e-300
        largest = max(largest, abs(new - old) / allowed)
    allowed = tolerances.relative * abs(eps_g) + space.settings[0].eps_g_roundoff + 1e-300
    return max(largest, abs(_compute_eps_g(space) - eps_g) / allowed)


@routine
def _enter_state(space: StateSpace, y: Floats, students: Students) -> bool:
    """Set `students` and `space.distributions` from `y`, and return whether it is feasible."""
    if not decode_students(space, y, space.state, students):
        return False
    update_nonzero_distributions(
        space.rule, space.distributions, students, space.settings[0].scales_alpha
    )
    return True


@routine
def _compute_eps_g(space: StateSpace) -> float:
    """Return the ε_g of `space.distributions`, or 0 if it has no formula."""
    return (
        average_cluster_errors(space.rule, space.distributions)
        if has_error_function(space.rule)
        else 0.0
    )


@inline
def _compare_block(space: StateSpace, block: int) -> float:
    """Return the change of the overlaps within one `block`, which the fields may hardly show."""
    J, other_J = space.students.J[block], space.other_students.J[block]
    Q, largest = space.settings[0].Q * space.shares[block], 0.0
    for k in range(len(J)):
        Q = max(Q, overlap(J[k], J[k]))
    for k in range(len(J)):
        for c in range(J.shape[1] - len(J)):
            largest = max(largest, abs(other_J[k, c] - J[k, c]) * math.sqrt(Q))
        for j in range(k + 1):
            largest = max(largest, abs(overlap(other_J[k], other_J[j]) - overlap(J[k], J[j])) / 2)
    return largest / ((space.tolerances.relative + STATE_PRECISION) * Q)


@routine
def _compare_lengths_and_angles(
    space: StateSpace, J: Floats, other_J: Floats, teachers: Floats
) -> float:
    """Return the change of the students' lengths, and of their angles to all other vectors."""
    unresolved_Q = space.tolerances.resolution * _get_max_length(J) ** 2 + space.min_Q
    largest = 0.0
    for k in range(len(J)):
        size = length(J[k])
        allowed = space.tolerances.relative + STATE_PRECISION + unresolved_Q / size**2
        largest = max(largest, abs(length(other_J[k]) / size - 1) / allowed)
        for j in range(k):
            outside = min(length(J[k, -len(J) :]) / size, length(J[j, -len(J) :]) / length(J[j]))
            resolution = unresolved_Q / min(size, length(J[j])) ** 2 + STATE_PRECISION * outside**2
            change = _compare_angle(space, J[k], J[j], other_J[k], other_J[j], resolution)
            largest = max(largest, change)
        for B in teachers:
            change = _compare_angle(space, J[k], B, other_J[k], B, unresolved_Q / size**2)
            largest = max(largest, change)
    return largest


@routine
def _compare_angle(
    space: StateSpace, u: Floats, v: Floats, new_u: Floats, new_v: Floats, resolution: float
) -> float:
    """Return the change of the angle from `u` to `v`, whose square is known to `resolution`."""
    old, new = angle(u, v), angle(new_u, new_v)
    acute = max(min(old, math.pi - old), min(new, math.pi - new))
    allowed = space.tolerances.relative * acute + STATE_PRECISION + resolution / (acute + 1e-30)
    return abs(new - old) / allowed


@routine
def _compare_specialisation(space: StateSpace, J: Floats, other_J: Floats) -> float:
    """Return the change of J_km − J_kn for each pair of teachers, and of J_km if it may flip."""
    largest = 0.0
    # Relative to the longest student, since the direction of a vanishing one does not matter.
    unit = max(_get_max_length(J), math.sqrt(space.min_Q))
    partner, reflection = space.noiseless
    for m in range(space.layout.along.shape[2]):
        for n in range(m + (reflection[m] == REFLECTED_ALONG)):
            size = new_size = change = 0.0
            for k in range(len(J)):
                old = (J[k, m] - J[k, n] * (n < m)) / unit
                new = (other_J[k, m] - other_J[k, n] * (n < m)) / unit
                size, new_size = max(size, abs(old)), max(new_size, abs(new))
                change = max(change, abs(new - old))
            is_relative = size and partner[m] == partner[n]
            size = max(size, new_size, 0.0 if is_relative else _MIN_NOISY_DIFFERENCE)
            allowed = _get_asymmetry_tolerance(space, size) + STATE_PRECISION
            largest = max(largest, change / allowed)
    return largest


@routine
def _compare_small_overlaps(space: StateSpace, y: Floats, other: Floats) -> float:
    """Return the change of the components of `y` that may lie below the last digit of J."""
    layout, largest = space.layout, 0.0
    if space.settings[0].amplifies_asymmetry:
        size = max(compute_max_asymmetry(layout, y), compute_max_asymmetry(layout, other))
        allowed = _get_asymmetry_tolerance(space, size) + 1e-300
        for i in range(len(y)):
            if layout.base_index[i] != NO_BASE:
                largest = max(largest, abs(other[i] - y[i]) / allowed)
    for i, initial in enumerate(space.small_overlaps):
        if initial:  # near a saddle, its digits decide the time of escape
            size = max(abs(y[i]), abs(other[i]), DECAYED_FRACTION * initial)
            largest = max(largest, abs(other[i] - y[i]) / (space.tolerances.relative * size))
    return largest


@routine
def _get_max_length(J: Floats) -> float:
    Q = 0.0
    for k in range(len(J)):
        Q = max(Q, overlap(J[k], J[k]))
    return math.sqrt(Q)


@inline
def _get_asymmetry_tolerance(space: StateSpace, size: float) -> float:
    absolute = max(space.tolerances.asymmetry, space.settings[0].decayed_asymmetry)
    return size * space.tolerances.relative + absolute
