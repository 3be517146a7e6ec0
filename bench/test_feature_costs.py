"""What each feature of a model costs a simulation, as `over_plain`: its time over that without.

If FASTAR_OTHER_CHECKOUT names a directory, plain models are also timed there, in alternation.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.meter import measure_seconds
from bench.workloads import AR, MODELS, SGD, build_simulation_spec, run_spec

ENGINES = {
    "overlaps": {"method": "overlaps", "N": 2000, "replicas": 16},
    "weights": {"method": "weights", "N": 2000},
}
FEATURES = {
    "sphere": ({"sphere": True}, {}),
    "clusters": ({}, {"weights": [1, 2], "variances": [1, 0.5]}),
    "clusters with means": ({}, {"weights": [1, 2], "means": [[1, 0], [0, 1]]}),
    "256 clusters": ({}, {"weights": [1] * 256}),
    "spikes": ({}, {"spikes": [1, 0.5]}),
    "drift": ({}, {"drift": 0.1}),
}
ROUNDS = 3


def build_spec(meter, model, options, work=0.2):
    return build_simulation_spec(model, meter.scale_work(work), **options)[0]


def compare_times(meter, spec, plain):
    """Report the time of `spec` over that of `plain`, each without its set-up time."""

    def measure_setup(spec):
        return min(measure_seconds(run_spec, spec | {"alpha": {"at": [0]}}) for _ in range(ROUNDS))

    cost = meter.measure_best(lambda: run_spec(spec), ROUNDS, warm_up=True) - measure_setup(spec)
    without = min(measure_seconds(run_spec, plain) for _ in range(ROUNDS)) - measure_setup(plain)
    meter.report(cost, lambda: without, over_plain=cost / without)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_layers(meter, engine):
    plain = build_spec(meter, SGD, ENGINES[engine])
    compare_times(meter, plain | {"model": SGD | {"eta2": 0.5}}, plain)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("model", [AR, SGD], ids=["ar", "sgd"])
@pytest.mark.parametrize("name", FEATURES)
def test_feature(meter, name, model, engine):
    plain, (keys, data) = build_spec(meter, model, ENGINES[engine]), FEATURES[name]
    compare_times(meter, plain | {"model": model | keys, "data": data}, plain)


def add_blocks(spec, blocks):
    return spec | {"data": {"spectrum": [1 / (1 + b) for b in range(blocks)]}}


@pytest.mark.parametrize("blocks", [2, 10, 50, 200])
def test_overlap_space_on_blocks(meter, blocks):
    plain = build_spec(meter, SGD, ENGINES["overlaps"], work=0.6 / blocks)
    compare_times(meter, add_blocks(plain, blocks), plain)


def test_overlap_space_on_blocks_at_a_billion_inputs(meter):
    small, large = (
        add_blocks(build_spec(meter, SGD, ENGINES["overlaps"] | {"N": N}, work=0.02), 10)
        for N in (2000, 10**9)
    )
    compare_times(meter, large, small)


TIMED = """
import json, sys, time, fastar
spec, times = json.loads(sys.argv[1]), []
for _ in range(5):
    start_time = time.perf_counter()
    fastar.run(spec, threads=1)
    times.append(time.perf_counter() - start_time)
print(min(times))
"""


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rule", MODELS)
def test_plain_model_against_another_checkout(meter, rule, engine):
    if "FASTAR_OTHER_CHECKOUT" not in os.environ:
        pytest.skip("FASTAR_OTHER_CHECKOUT names no checkout")
    spec = build_spec(meter, MODELS[rule], ENGINES[engine] | {"N": 300})
    times = {Path(__file__).parents[1]: [], os.environ["FASTAR_OTHER_CHECKOUT"]: []}

    def time_both():
        for directory, measured in times.items():
            command = [sys.executable, "-c", TIMED, json.dumps(spec)]
            measured.append(float(subprocess.check_output(command, cwd=directory)))

    meter.measure_best(time_both, rounds=2)
    here, there = map(min, times.values())
    meter.report(here, lambda: there, over_the_other=here / there)
