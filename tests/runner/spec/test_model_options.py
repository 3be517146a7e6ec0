"""Validation, sweeps and schedules of variables, list parameters, the sphere and [data]."""

from dataclasses import replace

import numpy as np
import pytest

import fastar
from fastar import Observable, Parameter, Variable
from fastar.rules.names import RESERVED_DATASET_NAMES
from fastar.rules.sgd import sgd
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from fastar.runner.spec.tables import GROUPS
from tests.support import AR, ENSEMBLE, SGD

SPEC = {"model": SGD, "start": {"R0": 0.1}, "alpha": {"at": [2]}, "theory": {}}


def override_tables(**tables):
    return SPEC | {name: SPEC.get(name, {}) | keys for name, keys in tables.items()}


def make_step_schedule(*values, **overrides):
    return {"at": list(range(len(values))), "values": list(values)} | overrides


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"v_teacher": [1, 2, 3]}}, r"model\.v_teacher: .* 2 \(one for each teacher\)"),
        ({"model": {"v_teacher": [[1, 2]]}}, r"model\.v_teacher: .* not a list of lists"),
        ({"model": {"v_teacher": []}}, r"model\.v_teacher: must be a list of numbers"),
        ({"model": {"v_teacher": [1] * 5000}}, r"model\.v_teacher: .* limit is 4096"),
        ({"model": {"eta2": -1}}, r"model\.eta2: must be at least 0"),
        ({"model": {"v": 1}}, r"model\.v: .* belongs in \[start\]"),
        ({"start": {"v": [1]}}, r"start\.v: .* 2 \(one for each student\), not of 1"),
        ({"start": {"v": [1, float("nan")]}}, r"start\.v: must be a number"),
        ({"start": {"w": 1}}, r"start\.w: is not a known key"),
        ({"model": {"sphere": "maybe"}}, r"model\.sphere: must be true or false"),
        (
            {"model": {"sphere": True}, "start": {"Q0": [[1, 0], [0, 0]], "R0": 0}},
            r"start\.Q0: student 1 has zero length",
        ),
        ({"data": {"variances": [1, -1]}}, r"data\.variances: must be at least 0"),
        ({"data": {"spectrum": [1, -1]}}, r"data\.spectrum: must be at least 0"),
        ({"data": {"spikes": [1, -1]}}, r"data\.spikes: must be at least 0"),
        ({"data": {"drift": -1}}, r"data\.drift: must be at least 0"),
        ({"data": {"shares": [1, 0]}}, r"data\.shares: must be above 0"),
        ({"data": {"weights": [0, 0]}}, r"data\.weights: cannot all be 0"),
        ({"data": {"teacher_shares": [0, 0]}}, r"data\.teacher_shares: cannot all be 0"),
        ({"data": {"spikes": [1, 2, 3]}}, r"data\.spikes: .* list of 2"),
        ({"data": {"means": [[1, 0], [1]]}}, r"data\.means\[1\]: .* list of 2"),
        ({"data": {"weights": [1, 1], "variances": [1, 2, 3]}}, r"data\.variances: lists 3 clu"),
        ({"data": {"spectrum": [1, 2], "shares": [1, 2, 3]}}, r"data\.shares: lists 3 blocks"),
        ({"data": {"spectrum": [1, 2], "variances": [[1, 2, 3]]}}, r"data\.variances: lists 3 b"),
        ({"data": {"variances": [[1, 2], [1, 2, 3]]}}, r"data\.variances\[1\]: .* list of 2"),
        ({"data": {"weights": [1] * 257}}, r"data\.weights: .* limit is 256"),
        ({"data": {"spectrum": {"from": 1, "to": 2, "count": 501}}}, r"spectrum: .* limit is 500"),
        ({"data": {"spectrum": {"from": 1, "to": 2}}}, r"data\.spectrum\.count: is required"),
        ({"data": {"mean": 1}}, r"data\.mean: .* 'means'"),
        ({"model": {"drift": 1}}, r"model\.drift: .* belongs in \[data\]"),
        (
            {"schedule": {"data.drift": make_step_schedule(0, -1)}},
            r'drift"\.values: must be at least 0',
        ),
        (
            {"schedule": {"data.drift": make_step_schedule(0, 1, 2, at=[0, 2, 1])}},
            r'drift"\.at: must rise',
        ),
        (
            {"schedule": {"data.weights": make_step_schedule([1, 1], [1])}},
            r'weights"\.values: .* same length',
        ),
        (
            {"schedule": {"data.weights": make_step_schedule([1, 1], [0, 0])}},
            r'weights"\.values: .* all be 0',
        ),
        (
            {"schedule": {"data.spikes": make_step_schedule(0, 1)}},
            r'spikes": only these can be scheduled',
        ),
        (
            {"schedule": {"model.v_teacher": make_step_schedule(1, [1, 2, 3])}},
            r"model\.v_teacher: .* list of 2",
        ),
        (
            {
                "data": {"variances": [1, 2, 3]},
                "schedule": {"data.weights": make_step_schedule([1, 1], [1, 2])},
            },
            r"data\.variances: lists 3 clusters, but data\.weights lists 2",
        ),
        ({"sweep": {"data.variances": [1, 2, -1]}}, r"data\.variances: must be at least 0"),
        ({"sweep": {"start.v": [[1, 2], [1, 2, 3]]}}, r"start\.v: .* not of 3 \(at start\.v"),
        ({"start": {"v": [1, 2]}, "sweep": {"model.K": [2, 3]}}, r"start\.v: .*at model\.K = 3"),
    ],
)
def test_invalid_value_is_rejected_with_its_key(tables, message):
    with pytest.raises(fastar.SpecError, match=message):
        RunPlan(load_spec(override_tables(**tables)))


@pytest.mark.parametrize(
    ("tables", "key"),
    [
        ({"data": {"drift": 0, "spikes": 1}}, "spikes"),
        ({"data": {"weights": [1, 1]}}, "weights"),
        ({"schedule": {"data.drift": make_step_schedule(0, 1)}}, "drift"),
    ],
)
def test_ensemble_rejects_data_table(tables, key):
    with pytest.raises(fastar.SpecError, match=rf"data\.{key}: needs committee teachers"):
        RunPlan(load_spec(SPEC | {"model": ENSEMBLE} | tables))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: {"variables": {"rho": Variable(1)}}, "variable cannot be called 'rho': a result"),
        (lambda: {"variables": {"eta": Variable(1)}}, "'eta': that is a parameter"),
        (lambda: {"variables": {"Q0": Variable(1)}}, r"'Q0': \[start\] has that key"),
        (lambda: {"variables": {"a b": Variable(1)}}, "'a b' is not a Python name"),
        (lambda: {"variables": {"v": 1.0}}, "'v' must be a Variable"),
        (lambda: {"variables": {"v": Variable(1, size="N")}}, "`size` must be 'K', 'M' or a count"),
        (lambda: {"variables": {"v": Variable(1, size=0)}}, "count from 1 to 4096, not 0"),
        (lambda: {"variables": {"v": Variable(float("inf"))}}, "starts at a finite number"),
        (lambda: {"observables": {"eps_g": sgd.error}}, "observable cannot be called 'eps_g'"),
        (lambda: {"observables": {"v": sgd.error}}, "'v': that is a variable"),
        (lambda: {"observables": dict.fromkeys(("a", "a_err"), sgd.error)}, "called 'a_err'"),
        (lambda: {"observables": {"a": Observable(1.0)}}, "`function` must be a function"),
        (lambda: {"parameters": {"a": Parameter(1, size=2, integer=True)}}, "holds real numbers"),
        (lambda: {"normals": "L"}, "`normals` must be 'K', 'M' or a count"),
    ],
)
def test_invalid_declaration_is_rejected(declare, message):
    with pytest.raises(fastar.RuleError, match=message):
        replace(sgd, **declare())


def test_all_dataset_and_axis_names_are_reserved():
    options = {
        "simulation": {"N": 100, "test_patterns": 10, "save_weights": True},
        "threshold": {"parameter": "lam", "between": [0.01, 0.2]},
        "optimum": {"parameter": "lam", "between": [0.01, 0.2], "alpha": 10, "pieces": 2},
    }
    curves = {"theory": {}, "simulation": options["simulation"]}
    specs = [
        SPEC | {"model": AR} | {group: options.get(group, {}) for group in GROUPS},
        SPEC | {"model": AR, "data": {"spectrum": [1, 2]}} | curves,
        SPEC | {"model": ENSEMBLE} | curves,
    ]
    layouts = [layout for spec in specs for layout in RunPlan(load_spec(spec)).layouts]
    names = {name for layout in layouts for name in (*layout.fields, *layout.axes)}
    assert {"Q_block", "vertex", "R_J", "input"} <= names
    assert not {name for name in names if name[0] != "_"} - RESERVED_DATASET_NAMES


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("data.drift", [0, 0.1]),
        ("data.spikes", [1, [0, 2]]),
        ("data.variances", [[1, 2], [1, 2, 3]]),
        ("data.spectrum", [2, [1, 2], {"from": 1, "to": 0.01, "count": 3, "log": True}]),
        ("model.v_teacher", [2, [1, -1]]),
        ("model.sphere", [False, True]),
        ("start.v", [0.5, [1, -1]]),
    ],
)
def test_sweep_point_equals_single_run(key, values, tmp_path):
    table, name = key.split(".")
    simulation = {"N": 50, "replicas": 2, "method": "overlaps"}
    spec = override_tables(model={"eta2": 0.3}, simulation=simulation)
    swept = fastar.run(spec | {"sweep": {key: values}}, tmp_path / "swept.h5")
    for group in ("theory", "simulation"):
        assert len(np.unique(swept[group]["eps_g"])) == swept[group]["eps_g"].size
    for index, value in enumerate(values):
        single = fastar.run(spec | {table: spec.get(table, {}) | {name: value}})
        for group in ("theory", "simulation"):
            for dataset in ("eps_g", "Q", "v"):
                np.testing.assert_array_equal(swept[group][dataset][index], single[group][dataset])


@pytest.mark.parametrize(
    ("key", "values", "data"),
    [
        ("data.drift", [0, 0.3], {}),
        ("data.weights", [[1, 0], [1, 3]], {"variances": [1, 4]}),
        ("model.v_teacher", [1, [2, -1]], {}),
    ],
)
def test_step_schedule_equals_consecutive_runs(key, values, data):
    table, name = key.split(".")

    def run_constant(value, start):
        spec = override_tables(data=data, start=start, alpha={"at": [1]})
        return fastar.run(spec | {table: spec[table] | {name: value}})["theory"]

    first = run_constant(values[0], {})
    second = run_constant(values[1], {"Q0": first["Q"][0].values, "R0": first["R"][0].values})
    scheduled = fastar.run(override_tables(data=data, schedule={key: make_step_schedule(*values)}))[
        "theory"
    ]
    for dataset in ("eps_g", "Q", "R"):
        np.testing.assert_allclose(scheduled[dataset], second[dataset], rtol=1e-6)
