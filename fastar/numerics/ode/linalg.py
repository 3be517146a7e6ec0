"""Small dense linear algebra. LAPACK's would cost seconds to compile and depend on its threads."""

import math

from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import LANES
from fastar.numerics.jit.views import view_chunks

# Threshold pivoting, with UMFPACK's default: a diagonal entry stays the pivot unless it is below
# this fraction of its column's largest. That preserves the zeros of a decoupled system.
_PIVOT_THRESHOLD = 0.1
# The power method discards so many iterations, and then averages the growth over as many.
_POWER_ITERATIONS = 8


@routine
def factorize_lu(A: Floats, pivots: Integers) -> None:
    """Replace `A` by the transpose of its LU factors, whose columns are then contiguous."""
    n = len(A)
    for i in range(n):
        for j in range(i):
            A[i, j], A[j, i] = A[j, i], A[i, j]
    for j in range(n):
        pivot = j
        for i in range(j + 1, n):
            if abs(A[j, i]) > abs(A[j, pivot]):
                pivot = i
        pivots[j] = pivot = pivot if abs(A[j, j]) < _PIVOT_THRESHOLD * abs(A[j, pivot]) else j
        for c in range(n if pivot != j else 0):
            A[c, j], A[c, pivot] = A[c, pivot], A[c, j]
        below, diagonal = A[j, j + 1 :], A[j, j]
        for i in range(len(below)):
            below[i] /= diagonal
        for c in range(j + 1, n):
            _subtract_multiple(A[c, j], below, A[c, j + 1 :])


@routine
def solve_lu(lu: Floats, pivots: Integers, b: Floats) -> None:
    """Replace `b` by A⁻¹ b, given the `lu` and `pivots` that `factorize_lu` made of A."""
    n = len(b)
    for j in range(n):
        b[j], b[pivots[j]] = b[pivots[j]], b[j]
    for j in range(n):
        _subtract_multiple(b[j], lu[j, j + 1 :], b[j + 1 :])
    for j in range(n - 1, -1, -1):
        b[j] /= lu[j, j]
        _subtract_multiple(b[j], lu[j, :j], b[:j])


@inline
def _subtract_multiple(factor: float, column: Floats, target: Floats) -> None:
    """Subtract `factor` × `column` from `target`."""
    if factor:
        for i in range(len(target) // LANES):
            view_chunks(target, LANES)[i] -= factor * view_chunks(column, LANES)[i]
        for i in range(len(target) - len(target) % LANES, len(target)):
            target[i] -= factor * column[i]


@routine
def estimate_spectral_radius(A: Floats, v: Floats, Av: Floats) -> float:
    """Return a rough spectral radius of `A`, by the power method. `v` and `Av` are scratch."""
    for i in range(len(v)):
        v[i] = math.sin(i + 1.0)  # no symmetry of the matrix leaves this vector invariant
    log_growth = 0.0
    for iteration in range(2 * _POWER_ITERATIONS):
        largest = 1e-300
        Av.fill(0.0)
        for i in range(len(v)):  # of the transpose, which has the same radius
            _subtract_multiple(v[i], A[i], Av)
        for i in range(len(v)):
            largest = max(largest, abs(Av[i]))
        for i in range(len(v)):
            v[i] = Av[i] / largest
        if iteration >= _POWER_ITERATIONS:
            log_growth += math.log(largest) / _POWER_ITERATIONS
    return math.exp(log_growth)
