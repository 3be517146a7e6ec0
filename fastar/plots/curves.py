"""Panels against α: the theory as a line, the simulation as its mean and spread."""

from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from xarray import DataArray, DataTree

from fastar.curves import PowerLaw
from fastar.curves.matching import MatchedOverlaps, compute_point_mean, matched_overlaps
from fastar.curves.replicas import compute_complete_mean, compute_mean_and_band, has_started
from fastar.curves.results import (
    CURVE_GROUPS,
    ResultSweep,
    list_observables,
    list_variables,
    select_curves,
)
from fastar.errors import FastarError
from fastar.numerics.arrays import Integers
from fastar.plots import style
from fastar.plots.style import BAND, DOTS, LINE, PALETTE, Colors, SeriesStyle
from fastar.plots.sweep_axes import assign_colors, get_single_axis, rank_axes

MAX_VERTICES, MAX_MARKERS = 1000, 24  # along one curve
MAX_UNITS = 6  # students, and teachers, whose overlaps are drawn
MAX_ENTRIES = len(PALETTE)  # of one variable

_TEST_ERROR_MARKER: dict[str, Any] = DOTS | {"marker": "x", "markersize": 4, "markeredgewidth": 0.8}
_ENSEMBLE_LABELS = {"R_J": "$R_J$", "R_BJ": "$R_{BJ}$", "length": "$l$"}
_DIAGONAL_LABEL, _OFF_DIAGONAL_LABEL = "$k = m$", r"$k \neq m$"


class CurveStyle(NamedTuple):
    """What distinguishes curves of the same colour."""

    linestyle: str  # of a theory
    marker: str  # of a simulation


_CURVE_STYLES = [CurveStyle(*pair) for pair in zip(cycle(("-", "--", ":", "-.")), "os^vDP<>")]
_STYLES_BY_LABEL = {_DIAGONAL_LABEL: _CURVE_STYLES[0], _OFF_DIAGONAL_LABEL: _CURVE_STYLES[1]}
_STYLES_BY_LABEL |= zip(_ENSEMBLE_LABELS.values(), _CURVE_STYLES, strict=False)


@style.override_rc_params
def draw_curves(
    ax: Axes, result: DataTree, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw ε_g of `result` against α on `ax`, with a colour for each value of one swept key.

    `label` and `color` distinguish the result from others on the same axes.
    """
    sweep = ResultSweep.from_result(result, *CURVE_GROUPS)
    axis, series = get_single_axis(sweep), SeriesStyle.from_options(ax, label, color)
    plotter = CurvePlotter(ax, sweep, series)
    for point, point_color, point_label in assign_colors(ax, axis, series):
        for name, group in sweep.select_point(point).groups.items():
            mean, band = compute_mean_and_band(group)
            # A theory that does not depend on the swept key is drawn once.
            if all(key in sweep.groups[name].dims for key in point):
                plotter.draw_eps_g(name, mean, band, point_color)
            elif not any(point.values()):
                plotter.draw_eps_g(name, mean, band, series.get_color())
            if "eps_test" in group:
                test_error, _ = compute_complete_mean(group, "eps_test")
                plotter.draw_values(test_error, point_color, _TEST_ERROR_MARKER)
        style.add_color_entry(ax, point_label, point_color)
    ax.set_ylabel(style.EPS_G_LABEL)
    if style.spans_decade(plotter.extrema) or ax.get_yscale() == "log":
        style.set_log_scale(ax.yaxis)
    if any("eps_test" in group for group in sweep.groups.values()):
        style.add_legend_entry(ax, "test patterns", **_TEST_ERROR_MARKER)
    plotter.finish_panel()


@style.override_rc_params
def draw_order_parameters(
    ax: Axes, result: DataTree, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw ρ_km = R_km/√Q_kk, or an ensemble student's cosines and length, against α on `ax`.

    `result` is one point of a sweep. `label` and `color` distinguish it from others.
    """
    sweep = ResultSweep.from_result(result, *CURVE_GROUPS)
    rank_axes(sweep, max_count=0)
    series = SeriesStyle.from_options(ax, label, color)
    plotter, color_indices, notes = CurvePlotter(ax, sweep, series), dict[str, int](), list[str]()
    series.add_to_legend(ax)
    for name, group in sweep.groups.items():
        if "rho" not in group:
            curves = [
                (text, *compute_complete_mean(group, key)) for key, text in _ENSEMBLE_LABELS.items()
            ]
        elif "replica" not in group.dims:
            curves = _split_overlaps(*compute_complete_mean(group, "rho"))
        elif has_started(group).any():
            matched = matched_overlaps(result)
            curves, notes = _split_overlaps(*matched[:2]), _describe_matching(matched)
        else:
            curves = []
        for text, mean, band in curves:
            if series.colors:  # the colour identifies the result
                plotter.draw_mean(name, mean, band, series.colors[0], _STYLES_BY_LABEL[text])
                _add_style_entry(ax, text, _STYLES_BY_LABEL[text])
            else:
                curve_color = PALETTE[color_indices.setdefault(text, len(color_indices))]
                plotter.draw_mean(name, mean, band, curve_color)
                style.add_color_entry(ax, text, curve_color)
    is_committee = any("rho" in group for group in sweep.groups.values())
    ax.set_ylabel(r"$\rho_{km} = R_{km}\,/\sqrt{Q_{kk}}$" if is_committee else "order parameter")
    if max(plotter.extrema, default=0) > 3:  # a growing length would compress the cosines
        ax.set_yscale("symlog", linthresh=1, linscale=2)
    plotter.finish_panel(*notes)


@style.override_rc_params
def draw_quantity(
    ax: Axes, result: DataTree, name: str, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw the observable `name`, or each entry of the variable `name`, against α on `ax`.

    `result` has at most one swept key. `label` and `color` distinguish it from others.
    """
    sweep = ResultSweep.from_result(result, *CURVE_GROUPS)
    groups = sweep.groups.values()
    known = dict.fromkeys(n for g in groups for n in (*list_observables(g), *list_variables(g)))
    if name not in known:
        names = ", ".join(known) or "none"
        raise FastarError(f"the result has no observable or variable {name!r}; it has {names}")
    axis, series = get_single_axis(sweep), SeriesStyle.from_options(ax, label, color)
    plotter, notes, is_positive = CurvePlotter(ax, sweep, series), list[str](), True
    for point, point_color, point_label in assign_colors(ax, axis, series):
        selected = select_curves(result, point)
        shared_color = point_color if axis is not None or series.colors else None
        for group_name, group in ResultSweep.from_result(selected, *CURVE_GROUPS).groups.items():
            matched = compute_point_mean(selected, group, name)
            notes += _draw_entries(plotter, group_name, matched, shared_color)
            if axis is None:
                notes += _describe_matching(matched)
            elif matched.used < matched.replicas:
                notes.append("only the replicas that ended alike")
            is_positive &= not (matched.mean <= 0).any()
        style.add_color_entry(ax, point_label, point_color)
    ax.set_ylabel(style.format_name(name))
    if is_positive and style.spans_decade(plotter.extrema):
        style.set_log_scale(ax.yaxis)
    plotter.finish_panel(*dict.fromkeys(notes))


@style.override_rc_params
def draw_power_law(
    ax: Axes, law: PowerLaw, *, label: str | None = None, color: Colors = None
) -> None:
    """Draw `law` on `ax` as a dashed line of `color`, annotated with `label` and its exponent.

    The default is the colour of text. A rejected fit draws nothing.
    """
    if law.reason:
        return
    alpha, series = np.geomspace(*law.window, 33), SeriesStyle.from_options(ax, label, color)
    color = series.get_color() if series.has_explicit_colors else style.get_text_color()
    ax.plot(alpha, law(alpha), color=color, linestyle="--", linewidth=1)
    text, x = series.prefix_label(rf"$\alpha^{{{law.exponent:.2f}}}$"), alpha[len(alpha) // 4]
    ax.annotate(text, (x, law(x)), (2, 3), textcoords="offset points", color=color)


class CurvePlotter:
    """Draws curves on `ax` against α, on a logarithmic axis if the grid of `sweep` is one."""

    def __init__(self, ax: Axes, sweep: ResultSweep, series: SeriesStyle) -> None:
        self.ax, self.sweep, self.series = ax, sweep, series
        self.extrema: list[float] = []  # of the positive values of each curve drawn so far
        grids = [group.alpha.values for group in sweep.groups.values()]
        self.is_logarithmic = any(style.is_log_spaced(alpha[alpha > 0]) for alpha in grids)
        self.is_logarithmic |= ax.get_xscale() == "log"

    def draw_eps_g(self, group_name: str, mean: DataArray, band: DataArray, color: Any) -> None:
        """Draw as `draw_mean` does, but with the zeros of `mean` on the lower edge."""
        zeros = self._sample_indices(mean.where(mean == 0), MAX_MARKERS)
        style.mark_zeros(self.ax, mean.alpha.values[zeros], color)
        self.draw_mean(group_name, mean.where(mean != 0), band, color)

    def draw_mean(
        self,
        group_name: str,
        mean: DataArray,
        band: DataArray,
        color: Any,
        curve_style: CurveStyle = _CURVE_STYLES[0],
    ) -> None:
        """Draw `mean` ± `band` in `color`: a line if `group_name` is "theory", else markers."""
        indices = self._sample_indices(mean, MAX_VERTICES)
        x, y, width = mean.alpha.values[indices], mean.values[indices], band.values[indices]
        if (width > 0).any():
            self.ax.fill_between(x, y - width, y + width, color=color, **BAND)
        if group_name == "theory":
            marker = "_" if len(x) == 1 else None
            self.ax.plot(
                x, y, curve_style.linestyle, color=color, marker=marker, markersize=14, **LINE
            )
        else:
            self.draw_values(mean, color, DOTS | {"marker": curve_style.marker})
        if (positive := y[y > 0]).size:
            self.extrema += [positive.min(), positive.max()]

    def draw_values(
        self, curve: DataArray, color: Any, line_style: dict[str, Any], max_count: int = MAX_MARKERS
    ) -> None:
        """Draw at most `max_count` values of `curve` with `color` and `line_style`."""
        indices = self._sample_indices(curve, max_count)
        self.ax.plot(curve.alpha.values[indices], curve.values[indices], color=color, **line_style)

    def configure_alpha_axis(self) -> None:
        """Set the label and the scale of the horizontal axis."""
        self.ax.set_xlabel(style.ALPHA_LABEL)
        if self.is_logarithmic and self.ax.dataLim.x1 > 0:
            style.set_log_scale(self.ax.xaxis)

    def finish_panel(self, *notes: str) -> None:
        """Configure the axis of α, and add the legend and `notes`."""
        self.configure_alpha_axis()
        if len(self.sweep.groups) > 1 or self.series.label:
            for name in self.sweep.groups:
                style.add_legend_entry(self.ax, name, **style.GROUP_STYLES[name])
        style.finish_panel(self.ax, self.sweep, self.series, *notes)

    def _sample_indices(self, curve: DataArray, max_count: int) -> Integers:
        """Return at most `max_count` indices of finite values of `curve`, evenly spaced in x."""
        alpha = curve.alpha.values
        is_visible = np.isfinite(curve.values) & ((alpha > 0) | (not self.is_logarithmic))
        if len(indices := np.flatnonzero(is_visible)) <= max_count:
            return indices
        x = np.log(alpha[indices]) if self.is_logarithmic else alpha[indices]
        return indices[np.unique(x.searchsorted(np.linspace(x[0], x[-1], max_count)))]


def _split_overlaps(mean: DataArray, band: DataArray) -> list[tuple[str, DataArray, DataArray]]:
    """Return a label and the curves of `mean` and `band` [alpha, k, m] for each pair of units."""
    units = (range(min(size, MAX_UNITS)) for size in mean.shape[1:])
    return [
        (_DIAGONAL_LABEL if k == m else _OFF_DIAGONAL_LABEL, mean[:, k, m], band[:, k, m])
        for k, m in product(*units)
    ]


def _draw_entries(
    plotter: CurvePlotter, group_name: str, matched: MatchedOverlaps, color: Any
) -> list[str]:
    """Draw the entries of `matched` in `color`, or in a colour each if None. Return any notes."""
    means, bands = (a.T if a.ndim > 1 else a.expand_dims("entry") for a in matched[:2])
    for index, (mean, band) in enumerate(zip(means[:MAX_ENTRIES], bands, strict=False)):
        label = f"{style.format_name(means.name)}[{index}]" if len(means) > 1 else None
        if color is None:
            plotter.draw_mean(group_name, mean, band, PALETTE[index])
            style.add_color_entry(plotter.ax, label, PALETTE[index])
        else:
            plotter.draw_mean(group_name, mean, band, color, _CURVE_STYLES[index])
            _add_style_entry(plotter.ax, label, _CURVE_STYLES[index])
    return [f"the first {MAX_ENTRIES} of {len(means):,} entries"] * (len(means) > MAX_ENTRIES)


def _add_style_entry(ax: Axes, label: str | None, curve_style: CurveStyle) -> None:
    """Add a legend entry to `ax` that names `curve_style`, unless `label` is empty."""
    if label:
        style.add_legend_entry(ax, label, markersize=DOTS["markersize"], **curve_style._asdict())


def _describe_matching(matched: MatchedOverlaps) -> list[str]:
    """Return notes on the replicas that `matched` excluded or permuted."""
    notes = []
    if matched.used < matched.replicas:
        notes.append(f"only the {matched.used:,} of {matched.replicas:,} replicas that ended alike")
    if matched.renumbered:
        notes.append(f"units renumbered in {matched.renumbered:,} of {matched.used:,} replicas")
    return notes
