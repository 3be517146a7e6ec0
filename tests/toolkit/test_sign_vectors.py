import math

import numba
import numpy as np
import pytest
from scipy import integrate, special

from fastar.toolkit import normal_pdf
from fastar.toolkit.sign_vectors import compute_sign_probabilities, compute_unit_vectors


@numba.njit(error_model="numpy")
def _compute_flat_probabilities(vectors):
    return compute_sign_probabilities(compute_unit_vectors(vectors[:1], vectors[1:]))


def compute_probabilities(vectors):
    """Return P with an axis for each of `vectors`, on which index 0 is the positive sign."""
    return _compute_flat_probabilities(np.ascontiguousarray(vectors)).reshape((2,) * len(vectors)).T


@pytest.mark.parametrize("count", range(2, 8))
@pytest.mark.parametrize("angle", [0.5, 1e-3, 1e-9])
def test_probabilities_match_one_factor_model(count, angle):
    """Given the factor, the fields are independent, so the reference is a 1-D integral."""
    rng = np.random.default_rng(count)
    slopes = rng.choice([-1, 1], count) * rng.uniform(0.5, 2, count) / angle
    slopes[0] = 0.7
    actual = compute_probabilities(np.column_stack([slopes, np.eye(count)]))
    for negative in rng.integers(2, size=(4, count)):

        def integrand(z, signs=1 - 2 * negative):
            return special.ndtr(np.outer((z, -z), signs * slopes)).prod(1).sum() * normal_pdf(z)

        breakpoints = np.geomspace(angle / 10, 4, 30)
        expected = integrate.quad(integrand, 0, 12, points=breakpoints, epsabs=1e-14, limit=500)[0]
        assert actual[tuple(negative)] == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize("count", [4, 7])
@pytest.mark.parametrize("thickness", [0, 1e-14])
def test_coplanar_fields_give_sector_probabilities(count, thickness):
    rng = np.random.default_rng(count)
    angles = rng.uniform(0, 2 * math.pi, count)
    angles[1] = angles[0]
    edges = np.sort(np.append(angles + math.pi / 2, angles - math.pi / 2) % (2 * math.pi))
    widths, expected = np.diff(edges, append=edges[0] + 2 * math.pi), np.zeros((2,) * count)
    for middle, width in zip(edges + widths / 2, widths, strict=True):
        expected[tuple(1 * (np.cos(middle - angles) < 0))] += width / (2 * math.pi)
    vectors = np.column_stack([np.cos(angles), np.sin(angles), thickness * np.eye(count)])
    np.testing.assert_allclose(
        compute_probabilities(vectors), expected, rtol=0, atol=1e-15 + thickness
    )


@pytest.mark.parametrize("angle", [1e-4, 1e-6, 1e-8, 1e-12, 1e-16])
def test_rare_disagreement_keeps_relative_accuracy(angle):
    """Within a thin wedge, the pattern's component w across it has a Rayleigh distribution.

    So a third field 0.6 w + 0.8 z is positive with probability (1 + 0.6)/2, up to O(`angle`).
    """
    vectors = np.array([[1, angle, 0, 0], [1, -angle, 0, 0], [0, 0.6, 0.8, 0], [0, 0, 0, 1]])
    expected = np.outer([0.8, 0.2], [0.5, 0.5]) * math.atan(angle) / math.pi
    np.testing.assert_allclose(
        compute_probabilities(vectors)[0, 1], expected, rtol=angle**2 + 1e-11
    )
