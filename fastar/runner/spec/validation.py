"""Validation of one table, with pydantic's errors converted to messages that name the key."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from fastar.errors import SpecError
from fastar.runner.spec.tables import TABLE_NAMES, TABLES, TableSchema
from fastar.runner.spec.values import find_closest_name, format_value

MAX_REPORTED_ERRORS = 8

# The names that the literature and other programs use for each table.
_TABLE_SYNONYMS = {
    "model": "rule learning algorithm parameters params network architecture student teacher",
    "data": "inputs patterns dataset distribution",
    "start": "init initial ic initial_conditions initial_state initialization",
    "alpha": "time output record",
    "theory": "ode ode_solver flow dynamics equations solver integrator integration analytic exact "
    "mean_field order_parameters",
    "simulation": "sim experiment replicas finite_size sde diffusion",
    "fixed_points": "equilibria steady_state stationary stability",
    "flow_field": "phase_portrait phase_plane vector_field",
    "threshold": "critical bifurcation transition",
    "optimum": "opt optimal optimize optimization optimal_control minimize",
    "schedule": "annealing ramp curriculum protocol",
    "sweep": "scan grid vary parameter_sweep parameter_scan",
}
_TABLES_BY_SYNONYM = {
    synonym: table
    for table, synonyms in _TABLE_SYNONYMS.items()
    for synonym in (table, *synonyms.split())
}


def validate_table(name: str, schema: type[TableSchema], raw_table: Any) -> dict[str, Any]:
    """Return the settings in `raw_table`, validated by `schema` and with defaults.

    Raise a `SpecError` with one line for each error. `name` is the table's name in messages.
    """
    require_table(name, raw_table)
    try:
        return schema.model_validate(raw_table).get_settings()
    except ValidationError as validation_error:
        # A misspelt key also causes a "missing" error, so report the misspelling first.
        errors = sorted(validation_error.errors(), key=lambda error: error["type"] == "missing")
        lines = [_format_error(name, schema, error) for error in errors[:MAX_REPORTED_ERRORS]]
        raise SpecError("\n".join(lines)) from None


def require_table(name: str, value: Any) -> None:
    """Raise `SpecError` unless `value`, which the spec gives for `name`, is a table."""
    if not isinstance(value, dict):
        raise SpecError(
            f"{name}: must be a table, under a line [{name}], not {format_value(value)}"
        )


def suggest_table(name: str, keys: Collection[str]) -> str | None:
    """Return the table that was probably intended by an unknown table `name` with `keys`.

    That is the table with a similar name or synonym, or else the first that has all of `keys`.
    """
    # 0.7 admits two transposed letters in a word of four, and rejects "foo" for "flow".
    if synonym := find_closest_name(name, _TABLES_BY_SYNONYM, cutoff=0.7):
        return _TABLES_BY_SYNONYM[synonym]
    candidates = (table for table, schema in TABLES.items() if {*keys} <= {*schema.list_keys()})
    return next(filter(None, candidates), None) if keys else None


def _format_error(table: str, schema: type[TableSchema], error: Mapping[str, Any]) -> str:
    """Return the message for one pydantic `error` in `table`."""
    key = getattr(error.get("ctx", {}).get("error"), "key", "".join(map(str, error["loc"])))
    if error["type"] == "extra_forbidden" and not table and isinstance(error["input"], dict):
        suggestion = suggest_table(key, error["input"].keys())
        cause = "is not a known table" + (
            f". Did you mean [{suggestion}]?"
            if suggestion
            else f"; the choices are {', '.join(TABLE_NAMES)}"
        )
    elif error["type"] == "extra_forbidden":
        cause = _describe_unknown_key(
            table, key, [*schema.list_keys(), *(() if table else TABLE_NAMES)]
        )
    elif error["type"] == "missing":
        cause = "is required"
    else:
        cause = error["msg"].removeprefix("Value error, ")
    return f"{'.'.join(filter(None, (table, key)))}: {cause}"


def _describe_unknown_key(table: str, key: str, valid_keys: Sequence[str]) -> str:
    """Return the cause for the unknown `key` of `table`, with its right table or spelling."""
    cause = "is not a known key" if table else "is not a known key or table"
    owning_tables = [name for name, schema in TABLES.items() if key in schema.list_keys()]
    if owning_tables and key.lower() not in map(str.lower, valid_keys):
        locations = " or ".join(
            f"in [{name}]" if name else "above the first table" for name in owning_tables
        )
        return f"{cause} here; it belongs {locations}"
    if not table and key.lower() in _TABLES_BY_SYNONYM:
        return f"{cause}. Did you mean the table [{_TABLES_BY_SYNONYM[key.lower()]}]?"
    if suggestion := find_closest_name(key, valid_keys):
        return f"{cause}. Did you mean {suggestion!r}?"
    choices = f"{cause}; the choices are {', '.join(valid_keys)}"
    return choices if table else f"{choices}. A rule's parameters belong in [model]"
