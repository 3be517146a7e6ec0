"""The result file: its layout, lazy loading, paths, invalid files and old versions."""

import copy
import math
import os
import pickle
import shutil
import subprocess
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import fastar
from fastar.plots import write_figure
from fastar.runner.storage import tree
from fastar.runner.storage.layout import split_into_hyperslabs
from tests.runner.execution.support import (
    FASTAR_COMMAND,
    HEBB_SOURCE,
    SMALL_SPEC,
    invoke_cli,
    list_file_names,
    override_spec,
    write_spec,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # a failed point warns

SWEPT_SPEC = override_spec(
    SMALL_SPEC, sweep={"model.lam": [0.08, 0.1], "simulation.inputs": ["gaussian", "binary"]}
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("result") / "result.h5"
    fastar.run(SWEPT_SPEC, path)
    return path


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (3, 1, 4)])
def test_hyperslabs_cover_any_flat_range_exactly(shape):
    positions = np.arange(math.prod(shape)).reshape(shape)
    for stop in range(positions.size + 1):
        for start in range(stop):
            slabs = [
                positions[slices].reshape(extents)
                for slices, extents in split_into_hyperslabs(shape, start, stop)
            ]
            assert np.concatenate(slabs, axis=None).tolist() == list(range(start, stop))
            assert len(slabs) <= max(1, 2 * len(shape) - 1)


def test_h5py_reads_documented_layout(path):
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 1
        assert file.attrs["fastar_version"] == fastar.__version__
        assert file["theory"].attrs["swept"] == "lam"
        assert file["simulation"].attrs["swept"] == "lam inputs"
        axes = [dimension[0].name.rpartition("/")[2] for dimension in file["simulation/Q"].dims]
        assert axes == ["lam", "inputs", "replica", "alpha", "student", "student2"]
        assert file["theory/status"].asstr()[:].tolist() == ["ok", "ok"]
        assert file["simulation/method"].asstr()[0, 1] == "weights"
        assert file["simulation/patterns"].dtype == np.int64


def test_in_memory_run_equals_loaded_result_and_writes_no_file(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, loaded = fastar.run(SWEPT_SPEC), fastar.load(path)
    result.attrs["created"] = loaded.attrs["created"]
    xr.testing.assert_identical(result, loaded)
    for name, group in result.children.items():
        assert group.dataset.dtypes == loaded[name].dataset.dtypes
    assert not list(tmp_path.iterdir())


def test_lazy_datasets_are_read_from_originally_loaded_file(path, tmp_path, monkeypatch):
    expected = fastar.load(path)
    (copy_path := tmp_path / "own.h5").write_bytes(path.read_bytes())
    monkeypatch.setattr(tree, "LAZY_BYTES", 0)
    with fastar.load(copy_path) as lazy:
        for clone in (pickle.loads(pickle.dumps(lazy)), copy.deepcopy(lazy)):
            xr.testing.assert_identical(clone, expected)
        fastar.run(SMALL_SPEC, copy_path, overwrite=True)
        assert not lazy["simulation/Q"].variable._in_memory
        selection = {"lam": 0.1, "replica": [2, 0], "alpha": [10, 1]}
        selected = lazy["simulation/Q"].sel(selection)
        xr.testing.assert_identical(selected, expected["simulation/Q"].sel(selection))


@pytest.mark.parametrize("change", ["renamed over", "written over", "removed"])
def test_lazy_dataset_never_reads_replacement_file(path, tmp_path, monkeypatch, change):
    expected = fastar.load(path)["simulation/Q"]
    copy_path, other = shutil.copy(path, tmp_path / "own.h5"), tmp_path / "other.h5"
    fastar.run(override_spec(SWEPT_SPEC, seed=1), other)
    monkeypatch.setattr(tree, "LAZY_BYTES", 0)
    lazy = fastar.load(copy_path)["simulation/Q"]
    pickled = pickle.dumps(lazy)
    if change == "written over":
        copy_path.write_bytes(other.read_bytes())
        with pytest.raises(fastar.FastarError, match="another result has replaced"):
            lazy.load()
    else:
        copy_path.unlink() if change == "removed" else other.replace(copy_path)
        xr.testing.assert_identical(copy.deepcopy(lazy), expected)
    with pytest.raises(fastar.FastarError, match=r"another result has replaced|No such file"):
        pickle.loads(pickled).load()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_h5py_and_load_can_open_file_concurrently(path, tmp_path, monkeypatch, mode):
    expected, copy_path = fastar.load(path), shutil.copy(path, tmp_path)
    monkeypatch.setattr(tree, "LAZY_BYTES", 0)
    before = fastar.load(copy_path)
    with h5py.File(copy_path, mode) as file:
        xr.testing.assert_identical(fastar.load(copy_path), expected)
        np.testing.assert_array_equal(file["theory/eps_g"], before["theory/eps_g"])
    xr.testing.assert_identical(before, expected)


def test_added_attribute_is_not_reported_as_corruption(path, tmp_path):
    copy_path = shutil.copy(path, tmp_path)
    with h5py.File(copy_path, "r+") as file:
        file.attrs["note"] = "for the second figure"
    assert fastar.run(SWEPT_SPEC, copy_path).attrs["note"] == "for the second figure"


class CustomPath:
    """An `os.PathLike` that is neither a string nor a `Path`."""

    def __init__(self, text):
        self.text = text

    def __fspath__(self):
        return self.text


@pytest.mark.parametrize(
    "make_path", [str, Path, CustomPath, lambda text: CustomPath(text.encode())]
)
def test_all_functions_accept_any_path_type(tmp_path, monkeypatch, make_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("~/a.h5", "~no-such-user.h5"):
        result = fastar.run(override_spec(SMALL_SPEC, simulation=None), make_path(name))
        xr.testing.assert_identical(fastar.load(make_path(name)), result)
    write_figure(Figure((1, 1)), make_path("~/a.svg"))
    assert list_file_names(tmp_path) == ["a.h5", "a.svg", "~no-such-user.h5"]


def test_the_commands_expand_a_tilde(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(path, tmp_path / "a.result")
    assert invoke_cli(path.parent, "export", "~/a.result", "-o", "~/a.csv").exit_code == 0
    assert "being read" in invoke_cli(tmp_path, "export", "~/a.result", "-o", "a.result").output
    write_spec(tmp_path, SWEPT_SPEC)
    assert "already finished" in invoke_cli(tmp_path, "run", "spec.toml", "-o", "~/a.result").output
    assert list_file_names(tmp_path) == ["a.csv", "a.result", "spec.toml"]


@pytest.mark.parametrize("invalid_path", [3, "a\0b", "", "x" * 300])
def test_invalid_path_is_rejected(invalid_path):
    for call in (fastar.load, lambda out: fastar.run(SMALL_SPEC, out)):
        with pytest.raises(fastar.FastarError, match=r"not a path|directory|too long"):
            call(invalid_path)


def test_full_disk_on_stdout_exits_with_status_74(path):
    with Path("/dev/full").open("w") as full:
        process = subprocess.run(
            [*FASTAR_COMMAND, "info", "--spec", path], stdout=full, stderr=subprocess.PIPE
        )
    assert process.returncode == 74
    assert process.stderr == b"Error: cannot write the output: No space left on device\n"


def test_provenance_contains_no_directory_or_hostname(path):
    text = repr(fastar.load(path).attrs)
    assert str(path.parent) not in text and str(Path.cwd()) not in text
    assert os.uname().nodename not in text.replace("'", " ").split()


def test_a_rule_is_recorded_as_text_and_not_run_on_loading(tmp_path):
    trace = tmp_path / "trace"
    (tmp_path / "rules.py").write_text(f"{HEBB_SOURCE}\nopen({str(trace)!r}, 'w').close()")
    spec = override_spec(SMALL_SPEC, theory=None) | {"model": {"rule": f"{tmp_path}/rules.py:hebb"}}
    fastar.run(spec, tmp_path / "result.h5")
    trace.unlink()
    assert "p.eta * sgn(y[0])" in fastar.load(tmp_path / "result.h5").attrs["rule_source"]
    assert not trace.exists()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:5000])


def flip_data_bit(path):
    with h5py.File(path) as file:
        offset = file["simulation/Q"].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[offset + 20] ^= 1
    path.write_bytes(content)


def increment_format_version(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 2


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (truncate_file, "is damaged or truncated: .*truncated file"),
        (flip_data_bit, "is damaged"),
        (increment_format_version, "has format 2.*Upgrade"),
        (lambda path: h5py.File(path, "w").close(), "HDF5 file, but not a fastar result"),
        (lambda path: path.write_text("seed = 1"), "not an HDF5 file"),
        (lambda path: path.write_text(""), "not an HDF5 file"),
        (Path.unlink, "No such file"),
    ],
)
def test_invalid_file_error_names_cause(path, tmp_path, corrupt, message):
    (invalid_path := tmp_path / "bad.h5").write_bytes(path.read_bytes())
    corrupt(invalid_path)
    with pytest.raises(fastar.FastarError, match=message):
        fastar.load(invalid_path)


def test_file_of_version_0_1_opens():
    """format-1.h5 represents users' files, and must never be regenerated."""
    result = fastar.load(Path(__file__).with_name("format-1.h5"))
    assert tomllib.loads(result.attrs["spec"])["sweep"] == {"model.lam": [0.08, 0.1]}
    assert result["simulation/Q"].dims == ("lam", "replica", "alpha", "student", "student2")
    assert (result["simulation/status"] == "ok").all()
    # Initially the students have cosine 0.1 to one teacher each, and none to the other.
    start = result["theory/eps_g"].sel(alpha=0)
    np.testing.assert_allclose(start, 0.5 - math.asin(0.1) / math.pi, rtol=1e-12)


def test_file_with_features_of_version_0_2_opens():
    """The file must never be regenerated. Its linear unit has ε_g = Σ s_b |J − B|²_b / 2N."""
    result = fastar.load(Path(__file__).with_name("format-1-blocks.h5"))
    assert result.attrs["fastar_version"] == "0.2.0"
    assert result["optimum/value"].dims == ("noise", "parameter", "piece")
    assert result["theory/weight_decay"].values.tolist() == [0, 0.01]
    for group in (result["theory"], result["simulation"]):
        distances = group.Q_block.squeeze() - 2 * group.R_block.squeeze() + 0.5
        np.testing.assert_allclose(
            distances.isel(block=0) + distances.isel(block=1) / 2, group.eps_g
        )
        assert (group.v == 1).all() and (group["status"] == "ok").all()
