"""The `sgd` rule with a fixed second layer, against analytic results."""

import math

import numpy as np
import pytest

from tests.support import (
    SGD,
    TRAJECTORIES,
    compute_mean_and_error,
    run_simulation,
    run_table,
    run_theory,
)

ENGINES = [
    ("theory", {"method": "exact"}),
    ("theory", {"method": "monte-carlo", "samples": 1e4}),
    ("simulation", {"method": "overlaps", "N": 100, "replicas": 3}),
    ("simulation", {"method": "weights", "N": 100, "replicas": 3}),
]
LINEAR = {"rule": "sgd", "activation": "linear"}


@pytest.mark.parametrize(("factor", "converges"), [(0.999, True), (1.001, False)])
def test_erf_unit_converges_only_below_the_critical_rate(factor, converges):
    model = {"rule": "sgd", "eta": factor * math.pi * math.sqrt(5 / 3)}
    final = run_theory(model, {"R0": 0.5}, [1e6]).eps_g[0]
    assert final < 1e-9 if converges else final > 1e-5


def test_plateau_error_at_small_learning_rates():
    for eta, expected, digits in ((0.01, 0.0117, 4), (1e-4, 0.01161, 5)):
        assert round(run_theory(SGD | {"eta": eta}, {}, [1e9]).eps_g.item(), digits) == expected


def test_linear_unit_matches_the_closed_form():
    eta, noise, alpha = 0.4, 0.3, np.array([0, 1, 5, 50])
    floor, rate = eta * noise**2 / (2 * (2 - eta)), eta * (2 - eta)
    result = run_theory(LINEAR | {"eta": eta, "noise": noise}, {}, alpha)
    np.testing.assert_allclose(result.eps_g, floor + (1 - floor) * np.exp(-rate * alpha), rtol=1e-7)


@pytest.mark.parametrize(("table", "options"), ENGINES)
def test_diverged_linear_unit_keeps_earlier_outputs(table, options):
    result = run_table(table, LINEAR | {"eta": 2.5}, {}, [0, 1, 1000], **options)
    assert (result["status"] == "diverged").all()
    assert np.isfinite(result.eps_g[..., :2]).all()
    assert np.isnan(result.eps_g[..., 2]).all()
    assert np.isnan(result.Q.isel(alpha=2)).all()
    assert (run_table(table, LINEAR | {"eta": 1.5}, {}, [1000], **options)["status"] == "ok").all()


def test_sampled_flow_matches_the_reference():
    case = TRAJECTORIES["sgd erf"]
    result = run_theory(
        case["model"], case["start"], case["alpha"], method="monte-carlo", samples=1e5
    )
    assert np.all(abs(result.eps_g - case["eps_g"]) < 5 * result.eps_g_err + 1e-3 * result.eps_g)


@pytest.mark.parametrize("activation", ["erf", "relu", "linear"])
@pytest.mark.parametrize("method", ["exact", "monte-carlo"])
def test_simulation_matches_the_flow(method, activation):
    model = SGD | {"activation": activation, "noise": 0.2, "weight_decay": 0.02}
    flow = run_theory(model, {"R0": 0.2}, [1, 10], method=method, samples=2e5)
    mean, error = compute_mean_and_error(
        run_simulation(model, {"R0": 0.2}, [1, 10], N=5000, replicas=32).eps_g
    )
    assert np.all(abs(mean - flow.eps_g) < 4.5 * np.hypot(error, flow.eps_g_err))
