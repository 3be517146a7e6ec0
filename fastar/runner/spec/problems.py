"""Construction of the problem that a spec defines for one group at one sweep point.

Engines are imported on demand, so that a run loads only those that it uses.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from fastar.errors import SpecError
from fastar.model.state import Start, build_start
from fastar.problem import Problem
from fastar.runner.spec.alpha_grid import build_alpha_grid, truncate_grid
from fastar.runner.spec.parameter_refs import (
    check_parameter_ref,
    check_ref_in_model,
    list_parameter_ranges,
)
from fastar.runner.spec.schedules import check_breakpoint_count, check_schedules_end_early
from fastar.runner.spec.spec import Spec
from fastar.runner.spec.sweep import SweepPoint, describe_point, get_point
from fastar.runner.spec.tables import STARTLESS_GROUPS, AlphaTable
from fastar.runner.spec.values import format_value, match_choice


def build_problem(spec: Spec, group: str, index: int, **overrides: Any) -> Problem:
    """Return the problem of `group` at the point with flat `index` in `spec.get_axes(group)`.

    `overrides` replace keys of the group's own table. In a sweep, a `SpecError` names the point.
    """
    axes = spec.get_axes(group)
    point = get_point(axes, index)
    try:
        return _build_at_point(spec, group, point, overrides)
    except SpecError as error:
        if not axes:
            raise
        raise type(error)(f"{error} (at {describe_point(axes, point)})") from None


def build_group_start(spec: Spec, group: str, point: SweepPoint) -> Start:
    """Return the start at `point`, from only those keys of [start] that `group` reads."""
    if group not in STARTLESS_GROUPS:
        return spec.get_start(point)
    model, table = spec.get_model(point), spec.get_table("start", point)
    used_keys = (*model.variable_slices, "Q0") if model.sphere else (*model.variable_slices,)
    return build_start(model, {key: value for key, value in table.items() if key in used_keys})


def _build_at_point(
    spec: Spec, group: str, point: SweepPoint, overrides: Mapping[str, Any]
) -> Problem:
    model, seed = spec.get_model(point), spec.get_table("", point)["seed"]
    options = spec.get_table(group, point) | {"seed": seed, **overrides}
    if group == "theory":
        return _build_theory(spec, point, options)
    if group == "simulation":
        return _build_simulation(spec, point, options)
    if group == "optimum":
        return _build_optimum(spec, point, options)
    if group == "threshold":
        return _build_threshold(spec, point, options)
    from fastar.analysis import FixedPoints, FlowField

    start = build_group_start(spec, group, point)
    return (FixedPoints if group == "fixed_points" else FlowField)(model, start, **options)


def _build_theory(spec: Spec, point: SweepPoint, options: dict[str, Any]) -> Problem:
    from fastar.engines.flow import Theory

    model, alpha = spec.get_model(point), spec.get_alpha_grid(point)
    check_breakpoint_count(model, alpha[-1])
    return Theory(model, spec.get_start(point), alpha, **options)


def _build_simulation(spec: Spec, point: SweepPoint, options: dict[str, Any]) -> Problem:
    model, alpha, end = spec.get_model(point), spec.get_alpha_grid(point), options.pop("end", None)
    if end is not None and end < alpha[-1]:
        alpha = truncate_grid(alpha, end)
    check_breakpoint_count(model, alpha[-1])
    if options["method"] == "diffusion":
        from fastar.engines.diffusion import DiffusionSimulation

        return DiffusionSimulation(model, spec.get_start(point), alpha, **options)
    from fastar.engines.simulation import Simulation

    return Simulation(model, spec.get_start(point), alpha, **options)


def _build_threshold(spec: Spec, point: SweepPoint, options: dict[str, Any]) -> Problem:
    model, start = spec.get_model(point), spec.get_start(point)
    ref = check_parameter_ref("threshold", model.rule, options.pop("parameter"), options["between"])
    check_ref_in_model("threshold", model, ref)
    from fastar.analysis import Threshold

    threshold = Threshold(model, start, ref, **options)
    if "alpha" not in options:
        check_schedules_end_early(model, threshold.horizons[0])
    check_breakpoint_count(model, threshold.horizons[-1])
    return threshold


def _build_optimum(spec: Spec, point: SweepPoint, options: dict[str, Any]) -> Problem:
    from fastar.analysis.optimum import Optimum
    from fastar.analysis.optimum.controls import compute_piece_starts

    model, horizon = spec.get_model(point), options["alpha"]
    if any(axis.key == "optimum.parameter" for axis in spec.sweep):
        raise SpecError("sweep: optimum.parameter cannot be swept; run a spec for each")
    ranges = [
        (check_parameter_ref("optimum", model.rule, name, between), between)
        for name, between in list_parameter_ranges(options)
    ]
    for ref, _ in ranges:
        check_ref_in_model("optimum", model, ref)
    for (ref, _), (other, _) in combinations(ranges, 2):
        if ref == other or (ref.key == other.key and not (ref.indices and other.indices)):
            raise SpecError(f"optimum.parameter: {ref} and {other} name the same number")
    observables = model.rule.observables
    if not (objective := match_choice(options["minimise"], ("eps_g", *observables))):
        raise SpecError(
            f"optimum.minimise: {format_value(options['minimise'])} is not eps_g, nor one of the "
            f"rule's observables ({', '.join(observables) or 'it has none'})"
        )
    check_breakpoint_count(model, horizon)
    breakpoints = options.get("at") or compute_piece_starts(
        options.get("pieces", 1), horizon, options.get("spacing")
    )
    if "alpha" in spec.tables:
        grid = spec.get_alpha_grid(point)
    else:
        grid = build_alpha_grid(AlphaTable.model_validate({"end": horizon}).get_settings())
    averaging = {key: options[key] for key in ("seed", "method", "samples") if key in options}
    start, alpha = spec.get_start(point), truncate_grid(grid, horizon)
    return Optimum(model, start, alpha, dict(ranges), np.array(breakpoints), objective, **averaging)
