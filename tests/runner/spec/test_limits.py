"""A spec that exceeds a size limit is rejected before any work proportional to its size."""

import tomllib

import numpy as np
import pytest

from fastar import SpecError
from fastar.runner.execution import plan
from fastar.runner.spec import load_spec
from fastar.runner.spec.limits import MAX_FILE_LENGTH
from tests.plots.support import make_range
from tests.runner.execution.support import SMALL_SPEC, override_spec


@pytest.mark.parametrize(
    ("value", "quantity"),
    [
        ("[" * 17 + "]" * 17, "levels of nesting"),
        ("[" * 100_000 + "]" * 100_000, "levels of nesting"),
        ("{" + "a." * 20_000 + "a = 1}", "levels of nesting"),
        ("[" + "1" * 300 + "]", "digits"),
        ("[" + "1" * 100_000 + "]", "digits"),
        ("{" + ", ".join(f"a{i} = 1" for i in range(2000)) + "}", "keys and tables"),
        ('"' + "a" * 200_000 + '"', "characters"),
    ],
    ids=range(7),
)
def test_oversized_toml_is_rejected(value, quantity, tmp_path):
    (tmp_path / "spec.toml").write_text(f"seed = {value}")
    with pytest.raises(SpecError, match=f"too many {quantity}"):
        load_spec(tmp_path / "spec.toml")
    with pytest.raises(SpecError, match=f"too many {quantity}"):
        load_spec(SMALL_SPEC, [f"seed={value}"])


def test_an_oversized_file_never_reaches_the_parser(tmp_path, monkeypatch):
    monkeypatch.delattr(tomllib, "loads")
    (tmp_path / "spec.toml").write_text("#" * (MAX_FILE_LENGTH + 1))
    with pytest.raises(SpecError, match="too many characters; the limit is 30,000,000"):
        load_spec(tmp_path / "spec.toml")


def make_cyclic_table():
    table = {}
    table["Q0"] = [table]
    return table


@pytest.mark.parametrize(
    ("value", "quantity"),
    [
        (make_cyclic_table(), "levels of nesting"),
        ([[[0.0] * 10**4] * 10**4] * 10**4, "values"),
        (range(10**30), "values in one list"),
        (np.broadcast_to(1.0, (10**6, 10**6)), "values"),
        ([10**100_000], "digits"),
        ([[0.0] * 1000] * 1000, "rows or columns"),
    ],
    ids=range(6),
)
def test_oversized_dict_is_rejected(value, quantity):
    with pytest.raises(SpecError, match=rf"start\.Q0: has too many {quantity}; the limit is"):
        load_spec(override_spec(SMALL_SPEC, start={"Q0": value}))


@pytest.mark.parametrize(
    ("tables", "sweep", "message"),
    [
        (
            {"alpha": {"per_decade": 1e4}},
            {"alpha.end": make_range(10, 1e6, 1000)},
            "grids of .alpha.",
        ),
        ({"alpha": {"end": 1e5, "step": 1}}, {"seed": range(2000)}, "values at each of 2,000"),
        ({}, {"simulation.replicas": make_range(9e6, 1e7, 1000)}, "at each of 1,000 points"),
        ({"flow_field": {}}, {"flow_field.points": range(2, 1000)}, "grids of .flow_field."),
        (
            {"simulation": {"save_weights": True, "replicas": 1e4}},
            {"simulation.N": make_range(1e6, 2e6, 1000)},
            "the limit is 10 TB",
        ),
        (
            {"alpha": {"end": 1e10}, "simulation": {"N": 1000, "replicas": 100}},
            {"model.K": range(1, 65), "seed": range(1000)},
            "the limit is 10 TB",
        ),
    ],
)
def test_oversized_sweep_is_rejected_before_points_are_built(tables, sweep, message, monkeypatch):
    calls, build = [], plan.build_problem
    monkeypatch.setattr(plan, "build_problem", lambda *args: calls.append(args) or build(*args))
    with pytest.raises(SpecError, match=message):
        plan.RunPlan(load_spec(SMALL_SPEC | tables | {"sweep": sweep}))
    assert len(calls) < 10
