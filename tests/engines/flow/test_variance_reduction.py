"""Compares each method of a sampling plan with the same plan without it."""

import math

import numpy as np
import pytest

from fastar.engines.flow.averaging.exact import FormulaAveraging
from fastar.engines.flow.averaging.monte_carlo import MonteCarloAveraging
from fastar.engines.flow.rates import RateEvaluator
from fastar.engines.sampling.antithetic import NOT_REFLECTED
from fastar.engines.sampling.plan import IMPORTANCE_REASONS, JUMP_WIDTH_RATIO, JUMPS_ACROSS
from fastar.model.state import State
from fastar.runner.spec import build_problem, load_spec
from tests.support import AR

EPOCHS = np.arange(200)  # they measure a standard deviation to 5%
NEAR_TEACHER = math.cos(1e-3)  # R0 of a student at that angle to its teacher
PERCEPTRON = {"rule": "ensemble", "teachers": 1, "R_B": 1.0, "eta": 1.0}
HEBB = PERCEPTRON | {"kappa": math.inf}


def sample_rates(model, R0, **overrides):
    """Return rates[epoch, :] with the pilot's plan, in which `overrides` replace entries."""
    options = {"method": "monte-carlo", "samples": 4e4}
    spec = {"model": model, "start": {"R0": R0}, "alpha": {"at": [1]}, "theory": options}
    problem = build_problem(load_spec(spec), "theory", 0)
    rates = RateEvaluator(problem.averaging)
    states = State(*(np.stack([part] * len(EPOCHS)) for part in problem.start.state))
    rates.evaluate_states(states.select(slice(1)), np.zeros(1), EPOCHS[:1])  # makes the plan
    for name, value in overrides.items():
        rates._sampling_state[name][...] = value
    along, across, _ = rates.evaluate_states(states, np.zeros(len(EPOCHS)), EPOCHS)
    return np.hstack([along.reshape(len(EPOCHS), -1), across.reshape(len(EPOCHS), -1)])


def assert_less_noise(rates, control, factor):
    """Assert that the means agree, and that one rate's deviation is less by over `factor`."""
    error = np.hypot(rates.std(axis=0), control.std(axis=0)) / len(EPOCHS) ** 0.5
    assert np.all(abs(rates.mean(axis=0) - control.mean(axis=0)) < 4.5 * error + 1e-14)
    assert np.any(factor * rates.std(axis=0) < control.std(axis=0))


@pytest.mark.parametrize(
    ("model", "overrides", "factor"),
    [
        pytest.param(PERCEPTRON, {"width_ratios": 0}, 50, id="importance, rare outputs"),
        pytest.param(AR, {"width_ratios": 0}, 4, id="importance, jump"),
        pytest.param(AR, {"known_coefficient": 0}, 30, id="control variate"),
        pytest.param(HEBB, {"reflection": NOT_REFLECTED}, 10, id="antithetic"),
    ],
)
def test_plan_lowers_the_variance_and_keeps_the_mean(model, overrides, factor):
    assert_less_noise(
        sample_rates(model, NEAR_TEACHER), sample_rates(model, NEAR_TEACHER, **overrides), factor
    )


def test_alignment_lowers_the_variance_and_keeps_the_mean(monkeypatch):
    aligned = sample_rates(PERCEPTRON, 0.5)
    monkeypatch.setattr("fastar.engines.sampling.plan.MAX_ALIGNED_STUDENTS", 0)
    assert_less_noise(aligned, sample_rates(PERCEPTRON, 0.5), 2)


@pytest.mark.parametrize("factor", [1 / 4, 4])
def test_jump_width_ratio_is_near_the_optimum(factor):
    ratios = factor * JUMP_WIDTH_RATIO * np.eye(len(IMPORTANCE_REASONS))[JUMPS_ACROSS]
    chosen, other = (
        sample_rates(AR, NEAR_TEACHER),
        sample_rates(AR, NEAR_TEACHER, width_ratios=ratios),
    )
    assert 1.5 * chosen[:, 0].std() < other[:, 0].std()


@pytest.mark.parametrize(("averaging", "degree"), [(FormulaAveraging, 1), (MonteCarloAveraging, 3)])
def test_stencil_is_exact_for_polynomials(averaging, degree):
    function, u = np.polynomial.Polynomial([0.3, -1.1, 0.7, 1.9][: degree + 1]), 0.4
    stencil = averaging.precision.stencil
    estimate = sum(u * (a + u * (b + u * c)) * function(node) for node, a, b, c in stencil)
    assert estimate == pytest.approx(function(u) - function(0), rel=1e-13)
