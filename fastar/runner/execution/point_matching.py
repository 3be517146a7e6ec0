"""Match the points of an old result to those of a spec that extends it.

A point's result depends only on its own settings. A new point *includes* an old one if their
resolved settings are equal up to rounding, their schedules agree until the old end, and it has
all the old replicas and values of α.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastar.compiler import pin_rules
from fastar.errors import FastarError, SpecError
from fastar.model import Model
from fastar.model.schedule import STEPS, Schedule
from fastar.numerics.arrays import Floats
from fastar.problem import Problem
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.provenance import describe_differences, get_unswept_settings
from fastar.runner.spec import Document, Spec, build_problem
from fastar.runner.spec.limits import copy_document
from fastar.runner.spec.resolved_settings import get_engine_choices, resolve_settings
from fastar.runner.spec.sweep import SweepPoint, count_points, get_point
from fastar.runner.spec.values import format_value, round_coordinate


class IncompatibleExtensionError(FastarError):
    """The old result has data that the new spec would drop."""


class PointSummary(NamedTuple):
    """The settings and the extent (replicas and values of α) of one point of one group."""

    point_index: int  # among the group's points
    point: SweepPoint
    settings: dict[str, Any]  # resolved, without the keys of [alpha], `replicas` and `end`
    choices: dict[str, Any]  # the engine's values for keys such as `method = "auto"`
    model: Model
    replica_count: int
    alpha: Floats  # empty for a group without that axis
    requested_alpha: Floats  # without an end that only truncates the grid

    @property
    def end(self) -> float:
        """The greatest α on which its result depends."""
        return self.alpha[-1] if self.alpha.size else self.settings.get("threshold.alpha", math.inf)


class PointPair(NamedTuple):
    """An old point, and a new one that includes it."""

    old: PointSummary
    new: PointSummary

    def find_unequal_key(self) -> str | None:
        """Return a key whose two values are not exactly equal, or None."""
        old, new = (side.settings | side.choices for side in self)
        unequal = (key for key in old if key not in new or not np.array_equal(old[key], new[key]))
        return next(unequal, None)

    def find_schedule_change(self, normalize: Callable[[Any], Any] = list) -> tuple[float, str]:
        """Return the least α at which a schedule differs, and its key; (inf, "") if none does.

        `normalize` is applied to each schedule's list of segments before they are compared.
        """
        changes = [(math.inf, "")]
        for name in self.old.model.schedules.keys() | self.new.model.schedules.keys():
            segments = (normalize(_list_segments(side.model.schedules.get(name))) for side in self)
            changes += [
                (min(old[0], new[0]), name if "." in name else f"model.{name}")
                for old, new in zip_longest(*segments, fillvalue=[math.inf])
                if old != new
            ]
        return min(changes)


class PointMatcher:
    """Matches the points of a result's `recorded_spec` to those of `plan`.

    The recorded spec is resolved with the plan's rules and defaults, so no file that it names is
    read. `rule_names` maps the name of each recorded rule to the plan's name for it. `default_keys`
    are the keys that neither spec sets explicitly.
    """

    def __init__(
        self,
        plan: RunPlan,
        recorded_spec: Document,
        rule_names: Mapping[str, str],
        default_keys: set[str],
    ) -> None:
        self._plan, self._rule_names = plan, rule_names
        if missing := [old for old, new in rule_names.items() if new not in plan.spec.rules]:
            raise IncompatibleExtensionError(
                f"it has model.rule = {format_value(missing[0])}, which this spec lacks"
            )
        self._explicit_settings = [
            {
                key: value
                for key, value in get_unswept_settings(each).items()
                if key not in default_keys
            }
            for each in (recorded_spec, plan.document)
        ]
        document = copy_document(recorded_spec)
        for table, _, name in (key.rpartition(".") for key in default_keys):
            (document.get(table, {}) if table else document).pop(name, None)
        rules = {old: plan.spec.rules[new] for old, new in rule_names.items()}
        self._old_spec = Spec(document, Path(), rules)

    def pair_points(self, group: str) -> dict[int, PointPair]:
        """Return, by the index of each new point of `group` that includes an old one, the pair.

        Raise `IncompatibleExtensionError` if some old point is in no pair.
        """
        if group not in self._plan.problems:
            raise IncompatibleExtensionError(f"it has [{group}], which this spec lacks")
        old_points = self._summarize_old_points(group)
        new_points = [*self._summarize_points(self._plan.spec, group, self._plan.problems[group])]
        # The old points by signature, then by extent. Those that differ by rounding share both.
        old_index: dict[Hashable, dict[Hashable, list[PointSummary]]] = {}
        for old in old_points:
            for signature in _list_signatures(old):
                old_index.setdefault(signature, {}).setdefault(_get_extent_key(old), []).append(old)
        largest = {
            signature: max(
                extents.values(), key=lambda points: (points[0].alpha.size, points[0].replica_count)
            )
            for signature, extents in old_index.items()
        }
        pairs, included, drop_reasons = {}, set(), {}
        for new in new_points:
            for signature in old_index.keys() & _list_signatures(new):
                for old in old_index[signature].get(_get_extent_key(new), largest[signature]):
                    if dropped_data := _describe_dropped_data(pair := PointPair(old, new)):
                        drop_reasons[old.point_index] = dropped_data
                        continue
                    included.add(old.point_index)
                    if new.point_index not in pairs or not pair.find_unequal_key():
                        pairs[new.point_index] = pair
        for old in old_points:
            if old.point_index in included:
                continue
            if old.point_index in drop_reasons:
                raise IncompatibleExtensionError(
                    f"its [{group}] has {drop_reasons[old.point_index]}"
                )
            raise IncompatibleExtensionError(self._describe_unmatched(group, old, new_points))
        return pairs

    def _summarize_old_points(self, group: str) -> list[PointSummary]:
        if group not in self._old_spec.groups:
            raise SpecError(f"it lacks [{group}]")
        with pin_rules(self._old_spec.rules.values()):
            point_count = count_points(self._old_spec.get_axes(group))
            problems = [build_problem(self._old_spec, group, index) for index in range(point_count)]
        summaries = list(self._summarize_points(self._old_spec, group, problems))
        for summary in summaries:
            summary.settings["model.rule"] = self._rule_names[summary.settings["model.rule"]]
        return summaries

    def _summarize_points(
        self, spec: Spec, group: str, problems: Sequence[Problem]
    ) -> Iterator[PointSummary]:
        """Yield a summary of each of `problems`, which are those of `group` in `spec`."""
        axes, extent_keys = spec.get_axes(group), (f"{group}.replicas", f"{group}.end")
        is_compared = cache(
            lambda key: key not in extent_keys and self._plan.spec.is_key_used(group, key)
        )
        for point_index, problem in enumerate(problems):
            point = get_point(axes, point_index)
            resolved = resolve_settings(spec, group, point)
            alpha = problem.get_axes().get("alpha", np.zeros(0))
            explicit_alpha = (
                spec.get_table("alpha", point).get("at", ()) if "alpha" in spec.tables else ()
            )
            yield PointSummary(
                point_index,
                point,
                {key: value for key, value in resolved.items() if is_compared(key)},
                get_engine_choices(group, problem),
                spec.get_model(point),
                problem.replica_count,
                alpha,
                alpha if alpha.size and alpha[-1] in explicit_alpha else alpha[:-1],
            )

    def _describe_unmatched(
        self, group: str, old: PointSummary, new_points: Sequence[PointSummary]
    ) -> str:
        """Return the message for an `old` point whose settings none of `new_points` has."""
        swept = {
            axis.key: axis
            for spec in (self._old_spec, self._plan.spec)
            for axis in spec.get_axes(group)
        }
        unequal = []
        for key in (old.settings.keys() | new_points[0].settings.keys()) - swept.keys():
            values = {_round_value(new.settings.get(key)) for new in new_points}
            if len(values) == 1 and _round_value(old.settings.get(key)) not in values:
                unequal.append(key)
        explicit = (
            {key: side[key] for key in side if key in unequal} for side in self._explicit_settings
        )
        if difference := describe_differences(*explicit):
            return f"it is the result of another run: {difference}"
        values_text = ", ".join(self._describe_value(key, old) for key in swept or sorted(unequal))
        return f"its [{group}] has {values_text}, which this spec lacks"

    def _describe_value(self, key: str, old: PointSummary) -> str:
        """Return "key = value" at `old`, as the recorded spec sets it, or else as resolved."""
        table, _, name = key.rpartition(".")
        settings = (
            self._old_spec.get_table(table, old.point) if table in self._old_spec.tables else {}
        )
        value = settings.get(name, (old.settings | old.choices).get(key, "its default"))
        return f"{key} = {format_value(value.tolist() if isinstance(value, np.ndarray) else value)}"


def _describe_dropped_data(pair: PointPair) -> str | None:
    """Return what the old point has and the new one lacks, given that their settings match."""
    old, new = pair
    if old.replica_count > new.replica_count:
        return f"{old.replica_count:,} replicas, and this spec only {new.replica_count:,}"
    if not np.array_equal(old.alpha, new.alpha):
        if round_coordinate(old.end) > round_coordinate(new.end):
            return f"values up to α = {old.end:g}, and this spec ends at {new.end:g}"
        old_alpha = np.frombuffer(_round_value(old.requested_alpha))
        new_alpha = np.frombuffer(_round_value(new.alpha))
        if (missing := np.setdiff1d(old_alpha, new_alpha)).size:
            return f"values at α = {missing[0]:.13g}, which this spec lacks"
    alpha, key = pair.find_schedule_change(_round_value)
    if alpha < round_coordinate(old.end):
        return f"other values of {key} than this spec from α = {alpha:g} on"
    return None


def _list_segments(schedule: Schedule | None) -> list[list[Any]]:
    """Return how a key leaves its initial value, as a list for each segment that changes it.

    Each list starts with the α at which the segment begins. A constant key has no segments.
    """
    if schedule is None:
        return []
    breakpoints, values, segments = schedule.breakpoints.tolist(), schedule.values.tolist(), []
    for i, value in enumerate(values):
        if i and value != values[i - 1]:
            is_ramp = schedule.shape != STEPS
            ramp = [breakpoints[i - 1], values[i - 1], schedule.shape] if is_ramp else []
            segments.append([*ramp, breakpoints[i], value])
    return [*segments, [schedule.period]] if segments and schedule.period else segments


def _list_signatures(summary: PointSummary) -> set[Hashable]:
    """Return the rounded settings of `summary`, without and with the engine's choices."""
    variants = summary.settings, summary.settings | summary.choices
    return {
        frozenset((key, _round_value(value)) for key, value in each.items()) for each in variants
    }


def _get_extent_key(summary: PointSummary) -> Hashable:
    """Return a key that is equal for points with the same replica count and rounded α."""
    return summary.replica_count, _round_value(summary.alpha)


def _round_value(value: Any) -> Any:
    """Return `value` in a hashable form in which 0.1 × 3 equals 0.3. An array becomes bytes."""
    if isinstance(value, np.ndarray):
        return _round_buffer(value.astype(float, copy=False).tobytes())
    if isinstance(value, list):
        return tuple(map(_round_value, value))
    return round_coordinate(value) if isinstance(value, float) else value


@lru_cache(maxsize=32)  # most points of a sweep share their arrays
def _round_buffer(floats: bytes) -> bytes:
    return np.array(
        [round_coordinate(value) + 0.0 for value in np.frombuffer(floats).tolist()]
    ).tobytes()
