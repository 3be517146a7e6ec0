"""Keeps equal the components of y that only roundoff would separate.

Components that are equal, and whose rates agree up to roundoff, lie in an invariant subspace. If
that is unstable, roundoff would cause an escape that the true solution never makes.
"""

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.ode.roundoff import EPSILON, Roundoff

# An equality is the index of an earlier component, or one of these.
UNCONSTRAINED, ZERO = -1, -2
# The multiples of the measured roundoff within which a rate is 0, and two rates agree. The second
# is larger because a missed equality is lost for good, while a false one fails the next check.
_ZERO_MARGIN, _EQUAL_MARGIN = 4.0, 64.0
# The relative difference that roundoff can leave after one step. Extrapolation amplifies it.
_EXPLICIT_PRECISION, _IMPLICIT_PRECISION = 1e-13, 1e-10


@inline
def find_equalities(y: Floats, slope: Floats, rhs_roundoff: Floats, equalities: Integers) -> None:
    """Set the `equalities` that hold at `y`, where f is `slope` within `rhs_roundoff`."""
    for i in range(len(y)):
        is_zero = y[i] == 0 and abs(slope[i]) <= _ZERO_MARGIN * rhs_roundoff[i]
        equalities[i] = ZERO if is_zero else UNCONSTRAINED
        for j in range(i):
            if y[i] != y[j] or equalities[i] != UNCONSTRAINED:
                continue
            difference = abs(slope[i] - slope[j])
            margin = _EQUAL_MARGIN * (rhs_roundoff[i] + rhs_roundoff[j] + EPSILON * abs(slope[i]))
            # The roundoff of one rate must not hide another that is small but well resolved.
            is_resolved = (
                abs(slope[i]) > _EQUAL_MARGIN * rhs_roundoff[i]
                or abs(slope[j]) > _EQUAL_MARGIN * rhs_roundoff[j]
            )
            if difference <= margin and (not is_resolved or difference < abs(slope[i]) / 10):
                equalities[i] = j


@routine
def restore_equalities(
    equalities: Integers, new_y: Floats, roundoff: Roundoff, is_implicit: bool
) -> None:
    """Impose on `new_y` those `equalities` that the step has broken by roundoff at most."""
    precision, largest = _IMPLICIT_PRECISION if is_implicit else _EXPLICIT_PRECISION, 0.0
    for value in new_y:
        largest = max(largest, abs(value))
    for i, other in enumerate(equalities):
        value = 0.0 if other < 0 else new_y[other]
        if other != UNCONSTRAINED and abs(new_y[i] - value) <= precision * (abs(value) or largest):
            new_y[i], roundoff.state[i] = value, 0.0 if other < 0 else roundoff.state[other]
