"""Results under xarray's own operations: selection by keyword, and copies by `to_netcdf`."""

import inspect
from pathlib import Path

import pytest
import xarray as xr

import fastar
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from fastar.runner.storage import tree
from fastar.runner.storage.layout import XARRAY_KEYWORDS, name_swept_axes
from tests.runner.execution.support import HEBB_SOURCE, SMALL_SPEC, invoke_cli, override_spec

DIRECTORY = Path(__file__).parent


@pytest.mark.parametrize("container", [xr.DataArray, xr.Dataset, xr.DataTree])
def test_every_selection_keyword_is_reserved(container):
    names = ["sel", "isel"] + ["reindex", "interp"] * (container is not xr.DataTree)
    for name in names:
        parameters = inspect.signature(getattr(container, name)).parameters.values()
        assert {p.name for p in parameters if p.kind != p.VAR_KEYWORD} <= XARRAY_KEYWORDS


def test_no_swept_axis_is_named_like_a_keyword(tmp_path):
    (tmp_path / "rule.py").write_text(HEBB_SOURCE.replace("fuse", "drop"))
    spec = {
        "model": {"rule": f"{tmp_path}/rule.py:hebb"},
        "threshold": {"parameter": "eta", "between": [1, 2]},
        "sweep": {"threshold.tolerance": [0.1, 0.01], "seed, model.drop": [[0, 5], [1, 6]]},
    }
    (layout,) = RunPlan(load_spec(spec)).layouts
    assert [*layout.swept_axes, *layout.auxiliary_coordinates] == [
        "threshold_tolerance",
        "seed",
        "model_drop",
    ]


def test_a_qualified_axis_name_is_unique_too():
    names = name_swept_axes(["model.drop", "model.model_drop", "seed"], taken={"seed"})
    assert names == {"model.drop": "model_drop_", "model.model_drop": "model_drop", "seed": "seed_"}


@pytest.mark.parametrize("lazy_bytes", [0, tree.LAZY_BYTES])
def test_keyword_axes_of_an_old_file_are_renamed(monkeypatch, lazy_bytes):
    """fastar 0.2.0 wrote the axes `tolerance` and `drop`, and `indexers` along the latter."""
    monkeypatch.setattr(tree, "LAZY_BYTES", lazy_bytes)
    result = fastar.load(DIRECTORY / "format-1-keywords.h5")
    assert result["threshold"].attrs["swept"] == "threshold_tolerance model_drop"
    point = result.sel(threshold_tolerance=0.001, model_drop=2)
    assert point["theory/eps_g"].dims == ("alpha",) and point["theory/model_indexers"] == 20
    threshold = point["threshold"]
    assert 0 < threshold["upper"].item() - threshold["lower"].item() <= 0.001 * threshold["upper"]
    table = invoke_cli(DIRECTORY, "export", "format-1-keywords.h5", "--group", "threshold").stdout
    assert table.startswith("group,threshold_tolerance,model_drop,model_indexers,value")


@pytest.mark.parametrize("name", ["new", "format-1.h5", "format-1-blocks.h5"])
def test_a_netcdf_copy_opens_like_the_original(tmp_path, monkeypatch, name):
    original, copy = DIRECTORY / name, tmp_path / "copy.nc"
    if name == "new":
        sweep = {"start.random": [False, True], "model.signal, model.T": [["average", [1, 2]]]}
        fastar.run(override_spec(SMALL_SPEC, sweep=sweep), original := tmp_path / "a.h5")
    expected = fastar.load(original)
    expected.to_netcdf(copy, engine="h5netcdf")
    for command in ("info", "export"):
        output, expected_output = (invoke_cli(tmp_path, command, path) for path in (copy, original))
        assert output.exit_code == 0 and output.stdout == expected_output.stdout
    assert invoke_cli(tmp_path, "plot", copy).exit_code == 0
    for lazy_bytes in (tree.LAZY_BYTES, 0):
        monkeypatch.setattr(tree, "LAZY_BYTES", lazy_bytes)
        xr.testing.assert_identical(fastar.load(copy), expected)


def test_a_netcdf_copy_of_a_selection_opens(tmp_path):
    expected = fastar.load(DIRECTORY / "format-1.h5").sel(lam=0.1)
    expected.to_netcdf(copy := tmp_path / "copy.nc", engine="h5netcdf")
    xr.testing.assert_equal(fastar.load(copy), expected)
    assert all(
        invoke_cli(tmp_path, name, copy).exit_code == 0 for name in ("info", "export", "plot")
    )
    assert invoke_cli(tmp_path, "export", copy, "--mean").exit_code == 0
