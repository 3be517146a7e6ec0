"""Local slopes, power-law fits and moments over replicas."""

import numpy as np
import pytest
import xarray as xr

from fastar import FastarError
from fastar.curves import fit_power_law, local_slope, mean_and_spread, replicas

ALPHA = np.append(0, np.geomspace(1, 1e6, 61))
LOG = np.log(np.maximum(ALPHA, 1))


def make_curve(values):
    return xr.DataArray(values, {"alpha": ALPHA}, ("replica", "alpha")[-np.ndim(values) :])


def make_drifting_values(exponent, drift):
    """Return values whose local slope is `exponent` at α = 1 and changes by `drift` per decade."""
    return np.exp(exponent * LOG + drift / (2 * np.log(10)) * LOG**2)


def test_local_slope_is_exact_for_a_steady_drift():
    slope = local_slope(make_curve(make_drifting_values(-0.2, -0.01)))
    np.testing.assert_allclose(slope, -0.2 - 0.01 * np.log10(ALPHA[1:]), atol=1e-12)


def test_local_slope_keeps_other_axes_and_is_nan_where_the_curve_is_zero():
    values = np.stack([make_drifting_values(-0.5, 0), make_drifting_values(-1, 0) * (ALPHA < 1e3)])
    slope = local_slope(make_curve(values).T)
    np.testing.assert_allclose(slope.isel(alpha=10), [-0.5, -1])
    assert slope.isel(alpha=-1).isnull().values.tolist() == [False, True]


def test_a_pure_power_law_is_recovered_over_the_last_two_decades():
    law = fit_power_law(make_curve(3 * make_drifting_values(-0.4, 0)))
    assert (law.exponent, law.prefactor, *law.window) == pytest.approx((-0.4, 3, 1e4, 1e6))
    assert law(np.array(32.0)) == pytest.approx(0.75)
    assert str(law) == "exponent -0.400 from α = 1e+04 to 1e+06, steady"


def test_a_drift_is_measured_in_the_given_window():
    law = fit_power_law(make_curve(make_drifting_values(-0.2, -0.01)), window=(10, 1e3))
    assert (law.exponent, law.drift, *law.window) == pytest.approx((-0.22, -0.01, 10, 1e3))
    assert law.drifting and "still drifting by -0.01 a decade" in str(law)


def test_default_window_ends_at_the_last_finite_value():
    law = fit_power_law(make_curve(np.where(ALPHA < 1.1e3, make_drifting_values(-0.3, 0), np.nan)))
    assert law.window == pytest.approx((10, 1e3))


def test_exponent_error_is_calibrated_under_correlated_noise():
    walks = np.random.default_rng(1).normal(0, 0.02, (200, 16, len(ALPHA))).cumsum(axis=-1)
    laws = [
        fit_power_law(make_curve(make_drifting_values(-0.3, 0) * np.exp(walk))) for walk in walks
    ]
    scatter = np.std([law.exponent for law in laws], ddof=1)
    reported_error = np.sqrt(np.mean([law.exponent_err**2 for law in laws]))
    assert scatter / reported_error == pytest.approx(1, abs=4 / np.sqrt(2 * len(laws)))
    false_positive_rate = np.mean([law.drifting is True for law in laws])
    assert false_positive_rate < 0.05 + 4 * np.sqrt(0.05 * 0.95 / len(laws))
    assert not any(law.drifting is False for law in laws)


def test_single_replica_has_undefined_drift_and_error():
    law = fit_power_law(make_curve(make_drifting_values(-0.2, -0.01)[None]))
    assert law.drifting is None and np.isnan(law.exponent_err)


NOISE = np.random.default_rng(3).normal(size=(8, len(ALPHA)))
POWER = make_drifting_values(-0.5, 0)


@pytest.mark.parametrize(
    "values",
    [
        np.full_like(ALPHA, 0.168),
        0.146 + POWER,
        0.146 + 0.01 * POWER**0.2,
        np.maximum(POWER, 2e-3),
        1 / (1 + ALPHA / 1e5),
        POWER * np.exp(-((ALPHA / 1e5) ** 2)),
        0.1 * np.exp(0.05 * NOISE[0]),
        0.1 * np.exp(0.05 * NOISE),
        np.stack([POWER] * 4 + [np.full_like(ALPHA, 0.01)] * 4),
    ],
    ids=lambda _: "",
)
def test_fit_is_rejected_for_curves_that_are_not_power_laws(values):
    law = fit_power_law(make_curve(values))
    assert np.isnan([law.exponent, law.rate]).all() and "exponent" not in str(law)


@pytest.mark.parametrize("rate", [2e-5, -1e-4, 0.19])  # the last underflows to 0 on the way
def test_an_exponential_has_a_rate_and_no_exponent(rate):
    law = fit_power_law(make_curve(np.exp(-rate * ALPHA)))
    assert np.isnan(law.exponent) and law.rate == pytest.approx(rate)


@pytest.mark.parametrize("tail", [0, np.nan])
def test_fit_window_ends_at_the_first_zero_or_missing_replica(tail):
    values = np.stack([POWER, np.where(ALPHA < 1.1e3, POWER, tail), np.nan * POWER])
    law = fit_power_law(make_curve(values))
    assert (law.exponent, *law.window) == pytest.approx((-0.5, 10, 1e3))
    assert np.isnan(fit_power_law(make_curve(values), window=(10, 1e6)).exponent)


def test_exponent_error_includes_the_sampling_noise_of_a_single_curve():
    noisy = fit_power_law(make_curve(POWER * np.exp(0.02 * NOISE[0])))
    assert abs(noisy.exponent + 0.5) < noisy.exponent_err < 0.03 and noisy.drifting is None
    smooth = fit_power_law(
        make_curve(make_drifting_values(-0.5, 0.002)), error=make_curve(0.02 * POWER)
    )
    assert smooth.exponent_err > 0.01 and smooth.drifting is None


def test_batched_mean_and_spread_match_numpy(monkeypatch):
    monkeypatch.setattr(replicas, "BATCH_VALUES", 3 * len(ALPHA))
    values = 1e8 + np.random.default_rng(2).normal(size=(20, len(ALPHA)))
    values[:7, 30:] = values[1:, -2] = values[:, -1] = np.nan
    values[0, -2] = 5
    mean, spread = mean_and_spread(make_curve(values))
    np.testing.assert_allclose(mean[:-2], np.nanmean(values[:, :-2], axis=0), rtol=1e-14)
    np.testing.assert_allclose(spread[:-2], np.nanstd(values[:, :-2], axis=0, ddof=1), rtol=1e-7)
    np.testing.assert_array_equal([mean[-2:], spread[-2:]], [[5, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_power_law(make_curve(LOG), window=(1e7, 1e8)), "there are 0"),
        (lambda: fit_power_law(make_curve(0 * LOG)), "positive values"),
        (lambda: fit_power_law(make_curve(LOG).expand_dims(lam=[1, 2])), "select one value of lam"),
        (lambda: local_slope(LOG), "values against alpha"),
        (lambda: local_slope(make_curve(LOG)[:3]), "at least 3"),
    ],
)
def test_invalid_input_error_names_the_cause(call, message):
    with pytest.raises(FastarError, match=message):
        call()
