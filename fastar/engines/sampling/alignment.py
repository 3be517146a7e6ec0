"""Aligns the first, best stratified dimensions of the Sobol points with the students.

Most rules are discontinuous where a student's field changes sign. After alignment that boundary is
parallel to the points' strata, where it adds far less variance, and it stays there as the student
moves. The map is a product of Householder reflections, so the patterns remain standard normal.
"""

import math

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.views import view_wide_lanes
from fastar.toolkit import length, overlap

# The quality parameter t of Sobol points in 1, 2, ... dimensions is 0, 0, 1, 3, 5, 8, so later
# dimensions are too poorly stratified to gain from alignment.
MAX_ALIGNED_STUDENTS = 4
# A student's residual is its part orthogonal to the earlier students. If two students are nearly
# equal, its direction changes abruptly with the state. So a residual that is a fraction s of the
# student's length gets the weight r⁶/(1 + r⁶), with r = s/_MIN_RESIDUAL_FRACTION. The reflection is
# orthogonal for every weight.
_MIN_RESIDUAL_FRACTION = 0.15


@routine
def compute_reflections(vectors: Floats, first_axis: int) -> None:
    """Replace the students `vectors` by Householder normals n, with |n|² = 2.

    Reflection k maps axis `first_axis + k` onto the line of student k's residual, as in a QR
    factorisation. The student's coordinate on that axis is never negative, so no sign is chosen and
    the reflections are smooth in the state.
    """
    for k, vector in enumerate(vectors):
        cutoff = _MIN_RESIDUAL_FRACTION * length(vector)
        for j in range(k):
            _add_multiple(vector, -overlap(vectors[j], vector), vectors[j])
            vector[first_axis + j] = 0.0
        r = length(vector) / cutoff if cutoff else 0.0
        _scale_vector(vector, r**5 / (1 + r**6) / cutoff if cutoff else 0.0)
        vector[first_axis + k] += 1.0
        _scale_vector(vector, math.sqrt(2) / length(vector))


@routine
def apply_reflections(reflections: Floats, xi: Floats) -> None:
    """Apply I − n nᵀ to the patterns `xi` for each row n of `reflections`, the last row first."""
    for k in range(len(reflections) - 1, -1, -1):
        for t in range(len(xi)):
            pattern = view_wide_lanes(xi)[t]
            field = overlap(reflections[k], pattern)
            for c in range(len(pattern)):
                pattern[c] -= reflections[k, c] * field


@inline
def _add_multiple(vector: Floats, factor: float, other: Floats) -> None:
    for c in range(len(vector)):
        vector[c] += factor * other[c]


@inline
def _scale_vector(vector: Floats, factor: float) -> None:
    for c in range(len(vector)):
        vector[c] *= factor
