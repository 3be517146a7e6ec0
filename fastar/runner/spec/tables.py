"""The schema of every table: its keys, with their defaults and bounds."""

from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from fastar.model import get_model_keys
from fastar.model.data import MAX_CLUSTERS
from fastar.model.teachers import get_teachers_class
from fastar.rules.contract import Parameter, Rule
from fastar.runner.spec.values import (
    FLAG,
    INTERVALS,
    MATRIX,
    MAX_OVERLAP,
    TEXT,
    TEXTS,
    make_choice_validator,
    make_integer_validator,
    make_interval_validator,
    make_list_validator,
    make_parameter_validator,
    make_real_validator,
    make_rows_validator,
    make_vector_validator,
)

MAX_ALPHA = 1e30
MAX_OUTPUTS = 1_000_000
MAX_CONTROL_VALUES = 500  # parameters × pieces of [optimum]
_MAX_DATA_VALUE = 1e30  # the largest magnitude in [data]

Matrix = Annotated[Any, MATRIX]
Flag = Annotated[bool, FLAG]
Time = Annotated[float | None, make_real_validator(above=0, at_most=MAX_ALPHA)]
Subspace = Annotated[str | None, make_choice_validator("symmetric", "full", "diagonal")]


class KeyConflictError(ValueError):
    """`key` is inconsistent with other keys of its table."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


class TableSchema(BaseModel):
    """The base of all schemas. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the table's keys as a spec spells them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    def get_settings(self) -> dict[str, Any]:
        """Return the keys that have an explicit or a default value, with these values."""
        items = zip(self.list_keys(), vars(self).values(), strict=True)
        return {key: value for key, value in items if value is not None}


class RootTable(TableSchema):
    """The keys above the first table."""

    title: Annotated[str, TEXT] = ""
    seed: Annotated[int, make_integer_validator(0, 2**63 - 1)] = 0


class StartTable(TableSchema):
    """[start], without the rule's variables."""

    Q0: Matrix = 1.0
    R0: Matrix = 0.0
    random: Flag = False


# The keys of [data] that can have a schedule.
SCHEDULED_DATA = {
    "drift": Parameter(at_least=0, at_most=_MAX_DATA_VALUE),
    "weights": Parameter(at_least=0, at_most=_MAX_DATA_VALUE, size=MAX_CLUSTERS),
}
# The keys of [data] that a threshold can vary.
REAL_DATA = SCHEDULED_DATA | {
    "means": Parameter(at_least=-_MAX_DATA_VALUE, at_most=_MAX_DATA_VALUE),
    **dict.fromkeys(("variances", "spikes"), Parameter(at_least=0, at_most=_MAX_DATA_VALUE)),
}
# The keys of [data] that accept a range.
RANGED_DATA = ("spectrum", "shares", "teacher_shares")


class DataTable(TableSchema):
    """[data]. `build_data` supplies the defaults."""

    drift: Annotated[Any, make_parameter_validator(SCHEDULED_DATA["drift"])] = None
    weights: Annotated[Any, make_parameter_validator(SCHEDULED_DATA["weights"])] = None
    means: Annotated[
        Any, make_rows_validator(at_least=-_MAX_DATA_VALUE, at_most=_MAX_DATA_VALUE)
    ] = None
    variances: Annotated[Any, make_rows_validator(at_least=0, at_most=_MAX_DATA_VALUE)] = None
    spikes: Annotated[Any, make_vector_validator(at_least=0, at_most=_MAX_DATA_VALUE)] = None
    spectrum: Annotated[Any, make_vector_validator(at_least=0, at_most=_MAX_DATA_VALUE)] = None
    shares: Annotated[Any, make_vector_validator(above=0, at_most=_MAX_DATA_VALUE)] = None
    teacher_shares: Annotated[Any, make_vector_validator(at_least=0, at_most=_MAX_DATA_VALUE)] = (
        None
    )


class AlphaTable(TableSchema):
    """[alpha]: the list `at`, or a grid up to `end` that is linear (`step`) or logarithmic."""

    end: Time = None
    first: Time = None
    per_decade: Annotated[int | None, make_integer_validator(1, MAX_OUTPUTS)] = None
    step: Time = None
    at: Annotated[list[float] | None, make_list_validator(at_least=0, at_most=MAX_ALPHA)] = None

    @model_validator(mode="after")
    def _check_spacing(self) -> Self:
        keys = set(self.get_settings())
        for key, allowed in (("at", {"at"}), ("step", {"step", "end"})):
            if key in keys and keys - allowed:
                raise ValueError(f"{key} cannot be combined with {min(keys - allowed)}")
        if not keys & {"end", "at"}:
            raise ValueError("needs end, as in end = 1e4, or a list, as in at = [1, 10, 100]")
        if not keys & {"step", "at"}:
            self.first, self.per_decade = self.first or 0.1, self.per_decade or 20
        return self


class FlowTable(TableSchema):
    """The keys shared by all tables that use the flow."""

    method: Annotated[str, make_choice_validator("auto", "exact", "monte-carlo")] = "auto"
    samples: Annotated[int | None, make_integer_validator(10_000, 1e10)] = None


class TheoryTable(FlowTable):
    """[theory]."""

    rtol: Annotated[float | None, make_real_validator(at_least=1e-12, at_most=0.1)] = None


class SimulationTable(TableSchema):
    """[simulation]."""

    N: Annotated[int, make_integer_validator(1, 1e12)]
    replicas: Annotated[int, make_integer_validator(1, 1e7)] = 1
    end: Time = None
    method: Annotated[str, make_choice_validator("auto", "overlaps", "weights", "diffusion")] = (
        "auto"
    )
    inputs: Annotated[str, make_choice_validator("gaussian", "binary")] = "gaussian"
    test_patterns: Annotated[int, make_integer_validator(0, 1e9)] = 0
    save_weights: Flag = False


class FixedPointsTable(FlowTable):
    """[fixed_points]."""

    subspace: Subspace = None


class FlowFieldTable(FlowTable):
    """[flow_field]."""

    length: Annotated[list[float], make_interval_validator(above=0, at_most=1e15)] = [0.05, 1.5]
    eps_g: Annotated[list[float], make_interval_validator(at_least=0)] = [0.01, 0.5]
    points: Annotated[int, make_integer_validator(2, 1000)] = 21


class ThresholdTable(FlowTable):
    """[threshold]."""

    parameter: Annotated[str, TEXT]
    between: Annotated[list[float], make_interval_validator()]
    kind: Annotated[str, make_choice_validator("learning", "error", "fold")] = "learning"
    alpha: Time = None
    eps_g: Annotated[float | None, make_real_validator(above=0)] = None
    subspace: Subspace = None
    tolerance: Annotated[float, make_real_validator(at_least=1e-12, at_most=0.1)] = 1e-5


class OptimumTable(FlowTable):
    """[optimum]."""

    parameter: Annotated[Any, TEXTS]
    between: Annotated[Any, INTERVALS]
    alpha: Annotated[float, make_real_validator(above=0, at_most=MAX_ALPHA)]
    minimise: Annotated[str, TEXT] = "eps_g"
    at: Annotated[list[float] | None, make_list_validator(at_least=0, at_most=MAX_ALPHA)] = None
    pieces: Annotated[int | None, make_integer_validator(1, MAX_CONTROL_VALUES)] = None
    spacing: Annotated[str | None, make_choice_validator("linear", "log")] = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        parameter_count, at = np.size(self.parameter), self.at or [0.0]
        if np.shape(self.between) != (*np.shape(self.parameter), 2):
            list_form = f"a list with a [low, high] for each of the {parameter_count} parameters"
            raise KeyConflictError(
                "between", f"must be {list_form if np.ndim(self.parameter) else '[low, high]'}"
            )
        if self.at and (self.pieces or self.spacing):
            raise KeyConflictError(
                "at", f"cannot be combined with {'pieces' if self.pieces else 'spacing'}"
            )
        if at[0] != 0 or (np.diff([*at, self.alpha]) <= 0).any():
            raise KeyConflictError(
                "at", f"must start at 0, rise, and stay below alpha = {self.alpha:g}"
            )
        if (value_count := parameter_count * (self.pieces or len(at))) > MAX_CONTROL_VALUES:
            cause = f"gives {value_count:,} values to choose; the limit is {MAX_CONTROL_VALUES}"
            raise KeyConflictError("at" if self.at else "pieces", cause)
        return self


# The tables that produce a result group of the same name, each with the other tables it reads.
GROUPS = {
    "theory": ("model", "data", "start", "alpha"),
    "simulation": ("model", "data", "start", "alpha"),
    "fixed_points": ("model", "data", "start"),
    "flow_field": ("model", "data", "start"),
    "threshold": ("model", "data", "start"),
    "optimum": ("model", "data", "start", "alpha"),
}
# The groups that search over a `parameter`.
SEARCH_GROUPS = ("threshold", "optimum")
# The groups that ignore the initial overlaps: of [start] they read only the rule's variables, and
# Q0 on the sphere.
STARTLESS_GROUPS = ("fixed_points", "flow_field")

# Schemas by table name; "" is the root. The keys of [model], and some of [start], depend on the
# rule: see `build_model_schema` and `build_start_schema`.
TABLES: dict[str, type[TableSchema]] = {
    "": RootTable,
    "data": DataTable,
    "start": StartTable,
    "alpha": AlphaTable,
    "theory": TheoryTable,
    "simulation": SimulationTable,
    "fixed_points": FixedPointsTable,
    "flow_field": FlowFieldTable,
    "threshold": ThresholdTable,
    "optimum": OptimumTable,
}
TABLE_NAMES = ("model", "data", "start", "alpha", *GROUPS, "schedule", "sweep")


@lru_cache(maxsize=32)
def build_model_schema(rule: Rule) -> type[TableSchema]:
    """Return the schema of [model] for `rule`.

    `build_model` supplies the defaults, since some depend on other keys.
    """
    keys: dict[str, tuple[Any, Any]] = {"rule": (Any, ...)}
    for name, declared in get_model_keys(rule).items():
        keys[name] = (
            Annotated[Any, make_parameter_validator(declared)],
            ... if declared.default is None else None,
        )
    for name, default in get_teachers_class(rule).matrix_keys.items():
        keys[name] = Matrix, default
    keys["sphere"] = Flag, None
    return _extend_schema(TableSchema, keys)


@lru_cache(maxsize=32)
def build_start_schema(rule: Rule) -> type[TableSchema]:
    """Return the schema of [start] for `rule`, which supplies the defaults of its variables."""
    variable_field = (
        Annotated[Any, make_vector_validator(at_least=-MAX_OVERLAP, at_most=MAX_OVERLAP)],
        None,
    )
    return _extend_schema(StartTable, dict.fromkeys(rule.variables, variable_field))


def _extend_schema(base: type[TableSchema], keys: dict[str, tuple[Any, Any]]) -> type[TableSchema]:
    """Return `base` extended by `keys`, each given as (annotation, default)."""
    # Keys are aliases, since a rule's parameter may share its name with a method, such as `copy`.
    fields: dict[str, Any] = {
        f"key_{index}": (annotation, Field(default, alias=name))
        for index, (name, (annotation, default)) in enumerate(keys.items())
    }
    return create_model("RuleTable", __base__=base, **fields) if keys else base
