"""Shapes that nothing was tuned to, through Python and through the command line."""

import numpy as np
import pytest

import fastar
from bench.meter import measure_bag_cost, measure_seconds
from bench.workloads import (
    AR,
    ENSEMBLE,
    MODELS,
    build_simulation_spec,
    get_baseline,
    run_cli,
    run_spec,
    run_spec_by_cli,
)


def build_case(rule, method, N, replicas=1, inputs="gaussian", **keys):
    id_parts = [rule, method, f"N={N}", *(f"{key}={value}" for key, value in keys.items())]
    id_parts += [f"replicas={replicas}"] * (replicas > 1) + [inputs] * (inputs != "gaussian")
    options = {"method": method, "N": N, "replicas": replicas, "inputs": inputs}
    return pytest.param(MODELS[rule] | keys, options, id=" ".join(id_parts))


SIMULATIONS = [
    *(build_case(rule, method, 17) for rule in MODELS for method in ("weights", "auto")),
    *(
        build_case("ar", "weights", N, inputs=inputs)
        for N in (10_007, 1_000_003)
        for inputs in ("gaussian", "binary")
    ),
    build_case("ar", "weights", 17, inputs="binary"),
    build_case("ar", "weights", 17, replicas=10_000),
    build_case("ar", "overlaps", 17, replicas=10_000),
    build_case("ar", "auto", 17, K=1, M=1, L=1),
    build_case("sgd", "auto", 33),
    build_case("sgd", "auto", 101),
    build_case("sgd", "auto", 1301, K=20, M=20),
    build_case("ar", "auto", 43, K=20, M=20),
    build_case("sgd", "auto", 43, K=20, M=20),
    build_case("ar", "weights", 1001, K=1, M=20),
    build_case("sgd", "weights", 1001, K=20, M=20, weight_decay=0.01),
    build_case("ensemble", "auto", 17, teachers=1),
    *(
        build_case(rule, method, N, replicas=5, **keys)
        for rule, N, keys in [
            ("ar", 301, {}),
            ("ar", 301, {"K": 5, "M": 5}),
            ("ar", 301, {"K": 20, "M": 20}),
            ("sgd", 301, {"K": 20, "M": 20}),
            ("ar", 301, {"L": 20}),
            ("ar", 301, {"L": 100}),
            ("ensemble", 301, {"teachers": 100}),
            ("ensemble", 2003, {"teachers": 1000}),
        ]
        for method in ("weights", "overlaps")
    ),
]


@pytest.mark.parametrize(("model", "options"), SIMULATIONS)
def test_simulation(meter, model, options):
    """What a run takes before its first pattern is given apart, as `setup`."""
    options = options | {"replicas": min(options["replicas"], 16)} if meter.is_untimed else options
    spec, patterns = build_simulation_spec(model, meter.scale_work(0.4), **options)
    total = meter.measure_best(lambda: run_spec(spec), rounds=2, warm_up=True)
    setup = measure_seconds(run_spec, spec | {"alpha": {"at": [0]}})
    meter.report((total - setup) / patterns, get_baseline(model, options["N"]), setup=setup)


@pytest.mark.parametrize(
    ("method", "K", "M", "L"),
    [
        *(("monte-carlo", *sizes) for sizes in [(1, 1, 1), (2, 2, 100), (5, 5, 3), (20, 20, 3)]),
        *(("exact", K, K, 3) for K in range(3, 11)),
    ],
)
def test_right_hand_side(meter, method, K, M, L):
    samples = max(meter.scale_work(3e7) // (L * (K + M)), 1e4)
    theory = {"method": method, "samples": samples}
    flow = fastar.flow({"model": AR | {"K": K, "M": M, "L": L}, "theory": theory}, threads=1)
    Q, R = 0.9 * np.eye(K) + 0.1, 0.3 * np.eye(K, M) + 0.02
    cost = meter.measure_best(lambda: flow(Q, R), rounds=2, warm_up=True)
    meter.report(
        cost if method == "exact" else cost * 1e6 / samples, lambda: 1e6 * measure_bag_cost(K, M, L)
    )


def build_whole_runs(scale):
    dense = {"end": 1000, "step": 1000 / (1e5 * scale)}
    sampled = {"method": "monte-carlo", "samples": 1e6 * scale}
    many = {"model.kappa": {"from": 0, "to": 2, "count": 1e4 * scale}}
    return {
        "exact flow, 1e5 outputs": {"alpha": dense, "theory": {}},
        "simulation, 1e5 outputs": {"alpha": dense, "simulation": {"N": 301, "replicas": 8}},
        "monte-carlo flow to 1e10": {"alpha": {"end": 1e10}, "theory": sampled},
        "sweep of 1e4 flows": {
            "model": ENSEMBLE,
            "alpha": {"end": 1e3},
            "theory": {},
            "sweep": many,
        },
    }


@pytest.mark.parametrize("interface", ["python", "command"])
@pytest.mark.parametrize("name", build_whole_runs(1))
def test_whole_run(meter, tmp_path, name, interface):
    def spec(scale):
        return {"model": AR, "start": {"R0": 0.1}} | build_whole_runs(scale)[name]

    run_spec(spec(0.01))
    work = run_spec if interface == "python" else lambda spec: run_spec_by_cli(spec, tmp_path)
    meter.report(meter.measure_best(lambda: work(spec(meter.scale_work(1))), rounds=1))


@pytest.fixture(scope="module")
def large_file(tmp_path_factory, request):
    """1 GB: 10⁴ replicas at 1,000 times."""
    replicas = 16 if request.config.getoption("benchmark_disable") else 10_000
    simulation, directory = {"N": 30, "replicas": replicas}, tmp_path_factory.mktemp("large")
    run_spec_by_cli(
        {"model": AR, "alpha": {"end": 100, "step": 0.1}, "simulation": simulation}, directory
    )
    return directory / "spec.h5"


@pytest.mark.parametrize("action", ["load", "info", "plot", "export"])
def test_a_file_of_a_gigabyte(meter, large_file, action):
    def work():
        if action == "load":
            return fastar.load(large_file)["simulation"].eps_g.mean("replica")
        return run_cli(action, large_file, cwd=large_file.parent)

    meter.report(meter.measure_best(work, rounds=1), gigabytes=large_file.stat().st_size / 1e9)
