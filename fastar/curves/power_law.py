"""The slope of a curve on logarithmic axes: at each α, and as a power law over a window."""

import math
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit
from xarray import DataArray

from fastar.curves.replicas import compute_moments, load_batches, require_curves
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats, Integers

WINDOW_DECADES = 2  # of the default window
MIN_POINT_COUNT = 3
MIN_EXPONENT = 1e-3  # a curve with a smaller one is constant
MIN_DRIFT = 1e-3  # a slope that changes by less in a decade of α is steady
SEGMENT_COUNT = 4  # a curve is straight if the slopes of this many segments agree
SLOPE_TOLERANCE = 0.25  # relative: for a segment's slope, and for the drift in a decade
RATE_TOLERANCE = 0.1  # relative: for a segment's exponential rate
TREND_DEGREE = 3  # the residual of a polynomial of this degree counts as noise


def local_slope(curves: DataArray) -> DataArray:
    """Return d ln `curves` / d ln α at every α above 0; NaN beside a value that is not positive."""
    require_curves(curves)
    curves = curves.isel(alpha=curves.alpha.values > 0).dropna("alpha", how="all")
    if (count := curves.sizes["alpha"]) < MIN_POINT_COUNT:
        raise FastarError(
            f"a slope needs at least {MIN_POINT_COUNT} values of alpha above 0, not {count}"
        )
    logarithms, axis = _log_positive(curves.values), curves.get_axis_num("alpha")
    slopes = np.gradient(logarithms, np.log(curves.alpha.values), axis=axis, edge_order=2)
    return curves.copy(data=slopes).rename("slope")


@dataclass(frozen=True)
class PowerLaw:
    """The fit prefactor × α^exponent. If it is rejected, `reason` says why and its numbers are NaN.

    The errors are standard errors over the replicas, or upper bounds on them for a single curve.
    """

    exponent: float
    exponent_err: float
    prefactor: float
    window: tuple[float, float]  # the first and the last α that were fitted
    drift: float  # the change of the local slope in a decade of α
    drift_err: float
    drifting: bool | None  # None if the error of `drift` allows both answers
    reason: str = ""
    rate: float = math.nan  # if the curve ends as exp(−rate × α) instead

    def __call__(self, alpha: Floats) -> Floats:
        """Return the fitted values at `alpha`."""
        return self.prefactor * alpha**self.exponent

    def __str__(self) -> str:
        window = "from α = {:.3g} to {:.3g}".format(*self.window)
        if math.isfinite(self.rate):
            verb = "decays" if self.rate > 0 else "grows"
            return f"none; the curve {verb} as exp({-self.rate:.3g} α) at α = {self.window[1]:.3g}"
        if self.reason:
            return f"none; the curve {self.reason} {window}"
        error = f" ± {self.exponent_err:.2g}" if self.exponent_err >= 5e-4 else ""
        drift = {
            True: f"still drifting by {self.drift:+.2g} a decade",
            False: "steady",
            None: "too noisy to tell whether it drifts",
        }[self.drifting]
        return f"exponent {self.exponent:z.3f}{error} {window}, {drift}"


def fit_power_law(
    curve: DataArray, window: tuple[float, float] | None = None, error: DataArray | None = None
) -> PowerLaw:
    """Return the least-squares line through `curve` on logarithmic axes, over the α in `window`.

    The default window is the last two decades before any replica reaches 0 or stops. `error` is the
    standard error of a curve without replicas, such as `eps_g_err`.
    """
    require_curves(curve, "alpha", "replica")
    indices, mean = _select_window(curve, window)
    alpha, mean = curve.alpha.values[indices], mean[indices]
    window = float(alpha[0]), float(alpha[-1])
    if np.isnan(mean).any():
        return _make_rejected_fit(window, "reaches 0 or loses a replica")
    weights = _compute_fit_weights(alpha)
    # The noise along a replica is correlated, so the error comes from the scatter of separate fits.
    fits = np.vstack(
        [_log_positive(batch.values[:, indices]) @ weights for batch in load_batches(curve)]
    )
    fits = fits[np.isfinite(fits).all(axis=1)]  # without the padding of a sweep
    if len(fits) > 1:
        errors = fits.std(axis=0, ddof=1) / len(fits) ** 0.5
        margins = stdtrit(len(fits) - 1, 0.975) * errors
    else:
        stated_noise = 0 if error is None else error.values[indices] / mean
        noise = np.fmax(_estimate_relative_noise(alpha, mean), stated_noise)
        errors = margins = noise @ np.abs(weights)  # a bound for any correlation of the noise
    intercept, exponent, drift = fits.mean(axis=0).tolist()
    _, exponent_margin, drift_margin = margins
    significant_drift = max(abs(drift) - drift_margin, 0)
    if reason := _find_rejection_reason(alpha, mean, exponent, exponent_margin, significant_drift):
        return _make_rejected_fit(window, reason, _fit_decay_rate(alpha, mean))
    _, exponent_err, drift_err = errors.tolist()
    if len(fits) == 1 and "replica" in curve.dims:  # the scatter between replicas is unknown
        exponent_err = drift_err = drift_margin = math.nan
    drifting = abs(drift) > MIN_DRIFT if abs(abs(drift) - MIN_DRIFT) >= drift_margin else None
    with np.errstate(over="ignore"):
        prefactor = float(np.exp(intercept))
    return PowerLaw(exponent, exponent_err, prefactor, window, drift, drift_err, drifting)


def _make_rejected_fit(
    window: tuple[float, float], reason: str, rate: float = math.nan
) -> PowerLaw:
    """Return a fit over `window` that has only a `reason` and an exponential `rate`."""
    nan = math.nan
    return PowerLaw(nan, nan, nan, window, nan, nan, None, reason, rate)


def _select_window(curve: DataArray, window: tuple[float, float] | None) -> tuple[Integers, Floats]:
    """Return the indices of α in `window`, and the mean `curve` where every replica is positive."""
    alpha = curve.alpha.values
    moments = compute_moments(load_batches(curve))
    counts = moments.finite_count.values
    minima = reduce(np.fmin, (np.fmin.reduce(batch.values) for batch in load_batches(curve)))
    recorded = (alpha > 0) & (counts > 0)  # a sweep leaves gaps
    usable = recorded & (counts == counts.max()) & (minima > 0)
    has_ended = np.logical_or.accumulate(recorded & ~usable & np.logical_or.accumulate(usable))
    end = alpha[usable & ~has_ended].max(initial=0)
    low, high = window or (max(end / 10**WINDOW_DECADES, alpha[usable].min(initial=end)), end)
    inside = recorded & (alpha >= low * (1 - 1e-12)) & (alpha <= high * (1 + 1e-12))
    if (count := (inside & usable).sum()) < MIN_POINT_COUNT:
        raise FastarError(
            f"a power law needs {MIN_POINT_COUNT} positive values from alpha = {low:g} to "
            f"{high:g}, and there are {count}"
        )
    return np.flatnonzero(inside), np.where(usable, moments.mean.values, np.nan)


def _compute_fit_weights(alpha: Floats) -> Floats:
    """Return the matrix that maps logarithms at `alpha` to the intercept, exponent and drift."""
    x = np.log(alpha)
    line = np.linalg.pinv(np.vander(x, 2, increasing=True))
    curvature = np.linalg.pinv(np.vander(x - x.mean(), 3))[0]
    return np.vstack([line, 2 * math.log(10) * curvature]).T


def _estimate_relative_noise(alpha: Floats, values: Floats) -> Floats:
    """Return for each `alpha` the standard deviation of ln `values` about a polynomial trend."""
    x, y = np.log(alpha), np.log(values)
    trend = np.polynomial.Polynomial.fit(x, y, min(TREND_DEGREE, len(x) - 1))
    return np.full(len(x), np.std(y - trend(x)))


def _find_rejection_reason(
    alpha: Floats, values: Floats, exponent: float, exponent_margin: float, drift: float
) -> str | None:
    """Return why positive `values` at `alpha` are not a power law with `exponent`, or None.

    `exponent_margin` is half its confidence interval, and `drift` a lower bound on |drift|.
    """
    slopes = _fit_segment_slopes(np.log(alpha), np.log(values))
    if max(abs(exponent), *np.abs(slopes)) < MIN_EXPONENT:
        return "is level"
    # A drift above exponent² takes the slope to 0 before the curve has changed tenfold.
    max_drift = min(exponent**2, SLOPE_TOLERANCE * abs(exponent))
    if drift > max_drift or not np.allclose(slopes, exponent, rtol=SLOPE_TOLERANCE, atol=0):
        flattens = abs(slopes[-1]) < np.abs(slopes[:-1]).min() + MIN_EXPONENT
        return "flattens" if flattens else "is not straight on logarithmic axes"
    return "has no trend beyond its noise" if abs(exponent) < exponent_margin else None


def _fit_decay_rate(alpha: Floats, values: Floats) -> float:
    """Return the r with which positive `values` end as exp(−r `alpha`), or NaN if they do not."""
    # Over the last third of α, the rate of a power law changes by more than RATE_TOLERANCE.
    start = max(alpha.searchsorted(alpha[-1] * 2 / 3, "right") - 1, 0)
    start = min(start, max(len(alpha) - SEGMENT_COUNT - 1, 0))
    alpha, logarithms = alpha[start:], np.log(values[start:])
    slope, slopes = _fit_slope(alpha, logarithms), _fit_segment_slopes(alpha, logarithms)
    has_range = abs(slope) * np.ptp(alpha) > 0.5  # any smooth curve is straight over a short range
    is_straight = np.allclose(slopes, slope, rtol=RATE_TOLERANCE, atol=0)
    return -slope if has_range and is_straight else math.nan


def _fit_segment_slopes(x: Floats, y: Floats) -> Floats:
    """Return the slopes of `y` in 2 to SEGMENT_COUNT segments of about equal width in `x`."""
    inner = x.searchsorted(np.linspace(x[0], x[-1], SEGMENT_COUNT + 1)[1:-1]).clip(1, len(x) - 2)
    edges = np.unique([0, *inner, len(x) - 1])
    return np.array([_fit_slope(x[a : b + 1], y[a : b + 1]) for a, b in pairwise(edges)])


def _fit_slope(x: Floats, y: Floats) -> float:
    """Return the least-squares slope of `y` against `x`."""
    centred = x - x.mean()
    return float(centred @ (y - y.mean()) / (centred @ centred))


def _log_positive(values: Floats) -> Floats:
    """Return ln `values`, with NaN where they are not positive."""
    return np.log(np.where(values > 0, values, np.nan))
