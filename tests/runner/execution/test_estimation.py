"""The time estimate of `fastar check`, with fake jobs and a fake clock."""

from types import SimpleNamespace

import pytest

from fastar.runner.execution import estimation
from fastar.runner.execution.estimation import estimate_resources
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    assert_refused,
    invoke_cli,
    override_spec,
    write_spec,
)

LONG_SPEC = override_spec(
    SMALL_SPEC, theory=None, alpha={"at": [1e7]}, simulation={"replicas": 1000}
)
SAMPLED_SPEC = override_spec(
    SMALL_SPEC, simulation=None, theory={"method": "monte-carlo", "samples": 1e10}
)


@pytest.fixture
def calibrate(monkeypatch):
    """Return a function that calibrates a spec, and returns the slowdown and the time elapsed.

    Its `get_progress(elapsed_seconds, estimated_seconds)` defines the progress of every job.
    """
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(estimation, "time", SimpleNamespace(process_time=lambda: clock.now))

    def calibrate(spec, get_progress):
        class FakeTaskRunner:
            def __init__(self, problem, task, saved_record):
                self.estimated_seconds, self.start_time = task.seconds, clock.now

            def advance(self, seconds, threads):
                clock.now += seconds
                self.progress = min(
                    get_progress(clock.now - self.start_time, self.estimated_seconds), 1
                )

        monkeypatch.setattr(estimation, "TaskRunner", FakeTaskRunner)
        plan = RunPlan(load_spec(spec))
        for problems in plan.problems.values():
            monkeypatch.setattr(type(problems[0]), "compile_kernels", lambda self: None)
        uncalibrated, calibrated = (
            estimate_resources(plan, 1, slowdowns).wall_seconds
            for slowdowns in ({}, estimation.measure_slowdowns(plan))
        )
        return calibrated / uncalibrated, clock.now

    return calibrate


def test_slowdown_is_measured_without_extrapolating_the_setup_time(calibrate):
    slowdown, elapsed = calibrate(
        LONG_SPEC, lambda time, estimate: max(time - 3, 0) / (40 * estimate)
    )
    assert slowdown == pytest.approx(40, rel=0.01) and elapsed < estimation.CALIBRATION_SECONDS + 1


def test_accurate_estimate_ends_the_calibration_early(calibrate):
    slowdown, elapsed = calibrate(LONG_SPEC, lambda time, estimate: time / (1.2 * estimate))
    assert slowdown == pytest.approx(1.2, rel=0.01) and elapsed < 1


def test_sampled_flow_is_calibrated_on_complete_runs_with_fewer_samples(calibrate):
    slowdown, elapsed = calibrate(SAMPLED_SPEC, lambda time, estimate: (time / (5 * estimate)) ** 4)
    assert slowdown == pytest.approx(5, rel=0.1) and elapsed < estimation.CALIBRATION_SECONDS


def test_job_above_the_memory_cap_is_not_timed(calibrate):
    huge = override_spec(LONG_SPEC, simulation={"N": 2e7, "method": "weights"})
    assert calibrate(huge, None) == (1, 0)


def test_check_reports_a_rule_error_unless_quick_is_given(tmp_path):
    write_spec(tmp_path, SMALL_SPEC)
    assert invoke_cli(tmp_path, "check", "spec.toml").output.count("(timed here)") == 2
    (tmp_path / "rule.py").write_text(HEBB_SOURCE.replace("p.eta *", "p.eta * 'text' *"))
    write_spec(
        tmp_path, override_spec(SMALL_SPEC, theory=None) | {"model": {"rule": "rule.py:hebb"}}
    )
    assert "(a guess)" in invoke_cli(tmp_path, "check", "spec.toml", "--quick").output
    assert "rule.py" in assert_refused(tmp_path, "check", "spec.toml")
