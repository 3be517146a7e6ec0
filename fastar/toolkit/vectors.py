"""Functions of the short vectors J[k] and B[m], which a rule's closed formulas receive."""

import math

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import routine


@routine
def overlap(u: Floats, v: Floats) -> float:
    """Return the dot product of `u` and `v`."""
    total = 0.0
    for i in range(len(u)):
        total += u[i] * v[i]
    return total


@routine
def length(u: Floats) -> float:
    """Return the Euclidean norm of `u`."""
    return math.sqrt(overlap(u, u))


@routine
def cosine(u: Floats, v: Floats) -> float:
    """Return the cosine of the angle between `u` and `v`."""
    return overlap(u, v) / (length(u) * length(v))


@routine
def angle(u: Floats, v: Floats) -> float:
    """Return the angle between `u` and `v`. A zero vector is orthogonal to any other.

    Kahan's formula keeps its relative accuracy at small angles, unlike the arccosine of `cosine`.
    """
    u_scale, v_scale = 1 / max(length(u), 1e-300), 1 / max(length(v), 1e-300)
    difference_squared = sum_squared = 0.0
    for i in range(len(u)):
        a, b = u[i] * u_scale, v[i] * v_scale
        difference_squared += (a - b) * (a - b)
        sum_squared += (a + b) * (a + b)
    return 2 * math.atan2(math.sqrt(difference_squared), math.sqrt(sum_squared))
