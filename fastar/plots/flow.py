"""Panels of the flow's structure: its direction field, fixed points and separatrices."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from xarray import Dataset, DataTree

from fastar.curves.results import ResultSweep, is_projected
from fastar.numerics.arrays import Floats
from fastar.plots import style
from fastar.plots.style import PALETTE, Colors, SeriesStyle
from fastar.plots.sweep_axes import configure_axis, get_positions, get_single_axis, rank_axes

MAX_ARROWS = 25  # along each axis

type AxisLimits = tuple[float, float, float, float]  # left, right, bottom and top

_PROJECTION_NOTE = "stability is within the diagonal projection"
# For 0, 1, and more unstable directions.
_STABILITY_MARKERS: dict[str, dict[str, Any]] = {
    "stable": {"marker": "o", "color": PALETTE[0]},
    "saddle": {"marker": "X", "color": PALETTE[1]},
    "more unstable": {"marker": "o", "color": PALETTE[2], "markerfacecolor": "white"},
}


@style.override_rc_params
def draw_flow_field(
    ax: Axes, result: DataTree, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw the direction of the flow in the plane of √Q and ε_g on `ax`.

    `result` is one point of a sweep. `label` and `color` distinguish it from others.
    """
    sweep = ResultSweep.from_result(result, "flow_field")
    rank_axes(sweep, max_count=0)
    group, series = sweep.groups["flow_field"], SeriesStyle.from_options(ax, label, color)
    series.add_to_legend(ax)
    previous_limits = ax.axis() if ax.collections else None
    _draw_arrows(ax, group, series.get_color("#777777"))
    limits = _extend_limits(previous_limits, group) if previous_limits else ax.axis()
    indices = np.flatnonzero(group.separatrix_length.notnull().any("vertex"))
    for index in indices:
        text = series.prefix_label("separatrix") if index == indices[0] else None
        vertices = group.separatrix_length[index], group.separatrix_eps_g[index]
        ax.plot(*vertices, color=series.get_color(PALETTE[1]), label=text, **style.LINE)
    points = group.point_length.values, group.point_eps_g.values, group.point_unstable.values
    _draw_points(ax, *points, series, size=8)
    ax.axis(limits)  # a separatrix may extend far beyond the grid
    ax.set(xlabel=style.LENGTH_LABEL, ylabel=style.EPS_G_LABEL)
    notes = [_PROJECTION_NOTE] if group.point_eps_g.notnull().any() else []
    style.finish_panel(ax, sweep, series, *notes)


@style.override_rc_params
def draw_fixed_points(
    ax: Axes, result: DataTree, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw ε_g at the fixed points of `result` on `ax`, against its swept key or else against √Q.

    `label` and `color` distinguish the result from others on the same axes.
    """
    sweep = ResultSweep.from_result(result, "fixed_points")
    axis, group = get_single_axis(sweep), sweep.groups["fixed_points"]
    eps_g, errors = group.eps_g.values, group.eps_g_err.values
    series = SeriesStyle.from_options(ax, label, color)
    series.add_to_legend(ax)
    if axis is not None:
        x = np.broadcast_to(get_positions(axis)[:, None], eps_g.shape)
    elif "Q" in group:
        squared_lengths = group.Q.isel(student=group.student, student2=group.student)
        x = np.sqrt(squared_lengths.mean("student").values)
    else:
        x = group["length"].values
    if (errors > 0).any():
        ax.vlines(
            x.ravel(), np.ravel(eps_g - errors), np.ravel(eps_g + errors), style.NEUTRAL_COLOR
        )
    _draw_points(ax, x, eps_g, group.unstable.values, series, size=8 if axis is None else 5)
    if axis is None:
        ax.set_xlabel(style.LENGTH_LABEL)
    else:
        configure_axis(ax.xaxis, axis)
    ax.set_ylabel(f"{style.EPS_G_LABEL} at a fixed point")
    if np.isnan(eps_g).all():
        notes = ["no fixed point was found"] if (group.status == "ok").all() else []
    else:
        notes = [_PROJECTION_NOTE] if is_projected(group) else []
    style.finish_panel(ax, sweep, series, *notes)


def _extend_limits(limits: AxisLimits, group: Dataset) -> AxisLimits:
    """Return `limits` extended to contain the grid of `group`."""
    x, y = np.append(limits[:2], group["length"]), np.append(limits[2:], group["eps_g"])
    return x.min(), x.max(), y.min(), y.max()


def _draw_arrows(ax: Axes, group: Dataset, color: Any) -> None:
    """Draw the flow of `group` on `ax` in `color`, normalised since its speed spans decades."""
    # A sweep of the grid itself pads it with the nodes of the other points.
    arrows = group[["d_length", "d_eps_g"]].dropna("length", how="all").dropna("eps_g", how="all")
    if not arrows.d_length.size:
        return
    arrows = arrows.thin({name: -(-size // MAX_ARROWS) for name, size in arrows.sizes.items()})
    x, y = arrows["length"].values, arrows["eps_g"].values
    u, v = arrows.d_length.values.T, arrows.d_eps_g.values.T
    speed = np.hypot(u / _compute_spacing(x), v / _compute_spacing(y))  # in grid cells
    scale = 0.8 / np.where(speed > 0, speed, np.nan)
    data_units: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1}
    ax.quiver(x, y, u * scale, v * scale, pivot="middle", color=color, width=0.0035, **data_units)
    ax.margins(0.03)


def _compute_spacing(nodes: Floats) -> float:
    """Return the mean distance between `nodes`, or the value of a single node."""
    return float(np.ptp(nodes) / (len(nodes) - 1)) if len(nodes) > 1 else float(nodes[0])


def _draw_points(
    ax: Axes, x: Floats, y: Floats, unstable_counts: Floats, series: SeriesStyle, size: float
) -> None:
    """Draw markers of `size` at (`x`, `y`) on `ax`, with shapes that show `unstable_counts`."""
    for count, (label, marker) in enumerate(_STABILITY_MARKERS.items()):
        if (selected := np.minimum(unstable_counts, len(_STABILITY_MARKERS) - 1) == count).any():
            options: dict[str, Any] = marker | {"linestyle": "none", "markersize": size}
            if series.colors:  # the colour identifies the result
                ax.plot(x[selected], y[selected], **options | {"color": series.colors[0]})
                style.add_legend_entry(ax, label, **options | {"color": style.NEUTRAL_COLOR})
            else:
                ax.plot(x[selected], y[selected], label=label, **options)
