"""Rules with variables and structured data: against NumPy, the other engine and the flow."""

import threading

import numpy as np
import pytest
from scipy import stats

import fastar
from fastar import Rule, Variable
from fastar.engines.simulation import metrics
from fastar.runner.spec import build_problem, load_spec
from tests.engines.simulation.general_reference import ReferenceData, learn_reference
from tests.engines.simulation.model_cases import (
    ALL_DATA_FEATURES,
    BLOCKS,
    CASES,
    CLUSTERS,
    DRIFT,
    MIXING_MODEL,
    SCHEDULES,
    SPIKES,
    START,
    STATEFUL_MODEL,
)
from tests.engines.simulation.support import (
    METHODS,
    P_VALUE_THRESHOLD,
    compute_corrected_p_value,
    save_and_restore,
)
from tests.support import (
    ENSEMBLE,
    FRAME_CASES,
    SGD,
    compute_mean_and_error,
    run_simulation,
    run_theory,
)

STATE_DATASETS = ("Q", "R", "Q_block", "R_block", "v", "rate")


@pytest.fixture
def stub_eps_g(monkeypatch):
    """Skip ε_g in tests of the states. Sampling it for thousands of replicas would take minutes."""
    monkeypatch.setattr(
        metrics, "compute_generalisation_errors", lambda _, students, alpha, *__: 0 * alpha
    )


def assert_matches_reference(case, start, N, inputs):
    options = {"N": N, "replicas": 2, "inputs": inputs, "save_weights": True, "seed": 3}
    first, last = (
        run_simulation(start=start, at=[alpha], **case.tables, **options).isel(replica=1, alpha=0)
        for alpha in (0, 2)
    )
    data_source = ReferenceData(case, first.B.values, 3, 1, inputs == "binary")
    J, variables = learn_reference(case.model, first.J.values, data_source, int(last.patterns))
    expected = {
        "J": J,
        "B": data_source.B,
        "Q": J @ J.T / N,
        "R": J @ data_source.B.T / N,
        **variables,
    }
    if len(data_source.blocks) > 1:
        expected["Q_block"] = [J[:, b] @ J[:, b].T / N for b in data_source.blocks]
        expected["R_block"] = [J[:, b] @ data_source.B[:, b].T / N for b in data_source.blocks]
    for name, value in expected.items():
        np.testing.assert_allclose(last[name], value, rtol=0, atol=1e-11, err_msg=name)


@pytest.mark.usefixtures("stub_eps_g")
@pytest.mark.parametrize(
    ("inputs", "start"), [("gaussian", START), ("binary", START | {"random": True})]
)
@pytest.mark.parametrize("name", CASES)
def test_weight_space_matches_numpy_reference(name, inputs, start):
    assert_matches_reference(CASES[name], start, 43, inputs)


@pytest.mark.usefixtures("stub_eps_g")
@pytest.mark.parametrize(("L", "N"), [(1, 14), (2, 1100), (20, 120)])
def test_weight_space_matches_reference_at_min_N_and_with_one_bag_per_batch(L, N):
    case = CASES["all features"]
    assert_matches_reference(case._replace(model=case.model | {"L": L}), START, N, "gaussian")


@pytest.mark.usefixtures("stub_eps_g")
@pytest.mark.parametrize("name", ["variables, no decay", "d.J", "sphere"])
def test_weight_space_matches_reference_in_windowed_configuration(name):
    data = {
        key: value for key, value in ALL_DATA_FEATURES.items() if key not in ("drift", "weights")
    }
    case = CASES[name]._replace(data=data, schedules={"data.weights": SCHEDULES["data.weights"]})
    assert_matches_reference(case, START, 350, "gaussian")


def compare_engines(N, tables, overlap_overrides=None, replicas=8000):
    """Return `compute_corrected_p_value` of both engines' states for the model in `tables`."""
    arguments = {"start": START, "at": [0.3, 1.5], "N": N, "replicas": replicas} | tables
    results = [
        run_simulation(**arguments, method="weights", seed=1),
        run_simulation(**arguments | (overlap_overrides or {}), method="overlaps", seed=2),
    ]
    return compute_corrected_p_value(results, (*STATE_DATASETS, "R_J", "R_BJ"))


@pytest.mark.usefixtures("stub_eps_g")
@pytest.mark.parametrize("name", CASES)
def test_engines_have_same_distribution_at_min_N(name):
    assert compare_engines(CASES[name].min_N, CASES[name].tables) > P_VALUE_THRESHOLD


@pytest.mark.usefixtures("stub_eps_g")
def test_engines_have_same_distribution_for_spherical_ensemble_and_drifting_sgd():
    assert (
        compare_engines(6, {"model": ENSEMBLE | {"sphere": True}, "start": {"R0": 0.2}})
        > P_VALUE_THRESHOLD
    )
    assert (
        compare_engines(7, {"model": SGD, "data": {"drift": 3}, "start": {"R0": 0.5}})
        > P_VALUE_THRESHOLD
    )


@pytest.mark.usefixtures("stub_eps_g")
@pytest.mark.parametrize("changed_data", [{"drift": 0.7}, {"spikes": 0}, {"weights": [3, 0, 1, 1]}])
def test_distributions_differ_if_data_differ(changed_data):
    case = CASES["all features"]
    assert (
        compare_engines(case.min_N, case.tables, {"data": case.data | changed_data})
        < P_VALUE_THRESHOLD
    )


def compute_max_z_score(result, expected, names):
    """Return the largest |mean − `expected`| of the datasets `names`, in standard errors.

    The term 1e-9 allows for roundoff in a constant, whose standard error is 0.
    """
    moments = {name: compute_mean_and_error(result[name]) for name in names}
    return max(np.max(abs(m - np.array(expected[n])) / (e + 1e-9)) for n, (m, e) in moments.items())


@pytest.mark.parametrize("name", ["drifting teachers", "three blocks"])
def test_mean_matches_reference_flow(name):
    case = FRAME_CASES[name]
    expected = {key: case[key][:2] for key in ("Q", "R", "eps_g")}
    arguments = {"start": case["start"], "at": case["alpha"][:2], "N": 10_000, "replicas": 32}
    with_data, without_data = (
        run_simulation(case["model"], **arguments, data=d) for d in (case["data"], {})
    )
    assert (
        compute_max_z_score(with_data, expected, expected)
        < 4.5
        < compute_max_z_score(without_data, expected, expected)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_mean_matches_flow(name):
    tables = CASES[name].tables | {"start": START, "at": [0.4, 1.5]}
    flow, result = run_theory(**tables), run_simulation(**tables, N=10_000, replicas=48)
    names = [name for name in (*STATE_DATASETS, "eps_g", "agreement") if name in result]
    assert compute_max_z_score(result, flow, names) < 4.5
    late = run_simulation(**tables | {"at": [0.45, 1.6]}, N=10_000, replicas=48)
    assert compute_max_z_score(late, flow, names) > 4.5


@pytest.mark.parametrize("method", METHODS)
def test_replica_is_independent_of_replica_count_threads_and_alpha_grid(method):
    tables = CASES["all features"].tables | {"start": {"random": True}, "N": 31, "method": method}
    many = run_simulation(**tables, at=[0.1, 0.7, 9], replicas=21, threads=2, test_patterns=5)
    few = run_simulation(**tables, at=[9], replicas=3, threads=1, test_patterns=5)
    for name in (*STATE_DATASETS, "eps_g", "eps_test"):
        np.testing.assert_array_equal(few[name], many[name][:3, 2:], err_msg=name)


@pytest.mark.usefixtures("stub_eps_g")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("L", [2, 40])
def test_slices_and_interruptions_preserve_bits(method, L):
    alpha = {"at": np.linspace(0, 30, 31).tolist()}
    tables = {
        "model": MIXING_MODEL | {"L": L, "sphere": True},
        "data": ALL_DATA_FEATURES,
        "alpha": alpha,
    }
    spec = load_spec(tables | {"simulation": {"N": 400, "method": method}})
    problem = build_problem(spec, "simulation", 0)
    problem.compile_kernels()
    job, uninterrupted = problem.create_job(range(1)), problem.create_job(range(1))
    while job.progress < 1:
        job.advance(0.0, 1)
        job = save_and_restore(problem, job)
        timer = threading.Timer(0.002, job.interrupt)
        timer.start()
        job.advance(1e3, 1)
        timer.join()
        job = save_and_restore(problem, job)
    while uninterrupted.progress < 1:
        uninterrupted.advance(1.0, 1)
    np.testing.assert_equal(job.get_result(), uninterrupted.get_result())


@pytest.mark.parametrize("method", METHODS)
def test_observable_is_stored_per_replica(method):
    result = run_simulation(
        STATEFUL_MODEL, START | {"rate": 2.0}, [0, 1], N=20, replicas=3, method=method
    )
    assert result.agreement.dims == ("replica", "alpha") and (result.rate[:, 0] == 2).all()
    np.testing.assert_allclose(result.agreement, result.rate[..., 0] * result.R[..., 1, 1])


@pytest.mark.parametrize("inputs", ["gaussian", "binary"])
def test_held_out_patterns_follow_data_distribution(inputs):
    options = {"N": 60, "replicas": 32, "test_patterns": 4000, "inputs": inputs}
    tested = run_simulation(MIXING_MODEL, START, [0, 1], data=ALL_DATA_FEATURES, **options)
    mean, error = compute_mean_and_error(tested.eps_test - tested.eps_g)
    assert np.all(abs(mean) < 4 * error) and np.all(error < 0.02 * tested.eps_g.mean("replica"))


@pytest.mark.parametrize("method", METHODS)
def test_random_start_is_gaussian_per_block_and_rescaled_on_sphere(method):
    arguments = {"start": {"Q0": 3.0, "random": True}, "at": [0], "N": 23, "data": BLOCKS}
    unscaled = run_simulation(STATEFUL_MODEL, **arguments, replicas=1000, method=method).Q_block[
        :, 0, :, 1, 1
    ]
    for block, size in enumerate([10, 13]):
        assert stats.kstest(23 / 3 * unscaled[:, block], stats.chi2(size).cdf).pvalue > 1e-3
    scaled = run_simulation(
        STATEFUL_MODEL | {"sphere": True}, **arguments, replicas=9, method=method
    )
    np.testing.assert_allclose(
        scaled.Q_block[:, 0, :, 1, 1], unscaled[:9] * 3 / unscaled[:9].sum("block")
    )


def diverging_step(x, y, p, f, d):
    f[0], d.v[0] = 0.1 * y[0], p.v[0] * p.v[0]


def nan_above_two(x, y, p):
    return (2 - p.v[0]) ** 0.5


def constant_error(x, y, p):
    return 1.0


def constant_eps_g(J, B, p):
    return 1.0


DIVERGING_RULE_OPTIONS = {
    "error": constant_error,
    "eps_g": constant_eps_g,
    "variables": {"v": Variable(1.0)},
}


@pytest.mark.parametrize("method", METHODS)
def test_unbounded_variable_gives_status_diverged(method):
    model = {"rule": Rule(diverging_step, **DIVERGING_RULE_OPTIONS)}
    result = run_simulation(model, {}, [0.5, 2], N=1000, method=method).isel(replica=0)
    assert result.status == "diverged" and result.v[1].isnull() and result.Q[1].isnull()
    assert result.v[0] == pytest.approx(2, abs=3e-3)  # 1/(1 − α)


def test_warning_names_failed_observable():
    rule = Rule(diverging_step, observables={"margin": nan_above_two}, **DIVERGING_RULE_OPTIONS)
    with pytest.warns(Warning, match="`margin`"):
        assert run_simulation({"rule": rule}, {}, [0.1, 0.7], N=1000).status == "failed"


@pytest.mark.parametrize(
    ("data", "options", "message", "sufficient_N"),
    [
        (
            {"shares": [1, 9]},
            {"N": 30},
            "N: 30 .* 5 dim.* data.shares .* block 0 with 3; N = 50 ",
            50,
        ),
        ({"shares": [1, 1, 1]}, {"N": 14}, "N: 14 .* block 1 with 4; N = 15 is sufficient", 15),
        (DRIFT, {"N": 5}, "N: 5 .* their drift need 6 dimensions", 6),
        ({"drift": 20.5}, {"N": 20}, "N: 20 .* data.drift = 20.5.* N = 21 is sufficient", 21),
        ({"shares": [1, 9]}, {"N": 60, "method": "overlaps"}, "method: N < 70 needs 'weights'", 70),
    ],
)
def test_too_small_N_error_suggests_sufficient_N(data, options, message, sufficient_N):
    with pytest.raises(fastar.SpecError, match=f"simulation.{message}"):
        run_simulation(STATEFUL_MODEL, {}, [0], data=data, **options)
    result = run_simulation(STATEFUL_MODEL, {}, [0.5], data=data, **options | {"N": sufficient_N})
    assert (result.status == "ok").all()


@pytest.mark.parametrize(
    ("data", "N", "expected"),
    [
        (CLUSTERS | SPIKES | DRIFT, 300, "overlaps"),
        ({"spectrum": [1.0] * 50}, 500, "weights"),
        ({"spectrum": [1.0] * 50}, 50_000, "overlaps"),
        ({"shares": [1, 1000]}, 6000, "weights"),
    ],
)
def test_auto_method_selects_engine(data, N, expected):
    spec = {"model": STATEFUL_MODEL, "data": data, "alpha": {"at": [0]}, "simulation": {"N": N}}
    assert build_problem(load_spec(spec), "simulation", 0).method == expected
