"""The example perceptron rules of runs/, against published results and the other engines."""

import math
import tomllib

import numpy as np
import pytest

from fastar import Parameter, Rule
from fastar.rules.ar import ar, compute_residual, unlearn
from fastar.toolkit import sgn
from tests.support import (
    AR,
    ENSEMBLE,
    ROOT,
    compute_mean_and_error,
    get_example_path,
    run_simulation,
    run_theory,
)

# For each rule: its asymptotic law, an α at which the corrections are below 1%, and a start.
LAWS = {
    "hebb": (lambda alpha: 1 / math.sqrt(2 * math.pi * alpha), 1e3, {}),
    "perceptron": (lambda alpha: 0.27807 * alpha ** (-1 / 3), 1e3, {}),
    "adatron": (lambda alpha: 3 / (2 * alpha), 1e3, {}),
    "optimal": (lambda alpha: 0.88 / alpha, 1e3, {"Q0": 0.09, "R0": 0.09}),
}


@pytest.mark.parametrize("name", LAWS)
def test_classic_rules_follow_the_published_asymptotic_laws(name):
    (law, alpha, start), model = LAWS[name], {"rule": get_example_path(f"perceptrons.py:{name}")}
    flow = run_theory(model, start, [alpha], samples=3e5)
    mean, error = compute_mean_and_error(
        run_simulation(model, start, [alpha], N=1000, replicas=32).eps_g
    )
    for value, standard_error in ((flow.eps_g[0], flow.eps_g_err[0]), (mean, error)):
        assert (
            abs(value - law(alpha)) < 4.5 * standard_error + 0.01 * law(alpha) < 0.15 * law(alpha)
        )


def test_random_margin_length_lies_between_zero_and_maximum_margin():
    model = {"rule": get_example_path("random_margin.py:random_margin"), "teachers": 3, "R_B": 0.7}
    flow = run_theory(model, {}, [300], samples=2e5)
    zero_margin_length, max_margin_length = (
        run_theory(ENSEMBLE | {"eta": 0.1, "kappa": k}, {}, [300]).length[0] for k in (0, 1)
    )
    assert 2 * zero_margin_length < flow.length[0] < 0.8 * max_margin_length
    for method in ("overlaps", "weights"):
        result = run_simulation(model, {}, [300], N=500, replicas=16, method=method)
        mean, error = compute_mean_and_error(result.eps_g)
        assert abs(mean - flow.eps_g) < 4.5 * np.hypot(error, flow.eps_g_err)


def test_schedule_escapes_the_suboptimal_attractor():
    spec = tomllib.loads((ROOT / "runs/ar-schedule.toml").read_text("utf-8"))
    at = [990, 1020, 2000]
    arguments = spec["model"], spec["start"], at
    schedule = {"lam": spec["schedule"]["model.lam"]}
    at_attractor = run_theory(AR | {"lam": 0.03}, {"R0": 0.1}, [990])
    state = {"Q0": at_attractor.Q.values[0].tolist(), "R0": at_attractor.R.values[0].tolist()}
    expected = [at_attractor.eps_g[0], *run_theory(AR, state, [20, 1000]).eps_g]
    assert expected[0] > 0.4 > 0.2 > expected[2]
    np.testing.assert_allclose(run_theory(*arguments, schedule=schedule).eps_g, expected, rtol=1e-6)
    flow = run_theory(*arguments, schedule=schedule, method="monte-carlo", samples=5e4)
    assert np.all(abs(flow.eps_g - expected) < 5 * flow.eps_g_err + 1e-3 * flow.eps_g)
    mean, error = compute_mean_and_error(
        run_simulation(*arguments, schedule=schedule, N=3000, replicas=16).eps_g
    )
    assert np.all(abs(mean - expected) < 4.5 * error)


def unequal_step(x, y, p, f):
    f[0], f[1] = p.first * sgn(x[0]), p.second * sgn(x[1])
    return compute_residual(x, y, p)


def test_unequal_rates_break_a_symmetric_start():
    rates = {"first": Parameter(0.08), "second": Parameter(0.12)}
    shared = {name: ar.parameters[name] for name in ("signal", "student_scale", "teacher_scale")}
    rule = Rule(
        unequal_step, bag=unlearn, error=ar.error, eps_g=ar.eps_g, parameters=rates | shared
    )
    model = {"rule": rule, "K": 2, "M": 2, "L": 3}
    flow = run_theory(model, {}, [100], samples=4e5)
    assert flow.Q[0, 1, 1] > 3 * flow.Q[0, 0, 0]
    result = run_simulation(model, {}, [100], N=2000, replicas=16)
    assert (result.Q[:, 0, 1, 1] > 3 * result.Q[:, 0, 0, 0]).all()
    mean, error = compute_mean_and_error(result.eps_g)
    assert abs(mean - flow.eps_g) < 4.5 * np.hypot(error, flow.eps_g_err)
