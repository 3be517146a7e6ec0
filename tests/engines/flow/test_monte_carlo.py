"""The Monte Carlo flow, against reference trajectories and the exact flow."""

import math

import numpy as np
import pytest

import fastar
from tests.support import (
    AR,
    ENSEMBLE,
    SGD,
    TRAJECTORIES,
    assert_same_bits,
    draw_overlaps,
    run_theory,
)

RTOL = 1e-4
# The error bar comes from ten repeats. Student's t with 9 degrees of freedom exceeds this once in
# 1,300.
MAX_Z_SCORE = 5
# Error bars are capped at this fraction of ε_g, so that a large one cannot make a test pass.
MAX_ERROR_BAR = 0.007
MAX_ERROR_BAR_IF_SLOW = 0.025
SLOW_ESCAPES = ("ar committee, slow escape", "ar committee, nearly symmetric")
NEARLY_CRITICAL = "ar perceptron, average signal"
QUICK_END_ALPHAS = {
    "ar perceptron, trapped": 1e10,
    "ar committee, lam 0.1": 1e3,
    "ar committee, trapped": 1e10,
    "ensemble, 3 teachers, kappa 0.1": 1e6,
    "ensemble, 10 teachers, kappa inf": 1e6,
    "ensemble, normalized margin": 1e6,
}


def compare_with_reference(name, end, model=None, max_error_bar=MAX_ERROR_BAR, **options):
    """Return the largest deviation over its tolerance, and the largest relative error bar."""
    case = TRAJECTORIES[name]
    alpha = [alpha for alpha in case["alpha"] if alpha <= end]
    result = run_theory(
        model or case["model"], case["start"], alpha, method="monte-carlo", **options
    )
    assert result["status"] == "ok"
    expected = np.array(case["eps_g"][: len(alpha)])
    bar = np.minimum(result.eps_g_err, max_error_bar * expected)
    deviation = abs(result.eps_g - expected) / (MAX_Z_SCORE * bar + RTOL * expected)
    return deviation.values.max(), (result.eps_g_err / expected).values.max()


@pytest.mark.parametrize("name", QUICK_END_ALPHAS)
def test_quick_reference_trajectories(name):
    deviation, error_bar = compare_with_reference(name, QUICK_END_ALPHAS[name])
    assert deviation < 1
    assert error_bar < 0.02


# Its λ is 0.035% above the threshold. It may end as `undecided`, but must be right until then.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*decided by the noise")
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_nearly_critical_trajectory_is_correct_where_decided(seed):
    case = TRAJECTORIES[NEARLY_CRITICAL]
    alpha = [alpha for alpha in case["alpha"] if alpha <= 1e10]
    result = run_theory(case["model"], case["start"], alpha, method="monte-carlo", seed=seed)
    count = int(np.isfinite(result.eps_g).sum())
    assert result["status"] == ("ok" if count == len(alpha) else "undecided")
    assert count > 0 and alpha[count - 1] >= 10
    expected, result = np.array(case["eps_g"][:count]), result.isel(alpha=slice(count))
    bar = np.minimum(result.eps_g_err, 0.02 * expected)
    assert (abs(result.eps_g - expected) < MAX_Z_SCORE * bar + RTOL * expected).all()


SAMPLED_REFERENCES = [
    name for name in TRAJECTORIES if not name.startswith("sgd") and name != NEARLY_CRITICAL
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", SAMPLED_REFERENCES)
def test_all_reference_trajectories(name, seed):
    max_error_bar = MAX_ERROR_BAR_IF_SLOW if name in SLOW_ESCAPES else 0.02
    deviation, error_bar = compare_with_reference(
        name, 1e10, max_error_bar=max_error_bar, seed=seed
    )
    print(f"{deviation:.2f} of the allowed deviation; error bar {error_bar:.2%}")
    assert deviation < 1
    assert error_bar < 0.02 or name in SLOW_ESCAPES


def test_average_signal_matches_exact_away_from_its_threshold():
    model, at = TRAJECTORIES[NEARLY_CRITICAL]["model"] | {"lam": 0.25}, [10, 100, 1e3]
    exact = run_theory(model, {"Q0": 100.0}, at).eps_g
    result = run_theory(model, {"Q0": 100.0}, at, method="monte-carlo", samples=2e5)
    assert np.all(abs(result.eps_g - exact) < MAX_Z_SCORE * result.eps_g_err + RTOL * exact)
    assert np.all(result.eps_g_err < 0.02 * exact)


def test_reference_comparison_fails_for_a_perturbed_rule():
    assert compare_with_reference("ar committee, lam 0.1", 1e3, AR | {"lam": 0.103})[0] > 1


def test_escape_time_from_a_nearly_symmetric_start_is_correct():
    """Halving R0 delays the escape by more than is allowed here."""
    alpha = np.linspace(0, 700, 141)

    def compute_escape_time(R0, **options):
        return np.interp(-0.005, -run_theory(SGD, {"R0": R0}, alpha, **options).eps_g, alpha)

    expected, delayed = compute_escape_time(1e-5), compute_escape_time(5e-6)
    sampled = compute_escape_time(1e-5, method="monte-carlo", samples=5e4)
    assert abs(sampled - expected) < (delayed - expected) / 2 < 0.03 * expected


def test_error_bar_matches_the_scatter_over_seeds():
    options = {"model": AR, "start": {"R0": 0.1}, "at": [30, 1e3]}
    exact, run_count = run_theory(**options).eps_g, 24
    results = [
        run_theory(**options, method="monte-carlo", samples=2e4, seed=s) for s in range(run_count)
    ]
    scatter = np.sqrt(np.mean([(result.eps_g - exact) ** 2 for result in results], axis=0))
    reported = np.sqrt(np.mean([result.eps_g_err**2 for result in results], axis=0))
    np.testing.assert_allclose(scatter / reported, 1, atol=3.5 / math.sqrt(2 * run_count))


def test_noise_does_not_break_a_symmetric_plateau():
    result = run_theory(AR | {"lam": 0.07}, {}, [1e10], method="monte-carlo", samples=5e4)
    assert np.ptp(result.R.values) == 0
    assert abs(result.eps_g[0] - 0.1682) < MAX_Z_SCORE * min(result.eps_g_err[0], 1e-3) + 2e-4


def test_result_bits_are_independent_of_threads():
    options = {"method": "monte-carlo", "samples": 1e5}
    assert_same_bits(*(run_theory(AR, {"R0": 0.1}, [1, 9], threads=n, **options) for n in (1, 2)))


def compute_max_rate_z_score(model, Q, R, sampled_model=None):
    """Return the largest deviation of the sampled rates from the exact ones, in standard errors."""

    def compute_rates(model, seed=0, **options):
        return np.hstack(fastar.flow({"seed": seed, "model": model, "theory": options})(Q, R))

    options = {"method": "monte-carlo", "samples": 20_000}
    sampled = np.array(
        [compute_rates(sampled_model or model, seed, **options) for seed in range(32)]
    )
    error = sampled.std(axis=0, ddof=1) / len(sampled) ** 0.5
    return (
        abs(sampled.mean(axis=0) - compute_rates(model, method="exact")) / (error + 1e-12)
    ).max()


@pytest.mark.parametrize(
    ("model", "K", "M"),
    [
        *[(AR, K, M) for K, M in [(1, 2), (2, 1), (2, 2), (3, 3), (2, 4), (4, 4)]],
        (AR | {"L": 7, "student_scale": 0.4, "teacher_scale": 0.9}, 2, 2),
        (AR | {"L": 1}, 2, 2),
        *[
            (AR | {"signal": signal}, 1, 1)
            for signal in ("hidden-instance", "average", "any-error")
        ],
        *[(AR | {"signal": s, "student_scale": 0.7}, 1, 1) for s in ("average", "any-error")],
        (SGD | {"noise": 0.3, "weight_decay": 0.1}, 2, 2),
        (SGD | {"noise": 0.3, "activation": "linear"}, 2, 2),
    ],
)
def test_right_hand_sides_agree_at_random_states(model, K, M):
    Q, R, T = draw_overlaps(np.random.default_rng(10 * K + M), K, M)
    assert compute_max_rate_z_score(model | {"K": K, "M": M, "T": T.tolist()}, Q, R) < 4.5


@pytest.mark.parametrize("keys", [{}, {"margin": "normalized"}, {"teachers": 1000, "q": 0.6}])
def test_right_hand_sides_of_the_ensemble_agree(keys):
    assert compute_max_rate_z_score(ENSEMBLE | keys, 2.0, [[0.5, 0.6]]) < 4.5


def test_right_hand_sides_disagree_for_a_perturbed_rule():
    assert compute_max_rate_z_score(AR, 1.0, 0.3, AR | {"student_scale": 0.72}) > 4.5
