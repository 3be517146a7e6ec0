"""The exact flow, against reference values, closed forms and limiting cases."""

import math

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import fastar
from tests.support import AR, ENSEMBLE, REFERENCE, SGD, TRAJECTORIES, get_example_path, run_theory

DECADES = np.logspace(0, 12, 13)
ADATRON = {"rule": get_example_path("perceptrons.py:adatron")}


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_reference_trajectories(name):
    case = TRAJECTORIES[name]
    result = run_theory(case["model"], case["start"], case["alpha"])
    assert (result["method"], result["status"]) == ("exact", "ok")
    np.testing.assert_allclose(result.eps_g, case["eps_g"], rtol=max(1e-6, case["eps_g_rtol"]))
    np.testing.assert_array_equal(result.eps_g_err, 0)
    for key in {"Q", "R", "length", "R_J", "R_BJ"} & set(case):
        expected = np.reshape(case[key], (len(case["alpha"]), -1))
        error = abs(result[key].values.reshape(expected.shape) - expected).max(axis=1)
        assert np.all(error < 1e-5 * abs(expected).max(axis=1)), key


@pytest.mark.parametrize("case", REFERENCE["flow"])
def test_reference_right_hand_sides(case):
    dQ, dR = fastar.flow({"model": case["model"]})(case["Q"], case["R"])
    np.testing.assert_allclose(dQ, case["dQ"], rtol=0, atol=1e-10)
    np.testing.assert_allclose(dR, case["dR"], rtol=0, atol=1e-10)


def test_smaller_rtol_gives_a_smaller_error():
    case = TRAJECTORIES["ar committee, lam 0.1"]
    errors = [
        abs(run_theory(AR, case["start"], DECADES, rtol=rtol).eps_g / case["eps_g"] - 1).max()
        for rtol in (1e-3, 1e-5, 1e-7)
    ]
    assert errors[0] > 10 * errors[1] > 100 * errors[2]
    assert np.all(np.array(errors) < [2e-3, 2e-5, 2e-7])


@pytest.mark.parametrize("model", [AR, AR | {"lam": 0.03}, ENSEMBLE | {"teachers": 1}])
def test_values_do_not_depend_on_the_output_grid(model):
    dense = np.union1d(DECADES, np.geomspace(0.01, 3e12, 2000))
    coarse = run_theory(model, {"R0": 0.1}, DECADES).eps_g
    np.testing.assert_allclose(
        run_theory(model, {"R0": 0.1}, dense).eps_g.sel(alpha=DECADES), coarse, rtol=1e-8
    )


def test_relative_precision_holds_as_eps_g_vanishes():
    """Hebbian learning from a perfect teacher has a closed solution."""
    alpha, hebb = np.logspace(0, 24, 13), {"teachers": 1, "R_B": 1.0, "eta": 1.0, "kappa": math.inf}
    expected = np.arctan(np.sqrt(1 + alpha) / (alpha * math.sqrt(2 / math.pi))) / math.pi
    np.testing.assert_allclose(
        run_theory(ENSEMBLE | hebb, {}, alpha).eps_g, expected, rtol=1e-7, atol=1e-15
    )


def test_ar_follows_its_power_law_at_large_alpha():
    result = run_theory({"rule": "ar", "L": 5, "lam": 0.1}, {}, [1e28, 1e30])
    assert np.diff(np.log10(result.eps_g))[0] / 2 == pytest.approx(-1 / (2 * 5**2 * 0.1), rel=1e-4)


@pytest.mark.parametrize("K", [2, 3])
def test_roundoff_does_not_break_a_symmetric_plateau(K):
    """At this λ an asymmetry of 10⁻¹⁶ would grow to 1 well before the end."""
    result = run_theory(AR | {"K": K, "M": K, "lam": 0.07 if K == 2 else 0.09}, {}, [1e20, 1e30])
    assert np.ptp(result.R.values[-1]) == 0
    assert result.eps_g[-1] == pytest.approx(result.eps_g[0].item(), rel=1e-3)


def test_symmetry_is_not_imposed_on_unequal_teachers():
    """`ar` does not depend on a teacher's length, so R must scale with it."""
    longer = run_theory(AR | {"T": [[1, 0], [0, 4]]}, {}, [100]).R.values[0]
    np.testing.assert_allclose(longer, run_theory(AR, {}, [100]).R.values[0] * [1, 2], rtol=1e-6)


def test_escape_time_from_a_stiff_plateau_is_correct():
    """The asymmetry grows exponentially, so the escape time is linear in ln R0."""
    alpha = np.linspace(0, 6e4, 6001)

    def compute_escape_time(R0):
        return np.interp(-0.005, -run_theory(SGD | {"eta": 0.02}, {"R0": R0}, alpha).eps_g, alpha)

    first, second, third = (
        compute_escape_time(1e-10),
        compute_escape_time(1e-11),
        compute_escape_time(1e-12),
    )
    assert third < alpha[-1]
    assert third - second == pytest.approx(second - first, rel=5e-3)


@pytest.mark.parametrize(
    ("model", "singular", "regular"),
    [
        (AR, {"R0": 1.0}, {"R0": 1 - 1e-13}),
        (AR | {"K": 3, "M": 3}, {"R0": 1.0}, {"R0": 1 - 1e-13}),
        (AR, {"R0": -1.0}, {"R0": -1 + 1e-13}),
        (AR | {"K": 1, "M": 1}, {"Q0": 0.0}, {"Q0": 1e-14}),
        (ENSEMBLE | {"q": 1.0, "R_B": 1.0}, {"R0": 1.0}, {"R0": 1 - 1e-13}),
        (SGD | {"noise": 0.1}, {"R0": 1.0}, {"R0": 1 - 1e-13}),
    ],
)
def test_singular_start_is_the_limit_of_regular_starts(model, singular, regular):
    at = [0.1, 10, 1000]
    np.testing.assert_allclose(
        run_theory(model, singular, at).eps_g, run_theory(model, regular, at).eps_g, rtol=1e-4
    )


def test_identical_students_equal_a_single_student():
    duplicated = run_theory(
        AR | {"student_scale": 0.5}, {"Q0": [[1, 1], [1, 1]], "R0": [[0.1, 0]] * 2}, DECADES
    )
    single = run_theory(AR | {"K": 1}, {"R0": 0.1}, DECADES)
    np.testing.assert_allclose(duplicated.eps_g, single.eps_g, rtol=1e-6)


def test_identical_teachers_equal_a_single_teacher():
    duplicated = run_theory(
        AR | {"K": 1, "T": [[1, 1], [1, 1]], "teacher_scale": 0.5}, {}, DECADES[:7]
    )
    single = run_theory(AR | {"K": 1, "M": 1}, {}, DECADES[:7])
    np.testing.assert_allclose(duplicated.eps_g, single.eps_g, rtol=1e-5)


def test_identical_ensemble_teachers_equal_a_single_teacher():
    many, one = (run_theory(ENSEMBLE | keys, {}, DECADES) for keys in ({"q": 1.0}, {"teachers": 1}))
    np.testing.assert_allclose(many.R_J, one.R_J, rtol=1e-7)


@pytest.mark.parametrize("teachers", [1, 3, 1000, math.inf])
def test_final_states_of_the_ensemble(teachers):
    model, q_bar = ENSEMBLE | {"teachers": teachers}, 0.49 + 0.51 / teachers
    hebb, perceptron = (run_theory(model | {"kappa": k}, {}, [1e14]).R_J[0] for k in (math.inf, 0))
    assert hebb == pytest.approx(0.7 / math.sqrt(q_bar), rel=1e-7)
    assert perceptron == pytest.approx(0.7, rel=1e-7)


def test_perceptron_reaches_the_best_approximation_of_a_committee():
    final = run_theory(AR | {"K": 1}, {"R0": 0.1}, [1e14]).eps_g[0]
    assert final == pytest.approx(1 / 2 - 1 / math.sqrt(8), rel=1e-7)


def test_trajectory_solves_the_public_right_hand_side():
    model = SGD | {"K": 3, "noise": 0.2, "weight_decay": 0.01, "T": [[1, 0.3], [0.3, 2]]}
    flow, Q0, R0 = fastar.flow({"model": model}), np.diag([0.3, 0.5, 0.8]), 0.1 * np.eye(3, 2)

    def compute_rates(alpha, y):
        return np.hstack(flow(*np.hsplit(y.reshape(3, 5), [3]))).ravel()

    end = solve_ivp(compute_rates, (0, 30), np.hstack([Q0, R0]).ravel(), rtol=1e-10, atol=1e-12).y[
        :, -1
    ]
    result = run_theory(model, {"Q0": Q0.tolist(), "R0": R0.tolist()}, [30])
    np.testing.assert_allclose(np.hstack([result.Q[0], result.R[0]]).ravel(), end, atol=1e-7)


def test_auto_selects_exact_only_if_supported_and_cheaper():
    def get_method(**keys):
        return run_theory(AR | keys, {}, [0])["method"]

    assert get_method() == get_method(K=1, M=1, signal="average") == "exact"
    assert get_method(signal="average") == "exact"
    assert get_method(K=4, M=4, signal="average") == get_method(K=10, M=10) == "monte-carlo"


@pytest.mark.parametrize("model", [AR | {"M": 6, "signal": "any-error"}, ADATRON])
def test_unsupported_exact_method_is_rejected(model):
    with pytest.raises(fastar.SpecError, match=r"theory\.method: there is no exact flow"):
        run_theory(model, {}, [1], method="exact")


@pytest.mark.parametrize(
    ("Q", "R", "cause"),
    [(1.0, 1.1, "too large"), (-1.0, 0.0, "negative"), ([[1, 0.5], [0, 1]], 0.0, "symmetric")],
)
def test_right_hand_side_rejects_infeasible_overlaps(Q, R, cause):
    with pytest.raises(fastar.SpecError, match=cause):
        fastar.flow({"model": AR})(Q, R)
