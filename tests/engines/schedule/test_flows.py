"""Flows with scheduled parameters, against closed forms and piecewise constant runs."""

import math
from dataclasses import replace

import numpy as np
import pytest

import fastar
from fastar import Exact, Parameter, Rule, RuleError, SpecError
from fastar.rules.sgd import sgd
from fastar.toolkit import length, sgn
from tests.engines.schedule.support import (
    LINEAR_UNIT,
    RATE_SCHEDULES,
    compute_linear_unit_error,
    integrate_piecewise,
    make_ramp_schedule,
    make_step_schedule,
)
from tests.support import AR, FRAME_CASES, SGD, run_table, run_theory

ALPHAS = [0.3, 1, 2.2, 5, 9]


def hebb_step(x, y, p, f):
    f[0] = p.eta * sgn(y[0])


def halving_step(x, y, p, f):
    f[0] = p.eta * sgn(y[0]) * (1.0 if p.alpha < 2 else 0.5)


def weighted_error(x, y, p):
    return p.weight * (sgn(x[0]) != sgn(y[0]))


def averages_for_small_rates(J, B, p, response, diffusion):
    response[0, 1] = min(p.eta, 2.0) * math.sqrt(2 / math.pi) / length(B[0])
    diffusion[0, 0] = p.eta**2


def make_hebb_model(step=hebb_step, weight=1.0, **options):
    parameters = {"eta": Parameter(), "weight": Parameter(weight)}
    return {"rule": Rule(step, error=weighted_error, parameters=parameters, **options)}


def compute_hebb_overlaps(eta, alpha):
    R = math.sqrt(2 / math.pi) * integrate_piecewise(eta, alpha)
    return 1 + R**2 + integrate_piecewise(lambda t: eta(t) ** 2, alpha), R


def test_stepped_learning_rate_matches_reference():
    case = FRAME_CASES["a stepped learning rate"]
    spec = {key: case[key] for key in ("model", "start", "schedule")}
    flow = fastar.run(spec | {"alpha": {"at": case["alpha"]}, "theory": {}})["theory"]
    assert flow["method"] == "exact" and flow["status"] == "ok"
    for name in ("eps_g", "Q", "R"):
        np.testing.assert_allclose(flow[name], case[name], rtol=1e-6)


@pytest.mark.parametrize("name", RATE_SCHEDULES)
def test_linear_unit_matches_closed_form(name):
    schedule, eta = RATE_SCHEDULES[name]
    flow = run_theory(LINEAR_UNIT, {}, ALPHAS, schedule={"eta": schedule})
    np.testing.assert_allclose(
        flow.eps_g, [compute_linear_unit_error(eta, t) for t in ALPHAS], rtol=1e-7
    )


@pytest.mark.parametrize("name", ["linear", "periodic steps"])
def test_sampled_flow_matches_closed_form(name):
    schedule, eta = RATE_SCHEDULES[name]
    options = {"method": "monte-carlo", "samples": 1e5}
    flow = run_theory(LINEAR_UNIT, {}, ALPHAS, schedule={"eta": schedule}, **options)

    def is_within_error(eta):
        return (
            abs(flow.eps_g - [compute_linear_unit_error(eta, t) for t in ALPHAS])
            < 5 * flow.eps_g_err
        )

    assert is_within_error(eta).all() and not is_within_error(lambda alpha: eta(alpha + 0.25)).all()


def test_weight_decay_and_rate_with_different_periods():
    """dR/dα = η (1 − R) − γR."""
    (rate, eta), (decay, gamma) = RATE_SCHEDULES["periodic steps"], RATE_SCHEDULES["sawtooth"]
    flow = run_theory(LINEAR_UNIT, {}, [5], schedule={"eta": rate, "weight_decay": decay})

    def integrate_decay_rate(alpha):
        return integrate_piecewise(lambda t: eta(t) + gamma(t), alpha)

    expected = integrate_piecewise(
        lambda t: eta(t) * math.exp(integrate_decay_rate(t)), 5
    ) / math.exp(integrate_decay_rate(5))
    assert flow.R.item() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("step", "factor"), [(hebb_step, lambda t: 1), (halving_step, lambda t: 1 if t < 2 else 0.5)]
)
def test_sign_sum_flow_with_and_without_alpha_dependence(step, factor):
    schedule, eta = RATE_SCHEDULES["linear"]
    flow = run_theory(
        make_hebb_model(step, signs=True), {}, ALPHAS, schedule={"eta": schedule}, method="exact"
    )
    expected = [compute_hebb_overlaps(lambda t: eta(t) * factor(t), alpha) for alpha in ALPHAS]
    np.testing.assert_allclose(np.c_[flow.Q[:, 0], flow.R[:, 0]], expected, rtol=1e-7)


def test_short_pulse_after_convergence_is_resolved():
    model, at = SGD | {"K": 1, "M": 1, "noise": 0.3}, [0, 1e6, 1e6 + 0.5]
    flow = run_theory(
        model, {}, [1e6, 1e6 + 0.5, 1e12], schedule={"eta": make_step_schedule(0.1, 3, 0.1, at=at)}
    )
    fixed_point = {"Q0": flow.Q[0].item(), "R0": flow.R[0].item()}
    expected = [run_theory(model | {"eta": 3}, fixed_point, [0.5]).eps_g[0], flow.eps_g[0]]
    np.testing.assert_allclose(flow.eps_g[1:], expected, rtol=1e-6)


def test_output_at_late_breakpoint_excludes_next_stage():
    model, noise = LINEAR_UNIT | {"eta": 1}, make_step_schedule(0.1, 5, at=[0, 1e12])
    assert run_theory(model, {}, [1e12], schedule={"noise": noise}).eps_g[0] == pytest.approx(0.005)


@pytest.mark.parametrize("start", [{"R0": 1.0}, {}], ids=["from the start", "by learning"])
def test_scheduled_noise_perturbs_perfect_student(start):
    noise = make_step_schedule(0, 0.5, at=[0, 500])
    flow = run_theory(LINEAR_UNIT | {"eta": 1}, start, [499, 501, 600], schedule={"noise": noise})
    assert flow.status == "ok"
    np.testing.assert_allclose(flow.eps_g, [0, (1 - 1 / math.e) / 8, 1 / 8], rtol=1e-6, atol=1e-20)


def test_growth_of_error_below_roundoff_is_unresolved():
    eta = make_step_schedule(1, 20, at=[0, 1000])
    with pytest.warns(RuntimeWarning, match="cannot be resolved past α = 1000"):
        flow = run_theory({"rule": "sgd"}, {}, [999, 2000], schedule={"eta": eta})
    assert flow.status == "unresolved" and np.isnan(flow.eps_g[1])


def test_asymmetry_regrows_only_if_it_stayed_resolved():
    """Weight decay reduces the overlap asymmetry by about 18 decades in an α interval of 100."""

    def solve_with_decay_until(at, after):
        decay = make_step_schedule(0.4, 0, at=[0, at])
        return run_theory(SGD | {"eta": 1}, {"R0": 0.1}, after, schedule={"weight_decay": decay})

    assert solve_with_decay_until(100, [1e5]).eps_g[0] < 1e-9
    with pytest.warns(RuntimeWarning, match="cannot be resolved"):
        flow = solve_with_decay_until(1e4, [1.1e4, 1e5])
    assert flow.eps_g[0] > 0.01 and np.isnan(flow.eps_g[1])


def test_large_scheduled_value_raises_divergence_threshold():
    eta = make_step_schedule(1, 1e15, at=[0, 9], shape="log")  # (1 + α)¹⁵
    flow = run_theory(make_hebb_model(signs=True), {}, [9], schedule={"eta": eta})
    assert flow.R.item() == pytest.approx(1e16 / 16 * math.sqrt(2 / math.pi))


@pytest.mark.parametrize("signs", [True, False], ids=["exact", "sampled"])
def test_error_uses_current_scheduled_values(signs):
    weight = make_step_schedule(1, 3, at=[0, 0.2], period=0.1 * 3)
    at, model = [0, 0.2, 0.29, 0.3, 0.5], make_hebb_model(signs=signs) | {"eta": 0}
    flow = run_theory(model, {}, at, schedule={"weight": weight}, samples=1e5)
    np.testing.assert_allclose(flow.eps_g, [0.5, 1.5, 1.5, 0.5, 1.5], rtol=1e-12 if signs else 0.01)


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("steps", lambda eta: 1 + eta**2),
        ("sawtooth", lambda eta: 1 + 2 * eta),
        ("log", lambda eta: eta**-2),
    ],
)
def test_dependent_default_follows_scheduled_key(name, default):
    schedule, eta = RATE_SCHEDULES[name]
    model = make_hebb_model(weight=lambda m: default(m["eta"]), signs=True)
    flow = run_theory(model, {}, ALPHAS, schedule={"eta": schedule})
    unweighted_error = np.arccos(flow.R[:, 0, 0] / np.sqrt(flow.Q[:, 0, 0])) / math.pi
    np.testing.assert_allclose(
        flow.eps_g / unweighted_error, [default(eta(t)) for t in ALPHAS], rtol=1e-9
    )


def test_dependent_default_without_equivalent_schedule_is_rejected():
    model = make_hebb_model(weight=lambda m: 1 + m["eta"] ** 2, signs=True)
    with pytest.raises(SpecError, match=r"model\.weight: its default follows eta"):
        run_theory(model, {}, [1], schedule={"eta": make_ramp_schedule(1, 2)})


def test_step_schedule_of_choice_parameter_keeps_flow_exact():
    model, start = AR | {"lam": 0.3}, {"R0": 0.1}
    flow = run_theory(
        model, start, [1, 9], schedule={"signal": make_step_schedule("hidden-instance", "average")}
    )
    middle = run_theory(model, start, [1])
    second_start = {"Q0": middle.Q.values[0], "R0": middle.R.values[0]}
    end = run_theory(model | {"signal": "average"}, second_start, [8])
    assert flow.method == "exact"
    np.testing.assert_allclose(flow.eps_g, [middle.eps_g[0], end.eps_g[0]], rtol=1e-7)


@pytest.mark.parametrize(
    "eta",
    [make_step_schedule(1, 2.5, 1), make_ramp_schedule(1, 4)],
    ids=["at a breakpoint", "on a ramp"],
)
def test_exact_flow_is_rejected_if_any_scheduled_value_is_unsupported(eta):
    exact = replace(sgd.exact, obstacle=lambda m: "a gap" if 2 < m["eta"] < 3 else None)
    with pytest.raises(SpecError, match="no exact flow: a gap"):
        run_theory(
            {"rule": replace(sgd, exact=exact)}, {}, [5], schedule={"eta": eta}, method="exact"
        )


def test_formula_is_validated_for_every_scheduled_value():
    model = make_hebb_model(exact=Exact(averages_for_small_rates))
    assert (
        run_theory(
            model, {}, [3], schedule={"eta": make_step_schedule(1, 2)}, method="exact"
        ).status
        == "ok"
    )
    with pytest.raises(RuleError, match=r"eta = 4\.0"):
        run_theory(model, {}, [3], schedule={"eta": make_step_schedule(1, 4, 2)}, method="exact")


def test_right_hand_side_uses_values_at_given_alpha():
    schedule = {
        "model.eta": make_ramp_schedule(1, 3),
        "model.weight_decay": make_step_schedule(0, 0.2, at=[0, 0.5]),
    }
    scheduled = fastar.flow({"model": SGD, "schedule": schedule})
    for alpha, eta, gamma in (0, 1, 0), (0.5, 2, 0.2), (7, 3, 0.2):
        constant = fastar.flow({"model": SGD | {"eta": eta, "weight_decay": gamma}})
        np.testing.assert_array_equal(scheduled(1, 0.3, alpha), constant(1, 0.3))


def test_threshold_of_unscheduled_parameter():
    """Learning at η = 1 from α = 1 on gives ε(2) = 1/e + σ² (1 − 1/e)/2."""
    search = {"parameter": "noise", "between": [0, 2], "kind": "error", "alpha": 2, "eps_g": 0.5}
    result = run_table(
        "threshold", LINEAR_UNIT, schedule={"eta": make_step_schedule(1e-30, 1)}, **search
    )
    expected = math.sqrt(2 * (0.5 - 1 / math.e) / (1 - 1 / math.e))
    assert result.value.item() == pytest.approx(expected, rel=2e-5)
