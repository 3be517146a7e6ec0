"""The mean and covariance of the linear SDE du = A u dα + noise, after a step h of any length.

Both are computed by scaling and squaring: a Taylor series for a short step, which is then doubled
(Skaflestad and Wright, Applied Numerical Mathematics 59, 2009). All matrices are square, with rows
zero-padded to whole SIMD vectors.
"""

import math
from typing import NamedTuple, Self

from fastar.numerics.arrays import Floats, Singles
from fastar.numerics.cancellation import CancellationFlag
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.numerics.jit.memory import allocate_aligned, copy_vectors, round_up
from fastar.numerics.jit.vector import LANES
from fastar.numerics.jit.views import view_chunks

_MAX_SERIES_NORM = 0.5  # of A times the short step
# At that norm, the first omitted term is 0.5¹⁰/10! = 3e-10 of φ_0, and 0.5⁶ 4!/10! = 1e-7 of φ_4.
_INVERSE_FACTORIALS = tuple(1 / math.factorial(k) for k in range(10))
_COVARIANCE_TERMS = 6  # the first omitted one is (2 × 0.5)⁶/7! = 2e-4 of the covariance
_NEGLIGIBLE_NORM = 1e-20  # a smaller exponential is far below the machine epsilon, and counts as 0


class Propagator(NamedTuple):
    """The Jacobian `A`, and its matrix functions for one step."""

    A: Floats
    phi: Floats  # φ_k(hA) for k up to 4, where φ_k(z) = Σ_j z^j/(j + k)!
    half: Floats  # the same at h/2
    power: Floats  # the exponential for the short step; `integrate_covariance` overwrites it
    scratch: Floats  # three matrices

    @classmethod
    def zeros(cls, size: int) -> Self:
        """Return a zeroed propagator for `size` coordinates."""
        A, power = allocate_matrices(size, 2)
        return cls(
            A,
            allocate_matrices(size, 5),
            allocate_matrices(size, 5),
            power,
            allocate_matrices(size, 3),
        )


@routine
def compute_phi_functions(propagator: Propagator, h: float, cancellation: CancellationFlag) -> None:
    """Set `phi`, `half` and `power` of `propagator` for the step `h`; invalid if cancelled."""
    prevent_inlining()
    A, phi, half, power, scratch = propagator
    doubling_count, degree = _count_doublings(A, h), len(_INVERSE_FACTORIALS) - 1
    short_step, series = math.ldexp(h, -doubling_count), scratch[degree % 2]
    series.fill(0.0)
    add_identity(_INVERSE_FACTORIALS[degree], series)
    for k in range(degree - 1, -1, -1):  # φ_k(z) = z φ_(k+1)(z) + 1/k!
        lower = phi[k] if k < len(phi) else scratch[k % 2]
        multiply_matrices(short_step, A, series, lower)
        add_identity(_INVERSE_FACTORIALS[k], lower)
        series = lower
    copy_vectors(phi[0], power)
    for _ in range(doubling_count):
        if cancellation.is_set():
            return
        copy_vectors(phi, half)
        _double_step(half, phi)


@routine
def integrate_covariance(
    propagator: Propagator,
    h: float,
    start_rate: Floats,
    end_rate: Floats,
    cancellation: CancellationFlag,
    out: Floats,
) -> None:
    """Set `out` to the noise covariance after the step `h`, for a rate that is linear in α.

    That is ∫ e^(τA) (end_rate + excess τ/h) e^(τAᵀ) dτ over the ages τ from 0 to h, where excess =
    start_rate − end_rate. Call `compute_phi_functions` first. `start_rate` is overwritten.
    """
    prevent_inlining()
    A, power, scratch, excess = propagator.A, propagator.power, propagator.scratch, start_rate
    doubling_count = _count_doublings(A, h)
    # `excess_integral` is the same integral with the constant rate `excess`.
    age, excess_integral = math.ldexp(h, -doubling_count), scratch[2]
    combine_matrices(1.0, start_rate, -1.0, end_rate, excess)
    out.fill(0.0)
    excess_integral.fill(0.0)
    for k in range(_COVARIANCE_TERMS - 1, -1, -1):
        _apply_lyapunov_operator(age, A, out, scratch)
        _apply_lyapunov_operator(age, A, excess_integral, scratch)
        combine_matrices(1.0, out, age * _INVERSE_FACTORIALS[k + 1], end_rate, out)
        combine_matrices(1.0, out, age * age / h * _INVERSE_FACTORIALS[k] / (k + 2), excess, out)
        combine_matrices(
            1.0, excess_integral, age * _INVERSE_FACTORIALS[k + 1], excess, excess_integral
        )
    for _ in range(doubling_count):
        if cancellation.is_set() or compute_infinity_norm(power) < _NEGLIGIBLE_NORM:
            return
        combine_matrices(1.0, out, age / h, excess_integral, excess)
        _add_congruence(power, excess, scratch, out)
        _add_congruence(power, excess_integral, scratch, excess_integral)
        multiply_matrices(1.0, power, power, scratch[0])
        copy_vectors(scratch[0], power)
        age *= 2


@inline
def _count_doublings(A: Floats, h: float) -> int:
    return max(math.frexp(h * compute_infinity_norm(A) / _MAX_SERIES_NORM)[1], 1)


@inline
def _double_step(half: Floats, phi: Floats) -> None:
    """Set `phi` from `half`: 2^k φ_k(2z) = e^z φ_k(z) + Σ_j φ_j(z)/(k − j)!, j from 1 to k."""
    is_significant, weight = not compute_infinity_norm(half[0]) < _NEGLIGIBLE_NORM, 1.0
    for k in range(len(phi)):
        if is_significant:
            multiply_matrices(weight, half[0], half[k], phi[k])
        else:
            phi[k].fill(0.0)
        for j in range(1, k + 1):
            combine_matrices(1.0, phi[k], weight * _INVERSE_FACTORIALS[k - j], half[j], phi[k])
        weight /= 2


@routine
def _apply_lyapunov_operator(factor: float, A: Floats, C: Floats, scratch: Floats) -> None:
    """Set C = `factor` (A C + C Aᵀ), for a symmetric `C`."""
    multiply_matrices(factor, A, C, scratch[0])
    transpose_matrix(scratch[0], scratch[1])
    combine_matrices(1.0, scratch[0], 1.0, scratch[1], C)


@routine
def _add_congruence(E: Floats, C: Floats, scratch: Floats, out: Floats) -> None:
    """Add E C Eᵀ to `out`, for a symmetric `C`."""
    multiply_matrices(1.0, E, C, scratch[0])
    transpose_matrix(scratch[0], scratch[1])
    multiply_matrices(1.0, E, scratch[1], scratch[0])
    combine_matrices(1.0, out, 1.0, scratch[0], out)


def allocate_matrices(size: int, *leading: int) -> Floats:
    """Return zero matrices of order `size` with padded rows, and `leading` axes."""
    return allocate_aligned((*leading, size, round_up(size, LANES)))


@routine
def multiply_matrices(factor: float, A: Floats, B: Floats, out: Floats) -> None:
    """Set `out` = `factor` A B. Unlike in BLAS, the order of summation is fixed."""
    width, rows, products = B.shape[1] // LANES, view_chunks(B, LANES), view_chunks(out, LANES)
    for c in range(width):
        for i in range(len(A)):
            total = A[i, 0] * rows[c]
            for k in range(1, len(A)):
                total += A[i, k] * rows[k * width + c]
            products[i * width + c] = factor * total


@routine
def combine_matrices(a: float, A: Floats, b: float, B: Floats, out: Floats) -> None:
    """Set `out` = a A + b B. `out` may alias `A` or `B`."""
    for i in range(A.size // LANES):
        view_chunks(out, LANES)[i] = a * view_chunks(A, LANES)[i] + b * view_chunks(B, LANES)[i]


@routine
def transpose_matrix(A: Floats, out: Floats) -> None:
    """Set `out` = Aᵀ."""
    for i in range(len(A)):
        for j in range(len(A)):
            out[j, i] = A[i, j]


@inline
def add_identity(factor: float, A: Floats) -> None:
    """Add `factor` to the diagonal of `A`."""
    for i in range(len(A)):
        A[i, i] += factor


@routine
def compute_infinity_norm(A: Floats) -> float:
    """Return the largest absolute row sum of `A`."""
    norm = 0.0
    for row in A:
        total = 0.0
        for entry in row:
            total += abs(entry)
        norm = max(norm, total)
    return norm


@routine
def compute_max_norm(vector: Floats) -> float:
    """Return the largest absolute entry of `vector`."""
    size = 0.0
    for entry in vector:
        size = max(size, abs(entry))
    return size


@routine
def add_matvec(factor: float, A: Floats, vector: Floats | Singles, out: Floats) -> None:
    """Add `factor * A @ vector` to `out`."""
    for i in range(len(A)):
        total = 0.0
        for j in range(len(A)):
            total += A[i, j] * vector[j]
        out[i] += factor * total
