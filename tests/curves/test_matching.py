"""Replicas whose units specialise in different orders."""

import csv
import io
from importlib import import_module
from itertools import permutations

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import fastar
from fastar import plots
from fastar.curves import matched_overlaps, replicas, summary
from fastar.curves.symmetry import PER_TEACHER_KEYS, SYMMETRIC_RULES, assign_students
from fastar.curves.tables import make_tables
from fastar.rules.loading import BUILT_IN_NAMES
from fastar.runner.storage.export import write_csv
from tests.plots.support import draw_on_new_axes, get_data_lines, get_legend_labels, get_notes
from tests.support import SGD

EYE, SWAP = np.eye(2), np.eye(2)[::-1]
USER_RULE = "rules.py:own"


def make_result(finals, rule="sgd", T=None, theory=None, errors=0.0):
    """Return replicas that go from ρ = 0.1 I and ε_g = 0.5 to `finals` and `errors`."""

    def make_group(finals, errors):
        count, K, M = np.shape(finals)
        rho = np.stack(np.broadcast_arrays(0.1 * np.eye(K, M), finals), axis=1)
        fields = {
            "rho": (("replica", "alpha", "student", "teacher"), rho),
            "Q": (("replica", "alpha", "student", "student2"), np.ones((count, 2, K, K))),
            "T": (("teacher", "teacher2"), np.eye(M) if T is None else T),
            "eps_g": (("replica", "alpha"), np.c_[np.full(count, 0.5), errors + np.zeros(count)]),
            "status": ("replica", ["ok"] * count),
        }
        return xr.Dataset(fields, {"alpha": [0, 100]})

    groups = {"/": xr.Dataset(attrs={"spec": f"model.rule = '{rule}'"})}
    if theory is not None:
        groups["theory"] = make_group([theory], 0.0).isel(replica=0)
    return xr.DataTree.from_dict(groups | {"simulation": make_group(finals, errors)})


def test_order_parameter_panel_matches_units_of_replicas():
    spec = {"model": SGD | {"eta": 1}, "start": {"random": True}, "alpha": {"end": 600}}
    result = fastar.run(spec | {"simulation": {"N": 50, "replicas": 16}}, threads=1)
    ax = draw_on_new_axes(plots.draw_order_parameters, result)
    assert_allclose([line.get_ydata()[-1] for line in get_data_lines(ax)], EYE.ravel(), atol=1e-3)
    swapped = (result["simulation"].rho[:, -1, 0, 1] > 0.5).sum().item()
    assert get_notes(ax) == [f"units renumbered in {swapped} of 16 replicas"]


@pytest.mark.parametrize(
    "pattern",
    [
        np.eye(3),
        [[1, 0, 0], [0, 0.7, 0.7], [0, 0.7, 0.7]],
        [[1, 0], [0, 1], [0.6, 0]],
        [[1], [0.6], [-1]],
        [[0.9, 0.3]],
        [[1, 0, 0], [0, 0.7, 0.7]],
    ],
)
def test_matched_mean_is_invariant_under_unit_permutations(pattern, monkeypatch):
    monkeypatch.setattr(replicas, "BATCH_VALUES", 100)
    rows, columns = (list(permutations(range(size))) for size in np.shape(pattern))
    finals = [np.array(pattern)[np.ix_(k, m)] for k in rows for m in columns]
    matched = matched_overlaps(make_result(finals))
    assert_allclose(matched.mean[-1], pattern, atol=1e-12)
    assert matched.spread[-1].values.max() < 1e-12


@pytest.mark.parametrize("T", [[[1, 0], [0, 4]], [[1, 0.95], [0.95, 1]]])
def test_matching_handles_unequal_and_correlated_teachers(T):
    perfect = T / np.sqrt(np.diag(T))[:, None]
    assert_allclose(matched_overlaps(make_result([perfect, perfect[::-1]], T=T)).mean[-1], perfect)


def test_teachers_of_different_lengths_are_not_permuted():
    matched = matched_overlaps(make_result([[[1, 0]], [[0, 2]]], T=np.diag([1, 4])))
    assert_allclose(matched.mean[-1], [[0.5, 1]])


def test_matching_keeps_initial_overlaps_and_uses_the_order_of_the_theory():
    assert_allclose(matched_overlaps(make_result([EYE, SWAP])).mean, [0.1 * EYE, EYE])
    assert_allclose(matched_overlaps(make_result([EYE, SWAP], theory=SWAP)).mean[-1], SWAP)
    assert_allclose(matched_overlaps(make_result([SWAP, SWAP])).mean[-1], SWAP)


@pytest.mark.parametrize("rule", ["ar", USER_RULE])
def test_differences_below_the_cosine_tolerance_are_not_permuted(rule):
    finals = np.random.default_rng(0).normal(0.4, 0.03, (40, 2, 2))
    assert_allclose(matched_overlaps(make_result(finals, rule)).mean[-1], finals.mean(axis=0))


def test_user_rule_averages_the_majority_order_without_permuting():
    fast_and_slow = np.diag([1, 0.6])
    result = make_result([fast_and_slow, fast_and_slow @ SWAP, fast_and_slow], USER_RULE)
    assert_allclose(matched_overlaps(result).mean[-1], fast_and_slow)
    ax = draw_on_new_axes(plots.draw_order_parameters, result)
    assert get_notes(ax) == ["only the 2 of 3 replicas that ended alike"]
    halfway = [[[0.1, 0.72, 0.68]], [[0.1, 0.68, 0.72]]]
    assert_allclose(matched_overlaps(make_result(halfway, USER_RULE)).mean[-1], [[0.1, 0.7, 0.7]])


def test_signs_flip_only_in_replicas_whose_error_decreased():
    finals = [[[1.0]], [[-1.0]], [[-1.0]]]
    assert matched_overlaps(make_result(finals, USER_RULE)).mean[-1] == 1
    assert matched_overlaps(make_result(finals, USER_RULE, theory=[[-1.0]])).mean[-1] == -1
    assert (
        matched_overlaps(make_result(finals, USER_RULE, errors=np.array([0, 1, 1]))).renumbered == 0
    )


def add_variable(result, name, finals, axis="student", spec=""):
    """Return `result` with the variable `name` on `axis`, going from 1 to `finals`, and `spec`."""
    values = np.stack(np.broadcast_arrays(1.0, finals), axis=1)
    group = result["simulation"].to_dataset().assign({name: (("replica", "alpha", axis), values)})
    root = xr.Dataset(attrs={"spec": f"{result.attrs['spec']}\n{spec}"})
    return xr.DataTree.from_dict({"/": root, "simulation": group.assign_attrs(swept="")})


def test_variables_are_permuted_with_their_units():
    result = add_variable(make_result([EYE, SWAP, SWAP]), "v", [[2, 3], [3, 2], [3, 2]])
    result = add_variable(result, "hint", [[5, 7]] * 3, "teacher")
    assert_allclose(matched_overlaps(result, "v").mean, [[1, 1], [2, 3]])
    assert_allclose(matched_overlaps(result, "hint").mean[-1], [5, 7])
    ax = draw_on_new_axes(plots.draw_quantity, result, name="v")
    assert [line.get_ydata()[-1] for line in get_data_lines(ax)] == [2, 3]
    assert get_legend_labels(ax) == ["v[0]", "v[1]"] and get_notes(ax) == [
        "units renumbered in 2 of 3 replicas"
    ]
    assert "  v = 2, 3" in summary(result)


@pytest.mark.parametrize("rule", ["sgd", USER_RULE])
def test_only_odd_variables_flip_with_their_student(rule):
    result = add_variable(make_result([[[1.0]], [[-1.0]]], rule), "v", [[2], [-2]])
    result = add_variable(result, "rate", [[3], [3]])
    assert [matched_overlaps(result, name).mean[-1] for name in ("rho", "v", "rate")] == [1, 2, 3]


def test_units_with_different_settings_are_not_permuted():
    def match_with_spec(finals, spec):
        return matched_overlaps(
            add_variable(make_result(finals), "v", 1 + 0 * np.array(finals)[..., 0], spec=spec)
        )

    opposite_choices = [[[1.0, 0]], [[0, 1.0]]]
    assert_allclose(
        match_with_spec(opposite_choices, "model.v_teacher = [1, 1]").mean[-1], [[1, 0]]
    )
    for spec in ("model.v_teacher = [1, 2]", "data.spikes = [0, 1]", "data.means = [[0, 1]]"):
        assert_allclose(match_with_spec(opposite_choices, spec).mean[-1], [[0.5, 0.5]])
    assert match_with_spec([EYE, SWAP, EYE], "start.v = [1, 2]").used == 2


def test_exported_means_have_matched_units():
    result, stream = add_variable(make_result([EYE, SWAP]), "v", [[2, 3], [5, 2]]), io.BytesIO()
    result["simulation"] = (
        result["simulation"].to_dataset().assign_coords(student=[0, 1], teacher=[0, 1])
    )
    write_csv(make_tables(result, ["simulation"], ["rho", "v"], [(100, 100)], mean=True), stream)
    (row,) = csv.DictReader(io.StringIO(stream.getvalue().decode()))
    columns = "rho_0_0", "rho_0_1", "v_0", "v_1", "v_err_0", "v_err_1", "matched"
    assert_allclose([float(row[name]) for name in columns], [1, 0, 2, 4, 0, 1, 2])


@pytest.mark.parametrize(("K", "M"), [(1, 1), (1, 3), (3, 1), (2, 2), (2, 4), (4, 3), (5, 5)])
def test_assignment_equals_the_brute_force_optimum(K, M):
    scores = np.random.default_rng(0).uniform(-1, 1, (200, K, M))
    # A teacher without a student takes the last row, which is zero.
    padded = np.pad(scores, [(0, 0), (0, 1), (0, 0)])
    candidates = np.array(list(permutations([*range(K), *[-1] * (M - K)], M)))
    totals = padded[:, candidates, np.arange(M)].sum(axis=2)
    np.testing.assert_array_equal(assign_students(scores), candidates[totals.argmax(axis=1)])


def test_matching_maximises_the_sum_and_not_the_largest_overlap():
    pattern = np.array([[0.6, 0.7], [0, 0.6]])
    result = make_result([pattern, pattern[::-1]], T=np.diag([1, 1.001]))
    assert_allclose(matched_overlaps(result).mean[-1], pattern)


def test_symmetry_tables_agree_with_the_built_in_rules():
    rules = {name: getattr(import_module(f"fastar.rules.{name}"), name) for name in BUILT_IN_NAMES}
    committees = {name: rule for name, rule in rules.items() if rule.teachers == "committee"}
    assert set(SYMMETRIC_RULES) == {name for name, rule in committees.items() if rule.symmetric}
    sized = {
        (f"{table}.{name}", declaration.size)
        for rule in committees.values()
        for table, declarations in (("model", rule.parameters), ("start", rule.variables))
        for name, declaration in declarations.items()
        if declaration.size
    }
    per_teacher = {(key, "M") for key in PER_TEACHER_KEYS if key.startswith("model.")}
    assert sized == per_teacher | {("start.v", "K")}
