"""Whole runs of each model feature, small and large, through Python and the command line."""

import numpy as np
import pytest

from bench.meter import measure_seconds
from bench.workloads import AR, SGD, run_cli, run_spec, run_spec_by_cli


def build_asymmetric_start(K):
    R0 = np.random.default_rng(0).uniform(0, 0.3 / K, (K, K))
    return {"Q0": np.diag(np.linspace(0.3, 0.5, K)).tolist(), "R0": R0.tolist()}


def build_sgd(K, data=None, end=1e4, **keys):
    model = SGD | {"K": K, "M": K, "noise": 0.1} | keys
    return {
        "model": model,
        "data": data or {},
        "start": build_asymmetric_start(K),
        "alpha": {"end": end},
    }


def build_spectrum(blocks):
    return {"spectrum": np.geomspace(1, 1e-3, blocks).tolist()}


def build_clusters(count):
    return {"means": np.random.default_rng(0).normal(0, 0.5, (count, 2)).tolist()}


def add_simulation(spec, **options):
    return spec | {"simulation": {"N": 2003, "replicas": 8} | options}


def add_diffusion(spec, replicas):
    return add_simulation(spec, method="diffusion", N=10**5, replicas=replicas)


def add_optimum(spec, pieces):
    optimum = {"parameter": "eta", "between": [0, 3], "alpha": 30, "pieces": pieces}
    return {table: keys for table, keys in spec.items() if table != "alpha"} | {"optimum": optimum}


FLOW, TRAP = {"theory": {}}, {"model": AR | {"lam": 0.03}, "alpha": {"end": 1e9}}
SMALL_AND_LARGE = {
    "two layers, K = 2 and 8": [build_sgd(K, eta2=0.3) | FLOW for K in (2, 8)],
    "sphere, K = 2 and 8": [build_sgd(K, sphere=True) | FLOW for K in (2, 8)],
    "tanh, K = 1 and 4": [build_sgd(K, activation="tanh") | FLOW for K in (1, 4)],
    "3 and 100 blocks": [build_sgd(2, build_spectrum(count)) | FLOW for count in (3, 100)],
    "2 and 64 clusters": [build_sgd(2, build_clusters(count)) | FLOW for count in (2, 64)],
    "simulated, 3 and 100 blocks": [
        add_simulation(build_sgd(2, build_spectrum(n), 100)) for n in (3, 100)
    ],
    "simulated, 8 and 512 replicas of clusters": [
        add_simulation(build_sgd(2, build_clusters(4), 100), replicas=count) for count in (8, 512)
    ],
    "simulated drift, K = 2 and 8": [
        add_simulation(build_sgd(K, {"drift": 0.01}, 100)) for K in (2, 8)
    ],
    "diffusion, 1 and 200 replicas": [add_diffusion(TRAP, count) for count in (1, 200)],
    "diffusion, K = 2 and 5": [add_diffusion(build_sgd(K), 4) for K in (2, 5)],
    "optimum, 2 and 200 pieces": [add_optimum(build_sgd(1), pieces) for pieces in (2, 200)],
    "optimum, K = 2 and 5": [add_optimum(build_sgd(K), 5) for K in (2, 5)],
    "fixed points, K = 1 and 3": [
        build_sgd(K, {"drift": 0.01}) | {"fixed_points": {}} for K in (1, 3)
    ],
}


@pytest.mark.parametrize("interface", ["python", "command"])
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", SMALL_AND_LARGE)
def test_whole_run(meter, tmp_path, name, size, interface):
    if meter.is_untimed and (size, interface) != ("small", "python"):
        pytest.skip("the small run shows that it works")
    spec = SMALL_AND_LARGE[name][size == "large"]
    work = run_spec if interface == "python" else lambda spec: run_spec_by_cli(spec, tmp_path)
    meter.report(meter.measure_best(lambda: work(spec), rounds=1, warm_up=interface == "python"))


def test_a_tenth_more_replicas(meter, tmp_path):
    """By `--extend`, beside the first run."""
    spec = add_simulation(build_sgd(2, end=meter.scale_work(1000)), replicas=80)
    run_spec_by_cli(spec, tmp_path)
    text = (tmp_path / "spec.toml").read_text().replace("replicas = 80", "replicas = 88")
    (tmp_path / "spec.toml").write_text(text)
    extend = "run", "spec.toml", "--extend", "--threads", 1
    cost = meter.measure_best(lambda: run_cli(*extend, cwd=tmp_path), rounds=1)
    meter.report(cost, lambda: measure_seconds(run_spec_by_cli, spec, tmp_path))
