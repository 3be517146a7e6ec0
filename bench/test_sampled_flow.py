"""The Monte Carlo flow at its default settings: the time, and the true error at the worst α."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from bench.meter import measure_seconds
from bench.workloads import AR, SGD, run_spec
from fastar.cli.examples import EXAMPLES_DIRECTORY

SEEDS = 6
PERCEPTRONS = EXAMPLES_DIRECTORY / "perceptrons.py"
REFERENCE = Path(__file__).parents[1] / "tests/reference-frame.json"
SAMPLED = {"method": "monte-carlo"}


def build_committee(activation, K, R0):
    model = SGD | {"K": K, "M": K, "noise": 0.1, "activation": activation}
    return model, {"Q0": np.diag([0.2, 0.3, 0.4][:K]).tolist(), "R0": R0}, 1e4


FLOWS = {
    "perceptron": ({"rule": f"{PERCEPTRONS}:perceptron"}, {}, 1e12),
    "adatron": ({"rule": f"{PERCEPTRONS}:adatron"}, {}, 1e12),
    **{
        f"{activation}, K = {K}, R0 = {R0}": build_committee(activation, K, R0)
        for activation in ("erf", "relu")
        for K, R0 in [(2, 0.05), (3, 0.05), (3, 0.2)]
    },
    "ar": (AR, {"R0": 0.1}, 1e10),
}


def get_reference(name, spec):
    """Return the values of α at which ε_g is known, and ε_g there."""
    if name in ("perceptron", "adatron"):
        (case,) = (c for c in json.loads(REFERENCE.read_text())["cases"] if c["name"] == name)
        return case["alpha"], case["eps_g"]
    exact = run_spec(spec | {"theory": {"method": "exact"}})["theory"]
    return exact.alpha, exact.eps_g.values


@pytest.mark.parametrize("name", FLOWS)
def test_time_to_accuracy(meter, name):
    model, start, end = FLOWS[name]
    spec = {"model": model, "start": start, "alpha": {"end": end}}
    spec["theory"] = SAMPLED | ({"samples": 1e5} if meter.is_untimed else {})
    (alpha, expected), seeds, times, errors = get_reference(name, spec), count(), [], []

    def solve():
        eps_g = run_spec(spec | {"seed": next(seeds)})["theory"].eps_g.sel(
            alpha=alpha, method="nearest"
        )
        errors.append(100 * abs(eps_g.values / expected - 1).max())

    run_spec(spec | {"alpha": {"at": [0.1]}})
    meter.measure_best(lambda: times.append(measure_seconds(solve)), rounds=SEEDS)
    typical = np.sqrt(np.mean(np.square(errors)))
    meter.report(np.mean(times), per_cent=typical, worst_per_cent=max(errors), longest=max(times))


def test_a_threshold(meter):
    table = SAMPLED | {"parameter": "lam", "between": [0.03, 0.1]}
    table |= {"tolerance": 0.1} if meter.is_untimed else {}
    spec, values = {"model": AR, "start": {"R0": 0.1}, "threshold": table}, []
    cost = meter.measure_best(
        lambda: values.append(run_spec(spec)["threshold"].value.item()), rounds=2
    )
    meter.report(cost, per_cent=100 * abs(values[0] / 0.06308 - 1))


@pytest.mark.parametrize("name", ["perceptron", "ar"])
def test_two_threads(meter, name):
    model, start, end = FLOWS[name]
    alpha = {"end": 10 if meter.is_untimed else end}
    spec = {"model": model, "start": start, "alpha": alpha, "theory": SAMPLED}
    two = meter.measure_best(lambda: run_spec(spec, threads=2), warm_up=True)
    meter.report(two, two_threads=min(measure_seconds(run_spec, spec) for _ in range(3)) / two)
