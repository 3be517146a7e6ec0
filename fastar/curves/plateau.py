"""Plateaus of a learning curve, and the α at which each replica exits from them.

A plateau is a level at which a curve is flat, and from which it or some of its replicas later fall.
`_find_flat_segments` finds the levels on a reference curve with little noise: the theory, or the
replicas' median. `_measure_exits` then tells the replicas' exits from their fluctuations.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtr, stdtrit
from xarray import DataArray

from fastar.curves.replicas import get_last_values, load_batches, require_curves
from fastar.curves.results import ResultSweep
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats

FLATNESS = 0.02  # a flat curve varies by less than this fraction while α doubles
DROP = 0.1  # an exit is a fall by this fraction of the level
# Every curve is flat near α = 0, so the initial value is a plateau only if the first drop takes
# this many times as long as a second. An exponential gives 1, and 1 − α² gives 2.6.
MIN_INITIAL_SLOWDOWN = 2.7
FALSE_EXIT_PROBABILITY = 1e-3  # that a fluctuation of any replica is counted as an exit
MAX_FINITE_SIZE_BIAS = 0.5  # the fraction by which replicas' final level may lie below the theory's

_STEPS_PER_DOUBLING = 8
_MAX_SAMPLE_REPLICAS = 256  # from which the median and the fluctuations are estimated
_MAX_INDEPENDENT_VALUES = 4  # per replica and plateau: densely recorded values are correlated
_ONE_SIGMA_QUANTILE = float(ndtr(1))


class Plateau(NamedTuple):
    """A flat segment of a point's reference curve, with the exits of its replicas."""

    level: float
    exit_times: DataArray  # per replica: inf without an exit, NaN if it never was at the level
    above_count: int  # the replicas that end above the level, beyond its fluctuations
    is_transient: bool  # False for a final level that the replicas keep, which is no plateau


class _FlatSegment(NamedTuple):
    level: float
    first_alpha: float  # 0 for the initial value
    last_alpha: float


def plateau_level(curve: DataArray) -> float | None:
    """Return the level of the first plateau of `curve`, or None if it has none.

    With replicas, a final level counts only if some of them exit from it. Without replicas it
    counts unless it is the initial value, since a finite system may exit where the theory does not.
    """
    require_curves(curve, "alpha", "replica")
    if "replica" in curve.dims:
        return next((each.level for each in _find_plateaus(curve) if each.is_transient), None)
    final = get_last_values(curve.values[None])[0]
    for level, first_alpha, _ in _find_flat_segments(curve):
        if final < (1 - DROP) * level or (first_alpha > 0 and _is_near(final, level)):
            return level
    return None


def find_plateaus(point: ResultSweep) -> list[Plateau]:
    """Return the flat segments of ε_g at one `point` of a sweep, in the order of α."""
    theory = point.groups.get("theory")
    curves = point.groups["simulation"].eps_g
    return list(_find_plateaus(curves, None if theory is None else theory.eps_g))


def exit_times(curves: DataArray, level: float, drop: float = DROP) -> DataArray:
    """Return for each of `curves` the α from which it stays below (1 − `drop`) × `level`.

    The time is inf for a curve that ends above that threshold, so that it still counts in a median.
    It is NaN for a curve without values, and the first α for one that was never above.
    """
    require_curves(curves)
    if level is None or not (0 < level < math.inf and 0 <= drop < 1):
        raise FastarError(f"need a level above 0 and a drop from 0 to below 1, not {level}, {drop}")
    options = {"alpha": curves.alpha.values, "threshold": (1 - drop) * level}
    times = [
        xr.apply_ufunc(_find_last_crossing, batch, input_core_dims=[["alpha"]], kwargs=options)
        for batch in load_batches(curves)
    ]
    joined = xr.concat(times, "replica").rename("exit_time")
    if "replica" not in curves.dims:
        return joined.squeeze("replica")
    return joined.transpose(*(name for name in curves.dims if name != "alpha"))


def median_exit(times: DataArray) -> float:
    """Return the median of exit `times`, including the infinite ones and ignoring NaN."""
    counted = times.values[~np.isnan(times.values)]
    return float(np.median(counted)) if counted.size else math.nan


def _find_plateaus(curves: DataArray, theory: DataArray | None = None) -> Iterator[Plateau]:
    """Yield the flat segments that `curves` reach: those of `theory`, or else of their median."""
    sample = next(load_batches(curves))[:_MAX_SAMPLE_REPLICAS]
    sample = sample.dropna("replica", how="all").dropna("alpha", how="all")
    if not sample.size:
        return
    if theory is not None and theory.count() > 1:
        reference, segments = theory, _find_flat_segments(theory)
    else:
        reference, relative_error = _compute_median_curve(sample)
        segments = _find_flat_segments(reference, relative_error)
    reference_final = get_last_values(reference.values[None])[0]
    for segment in segments:
        if segment.first_alpha < sample.alpha.values[-1]:
            yield _measure_exits(curves, sample, segment, reference_final)


def _compute_median_curve(sample: DataArray) -> tuple[DataArray, Floats]:
    """Return the median of `sample` while most replicas have values, and its relative error."""
    sample = sample.dropna("alpha", thresh=len(sample) // 2 + 1)
    median, upper = np.nanquantile(sample.values, [0.5, _ONE_SIGMA_QUANTILE], axis=0)
    # The median of n normal values has the standard error σ √(π / 2n).
    error = (upper - median) * math.sqrt(math.pi / 2 / len(sample))
    return sample[0].copy(data=median), error / np.where(median > 0, median, np.inf)


def _find_flat_segments(
    curve: DataArray, relative_error: Floats | float = 0.0
) -> list[_FlatSegment]:
    """Return the flat segments of `curve`, each at a different level from the one before.

    Where `relative_error` exceeds FLATNESS, the curve could be flat by chance and does not count.
    """
    usable = np.isfinite(curve.values) & (curve.values > 0)
    if not usable.any():
        return []
    alpha, values = curve.alpha.values[usable], curve.values[usable]
    errors = np.broadcast_to(relative_error, usable.shape)[usable]
    initial, segments = _FlatSegment(values[0], 0, 0), list[_FlatSegment]()
    for segment in _scan_flat_segments(alpha[alpha > 0], values[alpha > 0], errors[alpha > 0]):
        if all(_is_near(value, segment.level) for value in values[alpha <= segment.first_alpha]):
            initial = segment._replace(first_alpha=0)
        elif not (segments and _is_near(segments[-1].level, segment.level)):
            segments.append(segment)
    is_constant = 0 < initial.last_alpha == alpha[-1]
    if is_constant or _has_slow_start(alpha, values, errors, initial.level):
        return [initial, *segments]
    return segments


def _scan_flat_segments(alpha: Floats, values: Floats, errors: Floats) -> Iterator[_FlatSegment]:
    """Yield each maximal range of positive `alpha` in which every doubling of it is flat."""
    if not alpha.size or alpha[-1] < 2 * alpha[0]:
        return
    step_count = int(_STEPS_PER_DOUBLING * math.log2(alpha[-1] / alpha[0]))
    grid = np.geomspace(alpha[0], alpha[-1], step_count + 1)
    log_values, errors = (
        np.interp(np.log(grid), np.log(alpha), array) for array in (np.log(values), errors)
    )
    value_windows, error_windows = sliding_window_view(
        np.stack([log_values, errors]), _STEPS_PER_DOUBLING + 1, axis=1
    )
    is_flat = np.maximum(np.ptp(value_windows, axis=1), error_windows.mean(axis=1)) < FLATNESS
    for start, stop in np.flatnonzero(np.diff(is_flat, prepend=False, append=False)).reshape(-1, 2):
        last = stop - 1 + _STEPS_PER_DOUBLING
        level = math.exp(np.median(log_values[start : last + 1]))
        if last == step_count:
            # A curve that keeps falling while it counts as flat is a slow power law.
            is_valid = values[-1] > (1 - DROP / 2) * level
        else:
            # A smooth extremum is flat too, but for less than two doublings.
            before, after = log_values[[max(start - 1, 0), last + 1]] - math.log(level)
            is_extremum = start > 0 and before * after > 0
            is_valid = not is_extremum or last - start >= 2 * _STEPS_PER_DOUBLING
        if is_valid:
            yield _FlatSegment(level, grid[start], grid[last])


def _has_slow_start(alpha: Floats, values: Floats, errors: Floats, level: float) -> bool:
    """Return whether `values` stay near `level`, with small relative `errors`, then fall faster."""
    first, second = (_find_last_crossing(values, alpha, level * (1 - DROP) ** n) for n in (1, 2))
    if not (second < math.inf and first > MIN_INITIAL_SLOWDOWN * (second - first)):
        return False
    before_exit = alpha <= first
    stays_near_level = values[before_exit].max() < level / (1 - DROP)
    return bool(stays_near_level and errors[before_exit].mean() < FLATNESS)


def _measure_exits(
    curves: DataArray, sample: DataArray, segment: _FlatSegment, reference_final: float
) -> Plateau:
    """Return the exits of `curves` from `segment`, whose reference ends at `reference_final`.

    A replica has exited only if it ends below the range in which those of `sample` fluctuate.
    """
    level = segment.level
    extremes = [
        (get_last_values(batch.values), np.fmax.reduce(batch.values, axis=1))
        for batch in load_batches(curves)
    ]
    finals, maxima = map(np.concatenate, zip(*extremes, strict=True))
    fluctuations = _estimate_fluctuation_range(sample, segment, len(finals))
    lower, upper = fluctuations or (level, level)
    lower, upper = min(lower, (1 - DROP) * level), max(upper, level / (1 - DROP))
    times = exit_times(curves, level)
    values = np.select([maxima < (1 - DROP) * level, finals >= lower], [np.nan, np.inf], times)
    # Replicas that pass the segment without resting on it may just have a lower final level.
    exit_level = lower if fluctuations else (1 - MAX_FINITE_SIZE_BIAS) * level
    has_exits = (finals[np.isfinite(values)] < exit_level).any()
    is_transient = bool(reference_final < lower or has_exits)
    return Plateau(
        level,
        times.copy(data=values.reshape(times.shape)),
        int((finals > upper).sum()),
        is_transient,
    )


def _estimate_fluctuation_range(
    sample: DataArray, segment: _FlatSegment, replica_count: int
) -> tuple[float, float] | None:
    """Return the range within which `replica_count` replicas fluctuate on `segment`.

    It comes from the values of `sample` between each replica's arrival and its exit; None if there
    are too few. Exits move a replica only down, so σ is estimated from upward deviations.
    """
    alpha = sample.alpha.values
    has_arrived = np.logical_or.accumulate(sample.values <= segment.level / (1 - DROP), axis=1)
    before_exit = alpha <= exit_times(sample, segment.level).values[:, None]
    in_segment = (segment.first_alpha <= alpha) & (alpha <= segment.last_alpha)
    selected = has_arrived & before_exit & in_segment & np.isfinite(sample.values)
    degrees_of_freedom = np.minimum(selected.sum(axis=1), _MAX_INDEPENDENT_VALUES).sum()
    if degrees_of_freedom < _MAX_INDEPENDENT_VALUES:
        return None
    # ε_g fluctuates like χ², whose cube root is nearly normal (Wilson and Hilferty 1931).
    roots = np.where(selected, np.cbrt(sample.values), np.nan)
    median, upper = np.nanquantile(roots, [0.5, _ONE_SIGMA_QUANTILE])
    # Both estimates err upwards: the spread includes any drift, and the rise above a replica's
    # earlier minimum grows with the number of values.
    rises = np.maximum(roots[:, 1:] - np.fmin.accumulate(roots, axis=1)[:, :-1], 0)
    rises = rises[np.isfinite(rises)]
    sigma = min(upper - median, math.sqrt(np.mean(rises**2)) if rises.size else math.inf)
    margin = -stdtrit(degrees_of_freedom, FALSE_EXIT_PROBABILITY / replica_count) * sigma
    return (median - margin) ** 3, (median + margin) ** 3


def _is_near(value: float, level: float) -> bool:
    """Return whether `value` and `level` differ by at most the fraction DROP."""
    return math.isclose(value, level, rel_tol=DROP)


def _find_last_crossing(values: Floats, alpha: Floats, threshold: float) -> Floats:
    """Return the α at which `values` last fall below `threshold`, interpolated across NaN gaps."""
    index, exists = np.arange(len(alpha)), ~np.isnan(values)
    before = np.where(values >= threshold, index, -1).max(axis=-1, keepdims=True)
    later = exists & (index > before)
    after = later.argmax(axis=-1, keepdims=True)
    high, low = (np.take_along_axis(values, i, axis=-1) for i in (before, after))
    with np.errstate(divide="ignore", invalid="ignore"):  # where there is no crossing
        fraction = (high - threshold) / (high - low)
        crossing = alpha[before] + (alpha[after] - alpha[before]) * fraction
    times = np.where(before < 0, alpha[after], crossing)[..., 0]
    return np.select([later.any(axis=-1), exists.any(axis=-1)], [times, np.inf], np.nan)
