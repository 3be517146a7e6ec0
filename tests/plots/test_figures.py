"""The choice of panels, the files that are written, and the commands."""

import subprocess
import sys
import tracemalloc
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import fastar
from fastar import FastarError, plots
from fastar.curves import replicas, summary
from fastar.plots.panels import choose_panels
from fastar.runner.storage import tree
from tests.plots.support import BASE_SPEC, NO_CURVES, make_range, run_spec
from tests.runner.execution.support import invoke_cli, list_file_names, override_spec, write_spec

LAM, LONG = {"model.lam": [0.08, 0.1]}, {"model.lam": make_range(0.01, 0.1, 9)}
ANALYSES = {
    "fixed_points": {"subspace": "diagonal"},
    "flow_field": {"points": 3},
    "threshold": {"parameter": "lam", "between": [0.03, 0.1], "tolerance": 0.1},
}
PLATEAU = {"model": {"lam": 0.07}, "start": {"R0": 0}, "alpha": {"end": 3000}}


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    result_directory = tmp_path_factory.mktemp("result")
    fastar.run(BASE_SPEC, result_directory / "result.h5", threads=1)
    return result_directory


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({}, ["curves", "order_parameters"]),
        ({"sweep": {"model.lam": [0.1]}}, ["curves", "order_parameters"]),
        ({"sweep": {"model.T": [1, [[1, 0.5], [0.5, 1]]]}}, ["curves"]),
        ({"sweep": LAM | {"seed": [1, 2]}}, ["curves λ = 0.08", "curves λ = 0.1"]),
        (
            {"sweep": LONG | {"start.R0": [0, 0.1]}},
            ["curves R₀ = 0", "curves R₀ = 0.1", "final_error"],
        ),
        (
            {"sweep": LONG | {"simulation.N": make_range(40, 120, 9)}},
            ["curves", *["final_error"] * 2],
        ),
        ({"sweep": LAM, "alpha": {"first": 5, "end": 5}}, ["final_error"]),
        ({**PLATEAU, "sweep": {"simulation.N": [30, 40]}}, ["curves", "exit_times"]),
        (
            {**NO_CURVES, **ANALYSES, "model": {"lam": 0.03}, "sweep": {"model.L": [2, 3]}},
            ["flow_field L = 2", "flow_field L = 3", "fixed_points", "threshold"],
        ),
    ],
)
def test_panel_choice_depends_on_groups_and_sweep(tables, expected):
    result = run_spec(**tables)
    panels = choose_panels(result)
    assert [f"{p.kind.__name__[5:]} {p.title}".strip() for p in panels] == expected
    figure = plots.make_figure(result)
    assert all(ax.has_data() for ax in figure.axes[: len(expected)])


def test_excess_panels_are_subsampled_with_a_note_and_share_the_y_axis():
    sweep = {"start.Q0": [1, 2, 3, 4], "start.R0": [0, 0.5, 0.99], **LAM}
    figure = plots.make_figure(run_spec(simulation=None, sweep=sweep))
    assert len(figure.axes) == 9 and "9 of the 12 panels" in figure.get_supxlabel()
    ((low, high),) = {ax.get_ylim() for ax in figure.axes}
    assert all(low < ax.dataLim.y0 and ax.dataLim.y1 < high for ax in figure.axes)


def test_all_nan_result_is_plotted_with_its_statuses(tmp_path):
    result = run_spec(**ANALYSES, sweep={"model.L": [2, 3]})
    for group in result.children.values():
        group.status[...] = "failed"
        for values in group.data_vars.values():
            if values.dtype == float:
                values[...] = np.nan
    figure = plots.make_figure(result)
    plots.write_figure(figure, tmp_path / "failed.svg")
    assert all("failed" in ax.texts[-1].get_text() for ax in figure.axes)


def test_title_is_not_parsed_as_markup(tmp_path):
    title = r"=1 $5 or $\frac{6 at 100% [b] \$ <&> x_^"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plots.save_figure(run_spec(title=f"{title}\a.", sweep=LAM), tmp_path / "title.svg")
    assert f"{title} ." in ElementTree.parse(tmp_path / "title.svg").getroot().itertext()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rc_params",
    [
        {"text.usetex": True},
        {"text.parse_math": False},
        {"pdf.use14corefonts": True},
        {"svg.image_inline": False},
        {"font.family": "cmr10", "axes.formatter.use_mathtext": True},
        {"axes.prop_cycle": "cycler(linestyle=[':']) + cycler(marker=['*'])", "lines.marker": "*"},
    ],
    ids=lambda rc_params: next(iter(rc_params)),
)
def test_user_rc_params_do_not_break_a_figure(rc_params, tmp_path):
    sweep = {"start.Q0": make_range(1, 2, 9), **LONG}
    results = [run_spec(title="λ_c & 5% of $", sweep=LAM), run_spec(simulation=None, sweep=sweep)]
    with matplotlib.rc_context(rc_params | {"svg.fonttype": "none"}):
        expected = matplotlib.rcParams.copy()
        curves, heat_map = map(plots.make_figure, results)
        plots.write_figure(curves, tmp_path / "a.pdf")
        plots.write_figure(curves, tmp_path / "a.svg")
        plots.write_figure(heat_map, tmp_path / "b.svg")
        curves.savefig(tmp_path / "a.png")
        user_axes = Figure().add_subplot()
        plots.draw_final_error(user_axes, results[0])
        assert dict.items(matplotlib.rcParams) == dict.items(expected)
    assert list_file_names(tmp_path) == ["a.pdf", "a.png", "a.svg", "b.svg"]
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {"λ_c & 5% of $", "λ = 0.1"} <= texts and r"$\alpha$" not in texts
    theory_line = curves.axes[0].lines[0]
    assert theory_line.get_linestyle() == "-" and theory_line.get_marker().lower() == "none"
    labels = [user_axes.xaxis.label, *user_axes.get_legend().get_texts()]
    assert not any(label.get_usetex() for label in labels)


@pytest.mark.parametrize(
    ("name", "signature"), [("a.png", b"\x89PNG"), ("b.PDF", b"%PDF"), ("c.svg", b"<?xml")]
)
def test_plot_format_follows_the_extension(result_directory, tmp_path, name, signature):
    assert invoke_cli(tmp_path, "plot", result_directory / "result.h5", "-o", name).exit_code == 0
    assert list_file_names(tmp_path) == [name] and (tmp_path / name).read_bytes().startswith(
        signature
    )


def test_plot_rejects_an_unknown_extension_without_overwriting(result_directory, tmp_path):
    (tmp_path / "other.h5").write_text("existing content")
    outcome = invoke_cli(tmp_path, "plot", result_directory / "result.h5", "-o", "other.h5")
    assert outcome.exit_code == 2 and ".png, .pdf or .svg" in outcome.output
    assert (tmp_path / "other.h5").read_text() == "existing content"


def test_missing_output_directory_raises(tmp_path):
    with pytest.raises(FastarError, match=r"there is no .*none"):
        plots.write_figure(plots.new_figure()[0], tmp_path / "none" / "a.png")


def test_run_with_plot_option_writes_an_image(tmp_path):
    assert invoke_cli(tmp_path, "run", write_spec(tmp_path, BASE_SPEC), "--plot").exit_code == 0
    assert list_file_names(tmp_path) == ["spec.h5", "spec.png", "spec.toml"]


def test_plotting_imports_neither_numba_nor_pyplot_and_preserves_rc_params(
    result_directory, tmp_path
):
    script = f"""
import sys, matplotlib, fastar
before = dict(dict.items(matplotlib.rcParams))
from fastar import curves, plots
result = fastar.load({str(result_directory / "result.h5")!r})
plots.save_figure(result, "a.png"), curves.summary(result)
assert dict(dict.items(matplotlib.rcParams)) == before
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert {"numba", "matplotlib.pyplot", "matplotlib"} & set(modules.split()) == {"matplotlib"}


def test_peak_memory_is_below_the_size_of_a_large_dataset(tmp_path, monkeypatch):
    spec = override_spec(BASE_SPEC, simulation={"replicas": 2000}) | {
        "alpha": {"end": 5, "step": 0.02}
    }
    fastar.run(spec, tmp_path / "large.h5", threads=1)
    monkeypatch.setattr(tree, "LAZY_BYTES", 2**16)
    monkeypatch.setattr(replicas, "BATCH_VALUES", 2**15)
    plots.make_figure(run_spec())  # so that fonts and late imports are not counted
    tracemalloc.start()
    try:
        result = fastar.load(tmp_path / "large.h5")
        plots.make_figure(result), summary(result)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < result["simulation"].eps_g.nbytes


def test_shared_log_axis_includes_the_minimum_positive_value():
    result = run_spec(simulation=None, sweep=LAM | {"start.R0": [0, 0.1]})
    result["theory"].eps_g[1, 0, -3:] = [1e-9, 0, 0]
    result["theory"].eps_g_err[1, 1] = 1  # its band reaches below zero
    assert 1e-11 < plots.make_figure(result).axes[0].get_ylim()[0] < 1e-9
