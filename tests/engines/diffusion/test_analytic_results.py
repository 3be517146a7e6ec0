"""The SDE at N and α beyond exact simulation, against closed forms and the flow."""

import numpy as np
import pytest
from scipy import stats

from fastar.curves import exit_times
from tests.engines.diffusion.support import run_diffusion
from tests.support import AR, FRAME_CASES, SGD, run_theory

LINEAR = {"rule": "sgd", "activation": "linear", "eta": 0.5}


def assert_normal(values, mean, variance):
    assert stats.kstest(values, stats.norm(mean, variance**0.5).cdf).pvalue > 1e-3
    assert abs(np.var(values) / variance - 1) < 3.5 * (2 / len(values)) ** 0.5


@pytest.mark.parametrize(("noise", "N"), [(0.5, 1e4), (1e-6, 1e8)])
def test_stable_point_has_stationary_variance(noise, N):
    """R is an Ornstein–Uhlenbeck process. With the smaller `noise`, `across` is 10⁻¹² of Q."""
    model, eta, replica_count = LINEAR | {"noise": noise}, LINEAR["eta"], 400
    result = run_diffusion(model, {"Q0": 1.0, "R0": 0.9}, [1e11, 1e12], N=N, replicas=replica_count)
    squared_residual = noise**2 * 2 / (2 - eta)
    early, late = result.R.values.reshape(replica_count, 2).T
    assert_normal(late, 1.0, eta * squared_residual / (2 * N))
    assert abs(np.corrcoef(early, late)[0, 1]) < 3.5 / replica_count**0.5
    assert result.patterns.values.tolist() == [1e11 * N, 1e12 * N]


def test_stationary_variance_follows_decreasing_learning_rate():
    schedule = {"eta": {"at": [0, 1e12], "values": [0.5, 5e-7], "shape": "log"}}
    model = {"rule": "sgd", "activation": "linear", "noise": 0.5}
    result = run_diffusion(model, {"R0": 0.9}, [1e6], N=1e6, replicas=400, schedule=schedule)
    assert_normal(result.R.values.ravel(), 1.0, 5e-4 * 0.5**2 / 2e6)


def test_saddle_exit_time_matches_flow_started_at_noise_amplitude():
    """Multiplying N by 10⁶ delays the exit as much as dividing the initial overlap by 10³."""
    model, at, level = SGD | {"eta": 1.0}, np.arange(10, 800, 10), 0.01

    def measure_sde_exit_times(N):
        return exit_times(run_diffusion(model, {}, at, N=N, replicas=60).eps_g, level).values

    def measure_flow_exit_time(R0):
        return float(exit_times(run_theory(model, {"R0": R0}, at).eps_g, level))

    early, late, delay = (
        measure_sde_exit_times(1e6),
        measure_sde_exit_times(1e12),
        measure_flow_exit_time(1e-6) - measure_flow_exit_time(1e-3),
    )
    error = np.hypot(stats.sem(early), stats.sem(late))
    assert abs(late.mean() - early.mean() - delay) < 3.5 * error < 0.2 * delay


@pytest.mark.parametrize("lam", [0.1, 0.03])
def test_large_N_limit_matches_flow(lam):
    model, start, at = AR | {"lam": lam}, {"R0": 0.1}, np.logspace(0, 12, 7)
    actual, flow = (
        run_diffusion(model, start, at, N=1e12).isel(replica=0),
        run_theory(model, start, at),
    )
    np.testing.assert_allclose(actual.eps_g, flow.eps_g, rtol=2e-4)
    np.testing.assert_allclose(actual.rho, flow.rho, atol=2e-4)


@pytest.mark.parametrize(
    "name", ["two layers", "drifting teachers", "a stepped learning rate", "three blocks"]
)
def test_large_N_limit_matches_reference_solutions(name):
    case = FRAME_CASES[name]
    tables = {table: case.get(table) for table in ("data", "schedule")}
    actual = run_diffusion(case["model"], case["start"], case["alpha"], N=1e12, **tables).isel(
        replica=0
    )
    np.testing.assert_allclose(actual.eps_g, case["eps_g"], rtol=1e-3)
    np.testing.assert_allclose(actual.R, case["R"], atol=2e-4)


def test_random_start_distribution_at_large_N():
    result = run_diffusion(SGD, {"random": True}, [0], N=1e12, replicas=400)
    assert_normal(result.R.values[:, 0, 0, 0], 0.0, 1e-12)
    assert_normal(result.Q.values[:, 0, 1, 1], 1.0, 2e-12)


def test_perfect_student_is_absorbing():
    result = run_diffusion(SGD | {"eta": 1.0}, {"R0": 0.1}, [1e12], N=1000, replicas=3)
    assert (result.status == "ok").all() and (abs(result.eps_g) < 1e-13).all()


def test_excessive_learning_rate_diverges():
    result = run_diffusion(LINEAR | {"eta": 3.0}, {}, [1, 1e3], N=1000, replicas=2)
    assert (result.status == "diverged").all()
    assert np.isfinite(result.eps_g[:, 0]).all() and np.isnan(result.eps_g[:, 1]).all()
