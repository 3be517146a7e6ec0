"""Checks that `eps_g_err` of the Monte Carlo flow is one standard deviation, for many rules."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import AR, ENSEMBLE, FRAME_CASES, SGD, get_example_path, run_theory


class Case(NamedTuple):
    model: dict
    start: dict
    alpha: tuple


UNEQUAL_START = {"Q0": [[0.2, 0.0], [0.0, 0.3]], "R0": 0.05}
NOISY, PERCEPTRONS = SGD | {"noise": 0.1}, get_example_path("perceptrons.py")
CLEAN_MARGIN = ENSEMBLE | {"teachers": 1, "R_B": 1, "eta": 0.1, "kappa": 1}
CASES = {
    "perceptron": Case({"rule": f"{PERCEPTRONS}:perceptron"}, {}, (1, 1e2, 1e5, 1e12)),
    "adatron": Case({"rule": f"{PERCEPTRONS}:adatron"}, {}, (1, 1e2, 1e5, 1e12)),
    "hebb": Case({"rule": f"{PERCEPTRONS}:hebb"}, {}, (1, 1e2, 1e5, 1e10)),
    "erf": Case(NOISY, UNEQUAL_START, (3, 30, 130, 1e4)),
    "relu": Case(NOISY | {"activation": "relu"}, UNEQUAL_START, (1, 10, 40, 1e4)),
    "linear": Case({"rule": "sgd", "activation": "linear", "eta": 1.9}, {}, (1, 10, 50, 100)),
    "one relu": Case({"rule": "sgd", "activation": "relu", "eta": 1.9}, {}, (1, 10, 30, 60)),
    "slow escape": Case(SGD, {"R0": 1e-5}, (10, 300, 500, 650)),
    "decay": Case(NOISY | {"K": 1, "M": 3, "weight_decay": 0.05}, {}, (1, 5, 30, 1e6)),
    "ar": Case(AR, {"R0": 0.1}, (3, 1e2, 1e4, 1e8)),
    "ar, trapped": Case(AR | {"lam": 0.03}, {"R0": 0.1}, (3, 10, 1e2, 1e8)),
    "ar, average": Case(AR | {"lam": 0.3, "signal": "average"}, {"R0": 0.1}, (3, 1e2, 1e4, 1e7)),
    "ensemble": Case(ENSEMBLE, {}, (1, 10, 1e2, 1e8)),
    "margin": Case(CLEAN_MARGIN, {}, (10, 1e2, 1e4, 1e7)),
}


@cache
def compute_expected_eps_g(name):
    model, start, alpha = CASES[name]
    if name in ("perceptron", "adatron"):
        case = FRAME_CASES[name]
        return np.array([case["eps_g"][case["alpha"].index(time)] for time in alpha])
    return run_theory(model, start, alpha, method="exact").eps_g.values


def compute_z_scores(name, seeds, samples, overrides=None):
    """Return the deviations from the expected ε_g as [seed, α], in units of `eps_g_err`."""
    model, start, alpha = CASES[name]
    options = {"method": "monte-carlo"} | ({"samples": samples} if samples else {})
    runs = [run_theory(model | (overrides or {}), start, alpha, seed=s, **options) for s in seeds]
    return np.array([(run.eps_g - compute_expected_eps_g(name)) / run.eps_g_err for run in runs])


def is_calibrated(z):
    """Return whether `z[run, α]` fits Student's t with 9 degrees of freedom, of deviation 1.13.

    Only the runs are independent.
    """
    error = 1.13 / len(z) ** 0.5
    mean, spread = np.nanmean(z), np.nanmean(z * z) ** 0.5
    print(f"{len(z)} runs: mean {mean:.2f}, spread {spread:.2f}, most {np.nanmax(abs(z)):.1f}")
    return abs(mean) < 3 * error and 0.7 < spread < 1.13 + 3 * error and np.isnan(z).mean() < 0.03


QUICK_CASES = ("perceptron", "adatron", "erf", "relu", "linear", "ar", "ensemble")


def test_error_bar_is_calibrated():
    assert is_calibrated(np.vstack([compute_z_scores(name, range(4), 4e4) for name in QUICK_CASES]))


def test_calibration_fails_for_one_percent_rule_error():
    assert not is_calibrated(compute_z_scores("ensemble", range(4), 4e4, {"eta": 0.303}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:theory.*undecided")  # their share is limited instead
@pytest.mark.parametrize("samples", [1e5, None])
def test_error_bar_is_calibrated_for_all_cases(samples):
    assert is_calibrated(np.vstack([compute_z_scores(name, range(16), samples) for name in CASES]))
