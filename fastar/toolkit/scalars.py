"""The sign function and Gaussian integrals. Unlike the functions of `math`, they vectorise."""

import math

import numpy as np
from numba.extending import overload

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import INLINE_OPTIONS, inline, routine
from fastar.numerics.jit.vector_math import evaluate_polynomial, fit_polynomial
from fastar.toolkit.exponentials import exp

_ERF_SATURATION = 5.6  # beyond this, erf is 1 within 3·10⁻¹⁵
# s = scale · x²/(x² + offset) − 1 maps |x| ≤ saturation to [−1, 1], where few terms fit erf(x)/x.
_ERF_MAP_OFFSET = 25.0
_ERF_MAP_SCALE = 2 * (1 + _ERF_MAP_OFFSET / _ERF_SATURATION**2)


def _compute_erf_ratio(s: Floats) -> Floats:
    """Return erf(x)/x at the mapped argument `s`."""
    x = np.sqrt(_ERF_MAP_OFFSET * (s + 1) / (_ERF_MAP_SCALE - s - 1))
    return np.vectorize(math.erf)(x) / x


def _compute_scaled_erfc(s: Floats) -> Floats:
    """Return e^(x²) erfc(x) (x + 3), which is smooth in `s` = (x − 3)/(x + 3) up to x = ∞."""
    from scipy.special import erfcx

    return erfcx(3 * (1 + s) / (1 - s)) * 6 / (1 - s)


@inline
def sgn(v: float) -> float:
    """Return the sign of `v`, with sgn(0) = +1."""
    return 1.0 if v >= 0 else -1.0


def erf(x: float) -> float:
    """Return the error function of `x`."""
    return math.erf(x)


@overload(erf, jit_options=INLINE_OPTIONS)
def _compile_erf(x):  # type: ignore[no-untyped-def]
    coefficients = fit_polynomial(_compute_erf_ratio, -1, 1, 21)

    def implementation(x):  # type: ignore[no-untyped-def]
        clamped = math.copysign(_ERF_SATURATION, x) if abs(x) > _ERF_SATURATION else x
        square = clamped * clamped
        return clamped * evaluate_polynomial(
            coefficients, _ERF_MAP_SCALE * square / (square + _ERF_MAP_OFFSET) - 1
        )

    return implementation


def _erfc_of_abs(x: float) -> float:
    return math.erfc(abs(x))


@overload(_erfc_of_abs, jit_options=INLINE_OPTIONS)
def _compile_erfc(x):  # type: ignore[no-untyped-def]
    coefficients = fit_polynomial(_compute_scaled_erfc, -1, 1, 21)

    def implementation(x):  # type: ignore[no-untyped-def]
        inverse = 1 / (abs(x) + 3)
        return exp(-x * x) * inverse * evaluate_polynomial(coefficients, 1 - 6 * inverse)

    return implementation


@inline
def normal_pdf(x: float) -> float:
    """Return the standard normal density at `x`."""
    return exp(-x * x / 2) * (1 / math.sqrt(2 * math.pi))


@inline
def normal_cdf(x: float) -> float:
    """Return Φ(`x`), with a relative error of 10⁻¹³ in the lower tail too."""
    tail = _erfc_of_abs(x * math.sqrt(0.5)) / 2
    return tail if x < 0 else 1 - tail


# Two Gauss–Legendre rules, concatenated. The small one suffices if the exponent varies little.
_SMALL_NODE_COUNT, _LARGE_NODE_COUNT = 14, 32
_NODES, _WEIGHTS = np.hstack(
    [np.polynomial.legendre.leggauss(n) for n in (_SMALL_NODE_COUNT, _LARGE_NODE_COUNT)]
)


@routine
def owens_t(h: float, a: float) -> float:
    """Return Owen's T(`h`, `a`) = ∫₀ᵃ exp(−h²(1 + t²)/2) / (1 + t²) dt / 2π, within 10⁻¹⁵."""
    h, sign, a = abs(h), sgn(a), abs(a)
    offset, factor = 0.0, 1.0
    if a > 1:  # Owen's reflection formula maps `a` into [0, 1]
        ah = a * h if h > 0 else 0.0
        h_tail, ah_tail = math.erfc(h / math.sqrt(2)) / 2, math.erfc(ah / math.sqrt(2)) / 2
        offset, factor, h, a = (h_tail + ah_tail) / 2 - h_tail * ah_tail, -1.0, ah, 1 / a
    total = 0.0
    first, last = (
        (0, _SMALL_NODE_COUNT)
        if a * h < 2
        else (_SMALL_NODE_COUNT, _SMALL_NODE_COUNT + _LARGE_NODE_COUNT)
    )
    for i in range(first, last):
        t = a * (1 + _NODES[i]) / 2
        total += _WEIGHTS[i] * exp(-h * h * (1 + t * t) / 2) / (1 + t * t)
    return sign * (offset + factor * a * total / (4 * math.pi))
