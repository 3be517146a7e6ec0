"""The summary of a result that `fastar info` prints."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from xarray import DataArray, Dataset, DataTree

from fastar.curves.matching import compute_point_mean
from fastar.curves.plateau import Plateau, find_plateaus, median_exit
from fastar.curves.power_law import fit_power_law, local_slope
from fastar.curves.replicas import compute_complete_mean
from fastar.curves.results import (
    CURVE_GROUPS,
    ResultSweep,
    describe_statuses,
    describe_threshold_sides,
    format_swept_value,
    get_zipped_keys,
    is_finished,
    is_projected,
    list_learned_variables,
    list_observables,
    list_variables,
    select_curves,
)
from fastar.errors import FastarError

MAX_POINTS = 12  # of one group
MAX_ENTRIES = 8  # of one variable
MAX_EXPONENT_ERROR = 1e-3  # above it, noise dominates the local slope, which is then not printed


def summary(result: DataTree) -> list[str]:
    """Return lines that describe each group of `result`, at up to 12 evenly spaced points."""
    lines = []
    for name, describe_point in _DESCRIBERS.items():
        if name not in result:
            continue
        sweep = ResultSweep.from_result(result, name)
        # A simulation's plateaus come from its theory, at index 0 of the axes that only that has.
        context = ResultSweep.from_result(result, *CURVE_GROUPS) if name == "simulation" else sweep
        axes = sweep.axes
        points = sweep.sample_points(list(axes), MAX_POINTS)
        for point in points:
            settings = [
                f"{key.name} = {format_swept_value(key, index)}"
                for axis, index in point.items()
                for key in get_zipped_keys(axes[axis])
            ]
            selected = context.select_point(dict.fromkeys(context.axes, 0) | point)
            details = describe_statuses(selected.groups[name].status.values)
            details += describe_point(selected)
            if name in CURVE_GROUPS:
                details += _describe_quantities(select_curves(result, point), name)
            lines += [", ".join([name, *settings]), *(f"  {line}" for line in details)]
        if len(points) < (point_count := sweep.count_points(list(axes))):
            lines.append(f"{name}: these are {len(points)} of {point_count:,} points")
    return lines


def _describe_theory(point: ResultSweep) -> Iterator[str]:
    """Yield the lines for the theory at `point`."""
    group = point.groups["theory"]
    if group.status.item() in ("unresolved", "undecided"):
        yield group.message.item()
    yield from _describe_curve(group, group.eps_g, group.eps_g_err)


def _describe_simulation(point: ResultSweep) -> Iterator[str]:
    """Yield the lines for the simulation at `point`."""
    group = point.groups["simulation"]
    yield from _describe_curve(group, *compute_complete_mean(group, "eps_g"))
    if is_finished(group):
        plateaus = find_plateaus(point)
        yield from (_describe_plateau(plateau) for plateau in plateaus if plateau.is_transient)


def _describe_plateau(plateau: Plateau) -> str:
    """Return the line with the level of `plateau`, its exit counts and its median exit time."""
    times = plateau.exit_times
    exited, remaining = int(np.isfinite(times).sum()), int(np.isinf(times).sum())
    line = f"plateau at {plateau.level:.3g}: left in {exited:,} of {exited + remaining:,} runs"
    if remaining:
        line += f", never in {remaining:,}"
    if plateau.above_count:
        line += f" (ending above it in {plateau.above_count:,})"
    if math.isfinite(median := median_exit(times)):
        line += f"; median time α = {median:.3g}"
    return line


def _describe_curve(group: Dataset, mean: DataArray, band: DataArray) -> Iterator[str]:
    """Yield the last `mean` ± `band` of ε_g, and the power law of `group` if it ran to its end."""
    recorded = np.flatnonzero(mean.notnull())
    if not recorded.size:
        yield "no values"
        return
    last, is_theory = recorded[-1], "eps_g_err" in group
    last_alpha = mean.alpha.values[last]
    line = f"{_format_estimate(mean.values[last], band.values[last])} at α = {last_alpha:g}"
    if group.status.isin(["diverged", "failed"]).any() or not is_finished(group):
        yield line if is_theory else f"{line}, the last that every replica reached"
        return
    try:
        law = fit_power_law(group.eps_g, error=band if is_theory else None)
    except FastarError:  # too few positive values
        yield line
        return
    if is_theory and law.exponent_err < MAX_EXPONENT_ERROR and law.window[1] == last_alpha:
        line += f", local slope {local_slope(mean).values[-1]:z.3f}"
    yield line
    yield f"power law: {law}"


def _describe_quantities(result: DataTree, group_name: str) -> Iterator[str]:
    """Yield the last value of each observable and learned variable in `result[group_name]`."""
    group = result[group_name].to_dataset()
    for name in (*list_observables(group), *list_learned_variables(group)):
        mean, band, replica_count, used_count, _ = compute_point_mean(result, group, name)
        if mean.notnull().any():
            last_alpha = mean.dropna("alpha", how="all").alpha[-1]
            line = _format_entries(name, mean.sel(alpha=last_alpha), band.sel(alpha=last_alpha))
            if used_count < replica_count:
                line += f", in the {used_count:,} of {replica_count:,} runs that ended alike"
            yield line


def _describe_fixed_points(point: ResultSweep) -> Iterator[str]:
    """Yield the ε_g, stability and variables of each fixed point at `point`."""
    group = point.groups["fixed_points"]
    indices, variables = np.flatnonzero(group.eps_g.notnull()), list_variables(group)
    scope = " within the diagonal projection" if is_projected(group) else ""
    stable = "stable" if group.status == "ok" else "no unstable direction resolved"
    for index in indices:
        count = int(group.unstable.values[index])
        stability = f"unstable in {count} direction{'s' * (count > 1)}" if count else stable
        state = "".join(f"; {_format_entries(name, group[name][index])}" for name in variables)
        eps_g = _format_estimate(group.eps_g.values[index], group.eps_g_err.values[index])
        yield f"{eps_g}, {stability}{scope}{state}"
    if not indices.size and not describe_statuses(group.status.values):
        yield "none found"


def _describe_threshold(point: ResultSweep) -> Iterator[str]:
    """Yield the threshold at `point` with its bracket, and the outcomes on its two sides."""
    group = point.groups["threshold"]
    value, lower, upper = group["value"].item(), group["lower"].item(), group["upper"].item()
    if math.isfinite(lower):
        estimate = f"{value:.6g}, " if math.isfinite(value) else ""
        yield f"{estimate}between {lower:.7g} and {upper:.7g}"
    if outcomes := describe_threshold_sides(group):
        yield "; ".join(f"{side}: {outcome}" for side, outcome in outcomes.items())


def _describe_optimum(point: ResultSweep) -> Iterator[str]:
    """Yield the best constants and objective at `point`, then the best `[schedule]` as TOML."""
    group = point.groups["optimum"]
    if message := group.message.item():
        yield message
    if group.eps_g.isnull():
        return
    name, last = group.minimise.item(), group.curve.notnull().values.nonzero()[0][-1]
    pairs = zip(group.parameter.values, group.constant.values.tolist(), strict=True)
    constants = ", ".join(f"{parameter} = {value:.7g}" for parameter, value in pairs)
    objective = _format_estimate(
        group.constant_curve.values[last], group.constant_curve_err.values[last], name
    )
    yield f"best constant: {constants}; {objective} at α = {group.alpha.values[last]:g}"
    if (piece_count := int(group["at"].count())) > 1:
        objective = _format_estimate(group.eps_g.item(), group.eps_g_err.item(), name)
        yield f"best of {piece_count} pieces: {objective}"
    yield from ("[schedule]", *dict.fromkeys(group.schedule.values))


def _format_entries(name: str, values: DataArray, errors: DataArray | None = None) -> str:
    """Return "`name` = " and the first MAX_ENTRIES of `values`, with their positive `errors`."""
    bands = np.zeros(values.shape) if errors is None else errors.values
    texts = [
        f"{value:.4g} ± {band:.2g}" if band > 0 else f"{value:.6g}"
        for value, band in zip(values.values.flat, bands.flat, strict=True)
        if not math.isnan(value)
    ]
    if len(texts) > MAX_ENTRIES:
        texts[MAX_ENTRIES:] = [f"and {len(texts) - MAX_ENTRIES:,} more"]
    return f"{name} = {', '.join(texts)}"


def _format_estimate(value: float, error: float, name: str = "eps_g") -> str:
    """Return "`name` = `value` ± `error`". A value of 0 is unresolved, and `error` is its bound."""
    if not error > 0:
        return f"{name} = {value:.6g}"
    return f"{name} < {error:.2g}" if value == 0 else f"{name} = {value:.4g} ± {error:.2g}"


_DESCRIBERS: dict[str, Callable[[ResultSweep], Iterator[str]]] = {
    "theory": _describe_theory,
    "simulation": _describe_simulation,
    "fixed_points": _describe_fixed_points,
    "threshold": _describe_threshold,
    "optimum": _describe_optimum,
}
