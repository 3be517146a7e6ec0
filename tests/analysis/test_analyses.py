"""Thresholds, fixed points and flow fields, against reference values and closed forms."""

import math
from itertools import pairwise

import numpy as np
import pytest

import fastar
from fastar.analysis.bisection import UNKNOWN_OUTCOME, find_bracket
from tests.engines.simulation.overlap_reading_rule import OVERLAP_READING_MODEL
from tests.support import AR, ENSEMBLE, SGD, run_table, run_theory

TRAPPED_MODEL = AR | {"lam": 0.03}


def solve_threshold(model=AR, start=None, between=(0.03, 0.1), parameter="lam", **options):
    start = start or {"R0": 0.1}
    return run_table(
        "threshold", model, start, parameter=parameter, between=list(between), **options
    )


def list_points(points):
    """Return a row for each fixed point: √Q, ε_g and the number of unstable directions."""
    found = points.isel(point=slice(int(points["count"])))
    return np.transpose([np.sqrt(found.Q[:, 0, 0]), found.eps_g, found.unstable])


def has_one_match(rows, expected, tolerance):
    return (abs(rows - expected) <= tolerance).all(axis=1).sum() == 1


@pytest.mark.parametrize(
    ("model", "options", "expected", "digits"),
    [
        (AR, {}, 0.06308, 5),
        (AR, {"start": {"Q0": 100.0, "R0": 1.0}}, 0.04733, 5),
        (AR, {"kind": "fold", "subspace": "diagonal"}, 0.064896, 6),
        (AR, {"kind": "fold"}, 0.063195, 6),
        (AR, {"kind": "fold", "subspace": "full"}, 0.063195, 6),
        (AR | {"L": 5}, {"kind": "fold"}, 0.046028, 6),
        (AR | {"K": 1, "M": 1, "L": 5}, {"kind": "fold"}, 0.034024, 6),
    ],
)
def test_thresholds_match_reference_values(model, options, expected, digits):
    result = solve_threshold(model, tolerance=1e-7, **options)
    assert result["status"] == "ok"
    assert result.lower < result.value < result.upper < result.lower * (1 + 2e-7)
    assert round(result.value.item(), digits) == expected


def test_only_the_symmetric_fold_bounds_the_learning_threshold():
    model = AR | {"L": 2}
    projected, invariant = (
        solve_threshold(model, kind="fold", subspace=s) for s in ("diagonal", "symmetric")
    )
    learning = solve_threshold(model)
    assert projected.value == pytest.approx(0.0694, abs=1e-4)
    assert projected.upper < learning.lower <= invariant.upper


def test_error_crosses_level_within_bracket():
    result = solve_threshold(between=(0.07, 0.2), kind="error", alpha=1e6, eps_g=0.05)
    below, above = (
        run_theory(AR | {"lam": result[end].item()}, {"R0": 0.1}, [1e6]).eps_g
        for end in ("lower", "upper")
    )
    assert below < 0.05 < above


def test_critical_learning_rate_of_sgd():
    erf = solve_threshold(
        {"rule": "sgd"}, None, (3, 4.3), "eta", kind="error", alpha=1e8, eps_g=1e-7
    )
    linear = solve_threshold({"rule": "sgd", "activation": "linear"}, None, (1, 3.1), "eta")
    assert erf.value == pytest.approx(math.pi * math.sqrt(5 / 3), rel=2e-5)
    assert linear.lower <= 2 <= linear.upper


@pytest.mark.parametrize("options", [{}, {"kind": "fold", "subspace": "diagonal"}])
def test_range_without_threshold_gives_nan(options):
    result = solve_threshold(between=(0.08, 0.1), **options)
    assert result["status"] == "none in range"
    assert np.isnan(result.value)


def test_short_horizon_leaves_threshold_undecided_but_bracketed():
    result = solve_threshold(alpha=1e5)
    assert result["status"] == "undecided"
    assert np.isnan(result.value)
    assert 0.03 <= result.lower < 0.06308 < result.upper <= 0.1


def test_bracket_encloses_interval_of_unknown_outcomes():
    def classify(value):
        return UNKNOWN_OUTCOME if 0.3 < value < 0.6 else float(value > 0.5)

    assert find_bracket(classify, 0.0, 1.0, 1e-4)[:3] == (
        "undecided",
        pytest.approx(0.3, abs=1e-4),
        pytest.approx(0.6, abs=1e-4),
    )


def test_sampled_bracket_contains_exact_threshold():
    model, options = AR | {"K": 1, "M": 1, "L": 5}, {"method": "monte-carlo", "samples": 5e4}
    result = solve_threshold(model, between=(0.02, 0.05), kind="fold", **options)
    assert result.lower < 0.034024 < result.upper < 1.25 * result.lower


def test_fixed_points_of_the_diagonal_subspace():
    rows = list_points(run_table("fixed_points", TRAPPED_MODEL, subspace="diagonal"))
    np.testing.assert_allclose(rows, [[0.288094, 0.422427, 0], [0.744021, 0.114887, 1]], atol=5e-7)


@pytest.mark.parametrize("options", [{}, {"subspace": "full"}])
def test_fixed_points_of_the_unprojected_flow(options):
    rows = list_points(run_table("fixed_points", TRAPPED_MODEL, **options))
    assert has_one_match(rows, [0.28389, 0.41390, 0], 5e-6)
    assert has_one_match(rows, [0.73663, 0.11413, 1], 5e-6)
    assert (rows[:, 2] == 0).sum() == 1


def test_no_fixed_points_above_the_fold():
    assert run_table("fixed_points", AR)["count"] == 0


def test_eigenvalues_match_closed_form():
    """A linear unit has dR/dα = η(1 − R) and dε_g/dα = −η(2 − η) ε_g + const."""
    points = run_table(
        "fixed_points", {"rule": "sgd", "activation": "linear", "eta": 0.5, "noise": 0.2}
    )
    assert points["count"] == 1
    np.testing.assert_allclose(points.eigenvalues_real[0], [-0.5, -0.75], rtol=1e-6)
    assert points.eps_g[0] == pytest.approx(0.5 * 0.04 / 3)


def test_sgd_plateau_and_perfect_student_are_listed():
    rows = list_points(run_table("fixed_points", SGD | {"eta": 0.01}))
    assert has_one_match(rows, [1, 0, 0], 1e-6)
    assert has_one_match(rows, [3**-0.5, 0.0117, 1], [1e-3, 5e-5, 0])


def test_ensemble_trajectory_converges_to_its_fixed_point():
    point, end = run_table("fixed_points", ENSEMBLE).isel(point=0), run_theory(ENSEMBLE, {}, [1e9])
    for name in ("eps_g", "length", "R_BJ"):
        assert point[name] == pytest.approx(end[name].item(), rel=1e-7)


def test_sampled_fixed_points_agree_within_their_error():
    points = run_table(
        "fixed_points", TRAPPED_MODEL, subspace="diagonal", method="monte-carlo", samples=2e5
    )
    assert points["count"] == 2
    assert np.all(abs(points.eps_g[:2] - [0.422427, 0.114887]) < 5 * points.eps_g_err[:2])
    assert points.unstable[:2].values.tolist() == [0, 1]


@pytest.fixture(scope="module")
def flow_field():
    return run_table("flow_field", TRAPPED_MODEL, points=7)


def compute_diagonal_rates(length, eps_g):
    """Return d(√Q, ε_g)/dα from `fastar.flow`, with ε_g = arccos(R/√Q)/π."""
    R = length * math.cos(math.pi * eps_g)
    dQ, dR = (rates[0, 0] for rates in fastar.flow({"model": TRAPPED_MODEL})(length**2, R))
    d_length = dQ / (2 * length)
    return d_length, (R * d_length / length - dR) / (math.pi * length * math.sin(math.pi * eps_g))


def test_flow_field_velocities_match_flow(flow_field):
    for i, j in [(0, 0), (2, 5), (6, 6)]:
        expected = compute_diagonal_rates(flow_field.length[i].item(), flow_field.eps_g[j].item())
        np.testing.assert_allclose(
            [flow_field.d_length[i, j], flow_field.d_eps_g[i, j]], expected, rtol=1e-6
        )


def test_separatrix_is_a_streamline_into_the_saddle(flow_field):
    curve = np.transpose([flow_field.separatrix_length[1], flow_field.separatrix_eps_g[1]])
    curve = curve[np.isfinite(curve[:, 0])]
    saddle = np.array([flow_field.point_length[1], flow_field.point_eps_g[1]])
    assert curve[:, 0].min() < 0.4 < 1.5 < curve[:, 0].max()
    assert curve[:, 1].min() < 0.01
    for before, after in pairwise(curve):
        middle, chord = (before + after) / 2, after - before
        if np.linalg.norm(middle - saddle) > 0.1:
            rates = np.array(compute_diagonal_rates(*middle))
            assert abs(rates @ chord) > 0.995 * np.linalg.norm(rates) * np.linalg.norm(chord)
            assert rates @ (saddle - middle) > 0


@pytest.mark.parametrize(
    ("model", "table", "options", "cause"),
    [
        (AR | {"K": 3}, "fixed_points", {"subspace": "symmetric"}, "K = M"),
        (ENSEMBLE, "flow_field", {}, "committee"),
        (OVERLAP_READING_MODEL, "fixed_points", {}, "reads p.alpha"),
    ],
)
def test_inapplicable_analysis_raises_spec_error(model, table, options, cause):
    with pytest.raises(fastar.SpecError, match=f"{table}.*{cause}"):
        run_table(table, model, **options)


@pytest.mark.parametrize("between", [(1e-3, 1e8), (0, 1e20)])
def test_threshold_meets_tolerance_in_wide_range(between):
    result = solve_threshold(between=between)
    assert result.value.item() == pytest.approx(0.0630776, rel=1e-5)
    assert (result.below, result.above) == ("trapped", "escapes")


@pytest.mark.parametrize("keys", [{"T": 1e8}, {"T": 1e-12}])
def test_fixed_points_do_not_depend_on_the_teachers_length(keys):
    unscaled, scaled = (
        list_points(run_table("fixed_points", TRAPPED_MODEL | overrides))
        for overrides in ({}, keys)
    )
    np.testing.assert_allclose(scaled, unscaled, rtol=1e-6)
    assert all(has_one_match(scaled[:, 1:2], [eps_g], 5e-6) for eps_g in (0.41390, 0.25, 0.11413))


def test_identical_students_converge_to_a_listed_fixed_point():
    eps_g = run_theory(TRAPPED_MODEL, {"Q0": [[1, 1], [1, 1]]}, [1e12]).eps_g.item()
    assert has_one_match(
        list_points(run_table("fixed_points", TRAPPED_MODEL))[:, 1:2], [eps_g], 1e-6
    )


def test_exchange_of_stability_is_not_a_fold():
    """Above η = 4.056 the perfect student is unstable, and an imperfect one is stable."""
    result = solve_threshold({"rule": "sgd"}, None, (1, 6), "eta", kind="fold")
    assert result["status"] == "none in range"
    assert result.below == result.above == "a stable fixed point"


def test_learning_rate_at_which_student_length_diverges():
    """Biehl and Schwarze (1995) give 9.24."""
    fold, learning = (
        solve_threshold({"rule": "sgd"}, None, (1, 10), "eta", kind=kind, tolerance=1e-3)
        for kind in ("fold", "learning")
    )
    assert fold["status"] == learning["status"] == "ok"
    assert fold.value.item() == pytest.approx(9.24, abs=0.01)
    assert learning.value.item() == pytest.approx(9.24, abs=0.01)
