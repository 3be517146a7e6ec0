"""The keys of `[model]` for a given rule: their declarations, conversions and defaults."""

import math
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastar.errors import SpecError
from fastar.model.schedule import (
    LINEAR,
    LOG,
    STEPS,
    Schedule,
    evaluate_schedule,
    evaluate_schedules,
    list_sample_times,
    merge_breakpoints,
)
from fastar.model.teachers import get_teachers_class
from fastar.numerics.arrays import Floats
from fastar.rules.contract import Parameter, Rule, Size, resolve_size

MAX_UNITS = 64
MAX_BAG_LENGTH = 10_000

_DefaultFunction = Callable[[Mapping[str, Any]], Any]

_SIZE_KEYS = {
    "K": Parameter(1, integer=True, at_least=1, at_most=MAX_UNITS),
    "M": Parameter(1, integer=True, at_least=1, at_most=MAX_UNITS),
    "L": Parameter(1, integer=True, at_least=1, at_most=MAX_BAG_LENGTH),
}


def get_model_keys(rule: Rule) -> dict[str, Parameter]:
    """Return the declared keys for `rule`: all but `rule`, `sphere` and the `matrix_keys`."""
    fixed = get_fixed_sizes(rule)
    sizes = {name: size for name, size in _SIZE_KEYS.items() if name not in fixed}
    return sizes | dict(get_teachers_class(rule).keys) | dict(rule.parameters)


def get_fixed_sizes(rule: Rule) -> dict[str, int]:
    """Return those of K, M and L that `rule` or its teachers fix, with their values."""
    return dict(rule.fixed) | dict(get_teachers_class(rule).fixed)


def encode_setting(parameter: Parameter, setting: Any) -> float:
    """Return `setting` as the float that a rule reads. A choice becomes its index."""
    return float(parameter.choices.index(setting) if parameter.choices else setting)


def parse_list(key: str, value: Any, count: int, hint: str = "") -> Floats:
    """Return `value`, a list or one number for all entries, as an array of `count` entries.

    Raise `SpecError` for another length, naming `key`, with `hint` after the expected length.
    """
    numbers = np.array(value, float)
    if numbers.ndim and numbers.shape != (count,):
        raise SpecError(
            f"{key}: must be a number, or a list of {count}{hint}, not of {len(numbers)}"
        )
    return np.full(count, numbers)


def parse_sized_list(key: str, value: Any, size: Size, K: int, M: int) -> Floats:
    """Return `parse_list` of `value`, for the length that `size` has at this `K` and `M`."""
    hint = {"K": " (one for each student)", "M": " (one for each teacher)"}.get(str(size), "")
    return parse_list(key, value, resolve_size(size, K, M), hint)


def decode_settings(rule: Rule, numbers: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `encode_setting` for the parameters of `rule` in `numbers`. Drop other keys."""

    def decode_number(parameter: Parameter, number: Any) -> Any:
        if parameter.choices:
            return parameter.choices[int(number)]
        return int(number) if parameter.integer and number.is_integer() else number

    parameters = rule.parameters
    return {
        name: decode_number(parameters[name], numbers[name])
        for name in numbers
        if name in parameters
    }


class _ReadTrackingDict(UserDict[str, Any]):
    """A dict that records in `read_keys` which keys are looked up."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.read_keys: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return super().__getitem__(key)


def fill_in_defaults(rule: Rule, settings: dict[str, Any], schedules: dict[str, Schedule]) -> None:
    """Add the defaults of missing keys to `settings`, which holds the values at α = 0.

    A default that depends on a scheduled key also gets an entry in `schedules`.
    """
    missing = {
        name: key.default for name, key in get_model_keys(rule).items() if name not in settings
    }
    for name, default in sorted(missing.items(), key=lambda item: callable(item[1])):
        if default is None:
            raise SpecError(f"model.{name}: is required")
        if callable(default) and schedules:
            schedules |= _derive_default_schedule(rule, name, default, settings, schedules)
        settings[name] = default(settings) if callable(default) else default


def _derive_default_schedule(
    rule: Rule,
    name: str,
    default: _DefaultFunction,
    settings: Mapping[str, Any],
    schedules: Mapping[str, Schedule],
) -> dict[str, Schedule]:
    """Return {`name`: the schedule of `default`}, or {} if it is constant under `schedules`.

    Raise `SpecError` if no single schedule represents it.
    """
    tracked_settings = _ReadTrackingDict(settings)
    dependencies: dict[str, Schedule] = {}  # the schedules that `default` reads, made aperiodic

    def evaluate_default(alpha: float) -> Any:
        tracked_settings.update(decode_settings(rule, evaluate_schedules(dependencies, alpha)))
        return default(tracked_settings)

    samples = {0.0: evaluate_default(0.0)}
    # Iterate, since which keys `default` reads may depend on their values.
    while new_keys := sorted(tracked_settings.read_keys & schedules.keys() - dependencies.keys()):
        dependencies |= {key: schedules[key]._replace(period=0.0) for key in new_keys}
        samples = {
            alpha: evaluate_default(alpha) for alpha in list_sample_times(dependencies.values())
        }
    periods = {schedules[key].period for key in dependencies}
    if len(periods) <= 1 and all(np.array_equal(v, samples[0.0]) for v in samples.values()):
        return {}
    if len(periods) <= 1 and not np.ndim(samples[0.0]):
        numbers = {
            alpha: encode_setting(rule.parameters[name], samples[alpha]) for alpha in samples
        }
        if schedule := _fit_schedule(numbers, merge_breakpoints(dependencies.values())):
            return {name: schedule._replace(period=periods.pop())}
    raise SpecError(
        f"model.{name}: its default follows {' and '.join(dependencies)}, in a way that no one "
        "schedule describes; give it a value, or a schedule of its own"
    )


def _fit_schedule(samples: dict[float, float], breakpoints: list[float]) -> Schedule | None:
    """Return a schedule with these `breakpoints` that matches `samples`, {α: value}, or None."""
    values = [samples[alpha] for alpha in breakpoints]
    tolerance = 1e-14 * max(abs(value) for value in (0.0, *values) if math.isfinite(value))
    for shape in (STEPS, LINEAR, LOG) if min(values) > 0 else (STEPS, LINEAR):
        schedule = Schedule(np.array(breakpoints), np.array(values), shape)
        fitted = [evaluate_schedule(schedule, alpha) for alpha in samples]
        if np.allclose(fitted, [*samples.values()], rtol=1e-10, atol=tolerance):
            return schedule
    return None
