"""Small results, and accessors for the artists of a panel."""

import fastar
from fastar import plots
from tests.runner.execution.support import SMALL_SPEC, override_spec

BASE_SPEC = SMALL_SPEC | {"alpha": {"end": 100, "per_decade": 5}}
NO_CURVES = {"theory": None, "simulation": None, "alpha": None}


def run_spec(**tables):
    """Return the result of BASE_SPEC with the changes in `tables`."""
    return fastar.run(override_spec(BASE_SPEC, **tables), threads=1)


def make_range(low, high, count):
    """Return a sweep range of `count` values from `low` to `high`."""
    return {"from": low, "to": high, "count": count}


def draw_on_new_axes(draw, result, **options):
    """Return new axes on which `draw` has drawn `result` with `options`."""
    _, (ax,) = plots.new_figure()
    draw(ax, result, **options)
    return ax


def get_data_lines(ax):
    """Return the lines of `ax`, without the empty ones that are only legend entries."""
    return [line for line in ax.lines if len(line.get_xdata())]


def get_line_data(ax, label):
    """Return the vertices of the line of `ax` that has `label`."""
    (line,) = (line for line in get_data_lines(ax) if line.get_label() == label)
    return line.get_xydata()


def get_legend_labels(ax):
    """Return the labels in the legend of `ax`."""
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_notes(ax):
    """Return the annotations of `ax`."""
    return [text.get_text() for text in ax.texts]
