"""Normal, uniform and ±1 variates in single precision, and exact χ variates.

The `fill_` functions take element i from the generator in lane i mod `LANES`.
"""

import math
from statistics import NormalDist

import numpy as np

from fastar.numerics.arrays import Floats, Singles, Words
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.vector import (
    LANES,
    WIDE_LANES,
    Vector,
    all_lanes,
    convert,
    reinterpret,
    replace_lane,
    where,
)
from fastar.numerics.jit.vector_math import evaluate_polynomial, fit_polynomial
from fastar.numerics.jit.views import view_chunks
from fastar.numerics.random.streams import (
    Generators,
    draw_bits,
    draw_lane_uniform,
    draw_words,
    fill_bits,
    load_generators,
    store_generators,
)

_TRANSFORM_WIDTH = 2 * LANES  # the two results of a Box–Muller transform lie this far apart
# The size of the array for each `fill_` function must be a multiple of its chunk size.
NORMAL_CHUNK_SIZE, UNIFORM_CHUNK_SIZE, SIGN_CHUNK_SIZE = 2 * _TRANSFORM_WIDTH, 2 * LANES, 64 * LANES

_SIGN_BIT, _ONE_BITS, _SQRT_HALF_BITS = -(2**31), 0x3F800000, 0x3F3504F3  # of float32
_LOG_COEFFICIENTS = fit_polynomial(lambda t: -2 * np.log1p(t) / t, 0.5**0.5 - 1, 2**0.5 - 1, 7)
_SIN_COEFFICIENTS = fit_polynomial(lambda s: np.sin(np.sqrt(s) * np.pi / 2) / np.sqrt(s), 0, 1, 4)
_COS_COEFFICIENTS = fit_polynomial(lambda s: np.cos(np.sqrt(s) * np.pi / 2), 0, 1, 4)
# Half the range of w = √(−2 ln(1 − v²)), where v = P(|Z| < |z|) for a standard normal Z.
_W_HALF_RANGE = 3.3


def _compute_quantile_ratio(s: Floats) -> Floats:
    """Return |z|/v at `s`, which is w scaled to [−1, 1].

    The variable w follows Giles, Approximating the erfinv function.
    """
    complement = np.exp(-(((s + 1) * _W_HALF_RANGE) ** 2) / 2)
    v = np.sqrt(1 - complement)
    return -np.vectorize(NormalDist().inv_cdf)(complement / (1 + v) / 2) / v


_QUANTILE_COEFFICIENTS = fit_polynomial(_compute_quantile_ratio, -1, 1, 16)


@inline
def _compute_minus_two_log(u: Vector) -> Vector:
    """Return −2 ln `u`, by writing u = 2^exponent (1 + t) with 1 + t between √½ and √2."""
    bits = reinterpret(u, np.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    t = reinterpret(bits - (exponent << 23), np.float32) - 1
    return t * evaluate_polynomial(_LOG_COEFFICIENTS, t) - convert(exponent, np.float32) * (
        2 * math.log(2)
    )


@inline
def _bits_to_positive_uniform(bits: Vector) -> Vector:
    """Return a uniform in (0, 1] from the low 31 of `bits`. The smallest value is 2⁻³²."""
    return convert(bits & ~_SIGN_BIT, np.float32) * 2.0**-31 + 2.0**-32


@routine
def fill_normal(stream: Words, out: Singles) -> None:
    """Fill `out` with standard normals from `stream`, by the Box–Muller transform.

    The largest possible radius is √(64 ln 2) = 6.66.
    """
    z = view_chunks(out, _TRANSFORM_WIDTH)
    if len(z) == 0:
        return
    # Software pipelining: each iteration finishes one point and starts the next, to hide latency.
    radius_squared, angle, generators = _draw_polar_point(load_generators(stream))
    for i in range(len(z) // 2 - 1):
        z[2 * i], z[2 * i + 1] = _to_cartesian(radius_squared, angle)
        radius_squared, angle, generators = _draw_polar_point(generators)
    z[len(z) - 2], z[len(z) - 1] = _to_cartesian(radius_squared, angle)
    store_generators(stream, generators)


@inline
def _draw_polar_point(generators: Generators) -> tuple[Vector, Vector, Generators]:
    """Return a normal point's squared radius and angle bits, and the new state of `generators`."""
    radius_bits, generators = draw_bits(generators)
    angle_bits, generators = draw_bits(generators)
    return _compute_minus_two_log(_bits_to_positive_uniform(radius_bits)), angle_bits, generators


@inline
def _to_cartesian(radius_squared: Vector, angle_bits: Vector) -> tuple[Vector, Vector]:
    """Return the two coordinates of the point with `radius_squared` and `angle_bits`.

    The angle covers a half plane. Its lowest bit, which rounding drops, selects the half plane.
    """
    t = convert(angle_bits, np.float32) * 2.0**-31
    radius = reinterpret(
        reinterpret(math.sqrt(radius_squared), np.int32) ^ (angle_bits << 31), np.float32
    )
    return radius * evaluate_polynomial(_COS_COEFFICIENTS, t * t), radius * t * evaluate_polynomial(
        _SIN_COEFFICIENTS, t * t
    )


@inline
def transform_to_normal(numbers: Singles, scratch: Singles) -> None:
    """Transform `numbers`, rows of `WIDE_LANES` Sobol coordinates as bits, to normals in place.

    The first two rows are a radius and an angle, since signs in a plane depend on the angle alone.
    The others go through the quantile function, which integrates other functions more accurately.
    `scratch` must be as large as those other rows.
    """
    plane = view_chunks(numbers[: 2 * WIDE_LANES], WIDE_LANES)
    radius, angle = reinterpret(plane[0], np.int32), reinterpret(plane[1], np.int32)
    radius_squared = _compute_minus_two_log(_bits_to_positive_uniform(radius >> 1))
    plane[0], plane[1] = _to_cartesian(radius_squared, angle << 1 | (angle >> 31) & 1)
    z = view_chunks(numbers[2 * WIDE_LANES :], _TRANSFORM_WIDTH)
    w = view_chunks(scratch, _TRANSFORM_WIDTH)
    for i in range(len(z)):
        tail_probability = _bits_to_positive_uniform(reinterpret(z[i], np.int32))  # P(|Z| > |z|)
        w[i] = (
            math.sqrt(abs(_compute_minus_two_log(tail_probability * (2 - tail_probability))))
            * (1 / _W_HALF_RANGE)
            - 1
        )
    for i in range(len(z)):
        bits = reinterpret(z[i], np.int32)
        magnitude = (1 - _bits_to_positive_uniform(bits)) * evaluate_polynomial(
            _QUANTILE_COEFFICIENTS, w[i]
        )
        z[i] = reinterpret(reinterpret(magnitude, np.int32) ^ (bits & _SIGN_BIT), np.float32)


@inline
def bits_to_uniform(bits: Vector) -> Vector:
    """Return a uniform from the low 23 of `bits`: a midpoint of 2²³ equal intervals of (0, 1)."""
    return reinterpret(bits & 0x7FFFFF | _ONE_BITS, np.float32) - (1 - 2.0**-24)


@routine
def fill_uniform(stream: Words, out: Singles) -> None:
    """Fill `out` with uniforms in (0, 1) from `stream`."""
    fill_bits(stream, out)
    u = view_chunks(out, LANES)
    for i in range(len(u)):
        u[i] = bits_to_uniform(reinterpret(u[i], np.int32))


@routine
def fill_signs(stream: Words, out: Singles) -> None:
    """Fill `out` with ±1, using one bit of `stream` for each."""
    signs = view_chunks(out, LANES)
    for i in range(len(signs) // 64):
        word = draw_words(stream)
        low, high = convert(word, np.int32), convert(word >> 32, np.int32)
        for bit in range(32):
            signs[64 * i + bit] = reinterpret((low << bit) & _SIGN_BIT | _ONE_BITS, np.float32)
            signs[64 * i + 32 + bit] = reinterpret(
                (high << bit) & _SIGN_BIT | _ONE_BITS, np.float32
            )


@routine
def _accept_or_resample(d: float, t: float, u: float, retry_stream: Words, lane: int) -> float:
    """Return the proposal `t` if it passes the full test with the uniform `u`, or else a new one.

    New proposals come from `lane` of `retry_stream`, until one is accepted.
    """
    while t <= -1 or math.log1p(-u) > d * (3 * math.log1p(t) - 3 * t + 1.5 * t * t - t * t * t):
        radius = math.sqrt(-2 * math.log(draw_lane_uniform(retry_stream, lane)))
        t = (
            radius
            * math.cos(2 * math.pi * draw_lane_uniform(retry_stream, lane))
            / math.sqrt(9 * d)
        )
        u = draw_lane_uniform(retry_stream, lane)
    return t


@inline
def compute_chi_constants(dof: float) -> tuple[float, float, float]:
    """Return the constants of `transform_to_chi` for `dof` ≥ 1 degrees of freedom."""
    d = dof / 2 - 1 / 3
    return d, 1 / math.sqrt(9 * d), math.sqrt(2 * d)


@inline
def transform_to_chi(
    constants: tuple[float, float, float], z: Vector, u: Vector, retry_stream: Words
) -> Vector:
    """Return a χ variate from the normal `z`, the uniform `u` and `compute_chi_constants`.

    It uses Marsaglia and Tsang's gamma method (2000), with a squeeze that vectorises. A lane that
    rejects draws from its own generator in `retry_stream`, and so affects no other lane.
    """
    d, c, scale = constants
    if d < 0.5:  # one degree of freedom, where the method does not hold
        return abs(z)
    t = c * z
    # The squeeze bounds the series of the full test, so the full test accepts whatever it accepts.
    if not all_lanes(u * where(t < 0, 1 + t, 1) > 0.75 * d * (t * t) * (t * t)):
        for lane in range(LANES):
            t = replace_lane(t, lane, _accept_or_resample(d, t[lane], u[lane], retry_stream, lane))
    return scale * (1 + t) * math.sqrt(1 + t)
