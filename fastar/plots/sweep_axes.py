"""How a swept key is shown: along an axis, by colours, or in a title."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize
from xarray import DataArray

from fastar.curves.results import (
    PointIndex,
    ResultSweep,
    format_swept_value,
    get_zipped_keys,
    sample_indices,
)
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats
from fastar.plots import style
from fastar.plots.style import PALETTE, SeriesStyle

MAX_COLORBAR_CURVES = 16
MAX_TICKS = 8
MAX_LEGEND_CHARACTERS = 40  # longer entries name only the first of the keys swept together


class ColoredPoint(NamedTuple):
    """A point of a sweep with its colour and legend label."""

    point: PointIndex
    color: Any
    label: str | None


def is_long(axis: DataArray) -> bool:
    """Return whether the swept `axis` has more values than PALETTE has colours."""
    return axis.size > len(PALETTE)


def is_numeric(axis: DataArray) -> bool:
    """Return whether the values of the swept `axis` are distinct finite numbers."""
    has_numbers = axis.dtype.kind in "if" and "values" not in axis.attrs
    # A key that is swept together with others may repeat a value.
    return has_numbers and np.isfinite(np.unique(axis.values)).sum() == axis.size


def rank_axes(
    sweep: ResultSweep, min_count: int = 0, max_count: int | None = None
) -> list[DataArray]:
    """Return the axes of `sweep`, the best for a horizontal axis first.

    Raise FastarError if their number is below `min_count` or above `max_count`.
    """
    axes = sorted(
        sweep.axes.values(), key=lambda a: (is_long(a), is_numeric(a), a.size), reverse=True
    )
    if len(axes) < min_count:
        raise FastarError("this panel needs a swept key with at least two values")
    if max_count is not None and len(axes) > max_count:
        raise FastarError(
            f"this panel can show {max_count} swept key{'s' * (max_count != 1)}, and the result "
            f"has {', '.join(sweep.axes)}: select values first, as with `result.sel`"
        )
    return axes


def get_single_axis(sweep: ResultSweep) -> DataArray | None:
    """Return the only axis of `sweep`, or None. Raise FastarError if it has several."""
    return next(iter(rank_axes(sweep, max_count=1)), None)


def format_point(axis: DataArray, index: int) -> str:
    """Return "key = value" for each key swept along `axis`, at `index`."""
    keys = get_zipped_keys(axis)
    return ", ".join(f"{style.format_name(key.name)} = {_format_value(key, index)}" for key in keys)


def get_positions(axis: DataArray) -> Floats:
    """Return the plot coordinates of the swept `axis`: its values if numeric, else its indices."""
    return axis.values.astype(float) if is_numeric(axis) else np.arange(axis.size, dtype=float)


def configure_axis(target: Axis, axis: DataArray) -> None:
    """Give `target` the label, limits, scale and ticks for the positions of the swept `axis`."""
    target.set_label_text(_format_axis_label(axis))
    # The limits cover the whole sweep, including points without values.
    is_horizontal, positions = isinstance(target, XAxis), get_positions(axis)
    target.axes.update_datalim(np.c_[positions, positions], is_horizontal, not is_horizontal)
    target.axes.autoscale_view()
    if not is_numeric(axis):
        ticks, keys = sample_indices(axis.size, MAX_TICKS), get_zipped_keys(axis)
        labels = [", ".join(_format_value(key, index) for key in keys) for index in ticks]
        target.set_ticks(ticks, labels)
        style.override_text_params(target.get_ticklabels())
    elif style.is_log_spaced(axis) or target.get_scale() == "log":
        style.set_log_scale(target)
    elif axis.dtype.kind == "i":
        target.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def assign_colors(ax: Axes, axis: DataArray | None, series: SeriesStyle) -> list[ColoredPoint]:
    """Return the points of the swept `axis` with colours from `series`, or one point without it.

    For a long axis, return an even sample of its points and add a colour bar to `ax`.
    """
    if axis is None:
        return [ColoredPoint({}, series.get_color(PALETTE[0]), series.label)]
    name, colors = str(axis.name), series.colors or PALETTE
    if series.has_explicit_colors and len(colors) == 1:
        colors = _make_tints(colors[0], axis.size)
    elif series.has_explicit_colors and len(colors) < axis.size:
        raise FastarError(f"color: give one, or one for each of the {axis.size} values of {name}")
    if not is_long(axis):
        labels = [format_point(axis, index) for index in range(axis.size)]
        if is_numeric(axis) and max(map(len, labels)) > MAX_LEGEND_CHARACTERS:
            labels = [format_point(axis.reset_coords(drop=True), i) for i in range(axis.size)]
        return [
            ColoredPoint({name: index}, colors[index], series.prefix_label(label))
            for index, label in enumerate(labels)
        ]
    positions = get_positions(axis)
    norm_type = LogNorm if style.is_log_spaced(positions) else Normalize
    mappable = ScalarMappable(
        norm_type(positions.min(), positions.max()),
        LinearSegmentedColormap.from_list(name, colors)
        if series.has_explicit_colors
        else "viridis",
    )
    colorbar_axis = ax.figure.colorbar(mappable, ax=ax).ax.yaxis
    configure_axis(colorbar_axis, axis)
    colorbar_axis.set_label_text(series.prefix_label(_format_axis_label(axis)))
    indices = positions.argsort()[sample_indices(axis.size, MAX_COLORBAR_CURVES)].tolist()
    return [ColoredPoint({name: i}, mappable.to_rgba(positions[i]), None) for i in indices]


def _make_tints(color: Any, count: int) -> list[Any]:
    """Return `count` tints from pale to `color` itself."""
    colormap = LinearSegmentedColormap.from_list("tints", ["white", color])
    return [colormap(strength) for strength in np.linspace(0.35, 1, count)]


def _format_axis_label(axis: DataArray) -> str:
    """Return the label for the swept `axis`. Numeric ticks show only its first key."""
    first, *others = (style.format_name(key.name) for key in get_zipped_keys(axis))
    if others and is_numeric(axis):
        return f"{first} (swept with {', '.join(others)})"
    return ", ".join([first, *others])


def _format_value(axis: DataArray, index: int) -> str:
    """Return the escaped text of the value of `axis` at `index`."""
    text = format_swept_value(axis, index)
    return "∞" if text == "inf" else style.escape_text(text)
