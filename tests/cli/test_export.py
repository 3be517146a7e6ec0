"""CSV export: selections, replica means, and datasets that a user's rule defines."""

import csv
import io
import math

import numpy as np
import pytest
import xarray as xr

import fastar
from fastar.curves import tables
from fastar.runner.storage.export import write_csv
from tests.runner.execution.support import SMALL_SPEC, invoke_cli, override_spec
from tests.support import ROOT

SPEC = override_spec(
    SMALL_SPEC,
    alpha={"at": [0, 1, math.pi, 10, 100]},
    simulation={"end": 10, "N": 400},
    sweep={"simulation.replicas": [1, 4]},
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "a.h5"
    fastar.run(SPEC, path)
    return path


def export_rows(path, *options):
    """Return the rows that `fastar export` prints for `path` with `options`."""
    return list(
        csv.DictReader(io.StringIO(invoke_cli(path.parent, "export", path, *options).stdout))
    )


def export_synthetic_rows(datasets, status=("ok", "ok"), **options):
    """Return the CSV rows of a synthetic two-replica simulation with `datasets`."""
    group = xr.Dataset(datasets | {"status": ("replica", list(status))}, attrs={"swept": ""})
    group = group.assign_coords({axis: np.arange(size) for axis, size in group.sizes.items()})
    result, stream = xr.DataTree.from_dict({"simulation": group}), io.BytesIO()
    write_csv(tables.make_tables(result, ["simulation"], **options), stream)
    return list(csv.DictReader(io.StringIO(stream.getvalue().decode())))


def test_floats_round_trip_exactly():
    random_floats = np.random.default_rng(0).integers(0, 2**64, 2000, np.uint64).view(float)
    edge_cases = [0.0, -0.0, 5e-324, 1.7976931348623157e308, 1e23, 0.1 + 0.2, np.inf, -np.inf]
    values = np.append(random_floats[~np.isnan(random_floats)][:1000], edge_cases).reshape(2, -1)
    rows = export_synthetic_rows({"x": (("replica", "alpha"), values)})
    assert np.array([float(row["x"]) for row in rows]).tobytes() == values.tobytes()


def test_custom_datasets_get_unique_columns():
    values = np.arange(2 * 3 * 2 * 2.0).reshape(2, 3, 2, 2)
    datasets = {
        "B": (("replica", "alpha", "length"), values[..., 0]),
        "R_b": (("replica", "alpha", "block", "student"), values),
        "B_0": (("replica", "alpha"), -values[..., 0, 0]),
        "group": (("replica", "alpha"), values[..., 1, 1]),
        "group_err": ("alpha", [7, -1, 9]),
    }
    last = export_synthetic_rows(datasets)[-1]
    expected = {"B_0": "20.0", "B_1": "22.0", "R_b_0_1": "21.0", "B_0_": "-20.0", "group_": "23.0"}
    assert expected.items() < last.items() and last["group"] == "simulation"
    means = export_synthetic_rows(datasets, mean=True)
    assert [row["group_err"] for row in means] == ["7", "", "9"]
    assert float(means[0]["R_b_1_0"]) == 8 and float(means[0]["group_err_"]) == pytest.approx(6)


def test_alpha_and_datasets_are_selected(path):
    rows = export_rows(path, "--alpha", "3.14159", "--alpha", "10:", "--datasets", "eps_g,steps")
    assert list(rows[0]) == ["group", "alpha", "replicas", "replica", "eps_g", "steps", "status"]
    assert {(row["group"], float(row["alpha"])) for row in rows} == {
        *(("theory", alpha) for alpha in (math.pi, 10, 100)),
        *(("simulation", alpha) for alpha in (math.pi, 10)),
    }
    assert len(rows) == 3 + 2 * (1 + 4)


@pytest.mark.parametrize("batch_cell_count", [30, 10**6])
def test_means_have_their_standard_errors(path, monkeypatch, batch_cell_count):
    monkeypatch.setattr(tables, "BATCH_CELL_COUNT", batch_cell_count)
    theory, one_replica, four_replicas = export_rows(path, "--mean", "--alpha", "10")
    result = fastar.load(path).sel(alpha=10)
    assert float(theory["eps_g"]) == result["theory"].eps_g and theory["eps_g_err"] == "0.0"
    assert one_replica["eps_g"] and (one_replica["eps_g_err"], one_replica["averaged"]) == ("", "1")
    R = result["simulation"].R.sel(replicas=4).values[:, 0, 1]
    assert float(four_replicas["R_0_1"]) == pytest.approx(R.mean(), rel=1e-14, abs=0)
    assert float(four_replicas["R_err_0_1"]) == pytest.approx(R.std(ddof=1) / 2, rel=1e-12, abs=0)
    assert "replica" not in four_replicas and (
        four_replicas["averaged"],
        four_replicas["status"],
    ) == ("4", "ok")


@pytest.mark.parametrize("options", [[], ["--mean"]])
def test_a_swept_list_is_exported_by_value(tmp_path, options):
    sweep = {"model.T, start.R0": [[[2, 3], -0.5], [4, [[0, 0.1], [0.1, 0]]]]}
    fastar.run(override_spec(SMALL_SPEC, theory=None, sweep=sweep), path := tmp_path / "a.h5")
    rows = export_rows(path, "--alpha", "0", *options)
    assert {(row["model_T"], row["R0"], row["T_0_0"]) for row in rows} == {
        ("[2.0, 3.0]", "-0.5", "2.0"),
        ("4.0", "[[0.0, 0.1], [0.1, 0.0]]", "4.0"),
    }
    assert "[2.0, 3.0], 4.0" in invoke_cli(tmp_path, "info", path).stdout


def test_final_error_of_optimum_is_omitted_from_alpha_rows():
    path = ROOT / "tests/runner/storage/format-1-blocks.h5"
    rows = export_rows(path, "--alpha", "1", "--datasets", "eps_g,curve")
    filled = {(row["group"], bool(row["eps_g"]), bool(row["curve"])) for row in rows}
    assert filled == {
        ("theory", True, False),
        ("simulation", True, False),
        ("optimum", False, True),
    }
    assert not {"eps_g", "eps_g_err"} & export_rows(path, "--group", "optimum")[0].keys()
    minima = export_rows(path, "--group", "optimum", "--datasets", "eps_g")
    assert [float(row["eps_g"]) for row in minima] == [*fastar.load(path)["optimum/eps_g"].values]


def test_mean_is_empty_after_a_replica_diverges():
    eps_g = ("replica", "alpha"), [[0.5, 0.25], [0.25, np.nan]]
    rows = export_synthetic_rows({"eps_g": eps_g}, ("ok", "diverged"), mean=True)
    assert [row["eps_g"] for row in rows] == ["0.375", ""]
    assert rows[1]["status"] == "1 of 2 diverged"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "3.14"], "the nearest α is 3.14159"),
        (["--alpha", "20:30"], "from α = 20 to 30"),
        (["--alpha", "100", "--group", "simulation"], "the nearest α is 10"),
        (["--alpha", "10:1"], "increasing range"),
        (["--alpha", "nan"], "not a number"),
        (["--alpha", "1", "--datasets", "T"], "none of these datasets"),
        (["--datasets", "eps"], "no dataset 'eps' to export, only eps_g"),
    ],
)
def test_invalid_selection_writes_no_file(path, options, message):
    result = invoke_cli(path.parent, "export", path, "-o", "a.csv", *options)
    assert result.exit_code == 2 and message in result.stderr
    assert not path.with_suffix(".csv").exists()
