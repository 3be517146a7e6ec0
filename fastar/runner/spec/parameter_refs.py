"""The keys `parameter` and `between` of [threshold] and [optimum]: what a search varies."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastar.errors import SpecError
from fastar.model import Model
from fastar.model.data import WEIGHTS_KEY
from fastar.model.parameter_refs import ParameterRef, get_key_values, replace_parameters
from fastar.model.schedule import Schedule
from fastar.rules.contract import Parameter, Rule
from fastar.runner.spec.tables import REAL_DATA, SCHEDULED_DATA
from fastar.runner.spec.values import check_number, find_closest_name, format_value, match_choice

_INDEXED_KEY = re.compile(r"(.*?)((?:\[\d{1,9}\])*)", re.DOTALL)


def parse_parameter_ref(name: str) -> ParameterRef:
    """Return the reference for a `name` such as "lam" or "data.means[0][1]"."""
    key, subscripts = _INDEXED_KEY.fullmatch(name).groups()  # type: ignore[union-attr]  # it always matches
    return ParameterRef(key, tuple(map(int, re.findall(r"\d+", subscripts))))


def _get_real_parameters(table: str, rule: Rule) -> dict[str, Parameter]:
    """Return the declarations, by key, of the real parameters that `table` can vary for `rule`."""
    rule_parameters = {
        key: declared
        for key, declared in rule.parameters.items()
        if not (declared.integer or declared.choices)
    }
    data_parameters = REAL_DATA if table == "threshold" else SCHEDULED_DATA
    return rule_parameters | {f"data.{key}": declared for key, declared in data_parameters.items()}


def normalize_parameter_name(table: str, rule: Rule, name: Any) -> Any:
    """Return the canonical spelling of `name`, which is `parameter` of `table` and may be a list.

    An unknown name is returned unchanged, for `check_parameter_ref` to report.
    """
    if isinstance(name, list):
        return [normalize_parameter_name(table, rule, item) for item in name]
    if not isinstance(name, str):
        return name
    key, indices = parse_parameter_ref(name.strip().removeprefix("model."))
    try:
        canonical_key = match_choice(key, _get_real_parameters(table, rule))
    except ValueError as error:
        raise SpecError(f"{table}.parameter: {error}") from None
    return str(ParameterRef(canonical_key, indices)) if canonical_key else name


def check_parameter_ref(
    table: str, rule: Rule, name: str, between: Sequence[float]
) -> ParameterRef:
    """Return the reference for the parameter `name` that `table` varies for `rule`.

    Raise `SpecError` unless the parameter is real-valued and both bounds in `between` are valid.
    """
    ref, declarations = parse_parameter_ref(name), _get_real_parameters(table, rule)
    if ref.key not in declarations:
        rule_keys = [key for key in declarations if "." not in key]
        keys_by_name = {key.removeprefix("data."): key for key in reversed(declarations)}
        suggestion = find_closest_name(ref.key.rpartition(".")[2], keys_by_name)
        raise SpecError(
            f"{table}.parameter: {format_value(name)} is not among the rule's real-valued "
            f"parameters ({', '.join(rule_keys) or 'it has none'}), "
            f"nor one of {', '.join([*declarations][len(rule_keys) :])}"
            + (f". Did you mean {keys_by_name[suggestion]!r}?" if suggestion else "")
        )
    try:
        for bound in between:
            check_number(declarations[ref.key], bound)
    except ValueError as error:
        raise SpecError(f"{table}.between: {name} {error}") from None
    return ref


def check_ref_in_model(table: str, model: Model, ref: ParameterRef) -> None:
    """Raise `SpecError` if `ref` is scheduled, ambiguous or out of range in `model`.

    `table` is the name of the table that varies it.
    """
    setting = model.explicit_settings.get(ref.key)
    if isinstance(setting, Schedule):
        raise SpecError(f"{table}.parameter: {ref.key} has a schedule, so it has no single value")
    if ref.key == "data.variances" and isinstance(setting, list) and any(map(np.ndim, setting)):
        raise SpecError(f"{table}.parameter: {ref.key} can be varied only if it lists no blocks")
    if ref == ParameterRef(WEIGHTS_KEY):
        raise SpecError(
            f"{table}.parameter: name the weight of one cluster, as in {WEIGHTS_KEY}[0]"
        )
    shape = get_key_values(model, ref.key).shape
    if ref.indices and not (len(ref.indices) == len(shape) and np.less(ref.indices, shape).all()):
        last_ref = ParameterRef(ref.key, tuple(size - 1 for size in shape))
        cause = f"the last entry is {last_ref}" if shape else f"{ref.key} is one number"
        raise SpecError(f"{table}.parameter: there is no {ref}; {cause}")


def list_parameter_ranges(table: Mapping[str, Any]) -> list[tuple[str, Sequence[float]]]:
    """Return the name and the bounds of each parameter that the validated `table` varies."""
    names, between = table["parameter"], table["between"]
    return [(names, between)] if isinstance(names, str) else [*zip(names, between, strict=True)]


def find_dependent_defaults(model: Model, table: Mapping[str, Any]) -> set[str]:
    """Return the parameters of `model` whose defaults depend on a value that `table` varies."""
    computed_defaults = {
        name
        for name, declared in model.rule.parameters.items()
        if callable(declared.default) and name not in model.explicit_settings
    }
    bounds_by_ref = {
        parse_parameter_ref(name): between for name, between in list_parameter_ranges(table)
    }
    return {
        name
        for ref, between in bounds_by_ref.items()
        for name in computed_defaults - {varied.key for varied in bounds_by_ref}
        if not np.array_equal(
            *(replace_parameters(model, {ref: bound}).parameter_values[name] for bound in between)
        )
    }


def get_overridden_keys(table: Mapping[str, Any]) -> dict[str, float]:
    """Return the dotted keys whose whole value `table` varies, each with its lower bound.

    The search ignores the values that the spec gives for these keys.
    """
    lower_bounds = {
        parse_parameter_ref(name): between[0] for name, between in list_parameter_ranges(table)
    }
    return {ref.path: value for ref, value in lower_bounds.items() if not ref.indices}
