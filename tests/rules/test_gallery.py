"""The example rules of runs/ that use variables or structured data."""

import math
import runpy

import numpy as np
import pytest
import xarray

import fastar
from tests.support import (
    ENSEMBLE,
    FRAME_CASES,
    ROOT,
    compute_mean_and_error,
    get_example_path,
    run_theory,
)

EXAMPLES = runpy.run_path(str(ROOT / "runs/figures.py"))["EXAMPLES"]


def solve_flow(rule, keys, start, data, at, **options):
    model = {"rule": get_example_path(rule)} | keys
    spec = {"model": model, "start": start, "data": data, "alpha": {"at": at}, "theory": options}
    return fastar.run(spec)["theory"].to_dataset()


def solve_case(rule, case, **options):
    keys = case["parameters"] | {"M": 2} | ({} if "lvq" in rule else {"K": 2})
    return solve_flow(rule, keys, case["start"], case["data"], case["alpha"], **options)


def test_sanger_matches_the_reference():
    case = FRAME_CASES["Sanger"]
    result = solve_case("components.py:sanger", case, method="exact", samples=1e4)
    for name in "QR":
        np.testing.assert_allclose(result[name], case[name], rtol=0, atol=1e-6)


def test_lvq1_matches_the_reference():
    case = FRAME_CASES["LVQ1"]
    result = solve_case("lvq.py:lvq1", case, samples=2e5)
    assert (abs(result.eps_g - case["eps_g"]) < 4.5 * result.eps_g_err).all()
    assert (result.eps_g_err < 1e-3).all()
    np.testing.assert_allclose(result.Q, case["Q"], rtol=0.01, atol=1e-3)


@pytest.mark.parametrize(("eta", "omega"), [(0.3, 1), (3, 2), (1.1, 0.5)])
def test_oja_reaches_the_analytic_overlap(eta, omega):
    keys, data = {"eta": eta, "sphere": True}, {"spikes": omega}
    result = solve_flow("components.py:oja", keys, {"R0": 0.1}, data, [1e3], samples=1e4)
    expected = max((omega - eta / 2) / (omega * (1 + eta / 2)), 0)
    assert result.R.item() ** 2 == pytest.approx(expected, abs=1e-7)
    assert result.eps_g.item() == pytest.approx(1 - expected, abs=1e-7)


def test_equal_teachers_as_clusters_match_the_ensemble_rule():
    T = np.outer(*2 * [[1, 0.7, 0.7, 0.7]])
    np.fill_diagonal(T, 1)
    keys, at = {"M": 4, "T": T.tolist(), "eta": 0.3, "kappa": 0.2}, [1, 30, 1e3]
    result = solve_flow("unequal_teachers.py:margin", keys, {}, {"weights": [1, 1, 1]}, at)
    assert result["method"] == "exact"
    np.testing.assert_allclose(result.eps_g, run_theory(ENSEMBLE, {}, at).eps_g, rtol=1e-6)


def test_adaptive_rate_follows_its_asymptotic_law():
    """With θ = t/α and a rate c/α: 2t/π = c − 1, and ct/√(2π) − t = c²/2π."""
    root = math.sqrt(2 * math.pi)
    c = np.roots([math.pi / root - 1 / math.pi, -math.pi * (1 + 1 / root), math.pi]).max()
    result = solve_flow("adaptive_rate.py:adaptive", {"sphere": True}, {}, {}, [1e7])
    assert 1e7 * result.rate.item() == pytest.approx(c, rel=1e-3)
    assert 1e7 * result.eps_g.item() == pytest.approx((c - 1) / 2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "key"), [("noisy", {"noise": 0}), ("discounted", {"discount": 1})]
)
def test_unmodified_reward_matches_the_built_in_rule(rule, key):
    keys, start, at = {"L": 3, "lam": 0.1}, {"R0": 0.1}, [10, 300]
    result = solve_flow(f"ar_rewards.py:{rule}", keys | key, start, {}, at, samples=2e5)
    exact = run_theory({"rule": "ar"} | keys, start, at).eps_g
    assert (abs(result.eps_g - exact) < 4.5 * result.eps_g_err).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_figure_has_a_simulation_that_matches_its_flow(name):
    def run_and_check(spec):
        result = fastar.run(ROOT / f"runs/{spec}.toml")
        simulated, expected = xarray.align(result["simulation"].eps_g, result["theory"].eps_g)
        mean, error = compute_mean_and_error(simulated)
        # At finite N the mean has a bias of O(1/N), which is large where the curve is steep.
        assert (abs(mean - expected) < 4.5 * error + 0.1 * expected).mean() > 0.9
        return result

    assert all(ax.has_data() for ax in EXAMPLES[name](run_and_check, name).axes)
