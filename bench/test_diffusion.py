"""The diffusion. The target for one replica of `ar` to α = 10¹² is a fifth of `flow_cost()`."""

import tomllib

import pytest

from bench.meter import measure_seconds
from bench.workloads import AR, run_spec
from fastar.cli.examples import EXAMPLES_DIRECTORY


def build_spec(meter, lam, N, replicas):
    simulation = {
        "method": "diffusion",
        "N": N,
        "replicas": max(int(meter.scale_work(replicas)), 1),
    }
    model = AR | {"lam": lam}
    return {"model": model, "start": {"R0": 0.1}, "alpha": {"end": 1e12}, "simulation": simulation}


@pytest.mark.parametrize("N", [10**3, 10**6, 10**9, 10**12])
@pytest.mark.parametrize("lam", [0.1, 0.03], ids=["learning", "trapped"])
def test_a_replica(meter, lam, N):
    spec = build_spec(meter, lam, N, 16)
    meter.report(meter.measure_best(lambda: run_spec(spec), warm_up=True) / 16)


def test_two_threads(meter):
    spec = build_spec(meter, 0.1, 10**6, 100)
    two = meter.measure_best(lambda: run_spec(spec, threads=2), warm_up=True)
    meter.report(two, two_threads=min(measure_seconds(run_spec, spec) for _ in range(3)) / two)


def test_the_plateau_study(meter):
    """The target is two minutes."""
    spec = tomllib.loads((EXAMPLES_DIRECTORY / "study-plateau.toml").read_text("utf-8"))
    spec["simulation"]["replicas"] = int(meter.scale_work(spec["simulation"]["replicas"]))
    meter.report(meter.measure_best(lambda: run_spec(spec, threads=2), rounds=1))
