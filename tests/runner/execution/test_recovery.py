"""Runs with damaged files, a concurrent writer, or saved work from another CPU model."""

import fcntl
import shutil

import pytest
import xarray as xr

import fastar
from fastar.runner.execution import runner
from fastar.runner.storage import records
from tests.runner.execution.support import (
    SMALL_SPEC,
    assert_refused,
    assert_same_bits,
    invoke_cli,
    list_file_names,
    override_spec,
    write_spec,
)

RUN, MERGE = ("run", "spec.toml"), ("merge", "spec.toml")
SWEEP_SPEC = override_spec(SMALL_SPEC, sweep={"seed": list(range(4))})


@pytest.fixture(scope="module")
def reference_path(tmp_path_factory):
    fastar.run(SWEEP_SPEC, path := tmp_path_factory.mktemp("reference") / "spec.h5")
    return path


@pytest.fixture
def directory(tmp_path):
    return write_spec(tmp_path, SWEEP_SPEC).parent


def zero_sector(path, fraction):
    with path.open("r+b") as file:
        file.seek(int(fraction * path.stat().st_size))
        file.write(bytes(512))


def run_shards(directory, *shards):
    for shard in shards:
        assert invoke_cli(directory, *RUN, "--shard", shard).exit_code == 0


def test_damaged_shard_is_not_merged_until_it_is_rerun(directory, reference_path):
    run_shards(directory, "0/2", "1/2")
    zero_sector(directory / "spec.h5.shard-1-of-2", 0.6)
    assert "shard 1: damaged" in assert_refused(directory, *MERGE)
    assert "computing it again" in invoke_cli(directory, *RUN, "--shard", "1/2").output
    assert invoke_cli(directory, *MERGE).exit_code == 0
    assert_same_bits(directory / "spec.h5", reference_path)
    assert list_file_names(directory) == ["spec.h5", "spec.toml"]


@pytest.mark.parametrize("fraction", [0, 0.3, 0.8])
def test_damaged_checkpoint_is_repaired_or_refused(directory, reference_path, fraction):
    run_shards(directory, "0/1")
    checkpoint = (directory / "spec.h5.shard-0-of-1").rename(directory / "spec.h5.checkpoint")
    zero_sector(checkpoint, fraction)
    if fraction == 0:
        assert "damaged at its start" in assert_refused(directory, *RUN)
    assert invoke_cli(directory, *RUN, *["--overwrite"] * (fraction == 0)).exit_code == 0
    assert_same_bits(directory / "spec.h5", reference_path)


def test_damaged_result_is_refused(directory, reference_path):
    shutil.copy(reference_path, directory)
    zero_sector(directory / "spec.h5", 0.99)
    for command in (RUN, MERGE, (*RUN, "--shard", "0/2")):
        assert "spec.h5 is damaged" in assert_refused(directory, *command)


@pytest.mark.parametrize("function_name", ["run_tasks", "check_disk_space"])
@pytest.mark.parametrize("seeds", [[0, 1, 2, 3], [4, 5, 6, 7]])
def test_concurrent_writer_without_locks_keeps_its_result(
    directory, monkeypatch, function_name, seeds
):
    """A second run completes just before the first calls `function_name`. Its result is kept."""
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
    original, results = getattr(runner, function_name), []

    def run_second_writer_first(*arguments):
        monkeypatch.setattr(runner, function_name, original)
        results.append(
            fastar.run(override_spec(SMALL_SPEC, sweep={"seed": seeds}), directory / "spec.h5")
        )
        original(*arguments)

    monkeypatch.setattr(runner, function_name, run_second_writer_first)
    first = invoke_cli(directory, *RUN)
    if function_name == "check_disk_space" and seeds == SWEEP_SPEC["sweep"]["seed"]:
        assert first.exit_code == 0
    else:
        assert first.exit_code == 2 and "another run" in first.output
    xr.testing.assert_identical(fastar.load(directory / "spec.h5"), results[0])


@pytest.fixture
def set_cpu_name(monkeypatch):
    def set_cpu_name(name):
        monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: name)
        records.get_current_environment.cache_clear()

    yield set_cpu_name
    records.get_current_environment.cache_clear()


def test_merged_result_lists_every_cpu_model(directory, reference_path, set_cpu_name):
    for shard, cpu in (("0/3", "znver4"), ("1/3", "skylake"), ("2/3", "znver4")):
        set_cpu_name(cpu)
        run_shards(directory, shard)
    set_cpu_name("haswell")
    invoke_cli(directory, *MERGE)
    assert fastar.load(directory / "spec.h5").attrs["cpu"] == "skylake, znver4"


def test_resumed_result_lists_every_cpu_model(directory, reference_path, set_cpu_name):
    set_cpu_name("znver4")
    run_shards(directory, "0/2")
    (directory / "spec.h5.shard-0-of-2").rename(directory / "spec.h5.checkpoint")  # half of the run
    set_cpu_name("skylake")
    assert "Resuming" in invoke_cli(directory, *RUN).output
    assert fastar.load(directory / "spec.h5").attrs["cpu"] == "skylake, znver4"
