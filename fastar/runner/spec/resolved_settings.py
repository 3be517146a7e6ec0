"""A spec with its defaults resolved: as a result records it, and for comparing sweep points."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fastar.problem import Problem
from fastar.runner.spec.document import Document
from fastar.runner.spec.parameter_refs import find_dependent_defaults
from fastar.runner.spec.problems import build_group_start
from fastar.runner.spec.spec import Spec
from fastar.runner.spec.sweep import (
    SweepPoint,
    count_points,
    get_point,
    select_lines,
    serialize_axes,
)
from fastar.runner.spec.tables import SEARCH_GROUPS, build_model_schema

if TYPE_CHECKING:
    from fastar.analysis import FixedPoints
    from fastar.analysis.optimum import Optimum
    from fastar.engines.flow import Theory


def build_recorded_spec(spec: Spec, problems: Mapping[str, Sequence[Problem]]) -> Document:
    """Return a document equivalent to `spec`, with every default that all points share.

    `problems` holds each group's problems in point order. A default that depends on a swept,
    scheduled or searched key is omitted, so that a rerun derives it again.
    """
    tables = {name: dict(spec.get_table(name, {})) for name in spec.tables}
    axes = select_lines(spec.sweep, lambda axis: axis.table == "model")
    models = [spec.get_model(get_point(axes, index)) for index in range(count_points(axes))]
    keys_by_rule = [build_model_schema(rule).list_keys() for rule in spec.rules.values()]
    explicit, tables["model"] = tables["model"], {}
    scheduled = {key for model in models for key in model.schedules}
    dependent = {
        name
        for group in SEARCH_GROUPS
        for index in range(len(problems.get(group, ())))
        for point in [get_point(spec.get_axes(group), index)]
        for name in find_dependent_defaults(spec.get_model(point), spec.get_table(group, point))
    }
    for key in keys_by_rule[0]:
        if key in scheduled or key in dependent or not all(key in keys for keys in keys_by_rule):
            continue
        if key in explicit:
            tables["model"][key] = explicit[key]
        elif key in models[0].settings:
            _set_if_all_equal(tables["model"], key, [model.settings[key] for model in models])
    for key in scheduled:
        if key.startswith("data."):
            tables.get("data", {}).pop(key.removeprefix("data."), None)
    if "theory" in problems:
        theories = cast("Sequence[Theory]", problems["theory"])
        _set_if_all_equal(tables["theory"], "rtol", [theory.rtol for theory in theories])
    for axis in spec.sweep:
        del tables[axis.table][axis.name]
    if schedule := spec.get_schedule_table(explicit["rule"]):
        tables["schedule"] = schedule
    if spec.sweep:
        tables["sweep"] = serialize_axes(spec.sweep)
    return tables.pop("") | tables


def _set_if_all_equal(table: dict[str, Any], key: str, values: list[Any]) -> None:
    if all(value == values[0] for value in values):
        table[key] = values[0]


def resolve_settings(spec: Spec, group: str, point: SweepPoint) -> dict[str, Any]:
    """Return the settings of `group` at `point`, by keys such as "model.lam", without [alpha].

    Equivalent specs give equal settings: defaults are filled in, and a scalar that abbreviates a
    list or a matrix is expanded. A scheduled key has its value at α = 0. Keys that the engine
    chooses are not resolved; see `get_engine_choices`.
    """
    model, start = spec.get_model(point), build_group_start(spec, group, point)
    data, spectrum = model.data, spec.get_table("data", point).get("spectrum", 1.0)
    tables: dict[str, dict[str, Any]] = {
        "model": {"rule": spec.get_table("model", point)["rule"], "sphere": False}
        | dict(model.settings)
        | model.parameter_values
        | {key: getattr(model.teachers, key) for key in model.teachers.matrix_keys},
        "data": {key: getattr(data, key) for key in data.__dataclass_fields__}
        # `data.variances` includes the spectrum, but a threshold may override the variances alone.
        | {"spectrum": np.full(data.block_count, spectrum)},
        "start": {"Q0": start.Q, "R0": start.R, "random": start.is_random}
        | {name: start.state.variables[entries] for name, entries in model.variable_slices.items()},
        group: spec.get_table(group, point),
    }
    if group in SEARCH_GROUPS:  # an explicit value would stay constant during the search
        dependent = find_dependent_defaults(model, tables[group])
        tables["model"] |= dict.fromkeys(dependent, "its default")
    return {"seed": spec.get_table("", point)["seed"]} | {
        f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()
    }


def get_engine_choices(group: str, problem: Problem) -> dict[str, Any]:
    """Return the values that `problem` uses for the keys of `group` whose default is automatic."""
    choices: dict[str, Any] = {"method": problem.method}
    if group == "theory":
        choices["rtol"] = cast("Theory", problem).rtol
    elif group == "optimum":  # `spacing` acts only through the breakpoints
        breakpoints = cast("Optimum", problem).controls.at
        choices |= {"at": breakpoints, "pieces": len(breakpoints), "spacing": "its default"}
    elif hasattr(problem, "basis") and group != "flow_field":  # fixed points or a fold
        choices["subspace"] = cast("FixedPoints", problem).basis.name
    return {f"{group}.{key}": value for key, value in choices.items()}
