"""The exact flow and ε_g of rules that declare `signs=True`."""

import math
from dataclasses import replace

import numpy as np
import pytest

import fastar
from fastar import Parameter, Rule
from fastar.compiler import compute_rule_identity
from fastar.engines.flow.averaging.selection import choose_averaging
from fastar.model import build_model
from fastar.rules.ar import ar
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from fastar.toolkit import sgn
from tests.rules.support import load_model_rule, write_rule
from tests.support import (
    AR,
    FRAME_CASES,
    compute_mean_and_error,
    draw_overlaps,
    get_example_path,
    run_simulation,
    run_table,
    run_theory,
)

SHORT_THEORY = {"alpha": {"at": [1]}, "theory": {}}
SUMMED_AR = replace(ar, exact=None, eps_g=None)
PERCEPTRON = replace(
    load_model_rule({"rule": get_example_path("perceptrons.py:perceptron")}), eps_g=None, signs=True
)


def sum_signs(fields):
    total = 0.0
    for field in fields:
        total += sgn(field)
    return total


def majority_error(x, y, p):
    return 1.0 * (sgn(sum_signs(x)) != sgn(sum_signs(y)))


def voting_step(x, y, p, f):
    """Neither even nor odd in the pattern, and different for each student."""
    for k in range(len(x)):
        f[k] = (sgn(y[k % len(y)]) + 0.3 * k) / (1 + p.alpha) + 0.2 * p.R[k, 0] / p.T[0, 0]
    return sum_signs(y) - sgn(x[0])


def voting_bag(x, y, mean, p, g):
    for k in range(len(x)):
        g[k] = (mean > 0.105) * sgn(x[k] * y[-1]) * sgn(x[0]) - mean * sgn(x[k]) / (1 + p.Q[k, k])


VOTING = Rule(
    voting_step,
    bag=voting_bag,
    error=majority_error,
    parameters={"wd": Parameter(0.1)},
    decay="wd",
    signs=True,
)


def compute_rates(model, Q, R, seed=0, **options):
    flow = fastar.flow({"seed": seed, "model": model, "theory": options}, threads=1)
    return np.hstack(flow(Q, R, 0.7)).ravel()


@pytest.mark.parametrize("signal", ["average", "any-error"])
def test_reference_committees(signal):
    case = FRAME_CASES[f"ar committee, {signal} signal"]
    result = run_theory(case["model"], case["start"], case["alpha"])
    assert (result["method"], result["status"]) == ("exact", "ok")
    np.testing.assert_allclose(result.eps_g, case["eps_g"], rtol=1e-7)


def test_perceptron_matches_its_reference_and_power_law():
    case = FRAME_CASES["perceptron"]
    result = run_theory({"rule": PERCEPTRON}, case["start"], [*case["alpha"], 1e30])
    assert (result["method"], result["status"]) == ("exact", "ok")
    np.testing.assert_allclose(result.eps_g, [*case["eps_g"], case["eps_g"][-1] / 1e6], rtol=1e-7)


@pytest.mark.parametrize(("K", "M", "L"), [(1, 1, 3000), (2, 2, 1), (2, 2, 100), (4, 3, 5)])
def test_sign_sums_equal_the_formulas_of_ar(K, M, L):
    Q, R, T = draw_overlaps(np.random.default_rng(L), K, M)
    model = AR | {"K": K, "M": M, "L": L, "lam": 0.1 / L, "T": T.tolist()}
    summed = compute_rates(model | {"rule": SUMMED_AR}, Q, R, method="exact")
    np.testing.assert_allclose(
        summed, compute_rates(model, Q, R, method="exact"), atol=1e-12 / L, rtol=0
    )


@pytest.mark.parametrize(
    "start",
    [{"R0": 0.1}, {"R0": 1.0}, {"Q0": 0.0}, {"Q0": [[1, 1], [1, 1]], "R0": [[0.1, 0]] * 2}],
    ids=["regular", "perfect", "zero", "identical"],
)
def test_trajectories_equal_those_of_the_formulas(start):
    at = np.logspace(-2, 30, 9)
    summed, derived = (run_theory(AR | {"rule": rule}, start, at) for rule in (SUMMED_AR, ar))
    assert summed["status"] == "ok"
    np.testing.assert_allclose(summed.eps_g, derived.eps_g, rtol=1e-6)


def test_perfect_student_is_invariant_under_the_perceptron_rule():
    result = run_theory({"rule": PERCEPTRON}, {"R0": 1.0}, [0, 1e6])
    assert (result["status"], *result.eps_g) == ("ok", 0, 0)


@pytest.mark.parametrize(("K", "M", "L"), [(2, 1, 1), (2, 1, 4), (2, 1, 100), (3, 4, 3)])
def test_sign_sums_agree_with_sampling(K, M, L):
    Q, R, T = draw_overlaps(np.random.default_rng(L), K, M)
    model = {"rule": VOTING, "K": K, "M": M, "L": L, "T": T.tolist()}
    options = {"method": "monte-carlo", "samples": 10_000}
    sampled = np.array([compute_rates(model, Q, R, seed, **options) for seed in range(24)])
    error = sampled.std(axis=0, ddof=1) / len(sampled) ** 0.5
    assert (
        abs(sampled.mean(axis=0) - compute_rates(model, Q, R, method="exact")) < 4.5 * error
    ).all()


def test_simulation_matches_the_flow_and_the_test_error():
    model, at, tests = {"rule": VOTING, "K": 2, "M": 1, "L": 4}, [0.5, 3], 20_000
    flow = run_theory(model, {}, at, method="exact")
    run = run_simulation(model, {}, at, N=20_000, replicas=16, test_patterns=tests)
    mean, error = compute_mean_and_error(run.eps_g)
    assert (abs(mean - flow.eps_g) < 4.5 * error).all()
    assert (
        abs(run.eps_g - run.eps_test) < 4.5 * np.sqrt(run.eps_g * (1 - run.eps_g) / tests)
    ).all()


def test_ensemble_teachers():
    """With no margin, `ensemble` is the perceptron rule."""
    teachers, at = {"teachers": 3, "R_B": 0.7, "eta": 0.3}, [1, 1e3, 1e9]
    summed = run_theory(teachers | {"rule": replace(PERCEPTRON, teachers="ensemble")}, {}, at)
    derived = run_theory(teachers | {"rule": "ensemble", "kappa": 0}, {}, at)
    np.testing.assert_allclose(summed.eps_g, derived.eps_g, rtol=1e-7)


def test_threshold_analysis_equals_that_of_the_formulas():
    options = {"parameter": "lam", "between": [0.01, 1], "kind": "fold"}
    summed, derived = (run_table("threshold", AR | {"rule": r}, **options) for r in (SUMMED_AR, ar))
    assert (summed["method"], summed["status"]) == ("exact", "ok")
    assert summed.value.item() == pytest.approx(derived.value.item(), rel=1e-5)


def test_formulas_are_preferred_unless_much_slower():
    def get_averaging_name(rule, K, M):
        model = build_model(rule, {"K": K, "M": M, "lam": 0.1})
        return type(choose_averaging(model, "exact", 10_000, 0, "theory")).__name__

    assert {get_averaging_name(ar, K, n - K) for n in range(2, 9) for K in range(1, n)} == {
        "FormulaAveraging"
    }
    assert (
        get_averaging_name(replace(ar, exact=replace(ar.exact, seconds=lambda keys: 1.0)), 2, 2)
        == "SignSumAveraging"
    )


def test_sweep_switches_between_formulas_and_sign_sums():
    model, signals = AR | {"rule": replace(ar)}, ["hidden-instance", "average"]
    spec = {"model": model, "alpha": {"at": [10]}, "theory": {}, "sweep": {"model.signal": signals}}
    expected = [run_theory(AR | {"signal": signal}, {}, [10]).eps_g.item() for signal in signals]
    np.testing.assert_array_equal(fastar.run(spec)["theory"].eps_g.values.ravel(), expected)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"rule": replace(PERCEPTRON, normals=1)}, "own random numbers"),
        ({"rule": VOTING, "K": 4, "M": 4}, r"up to K \+ M = 7, not 8"),
        (AR | {"signal": "average", "L": 6000}, "more than 10000 different sums"),
    ],
)
def test_unsupported_models_fall_back_to_sampling(model, reason):
    with pytest.raises(fastar.SpecError, match=f"no exact flow: .*{reason}"):
        run_theory(model, {}, [1], method="exact")
    assert (
        RunPlan(load_spec({"model": model} | SHORT_THEORY)).problems["theory"][0].method
        == "monte-carlo"
    )


def test_eps_g_is_exact_although_the_step_is_sampled():
    run = run_simulation({"rule": replace(PERCEPTRON, normals=1)}, {}, [3], N=50)
    assert run.eps_g.item() == pytest.approx(math.acos(run.rho.item()) / math.pi, rel=1e-12)


def test_too_many_sums_during_a_run_are_reported():
    def step(x, y, p, f):
        f[0] = sgn(y[0])
        return sgn(x[0]) + (2 < p.alpha < 100) * math.pi * sgn(y[0])

    rule = replace(PERCEPTRON, step=step, bag=voting_bag, fixed={})
    with pytest.warns(RuntimeWarning, match="more than 10000 different sums"):
        assert run_theory({"rule": rule, "L": 102}, {}, [5], method="exact")["status"] == "failed"


@pytest.mark.parametrize(
    ("role", "body", "extra_source"),
    [
        ("step", "f[0] = sgn(y[0]) * (x[0] * y[0] < 1e-9)", ""),
        ("step", "f[0] = sgn(x[0] + y[0])", ""),
        ("step", "f[0] = sgn(y[0]) * (abs(x[0]) < 1e6)", ""),
        ("bag", "f[0] = sgn(y[0])", "def bag(x, y, mean, p, g):\n    g[0] = -x[0]"),
        ("error", "f[0] = sgn(y[0])", "def error(x, y, p):\n    return max(-x[0] * y[0], 0.0)"),
    ],
)
def test_false_signs_declaration_is_rejected(tmp_path, role, body, extra_source):
    model = write_rule(tmp_path, body, extra_source, "signs=True" + ", bag=bag" * (role == "bag"))
    with pytest.raises(fastar.SpecError, match=rf"rule\.py.*`signs=True`, but `{role}` changes"):
        run_theory(model, {}, [1])


def test_signs_declaration_is_validated_at_every_sweep_point(tmp_path):
    model = write_rule(tmp_path, "f[0] = y[0] if p.eta == 30 else sgn(y[0])", "", "signs=True")
    with pytest.raises(fastar.SpecError, match=r"`signs=True`.*eta = 30"):
        fastar.run({"model": model, "sweep": {"model.eta": list(range(1, 40))}} | SHORT_THEORY)


def test_signs_declaration_enters_the_digest_unless_inherited():
    assert (
        compute_rule_identity(PERCEPTRON).digest
        != compute_rule_identity(replace(PERCEPTRON, signs=False)).digest
    )
    assert (
        compute_rule_identity(SUMMED_AR).digest
        == compute_rule_identity(replace(SUMMED_AR, signs=False)).digest
    )
    assert not replace(ar, step=voting_step).signs
