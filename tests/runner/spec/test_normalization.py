"""Variant spellings of a value give the same recorded spec as the canonical spelling."""

import pytest
import tomli_w

import fastar
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from fastar.runner.spec.document import set_key
from tests.runner.execution.support import SMALL_SPEC, override_spec

BASE_SPEC = override_spec(SMALL_SPEC, threshold={"parameter": "lam", "between": [0.03, 0.1]})


def dump_recorded_spec(spec, *settings):
    return tomli_w.dumps(RunPlan(load_spec(spec, settings)).document)


def make_spec_with_key(key, value):
    spec = {name: dict(table) for name, table in BASE_SPEC.items()}
    set_key(spec, key, value)
    return spec


@pytest.mark.parametrize(
    ("key", "variant", "canonical"),
    [
        ("model.rule", " AR", "ar"),
        ("model.signal", "Average\u00a0", "average"),
        ("theory.method", "Monte Carlo", "monte-carlo"),
        ("simulation.inputs", "ｂｉｎａｒｙ", "binary"),
        ("threshold.parameter", "LAM ", "lam"),
        ("seed", "9223372036854775807", 2**63 - 1),
        ("simulation.N", " 1E3", 1000),
        ("start.R0", "−.1", -0.1),
        ("start.random", " False", False),
        ("start.random", 1, True),
        ("start.Q0", [["2", 0], ["0", " 1."]], [[2, 0], [0, 1]]),
        ("alpha.at", ["10", 1], [10, 1]),
        ("sweep.model.rule", ["Ar"], ["ar"]),
        ("sweep.simulation.inputs", ["Binary", "GAUSSIAN"], ["binary", "gaussian"]),
        ("sweep.model.L", {"from": "1", "to": "4", "count": "3", "log": "TRUE"}, [1, 2, 4]),
    ],
)
def test_value_is_normalized(key, variant, canonical):
    assert dump_recorded_spec(make_spec_with_key(key, variant)) == dump_recorded_spec(
        make_spec_with_key(key, canonical)
    )


@pytest.mark.parametrize(
    ("key", "variant", "canonical"),
    [
        ("model.lam", ".2", 0.2),
        ("seed", "007", 7),
        ("start.random", "True", True),
        ("start.Q0", "[[2., 0], [0, .5]]", [[2, 0], [0, 0.5]]),
        ("sweep.model.signal", "[Average, any-error ]", ["average", "any-error"]),
        ("sweep.model.L", "{from=1, to=4, count=3, log=True}", [1, 2, 4]),
    ],
)
def test_command_line_setting_is_normalized(key, variant, canonical):
    assert dump_recorded_spec(BASE_SPEC, f"{key}={variant}") == dump_recorded_spec(
        make_spec_with_key(key, canonical)
    )


def test_choices_that_differ_only_in_case_require_exact_match():
    parameters = {"order": fastar.Parameter(choices=("ab", "AB"))}
    rule = fastar.Rule(lambda x, y, p, f: 0, error=lambda x, y, p: 0, parameters=parameters)
    assert (
        load_spec({"model": {"rule": rule, "order": "AB "}}).get_table("model", {})["order"] == "AB"
    )
    with pytest.raises(fastar.SpecError, match=r"model\.order: 'Ab' could mean 'ab' or 'AB'"):
        load_spec({"model": {"rule": rule, "order": "Ab"}})
