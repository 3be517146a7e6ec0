"""The main benchmarks. docs/performance.md gives their figures."""

import math
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import fastar
from bench import baselines
from bench.meter import flow_cost, measure_seconds
from bench.workloads import (
    AR,
    ENSEMBLE,
    MODELS,
    SGD,
    build_simulation_spec,
    get_baseline,
    run_spec,
    run_spec_by_cli,
)

USERS_AR = Path(__file__).with_name("user_ar.py").read_text("utf-8")
STATE = np.array([[1.0, 0.2], [0.2, 1.3]]), np.array([[0.5, 0.1], [-0.2, 0.6]])


def measure_per_pattern(meter, model, **options):
    spec, patterns = build_simulation_spec(model, meter.scale_work(1.0), **options)
    return meter.measure_best(lambda: run_spec(spec), warm_up=True) / patterns


def measure_best(work):
    return min(measure_seconds(work) for _ in range(4))


@pytest.mark.parametrize("N", [300, 2000, 10_000])
@pytest.mark.parametrize("inputs", ["gaussian", "binary"])
@pytest.mark.parametrize("rule", MODELS)
def test_weights(meter, rule, inputs, N):
    cost = measure_per_pattern(meter, MODELS[rule], N=N, inputs=inputs, method="weights")
    meter.report(cost, get_baseline(MODELS[rule], N))


@pytest.mark.parametrize("N", [300, 2000, 10_000])
@pytest.mark.parametrize("rule", ["ar", "sgd"])
def test_weights_of_twenty_units(meter, rule, N):
    model = MODELS[rule] | {"K": 20, "M": 20}
    meter.report(measure_per_pattern(meter, model, N=N, method="weights"), get_baseline(model, N))


@pytest.mark.parametrize(
    ("rule", "replicas", "N"),
    [("ar", 1, 300), ("ar", 16, 300), ("ar", 16, 10_000), ("ensemble", 16, 300), ("sgd", 16, 500)],
)
def test_overlaps(meter, rule, replicas, N):
    cost = measure_per_pattern(meter, MODELS[rule], N=N, replicas=replicas, method="overlaps")
    meter.report(cost, get_baseline(MODELS[rule], N))


def test_overlaps_at_a_million_inputs(meter):
    options = {"replicas": 16, "method": "overlaps"}
    cost = measure_per_pattern(meter, AR, N=10**6, **options)
    spec, patterns = build_simulation_spec(AR, meter.scale_work(1.0), N=300, **options)
    meter.report(
        cost,
        get_baseline(AR, 10**6),
        over_N_300=cost * patterns / measure_best(lambda: run_spec(spec)),
    )


def test_monte_carlo(meter):
    """Per bag, and with the factor by which its bags have less variance in dR than plain ones."""
    samples, (Q, R), rng = int(meter.scale_work(2**20)), STATE, np.random.default_rng(0)
    spec = {"model": AR, "theory": {"method": "monte-carlo", "samples": samples}}
    flows = [fastar.flow(spec | {"seed": seed}, threads=1) for seed in range(16)]
    cost = meter.measure_best(lambda: flows[0](*STATE), warm_up=True) * 1e6 / samples
    C = np.block([[Q, R], [R.T, np.eye(2)]])
    plain = [baselines.ar_flow_sample(C, 2, 0.1, 3, samples, rng)[1] for _ in flows]
    actual = [flow(*STATE)[1] for flow in flows]
    meter.report(cost, flow_cost, less_variance=np.var(plain, 0).sum() / np.var(actual, 0).sum())


def build_engine_spec(meter, engine, model=AR):
    if engine == "monte-carlo":
        theory = {"method": engine, "samples": meter.scale_work(1e6)}
        return {"model": model, "start": {"R0": 0.2}, "alpha": {"at": [3]}, "theory": theory}
    spec = build_simulation_spec(AR, meter.scale_work(1.0), N=300, replicas=16, method=engine)[0]
    return spec | {"model": model}


@pytest.mark.parametrize("engine", ["weights", "overlaps", "monte-carlo"])
def test_two_threads(meter, engine):
    spec = build_engine_spec(meter, engine)
    two = meter.measure_best(lambda: run_spec(spec, threads=2), warm_up=True)
    meter.report(two, two_threads=measure_best(lambda: run_spec(spec)) / two)


@pytest.mark.parametrize("engine", ["weights", "overlaps", "monte-carlo"])
def test_a_users_rule(meter, tmp_path, engine):
    (tmp_path / "user.py").write_text(USERS_AR)
    spec = build_engine_spec(meter, engine, AR | {"rule": f"{tmp_path}/user.py:user_ar"})
    cost = meter.measure_best(lambda: run_spec(spec), warm_up=True)
    meter.report(cost, over_built_in=cost / measure_best(lambda: run_spec(spec | {"model": AR})))


def test_compiling_a_new_rule(meter, tmp_path):
    """The whole command, for the Monte Carlo flow and a simulation."""
    tables = {"theory": {"method": "monte-carlo", "samples": 1e4}, "simulation": {"N": 100}}
    spec = {"model": AR, "alpha": {"at": [1]}} | tables
    run_spec(spec)
    (tmp_path / "user.py").write_text(USERS_AR.replace("p.lam *", f"{random.random()} * p.lam *"))
    work = partial(run_spec_by_cli, spec | {"model": AR | {"rule": "user.py:user_ar"}}, tmp_path)
    meter.report(meter.measure_best(work, rounds=1), again=measure_seconds(work))


def test_exact_right_hand_side(meter):
    flow, calls = fastar.flow({"model": AR}), 1000
    cost = meter.measure_best(lambda: [flow(*STATE) for _ in range(calls)], warm_up=True) / calls
    meter.report(cost, flow_cost)


@pytest.mark.parametrize(
    ("model", "R0"),
    [(AR, 0.1), (AR | {"lam": 0.03}, 0.1), (AR, 0.0), (ENSEMBLE | {"teachers": 1000}, 0.0)],
    ids=["learns", "trapped", "plateau", "1000 teachers"],
)
def test_exact_trajectory(meter, model, R0):
    spec = {"model": model, "start": {"R0": R0}, "alpha": {"end": 1e12}, "theory": {}}
    meter.report(meter.measure_best(lambda: run_spec(spec), warm_up=True))


def compute_erf_committee_rates(_, y, eta=0.5, K=2):
    """Saad and Solla's equations for T = 1 in plain NumPy."""
    Q, R = y[: K * K].reshape(K, K), y[K * K :].reshape(K, K)
    C, w = np.block([[Q, R], [R.T, np.eye(K)]]), np.repeat([-1.0, 1.0], K)
    ones = 1 + C.diagonal()
    determinants = np.outer(ones[:K], ones) - C[:K] ** 2
    slopes = eta * w * 2 / math.pi / np.sqrt(determinants)
    drift = slopes @ C - (slopes * C[:K]).sum(axis=1)[:, None] * C[:K] / ones[:K, None]
    pairs = np.indices((K, K)).reshape(2, -1).T
    blocks = np.eye(2) + C[pairs[:, :, None], pairs[:, None, :]]
    tilted = C - C[pairs].transpose(0, 2, 1) @ np.linalg.solve(blocks, C[pairs])
    scale = np.sqrt(1 + tilted.diagonal(axis1=1, axis2=2))
    residuals = np.arcsin(tilted / scale[:, :, None] / scale[:, None, :]) @ w @ w
    diffusion = (2 * eta / math.pi) ** 2 * residuals.reshape(K, K) / np.sqrt(determinants[:, :K])
    return np.concatenate(
        [(drift[:, :K] + drift[:, :K].T + diffusion).ravel(), drift[:, K:].ravel()]
    )


def test_exact_sgd_against_scipy(meter):
    Q0, R0 = np.diag([0.2, 0.3]), 0.01 * np.eye(2)
    start = {"Q0": Q0.tolist(), "R0": 0.01}
    spec = {"model": SGD, "start": start, "alpha": {"end": 1000}, "theory": {"rtol": 1e-7}}
    actual = run_spec(spec)["theory"]
    arguments = (
        compute_erf_committee_rates,
        (0, 1000),
        np.ravel([Q0, R0]),
        "DOP853",
        actual.alpha.values,
    )
    solve_with_scipy = partial(solve_ivp, *arguments, rtol=1e-7, atol=1e-10)
    np.testing.assert_allclose(
        actual.Q.values.reshape(-1, 4), solve_with_scipy().y[:4].T, atol=1e-4
    )
    meter.report(meter.measure_best(lambda: run_spec(spec)), lambda: measure_best(solve_with_scipy))


BETWEEN = {"parameter": "lam", "between": [0.03, 0.1]}
ANALYSES = {
    "lam_c": {"threshold": BETWEEN},
    "fold": {"threshold": BETWEEN | {"kind": "fold"}},
    "fold, diagonal": {"threshold": BETWEEN | {"kind": "fold", "subspace": "diagonal"}},
    "fold, full": {"threshold": BETWEEN | {"kind": "fold", "subspace": "full"}},
    "fixed points": {"fixed_points": {}},
    "fixed points, full": {"fixed_points": {"subspace": "full"}},
    "flow field": {"flow_field": {}},
}


@pytest.mark.parametrize("name", ANALYSES)
def test_analysis(meter, name):
    spec = {"model": AR | {"lam": 0.03}, "start": {"R0": 0.1}} | ANALYSES[name]
    meter.report(meter.measure_best(lambda: run_spec(spec), rounds=2))
