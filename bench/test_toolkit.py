"""A user's rule with the toolkit's functions, beside the same rule with those of `math`."""

import math

import pytest

import fastar
from bench.activation_rule import build_rule_with_activation
from bench.meter import measure_seconds
from bench.workloads import run_spec
from fastar import toolkit

WITH_MATH = {
    "tanh": math.tanh,
    "log": math.log,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "softplus": lambda x: math.log1p(math.exp(x)),
}


def prepare_sampling(model, size):
    flow = fastar.flow({"model": model, "theory": {"samples": size}}, threads=1)
    return lambda: flow(Q=1.0, R=0.3)


def prepare_simulation(model, size):
    N, replicas = 300, 16
    options = {"method": "overlaps", "N": N, "replicas": replicas}
    spec = {"model": model, "alpha": {"at": [size / (N * replicas)]}, "simulation": options}
    return lambda: run_spec(spec)


@pytest.mark.parametrize("engine", [prepare_sampling, prepare_simulation])
@pytest.mark.parametrize("name", WITH_MATH)
def test_rule_with_toolkit_activation(meter, name, engine):
    patterns = round(meter.scale_work(1e7))

    def prepare_work(activation):
        return engine({"rule": build_rule_with_activation(activation), "K": 2, "M": 2}, patterns)

    def measure_baseline():
        slow = prepare_work(WITH_MATH[name])
        return min(measure_seconds(slow) for _ in range(3)) / patterns

    meter.report(
        meter.measure_best(prepare_work(getattr(toolkit, name)), warm_up=True) / patterns,
        measure_baseline,
    )
