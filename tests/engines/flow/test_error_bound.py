"""The classification of a decaying ε_g, and flows that leave a perfect student."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from fastar.engines.flow.error_bound import DECAY_HISTORY, update_decay_history
from tests.support import SGD, run_theory


def classify_curve(alpha, eps_g, bound=1e-15):
    history = np.zeros(1, DECAY_HISTORY)[0]
    with np.errstate(divide="ignore"):
        for time, value in zip(alpha, eps_g, strict=True):
            update_decay_history(history, time, value, bound)
    return bool(history.is_vanishing), bool(history.is_at_floor)


@pytest.mark.parametrize(
    ("end", "expected"), [(20, (False, False)), (30, (True, False)), (36, (True, True))]
)
def test_an_exponential_decay_vanishes_and_reaches_the_floor(end, expected):
    alpha = np.arange(end + 1.0)
    assert classify_curve(alpha, np.exp(-alpha)) == expected


def test_a_power_law_never_vanishes():
    alpha = np.geomspace(1, 1e9, 100)
    assert classify_curve(alpha, alpha**-2) == (False, False)


def test_an_error_that_returns_is_no_longer_vanishing():
    assert classify_curve([0, 1], [0, 0]) == (True, True)
    assert classify_curve([0, 1, 2], [0, 0, 1e-6]) == (False, False)


def create_ramp(key, first=0.0, last=0.05):
    return {key: {"at": [0, 20, 40], "values": [first, first, last], "shape": "linear"}}


@pytest.mark.parametrize("key", ["data.drift", "weight_decay", "noise"])
@pytest.mark.parametrize(
    "model",
    [SGD, SGD | {"activation": "relu"}, {"rule": "sgd", "K": 3, "M": 3, "eta": 0.2}],
    ids=["erf", "relu", "three units"],
)
def test_a_ramp_from_zero_moves_a_perfect_student(model, key):
    alpha = [10, 21, 30, 60]
    flow = run_theory(model, {"R0": 1}, alpha, schedule=create_ramp(key))
    nearby = run_theory(model, {"R0": 1}, alpha, schedule=create_ramp(key, first=1e-9))
    assert flow.status == nearby.status == "ok"
    assert flow.eps_g[0] == 0 and flow.steps < 2000
    np.testing.assert_allclose(flow.eps_g[1:], nearby.eps_g[1:], rtol=1e-4)


@pytest.mark.parametrize("key", ["data.drift", "weight_decay"])
def test_a_ramp_from_zero_matches_the_equations_of_a_linear_unit(key):
    eta, alpha = 0.5, [21, 30, 60]

    def compute_rates(t, state):
        (Q, R), value = state, np.interp(t, [20, 40], [0, 0.05])
        decay, drift = (value, 0) if key == "weight_decay" else (0, value)
        dQ = 2 * eta * (R - Q) + eta**2 * (Q - 2 * R + 1) - 2 * decay * Q
        return dQ, eta * (1 - R) - (decay + drift) * R

    Q, R = solve_ivp(compute_rates, (20, 60), [1, 1], "DOP853", alpha, rtol=1e-13, atol=1e-15).y
    model = {"rule": "sgd", "activation": "linear", "eta": eta}
    flow = run_theory(model, {"R0": 1}, alpha, schedule=create_ramp(key))
    np.testing.assert_allclose(flow.eps_g, (Q - 2 * R + 1) / 2, rtol=1e-6)


def test_a_transient_shorter_than_the_spacing_of_floats_is_unresolved():
    """Saturated students creep for 10¹⁷ units of α, and then turn within a few."""
    model = SGD | {
        "M": 3,
        "eta": 3.45,
        "T": [[22.5, 3.5, -6.5], [3.5, 27.5, -3], [-6.5, -3, 16.75]],
    }
    start = {"Q0": 2.0**38, "R0": (2**18 * np.array([[0, 2, 1], [-1, 1, 1]])).tolist()}
    with pytest.warns(RuntimeWarning, match="rounding"):
        flow = run_theory(model, start, [1e12, 1e20])
    assert flow.status == "unresolved"
    np.testing.assert_allclose(flow.eps_g, [0.4288, np.nan], rtol=1e-3)
