import numpy as np
import pytest
from scipy import stats

from fastar.numerics.jit.compilation import kernel
from fastar.numerics.jit.vector import WIDE_LANES, reinterpret
from fastar.numerics.jit.views import view_chunks, view_wide_lanes
from fastar.numerics.random.sobol import create_sobol_points, scramble_coordinate
from fastar.numerics.random.variates import transform_to_normal

POINT_COUNT, DIMENSION_COUNT = 4096, 4


@kernel
def fill_points(points, keys, bits, normals, scratch):
    for block in range(len(bits)):
        for d in range(len(keys)):
            view_wide_lanes(bits)[block, d] = scramble_coordinate(points, block, 0, d, keys[d])
            view_chunks(normals[block], WIDE_LANES)[d] = reinterpret(
                view_wide_lanes(bits)[block, d], np.float32
            )
        transform_to_normal(normals[block], scratch)


def draw_points(seed):
    """Return the points in the unit cube, scrambled by `seed`, and their normals."""
    keys = np.random.default_rng(seed).integers(-(2**31), 2**31, DIMENSION_COUNT, np.int32)
    bits = np.zeros((POINT_COUNT // WIDE_LANES, DIMENSION_COUNT, WIDE_LANES), np.int32)
    normals, scratch = np.zeros((len(bits), bits[0].size), np.float32), np.zeros(bits[0].size, "f4")
    fill_points(create_sobol_points(DIMENSION_COUNT, POINT_COUNT), keys, bits, normals, scratch)
    arrays = bits.view(np.uint32) / 2**32, normals.reshape(bits.shape).astype(float)
    return [array.transpose(0, 2, 1).reshape(POINT_COUNT, -1) for array in arrays]


@pytest.mark.parametrize("bits", range(13))
def test_each_elementary_interval_of_the_first_two_dimensions_has_one_point(bits):
    u = draw_points(0)[0]
    counts = np.histogram2d(u[:, 0], u[:, 1], (2**bits, POINT_COUNT >> bits), [(0, 1), (0, 1)])[0]
    assert (counts == 1).all()


def test_single_point_is_uniform_over_scrambles():
    assert (
        stats.kstest([draw_points(seed)[0][5, 2] for seed in range(300)], "uniform").pvalue > 0.01
    )


def test_normals_after_the_first_two_are_quantiles():
    u, z = draw_points(1)
    sign, tails = np.where(u < 0.5, 1, -1), 2 * (u % 0.5) + 2.0**-32
    np.testing.assert_allclose(z[:, 2:], (sign * stats.norm.isf(tails / 2))[:, 2:], atol=1e-5)


def test_covariance_error_is_far_below_that_of_random_normals():
    errors = np.array(
        [np.cov(draw_points(seed)[1].T) - np.eye(DIMENSION_COUNT) for seed in range(8)]
    )
    assert np.sqrt(np.mean(errors**2)) < 0.15 / POINT_COUNT**0.5
