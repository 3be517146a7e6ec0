"""The layout of panels in a figure, and its image file."""

import math
import os
import textwrap
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from xarray import Dataset, DataTree

from fastar.errors import FastarError
from fastar.paths import parse_user_path
from fastar.plots import style
from fastar.plots.curves import draw_curves
from fastar.plots.panels import MAX_PANELS, choose_overlay_panels, choose_panels
from fastar.runner.storage.files import check_output_path, replace_atomically, resolve_symlink

FORMATS = ("png", "pdf", "svg")
PANEL_INCHES = (4.3, 3.3)
DPI = 200
_TITLE_CHARACTERS = 48  # per line above one panel

type Results = DataTree | Mapping[str, DataTree]  # one, or several to overlay, by their labels


def save_figure(result: Results, path: str | os.PathLike[str]) -> None:
    """Write the default figure of `result` to `path`, as PNG, PDF or SVG by its extension."""
    _get_image_format(path)
    write_figure(make_figure(result), path)


@style.override_rc_params
def make_figure(result: Results) -> Figure:
    """Return the default figure of `result`, or of a mapping from labels to results."""
    if isinstance(result, Mapping) and not isinstance(result, DataTree | Dataset):
        panels = choose_overlay_panels(result)
        titles = {each.attrs.get("title", "") for each in result.values()}
    else:
        panels, titles = choose_panels(result), {result.attrs.get("title", "")}
    figure, axes = new_figure(len(panels), titles.pop() if len(titles) == 1 else "")
    for ax, panel in zip(axes, panels, strict=True):
        panel.draw(ax)
        ax.set_title(textwrap.fill(panel.title, _TITLE_CHARACTERS), size="medium")
    _share_y_axis([ax for ax, panel in zip(axes, panels, strict=True) if panel.kind is draw_curves])
    if (total_count := max(panel.total_count for panel in panels)) > MAX_PANELS:
        note = f"These are {MAX_PANELS} of the {total_count:,} panels that the result would fill."
        figure.supxlabel(note, size=style.SMALL_FONT_SIZE, color=style.NOTE_COLOR)
    return figure


@style.override_rc_params
def new_figure(panels: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    """Return an empty figure with `title` and a grid of `panels` axes, and those row by row."""
    if panels < 1:
        raise FastarError(f"panels: must be at least 1, not {panels}")
    column_count = 2 if panels == 4 else min(panels, 3)
    row_count, (width, height) = math.ceil(panels / column_count), PANEL_INCHES
    size = column_count * width, row_count * height + 0.3 * bool(title)
    figure = Figure(size, layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06))
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panels)]
    for ax in axes:
        ax.tick_params(which="both", direction="in", top=True, right=True, labelsize=9)
        for label in ax.xaxis.label, ax.yaxis.label:
            label.set_fontsize(11)
    if title:
        line_length = column_count * _TITLE_CHARACTERS
        lines = textwrap.wrap(title, line_length, max_lines=3, placeholder=" …")
        figure.suptitle("\n".join(map(style.escape_text, lines)), size=11)
    return figure, axes


@style.override_rc_params
def write_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write `figure` to `path` atomically, as PNG, PDF or SVG by its extension."""
    image_format, target = _get_image_format(path), resolve_symlink(path)
    check_output_path(target)
    with replace_atomically(target) as stream:
        figure.savefig(stream, format=image_format, dpi=DPI)


def _get_image_format(path: str | os.PathLike[str]) -> str:
    """Return the extension of `path` in lower case. Raise FastarError unless it is in FORMATS."""
    extension = parse_user_path(path).name.rpartition(".")[2].lower()
    if extension not in FORMATS:
        raise FastarError(f"cannot write {path}: the extension must be .png, .pdf or .svg")
    return extension


def _share_y_axis(axes: list[Axes]) -> None:
    """Give `axes` one vertical scale, and remove legends that repeat the first one's entries."""
    if len(axes) < 2:
        return
    first, *others = axes
    is_logarithmic = any(ax.get_yscale() == "log" for ax in axes)
    first_labels = set(first.get_legend_handles_labels()[1])
    for ax in others:
        ax.sharey(first)
        if (legend := ax.get_legend()) and first_labels >= set(ax.get_legend_handles_labels()[1]):
            legend.remove()
        # A log scale starts at the least positive value, which the bounding box does not give.
        first.update_datalim([*ax.dataLim.get_points(), (0, ax.dataLim.minposy)], updatex=False)
    if is_logarithmic:
        style.set_log_scale(first.yaxis)
    first.autoscale(axis="y")
