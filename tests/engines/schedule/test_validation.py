"""Error messages for invalid `[schedule]` tables."""

import math
import re

import pytest

from fastar import SpecError
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from tests.engines.schedule.support import make_ramp_schedule, make_step_schedule
from tests.support import AR, ENSEMBLE

BASE_SPEC = {"model": AR, "alpha": {"end": 1e3}, "theory": {}}
LAM_SCHEDULE = {"model.lam": make_step_schedule(0.03, 0.1)}
THRESHOLD_TABLE = {"parameter": "student_scale", "between": [0.5, 1]}


def assert_rejected(spec, message):
    with pytest.raises(SpecError, match=re.escape(message)) as error_info:
        RunPlan(load_spec(spec))
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (0.1, ": must be a table such as"),
        ({"values": [1]}, ".at: is required"),
        ({"at": [0]}, ".values: is required"),
        (make_step_schedule(1, 2, at=[1, 2]), ".at: must start at 0, not 1"),
        (make_step_schedule(1, 2, 3, at=[0, 5, 2]), ".at: must rise, but 2 follows 5"),
        (make_step_schedule(1, 2, 3, at=[0, 5, 5]), ".at: must rise"),
        (make_step_schedule(1, 2, at=[0, math.nan]), ".at: must be a number"),
        (
            make_step_schedule(1, 2, at=[0, 1, 2]),
            ".values: must be a list as long as `at`, which has 3",
        ),
        (make_step_schedule(1, -2), ".values: must be at least 0, not -2"),
        (make_step_schedule(1, 0, shape="log"), ".values: must be above 0 for the shape 'log'"),
        (make_step_schedule(1, 2, shape="cosine"), ".shape: must be one of"),
        (
            make_step_schedule(1, 2, periods=3),
            ".periods: is not a known key. Did you mean 'period'?",
        ),
        (make_step_schedule(1, 2, period=1), ".period: must be above the last breakpoint, 1"),
        (make_ramp_schedule(1, 2, period=0.5), ".period: must be at least the last breakpoint"),
        (make_step_schedule(*[1] * 10_001), ".at: has too many breakpoints; the limit is 10,000"),
        (
            make_step_schedule(1, 2, at=[0, 2**-9], period=2**-8),
            ": gives 512000 breakpoints up to α = 1000",
        ),
    ],
)
def test_invalid_schedule_is_rejected(entry, message):
    assert_rejected(
        BASE_SPEC | {"schedule": {"model.lam": entry}}, f'schedule."model.lam"{message}'
    )


@pytest.mark.parametrize(
    ("model", "key"),
    [
        *((AR, f"model.{name}") for name in ("K", "M", "L", "T", "rule", "eta")),
        *((ENSEMBLE, f"model.{name}") for name in ("teachers", "R_B", "q")),
        (AR, "simulation.N"),
        (AR, "lam"),
    ],
)
def test_schedule_of_non_parameter_key_is_rejected(model, key):
    spec = BASE_SPEC | {"model": model, "schedule": {key: make_step_schedule(1, 2)}}
    assert_rejected(spec, f'schedule."{key}": only these can be scheduled')


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"schedule": [1]}, "schedule: must be a table"),
        (
            {"schedule": LAM_SCHEDULE | {"model": {"lam": make_step_schedule(1)}}},
            "model.lam is scheduled twice",
        ),
        (
            {"schedule": {"model.signal": make_ramp_schedule("average", "any-error")}},
            "takes only 'steps'",
        ),
        (
            {"model": ENSEMBLE, "schedule": {"model.kappa": make_ramp_schedule(0, math.inf)}},
            "must be finite",
        ),
        ({"sweep": {"model.lam": [1, 2]}}, "model.lam: is both swept and scheduled"),
        ({"sweep": {"schedule.model.lam.period": [2, 3]}}, "nor can any part of a schedule"),
        (
            {
                "schedule": {"model.lam": make_step_schedule(*[1] * 2000)},
                "sweep": {"seed": list(range(501))},
            },
            "schedule: 2,000 breakpoints at each of 501 points",
        ),
        (
            {
                "schedule": {
                    "model.lam": make_step_schedule(*[1] * 101),
                    "model.student_scale": make_step_schedule(*[1] * 100, period=100),
                }
            },
            "schedule: has too many breakpoints",
        ),
        ({"fixed_points": {}}, "fixed_points: model.lam has a schedule"),
        ({"flow_field": {}}, "flow_field: model.lam has a schedule"),
        ({"threshold": THRESHOLD_TABLE | {"kind": "fold"}}, "threshold: model.lam has a schedule"),
        (
            {"threshold": THRESHOLD_TABLE | {"parameter": "lam"}},
            "threshold.parameter: lam has a schedule",
        ),
        (
            {
                "threshold": THRESHOLD_TABLE,
                "schedule": {"model.lam": make_step_schedule(1, 2, period=2)},
            },
            "threshold.alpha: is required",
        ),
    ],
)
def test_schedule_conflicting_with_other_tables_is_rejected(tables, message):
    assert_rejected(BASE_SPEC | {"schedule": LAM_SCHEDULE} | tables, message)
