import math

import numpy as np
import pytest
from scipy import integrate, special

from fastar import toolkit
from fastar.toolkit import signs
from tests.toolkit.support import compile_function


def evaluate_compiled(function, points):
    return np.array(list(map(compile_function(function), points)))


def test_exp():
    x = np.concatenate([np.linspace(-700, 700, 4001), np.linspace(-1, 1, 1001)])
    np.testing.assert_allclose(evaluate_compiled(toolkit.exp, x), np.exp(x), rtol=2e-15)
    np.testing.assert_array_equal(
        evaluate_compiled(toolkit.exp, [-np.inf, np.inf, np.nan]), [0, np.inf, np.nan]
    )


def test_erf():
    x = np.concatenate([np.linspace(-8, 8, 4001), [1e-200, -np.inf, np.inf, np.nan]])
    np.testing.assert_allclose(evaluate_compiled(toolkit.erf, x), special.erf(x), rtol=2e-14)


def test_normal_cdf_is_accurate_in_the_lower_tail():
    x = np.concatenate([np.linspace(-35, 10, 4001), [-np.inf, np.inf]])
    np.testing.assert_allclose(
        evaluate_compiled(toolkit.normal_cdf, x), special.ndtr(x), rtol=1e-12
    )


def test_owens_t():
    owens_t = compile_function(toolkit.owens_t)
    for h in (0.0, 1e-3, 0.5, -2.0, 7.0, np.inf):
        for a in (0.0, 0.3, -1.0, 1.5, -40.0, 1e9):
            assert owens_t(h, a) == pytest.approx(special.owens_t(h, a), abs=1e-15)


@pytest.mark.parametrize("theta", [1e-12, 1e-3, 1.0, math.pi - 1e-9])
def test_angle_keeps_relative_accuracy(theta):
    u, v = np.array([1e8, 0.0]), np.array([math.cos(theta), math.sin(theta)])
    assert toolkit.angle(u, v) == pytest.approx(theta, rel=1e-14, abs=0)


average_four_signs = compile_function(signs.average_four_signs)
average_six_signs = compile_function(signs.average_six_signs)


def average_signs(rho):
    if len(rho) == 4:
        return average_four_signs(rho, 0, 1, 2, 3)
    return average_six_signs(rho, np.arange(6), np.empty((2, 6, 6)))


@pytest.mark.parametrize("count", [4, 6])
@pytest.mark.parametrize("loading_gap", [0.5, 1e-2, 1e-4, 1e-8])
def test_sign_products_match_one_factor_model(count, loading_gap):
    """Given the factor, the fields are independent, so the reference is a 1-D integral."""
    rng = np.random.default_rng(count)
    loadings = rng.choice([-1, 1], count) * (1 - loading_gap * rng.uniform(0.2, 1.5, count))
    loadings[2] *= 0.6
    slopes = loadings / np.sqrt(2 * (1 - loadings) * (1 + loadings))

    def integrand(z):
        return 2 * special.erf(slopes * z).prod() * toolkit.normal_pdf(z)

    breakpoints = np.geomspace(1e-6, 4, 12)
    expected = integrate.quad(integrand, 0, 12, points=breakpoints, epsabs=1e-14, limit=500)[0]
    rho = np.outer(loadings, loadings)
    np.fill_diagonal(rho, 1)
    assert average_signs(rho) == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("count", [4, 6])
def test_sign_products_are_invariant_under_field_permutations(count):
    """Each order gives a different integral. With few dimensions the matrix is nearly singular."""
    rng = np.random.default_rng(1)
    for dimensions in (3, 4, 8):
        vectors = np.hstack([rng.standard_normal((count, dimensions)), 1e-3 * np.eye(count)])
        rho = np.corrcoef(np.hstack([vectors, -vectors]))
        orders = [rng.permutation(count) for _ in range(6)]
        assert np.ptp([average_signs(rho[np.ix_(o, o)]) for o in orders]) < 1e-9
