"""Limits on the total size of a sweep, checked from its keys before any point is built."""

import numpy as np

from fastar.errors import SpecError
from fastar.runner.spec.alpha_grid import build_unrounded_grid, count_grid_values
from fastar.runner.spec.schedules import count_listed_breakpoints
from fastar.runner.spec.spec import Spec
from fastar.runner.spec.sweep import SweepAxis, SweepPoint, count_points, get_point
from fastar.runner.spec.tables import GROUPS, MAX_OUTPUTS

MAX_GRID_VALUES = 5_000_000  # summed over the grids of a swept [alpha]
MAX_RECORDS = 100_000_000  # points × values of α
MAX_REPLICAS = 1_000_000_000  # points × replicas
MAX_FLOW_GRIDS = 100  # distinct grids of a swept [flow_field]
MAX_SWEPT_BREAKPOINTS = 1_000_000  # points × breakpoints listed in [schedule]

# The keys with whose values a result's axes and datasets grow.
_SIZE_KEYS = {
    *("model.K", "model.M", "model.teachers", "alpha.end", "alpha.per_decade", "flow_field.points"),
    *(f"simulation.{key}" for key in ("N", "replicas", "end", "test_patterns", "save_weights")),
}


def check_sweep_size(spec: Spec, group: str) -> None:
    """Raise `SpecError` if the sweep of `spec` exceeds a size limit for `group`.

    A result pads every point to the largest replica count and to the union of all α grids, so the
    limits apply to the padded sizes.
    """
    axes = spec.get_axes(group)
    point_count = count_points(axes)
    if schedules := spec.get_schedules(spec.get_table("model", {})["rule"]):
        breakpoint_count = count_listed_breakpoints(schedules)
        subject = (
            f"schedule: {breakpoint_count:,} breakpoints at each of {point_count:,} points are"
        )
        _check_total(point_count * breakpoint_count, MAX_SWEPT_BREAKPOINTS, subject)
    if group == "simulation":
        replica_count = spec.get_table(group, find_largest_point(axes))["replicas"]
        subject = f"simulation.replicas: {replica_count:,} at each of {point_count:,} points are"
        _check_total(point_count * replica_count, MAX_REPLICAS, subject)
    if group == "flow_field":
        grid_axes = [
            axis
            for axis in axes
            if axis.table == group and axis.name in ("length", "eps_g", "points")
        ]
        _check_total(
            count_points(grid_axes), MAX_FLOW_GRIDS, "sweep: the grids of [flow_field] are"
        )
    if "alpha" in GROUPS[group] and (group != "optimum" or "alpha" in spec.tables):
        output_count = _count_outputs(spec, group, axes)
        subject = f"alpha: {output_count:,} values at each of {point_count:,} points are"
        _check_total(point_count * output_count, MAX_RECORDS, subject)


def find_largest_point(axes: list[SweepAxis]) -> SweepPoint:
    """Return the point at which each size-determining key of `axes` has its maximum.

    Other keys have their first value. Keys of one line may get different rows, so the point bounds
    the sweep but need not belong to it.
    """
    return {
        axis.key: axis.values.index(max(axis.values)) if axis.key in _SIZE_KEYS else 0
        for axis in axes
    }


def _count_outputs(spec: Spec, group: str, axes: list[SweepAxis]) -> int:
    """Return the approximate size of the union of the α grids of `group` over `axes`."""
    alpha_axes = [axis for axis in axes if axis.table == "alpha"]
    tables, value_count = [], 0
    for index in range(count_points(alpha_axes)):
        tables.append(spec.get_table("alpha", get_point(alpha_axes, index)))
        value_count += count_grid_values(tables[-1])
        _check_total(
            value_count, MAX_GRID_VALUES, "sweep: the values in its grids of [alpha] are at least"
        )
    alpha = np.concatenate([build_unrounded_grid(table) for table in tables])
    ends = next((axis.values for axis in axes if axis.key == "simulation.end"), [])
    if end := spec.get_table(group, find_largest_point(axes)).get("end"):
        alpha = np.minimum(np.append(alpha, ends), end)
    # Single precision merges values that differ only by roundoff, so this is a lower bound.
    output_count = len(np.unique(alpha.astype(np.float32)))
    _check_total(output_count - 2, MAX_OUTPUTS, "sweep: the different values of alpha are")
    return output_count


def _check_total(total: int, limit: int, subject: str) -> None:
    """Raise `SpecError` if `total` exceeds `limit`. `subject` begins the message."""
    if total > limit:
        raise SpecError(f"{subject} {total:,} in all; the limit is {limit:,}")
