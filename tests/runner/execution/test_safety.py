"""A run never loses, mixes or overwrites data without a request, and errors name the cause."""

import os
import resource
import shutil
import tracemalloc
from pathlib import Path

import pytest

import fastar
from fastar.runner.execution import provenance
from fastar.runner.storage.checkpoint import Checkpoint
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    assert_refused,
    assert_same_bits,
    enforce_file_permissions,
    invoke_cli,
    launch_cli,
    list_file_names,
    override_spec,
    wait_for_exit,
    write_spec,
)

RUN = ("run", "spec.toml")
SHORT_TIME_LIMIT = ("--time-limit", 1e-3)
ENDLESS_SPEC = override_spec(SMALL_SPEC, alpha={"at": [1e9]}, theory=None)
SWEEP_SPEC = override_spec(SMALL_SPEC, sweep={"seed": list(range(8))})


def test_finished_result_is_replaced_only_with_overwrite(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    invoke_cli(tmp_path, *RUN)
    first = (tmp_path / "spec.h5").stat()
    second_run = invoke_cli(tmp_path, *RUN)
    assert second_run.exit_code == 0 and "already finished" in second_run.output
    assert (tmp_path / "spec.h5").stat().st_mtime_ns == first.st_mtime_ns
    other = (*RUN, "--set", "model.lam=0.2")
    assert "model.lam is 0.1 there and 0.2 here" in assert_refused(tmp_path, *other)
    assert invoke_cli(tmp_path, *other, "--overwrite").exit_code == 0
    assert "lam = 0.2" in fastar.load(tmp_path / "spec.h5").attrs["spec"]


def test_foreign_file_and_spec_file_are_not_replaced(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    (tmp_path / "spec.h5").write_text("notes")
    assert "--overwrite" in assert_refused(tmp_path, *RUN)
    assert "being read" in assert_refused(tmp_path, *RUN, "-o", "spec.toml", "--overwrite")


def test_checkpoint_of_another_spec_or_engine_is_refused(tmp_path, monkeypatch):
    write_spec(tmp_path, ENDLESS_SPEC)
    assert invoke_cli(tmp_path, *RUN, *SHORT_TIME_LIMIT).exit_code == 75
    assert "simulation.N is 40 there and 50 here" in assert_refused(
        tmp_path, *RUN, "--set", "simulation.N=50"
    )
    for options in (("--set", "title=Another"), ("--overwrite",)):
        assert "Resuming" in invoke_cli(tmp_path, *RUN, *SHORT_TIME_LIMIT, *options).output
    monkeypatch.setattr(provenance, "ENGINE_VERSION", "later")
    assert "the engine version is" in assert_refused(tmp_path, *RUN)
    restarted = invoke_cli(tmp_path, *RUN, *SHORT_TIME_LIMIT, "--overwrite")
    assert restarted.exit_code == 75 and "Resuming" not in restarted.output


def test_checkpoint_of_an_edited_rule_is_refused(tmp_path):
    (tmp_path / "rules.py").write_text(HEBB_SOURCE)
    write_spec(tmp_path, ENDLESS_SPEC | {"model": {"rule": "rules.py:hebb"}})
    assert invoke_cli(tmp_path, *RUN, *SHORT_TIME_LIMIT).exit_code == 75
    (tmp_path / "rules.py").write_text(HEBB_SOURCE.replace("p.eta *", "2 * p.eta *"))
    assert "the rule's code is" in assert_refused(tmp_path, *RUN)


def test_rule_error_leaves_no_file(tmp_path):
    (tmp_path / "rules.py").write_text(HEBB_SOURCE.replace("p.eta *", "p.etta *"))
    write_spec(tmp_path, ENDLESS_SPEC | {"model": {"rule": "rules.py:hebb"}})
    assert "rules.py:9" in assert_refused(tmp_path, *RUN)


def test_failed_point_gives_status_1_and_keeps_the_other_points(tmp_path):
    (tmp_path / "rules.py").write_text(HEBB_SOURCE)
    spec = override_spec(SMALL_SPEC, theory=None, sweep={"model.fuse": [100, 5, 200]})
    path = write_spec(tmp_path, spec | {"model": {"rule": "rules.py:hebb"}})
    for _ in ("computed", "already finished"):
        result = invoke_cli(tmp_path, *RUN)
        assert result.exit_code == 1 and "simulation: 6 ok, 3 failed" in result.output
    with pytest.warns(RuntimeWarning, match="3 failed"):
        simulation = fastar.run(path, tmp_path / "spec.h5")["simulation"]
    assert simulation["status"].sel(replica=0).values.tolist() == ["ok", "failed", "ok"]
    assert [bool(text) for text in simulation["message"].values] == [False, True, False]
    assert simulation["eps_g"].sel(fuse=[100, 200]).notnull().all()


def test_divergence_is_reported_with_status_0(tmp_path):
    model = {"rule": "sgd", "activation": "linear", "eta": 5}
    write_spec(tmp_path, SMALL_SPEC | {"model": model, "alpha": {"end": 100}})
    result = invoke_cli(tmp_path, *RUN)
    assert result.exit_code == 0 and "theory: 1 diverged" in result.output


def test_merge_lists_missing_shards_and_writes_nothing(tmp_path):
    write_spec(tmp_path, SWEEP_SPEC)
    merge = ("merge", "spec.toml")
    assert "no shards" in assert_refused(tmp_path, *merge)
    invoke_cli(tmp_path, *RUN, "--shard", "1/6")
    assert "already finished" in invoke_cli(tmp_path, *RUN, "--shard", "1/6").output
    invoke_cli(tmp_path, *RUN, "--shard", "5/6", "--set", "model.lam=0.2")
    message = assert_refused(tmp_path, *merge)
    assert "shard 0,2-4: missing" in message
    assert "shard 5: from another run: model.lam is 0.2 there and 0.1 here" in message
    invoke_cli(tmp_path, *RUN, "--shard", "0/2")
    assert "arrays of 2 and of 6 jobs" in assert_refused(tmp_path, *merge)


def test_merge_refuses_a_stopped_shard(tmp_path):
    write_spec(tmp_path, ENDLESS_SPEC)
    assert invoke_cli(tmp_path, *RUN, *SHORT_TIME_LIMIT, "--shard", "0/1").exit_code == 75
    assert "shard 0: unfinished" in assert_refused(tmp_path, "merge", "spec.toml")


def test_more_shards_than_tasks_still_merge(tmp_path):
    write_spec(tmp_path, override_spec(SMALL_SPEC, simulation=None))
    outputs = [invoke_cli(tmp_path, *RUN, "--shard", f"{i}/2").output for i in range(2)]
    assert "this one has none" in outputs[1]
    assert invoke_cli(tmp_path, "merge", "spec.toml").exit_code == 0
    assert list_file_names(tmp_path) == ["spec.h5", "spec.toml"]


@pytest.mark.parametrize(
    ("fraction", "file", "cause"),
    [(0.1, "spec.h5.checkpoint", "limit on file size"), (0.99, "spec.h5", "File too large")],
)
def test_full_disk_keeps_the_old_result_and_the_checkpoint(tmp_path, fraction, file, cause):
    write_spec(tmp_path, SWEEP_SPEC)
    invoke_cli(tmp_path, *RUN)
    old = shutil.copy(tmp_path / "spec.h5", tmp_path / "old.h5")
    max_bytes = int(fraction * old.stat().st_size)

    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    status, output = wait_for_exit(
        launch_cli(tmp_path, *RUN, "--overwrite", preexec_fn=set_file_size_limit)
    )
    assert status == 74 and f"cannot write {file}: " in output and cause in output
    assert (tmp_path / "spec.h5").read_bytes() == old.read_bytes()
    with Checkpoint(tmp_path / "spec.h5.checkpoint") as checkpoint:
        assert file != "spec.h5" or list(checkpoint.get_progress().values()) == [1] * 16
    assert invoke_cli(tmp_path, *RUN, "--overwrite").exit_code == 0
    assert_same_bits(tmp_path / "spec.h5", old)
    assert list_file_names(tmp_path) == ["old.h5", "spec.h5", "spec.toml"]


def test_unwritable_output_is_refused_before_computing(tmp_path):
    write_spec(tmp_path, ENDLESS_SPEC)
    assert "there is no directory" in assert_refused(tmp_path, *RUN, "-o", "missing/spec.h5")
    assert "it is a directory" in assert_refused(tmp_path, *RUN, "-o", ".")
    huge_settings = (
        "--set",
        "simulation.replicas=1e7",
        "--set",
        f"alpha.at={list(range(1, 8000))}",
    )
    assert "the disk has only" in assert_refused(tmp_path, *RUN, *huge_settings)
    tmp_path.chmod(0o555)
    status, output = wait_for_exit(launch_cli(tmp_path, *RUN, preexec_fn=enforce_file_permissions))
    assert status == 2 and "cannot write spec.h5: Permission denied" in output


def test_result_too_large_for_memory_is_refused_before_computing(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    with pytest.raises(fastar.SpecError, match="give `out` a file"):
        fastar.run(override_spec(ENDLESS_SPEC, simulation={"replicas": 1e7}))


def test_cli_does_not_hold_the_whole_result_in_memory(tmp_path):
    spec = override_spec(SMALL_SPEC, theory=None, simulation={"replicas": 8000})
    write_spec(tmp_path, spec | {"alpha": {"end": 0.2, "step": 0.001}})
    invoke_cli(tmp_path, *RUN, "--set", "simulation.replicas=1")  # so that compiling is not counted
    tracemalloc.start()
    invoke_cli(tmp_path, *RUN, "--overwrite", "--threads", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "spec.h5").stat().st_size / 2


def test_concurrent_jobs_run_on_a_read_only_install_with_a_cold_cache(tmp_path):
    """The cache directory of the third job is not writable."""
    site, cache = tmp_path / "site", tmp_path / "cache"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(fastar.__file__).parent, site / "fastar", ignore=skipped)
    for path in [site, *site.rglob("*")]:
        path.chmod(0o555)
    write_spec(tmp_path, override_spec(SMALL_SPEC, theory=None))

    def start_job(name, cache):
        environment = os.environ | {"PYTHONPATH": str(site), "FASTAR_CACHE_DIR": str(cache)}
        return launch_cli(
            tmp_path, *RUN, "-o", name, env=environment, preexec_fn=enforce_file_permissions
        )

    jobs = [start_job("a.h5", cache), start_job("b.h5", cache), start_job("c.h5", site / "cache")]
    assert [wait_for_exit(job)[0] for job in jobs] == [0, 0, 0]
    compiled = {path: path.stat().st_mtime_ns for path in cache.rglob("*.nbc")}
    assert wait_for_exit(start_job("warm.h5", cache))[0] == 0
    assert compiled and compiled == {path: path.stat().st_mtime_ns for path in cache.rglob("*.nbc")}
    for name in ("a.h5", "b.h5", "c.h5"):
        assert_same_bits(tmp_path / name, tmp_path / "warm.h5")
