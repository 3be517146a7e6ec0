"""Validation of [schedule], and its conversion to `Schedule` objects."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

import numpy as np

from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.data import WEIGHTS_KEY
from fastar.model.keys import encode_setting
from fastar.model.schedule import (
    SHAPES,
    Schedule,
    count_breakpoints,
    get_last_breakpoint,
    group_by_period,
)
from fastar.rules.contract import Parameter, Rule
from fastar.runner.spec.document import Document
from fastar.runner.spec.limits import MAX_BREAKPOINTS, MAX_LISTED_BREAKPOINTS, check_limit
from fastar.runner.spec.tables import MAX_ALPHA, SCHEDULED_DATA, TableSchema, Time
from fastar.runner.spec.validation import validate_table
from fastar.runner.spec.values import (
    check_value,
    find_closest_name,
    format_value,
    make_choice_validator,
    make_list_validator,
)

_CLASSIFICATION_RATIO = (
    1e3  # the asymptotic behaviour is classified over the last three decades of α
)


class _ScheduleSchema(TableSchema):
    """One entry of [schedule]. `values` is checked later, against the parameter's declaration."""

    at: Annotated[list[float], make_list_validator(at_least=0, at_most=MAX_ALPHA)]
    values: Any
    shape: Annotated[str, make_choice_validator(*SHAPES)] = "steps"
    period: Time = None


def check_schedules(rule: Rule, table: Document) -> Document:
    """Return the flattened [schedule] `table`, validated for `rule` and with defaults."""
    return {
        key: _check_entry(key, _get_declaration(rule, key), entry) for key, entry in table.items()
    }


def build_schedules(rule: Rule, table: Document) -> dict[str, Schedule]:
    """Return the schedules of `rule` in the validated `table`, by parameter name."""
    schedules = {}
    for key, entry in table.items():
        declared = _get_declaration(rule, key)
        values = [
            value if declared.size else encode_setting(declared, value) for value in entry["values"]
        ]
        schedules[key.removeprefix("model.")] = Schedule(
            np.array(entry["at"]),
            np.array(np.broadcast_arrays(*values) if declared.size else values),
            SHAPES.index(entry["shape"]),
            entry.get("period", 0.0),
        )
    quantity = "breakpoints, where those of different periods multiply"
    check_limit(MAX_LISTED_BREAKPOINTS, count_listed_breakpoints(schedules), "schedule", quantity)
    return schedules


def count_listed_breakpoints(schedules: Mapping[str, Schedule]) -> int:
    """Return the number of breakpoint combinations that validation of `schedules` must visit.

    Counts add for schedules with the same period, and multiply across periods.
    """
    groups = group_by_period(schedules)
    return math.prod(
        sum(len(schedule.breakpoints) for schedule in group.values()) for group in groups
    )


def check_breakpoint_count(model: Model, end: float) -> None:
    """Raise `SpecError` if the schedules of `model` have too many breakpoints up to α = `end`."""
    counts = {name: count_breakpoints(schedule, end) for name, schedule in model.schedules.items()}
    if (total := sum(counts.values())) > MAX_BREAKPOINTS:
        raise SpecError(
            f"{_format_label(max(counts, key=counts.__getitem__))}: gives {total:.6g} breakpoints "
            f"up to α = {end:g}; the limit is {MAX_BREAKPOINTS:,}"
        )


def check_schedules_end_early(model: Model, horizon: float) -> None:
    """Raise `SpecError` if a schedule of `model` has a breakpoint too close to `horizon`.

    A threshold that chooses its own horizon must not classify a trajectory whose parameters are
    still changing.
    """
    for name, schedule in model.schedules.items():
        if get_last_breakpoint(schedule) > horizon / _CLASSIFICATION_RATIO:
            raise SpecError(
                f"threshold.alpha: is required, since {_format_label(name)} has breakpoints "
                f"beyond α = {horizon / _CLASSIFICATION_RATIO:g}"
            )


def _format_label(name: str) -> str:
    """Return the path in [schedule] of `name`, a dotted key or a rule parameter's name."""
    key = name if "." in name else f"model.{name}"
    return f'schedule."{key}"'


def _get_declaration(rule: Rule, key: str) -> Parameter:
    """Return the declaration of `key` for `rule`. Raise `SpecError` if it cannot be scheduled."""
    declarations = {f"model.{name}": declared for name, declared in rule.parameters.items()}
    declarations |= {f"data.{name}": declared for name, declared in SCHEDULED_DATA.items()}
    if key in declarations:
        return declarations[key]
    keys_by_name = {known.partition(".")[2]: known for known in reversed(declarations)}
    suggestion = find_closest_name(key.rpartition(".")[2], keys_by_name)
    hint = f'. Did you mean "{keys_by_name[suggestion]}"?' if suggestion else ""
    raise SpecError(
        f'schedule."{key}": only these can be scheduled: {", ".join(declarations)}{hint}'
    )


def _check_entry(key: str, declared: Parameter, raw_entry: Any) -> dict[str, Any]:
    """Return the validated `raw_entry` that schedules `key`, whose declaration is `declared`."""
    label = _format_label(key)
    if not isinstance(raw_entry, dict):
        example = "{ at = [0, 100], values = [0.5, 0.1] }"
        raise SpecError(
            f"{label}: must be a table such as {example}, not {format_value(raw_entry)}"
        )
    entry = validate_table(label, _ScheduleSchema, raw_entry)
    at, values, shape = entry["at"], entry.get("values"), entry["shape"]
    check_limit(MAX_LISTED_BREAKPOINTS, len(at), f"{label}.at", "breakpoints")
    if at[0] != 0:
        raise SpecError(f"{label}.at: must start at 0, not {format_value(at[0])}")
    for earlier, later in pairwise(at):
        if later <= earlier:
            raise SpecError(
                f"{label}.at: must rise, but {format_value(later)} follows {format_value(earlier)}"
            )
    if not isinstance(values, list) or len(values) != len(at):
        raise SpecError(f"{label}.values: must be a list as long as `at`, which has {len(at)}")
    try:
        entry["values"] = [check_value(declared, value) for value in values]
    except ValueError as error:
        raise SpecError(f"{label}.values: {error}") from None
    if len({len(value) for value in entry["values"] if isinstance(value, list)}) > 1:
        raise SpecError(f"{label}.values: its lists must all have the same length")
    if key == WEIGHTS_KEY and not all(map(np.any, entry["values"])):
        raise SpecError(f"{label}.values: the weights at a breakpoint cannot all be 0")
    if shape != "steps":
        _check_ramps(label, declared, entry["values"], shape)
    # A ramp may end where the next period begins, but a step there would never take effect.
    period = entry.get("period", math.inf)
    if period < at[-1] or (period == at[-1] and shape == "steps"):
        relation = "above" if shape == "steps" else "at least"
        raise SpecError(
            f"{label}.period: must be {relation} the last breakpoint, {format_value(at[-1])}"
        )
    return entry


def _check_ramps(label: str, declared: Parameter, values: list[Any], shape: str) -> None:
    """Raise `SpecError` unless `values` can be interpolated with `shape`."""
    if declared.integer or declared.choices:
        raise SpecError(f"{label}.shape: an integer or a choice takes only 'steps', not {shape!r}")
    values = np.hstack(values).tolist()
    if not all(map(math.isfinite, values)):
        raise SpecError(f"{label}.values: must be finite for the shape {shape!r}")
    if shape == "log" and min(values) <= 0:
        raise SpecError(
            f"{label}.values: must be above 0 for the shape 'log', not {format_value(min(values))}"
        )
