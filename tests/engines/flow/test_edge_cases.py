"""The flow where roundoff, an extreme scale or the step size could change the result."""

import math

import numpy as np
import pytest

from fastar import Exact, Parameter, Rule
from fastar.toolkit import cosine, length, overlap, sgn
from tests.support import AR, ENSEMBLE, SGD, draw_overlaps, run_simulation, run_theory

PERCEPTRON = {"rule": "ensemble", "teachers": 1, "R_B": 1.0, "eta": 1.0}
LINEAR = {"rule": "sgd", "activation": "linear"}
METHODS = [{"method": "exact"}, {"method": "monte-carlo", "samples": 1e4}]
OPPOSITE = {"Q0": [[1, -1], [-1, 1]], "R0": [[0.1, 0], [-0.1, 0]]}
SKEWED = [[1, 0.3], [0.3, 2]]


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize(
    ("model", "start", "eps_g"),
    [
        (PERCEPTRON, {"R0": 1.0}, 0.0),
        (AR, OPPOSITE, 0.25),
        (AR | {"lam": 0.0}, {"R0": 1.0}, 0.0),
        (SGD | {"eta": 7.0, "T": SKEWED}, {"Q0": SKEWED, "R0": SKEWED}, 0.0),
    ],
)
def test_invariant_state_is_preserved(model, start, eps_g, options):
    result = run_theory(model, start, [10, 1e8], **options)
    assert result["status"] == "ok"
    np.testing.assert_allclose(result.eps_g, eps_g, rtol=1e-7, atol=0)


def test_simulation_preserves_invariant_state():
    model, start = SGD | {"eta": 7.0, "T": SKEWED}, {"Q0": SKEWED, "R0": SKEWED}
    assert run_simulation(model, start, [300], N=50).eps_g.values.max() < 1e-15


@pytest.mark.parametrize("seed", range(6))
def test_invariant_state_is_preserved_for_random_teachers(seed):
    T = draw_overlaps(np.random.default_rng(seed), 1, 3)[2].tolist()
    model = AR | {"K": 3, "M": 3, "lam": 0.0, "T": T}
    assert run_theory(model, {"Q0": T, "R0": T}, [1e3]).eps_g.item() < 1e-14


@pytest.mark.parametrize("keys", [{"kappa": 1e-9}, {"R_B": 1 - 1e-12}])
def test_rare_steps_move_a_perfect_student(keys):
    perfect, near = (run_theory(PERCEPTRON | keys, {"R0": R0}, [10]).eps_g for R0 in (1, 1 - 1e-14))
    assert perfect.item() == pytest.approx(near.item(), rel=1e-4) != 0


def test_small_noise_moves_a_perfect_student():
    eta, noise = 1.5, 1e-8
    result = run_theory(LINEAR | {"K": 2, "M": 2, "eta": eta, "noise": noise}, {"R0": 1.0}, [2])
    growth = 4 * eta * (eta - 1)
    expected = 2 * eta**2 * noise**2 / growth * math.expm1(2 * growth)
    assert result.eps_g.item() == pytest.approx(expected, rel=1e-6, abs=0)


def perceptron_step(x, y, p, f):
    if sgn(x[0]) != sgn(y[0]) or p.alpha > p.hebb_from:
        f[0] = sgn(y[0])


def classification_error(x, y, p):
    return 1.0 * (sgn(x[0]) != sgn(y[0]))


def eps_g_from_cosine(J, B, p):
    return math.acos(min(cosine(J[0], B[0]), 1.0)) / math.pi


def perceptron_averages(J, B, p, response, diffusion):
    hebb, density = p.alpha > p.hebb_from, 1 / math.sqrt(2 * math.pi)
    response[0, 0] = 0.0 if hebb else -density / length(J[0])
    response[0, 1] = (2.0 if hebb else 1.0) * density / length(B[0])
    diffusion[0, 0] = 1.0 if hebb else eps_g_from_cosine(J, B, p)


ONE_UNIT = {"K": 1, "M": 1, "L": 1}
SWITCHING_PERCEPTRON = Rule(
    perceptron_step,
    error=classification_error,
    eps_g=eps_g_from_cosine,
    exact=Exact(perceptron_averages),
    parameters={"hebb_from": Parameter(1e31)},
    fixed=ONE_UNIT,
)


def test_invariant_is_released_when_the_rule_changes():
    result = run_theory({"rule": SWITCHING_PERCEPTRON, "hebb_from": 7.0}, {"R0": 1.0}, [7, 8])
    expected = math.atan(1 / (1 + math.sqrt(2 / math.pi))) / math.pi
    np.testing.assert_allclose(result.eps_g, [0, expected], rtol=1e-7, atol=0)


def test_perceptron_follows_its_power_law_at_large_alpha():
    alpha = np.logspace(12, 30, 7)
    result = run_theory(PERCEPTRON, {}, alpha)
    np.testing.assert_allclose(result.eps_g, 0.278069 * alpha ** (-1 / 3), rtol=3e-6)


def test_eps_g_below_the_resolution_of_a_formula_is_nan():
    alpha = np.logspace(12, 30, 19)
    with pytest.warns(RuntimeWarning, match="unresolved"):
        result = run_theory({"rule": SWITCHING_PERCEPTRON}, {}, alpha)
    is_resolved = np.isfinite(result.eps_g.values)
    error = abs(result.eps_g - 0.278069 * alpha ** (-1 / 3))
    assert (result["status"], is_resolved[0], is_resolved[-1]) == ("unresolved", True, False)
    assert "rounding" in result["message"].item()
    assert (error <= result.eps_g_err + 3e-6 * result.eps_g)[is_resolved].all()


@pytest.mark.parametrize("eta", [1.99999, 1.0, 1e-7])
def test_exponential_decay_is_resolved_until_it_vanishes(eta):
    e_folds = np.array([2, 20, 35, 80, 1e6])
    result = run_theory(LINEAR | {"eta": eta}, {}, e_folds / (eta * (2 - eta)))
    assert result["status"] == "ok"
    assert (abs(result.eps_g - np.exp(-e_folds)) <= result.eps_g_err + 1e-6 * result.eps_g).all()
    assert result.eps_g_err.values.max() < 1e-13 and result.eps_g[2] > 0 == result.eps_g[-1]


@pytest.mark.parametrize(("K", "M"), [(2, 1), (3, 1), (3, 2), (3, 3)])
def test_overparameterised_sgd_reaches_zero_error(K, M):
    start = {"R0": 0.1} | ({"Q0": np.diag([0.3, 0.55, 0.8]).tolist()} if K == 3 else {})
    result = run_theory(SGD | {"K": K, "M": M, "eta": 1.0}, start, [1e3, 1e12])
    assert result["status"] == "ok"
    assert (result.eps_g == 0).all() and result.eps_g_err.values.max() < 1e-9


def test_undeclared_symmetry_preserves_the_plateau():
    """`ar` does not depend on the lengths of its teachers."""
    model, at = AR | {"lam": 0.07}, [1e3, 1e30]
    unequal = run_theory(model | {"T": [[1, 0], [0, 3]]}, {}, at)
    np.testing.assert_allclose(unequal.eps_g, run_theory(model, {}, at).eps_g, rtol=1e-7)


def test_escape_time_is_correct_for_asymmetry_below_roundoff():
    """The asymmetry grows exponentially, so the escape time is linear in ln R0."""
    alpha = np.linspace(0, 12_000, 12_001)

    def compute_escape_time(R0):
        return np.interp(-0.005, -run_theory(SGD, {"R0": R0}, alpha).eps_g, alpha)

    first, second, third = (
        compute_escape_time(1e-30),
        compute_escape_time(1e-50),
        compute_escape_time(1e-70),
    )
    assert third < alpha[-1]
    assert third - second == pytest.approx(second - first, rel=1e-4)


def cubic_step(x, y, p, f):
    f[0] = 0.03 * (y[0] ** 2 - x[0] ** 2) * x[0]


def intensity_error(x, y, p):
    return (y[0] ** 2 - x[0] ** 2) ** 2 / 4


def cubic_averages(J, B, p, response, diffusion):
    """Phase retrieval, for T = 1."""
    Q, R = overlap(J[0], J[0]), overlap(J[0], B[0])
    response[0, 0], response[0, 1] = 0.03 * (1 - 3 * Q), 0.06 * R
    diffusion[0, 0] = 0.03**2 * (3 * Q + 12 * R * R - 6 * Q * Q - 24 * Q * R * R + 15 * Q**3)


PHASE_RETRIEVAL = Rule(
    cubic_step, error=intensity_error, exact=Exact(cubic_averages), fixed=ONE_UNIT
)


def test_small_overlap_keeps_relative_precision_on_a_saddle():
    """The rate of R is proportional to R, and a student of zero length stays zero."""

    def compute_R(**start):
        return run_theory(
            {"rule": PHASE_RETRIEVAL}, start, [300, 1e4], samples=1e4
        ).R.values.ravel()

    small, tiny = compute_R(R0=1e-20), compute_R(R0=1e-40)
    np.testing.assert_allclose([1e20 * tiny[0], tiny[1]], [small[0], 1], rtol=1e-6)
    assert not compute_R(Q0=0.0).any()


def test_result_is_invariant_to_disparate_teacher_lengths():
    T, R0 = [[1e20, 0.5], [0.5, 1e-20]], [[1e9, 0], [0, 1e-11]]
    expected = run_theory(AR | {"T": [[1, 0.5], [0.5, 1]]}, {"R0": 0.1}, [1, 1e4]).eps_g
    np.testing.assert_allclose(
        run_theory(AR | {"T": T}, {"R0": R0}, [1, 1e4]).eps_g, expected, rtol=1e-7
    )


@pytest.mark.parametrize("factor", [1e-15, 1e15])
def test_result_is_invariant_to_extreme_length_scales(factor):
    at, model = [1, 1e6], ENSEMBLE | {"eta": 0.3 * factor, "kappa": 0.2 * factor}
    scaled = run_theory(model, {"Q0": factor**2}, at)
    np.testing.assert_allclose(scaled.eps_g, run_theory(ENSEMBLE, {}, at).eps_g, rtol=1e-7)
    linear = run_theory(LINEAR | {"eta": 0.5, "T": factor**2}, {}, [4])
    assert linear.eps_g.item() == pytest.approx((1 + factor**2) / 2 * math.exp(-3), rel=1e-7, abs=0)


def get_active_teacher(p):
    """Return 0 until α = 25 and during the pulses, and else 1."""
    return 0 if p.alpha < 25 or (p.alpha - p.offset) % p.period < p.width else 1


def get_learning_rate(p):
    return 0.1 + p.bump * math.exp(-(((p.alpha - 777) / 0.5) ** 2))


def switching_step(x, y, p, f):
    f[0] = get_learning_rate(p) * (y[get_active_teacher(p)] - x[0])


def squared_error(x, y, p):
    return (y[0] - x[0]) ** 2 / 2


def switching_averages(J, B, p, response, diffusion):
    eta, m = get_learning_rate(p), get_active_teacher(p)
    response[0, 0], response[0, 1 + m] = -eta, eta
    squared_distance = overlap(J[0], J[0]) - 2 * overlap(J[0], B[m]) + overlap(B[m], B[m])
    diffusion[0, 0] = eta**2 * squared_distance


def half_squared_distance(J, B, p):
    return (overlap(J[0], J[0]) + overlap(B[0], B[0])) / 2 - overlap(J[0], B[0])


SWITCHING_RULE = Rule(
    switching_step,
    error=squared_error,
    eps_g=half_squared_distance,
    exact=Exact(switching_averages),
    parameters={"period": Parameter(200.0), "width": Parameter(1.0)}
    | dict.fromkeys(("offset", "bump"), Parameter(0.0)),
    fixed={"K": 1, "M": 2, "L": 1},
)


@pytest.mark.parametrize(
    ("keys", "alpha", "rate_integral"),
    [
        ({}, 401, 0.1),
        ({}, 40_001, 0.1),  # by then a pulse is shorter than the scan's usual spacing
        ({"period": 1e9, "offset": 1e4}, 10_001, 0.1),
        ({"period": 1e9, "offset": 3e8, "width": 3e4}, 3e8 + 1, 0.1),
    ],
)
def test_exact_flow_resolves_pulses(keys, alpha, rate_integral):
    result = run_theory({"rule": SWITCHING_RULE} | keys, {}, [alpha])
    assert result.R[0, 0, 0].item() == pytest.approx(1 - math.exp(-rate_integral), rel=1e-6)


def test_sampled_flow_resolves_pulses():
    result = run_theory({"rule": SWITCHING_RULE}, {}, [201], method="monte-carlo", samples=2e4)
    assert result.R[0, 0, 0].item() == pytest.approx(1 - math.exp(-0.1), rel=0.05)


def test_exact_flow_resolves_a_smooth_pulse():
    """Slow learning of teacher 0 from R0 = 0, with a bump in the rate."""
    model = {"rule": SWITCHING_RULE, "width": 1e9, "period": 1e10, "bump": -0.1}
    result = run_theory(model, {"Q0": 1e60, "R0": 1e30}, [800], rtol=1e-10)
    rate_integral = 80 - 0.1 * 0.5 * math.sqrt(math.pi)
    assert result.R[0, 0, 0].item() - 1 == pytest.approx(1e30 * math.exp(-rate_integral), rel=1e-3)


def test_vanished_error_is_unresolved_once_unstable():
    """Near α = 777, when the error is 10⁻⁶⁴, the rate passes the critical one."""
    model = {"rule": SWITCHING_RULE, "width": 1e9, "period": 1e10, "bump": 3.0}
    with pytest.warns(RuntimeWarning, match="unresolved"):
        result = run_theory(model, {}, [700, 800])
    np.testing.assert_array_equal(result.eps_g, [0, np.nan])
