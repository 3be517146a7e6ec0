"""Simulations with scheduled parameters."""

import numpy as np
import pytest

from fastar import Parameter, Rule
from fastar.engines.simulation.engine import RANDOM_BATCH_SIZE
from fastar.numerics.jit.memory import round_up
from tests.engines.schedule.support import (
    LINEAR_UNIT,
    RATE_SCHEDULES,
    compute_linear_unit_error,
    make_step_schedule,
)
from tests.engines.simulation import builtin_rule_reference
from tests.engines.simulation.overlap_reading_rule import OVERLAP_READING_MODEL
from tests.support import AR, SGD, compute_mean_and_error, run_simulation, run_theory


@pytest.mark.parametrize(
    ("model", "rates"),
    [
        (AR, {"lam": "steps"}),
        (SGD, {"eta": "log", "noise": "sawtooth", "weight_decay": "periodic steps"}),
        (OVERLAP_READING_MODEL, {"gamma": "linear"}),
    ],
)
def test_weight_space_matches_numpy_reference(model, rates):
    N, L = 98, model.get("L", 1)  # N × (1/N) rounds below 1, and breakpoints lie within bags
    schedule = {key: RATE_SCHEDULES[name][0] for key, name in rates.items()}
    options = {"N": N, "save_weights": True, "seed": 3, "schedule": schedule}
    first, last = (run_simulation(model, {"R0": 0.1}, [alpha], **options) for alpha in (0, 4))
    name = model["rule"] if isinstance(model["rule"], str) else "overlap-reading"
    patterns_per_batch = max(RANDOM_BATCH_SIZE // (L * round_up(N, 8)), 1) * L
    patterns = builtin_rule_reference.PatternSource(
        3, 0, N, patterns_per_batch, False, name != "ar"
    )
    values = model | {key: RATE_SCHEDULES[name][1] for key, name in rates.items()}
    learn = builtin_rule_reference.LEARN_FUNCTIONS[name]
    J = learn(first.J.values[0], first.B.values[0], patterns, int(last.patterns[0]), **values)
    np.testing.assert_allclose(last.J[0], J, rtol=0, atol=1e-11)


def make_model_with_rate(rate):
    """Return a model whose `step`, `bag` and `error` all depend on `rate(p)`."""

    def step(x, y, p, f):
        f[0] = rate(p) * (y[0] - x[0])
        return y[0] * x[0]

    def bag(x, y, mean, p, g):
        g[0] = 0.1 * rate(p) * mean * y[0]

    def error(x, y, p):
        return rate(p) * (x[0] - y[0]) ** 2

    rule = Rule(step, bag=bag, error=error, parameters={"eta": Parameter(1.0)})
    return {"rule": rule, "L": 5}


@pytest.mark.parametrize("options", [{"method": "overlaps"}, {"inputs": "binary"}])
def test_schedule_equals_rule_that_reads_alpha(options):
    arguments = {"start": {}, "at": [0, 1, 2.5, 4], "N": 64, "test_patterns": 50, **options}
    scheduled = run_simulation(
        make_model_with_rate(lambda p: p.eta),
        schedule={"eta": RATE_SCHEDULES["log"][0]},
        **arguments,
    )
    alpha_dependent = run_simulation(make_model_with_rate(lambda p: 1 / (1 + p.alpha)), **arguments)
    for name in ("Q", "R", "eps_g", "eps_test"):
        np.testing.assert_allclose(scheduled[name], alpha_dependent[name], rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("method", ["overlaps", "weights"])
def test_weight_decay_switches_at_exact_pattern(method):
    gamma = make_step_schedule(0, 7, at=[0, 0.2], period=0.3)  # one pattern in three, at N = 10
    at = np.arange(40) / 10
    model = LINEAR_UNIT | {"eta": 1e-30}
    result = run_simulation(model, {}, at, N=10, method=method, schedule={"weight_decay": gamma})
    np.testing.assert_allclose(result.Q[0, :, 0, 0], 0.3 ** (2 * (np.arange(40) // 3)), rtol=1e-12)


@pytest.mark.parametrize("name", ["linear", "periodic steps"])
def test_overlap_space_mean_matches_flow(name):
    (schedule, eta), at = RATE_SCHEDULES[name], [0.5, 2, 4]
    options = {"N": 10_000, "replicas": 32, "method": "overlaps", "schedule": {"eta": schedule}}
    mean, error = compute_mean_and_error(run_simulation(LINEAR_UNIT, {}, at, **options).eps_g)
    flow = run_theory(LINEAR_UNIT, {}, at, schedule={"eta": schedule}).eps_g
    shifted = [compute_linear_unit_error(lambda t: eta(t + 0.25), alpha) for alpha in at]
    assert np.all(abs(mean - flow) < 4 * error) and np.any(abs(mean - shifted) > 8 * error)
