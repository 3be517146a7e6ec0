"""The time that `fastar check` estimates, against that which the run takes."""

import math
import time

import pytest

import fastar
from fastar import Parameter, Rule
from fastar.runner.execution import estimation
from fastar.runner.execution.estimation import estimate_resources
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec


def compute_output(fields):
    """Return the network's output, by functions that are slow and do not vectorise."""
    total = 0.0
    for h in fields:
        total += math.tanh(h) + 0.01 * math.sin(h) + 0.001 * math.sin(3 * h)
    return total


def step(x, y, p, f):
    residual = compute_output(y) - compute_output(x) + 0.1 * p.normal[0]
    for k in range(len(x)):
        f[k] = p.eta * residual / math.cosh(x[k]) ** 2


def error(x, y, p):
    return (compute_output(y) - compute_output(x)) ** 2 / 2


RULE = Rule(step, error=error, parameters={"eta": Parameter(0.5)}, fixed={"L": 1}, normals=1)
CUSTOM = {"model": {"rule": RULE, "K": 2, "M": 2}, "start": {"R0": 0.1}}
AR = {"model": {"rule": "ar", "K": 2, "M": 2, "L": 3, "lam": 0.1}, "start": {"R0": 0.1}}
SGD = {"model": {"rule": "sgd", "K": 5, "M": 5, "eta": 0.3}, "start": {"R0": 0.1}}
SAMPLED = {"method": "monte-carlo"}
ETAS = {"sweep": {"model.eta": {"from": 0.1, "to": 1, "count": 20}}}

SPECS = {
    "own, overlaps": CUSTOM | {"alpha": {"end": 1e4}, "simulation": {"N": 1000, "replicas": 8}},
    "own, short runs": CUSTOM
    | ETAS
    | {"alpha": {"end": 1}, "simulation": {"N": 100, "replicas": 4}},
    "own, weights": CUSTOM | {"alpha": {"end": 4e5}, "simulation": {"N": 20, "replicas": 4}},
    "own, flow": CUSTOM | {"alpha": {"end": 100, "per_decade": 5}, "theory": {}},
    "own, flow on many samples": CUSTOM | {"alpha": {"end": 10}, "theory": {"samples": 1e6}},
    "ar, many samples": AR | {"alpha": {"end": 1e6}, "theory": SAMPLED | {"samples": 2e6}},
    "sgd, sampled": SGD | {"alpha": {"end": 1e4}, "theory": SAMPLED},
    "ar, threshold": AR | {"threshold": SAMPLED | {"parameter": "lam", "between": [0.03, 0.1]}},
    "ar, fixed points": AR | {"fixed_points": SAMPLED | {"samples": 1e6}},
}


@pytest.mark.parametrize("name", SPECS)
def test_estimated_time(meter, monkeypatch, name):
    """Target: within a factor of 3. Times are the process's own, so a busy machine will do."""
    if meter.is_untimed:
        monkeypatch.setattr(estimation, "CALIBRATION_SECONDS", 0.1)
    plan = RunPlan(load_spec(SPECS[name]))
    guess, timed = (
        sum(estimate_resources(plan, 1, slowdowns).core_seconds.values())
        for slowdowns in ({}, estimation.measure_slowdowns(plan))
    )
    start_time = time.process_time()
    meter.measure_best(lambda: meter.is_untimed or fastar.run(SPECS[name], threads=1), rounds=1)
    actual = time.process_time() - start_time
    meter.report(actual, estimate_over_actual=timed / actual, quick_over_actual=guess / actual)
