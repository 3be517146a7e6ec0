"""The `sgd` rule with a learned second layer, for every activation."""

import numpy as np
import pytest
from scipy.special import erf

import fastar
from tests.support import ENSEMBLE, FRAME_CASES, SGD, run_theory

ACTIVATIONS = {
    "erf": (lambda h: erf(h / 2**0.5), lambda h: (2 / np.pi) ** 0.5 * np.exp(-(h**2) / 2)),
    "relu": (lambda h: np.maximum(h, 0), lambda h: h > 0),
    "linear": (lambda h: h, np.ones_like),
    "square": (np.square, lambda h: 2 * h),
    "tanh": (np.tanh, lambda h: np.cosh(h) ** -2),
}
SQUARE = {"rule": "sgd", "activation": "square", "sphere": True}


@pytest.mark.parametrize(
    "name",
    [
        "two layers",
        "phase retrieval on the sphere",
        "drifting teachers",
        "three blocks",
        "a power-law spectrum",
        "a stepped learning rate",
    ],
)
def test_exact_flow_matches_the_reference(name):
    case = FRAME_CASES[name]
    spec = {table: case[table] for table in ("model", "start", "data", "schedule") if table in case}
    result = fastar.run(spec | {"alpha": {"at": case["alpha"]}, "theory": {}})["theory"]
    assert result["method"] == "exact"
    np.testing.assert_allclose(result["eps_g"], case["eps_g"], rtol=1e-6)
    for dataset in {"Q", "R", "v"} & case.keys():
        np.testing.assert_allclose(result[dataset], case[dataset], rtol=0, atol=1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_rates_and_error_match_samples_and_a_perturbed_rule_does_not(activation):
    rng, (g, slope) = np.random.default_rng(1), ACTIVATIONS[activation]
    J, B = np.split(rng.standard_normal((5, 5)) / 5**0.5, [3])
    v, u, eta, eta2, noise = np.array([1.3, -0.6, 0.0]), np.array([0.8, -1.5]), 0.4, 0.7, 0.5
    patterns = rng.standard_normal((200_000, 5))
    x, y, z = patterns @ J.T, patterns @ B.T, rng.standard_normal(len(patterns))
    model = {"rule": "sgd", "K": 3, "M": 2, "T": (B @ B.T).tolist(), "activation": activation}
    model |= {"eta": eta, "eta2": eta2, "v_teacher": u.tolist(), "noise": noise}
    flow = fastar.flow({"model": model, "theory": {"samples": 2e6}})
    start = {"Q0": (J @ J.T).tolist(), "R0": (J @ B.T).tolist(), "v": v.tolist()}
    eps_g = run_theory(model, start, [0], samples=1e4).eps_g.values
    actual = np.concatenate([*flow(J @ J.T, J @ B.T, v=v), eps_g], axis=None)

    def compute_max_z_score(backward_weights):
        residual = g(y) @ u - g(x) @ v
        f = eta * (residual + noise * z)[:, None] * backward_weights * slope(x)
        dQ = f[:, :, None] * (x + f / 2)[:, None]
        parts = (
            dQ + dQ.mT,
            f[:, :, None] * y[:, None],
            eta2 * residual[:, None] * g(x),
            residual**2 / 2,
        )
        samples = np.hstack([part.reshape(len(x), -1) for part in parts])
        return (abs(samples.mean(axis=0) - actual) / (samples.std(axis=0) + 1e-12)).max() * len(
            x
        ) ** 0.5

    assert compute_max_z_score(v) < 4.5 < compute_max_z_score(v * 1.1)


@pytest.mark.parametrize(("length", "excess"), [(0.01, 0.5), (1, 0.5), (1, 1e-3), (30, 0.5)])
def test_tanh_error_matches_quadrature(length, excess):
    """The student is parallel to the teacher, so the error is an integral over one field."""
    z, Q = np.linspace(-10, 10, 20_001), length**2
    squares = (np.tanh(z) - np.tanh(length * (1 + excess) * z)) ** 2 / 2
    expected = np.trapezoid(squares * np.exp(-(z**2) / 2), z) / (2 * np.pi) ** 0.5
    start = {"Q0": Q * (1 + excess) ** 2, "R0": length * (1 + excess)}
    actual = run_theory({"rule": "sgd", "eta": 1, "activation": "tanh"}, start, [0], samples=1e4)
    assert actual.eps_g.item() == pytest.approx(expected, rel=1e-11, abs=3e-16)


def test_tanh_units_have_no_exact_flow():
    with pytest.raises(fastar.SpecError, match=r"theory\.method.*'tanh'"):
        run_theory(SGD | {"activation": "tanh"}, {}, [1], method="exact")


def test_square_unit_on_the_sphere_matches_the_closed_form():
    """Arnaboldi et al. (2023). R² is logistic in α."""
    eta, noise, R0, alpha = 0.1, 0.4, 0.05, np.array([1, 10, 30, 1e4])
    gain, loss = 4 * (1 - 6 * eta), 2 * eta * noise**2
    final = 1 - loss / gain
    expected = final / (1 + (final / R0**2 - 1) * np.exp(-2 * eta * (gain - loss) * alpha))
    result = run_theory(SQUARE | {"eta": eta, "noise": noise}, {"R0": R0}, alpha)
    np.testing.assert_allclose(result.R.values.ravel() ** 2, expected, rtol=1e-6)
    assert result.eps_g[-1] == pytest.approx(eta * noise**2 / (1 - 6 * eta), rel=1e-7)


@pytest.mark.parametrize(
    ("model", "rate"),
    [
        (SQUARE | {"eta": 0.1}, 8 * 0.1 * (1 - 0.6)),
        ({"rule": "sgd", "activation": "linear", "eta": 0.1}, 0.4 * (2 - 0.4)),
    ],
    ids=["square", "linear"],
)
def test_polynomial_units_stay_accurate_near_perfect_learning(model, rate):
    v = 2.0 if model["activation"] == "linear" else 1.0
    result = run_theory(model | {"v_teacher": v}, {"R0": 0.5, "v": v}, np.array([45, 50]) / rate)
    assert result.eps_g[1] < 1e-19
    assert np.log(result.eps_g[0] / result.eps_g[1]) == pytest.approx(5, rel=1e-5)


@pytest.mark.parametrize("model", [SGD, ENSEMBLE], ids=["sgd", "ensemble"])
def test_error_is_constant_at_zero_learning_rate(model):
    result = run_theory(model | {"eta": 0}, {"R0": 0.2}, [0, 1, 1e9])
    assert result["status"] == "ok"
    np.testing.assert_allclose(result.eps_g, result.eps_g[0].item(), rtol=1e-14)
