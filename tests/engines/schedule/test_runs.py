"""Schedules combined with threads, checkpoints, sweeps, result files and the CLI."""

import tomllib

import numpy as np
import pytest
import xarray as xr

import fastar
from fastar.runner.spec import build_problem, load_spec
from tests.engines.schedule.support import RATE_SCHEDULES, make_step_schedule
from tests.runner.execution.support import invoke_cli, write_spec
from tests.support import SGD

SPEC = {
    "model": {"rule": "sgd", "K": 2, "M": 2},
    "schedule": {
        "model.eta": RATE_SCHEDULES["sawtooth"][0],
        "model.weight_decay": RATE_SCHEDULES["steps"][0],
    },
    "start": {"R0": 0.1},
    "alpha": {"at": [1, 2.5, 5]},
}


@pytest.mark.parametrize(
    ("group", "options"),
    [
        ("theory", {"method": "exact"}),
        ("theory", {"method": "monte-carlo", "samples": 1e4, "rtol": 0.01}),
        ("simulation", {"method": "overlaps", "N": 100, "replicas": 17}),
        ("simulation", {"method": "weights", "N": 100, "replicas": 3}),
    ],
)
def test_threads_and_checkpoints_preserve_bits(group, options):
    problem = build_problem(load_spec(SPEC | {group: options}), group, 0)
    problem.compile_kernels()
    replicas, checkpoint_count = range(problem.replica_count), 0
    uninterrupted, resumed_job = problem.create_job(replicas), problem.create_job(replicas)
    while uninterrupted.progress < 1:
        uninterrupted.advance(1.0, 1)
    while resumed_job.progress < 1:
        resumed_job.advance(0.0 if checkpoint_count < 80 else 0.01, 2)
        saved = resumed_job.save_state()
        resumed_job = problem.create_job(replicas)
        checkpoint_count = checkpoint_count + 1
        resumed_job.restore_state(saved)
    assert checkpoint_count > 5 and np.all(uninterrupted.get_result()["status"] == "ok")
    np.testing.assert_equal(resumed_job.get_result(), uninterrupted.get_result())


def test_sweep_of_unscheduled_key_records_reproducible_spec():
    spec = SPEC | {"theory": {}}
    swept = fastar.run(spec | {"sweep": {"model.noise": [0, 0.3]}})
    unswept = fastar.run(spec | {"model": SPEC["model"] | {"noise": 0.3}})
    np.testing.assert_array_equal(swept["theory"].eps_g.sel(noise=0.3), unswept["theory"].eps_g)
    recorded = tomllib.loads(swept.attrs["spec"])
    assert not {"eta", "weight_decay"} & set(recorded["model"])
    xr.testing.assert_equal(fastar.run(recorded), swept)


@pytest.mark.parametrize(
    "other",
    [
        make_step_schedule(0.5, 0.2),
        make_step_schedule(0.5, 0.1, shape="log"),
        make_step_schedule(0.5, 0.1, period=2),
        None,
    ],
    ids=["values", "shape", "period", "none"],
)
def test_result_with_different_schedule_is_not_reused(tmp_path, other):
    base_spec = {"model": SGD, "alpha": {"at": [3]}, "theory": {}}
    spec_a, spec_b = (
        base_spec | {"schedule": {"model.noise": entry} if entry else {}}
        for entry in (make_step_schedule(0.5, 0.1), other)
    )
    for first, second, output_path in (
        (spec_a, spec_b, tmp_path / "a.h5"),
        (spec_b, spec_a, tmp_path / "b.h5"),
    ):
        xr.testing.assert_identical(fastar.run(first, output_path), fastar.run(first, output_path))
        with pytest.raises(fastar.FastarError, match=r"another run: .*schedule\.model\.noise"):
            fastar.run(second, output_path)


def test_check_run_and_info_commands_support_schedules(tmp_path):
    write_spec(tmp_path, SPEC | {"theory": {}})
    assert "exact at 1 point" in invoke_cli(tmp_path, "check", "spec.toml").output
    settings = "model.weight_decay=0", "schedule.model.noise={at=[0,1], values=[1,2], shape=log}"
    run_result = invoke_cli(
        tmp_path, "run", "spec.toml", *(word for s in settings for word in ("--set", s))
    )
    assert run_result.exit_code == 0
    lines = invoke_cli(tmp_path, "info", "spec.h5").output.splitlines()
    assert [line for line in lines if line.startswith("Schedule")] == [
        "Schedule of model.eta (linear): 0.1, 1.1 at α = 0, 2, with period 2",
        "Schedule of model.noise (log): 1, 2 at α = 0, 1",
    ]
