"""Images of a pattern under symmetries that the state has, or nearly has.

On a symmetric saddle any noise would fake an escape. Averaged over all its images, a pattern gives
no drift off the saddle if the rule is symmetric too, and the right drift if it is not.
"""

import math
from typing import NamedTuple

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.views import view_wide_lanes

# How an axis is reflected: not; with other teachers' axes; with the rest of those across them.
NOT_REFLECTED, REFLECTED_ALONG, REFLECTED_ACROSS = range(3)
_ROUNDING = 1e-12  # of a sum, relative to its terms: the machine epsilon times √(2·10⁷ terms)


class AxisSymmetries(NamedTuple):
    """For each axis."""

    partner: Integers  # the first of those with which it trades places
    reflection: Integers


@routine
def turn_count(partner: Integers) -> int:
    """After so many turns, every axis is back in its place."""
    count = 1
    for first in range(len(partner)):
        size = max(count_of(partner, first), 1)
        count *= size // math.gcd(count, size)
    return count


@routine
def count_of(labels: Integers, label: int) -> int:
    count = 0
    for other in labels:
        count += other == label
    return count


@routine
def image_count(symmetries: AxisSymmetries) -> int:
    count = turn_count(symmetries.partner)
    for kind in (REFLECTED_ALONG, REFLECTED_ACROSS):
        count *= 2 if count_of(symmetries.reflection, kind) else 1
    return count


@routine
def next_image(symmetries: AxisSymmetries, done: int, xi: Floats) -> None:
    """Moves the patterns on from image number `done`, as an odometer does."""
    for kind in (REFLECTED_ACROSS, REFLECTED_ALONG):
        if count_of(symmetries.reflection, kind):
            reflect(symmetries.reflection, kind, xi)
            if done % 2 == 0:
                return
            done //= 2
    turn(symmetries.partner, xi)


@routine
def reflect(reflection: Integers, kind: int, xi: Floats) -> None:
    for c in range(len(reflection)):
        for t in range(len(xi) if reflection[c] == kind else 0):
            view_wide_lanes(xi)[t, c] = -view_wide_lanes(xi)[t, c]


@routine
def turn(partner: Integers, xi: Floats) -> None:
    """Rotates each class of partners by one place."""
    patterns = view_wide_lanes(xi)
    for c, first in enumerate(partner):
        for t in range(len(xi) if first != c else 0):
            patterns[t, c], patterns[t, first] = patterns[t, first], patterns[t, c]


@routine
def symmetrise(symmetries: AxisSymmetries, vector: Floats, out: Floats) -> None:
    """Sets the mean of a vector's images."""
    partner, reflection = symmetries
    for c in range(len(vector)):
        total = 0.0
        for other in range(len(vector)):
            total += vector[other] * (partner[other] == partner[c])
        out[c] = 0.0 if reflection[c] != NOT_REFLECTED else total / count_of(partner, partner[c])


@routine
def remove_rounding(
    symmetries: AxisSymmetries, J: Floats, drift: Floats, diffusion: Floats
) -> None:
    """Where the state is symmetric to the bit, so is a drift that is symmetric but for rounding."""
    partner, reflection = symmetries
    for c in range(J.shape[1]):
        if reflection[c] == REFLECTED_ALONG:
            _tie(c, c, 0.0, J, drift, diffusion)
        for other in range(c):
            if partner[other] == partner[c]:
                _tie(c, other, 1.0, J, drift, diffusion)


@inline
def _tie(c: int, other: int, factor: float, J: Floats, drift: Floats, diffusion: Floats) -> None:
    tied = True
    for k in range(len(J)):
        gap = abs(drift[k, c] - factor * drift[k, other])
        tied &= J[k, c] == factor * J[k, other] and gap <= _ROUNDING * math.sqrt(diffusion[k, k])
    for k in range(len(J) if tied else 0):
        drift[k, c] = factor * drift[k, other]
