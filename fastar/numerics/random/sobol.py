"""Scrambled Sobol points: each point is uniform, and the set has low discrepancy."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastar.numerics.jit.compilation import inline
from fastar.numerics.jit.vector import WIDE_LANES, Vector, reverse_bits
from fastar.numerics.jit.views import view_wide_lanes

MAX_SOBOL_DIMENSIONS = 64  # beyond this, the discrepancy is close to that of random points
_MAX_INDEX_BITS = 20  # later points repeat the set with another scramble
_LANE_BITS = WIDE_LANES.bit_length() - 1


class SobolPoints(NamedTuple):
    """Unscrambled points, as 32-bit fractions with their bits reversed.

    Point number `WIDE_LANES * block + lane` is `block_bits[block] ^ lane_bits[:, lane]`.
    """

    lane_bits: NDArray[np.int32]
    block_bits: NDArray[np.int32]


def create_sobol_points(dimension_count: int, point_count: int) -> SobolPoints:
    """Return at least `point_count` points in `dimension_count` dimensions, up to the limits."""
    index_bits = min(max((point_count - 1).bit_length(), _LANE_BITS), _MAX_INDEX_BITS)
    return _compute_points(min(dimension_count, MAX_SOBOL_DIMENSIONS), index_bits)


@lru_cache(maxsize=16)
def _compute_points(dimension_count: int, index_bits: int) -> SobolPoints:
    from scipy.stats.qmc import Sobol

    sequence, directions = Sobol(dimension_count, scramble=False, bits=32), []
    sequence.random(1)
    for bit in range(index_bits):
        # SciPy uses Gray code order, in which point 2^(bit + 1) − 1 is a single direction number.
        sequence.fast_forward(2**bit - 1)
        digits = [f"{int(u * 2**32):032b}" for u in sequence.random(1)[0]]
        directions.append([int(number[::-1], 2) for number in digits])
    lane_directions, block_directions = np.split(np.array(directions, np.int32), [_LANE_BITS])
    return SobolPoints(
        _compute_xor_span(lane_directions).T.copy(), _compute_xor_span(block_directions)
    )


def _compute_xor_span(directions: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the XOR of every subset of `directions`, in binary counting order."""
    points = np.zeros((1, directions.shape[1]), np.int32)
    for direction in directions:
        points = np.vstack([points, points ^ direction])
    return points


@inline
def scramble_coordinate(
    points: SobolPoints, block: int, cycle: int, dimension: int, key: int
) -> Vector:
    """Return coordinate `dimension` of the `points` in `block`, scrambled by `key`, as 32 bits.

    Each `cycle` through the points gets another scramble. It is Owen's nested scramble, as a hash
    in which a digit depends only on those before it (Burley, Practical hash-based Owen scrambling,
    2020, with N. Vegdahl's constants).
    """
    key *= 2 * cycle + 1
    x = view_wide_lanes(points.lane_bits)[dimension] ^ points.block_bits[block, dimension]
    x = x ^ x * 0x3D20ADEA
    x = (x + key) * (key >> 16 | 1)
    x = x ^ x * 0x05526C56
    return reverse_bits(x ^ x * 0x53A22864)
