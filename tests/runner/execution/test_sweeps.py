"""A sweep gives labelled axes, and each point equals a separate run of its spec."""

import tomllib
from itertools import product

import numpy as np
import pytest
import xarray as xr

import fastar
from fastar import plots
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import load_spec
from tests.plots.support import draw_on_new_axes, get_legend_labels
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    invoke_cli,
    override_spec,
    write_spec,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # a failed point warns

ENSEMBLE = SMALL_SPEC | {"model": {"rule": "ensemble", "teachers": 3, "R_B": 0.7, "eta": 0.1}}


def assert_point_equals(swept, point, single):
    """Assert that the group `swept` has the values of `single` at `point`, padded with NaN."""
    selected = swept.to_dataset().sel(point, drop=True)
    single = single.to_dataset()
    xr.testing.assert_equal(selected[list(single)].sel(single.coords.indexes), single)
    for name, values in selected.data_vars.items():
        if values.dtype.kind == "f":
            assert values.count() == (single[name].count() if name in single else 0)


@pytest.mark.parametrize(
    ("key", "axis", "values"),
    [
        ("model.lam", "lam", [0.2, 0.05, 0.1]),
        ("seed", "seed", [4, 5]),
        ("model.K", "K", [1, 2]),
        ("model.T", "model_T", [1, 2]),
        ("simulation.replicas", "replicas", [5, 2]),
        ("simulation.end", "end", [0.5, 5, 100]),
        ("simulation.test_patterns", "test_patterns", [0, 100]),
        ("simulation.method", "simulation_method", ["overlaps", "weights"]),
        ("simulation.save_weights", "save_weights", [True, False]),
    ],
)
def test_point_equals_a_separate_run(tmp_path, key, axis, values):
    swept = fastar.run(override_spec(SMALL_SPEC, sweep={key: values}), tmp_path / "swept.h5")
    table, _, name = key.rpartition(".")
    for value in values:
        single = fastar.run(
            override_spec(SMALL_SPEC, **({table: {name: value}} if table else {name: value}))
        )
        for group, node in swept.children.items():
            point = {axis: value} if group == "simulation" or table != "simulation" else {}
            shared = node.to_dataset()[list(single[group].data_vars)]
            assert_point_equals(xr.DataTree(shared), point, single[group])


JOINT_SWEEP = {
    "model.K,model.M , start.Q0": [[1, 1, 2], [2, 1, 1], [2, 2, [[1, 0.5], [0.5, 1]]]],
    "simulation.replicas, simulation.N, model.lam": [[5, 40, 0.1], [2, 80, 0.2]],
}


def test_jointly_swept_keys_share_one_axis(tmp_path):
    spec = override_spec(SMALL_SPEC, sweep=JOINT_SWEEP)
    swept = fastar.run(spec, tmp_path / "swept.h5")
    assert swept["simulation"].status.dims == ("K", "replicas", "replica")
    assert swept["theory"].M.values.tolist() == [1, 1, 2]
    assert swept.sel(replicas=2)["theory"].lam == 0.2
    for (i, (K, M, Q0)), (j, (replicas, N, lam)) in product(*map(enumerate, JOINT_SWEEP.values())):
        model, simulation = {"K": K, "M": M, "lam": lam}, {"replicas": replicas, "N": N}
        single = fastar.run(
            override_spec(SMALL_SPEC, model=model, start={"Q0": Q0}, simulation=simulation)
        )
        for name, group in swept.isel(K=i, replicas=j).children.items():
            assert_point_equals(
                xr.DataTree(group.to_dataset().reset_coords(drop=True)), {}, single[name]
            )
    rerun = fastar.run(tomllib.loads(swept.attrs["spec"]))
    assert all(rerun[name].identical(swept[name]) for name in swept.children)
    other = override_spec(spec, sweep={next(iter(JOINT_SWEEP)): [[1, 1, 2], [2, 1, 1], [2, 3, 1]]})
    with pytest.raises(fastar.FastarError, match=r"model.M is \[1, 1, 2\] there"):
        fastar.run(other, tmp_path / "swept.h5")


def test_commands_show_jointly_swept_keys(tmp_path):
    write_spec(
        tmp_path, override_spec(SMALL_SPEC, sweep={"model.K, model.M": [[1, 1], [2, 1], [2, 2]]})
    )
    invoke_cli(tmp_path, "run", "spec.toml")
    assert "simulation, K = 2, M = 1" in invoke_cli(tmp_path, "info", "spec.h5").output
    table = invoke_cli(tmp_path, "export", "spec.h5", "--mean", "--alpha", "1").stdout.splitlines()
    assert [row[: row.index(",1.0,")][-3:] for row in table[1:]] == ["1,1", "2,1", "2,2"] * 2
    assert table[0].startswith("group,K,M,alpha,")
    (ax,) = plots.make_figure(result := fastar.load(tmp_path / "spec.h5")).axes
    assert get_legend_labels(ax)[:2] == ["K = 1, M = 1", "K = 2, M = 1"]
    ticks = draw_on_new_axes(plots.draw_final_error, result).get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["1, 1", "2, 1", "2, 2"]


def test_setting_one_jointly_swept_key_leaves_the_others_swept():
    def get_recorded_sweep(*settings):
        spec = override_spec(SMALL_SPEC, sweep={"model.K, model.M, seed": [[1, 2, 5], [3, 4, 6]]})
        return RunPlan(load_spec(spec, settings)).document["sweep"]

    assert get_recorded_sweep("model.M=2") == {"model.K, seed": [[1, 5], [3, 6]]}
    assert get_recorded_sweep("model.M=2", "seed=1") == {"model.K": [1, 3]}
    assert list(get_recorded_sweep("sweep.model.K,model.M,seed=[[1,1,1]]").values()) == [
        [[1, 1, 1]]
    ]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"model.K, model.M": [2, 3]}, "2 is no such row"),
        ({"model.K, model.M": [[2, 2], [3]]}, "each of its 2 keys"),
        ({"model.K, model.M": {"from": 1, "to": 2, "count": 2}}, "list of rows"),
        ({"model.K, M": [[2, 2]]}, 'Did you mean "model.M"'),
        ({"model.K, model.M": [[2, 2], [2.0, 2]]}, r"has the value \[2, 2\] twice"),
        ({"model.K, model.M": [[2, 2]], "model.M": [1]}, "model.M is swept twice"),
        ({"model.K, model.M": [[2, 2], [2, 0]]}, "model.M"),
    ],
)
def test_invalid_joint_sweep_is_refused(sweep, message):
    with pytest.raises(fastar.SpecError, match=message):
        load_spec(override_spec(SMALL_SPEC, sweep=sweep))


def test_missing_values_are_fill_values():
    sweep = {"simulation.replicas": [1, 2], "simulation.end": [1, 10]}
    short = fastar.run(override_spec(SMALL_SPEC, sweep=sweep))["simulation"].sel(replicas=1, end=1)
    assert short["status"].values.tolist() == ["ok", ""]
    assert short["patterns"].values.tolist() == [0, 39, -1]
    assert np.isnan(short["eps_g"]).values.tolist() == [[False, False, True], [True] * 3]


def test_theory_is_solved_once_for_points_that_differ_only_in_the_simulation():
    sweep = {"simulation.N": [40, 80], "model.lam": [0.1, 0.2, 0.3], "start.random": [False, True]}
    plan = RunPlan(load_spec(override_spec(SMALL_SPEC, sweep=sweep)))
    assert {group: len(problems) for group, problems in plan.problems.items()} == {
        "theory": 3,
        "simulation": 12,
    }


def test_swept_matrices_are_labelled_by_index():
    matrices = [[[2.0, 0.5], [0.5, 1.0]], 3.0]
    theory = fastar.run(override_spec(SMALL_SPEC, sweep={"start.Q0": matrices}))["theory"]
    assert theory["Q0"].values.tolist() == [0, 1]
    assert theory["Q0"].attrs == {"key": "start.Q0", "values": str(matrices)}
    np.testing.assert_allclose(theory["Q"].sel(Q0=0, alpha=0), matrices[0])


def test_rule_can_be_swept(tmp_path):
    (tmp_path / "rules.py").write_text(HEBB_SOURCE)
    rules = ["sgd", f"{tmp_path}/rules.py:hebb"]
    spec = override_spec(SMALL_SPEC, theory=None, sweep={"model.rule": rules}) | {
        "model": {"eta": 0.5}
    }
    swept = fastar.run(spec, tmp_path / "swept.h5")
    for rule in rules:
        single = fastar.run(override_spec(spec, sweep=None, model={"rule": rule}))
        assert_point_equals(swept["simulation"], {"rule": rule}, single["simulation"])
    xr.testing.assert_equal(fastar.run(tomllib.loads(swept.attrs["spec"])), swept)


@pytest.mark.parametrize(
    ("spec", "default_key", "dependent_key"),
    [
        (override_spec(ENSEMBLE, sweep={"model.R_B": [0.5, 0.7]}), "kappa", "q"),
        (override_spec(SMALL_SPEC, sweep={"model.K": [1, 2]}), "teacher_scale", "student_scale"),
    ],
)
def test_recorded_spec_includes_defaults_and_reproduces_the_result(
    spec, default_key, dependent_key
):
    result = fastar.run(spec)
    recorded = tomllib.loads(result.attrs["spec"])
    assert default_key in recorded["model"] and dependent_key not in recorded["model"]
    assert recorded["theory"]["rtol"] == 1e-8
    rerun = fastar.run(recorded)
    xr.testing.assert_equal(rerun, result)
    assert rerun.attrs["spec"] == result.attrs["spec"]


def test_flow_needs_only_the_model_and_is_the_slope_of_the_theory():
    Q, R, step = np.eye(2), 0.1 * np.eye(2), 1e-4
    dQ, dR = fastar.flow({"model": SMALL_SPEC["model"]})(Q, R)
    theory = fastar.run(override_spec(SMALL_SPEC, alpha={"at": [step]}, simulation=None))["theory"]
    np.testing.assert_allclose((theory["Q"][0] - Q) / step, dQ, atol=1e-4)
    np.testing.assert_allclose((theory["R"][0] - R) / step, dR, atol=1e-4)
    with pytest.raises(fastar.SpecError, match=r"model\.lam is swept"):
        fastar.flow(override_spec(SMALL_SPEC, sweep={"model.lam": [0.1, 0.2]}))
