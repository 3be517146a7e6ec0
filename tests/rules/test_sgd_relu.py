"""The exact flow of `sgd` with ReLU units."""

import math

import numpy as np
import pytest

import fastar
from tests.support import FRAME_CASES, SGD, compute_mean_and_error, run_simulation, run_theory

RELU = SGD | {"activation": "relu"}
ASYMMETRIC_START = {"Q0": [[0.2, 0], [0, 0.3]], "R0": 0.05}


def compute_exact_rates(J, B, eta, noise):
    """Return dQ/dα and dR/dα of the exact flow, stacked horizontally."""
    model = RELU | {"K": len(J), "M": len(B), "T": (B @ B.T).tolist(), "eta": eta, "noise": noise}
    flow = fastar.flow({"model": model, "theory": {"method": "exact"}})
    return np.hstack(flow(J @ J.T, J @ B.T))


def sample_rates(J, B, eta, noise, patterns, leak=0.0):
    """Return each pattern's contribution to those rates, with the slope `leak` for x < 0."""
    x, y = patterns @ J.T, patterns @ B.T
    residual = np.maximum(y, 0).sum(axis=1) - np.maximum(x, 0).sum(axis=1)
    slopes = eta * np.where(x > 0, 1, leak)

    def outer(u, v):
        return u[:, :, None] * v[:, None, :]

    f = residual[:, None] * slopes
    dQ = outer(f, x) + outer(x, f) + outer(f, f) + noise**2 * outer(slopes, slopes)
    return np.concatenate([dQ, outer(f, y)], axis=2)


def test_exact_flow_matches_the_reference():
    case = FRAME_CASES["relu"]
    result = run_theory(case["model"], case["start"], case["alpha"], method="exact")
    np.testing.assert_allclose(result.eps_g, case["eps_g"], rtol=1e-7)


@pytest.mark.parametrize("theta", [0, 1e-3, 0.7, 2.5, math.pi])
def test_single_unit_rates_match_the_closed_form(theta):
    """The two fields are positive in a wedge of the plane, over which all is elementary."""
    eta, noise, student, teacher = 0.7, 0.3, 0.5, 2.0
    sin, cos, wedge = math.sin(theta), math.cos(theta), math.pi - theta
    Q, R = student**2, student * teacher * cos
    xy = student * teacher * (sin + wedge * cos) / (2 * math.pi)
    yy = teacher**2 * (wedge + sin * cos) / (2 * math.pi)
    dQ = eta * (2 * xy - Q) + eta**2 * (yy - 2 * xy + Q / 2 + noise**2 / 2)
    rates = compute_exact_rates(
        student * np.array([[cos, sin]]), np.array([[teacher, 0]]), eta, noise
    )
    np.testing.assert_allclose(rates[0], [dQ, eta * (yy - R / 2)], rtol=0, atol=1e-14)


@pytest.mark.parametrize(("K", "M"), [(1, 3), (2, 2), (3, 1), (4, 3)])
def test_rates_match_samples_and_a_leaky_rule_does_not(K, M):
    rng = np.random.default_rng(K)
    J, B = np.split(rng.standard_normal((K + M, K + M)) / (K + M) ** 0.5, [K])
    patterns, exact = rng.standard_normal((200_000, K + M)), compute_exact_rates(J, B, 1.5, 0.5)

    def compute_max_z_score(leak):
        samples = sample_rates(J, B, 1.5, 0.5, patterns, leak)
        return (abs(samples.mean(axis=0) - exact) / samples.std(axis=0)).max() * len(samples) ** 0.5

    assert compute_max_z_score(0.0) < 4.5 < compute_max_z_score(0.05)


@pytest.mark.parametrize(
    "students",
    [
        [[0.3, -1], [-0.7, 0.2], [0.5, 0.6], [1, 0.1]],
        [[1, 1e-5], [0.5 - 2e-5, 2]],
        [[1, 1e-9], [0.5, 2 + 1e-9]],
        [[-1, 0], [0.5, 2], [0.5, 2]],
        [[1, 0], [0.5, 2], [-1e-7, 2e-7]],
    ],
    ids=["apart", "near", "nearer", "opposite and identical", "vanishing"],
)
def test_coplanar_rates_match_quadrature_to_roundoff(students):
    """Every term is the squared radius times a function of the angle, smooth between kinks."""
    J, B = np.array(students), np.array([[1, 0], [0.5, 2]])
    angles = np.arctan2(*np.vstack([J, B]).T[::-1])
    kinks = np.sort(np.concatenate([angles + math.pi / 2, angles - math.pi / 2]) % math.tau)
    half_widths = np.diff(kinks, append=kinks[0] + math.tau)[:, None] / 2
    nodes, weights = np.polynomial.legendre.leggauss(16)
    phi = (kinks[:, None] + half_widths * (1 + nodes)).ravel()
    samples = sample_rates(
        J, B, 1.5, 0.0, math.sqrt(2) * np.column_stack([np.cos(phi), np.sin(phi)])
    )
    expected = np.tensordot((half_widths * weights).ravel() / math.tau, samples, 1)
    np.testing.assert_allclose(compute_exact_rates(J, B, 1.5, 0.0), expected, rtol=0, atol=3e-14)


def test_noiseless_student_converges_to_zero_at_the_analytic_rate():
    """Near the teacher, half the patterns act as on a linear unit."""
    eta = 0.5
    result = run_theory(RELU | {"K": 1, "M": 1, "eta": eta}, {}, [55, 60, 1e20], method="exact")
    rate = math.log(result.eps_g[0] / result.eps_g[1]) / 5
    assert rate == pytest.approx(eta * (1 - eta / 2), rel=1e-3)
    assert result["status"] == "ok"
    assert result.eps_g[2] == 0 < result.eps_g_err[2] < 1e-13


@pytest.mark.parametrize("scale", [1e-30, 1, 1e12])
def test_error_with_correlated_teachers_converges_to_zero_at_any_scale(scale):
    T = np.array([[1, 0.5], [0.5, 2]])
    start = {name: np.multiply(scale, value).tolist() for name, value in ASYMMETRIC_START.items()}
    result = run_theory(RELU | {"T": (scale * T).tolist()}, start, [1e3, 1e20], method="exact")
    assert result["status"] == "ok"
    assert (result.eps_g <= result.eps_g_err).all()
    assert (result.eps_g_err < 1e-10 * scale).all()


def test_redundant_student_gives_power_law_convergence():
    """Two students share the teacher, and the angle θ between them closes as θ². ε_g goes as θ³."""
    result = run_theory(RELU | {"M": 1}, ASYMMETRIC_START, [2000, 4000], method="exact")
    assert math.log2(result.eps_g[0] / result.eps_g[1]) == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({}, {"Q0": 0}),
        ({}, {"Q0": [[0, 0], [0, 1]]}),
        ({}, {"Q0": [[1, 1], [1, 1]]}),
        ({}, {"Q0": [[1, -1], [-1, 1]]}),
        ({}, {"R0": 1}),
        ({}, {"R0": -1}),
        ({"T": [[1, -1], [-1, 1]]}, {"R0": [[0.1, -0.1], [0.2, -0.2]]}),
    ],
    ids=[
        "zero",
        "one zero",
        "identical",
        "opposite",
        "perfect",
        "antiparallel",
        "dependent teachers",
    ],
)
def test_singular_starts_match_the_simulation(keys, start):
    model, at = RELU | keys | {"noise": 0.2}, [0.5, 3]
    mean, error = compute_mean_and_error(
        run_simulation(model, start, at, N=20_000, replicas=16).eps_g
    )
    assert np.all(abs(mean - run_theory(model, start, at, method="exact").eps_g) < 5 * error)


def test_auto_selects_monte_carlo_only_if_cheaper():
    def select_method(K, **options):
        return run_theory(RELU | {"K": K, "M": K}, {}, [0], **options)["method"]

    assert select_method(2, samples=1e4) == select_method(10) == "exact"
    assert select_method(10, samples=1e4) == "monte-carlo"
