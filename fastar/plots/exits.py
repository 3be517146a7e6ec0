"""The panel of the times at which replicas exit from a plateau."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from xarray import DataArray, DataTree

from fastar.curves.plateau import FLATNESS, Plateau, exit_times, find_plateaus, median_exit
from fastar.curves.results import (
    CURVE_GROUPS,
    ResultSweep,
    get_zipped_keys,
    is_finished,
    sample_indices,
)
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats
from fastar.plots import style
from fastar.plots.style import DOTS, LINE, PALETTE, Colors, SeriesStyle
from fastar.plots.sweep_axes import configure_axis, get_positions, rank_axes

MAX_MARKERS = 200  # along the sweep, and for the replicas of one point

_EXIT_MARKER: dict[str, Any] = {"color": PALETTE[0], "alpha": 0.35, **DOTS}
_CENSORED_MARKER: dict[str, Any] = {"color": PALETTE[1], "marker": "^", "linestyle": "none"}


@style.override_rc_params
def draw_exit_times(
    ax: Axes,
    result: DataTree,
    level: float | None = None,
    *,
    label: str | None = None,
    color: Colors = None,
) -> None:
    """Draw the replicas' exit times and their median on `ax`, against the swept key of `result`.

    `level` defaults to each point's first plateau. Replicas without an exit are counted beside a
    triangle at the end of their run. `label` and `color` distinguish the result from others.
    """
    sweep = ResultSweep.from_result(result, *CURVE_GROUPS)
    simulation = ResultSweep.from_result(result, "simulation")
    (axis,) = rank_axes(sweep, min_count=1, max_count=1)
    series = SeriesStyle.from_options(ax, label, color)
    positions, points = get_positions(axis), _get_finished_points(sweep, axis)
    if level is None:
        plateaus = _select_plateaus(points)
    else:
        plateaus = {
            index: Plateau(level, exit_times(point.groups["simulation"].eps_g, level), 0, True)
            for index, point in points.items()
        }
    if not plateaus and not is_finished(simulation.groups["simulation"]):
        raise FastarError("no finished point of this checkpoint has a plateau")
    if not plateaus:
        raise FastarError("no plateau was found; give its `level`")
    for index, plateau in plateaus.items():
        group = points[index].groups["simulation"]
        last_alpha = group.alpha.values[group.patterns.values >= 0].max(initial=0)
        _draw_replicas(ax, positions[index], plateau.exit_times.values, last_alpha, series)
    _add_legend_entries(ax, list(plateaus.values()), series)
    medians = [median_exit(plateau.exit_times) for plateau in plateaus.values()]
    options: dict[str, Any] = {"color": series.get_color(), "label": series.prefix_label("median")}
    ax.plot(positions[list(plateaus)], medians, "s-", markersize=4, **LINE, **options)
    configure_axis(ax.xaxis, axis)
    ax.set_ylabel(f"{style.ALPHA_LABEL} on leaving the plateau")
    style.set_log_scale(ax.yaxis)
    style.finish_panel(ax, simulation, series)


def has_plateau_exits(sweep: ResultSweep) -> bool:
    """Return whether `sweep` is a simulation against N alone in which replicas exit a plateau."""
    if "simulation" not in sweep.groups or len(sweep.axes) != 1:
        return False
    (axis,) = sweep.axes.values()
    return any(key.attrs.get("key") == "simulation.N" for key in get_zipped_keys(axis)) and any(
        plateau.is_transient and np.isfinite(plateau.exit_times).any()
        for point in _get_finished_points(sweep, axis).values()
        for plateau in find_plateaus(point)
    )


def _get_finished_points(sweep: ResultSweep, axis: DataArray) -> dict[int, ResultSweep]:
    """Return by index an even sample of the finished points of `sweep`, sorted along `axis`."""
    indices = get_positions(axis).argsort()[sample_indices(axis.size, MAX_MARKERS)].tolist()
    points = {index: sweep.select_point({str(axis.name): index}) for index in indices}
    return {i: point for i, point in points.items() if is_finished(point.groups["simulation"])}


def _select_plateaus(points: dict[int, ResultSweep]) -> dict[int, Plateau]:
    """Return the first plateau of each of `points` that has one.

    A final level also counts if it is a plateau at another point: the run was too short to exit.
    """
    candidates = {index: find_plateaus(point) for index, point in points.items()}
    levels = [p.level for plateaus in candidates.values() for p in plateaus if p.is_transient]
    selected = {}
    for index, plateaus in candidates.items():
        for plateau in plateaus:
            if np.isclose(plateau.level, levels, rtol=FLATNESS, atol=0).any():
                selected[index] = plateau
                break
    return selected


def _draw_replicas(
    ax: Axes, x: float, times: Floats, last_alpha: float, series: SeriesStyle
) -> None:
    """Draw the finite `times` at `x` on `ax`, and the count of infinite ones at `last_alpha`."""
    color = {"color": series.colors[0]} if series.colors else {}
    finite = np.sort(times[np.isfinite(times)])
    finite = finite[sample_indices(len(finite), MAX_MARKERS)]
    ax.plot(np.full(len(finite), x), finite, **_EXIT_MARKER | color)
    if count := np.isinf(times).sum():
        ax.plot(x, last_alpha, **_CENSORED_MARKER | color)
        options: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "va": "center"}
        ax.annotate(f"{count:,}", (x, last_alpha), (-4, 0), size=style.SMALL_FONT_SIZE, **options)


def _add_legend_entries(ax: Axes, plateaus: list[Plateau], series: SeriesStyle) -> None:
    """Add the range of the levels of `plateaus`, and the markers, to the legend of `ax`."""
    levels = [plateau.level for plateau in plateaus]
    level_range = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (min(levels), max(levels))))
    style.add_legend_entry(ax, series.prefix_label(f"plateau at {level_range}"), linestyle="none")
    color = {"color": style.NEUTRAL_COLOR} if series.colors else {}
    style.add_legend_entry(ax, "a replica", **_EXIT_MARKER | color)
    if any(np.isinf(plateau.exit_times).any() for plateau in plateaus):
        style.add_legend_entry(ax, "never left", **_CENSORED_MARKER | color)
