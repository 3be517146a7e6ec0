"""Weight space against a NumPy reference; initial vectors and test patterns of both engines."""

import math

import numpy as np
import pytest
from scipy import stats

from fastar.engines.simulation.engine import RANDOM_BATCH_SIZE
from fastar.numerics.jit.memory import round_up
from tests.engines.simulation import builtin_rule_reference
from tests.engines.simulation.overlap_reading_rule import OVERLAP_READING_MODEL
from tests.support import AR, ENSEMBLE, SGD, compute_mean_and_error, draw_overlaps, run_simulation


@pytest.mark.parametrize("inputs", ["gaussian", "binary"])
@pytest.mark.parametrize(
    ("model", "N"),
    [
        (AR, 301),
        (AR | {"signal": "average", "L": 7}, 17),
        (AR | {"signal": "any-error", "lam": 0.9, "L": 2}, 64),
        (AR | {"K": 3, "M": 2, "L": 1}, 50),
        (AR | {"K": 4, "M": 3, "L": 4}, 1100),
        (AR | {"K": 7, "M": 6, "L": 9}, 250),
        (AR | {"K": 1, "M": 1, "L": 5}, 33),
        (SGD | {"K": 5, "M": 4, "noise": 0.1}, 401),
        (ENSEMBLE, 99),
        (ENSEMBLE | {"kappa": 0.0, "construction": "sign-flip"}, 40),
        (ENSEMBLE | {"kappa": math.inf}, 40),
        (ENSEMBLE | {"margin": "normalized", "kappa": 0.7}, 40),
        (SGD | {"noise": 0.2, "weight_decay": 0.1}, 75),
        (SGD | {"activation": "relu"}, 30),
        (SGD | {"activation": "linear"}, 30),
        (OVERLAP_READING_MODEL, 43),
        (OVERLAP_READING_MODEL | {"gamma": 0.0}, 43),
    ],
)
def test_weights_match_numpy_reference_on_same_patterns(model, N, inputs):
    options = {"N": N, "replicas": 2, "inputs": inputs, "save_weights": True, "seed": 3}
    first, last = (run_simulation(model, {"R0": 0.1}, [alpha], **options) for alpha in (0, 3))
    L = model.get("L", 1)
    patterns_per_batch = max(RANDOM_BATCH_SIZE // (L * round_up(N, 8)), 1) * L
    name = model["rule"] if isinstance(model["rule"], str) else "overlap-reading"
    patterns = builtin_rule_reference.PatternSource(
        3, 1, N, patterns_per_batch, inputs == "binary", name in ("sgd", "overlap-reading")
    )
    learn, B = builtin_rule_reference.LEARN_FUNCTIONS[name], first.B.values[1]
    J = learn(first.J.values[1], B, patterns, int(last.patterns[0]), **model)
    np.testing.assert_allclose(last.J[1], J, rtol=0, atol=1e-11)
    if name == "ensemble":
        cosines = B @ J[0] / np.linalg.norm(J) / N**0.5
        recorded = [last[key][1, 0] for key in ("length", "R_J", "R_BJ")]
        np.testing.assert_allclose(
            recorded, [np.linalg.norm(J) / N**0.5, cosines[0], cosines[1:].mean()]
        )
    else:
        np.testing.assert_allclose(last.Q[1, 0], J @ J.T / N, atol=1e-12)
        np.testing.assert_allclose(last.R[1, 0], J @ B.T / N, atol=1e-12)


@pytest.mark.parametrize("model", [SGD, AR | {"L": 2}, AR | {"L": 1, "K": 3, "M": 2}])
def test_record_within_window_preserves_later_bits(model):
    def simulate_final_students(at):
        return run_simulation(model, {"R0": 0.1}, at, N=50, save_weights=True).J

    np.testing.assert_array_equal(
        simulate_final_students(np.arange(1, 102) / 50), simulate_final_students([2.02])
    )


@pytest.mark.parametrize("N", [5, 203])
def test_initial_vectors_have_requested_overlaps(N):
    Q, R, T = draw_overlaps(np.random.default_rng(0), 3, 2)
    model, start = AR | {"K": 3, "T": T.tolist()}, {"Q0": Q.tolist(), "R0": R.tolist()}
    result = run_simulation(model, start, [0], N=N, replicas=20, save_weights=True)
    vectors = np.concatenate([result.J, result.B], axis=1)
    overlaps = vectors @ vectors.transpose(0, 2, 1) / N
    assert abs(overlaps - np.block([[Q, R], [R.T, T]])).max() < 1e-13
    assert abs(vectors[0] - vectors[1]).max() > 0.1


def test_exact_ensemble_has_requested_overlaps():
    model = ENSEMBLE | {"teachers": 5, "q": 0.4}
    result = run_simulation(model, {"Q0": 2.0, "R0": 0.9}, [0], N=50, save_weights=True)
    J, B = result.J.values[0], result.B.values[0]
    expected = np.full((6, 6), 0.4)
    expected[0], expected[:, 0] = 0.7, 0.7
    np.fill_diagonal(expected, 1)
    np.testing.assert_allclose(B @ B.T / 50, expected, atol=1e-13)
    np.testing.assert_allclose(B @ J[0] / 50, [0.9] + [0.63] * 5)


def test_sign_flip_ensemble_has_published_flip_probability():
    model = ENSEMBLE | {"teachers": 10, "construction": "sign-flip"}
    true_teacher, *members = run_simulation(model, {}, [0], N=2000, save_weights=True).B.values[0]
    np.testing.assert_array_equal(np.abs(members), np.tile(abs(true_teacher), (10, 1)))
    assert stats.binomtest(int((members != true_teacher).sum()), 20_000, 0.15).pvalue > 1e-3


@pytest.mark.parametrize("method", ["weights", "overlaps"])
def test_random_start_has_overlaps_of_independent_gaussian_vectors(method):
    result = run_simulation(AR, {"random": True}, [0], N=12, replicas=2000, method=method)
    assert stats.kstest(12 * result.Q[:, 0, 1, 1], stats.chi2(12).cdf).pvalue > 1e-3
    assert stats.kstest(12**0.5 * result.R[:, 0, 1, 0], "norm").pvalue > 1e-3
    mean, error = compute_mean_and_error(result.Q[:, 0, 0, 1] ** 2)
    assert abs(mean - 1 / 12) < 4 * error


@pytest.mark.parametrize("model", [AR, ENSEMBLE, SGD | {"activation": "relu", "noise": 1.0}])
@pytest.mark.parametrize(
    "options", [{"method": "overlaps"}, {"method": "weights"}, {"inputs": "binary"}]
)
def test_eps_test_is_unbiased_and_does_not_affect_learning(model, options):
    arguments = {"model": model, "start": {"R0": 0.3}, "at": [0, 2], "N": 500, "replicas": 64}
    tested = run_simulation(**arguments, **options, test_patterns=1000)
    mean, error = compute_mean_and_error(tested.eps_test - tested.eps_g)
    assert np.all(abs(mean) < 4 * error)
    np.testing.assert_array_equal(tested.eps_g, run_simulation(**arguments, **options).eps_g)


@pytest.mark.parametrize("options", [{"method": "overlaps"}, {"inputs": "binary"}])
def test_error_function_reads_recorded_overlaps(options):
    result = run_simulation(
        OVERLAP_READING_MODEL, {"R0": 0.1}, [2], N=43, test_patterns=3, **options
    ).squeeze()
    np.testing.assert_allclose(result.eps_test, result.R[1, 2] - result.Q[0, 1], rtol=1e-11)


def test_eps_test_is_error_count_over_pattern_count():
    errors = 10 * run_simulation(ENSEMBLE, {}, [0], N=50, replicas=500, test_patterns=10).eps_test
    np.testing.assert_allclose(errors, errors.round())
    assert abs(errors.mean() - 5) < 4 * math.sqrt(2.5 / 500)
