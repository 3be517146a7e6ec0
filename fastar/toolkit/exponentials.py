"""The exponential, the logarithm and activation functions built on them, in forms that vectorise.

Each `@overload` gives compiled code a polynomial approximation in place of the call of libm.
"""

import math

import numpy as np
from numba.extending import overload

from fastar.numerics.jit.compilation import INLINE_OPTIONS, inline
from fastar.numerics.jit.vector import reinterpret
from fastar.numerics.jit.vector_math import evaluate_polynomial, fit_polynomial

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has 32 bits
_ROUNDING_SHIFT = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_EXPM1_OVER_R = fit_polynomial(lambda r: np.expm1(r) / r, -0.3466, 0.3466, 9)
_EXP_COEFFICIENTS = (*_EXPM1_OVER_R, 1.0)
_ARTANH_OVER_S = fit_polynomial(
    lambda square: np.arctanh(np.sqrt(square)) / np.sqrt(square), 0, 1 / 9, 9
)
_TANH_SATURATION = 20.0  # beyond this, tanh rounds to 1
_SMALLEST_NORMAL = 2.0**-1022
_ROUNDING_SHIFT_BITS, _SQRT_HALF_BITS = (
    np.array([_ROUNDING_SHIFT, math.sqrt(0.5)]).view(np.int64).tolist()
)


@inline
def _reduce_argument(x: float) -> tuple[float, float]:
    """Return 2ⁿ and r with `x` = n ln 2 + r and |r| ≤ ln 2 / 2. 2ⁿ must be a normal float."""
    shifted = x * (1 / math.log(2)) + _ROUNDING_SHIFT
    n = shifted - _ROUNDING_SHIFT
    two_to_n = reinterpret((reinterpret(shifted, np.int64) + 1023) << 52, np.float64)
    return two_to_n, x - n * _LN2_HIGH - n * _LN2_LOW


def exp(x: float) -> float:
    """Return eˣ. Compiled, it is ∞ for `x` > 709 and 0 for `x` < −708."""
    return math.exp(x)


@overload(exp, jit_options=INLINE_OPTIONS)
def _compile_exp(x):  # type: ignore[no-untyped-def]
    def implementation(x):  # type: ignore[no-untyped-def]
        two_to_n, r = _reduce_argument(709.0 if x > 709 else -708.0 if x < -708 else x)
        value = two_to_n * evaluate_polynomial(_EXP_COEFFICIENTS, r)
        return math.inf if x > 709 else 0.0 if x < -708 else value

    return implementation


def tanh(x: float) -> float:
    """Return the hyperbolic tangent of `x`."""
    return math.tanh(x)


@overload(tanh, jit_options=INLINE_OPTIONS)
def _compile_tanh(x):  # type: ignore[no-untyped-def]
    def implementation(x):  # type: ignore[no-untyped-def]
        magnitude = abs(np.float64(x))
        two_to_n, r = _reduce_argument(
            2 * (_TANH_SATURATION if magnitude > _TANH_SATURATION else magnitude)
        )
        # Near 0, where n is 0, nothing cancels in this e^(2|x|) − 1.
        expm1 = two_to_n * r * evaluate_polynomial(_EXPM1_OVER_R, r) + (two_to_n - 1)
        return math.copysign(expm1 / (expm1 + 2), np.float64(x))

    return implementation


def _log1p(u: float) -> float:
    """Return ln(1 + `u`), for `u` in [−1/2, 1]."""
    return math.log1p(u)


@overload(_log1p, jit_options=INLINE_OPTIONS)
def _compile_log1p(u):  # type: ignore[no-untyped-def]
    def implementation(u):  # type: ignore[no-untyped-def]
        twice_s = u / (1 + u / 2)  # and 1 + u = (1 + s)/(1 − s)
        return twice_s * evaluate_polynomial(_ARTANH_OVER_S, twice_s * twice_s / 4)

    return implementation


def log(x: float) -> float:
    """Return ln `x`: −∞ at 0 and NaN below it, also in Python, where `math.log` would raise."""
    return float(np.log(float(x)))


@overload(log, jit_options=INLINE_OPTIONS)
def _compile_log(x):  # type: ignore[no-untyped-def]
    def implementation(x):  # type: ignore[no-untyped-def]
        is_subnormal = x < _SMALLEST_NORMAL
        bits = reinterpret(x * (2.0**52 if is_subnormal else 1.0), np.int64)
        exponent = (bits - _SQRT_HALF_BITS) >> 52  # leaves a mantissa in [√½, √2)
        mantissa = reinterpret(bits - (exponent << 52), np.float64)
        # Without AVX-512, no vector instruction turns the integer into a float.
        n = reinterpret(exponent + _ROUNDING_SHIFT_BITS, np.float64) - _ROUNDING_SHIFT
        value = (n - 52 if is_subnormal else n) * math.log(2) + _log1p(mantissa - 1)
        special_value = -math.inf if x == 0 else math.inf if x > 0 else math.nan
        return value if 0 < x < math.inf else special_value

    return implementation


@inline
def _exp_minus_abs(x: float) -> float:
    """Return e^−|x| as a square, to reach the subnormals that the compiled `exp` rounds to 0."""
    root = exp(-abs(0.5 * x))
    return root * root


@inline
def sigmoid(x: float) -> float:
    """Return 1/(1 + e⁻ˣ), without overflow for any `x`."""
    exponential = _exp_minus_abs(x)
    return (exponential if x < 0 else 1.0) / (1 + exponential)


@inline
def softplus(x: float) -> float:
    """Return ln(1 + eˣ), without overflow for any `x`."""
    return (x if x > 0 else 0.0) + _log1p(_exp_minus_abs(x))
