"""Error messages for invalid specs, and the interpretation of valid ones."""

import math
import re

import numpy as np
import pytest

import fastar
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from tests.runner.execution.support import HEBB_SOURCE, SMALL_SPEC, override_spec

ENSEMBLE = {"rule": "ensemble", "teachers": 3, "R_B": 0.7, "eta": 0.1}
THRESHOLD = {"parameter": "lam", "between": [0.03, 0.1]}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"model": {"lamda": 0.1}}, "model.lamda: is not a known key. Did you mean 'lam'?"),
        ({"model": {"k": 2}}, "Did you mean 'K'?"),
        ({"model": {"N": 300}}, "model.N: is not a known key here; it belongs in [simulation]"),
        ({"model": {"seed": 1}}, "it belongs above the first table"),
        ({"simulations": {}}, "simulations: is not a known table. Did you mean [simulation]?"),
        ({"ode": {}}, "Did you mean [theory]?"),
        ({"ODEs": {"rtol": 1e-6}}, "Did you mean [theory]?"),
        ({"ode": True}, "Did you mean the table [theory]?"),
        ({"modle": {}}, "Did you mean [model]?"),
        ({"parameters": {"lam": 0.1}}, "Did you mean [model]?"),
        ({"initial-condition": {}}, "Did you mean [start]?"),
        ({"optimisation": {}}, "Did you mean [optimum]?"),
        ({"runs": {"N": 100, "replicas": 3}}, "Did you mean [simulation]?"),
        ({"foo": {"bar": 1}}, "foo: is not a known table; the choices are model, data"),
        ({"sweep": {"ode.rtol": [1e-6]}}, 'Did you mean "theory.rtol"?'),
        ({"model": {"rule": "arr"}}, "Did you mean 'ar'?"),
        ({"model": None}, "model.rule: is required"),
        ({"theory": True}, "theory: must be a table"),
        ({"model": {"lam": math.nan}}, "model.lam: must be a number, not nan"),
        ({"model": {"lam": math.inf}}, "model.lam: must be finite"),
        ({"model": {"lam": True}}, "model.lam: must be a number, not true"),
        ({"model": {"lam": "small"}}, "not the text 'small'"),
        ({"model": {"lam": "nan"}}, "model.lam: must be a number, not nan"),
        ({"model": {"lam": "0,1"}}, "could mark decimals, thousands or a list"),
        ({"model": {"lam": [0.1, 0.2]}}, "list them in [sweep]"),
        ({"model": {"lam": -1}}, "model.lam: must be at least 0, not -1"),
        ({"model": {"K": 2.5}}, "model.K: must be a whole number"),
        ({"model": {"K": 65}}, "model.K: must be at most 64"),
        ({"model": {"signal": "avg"}}, "Did you mean 'average'?"),
        ({"model": {"T": [1, [0, 1]]}}, "model.T: must be a number, a diagonal as in"),
        ({"model": {"T": [1, 2, 3]}}, "2 rows of 2, or its diagonal as a list of 2"),
        ({"model": {"T": []}}, "2 rows of 2, or its diagonal as a list of 2"),
        ({"model": {"T": [1, -1]}}, "model.T: no vectors have these overlaps"),
        ({"start": {"Q0": [[1, 0], [0]]}}, "start.Q0: must be a number, or a matrix of 2 rows"),
        ({"start": {"R0": 1.5}}, "start.R0: too large"),
        ({"start": {"random": "maybe"}}, "start.random: must be true or false"),
        ({"alpha": None}, "alpha: needs end"),
        ({"alpha": {"end": 10}}, "alpha: at cannot be combined with end"),
        ({"alpha": {"at": [1e31]}}, "alpha.at: must be at most 1e+30"),
        ({"theory": {"method": "montecarlo"}}, "Did you mean 'monte-carlo'?"),
        ({"simulation": {"N": 1}}, "simulation.N"),
        ({"simulation": {"N": 1e13}}, "simulation.N: must be at most"),
        ({"simulation": {"replicas": 1e8}}, "simulation.replicas: must be at most 10000000"),
        ({"simulation": {"N": 1e12, "save_weights": True}}, "of memory"),
        ({"seed": -1}, "seed: must be at least 0"),
        ({"title": "a\0b"}, "title: contains a null character"),
        ({"theory": None, "simulation": None}, "nothing to run"),
        ({"sweep": {"lam": [0.1]}}, 'Did you mean "model.lam"?'),
        ({"sweep": {"N": [100]}}, 'Did you mean "simulation.N"?'),
        ({"sweep": {"model.lamb": [0.1]}}, "Did you mean 'lam'?"),
        ({"sweep": {"model.lam": []}}, "must be a list of values, or a range"),
        ({"sweep": {"model.lam": [0.1, 0.1]}}, "has the value 0.1 twice"),
        ({"sweep": {"model.signal": ["average", "Average"]}}, "has the value 'average' twice"),
        ({"sweep": {"model.lam": [0.1, -1]}}, "model.lam: must be at least 0"),
        ({"sweep": {"model.lam": {"from": 0, "to": 1}}}, '"model.lam".count: is required'),
        ({"sweep": {"seed": {"from": 0, "to": 9, "count": 3, "log": True}}}, "must lie above 0"),
        ({"sweep": {"seed": range(1000), "model.L": range(1, 1000)}}, "the limit is 100,000"),
        ({"sweep": {"start.R0": [0.1, 2]}}, "(at start.R0 = 2)"),
        ({"simulation": None, "sweep": {"start.random": [True, False]}}, "has no effect"),
        ({"threshold": THRESHOLD | {"parameter": "signal"}}, "real-valued parameters"),
        ({"threshold": THRESHOLD | {"between": [-1, 1]}}, "between: lam must be at least 0"),
        ({"threshold": THRESHOLD | {"between": [1, 0]}}, "with low below high"),
    ],
)
def test_error_names_key_and_cause(tables, message):
    with pytest.raises(fastar.SpecError, match=re.escape(message)):
        RunPlan(load_spec(override_spec(SMALL_SPEC, **tables)))


def test_a_flat_list_is_a_diagonal():
    tables = {"model": {"M": 3, "T": [1, 2, 3]}, "start": {"Q0": [4, "5"], "R0": [0.1, 0.2]}}
    spec = load_spec(override_spec(SMALL_SPEC, **tables))
    assert spec.get_model({}).teachers.T.tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 3]]
    assert spec.get_start({}).Q.tolist() == [[4, 0], [0, 5]]
    assert spec.get_start({}).R.tolist() == [[0.1, 0, 0], [0, 0.2, 0]]


@pytest.mark.parametrize(
    ("values", "diagonals"), [([1, 2], [[1, 1], [2, 2]]), ([[1, 2], 3], [[1, 2], [3, 3]])]
)
def test_a_swept_flat_list_has_a_point_for_each_entry(values, diagonals):
    problems = RunPlan(load_spec(override_spec(SMALL_SPEC, sweep={"model.T": values}))).problems[
        "theory"
    ]
    assert [problem.model.teachers.T.diagonal().tolist() for problem in problems] == diagonals


def test_recorded_spec_omits_default_that_depends_on_varied_parameter(tmp_path):
    source = HEBB_SOURCE.replace("Parameter(1e30)", "Parameter(lambda keys: 1e3 * keys['eta'])")
    (tmp_path / "rule.py").write_text(source)
    spec = {"model": {"rule": f"{tmp_path}/rule.py:hebb"}, "alpha": {"end": 1}}
    assert RunPlan(load_spec(spec | {"theory": {}})).document["model"]["fuse"] == 1e3
    threshold = {"parameter": "eta", "between": [1, 2]}
    assert "fuse" not in RunPlan(load_spec(spec | {"threshold": threshold})).document["model"]


def test_all_errors_of_a_table_are_listed_with_missing_keys_last():
    with pytest.raises(fastar.SpecError) as raised:
        load_spec(SMALL_SPEC | {"simulation": {"n": 100, "replicas": 0}})
    keys = [line.partition(":")[0] for line in str(raised.value).splitlines()]
    assert keys == ["simulation.replicas", "simulation.n", "simulation.N"]


def test_counts_may_be_written_as_floats_and_infinity_as_text():
    model = ENSEMBLE | {"teachers": "inf", "kappa": math.inf}
    spec = load_spec(override_spec(SMALL_SPEC, simulation={"N": 1e6}) | {"model": model})
    assert repr(spec.get_table("simulation", {})["N"]) == "1000000"
    assert (
        spec.get_model({}).settings["teachers"] == spec.get_model({}).settings["kappa"] == math.inf
    )


def test_numpy_values_are_accepted_and_input_is_not_modified():
    document = override_spec(SMALL_SPEC, model={"K": np.int64(2), "T": np.eye(2)})
    document["sweep"] = {"model.lam": np.array([0.25, 0.5], np.float32)}
    spec = load_spec(document)
    assert spec.sweep[0].values == [0.25, 0.5]
    assert document["model"]["lam"] == 0.1 and "sweep" in document


def test_a_parameter_may_share_its_name_with_a_method_of_pydantic():
    parameters = {"copy": fastar.Parameter(1.0), "get_settings": fastar.Parameter(2.0)}
    rule = fastar.Rule(lambda x, y, p, f: 0, error=lambda x, y, p: 0, parameters=parameters)
    settings = load_spec({"model": {"rule": rule, "copy": 3}}).get_model({}).settings
    assert (settings["copy"], settings["get_settings"]) == (3, 2)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"end": 100, "per_decade": 1}, [0, 0.1, 1, 10, 100]),
        ({"end": 50, "first": 2, "per_decade": 1}, [0, 2, 20, 50]),
        ({"end": 0.01}, [0, 0.01]),
        ({"end": 0.45, "step": 0.1}, [0, 0.1, 0.2, 0.3, 0.4, 0.45]),
        ({"end": 2.1, "step": 0.7}, [0, 0.7, 1.4, 2.1]),
        ({"at": [10, 1, 10]}, [1, 10]),
    ],
)
def test_grid_values_are_rounded(table, expected):
    assert load_spec(SMALL_SPEC | {"alpha": table}).get_alpha_grid({}).tolist() == expected


def test_default_grid_contains_every_power_of_ten():
    alpha = load_spec(SMALL_SPEC | {"alpha": {"end": 1e12}}).get_alpha_grid({})
    assert alpha[1::20].tolist() == [float(f"1e{power}") for power in range(-1, 13)]


def test_too_many_outputs_are_rejected():
    with pytest.raises(fastar.SpecError, match=r"alpha\.step: gives 1e\+10 outputs"):
        RunPlan(load_spec(SMALL_SPEC | {"alpha": {"end": 1e10, "step": 1}}))


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("model.lam", {"from": 0.1, "to": 0.4, "count": 4}, [0.1, 0.2, 0.3, 0.4]),
        ("start.R0", {"from": -0.1, "to": 0.2, "count": 4}, [-0.1, 0, 0.1, 0.2]),
        ("simulation.N", {"from": 100, "to": 1e3, "count": 3, "log": True}, [100, 316, 1000]),
    ],
)
def test_range_values_have_the_type_of_their_key(key, values, expected):
    assert load_spec(override_spec(SMALL_SPEC, sweep={key: values})).sweep[0].values == expected


def test_varied_parameter_is_optional_only_without_other_groups():
    threshold_only = {"model": {"rule": "ar"}, "threshold": THRESHOLD}
    assert load_spec(threshold_only).get_model({}).settings["lam"] == 0.03
    with pytest.raises(fastar.SpecError, match=r"model\.lam: is required"):
        load_spec(threshold_only | {"fixed_points": {}})
