"""The commands' output, exit statuses and imports."""

import csv
import io
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import typer

import fastar
from fastar.cli import terminal
from fastar.cli.examples import EXAMPLES_DIRECTORY
from fastar.cli.options import parse_duration
from fastar.cli.results import describe_result
from fastar.curves import tables
from tests.runner.execution.support import (
    FASTAR_COMMAND,
    HEBB_SOURCE,
    SMALL_SPEC,
    invoke_cli,
    list_file_names,
    override_spec,
    write_spec,
)

TITLE = "=1+1 costs $5 at 100% [bold]in[/bold] [sweep] :smile:"
SPEC = override_spec(
    SMALL_SPEC, title=TITLE, sweep={"model.lam": [0.08, 0.1], "simulation.replicas": [1, 2]}
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    fastar.run(write_spec(directory, SPEC), directory / "spec.h5")
    return directory


def list_imported_modules(directory, *arguments):
    command = [sys.executable, "-X", "importtime", *FASTAR_COMMAND[1:], *arguments]
    log = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


def test_help_imports_no_numerical_libraries(tmp_path):
    imported = list_imported_modules(tmp_path, "--help")
    assert "typer" in imported and not imported & {"numba", "numpy", "h5py", "pydantic"}


def test_run_writes_to_current_directory_without_xarray_or_matplotlib(directory, tmp_path):
    imported = list_imported_modules(tmp_path, "run", directory / "spec.toml")
    assert "numba" in imported and not imported & {"xarray", "pandas", "matplotlib", "mpi4py"}
    assert list_file_names(tmp_path) == ["spec.h5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "none.toml"], "cannot read the spec none.toml"),
        (["run", "spec.h5", "-o", "other.h5"], "a spec is TOML"),
        (["check", "spec.toml", "--set", "model.lamb=1"], "Did you mean 'lam'?"),
        (["run", "spec.toml", "--shard", "3/3"], "I from 0 to N - 1"),
        (["run", "spec.toml", "--shard", "0/3", "--plot"], "cannot be combined"),
        (["run", "spec.toml", "--threads", "0"], "--threads"),
        (["run", "spec.toml", "--time-limit", "1:30h"], "is not a time"),
        (["info", "spec.toml"], "not an HDF5 file"),
        (["plot", "none.h5"], "No such file"),
        (["export", "spec.h5", "-o", "spec.h5"], "being read"),
        (["export", "spec.h5", "--group", "theroy"], "it has theory, simulation"),
        (["example", "../pyproject"], "there is no example"),
    ],
)
def test_invalid_usage_exits_with_status_2_and_message(directory, arguments, message):
    result = invoke_cli(directory, *arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "90": 90,
        "1.5m": 90,
        "2 h": 7200,
        "1e-3": 0.001,
        "59:30": 3570,
        "120:5": 7205,
        "01:30:05": 5405,
        "1-2": 93_600,
        "1-02:30": 95_400,
        "2-00:00:01": 172_801,
        "UNLIMITED": np.inf,
    }.items(),
)
def test_valid_duration_is_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["0", "-1", "nan", "0:00", "1:2:3:4", "1-", "soon"])
def test_invalid_duration_is_rejected(text):
    with pytest.raises(typer.BadParameter):
        parse_duration(text)


def test_check_lists_engines_and_estimates_file_size(tmp_path):
    spec = override_spec(SMALL_SPEC, simulation={"replicas": 2000, "inputs": "binary"})
    write_spec(tmp_path, spec | {"alpha": {"end": 1}})
    lines = invoke_cli(tmp_path, "check", "spec.toml").output.splitlines()
    report = {line[:13].strip(): line[13:] for line in lines}
    assert report["theory"].startswith("exact") and report["simulation"].startswith("weights")
    assert {"time", "memory"} < set(report) and list_file_names(tmp_path) == ["spec.toml"]
    invoke_cli(tmp_path, "run", "spec.toml")
    _, size, unit = report["file size"].split(",")[0].split()
    assert unit == "MB"
    assert float(size) * 1e6 == pytest.approx((tmp_path / "spec.h5").stat().st_size, rel=0.1)


def test_title_is_printed_literally_with_control_characters_escaped(directory):
    assert TITLE in invoke_cli(directory, "check", "spec.toml").output
    assert next(describe_result(fastar.load(directory / "spec.h5"))) == TITLE
    escaped = invoke_cli(directory, "check", "spec.toml", "--set", r'title="\u001b[2Jgone"').output
    assert r"\x1b[2Jgone" in escaped


def test_info_describes_each_group(directory):
    lines = list(describe_result(fastar.load(directory / "spec.h5")))
    assert "\ntheory (exact): 2 ok" in lines
    assert "  lam          0.08, 0.1" in lines


def test_info_prints_spec_that_matches_finished_result(directory, tmp_path):
    (tmp_path / "again.toml").write_text(invoke_cli(directory, "info", "spec.h5", "--spec").stdout)
    rerun = invoke_cli(tmp_path, "run", "again.toml", "-o", directory / "spec.h5")
    assert "already finished" in rerun.output


@pytest.mark.parametrize("batch_cell_count", [100, 10**6])
def test_export_has_each_observation_once_and_exactly(directory, monkeypatch, batch_cell_count):
    monkeypatch.setattr(tables, "BATCH_CELL_COUNT", batch_cell_count)
    rows = list(csv.DictReader(io.StringIO(invoke_cli(directory, "export", "spec.h5").stdout)))
    result = fastar.load(directory / "spec.h5")
    assert len(rows) == result["theory/eps_g"].count() + result["simulation/eps_g"].count()
    assert len({tuple(row.values()) for row in rows}) == len(rows)
    for row in rows:
        point = {axis: float(row[axis]) for axis in result[row["group"]]["eps_g"].dims}
        expected = result[row["group"]].sel(point)
        assert (
            float(row["eps_g"]) == expected["eps_g"] and float(row["R_0_1"]) == expected["R"][0, 1]
        )
        assert (row["replica"] == "") == (row["group"] == "theory")


def test_export_escapes_spreadsheet_formulas_and_omits_weights(tmp_path):
    (tmp_path / '=a,"b".py').write_text(HEBB_SOURCE)
    sweep = {"model.rule": ['=a,"b".py:hebb'], "start.R0": [-0.5]}
    spec = override_spec(
        SMALL_SPEC, model=None, theory=None, simulation={"save_weights": True}, sweep=sweep
    )
    fastar.run(write_spec(tmp_path, spec), tmp_path / "spec.h5")
    assert invoke_cli(tmp_path, "export", "spec.h5", "-o", "spec.csv").exit_code == 0
    row = next(csv.DictReader(io.StringIO((tmp_path / "spec.csv").read_text())))
    assert (row["rule"], row["R0"]) == ('\'=a,"b".py:hebb', "-0.5")
    assert not any(column.startswith(("J_", "B_")) for column in row)


def test_example_lists_and_prints_every_shipped_file(tmp_path):
    names = [line.split()[0] for line in invoke_cli(tmp_path, "example").stdout.splitlines()]
    files = [
        *EXAMPLES_DIRECTORY.glob("*.toml"),
        *EXAMPLES_DIRECTORY.glob("*.py"),
        *EXAMPLES_DIRECTORY.glob("slurm/*"),
    ]
    printed = {invoke_cli(tmp_path, "example", name).stdout_bytes for name in names}
    assert files and printed == {file.read_bytes() for file in files}


def test_terminal_shows_progress_bar_with_remaining_time(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    master_fd, slave_fd = pty.openpty()
    command, output = [*FASTAR_COMMAND, "run", "spec.toml"], b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, stdout=slave_fd, stderr=slave_fd, env=environment):
        os.close(slave_fd)
        with suppress(OSError):  # Linux raises EIO once the slave side is closed
            while chunk := os.read(master_fd, 4096):
                output += chunk
    os.close(master_fd)
    assert all(part in output.decode() for part in ("━", "100%", "left", "Wrote spec.h5"))


def test_redirected_stderr_gets_periodic_progress_lines(monkeypatch, capsys):
    clock = iter(range(101))
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    with terminal.open_progress_display() as show_progress:
        for progress in np.linspace(0.5, 1, 101):
            show_progress(progress)
    monkeypatch.undo()
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 3 and lines[0] == "65.5% after 31 s; about 1.1 min left"
