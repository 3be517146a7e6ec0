"""Make the figures of both papers, and on request those of the examples and of the studies.

Results are kept beside the images, so a second call only draws, and an interrupted one resumes.
Each `make_*_figure` function takes `run_spec` and the `name` of its spec in runs/.
"""

import argparse
import math
import tomllib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr
from xarray import DataTree

import fastar
from fastar import plots
from fastar.cli.examples import EXAMPLES_DIRECTORY
from fastar.curves import exit_times, fit_power_law, plateau_level
from fastar.plots.style import PALETTE
from fastar.runner.storage.files import resolve_symlink

type RunSpec = Callable[[str], DataTree]  # returns the result of a spec in runs/, by its name


def make_default_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the figure that `fastar plot` draws."""
    return plots.make_figure(run_spec(name))


def make_power_law_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the default figure with a power law fitted to each theory curve."""
    result = run_spec(name)
    figure = plots.make_figure(result)
    for curve in result["theory"].eps_g:
        plots.draw_power_law(figure.axes[0], fit_power_law(curve))
    return figure


def make_side_by_side_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the theory and the simulation in separate panels."""
    result = run_spec(name)
    figure, axes = plots.new_figure(2, result.attrs["title"])
    for ax, hidden, title in zip(axes, ("simulation", "theory"), ("N → ∞", "N = 300"), strict=True):
        plots.draw_curves(ax, result.drop_nodes(hidden))
        ax.set_title(title, size="medium")
    axes[1].sharey(axes[0])
    return figure


def make_unequal_committees_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return one panel for K > M and one for K < M."""
    figure, (left, right) = plots.new_figure(2, "Bergmann et al. 2009, Fig. 6: unequal committees")
    overparameterized = run_spec(f"{name}-left")
    plots.draw_curves(left, overparameterized)
    plots.draw_power_law(left, fit_power_law(overparameterized["theory"].eps_g))
    left.set_title("K = 2, M = 1", size="medium")
    right.axhline(1 / 2 - 1 / 8**0.5, color="black", ls=":", lw=1, label="the best perceptron")
    plots.draw_curves(right, run_spec(f"{name}-right"))
    right.set_title("K = 1, M = 2", size="medium")
    return figure


def make_ensemble_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return ε_g, and the order parameters for 10 teachers."""
    result = run_spec(name)
    figure, (left, right) = plots.new_figure(2, result.attrs["title"])
    plots.draw_curves(left, result)
    # The perceptron rule always ends at the ensemble's own cosine, which the spec sets.
    model = get_spec_table(result, "model")
    right.axhline(model["R_B"], color="black", ls=":", lw=1, label="$R_B$")
    right.axhline(model["q"], color="grey", ls="--", lw=1, label="$q$")
    plots.draw_order_parameters(right, result.sel(teachers=10))
    right.legend(loc="upper right", ncols=3, fontsize="small", edgecolor="none")
    right.set_title("10 teachers", size="medium")
    return figure


def make_phase_diagram_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return both thresholds against L, and their relative difference."""
    result = run_spec(name)
    figure, (left, right) = plots.new_figure(2, result.attrs["title"])
    plots.draw_threshold(left, result)
    left.legend(left.lines[:2], [r"$\lambda_c$", r"$\lambda^*$"], edgecolor="none")
    left.text(0.6, 0.72, "learns", transform=left.transAxes)
    left.text(0.25, 0.3, "trapped", transform=left.transAxes)
    # The two lines nearly coincide, so their gap gets a panel.
    value = result["threshold"]["value"]
    gap = 100 * (value.sel(kind="fold") / value.sel(kind="learning") - 1)
    right.set_xscale("log")
    right.sharex(left)
    right.plot(gap.L, gap, "o-", color="black", markersize=3.5, linewidth=1.4)
    right.set(xlabel="L", ylabel=r"$\lambda^* / \lambda_c - 1$, in percent")
    return figure


def get_spec_table(result: DataTree, name: str) -> dict:
    """Return the table `name` of the spec of `result`."""
    return tomllib.loads(result.attrs["spec"])[name]


def mark_level(ax: Axes, level: float, label: str) -> None:
    """Draw a dotted horizontal line at `level` on `ax`, with `label` above it."""
    ax.axhline(level, color="black", ls=":", lw=1)
    options = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
    ax.annotate(label, (0.03, level), (0, 3), size="small", **options)


def set_legend_labels(ax: Axes, *names: str) -> None:
    """Replace the first legend labels of `ax`, which only number long swept lists, by `names`."""
    for entry, name in zip(ax.get_legend().get_texts(), names, strict=False):
        entry.set_text(name)


def make_classic_rules_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return an overlay of four perceptron rules."""
    figure, (ax,) = plots.new_figure(1, "Four rules for one perceptron")
    for label in ("Hebb", "perceptron", "AdaTron", "optimal"):
        plots.draw_curves(ax, run_spec(f"rule-{label.lower()}"), label=label)
    return figure


def make_two_tasks_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return a panel for the error on each task."""
    result = run_spec(name)
    figure, axes = plots.new_figure(2, result.attrs["title"])
    plots.draw_curves(axes[0], result)
    plots.draw_quantity(axes[1], result, "second_error")
    for ax, task in zip(axes, ("first", "second"), strict=True):
        ax.set_ylabel(f"error on the {task} task")
        set_legend_labels(
            ax, *(f"overlap {T[0][1]:g}" for T in get_spec_table(result, "sweep")["model.T"])
        )
    return figure


def make_spectra_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the default figure with names for the two spectra."""
    figure = make_default_figure(run_spec, name)
    set_legend_labels(figure.axes[0], "all variances 1", "from 1 to 0.001")
    return figure


def make_scaling_law_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the power-law figure with the spectra's exponents as labels."""
    figure = make_power_law_figure(run_spec, name)
    set_legend_labels(figure.axes[0], "a = 3", "a = 6")
    return figure


def make_final_error_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the final ε_g against the swept keys."""
    result = run_spec(name)
    figure, (ax,) = plots.new_figure(1, result.attrs["title"])
    plots.draw_final_error(ax, result)
    return figure


def make_oja_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the final error with its closed form for α → ∞."""
    figure, omega, eta = make_final_error_figure(run_spec, name), 1.0, np.linspace(0, 2.8, 100)
    squared_overlap = np.maximum((omega - eta / 2) / (omega * (1 + eta / 2)), 0)
    figure.axes[0].plot(
        eta, 1 - squared_overlap, color="black", ls=":", lw=1, label="the law, for α → ∞"
    )
    figure.axes[0].set(ylabel="$1 - R^2$", yscale="linear")
    figure.axes[0].legend(edgecolor="none")
    return figure


def make_lvq_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the default figure with the error of the optimal hyperplane."""
    result = run_spec(name)
    figure, data = plots.make_figure(result), get_spec_table(result, "data")
    distance, widths = math.dist(*data["means"]), np.sqrt(data["variances"])
    offsets = np.linspace(0, 2 * distance, 1000)  # from the first mean, towards the second
    errors = ndtr(np.column_stack([-offsets, offsets - distance]) / widths) @ data["weights"]
    mark_level(figure.axes[0], errors.min(), "the best plane")
    return figure


def make_xor_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return ε_g with the oracle's error, and the order parameters."""
    result = run_spec(name)
    figure, (left, right) = plots.new_figure(2, result.attrs["title"])
    plots.draw_curves(left, result)
    plots.draw_order_parameters(right, result)
    variance = get_spec_table(result, "data")["variances"]
    diagonal_error = ndtr(-((2 * variance) ** -0.5))  # across one of the two diagonals
    mark_level(left, 2 * diagonal_error * (1 - diagonal_error), "the oracle")
    return figure


def make_unequal_teachers_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the default figure with the error of the best teacher."""
    result = run_spec(name)
    figure, cosine = plots.make_figure(result), max(get_spec_table(result, "model")["T"][0][1:])
    mark_level(figure.axes[0], math.acos(cosine) / math.pi, "the best teacher")
    return figure


def make_plateau_figure(run_spec: RunSpec, name: str) -> Figure:
    """Return the distribution of exit times for two methods, and the times against N."""
    result, exact = run_spec(name), run_spec(f"{name}-exact")["simulation"]
    level = plateau_level(result["theory"].eps_g)
    figure, (left, right) = plots.new_figure(2, result.attrs["title"])
    for N, color in zip(exact.N.values, PALETTE, strict=False):
        for group, line, method in (
            (result["simulation"], "-", "diffusion"),
            (exact, "o", "exact"),
        ):
            times, label = exit_times(group.eps_g.sel(N=N), level), f"N = {N}, {method}"
            exited_fraction = (times <= group.alpha).mean("replica")
            left.plot(group.alpha, exited_fraction, line, color=color, ms=3, label=label)
    left.set(xscale="log", xlim=(1e2, 1e9), xlabel=r"$\alpha$", ylabel="share that has left")
    left.legend(fontsize="small", edgecolor="none")
    plots.draw_exit_times(right, result, level)
    return figure


PAPERS = {
    "ar-fig1": make_power_law_figure,
    "ar-fig2": make_side_by_side_figure,
    "ar-fig3": make_power_law_figure,
    "ar-fig4": make_default_figure,
    "ar-fig5": make_default_figure,
    "ar-fig6": make_unequal_committees_figure,
    "ensemble-fig3": make_ensemble_figure,
    "ensemble-fig4": make_default_figure,
    "ensemble-fig5": make_default_figure,
}
STUDIES = {
    "study-phase-diagram": make_phase_diagram_figure,
    "study-plateau": make_plateau_figure,
    "study-best-lam": make_default_figure,
    "study-best-margin": make_default_figure,
}
EXAMPLES = {
    "first": make_default_figure,
    "sgd": make_default_figure,
    "classic-rules": make_classic_rules_figure,
    "rule-random-margin": make_default_figure,
    "two-layers": make_final_error_figure,
    "two-tasks": make_two_tasks_figure,
    "phase-retrieval": make_default_figure,
    "adaptive-rate": make_default_figure,
    "ar-schedule": make_default_figure,
    "ar-noisy-reward": make_default_figure,
    "ar-discounted-reward": make_default_figure,
    "oja": make_oja_figure,
    "sanger": make_default_figure,
    "lvq": make_lvq_figure,
    "xor": make_xor_figure,
    "spectrum-plateau": make_spectra_figure,
    "scaling-law": make_scaling_law_figure,
    "ar-drift": make_default_figure,
    "unequal-teachers": make_unequal_teachers_figure,
}
FIGURES = PAPERS | STUDIES | EXAMPLES


def main() -> None:
    """Write the figures that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(FIGURES)}")
    parser.add_argument("--studies", action="store_true", help="also the studies")
    parser.add_argument("--examples", action="store_true", help="the examples, not the papers")
    parser.add_argument(
        "--output-directory", type=Path, default=Path("figures"), help="default: figures"
    )
    parser.add_argument("--format", choices=("png", "pdf", "svg"), default="png")
    parser.add_argument("--threads", type=int, help="default: all that may be used")
    parser.add_argument("--overwrite", action="store_true", help="run finished specs again")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in FIGURES]:
        parser.error(f"there is no figure {unknown[0]!r}; choose from {', '.join(FIGURES)}")

    output_directory = resolve_symlink(options.output_directory)

    def run_spec(name: str) -> DataTree:
        spec, out = EXAMPLES_DIRECTORY / f"{name}.toml", output_directory / f"{name}.h5"
        return fastar.run(spec, out, options.threads, overwrite=options.overwrite)

    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        default_names = EXAMPLES if options.examples else PAPERS
        for name in [*(options.names or default_names), *(STUDIES if options.studies else ())]:
            image = output_directory / f"{name}.{options.format}"
            plots.write_figure(FIGURES[name](run_spec, name), image)
            print(f"Wrote {image}", flush=True)
    except (fastar.FastarError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
