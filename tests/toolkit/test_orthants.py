import itertools
import math

import numpy as np
import pytest
from scipy import integrate, special

from fastar.toolkit import angle, normal_pdf
from fastar.toolkit.orthants import compute_orthant_probability
from tests.toolkit.support import compile_function

compiled_orthant = compile_function(compute_orthant_probability)


def compute_probability(vectors):
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    theta = np.array([[angle(u, v) for v in unit_vectors] for u in unit_vectors])
    scratch = np.empty((3, 4, max(unit_vectors.shape[1], 4)))
    return compiled_orthant(
        unit_vectors, theta, np.arange(len(unit_vectors)), np.empty((4, 4)), scratch
    )


def embed_randomly(vectors, rng):
    """Return `vectors` rotated into six dimensions, where roundoff makes them non-singular."""
    return vectors @ np.linalg.qr(rng.standard_normal((6, vectors.shape[1]))).Q.T


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("spread", [1, 1e-2, 1e-5, 1e-8, 1e-12])
def test_probability_matches_one_factor_model(count, spread):
    """Given the factor, the fields are independent, so the reference is a 1-D integral."""
    rng = np.random.default_rng(count)
    slopes = np.array([1 / spread, 0.7, -2 / spread**0.5, 0.4 / spread])[:count]

    def integrand(z):
        return (special.ndtr(slopes * z).prod() + special.ndtr(-slopes * z).prod()) * normal_pdf(z)

    breakpoints = np.geomspace(1e-14, 8, 50)
    expected = integrate.quad(integrand, 0, 12, points=breakpoints, epsabs=1e-14, limit=500)[0]
    vectors = embed_randomly(np.column_stack([slopes, np.eye(count)]), rng)
    assert compute_probability(vectors) == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize(
    "angles",
    [(0, 0.4, 1.1, 2.5), (0, 1e-9, 1, 1 + 1e-7), (0, 0, 0, 0), (0, 1, 1, math.pi), (0, 2, 4, 5)],
)
def test_coplanar_fields_give_the_wedge_probability(angles):
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    expected = max(math.pi - max(angles), 0) / (2 * math.pi)
    for embedding in (vectors, embed_randomly(vectors, np.random.default_rng(0))):
        assert compute_probability(embedding) == pytest.approx(expected, abs=1e-15)


@pytest.mark.parametrize("perturbation", [1, 1e-3, 1e-8, 1e-14, 0])
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_marginalising_one_field_gives_the_probability_of_the_others(dimensions, perturbation):
    rng = np.random.default_rng(dimensions)
    for _, field in itertools.product(range(10), range(4)):
        vectors = embed_randomly(rng.standard_normal((4, dimensions)), rng)
        vectors += perturbation * rng.standard_normal((4, 6))
        flipped = vectors * np.where(np.arange(4) == field, -1, 1)[:, None]
        expected = compute_probability(np.delete(vectors, field, axis=0))
        assert compute_probability(vectors) + compute_probability(flipped) == pytest.approx(
            expected, abs=1e-15
        )
