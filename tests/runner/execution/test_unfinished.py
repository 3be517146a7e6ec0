"""Loading the checkpoint of a stopped or running run."""

import csv
import io
import subprocess
import sys

import numpy as np
import pytest

import fastar
from fastar import FastarError, plots
from fastar.runner.execution import thread_pool
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.runner import run_to_file
from fastar.runner.execution.supervisor import RunStopped, Supervisor
from fastar.runner.spec import load_spec
from fastar.runner.storage import checkpoint_reader, tree
from fastar.runner.storage.checkpoint import Checkpoint
from tests.plots.support import get_data_lines, get_notes
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    invoke_cli,
    list_file_names,
    override_spec,
    write_spec,
)

LONG_SPEC = override_spec(
    SMALL_SPEC, theory=None, alpha={"at": [0, 1, 10, 100, 1000, 3000]}, simulation={"N": 100}
)
SWEEP_SPEC = SMALL_SPEC | {
    "model": {"rule": "ar", "K": 2, "M": 2, "L": 3},
    "simulation": {"N": 40},
    "sweep": {"simulation.replicas": [1, 3], "simulation.end": [1, 10], "model.lam": [0.08, 0.1]},
}


def run_with_save_hook(spec, output_path, monkeypatch, on_save):
    """Run `spec` in short slices, and call `on_save(checkpoint_path, record)` after each save."""
    save = Checkpoint.__setitem__

    def save_and_notify(checkpoint, task, record):
        save(checkpoint, task, record)
        checkpoint.commit()
        on_save(checkpoint.path, record)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "__setitem__", save_and_notify)
        patch.setattr(thread_pool, "MAX_CHECKPOINT_OVERHEAD", np.inf)
        run_to_file(
            RunPlan(load_spec(spec)), output_path, thread_pool.ThreadScheduler(1), Supervisor(0.002)
        )


def run_until(spec, output_path, monkeypatch, should_stop):
    """Run `spec` until `should_stop(record)` is true, and return the path of its checkpoint."""

    def stop_if_requested(path, record):
        if should_stop(record):
            raise RunStopped

    with pytest.raises(RunStopped):
        run_with_save_hook(spec, output_path, monkeypatch, stop_if_requested)
    return output_path.with_name(f"{output_path.name}.checkpoint")


def assert_part_of(partial, final):
    """Assert that `partial` has the layout of `final`, and its values wherever it has any."""
    assert list(partial.children) == list(final.children)
    for name, group in partial.children.items():
        assert group.coords.to_dataset().identical(final[name].coords.to_dataset())
        assert list(group.data_vars) == list(final[name].data_vars)
        for key, values in group.data_vars.items():
            if values.dtype.kind == "f":
                assert values.equals(final[name][key].where(values.notnull())), key


def test_checkpoint_of_a_sweep_gains_each_finished_point(tmp_path, monkeypatch):
    snapshots = []

    def load_if_task_finished(path, record):
        if record.progress == 1:
            snapshots.append(fastar.load(path))

    run_with_save_hook(SWEEP_SPEC, tmp_path / "a.h5", monkeypatch, load_if_task_finished)
    final = fastar.load(tmp_path / "a.h5")
    assert_part_of(snapshots[3], final)
    fractions = [snapshot.attrs["progress"] for snapshot in snapshots]
    assert (
        len(snapshots) == 10
        and (np.diff(fractions) > 0).all()
        and fractions[-1] == pytest.approx(1)
    )
    first, status = snapshots[0], final["simulation"].status
    statuses = {text for group in first.children.values() for text in group.status.values.flat}
    assert statuses == {"ok", "pending", ""}
    assert (first["simulation"].status == "").equals(status == "")
    for name, group in final.children.items():
        assert snapshots[-1][name].to_dataset().identical(group.to_dataset())
    assert list_file_names(tmp_path) == ["a.h5"]


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "weights", "save_weights": True, "test_patterns": 10}],
    ids=["overlaps", "weights"],
)
def test_unfinished_point_has_the_outputs_reached_so_far(tmp_path, monkeypatch, options):
    spec = override_spec(LONG_SPEC, simulation=options)
    path = run_until(spec, tmp_path / "a.h5", monkeypatch, lambda record: record.progress > 0.05)
    before = path.read_bytes()
    partial = fastar.load(path)
    group = partial["simulation"]
    assert group.eps_g.sel(alpha=10).notnull().all() and group.eps_g.sel(alpha=3000).isnull().all()
    assert (group.status == "unfinished").all() and 0.05 < partial.attrs["progress"] < 1
    assert "J" not in group or group.J.isnull().all()  # they are not the final weights
    assert path.read_bytes() == before and list_file_names(tmp_path) == [path.name]
    resumed = fastar.run(spec, tmp_path / "a.h5")
    assert_part_of(partial, resumed)
    assert resumed["simulation"].equals(fastar.run(spec)["simulation"])


def test_reading_a_checkpoint_needs_neither_the_rule_nor_numba(tmp_path, monkeypatch):
    (tmp_path / "rule.py").write_text(HEBB_SOURCE)
    spec = override_spec(LONG_SPEC, model=None, sweep={"start.R0": [0.0, 0.1]}, start=None)
    spec = write_spec(tmp_path, spec | {"model": {"rule": "rule.py:hebb"}})
    path = run_until(spec, tmp_path / "a.h5", monkeypatch, lambda record: record.progress > 0.05)
    (tmp_path / "rule.py").unlink()
    script = "import sys, fastar; fastar.load(sys.argv[1]); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    info = invoke_cli(tmp_path, "info", path).stdout
    assert "A checkpoint with" in info and "3 unfinished, 3 pending" in info
    assert "power law" not in info and "plateau" not in info
    rows = list(csv.DictReader(io.StringIO(invoke_cli(tmp_path, "export", path, "--mean").stdout)))
    assert rows[0]["eps_g"] and not rows[-1]["eps_g"] and rows[-1]["status"] == "3 of 3 pending"
    (ax,) = plots.make_figure(fastar.load(path)).axes
    assert get_data_lines(ax) and "3 of 6 unfinished" in get_notes(ax)[0]
    assert "is not finished; a.h5.checkpoint holds" in invoke_cli(tmp_path, "info", "a.h5").stderr


def test_checkpoint_stays_readable_while_its_run_finishes(tmp_path, monkeypatch):
    path = run_until(
        LONG_SPEC, tmp_path / "a.h5", monkeypatch, lambda record: record.progress > 0.05
    )
    write = checkpoint_reader.write_result

    def finish_run_then_write(copy, contents):
        fastar.run(
            LONG_SPEC, tmp_path / "a.h5"
        )  # which replaces the checkpoint, and then removes it
        write(copy, contents)

    monkeypatch.setattr(checkpoint_reader, "write_result", finish_run_then_write)
    monkeypatch.setattr(tree, "LAZY_BYTES", 0)
    partial = fastar.load(path)
    assert 0 < partial["simulation"].eps_g.count() < partial["simulation"].eps_g.size
    assert_part_of(partial, fastar.load(tmp_path / "a.h5"))
    with pytest.raises(FastarError, match="its run has finished"):
        fastar.load(path)


def test_truncated_last_entry_is_skipped_and_truncated_header_is_refused(tmp_path, monkeypatch):
    path = run_until(
        SMALL_SPEC, tmp_path / "a.h5", monkeypatch, lambda record: record.progress == 1
    )
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    truncated = fastar.load(path)
    assert not any((group.status == "ok").any() for group in truncated.children.values())
    assert len(plots.make_figure(truncated).axes) == 2
    assert invoke_cli(tmp_path, "info", path).exit_code == 0
    path.write_bytes(content[:100])
    with pytest.raises(FastarError, match="damaged at its start"):
        fastar.load(path)
