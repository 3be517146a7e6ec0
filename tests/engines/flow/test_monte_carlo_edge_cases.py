"""Rules on which naive Monte Carlo fails: rare errors, saddles, discontinuities and thresholds."""

import math
from dataclasses import replace

import numpy as np
import pytest

import fastar
from fastar import Parameter, Rule
from fastar.rules.ar import ar
from fastar.rules.sgd import sgd
from fastar.runner.spec import build_problem, load_spec
from fastar.toolkit import angle, erf, exp, sgn
from tests.support import (
    AR,
    FRAME_CASES,
    SGD,
    TRAJECTORIES,
    assert_same_bits,
    compute_mean_and_error,
    get_example_path,
    run_simulation,
    run_theory,
)

MAX_Z_SCORE = 5  # Student's t with 9 degrees of freedom exceeds this once in 1,300


def solve_sampled(model, start, at, **options):
    return run_theory(model, start, at, method="monte-carlo", **options)


def assert_agrees(result, expected, max_relative_error, error=0.0):
    assert result["status"] == "ok"
    assert np.all(abs(result.eps_g - expected) < MAX_Z_SCORE * np.hypot(result.eps_g_err, error))
    assert np.all(result.eps_g_err < max_relative_error * np.asarray(expected))


@pytest.mark.parametrize("name", ["perceptron", "adatron"])
def test_default_samples_resolve_rare_errors(name):
    case = FRAME_CASES[name]
    result = solve_sampled({"rule": get_example_path(f"perceptrons.py:{name}")}, {}, case["alpha"])
    assert_agrees(result, case["eps_g"], 0.003)


def threshold_error(x, y, p):
    return 1.0 if (x[0] > p.bias) != (y[0] > p.bias) else 0.0


def adatron_step(x, y, p, f):
    f[0] = (p.bias - x[0]) * threshold_error(x, y, p)


ADATRON = Rule(adatron_step, error=threshold_error, parameters={"bias": Parameter(0.0)})


@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_simulation_measures_rare_errors_without_a_formula(bias):
    result = run_simulation({"rule": ADATRON, "bias": bias}, {}, [1e6], N=50, replicas=8)
    Q, R = result.Q.values.ravel(), result.R.values.ravel()
    # On the teacher's threshold, x − y is normal, and an error has probability ⟨|x − y|⟩ φ(bias).
    shift, spread = bias * (R - 1), np.sqrt(Q - R * R)
    mean_distance = spread * (2 / math.pi) ** 0.5 * np.exp(-((shift / spread) ** 2) / 2)
    mean_distance += shift * np.vectorize(math.erf)(shift / spread / 2**0.5)
    expected = mean_distance * math.exp(-(bias**2) / 2) / math.sqrt(2 * math.pi) / R
    np.testing.assert_allclose(result.eps_g.values.ravel(), expected, rtol=5e-3)
    assert expected.max() < 1e-5


def test_all_thresholds_of_a_teacher_are_found():
    def wedge(h):
        return sgn(h * (h * h - 1))

    def error(x, y, p):
        return 1.0 if wedge(x[0]) != wedge(y[0]) else 0.0

    def step(x, y, p, f):
        f[0] = y[0] - x[0]

    theta = 1e-7
    result = solve_sampled(
        {"rule": Rule(step, error=error)}, {"R0": math.cos(theta)}, [0], samples=1e5
    )
    actual = math.sqrt(1 - result.R.item() ** 2)
    assert result.eps_g.item() / actual == pytest.approx((1 + 2 / math.e**0.5) / math.pi, rel=0.02)


def phase_retrieval_step(x, y, p, f):
    f[0] = 0.03 * (y[0] ** 2 - x[0] ** 2) * x[0] + (p.tilt if y[0] > 3.5 else 0.0)


def intensity_error(x, y, p):
    return (y[0] ** 2 - x[0] ** 2) ** 2 / 4


PHASE_RETRIEVAL = Rule(
    phase_retrieval_step, error=intensity_error, parameters={"tilt": Parameter(0.0)}
)


def test_sampling_noise_does_not_break_the_phase_retrieval_saddle():
    result = solve_sampled({"rule": PHASE_RETRIEVAL}, {}, [100, 400, 1e6], samples=1e5)
    assert not result.R.any()
    assert_agrees(result, np.full(3, 0.6668), 0.002, error=5e-5)


def test_small_overlap_leaves_the_saddle_at_the_correct_time():
    assert_agrees(
        solve_sampled({"rule": PHASE_RETRIEVAL}, {"R0": 1e-6}, [200]), [0.6616], 0.002, error=5e-5
    )


def test_rare_asymmetric_steps_leave_the_saddle():
    result = solve_sampled({"rule": PHASE_RETRIEVAL, "tilt": 0.1}, {}, [1], samples=1e6)
    expected_R = 0.1 * math.exp(-(3.5**2) / 2) / math.sqrt(2 * math.pi)
    assert result.R.item() == pytest.approx(expected_R, rel=0.1)


def test_dropout_stays_on_its_plateau():
    def g(h):
        return erf(h / math.sqrt(2))

    def error(x, y, p):
        return (g(y[0]) + g(y[1]) - g(x[0]) - g(x[1])) ** 2 / 2

    def step(x, y, p, f):
        residual = g(y[0]) + g(y[1])
        for k in range(2):
            residual -= g(x[k]) / 0.99 * (p.uniform[k] < 0.99)
        for k in range(2):
            f[k] = residual * 0.8 * exp(-(x[k] ** 2) / 2) / 0.99 * (p.uniform[k] < 0.99)

    model = {"rule": Rule(step, error=error, uniforms=2), "K": 2, "M": 2}
    result = solve_sampled(model, {}, [300, 1e5], samples=1e5)
    assert result["status"] == "ok"
    assert not result.R.diff("teacher").any()
    assert result.eps_g.values.min() > 0.02


@pytest.mark.parametrize(
    ("model", "rule", "R0", "at"),
    [(SGD, sgd, 1e-6, [100, 450]), (AR, ar, 1e-5, [1e8, 1e14]), (SGD | {"M": 4}, sgd, 0, [1e4])],
)
def test_undeclared_symmetry_is_detected(model, rule, R0, at):
    undeclared = model | {"rule": replace(rule, symmetric=False)}
    result = solve_sampled(undeclared, {"R0": R0}, at, samples=2e5)
    assert_agrees(result, run_theory(model, {"R0": R0}, at).eps_g, 0.02)


@pytest.mark.parametrize("activation", ["linear", "relu"])
def test_long_exponential_decay_is_unbiased(activation):
    model, at = {"rule": "sgd", "activation": activation, "eta": 1.9}, [100, 150, 200]
    expected = run_theory(model, {}, at, method="exact").eps_g
    assert_agrees(solve_sampled(model, {}, at, samples=6e5), expected, 0.02)


def test_exponential_growth_is_not_underestimated():
    """The second step would have a size at which Fehlberg's error estimate nearly vanishes."""
    model = {"rule": "sgd", "activation": "linear", "K": 2, "M": 1, "T": 9, "eta": 4.3}
    start = {"Q0": [[2, -0.25], [-0.25, 1]], "R0": [[-0.75], [3]]}
    exact = run_theory(model, start, [0.05], method="exact").eps_g
    result = run_theory(model, start, [0.05], method="monte-carlo", samples=5e4)
    assert abs(result.eps_g - exact) < 4.5 * result.eps_g_err < 0.01 * exact


def test_sampled_flow_reaches_zero_error():
    result = solve_sampled(SGD, {"R0": 0.1}, [10, 300, 1e3, 1e4], samples=1e5)
    assert result["status"] == "ok"
    assert result.eps_g[-1] == 0 and result.eps_g_err[-1] < 1e-12


def angle_over_pi(J, B, p):
    return angle(J[0], B[0]) / math.pi


def test_error_bar_covers_a_sliding_mode():
    def step(x, y, p, f):
        f[0] = -x[0] / 2 if p.Q[0, 0] > 2 else sgn(y[0]) / 2

    model, at = {"rule": replace(ADATRON, step=step, eps_g=angle_over_pi)}, [3, 10, 100]
    mean, error = compute_mean_and_error(run_simulation(model, {}, at, N=20_000, replicas=16).eps_g)
    assert_agrees(solve_sampled(model, {}, at, samples=1e4), mean, 0.005, error)


def test_disagreeing_repeats_give_status_undecided():
    case = TRAJECTORIES["ar perceptron, average signal"]
    with pytest.warns(RuntimeWarning, match="decided by the noise"):
        result = solve_sampled(case["model"], case["start"], [1, 10, 1e4, 1e6], samples=2e4)
    assert result["status"] == "undecided"
    np.testing.assert_allclose(result.eps_g[:2], case["eps_g"][:2], rtol=0.01)
    assert result.eps_g[2:].isnull().all() and result.Q[2:].isnull().all()


def test_flow_with_few_samples_reaches_a_fixed_point():
    def step(x, y, p, f):
        label = sgn(y[1 + int(p.uniform[0] * 3)])
        f[0] = 0.1 * label * (x[0] * label <= 0)

    cosines = np.array([1, 0.9, 0.7, 0.5])
    T = np.outer(cosines, cosines) + np.diag(1 - cosines**2)
    model = {"rule": replace(ADATRON, step=step, uniforms=1), "M": 4, "T": T.tolist()}
    result = solve_sampled(model, {}, [1e3, 1e12], samples=1e4)
    mean, error = compute_mean_and_error(
        run_simulation(model, {}, [1e3], N=2000, replicas=16).eps_g
    )
    assert_agrees(result, np.repeat(mean, 2), 0.03, error)
    assert result.steps < 5000


def test_angle_from_a_cosine_becomes_unresolved():
    model = {"rule": get_example_path("perceptrons.py:optimal")}
    with pytest.warns(RuntimeWarning, match="rounding"):
        result = solve_sampled(model, {"R0": 0.1}, [1e6, 1e9], samples=1e5)
    assert result.eps_g[0] == pytest.approx(0.883e-6, rel=0.01) and result.eps_g[1].isnull()


def test_adaptive_sample_count_is_independent_of_threads_and_restarts():
    spec = {"model": {"rule": ADATRON}, "alpha": {"end": 1e3}, "theory": {}}
    problem = build_problem(load_spec(spec), "theory", 0)
    problem.compile_kernels()
    job, sample_counts = problem.create_job(range(1)), set()
    while job.progress < 1:
        job.advance(0.005, 2)
        saved, job = job.save_state(), problem.create_job(range(1))
        job.restore_state(saved)
        sample_counts.add(saved["samples"].item())
    assert len(sample_counts) > 1
    assert_same_bits(job.get_result(), fastar.run(spec, threads=1)["theory"])
