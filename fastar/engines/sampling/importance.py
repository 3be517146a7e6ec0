"""Importance sampling for a rule that acts only where a student's field is near a threshold.

At an angle θ to its teacher, a student errs only on patterns within about θ of a threshold, which
standard normal samples rarely hit. So bags are drawn from a mixture. A *defensive fraction* p of
them stays standard normal. Each other bag uses one of the equally likely *components*, which are
the combinations of a pattern, a direction and a centre: that pattern's field along that direction
is drawn from N(centre, width²).

Let q be the components' total density, (1 − p) times their mean, relative to the standard normal
one. A defensive bag has the weight p/(p² + q²), and any other q/(p² + q²). This is the power
heuristic (Veach and Guibas, SIGGRAPH 1995). It gives almost no weight to a defensive bag that falls
within a component, so the estimate does not jump as the widths shrink.
"""

import math
from typing import NamedTuple

import numpy as np

from fastar.engines.sampling.batch import SampleBatch
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import WIDE_LANES, Vector, to_double, where
from fastar.numerics.jit.vector_math import evaluate_polynomial, fit_polynomial
from fastar.numerics.jit.views import view_chunks, view_wide_lanes
from fastar.toolkit import overlap

# Approximates exp(−a/64) for a in [0, 64]. A fit of degree 9 errs by about 1/(2¹⁹ 10!), so its
# 64th power gives exp(−a) to 1e-10, far below any sampling error.
_EXP_POLYNOMIAL = fit_polynomial(lambda a: np.exp(-a / 64), 0, 64, 9)


class ImportanceMixture(NamedTuple):
    """The proposal distribution of a bag. Without directions, it is the standard normal one."""

    directions: Floats  # [direction, coordinate]: unit vectors
    widths: Floats  # [direction]: standard deviations, below 1
    centres: Floats  # [direction, threshold]
    defensive_fraction: float


@routine
def apply_importance_sampling(mixture: ImportanceMixture, batch: SampleBatch) -> None:
    """Transform the bags of `batch` into draws from `mixture`, and set their weights."""
    directions, widths, centres, p = mixture
    xi, weights = view_wide_lanes(batch.xi), view_wide_lanes(batch.weights)
    L = len(xi) // len(batch.weights)
    for bag in range(len(batch.weights)):
        if not len(widths):
            weights[bag] = 1.0
            continue
        component_count = L * len(widths) * centres.shape[1]
        uniform = to_double(view_chunks(batch.variates[bag], WIDE_LANES)[0])
        # The integer part of `selector` is the component. It is negative for a defensive bag.
        selector, q = (uniform - p) * (component_count / (1 - p)), 0.0
        for l in range(L):
            pattern = xi[bag * L + l]
            for i, width in enumerate(widths):
                for j, centre in enumerate(centres[i]):
                    component = (l * len(widths) + i) * centres.shape[1] + j
                    is_selected = abs(selector - (component + 0.5)) < 0.5
                    old_field = where(is_selected, overlap(directions[i], pattern), 0.0)
                    new_field = where(is_selected, centre + width * old_field, 0.0)
                    # Subtract first, so that a minute new field is not lost to roundoff.
                    for c in range(len(pattern)):
                        orthogonal = pattern[c] - directions[i, c] * old_field
                        pattern[c] = orthogonal + directions[i, c] * new_field
            for i, width in enumerate(widths):
                field = overlap(directions[i], pattern)
                for centre in centres[i]:
                    q += _compute_density_ratio(field, centre, width)
        q *= (1 - p) / component_count
        weights[bag] = where(selector < 0, p, q) / (p**2 + q * q)


@inline
def _compute_density_ratio(field: Vector, centre: float, width: float) -> Vector:
    """Return the density of N(`centre`, `width`²) at `field`, divided by that of N(0, 1)."""
    peak = centre / (1 - width**2)
    height = math.exp(centre * peak / 2) / width if centre else 1 / width
    exponent = (field - peak) * (field - peak) * ((1 / width**2 - 1) / 2)
    return height * _compute_negative_exp(exponent)


@inline
def _compute_negative_exp(a: Vector) -> Vector:
    """Return exp(−min(`a`, 64)), for `a` ≥ 0."""
    power = evaluate_polynomial(_EXP_POLYNOMIAL, where(a < 64, a, 64.0))
    for _ in range(6):
        power *= power
    return power
