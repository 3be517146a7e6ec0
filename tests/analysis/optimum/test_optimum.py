"""The table `[optimum]`, against a separate implementation, closed forms and the flow itself."""

import math
import tomllib

import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar

import fastar
from fastar import Exact, Observable, Parameter, Rule, plots
from fastar.analysis.base import Journal
from fastar.analysis.optimum import search
from fastar.analysis.optimum.linearization import LqrFeedback
from fastar.analysis.optimum.objective import FINE_TOLERANCES, Candidate, Objective
from fastar.curves import summary
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from fastar.toolkit import overlap
from tests.runner.execution.support import assert_same_bits, invoke_cli, override_spec, write_spec
from tests.support import AR, ENSEMBLE, FRAME_CASES, SGD

LINEAR = {
    "model": {"rule": "sgd", "activation": "linear", "noise": 0.5},
    "optimum": {"parameter": "eta", "between": [0, 2], "alpha": 20},
}
ASYMMETRIC_START = {"Q0": [[0.3, 0], [0, 0.5]], "R0": [[0.1, 0], [0, 0.05]]}


def run_optimum(spec, **options):
    return fastar.run(override_spec(spec, optimum=options))["optimum"].to_dataset()


def get_reference_spec(name):
    return {table: FRAME_CASES[name][table] for table in ("model", "start", "optimum")}


@pytest.mark.parametrize("name", ["best lam", "best rates"])
def test_optima_match_reference_values(name):
    best = run_optimum(get_reference_spec(name))
    assert best.status == "ok"
    assert best.eps_g.item() == pytest.approx(FRAME_CASES[name]["eps_g"], rel=1e-6)
    np.testing.assert_allclose(best["value"][0], FRAME_CASES[name]["value"], rtol=1e-3)


def compute_min_error(alpha, initial=1.0, s=0.125):
    """Return a linear unit's ε at `alpha` under η = ε/(ε + s): ln(ε₀/ε) + s (1/ε − 1/ε₀) = α."""
    return brentq(
        lambda e: math.log(initial / e) + s * (1 / e - 1 / initial) - alpha,
        1e-12,
        1,
        rtol=1e-12,
        xtol=1e-30,
    )


def test_more_pieces_approach_the_best_smooth_schedule():
    optima = [run_optimum(LINEAR, pieces=pieces) for pieces in (10, 20, 40)]
    excess = np.array([best.eps_g / compute_min_error(20) - 1 for best in optima])
    np.testing.assert_allclose(excess[:-1] / excess[1:], 4, rtol=0.1)
    errors = np.array([compute_min_error(alpha + 0.25) for alpha in optima[-1]["at"].values])
    np.testing.assert_allclose(optima[-1]["value"][0], errors / (errors + 0.125), rtol=0.005)


def test_optimal_rate_spanning_many_decades():
    """The final error increases with each intermediate one, so greedy choices are optimal."""

    def compute_end_error(log_eta, error, length):
        eta = math.exp(log_eta)
        stationary_error = 0.125 * eta / (2 - eta)
        return stationary_error + (error - stationary_error) * math.exp(-eta * (2 - eta) * length)

    best, error = run_optimum(LINEAR, alpha=1e5, pieces=5), 1.0
    for length in np.diff([*best["at"].values, 1e5]):
        error = minimize_scalar(
            compute_end_error, bounds=(-math.log(length) - 3, 0), args=(error, length)
        ).fun
    assert best.status == "ok"
    assert best.eps_g.item() == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "parameter", "alpha", "tables"),
    [
        (AR, ["lam", "student_scale"], 1e8, {"start": {"R0": 0.01}}),
        (AR, "lam", 1e4, {"start": {"R0": 0.0}}),
        (ENSEMBLE, "kappa", 100, {}),
        (SGD | {"noise": 0.1}, "eta", 1e8, {"start": ASYMMETRIC_START}),
        (SGD | {"sphere": True}, ["eta", "eta2", "v_teacher[1]"], 50, {"start": ASYMMETRIC_START}),
        (
            SGD,
            ["data.drift", "data.weights[0]"],
            5,
            {
                "data": {"spectrum": [2, 0.1], "variances": [1, 2]},
                "schedule": {"model.eta": {"at": [0, 2.2], "values": [1, 0.3], "shape": "linear"}},
            },
        ),
    ],
)
def test_adjoint_gradient_matches_finite_differences(model, parameter, alpha, tables):
    between = np.full((*np.shape(parameter), 2), [0.01, 2]).tolist()
    table = {"parameter": parameter, "between": between, "alpha": alpha, "pieces": 4}
    (problem,) = RunPlan(load_spec({"model": model, "optimum": table, **tables})).problems[
        "optimum"
    ]
    objective = Objective(problem.definition, problem.controls, FINE_TOLERANCES, Journal())
    rng, shape = np.random.default_rng(0), problem.controls.shape
    typical_sizes = np.full((shape[0], 1), 0.7)
    typical_sizes[0] = 0.1
    values = typical_sizes * rng.uniform(0.8, 1.2, shape)
    flat_feedback = objective.design_feedback(Candidate(values * 1.01), typical_sizes)[
        values.size :
    ]
    for feedback in (None, LqrFeedback.from_flat(flat_feedback, shape)):
        gradient = objective.compute_derivatives(Candidate(values, feedback), typical_sizes)[0]
        for delta in values * rng.uniform(-3e-4, 3e-4, (2, *shape)):
            upper, lower = (
                objective.compute_value(Candidate(values + m, feedback)) for m in (delta, -delta)
            )
            change, terms = upper[0] - lower[0], 2 * gradient * delta
            assert change == pytest.approx(terms.sum(), abs=1e-3 * abs(terms).sum())


def test_printed_schedule_reproduces_curve_exactly():
    spec = override_spec(get_reference_spec("best rates"), alpha={"step": 2, "end": 30})
    lines = summary(result := fastar.run(spec))
    schedule = tomllib.loads("\n".join(lines[lines.index("  [schedule]") :]))
    theory = fastar.run(override_spec(spec, optimum=None, theory={}, alpha={"end": 20}, **schedule))
    np.testing.assert_array_equal(theory["theory"].eps_g, result["optimum"].curve)
    assert (
        result["optimum"].curve[-1]
        == result["optimum"].eps_g
        < result["optimum"].constant_curve[-1]
    )


def test_joint_optimum_of_two_constants():
    """With a drifting teacher, weight decay lowers the stationary error."""
    spec = override_spec(LINEAR, data={"drift": 0.2}, optimum={"alpha": 1e3})
    best = run_optimum(spec, parameter=["eta", "weight_decay"], between=[[0.01, 1.5], [0, 1]])
    # The optimum is a Kalman filter: γ = δ, η = ε/(ε + s), and η ε = δ (1 − 2ε).
    error = brentq(lambda e: e * e / (e + 0.125) - 0.2 * (1 - 2 * e), 0, 1)
    assert best.eps_g.item() == pytest.approx(error, rel=1e-6)
    np.testing.assert_allclose(best["value"][:, 0], [error / (error + 0.125), 0.2], rtol=3e-3)


def step_linear(x, y, p, f):
    f[0] = p.eta * (y[0] - x[0])


def compute_squared_error(x, y, p):
    return (x[0] - y[0]) ** 2


def compute_mean_squared_error(J, B, p):
    return overlap(J[0], J[0]) - 2 * overlap(J[0], B[0]) + overlap(B[0], B[0])


def average_linear(J, B, p, response, diffusion):
    response[0, 0], response[0, 1] = -p.eta, p.eta
    diffusion[0, 0] = p.eta**2 * compute_mean_squared_error(J, B, p)


def compute_loss(x, y, p):
    return p.eta**2 / 4 - x[0] * y[0]


def compute_mean_loss(J, B, p):
    return p.eta**2 / 4 - overlap(J[0], B[0])


PENALIZED_RULE = Rule(
    step_linear,
    error=compute_squared_error,
    eps_g=compute_mean_squared_error,
    exact=Exact(average_linear),
    parameters={"eta": Parameter()},
    observables={"loss": Observable(compute_loss, compute_mean_loss)},
)


def test_negative_observable_that_depends_on_the_parameter():
    """R = 1 − exp(−∫η dα), and the penalty η²/4 applies only to the last piece."""
    table = {"parameter": "eta", "between": [0, 1.5], "alpha": 2, "pieces": 2, "minimise": "loss"}
    best = run_optimum({"model": {"rule": PENALIZED_RULE}}, **table)
    exact = minimize_scalar(lambda eta: eta**2 / 4 - 1 + math.exp(-1.5 - eta))
    assert (best.status, best.minimise) == ("on a bound", "loss")
    assert best.eps_g.item() == pytest.approx(exact.fun, rel=1e-6)
    np.testing.assert_allclose(best["value"][0], [1.5, exact.x], rtol=3e-3)


@pytest.mark.parametrize("pieces", [1, 3])
def test_optimum_outside_range_is_on_a_bound(pieces):
    best = run_optimum(LINEAR, between=[0.001, 0.01], pieces=pieces)
    assert best.status == "on a bound"
    assert (best["value"] == 0.01).all()


@pytest.mark.parametrize(
    ("model", "options", "status"),
    [
        ({}, {"between": [3, 4], "alpha": 1e3, "pieces": 2}, "diverged"),
        ({"noise": 0}, {"alpha": 1e3, "pieces": 2}, "unresolved"),
    ],
)
def test_missing_optimum_is_nan_with_warning(model, options, status):
    with pytest.warns(RuntimeWarning, match="α = 1000"):
        best = run_optimum(override_spec(LINEAR, model=model), **options)
    assert best.status == status
    assert best["value"].isnull().all() and best.eps_g.isnull()


@pytest.mark.slow
def test_feedback_finds_optimum_at_basin_boundary():
    """Without feedback, the optimiser stalls far from this minimum."""
    table = {"parameter": "lam", "between": [0, 0.3], "alpha": 1e4, "pieces": 20}
    best = run_optimum({"model": AR, "start": {"R0": 0.01}}, **table)
    assert best.status == "ok"
    assert best.eps_g < 0.0012


def test_iteration_limit_reports_not_converged(monkeypatch):
    monkeypatch.setattr(search, "MAX_ROUNDS", 1)
    monkeypatch.setattr(search, "MAX_ITERATIONS", 1)
    with pytest.warns(RuntimeWarning, match="not converged"):
        best = run_optimum(LINEAR, pieces=10)
    assert compute_min_error(20) * 1.02 < best.eps_g < best.constant_curve[-1]


@pytest.mark.slow
def test_sampled_optimum_matches_exact_within_its_error():
    spec = get_reference_spec("best rates")
    best = run_optimum(spec, method="monte-carlo", samples=1e5)
    schedule = tomllib.loads(best.schedule.item())
    check = override_spec(spec, optimum=None, theory={}, alpha={"at": [20]}, schedule=schedule)
    exact = fastar.run(check)["theory"].eps_g.item()
    assert best.status == "ok"
    assert 0 < best.eps_g_err < 0.01 * exact
    assert abs(best.eps_g - exact) < 4 * best.eps_g_err
    assert exact < 1.005 * FRAME_CASES["best rates"]["eps_g"]


def test_sweep_resumes_and_works_with_all_commands(tmp_path):
    sweep = {"optimum.pieces": [1, 3]}
    result = fastar.run(
        write_spec(tmp_path, override_spec(LINEAR, sweep=sweep)), tmp_path / "whole.h5"
    )
    assert result["optimum"]["value"].dims == ("pieces", "parameter", "piece")
    assert result["optimum"]["at"].count() == 1 + 3
    while (
        status := invoke_cli(tmp_path, "run", "spec.toml", "--time-limit", 0.01).exit_code
    ) == 75:
        pass
    assert status == 0
    assert_same_bits(tmp_path / "spec.h5", tmp_path / "whole.h5")
    assert invoke_cli(tmp_path, "info", "spec.h5").stdout.count('"model.eta" = { at = [0.0') == 2
    assert "value_0_2" in invoke_cli(tmp_path, "export", "spec.h5").stdout
    assert invoke_cli(tmp_path, "plot", "spec.h5", "whole.h5").exit_code == 0


@pytest.mark.parametrize("fraction", [0.1, 0.9])
def test_resume_discards_journal_entries_with_mismatched_labels(fraction):
    (problem,) = RunPlan(load_spec(override_spec(LINEAR, optimum={"pieces": 3}))).problems[
        "optimum"
    ]
    uninterrupted, resumed = problem.create_job(range(1)), problem.create_job(range(1))
    problem.compile_kernels()
    uninterrupted.advance(math.inf, 1)
    saved = uninterrupted.save_state()
    saved["numbers"][saved["sizes"][: int(fraction * len(saved["sizes"]))].sum() :] *= 0.5
    resumed.restore_state(saved)
    resumed.advance(math.inf, 1)
    np.testing.assert_equal(resumed.get_result(), uninterrupted.get_result())


def test_figure_shows_schedule_and_both_curves():
    result = fastar.run(get_reference_spec("best rates"))
    best, (left, right) = result["optimum"], plots.make_figure(result).axes
    np.testing.assert_array_equal(left.lines[0].get_xdata(), [0, 4, 8, 12, 16, 20])
    np.testing.assert_array_equal(left.lines[0].get_ydata()[:-1], best["value"][0])
    for line, curve in zip(right.lines, (best.curve, best.constant_curve), strict=False):
        np.testing.assert_array_equal(line.get_ydata(), curve)


TWO_PARAMETERS = {"parameter": ["eta", "noise"], "between": [[0, 1], [0, 1]]}


@pytest.mark.parametrize(
    ("options", "tables", "cause"),
    [
        ({"parameter": "activation"}, {}, "parameter: 'activation' is not among"),
        ({"parameter": "data.spikes"}, {}, "parameter: .* nor one of data.drift, data.weights"),
        (
            TWO_PARAMETERS | {"parameter": ["eta", "ETA"]},
            {},
            "parameter: eta and eta name the same",
        ),
        ({}, {"schedule": {"model.eta": {"at": [0], "values": [1]}}}, "parameter: .* a schedule"),
        ({"between": [-1, 1]}, {}, "between: eta must be at least 0"),
        ({"between": [1, 1]}, {}, "between: .* low below high"),
        (TWO_PARAMETERS | {"between": [0, 1]}, {}, "between: .* each of the 2"),
        ({"at": [1, 2]}, {}, "at: must start at 0"),
        ({"at": [0, 20]}, {}, "at: .* below alpha = 20"),
        ({"at": [0, 2], "pieces": 2}, {}, "at: cannot be combined with pieces"),
        (TWO_PARAMETERS | {"pieces": 300}, {}, "pieces: gives 600 .* limit is 500"),
        ({"minimise": "loss"}, {}, "minimise: .*it has none"),
        ({"pieces": 2}, {"data": {"spectrum": [*range(1, 401)]}}, " the flow has 801 dimensions"),
    ],
)
def test_invalid_options_raise_spec_error(options, tables, cause):
    with pytest.raises(fastar.SpecError, match=f"optimum.{cause}"):
        run_optimum(LINEAR | tables, **options)
