"""The colours, text, scales, legends and notes that all panels share."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib import rc_context, rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import is_color_like, same_color, to_hex
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from fastar.curves.results import ResultSweep, describe_statuses
from fastar.errors import FastarError
from fastar.numerics.arrays import Floats

type Colors = ColorType | Sequence[ColorType] | None  # one, or one for each value of a swept key

# Six of Okabe and Ito's colours for colour-blind readers, then brown and grey.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6B3E0E", "#888888")
NEUTRAL_COLOR, NOTE_COLOR = "#555555", "#B00020"
SMALL_FONT_SIZE = 8.5  # in points, for legends and notes

ALPHA_LABEL, EPS_G_LABEL, LENGTH_LABEL = r"$\alpha$", r"$\varepsilon_g$", r"$\sqrt{Q}$"
LINE: dict[str, Any] = {"linewidth": 1.4}
DOTS: dict[str, Any] = {"marker": "o", "markersize": 3.5, "linestyle": "none"}
BAND: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}
GROUP_STYLES = {"theory": LINE, "simulation": DOTS}

_ZERO_MARKER: dict[str, Any] = {"marker": "v", "markersize": 4, "linestyle": "none"}
_ZERO_LABEL = "0, or too small to resolve"
_NOTE_LABEL = "_note"  # identifies a panel's note among its texts
_SYMBOLS = {"lam": "λ", "eta": "η", "kappa": "κ", "R0": "R₀", "Q0": "Q₀"}
_FALLBACK_FONT = "DejaVu Sans"  # matplotlib ships it, and it has Greek letters and subscripts
_RC_OVERRIDES: dict[Any, Any] = {
    "text.usetex": False,  # LaTeX rejects Greek letters, and would interpret users' text
    "text.parse_math": True,
    "pdf.use14corefonts": False,  # these fonts have no Greek letters
    "svg.image_inline": True,  # a figure is one file
    # Dashes and markers have meanings in a panel.
    "axes.prop_cycle": rcParamsDefault["axes.prop_cycle"],
    "lines.linestyle": "-",
    "lines.marker": "none",
}


class SeriesStyle(NamedTuple):
    """The label and colours that distinguish one result from others on the same axes."""

    label: str  # escaped; empty for none
    colors: Sequence[Any]  # empty for the panel's defaults
    has_explicit_colors: bool

    @classmethod
    def from_options(cls, ax: Axes, label: str | None, color: Any) -> Self:
        """Validate `label` and `color`. A label alone gets the colours that `ax` has not used."""
        text = escape_text(str(label or ""))
        text = f" {text}" if text.startswith("_") else text  # legends omit labels that start so
        if color is None:
            return cls(text, _sort_palette_by_use(ax) if text else (), has_explicit_colors=False)
        colors = color if isinstance(color, list | tuple) and not is_color_like(color) else [color]
        if not colors or not all(map(is_color_like, colors)):
            raise FastarError(f"color: {color!r} is neither a colour nor a list of colours")
        hex_colors = [to_hex(each, keep_alpha=True) for each in colors]
        return cls(text, hex_colors, has_explicit_colors=True)

    def get_color(self, default: Any = None) -> Any:
        """Return the first colour, or else `default`, or else the colour of text."""
        return self.colors[0] if self.colors else default or get_text_color()

    def prefix_label(self, text: str | None) -> str:
        """Return `text` with the label before it."""
        return ", ".join(filter(None, (self.label, text)))

    def add_to_legend(self, ax: Axes) -> None:
        """Add the label, if there is one, to the legend of `ax`."""
        if self.label:
            add_color_entry(ax, self.label, self.colors[0])


def get_text_color() -> Any:
    """Return the colour of text, which contrasts with the user's background."""
    return rcParams["text.color"]


def _sort_palette_by_use(ax: Axes) -> list[str]:
    """Return PALETTE with the colours that lines of `ax` already have at its end."""
    used = {to_hex(line.get_color()) for line in ax.lines}
    return sorted(PALETTE, key=lambda color: to_hex(color) in used)


def override_rc_params[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Return `function`, made to run without those of the user's rcParams that break a figure."""

    @wraps(function)
    def call_with_overrides(*args: P.args, **kwargs: P.kwargs) -> T:
        families = list(dict.fromkeys([*rcParams["font.family"], _FALLBACK_FONT]))
        with rc_context(_RC_OVERRIDES | {"font.family": families}):
            return function(*args, **kwargs)

    return call_with_overrides


def override_text_params(texts: Iterable[Text]) -> None:
    """Apply the overrides to `texts`, which the user's axes created under the user's rcParams."""
    for text in texts:
        families = list(dict.fromkeys([*text.get_fontfamily(), _FALLBACK_FONT]))
        text.set(usetex=False, parse_math=True, fontfamily=families)


def escape_text(text: str) -> str:
    """Return `text` with `$` escaped, and with spaces for control characters, which SVG forbids."""
    return "".join(c if c.isprintable() else " " for c in text).replace("$", r"\$")


def format_name(name: object) -> str:
    """Return the symbol for the key or dataset `name`, or else the escaped name."""
    return EPS_G_LABEL if name == "eps_g" else _SYMBOLS.get(str(name), escape_text(str(name)))


def is_log_spaced(grid: ArrayLike) -> bool:
    """Return whether `grid` is positive, spans a decade and is denser at its lower end."""
    values = np.unique(np.asarray(grid, float))
    if len(values) < 3 or values[0] <= 0 or values[-1] < 10 * values[0]:
        return False
    return bool(np.median(values) < values[0] + (values[-1] - values[0]) / 3)


def spans_decade(values: ArrayLike) -> bool:
    """Return whether the positive `values` differ by more than a factor of 10."""
    numbers = np.asarray(values, float)
    positive = numbers[numbers > 0]
    return bool(positive.size and positive.max() > 10 * positive.min())


def set_log_scale(axis: Axis) -> None:
    """Make `axis` logarithmic. If its data span few decades, ticks read 0.2 and not 2 × 10⁻¹."""
    if isinstance(axis, XAxis):
        axis.axes.set_xscale("log", nonpositive="mask")  # another result's line may start at 0
    else:
        axis.axes.set_yscale("log")
    low, high = axis.get_minpos(), axis.get_data_interval()[1]
    if low < high < 400 * low and low > 1e-4 and high < 1e4:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else "all"))
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())


def add_legend_entry(ax: Axes, label: str, color: Any = NEUTRAL_COLOR, **line_style: Any) -> None:
    """Add an empty line with `color` and `line_style` to `ax`, unless its legend has `label`."""
    if label not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], label=label, color=color, **line_style)


def add_color_entry(ax: Axes, label: str | None, color: Any) -> None:
    """Add a legend entry to `ax` that names `color`, unless `label` is empty."""
    if label:
        add_legend_entry(ax, label, color, linewidth=3)


def mark_zeros(ax: Axes, x: Floats, color: Any) -> None:
    """Draw markers of `color` at `x` on the lower edge of `ax`, since a log scale cannot show 0."""
    if not len(x):
        return
    transform = ax.get_xaxis_transform()
    ax.plot(x, np.full(len(x), 0.015), color=color, transform=transform, **_ZERO_MARKER)
    ax.update_datalim([(0, 0)], updatex=False)  # so that a linear axis starts at 0
    add_legend_entry(ax, _ZERO_LABEL, **_ZERO_MARKER)


def add_note(ax: Axes, text: str) -> None:
    """Append `text` as a line to the note below `ax`."""
    if note := next((each for each in ax.texts if each.get_label() == _NOTE_LABEL), None):
        note.set_text(f"{note.get_text()}\n{text}")
        return
    options: dict[str, Any] = {"xycoords": ax.xaxis.label, "textcoords": "offset points"}
    options |= {"ha": "center", "va": "top", "label": _NOTE_LABEL}
    ax.annotate(text, (0.5, 0), (0, -3), color=NOTE_COLOR, size=SMALL_FONT_SIZE, **options)


def finish_panel(ax: Axes, sweep: ResultSweep, series: SeriesStyle, *notes: str) -> None:
    """Add the legend to `ax`, then the statuses of `sweep` other than `ok`, and `notes`.

    Each note starts with the label of `series`.
    """
    override_text_params([ax.xaxis.label, ax.yaxis.label])
    handles, labels = ax.get_legend_handles_labels()
    if _ZERO_LABEL in labels and ax.get_yscale() == "linear":
        ax.set_ylim(bottom=0, auto=None)
    if labels:
        entries = list(zip(handles, labels, strict=True))
        if series.label:  # neutral entries apply to every result, so they come last
            entries.sort(key=lambda entry: _is_neutral(entry[0]))
        ax.legend(
            *zip(*entries, strict=True),
            fontsize=SMALL_FONT_SIZE,
            handlelength=1.6,
            labelspacing=0.3,
            edgecolor="none",
            framealpha=0.9,
        )
    statuses = [
        f"{name}: {escape_text(text)}"
        for name, group in sweep.groups.items()
        for text in describe_statuses(group.status.values)
    ]
    for note in (*statuses, *notes):
        add_note(ax, series.prefix_label(note))


def _is_neutral(handle: object) -> bool:
    """Return whether the legend's `handle` is a line in NEUTRAL_COLOR."""
    return isinstance(handle, Line2D) and same_color(handle.get_color(), NEUTRAL_COLOR)
