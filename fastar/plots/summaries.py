"""Panels of one number against swept keys: the final error, or a threshold."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from xarray import DataArray, Dataset, DataTree

from fastar.curves.replicas import compute_mean_and_band
from fastar.curves.results import (
    CURVE_GROUPS,
    ResultSweep,
    describe_threshold_sides,
    list_observables,
    parse_spec,
)
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats
from fastar.plots import style
from fastar.plots.style import BAND, DOTS, GROUP_STYLES, LINE, Colors, SeriesStyle
from fastar.plots.sweep_axes import assign_colors, configure_axis, get_positions, is_long, rank_axes

MAX_MARKERS = 50  # on a line; more would hide it

_SIDE_MARKERS = {"below": r"$\downarrow$", "above": r"$\uparrow$"}


@style.override_rc_params
def draw_final_error(
    ax: Axes,
    result: DataTree,
    name: str = "eps_g",
    *,
    label: str | None = None,
    color: Colors = None,
) -> None:
    """Draw ε_g or the observable `name` at the last α on `ax`, against the keys swept in `result`.

    Two long sweeps give a heat map. `label` and `color` distinguish the result from others.
    """
    sweep, title = ResultSweep.from_result(result, *CURVE_GROUPS), style.format_name(name)
    if name != "eps_g" and not all(name in list_observables(g) for g in sweep.groups.values()):
        raise FastarError(f"the result has no observable {name!r}")
    series = SeriesStyle.from_options(ax, label, color)
    x_axis, *other_axes = rank_axes(sweep, min_count=1, max_count=2)
    second_axis = other_axes[0] if other_axes else None
    finals = {key: compute_mean_and_band(g.isel(alpha=-1), name) for key, g in sweep.groups.items()}
    labels = {key: f"{key}, α = {mean.alpha.item():g}" for key, (mean, _) in finals.items()}
    if second_axis is not None and is_long(second_axis):
        group_name = max(finals, key=lambda key: finals[key][0].ndim)
        colorbar_label = series.prefix_label(f"{title} ({labels[group_name]})")
        _draw_heat_map(ax, finals[group_name][0], x_axis, second_axis, colorbar_label)
        style.finish_panel(ax, sweep, series)
        return
    is_signed = name != "eps_g" and any((mean <= 0).any() for mean, _ in finals.values())
    for point, point_color, point_label in assign_colors(ax, second_axis, series):
        for group_name, arrays in finals.items():
            selected = (array.isel(point, missing_dims="ignore") for array in arrays)
            x, mean, band = _sort_along_axis(x_axis, *selected)
            if not is_signed:
                style.mark_zeros(ax, x[mean == 0], point_color)
                mean = np.where(mean == 0, np.nan, mean)
            ax.fill_between(x, mean - band, mean + band, color=point_color, **BAND)
            is_single = np.isfinite(mean).sum() == 1  # a line through one value is invisible
            ax.plot(x, mean, color=point_color, **(DOTS if is_single else GROUP_STYLES[group_name]))
        style.add_color_entry(ax, point_label, point_color)
    for group_name, text in labels.items():
        style.add_legend_entry(ax, text, **GROUP_STYLES[group_name])
    configure_axis(ax.xaxis, x_axis)
    ax.set_ylabel(title)
    if not is_signed and any(style.spans_decade(mean) for mean, _ in finals.values()):
        style.set_log_scale(ax.yaxis)
    style.finish_panel(ax, sweep, series)


@style.override_rc_params
def draw_threshold(
    ax: Axes, result: DataTree, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw the threshold of `result` with its bracket on `ax`, against up to two swept keys.

    A bracket without a dot is undecided. `label` and `color` distinguish the result from others.
    """
    sweep = ResultSweep.from_result(result, "threshold")
    axes, group = rank_axes(sweep, max_count=2), sweep.groups["threshold"]
    title, series = format_threshold_label(result), SeriesStyle.from_options(ax, label, color)
    if len(axes) == 2 and is_long(axes[1]):
        _draw_heat_map(ax, group["value"], axes[0], axes[1], series.prefix_label(title))
        _add_side_entries(ax, group)
        style.finish_panel(ax, sweep, series)
        return
    x_axis = axes[0] if axes else DataArray([0.0], dims="unswept", name="unswept")
    color_axis = axes[1] if len(axes) == 2 else None
    for point, point_color, point_label in assign_colors(ax, color_axis, series):
        arrays = (group[name].isel(point) for name in ("value", "lower", "upper"))
        x, value, lower, upper = _sort_along_axis(x_axis, *arrays)
        ax.vlines(x, lower, upper, color=point_color, **LINE)
        marker = "o" if len(x) <= MAX_MARKERS else None
        ax.plot(x, value, color=point_color, label=point_label, marker=marker, ms=3.5, **LINE)
    if axes:
        configure_axis(ax.xaxis, x_axis)
    else:
        ax.set_xticks([])
        ax.ticklabel_format(axis="y", useOffset=False)
        if group["value"].notnull():
            ax.annotate(f"{value[0]:.6g}", (0, value[0]), (8, 0), textcoords="offset points")
    ax.set_ylabel(title)
    if style.spans_decade(group["value"]) and not (group["value"] <= 0).any():
        style.set_log_scale(ax.yaxis)
    _add_side_entries(ax, group)
    style.finish_panel(ax, sweep, series)


def format_threshold_label(result: DataTree) -> str:
    """Return the axis label that names the parameter of the threshold in `result`."""
    parameter = parse_spec(result).get("threshold", {}).get("parameter")
    return f"threshold in {style.format_name(parameter)}" if parameter else "threshold"


def _add_side_entries(ax: Axes, group: Dataset) -> None:
    """Add the outcomes beside the bracketed thresholds of `group` to the legend of `ax`."""
    outcomes = group[[side for side in _SIDE_MARKERS if side in group]]
    outcomes = outcomes.where(group["lower"].notnull(), "")
    for side, outcome in reversed(describe_threshold_sides(outcomes).items()):
        label = f"{side}: {style.escape_text(outcome)}"
        style.add_legend_entry(ax, label, marker=_SIDE_MARKERS[side], linestyle="none")


def _sort_along_axis(axis: DataArray, *arrays: DataArray) -> list[Floats]:
    """Return the sorted positions of the swept `axis`, then each of `arrays` in that order."""
    positions = get_positions(axis)
    order = positions.argsort()
    return [positions[order], *(np.broadcast_to(a.values, axis.shape)[order] for a in arrays)]


def _draw_heat_map(
    ax: Axes, values: DataArray, x_axis: DataArray, y_axis: DataArray, label: str
) -> None:
    """Draw `values` over the swept `x_axis` and `y_axis` on `ax`, with a colour bar of `label`."""
    values = values.broadcast_like(x_axis).broadcast_like(y_axis)
    grid = values.transpose(y_axis.name, x_axis.name).values
    x, columns = np.unique(get_positions(x_axis), return_index=True)
    y, rows = np.unique(get_positions(y_axis), return_index=True)
    norm = LogNorm() if style.spans_decade(grid) and not (grid < 0).any() else None
    has_zeros = norm is not None and (grid == 0).any()
    if has_zeros:  # they take the lowest colour, since LogNorm would mask them like missing values
        grid = np.maximum(grid, grid[grid > 0].min())
    edges = _compute_cell_edges(x), _compute_cell_edges(y)
    mesh = ax.pcolormesh(*edges, grid[np.ix_(rows, columns)], norm=norm, rasterized=True)
    colorbar = ax.figure.colorbar(
        mesh, ax=ax, label=label, extend="min" if has_zeros else "neither"
    )
    if norm:
        style.set_log_scale(colorbar.ax.yaxis)
    configure_axis(ax.xaxis, x_axis)
    configure_axis(ax.yaxis, y_axis)


def _compute_cell_edges(centres: Floats) -> Floats:
    """Return edges halfway between `centres`, on the scale that their axis will have."""
    is_logarithmic = style.is_log_spaced(centres)
    scaled = np.log(centres) if is_logarithmic else centres
    extended = np.pad(scaled, 1, mode="reflect", reflect_type="odd")
    edges = (extended[1:] + extended[:-1]) / 2
    return np.exp(edges) if is_logarithmic else edges
