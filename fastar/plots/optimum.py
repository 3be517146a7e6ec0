"""Panels of an optimum: the best parameter values, and the curve that they give."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from xarray import DataArray, Dataset, DataTree

from fastar.curves.results import ResultSweep
from fastar.errors import FastarError
from fastar.plots import style
from fastar.plots.curves import MAX_VERTICES, CurvePlotter
from fastar.plots.style import LINE, Colors, SeriesStyle
from fastar.plots.sweep_axes import assign_colors, configure_axis, get_positions, get_single_axis
from fastar.rules.names import get_error_name

_CONSTANT_LINE: dict[str, Any] = {"linestyle": "--", "linewidth": 1.0}


@style.override_rc_params
def draw_schedule(
    ax: Axes,
    result: DataTree,
    name: str | None = None,
    *,
    label: str | None = None,
    color: Colors = None,
) -> None:
    """Draw the best values of the parameter `name`, by default the first of `result`, on `ax`.

    A schedule is drawn against α, and a swept constant against its key. `label` and `color`
    distinguish the result from others on the same axes.
    """
    sweep = ResultSweep.from_result(result, "optimum")
    series = SeriesStyle.from_options(ax, label, color)
    axis, names = get_single_axis(sweep), list_parameters(result)
    if (name := name or names[0]) not in names:
        raise FastarError(f"the optimum has no parameter {name!r}, only {', '.join(names)}")
    group = sweep.groups["optimum"].isel(parameter=names.index(name), missing_dims="ignore")
    if axis is not None and not _has_pieces(group):
        order, line_color = get_positions(axis).argsort(), series.get_color(style.PALETTE[0])
        x, y = get_positions(axis)[order], group["constant"].values[order]
        ax.plot(x, y, "o-", color=line_color, label=series.label or None, markersize=3.5, **LINE)
        configure_axis(ax.xaxis, axis)
    else:
        _draw_steps(_make_plotter(ax, sweep, series), group, axis)
    ax.set_ylabel(f"best {style.format_name(name)}")
    # A value that falls as a power of α needs a log scale; one that drops to 0 cannot have it.
    if (group["value"].fillna(1) > 0).all() and group["value"].max() > 100 * group["value"].min():
        style.set_log_scale(ax.yaxis)
    style.finish_panel(ax, sweep, series)


@style.override_rc_params
def draw_best_curve(
    ax: Axes, result: DataTree, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw the objective of `result` against α on `ax`, for the best schedule and best constant.

    `label` and `color` distinguish the result from others on the same axes.
    """
    sweep = ResultSweep.from_result(result, "optimum")
    series = SeriesStyle.from_options(ax, label, color)
    group, plotter = sweep.groups["optimum"], _make_plotter(ax, sweep, series)
    for point, point_color, point_label in assign_colors(ax, get_single_axis(sweep), series):
        selected = group.isel(point)
        plotter.draw_mean(
            "theory", selected["curve"], selected[get_error_name("curve")], point_color
        )
        if _has_pieces(group):
            plotter.draw_values(
                selected["constant_curve"], point_color, _CONSTANT_LINE, MAX_VERTICES
            )
        style.add_color_entry(ax, point_label, point_color)
    names = dict.fromkeys(filter(None, group["minimise"].values.flat))
    ax.set_ylabel(", ".join(map(style.format_name, names)))
    curves = group[["curve", "constant_curve"]].to_dataarray()
    if style.spans_decade(curves) and not (curves < 0).any():
        style.set_log_scale(ax.yaxis)
    plotter.configure_alpha_axis()
    _add_legend_entries(ax, group)
    style.finish_panel(ax, sweep, series)


def list_parameters(result: DataTree) -> list[str]:
    """Return the names of the parameters that the optimum of `result` varies."""
    return np.ravel(result["optimum"].to_dataset()["parameter"].values).tolist()


def _make_plotter(ax: Axes, sweep: ResultSweep, series: SeriesStyle) -> CurvePlotter:
    """Return a plotter for `ax` whose scale follows the breakpoints of `sweep`, if it has four."""
    plotter, group = CurvePlotter(ax, sweep, series), sweep.groups["optimum"]
    grid = group["at"].values if group.sizes["piece"] > 3 else group.alpha.values
    plotter.is_logarithmic = style.is_log_spaced(grid[grid > 0])
    return plotter


def _draw_steps(plotter: CurvePlotter, group: Dataset, axis: DataArray | None) -> None:
    """Draw one parameter's schedule in `group` with `plotter`, for each value of `axis`."""
    ax = plotter.ax
    for point, color, label in assign_colors(ax, axis, plotter.series):
        selected = group.isel(point)
        if selected["curve"].isnull().all():
            continue
        alpha = selected["curve"].dropna("alpha").alpha.values
        is_piece = selected["at"].notnull().values
        edges = np.append(selected["at"].values[is_piece], alpha[-1])
        if plotter.is_logarithmic:
            edges[0] = min(alpha[alpha > 0][0], edges[1] / 2)
        values = selected["value"].values[is_piece]
        ax.step(edges, [*values, values[-1]], where="post", color=color, label=label, **LINE)
        if _has_pieces(group):
            constant = selected["constant"].item()
            ax.plot(edges[[0, -1]], [constant, constant], color=color, **_CONSTANT_LINE)
    plotter.configure_alpha_axis()
    _add_legend_entries(ax, group)


def _has_pieces(group: Dataset) -> bool:
    """Return whether the schedules of `group` have more than one piece."""
    return group.sizes["piece"] > 1


def _add_legend_entries(ax: Axes, group: Dataset) -> None:
    """Add the line styles of the schedule and the constant to `ax`, if `group` has both."""
    if _has_pieces(group):
        style.add_legend_entry(ax, "best schedule", **LINE)
        style.add_legend_entry(ax, "best constant", **_CONSTANT_LINE)
