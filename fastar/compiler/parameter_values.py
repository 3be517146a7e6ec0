"""The array of doubles that passes a model's parameters to a rule, and their schedules."""

from collections.abc import Container, Iterator
from itertools import cycle
from typing import Any, NamedTuple, Self

import numpy as np

from fastar.model.data import DRIFT_KEY, WEIGHTS_KEY
from fastar.model.model import Model
from fastar.model.schedule import Schedule, evaluate_schedule, find_segment, is_ramp, split_schedule
from fastar.numerics.arrays import Floats, Integers
from fastar.numerics.jit.compilation import routine
from fastar.numerics.jit.intrinsics import prevent_inlining
from fastar.rules.contract import Parameter, Rule, Size, resolve_size

# These are registered with Numba here, since plots import `model` and must not import Numba.
for _function in (find_segment, is_ramp, evaluate_schedule):
    routine(_function)

NOT_SCHEDULED = _NO_INDEX = -1

# One scheduled number: its index in a `ValueLayout` or `_NO_INDEX`, its range of columns in
# `ScheduleTable.breakpoints`, and the remaining fields of its `Schedule`.
_ENTRY_DTYPE = np.dtype(
    [("value_index", "i8"), ("start", "i8"), ("stop", "i8"), ("shape", "i8"), ("period", "f8")]
)


class ScalarParameter(NamedTuple):
    """A parameter that occupies one entry of the value array."""

    name: str
    is_integer: bool
    value_index: int
    choice_count: int = 0  # the number of its `choices`; its value is an index into them


class ArrayDeclaration(NamedTuple):
    """A list parameter or a variable, with its declared size."""

    name: str
    size: Size


def _make_consecutive_slices(
    arrays: tuple[ArrayDeclaration, ...], K: int, M: int, first: int = 0
) -> dict[str, slice]:
    slices = {}
    for name, size in arrays:
        slices[name] = slice(first, first := first + resolve_size(size, K, M))
    return slices


class ValueLayout(NamedTuple):
    """The order of the value array: the scalars including L, then the lists, then T."""

    scalars: tuple[ScalarParameter, ...]
    lists: tuple[ArrayDeclaration, ...]

    @classmethod
    def from_rule(cls, rule: Rule) -> Self:
        """Return the layout of the parameters of `rule`."""
        scalar_parameters = {
            name: parameter for name, parameter in rule.parameters.items() if parameter.size is None
        }
        scalars = [
            ScalarParameter(
                name,
                bool(parameter.choices) or (parameter.integer and not parameter.infinite),
                index,
                len(parameter.choices),
            )
            for index, (name, parameter) in enumerate(
                (scalar_parameters | {"L": Parameter(integer=True)}).items()
            )
        ]
        lists = (
            ArrayDeclaration(name, parameter.size)
            for name, parameter in rule.parameters.items()
            if parameter.size is not None
        )
        return cls(tuple(scalars), tuple(lists))

    @property
    def names(self) -> tuple[str, ...]:
        return (*(scalar.name for scalar in self.scalars), *(name for name, _ in self.lists))

    def get_slices(self, K: int, M: int) -> dict[str, slice]:
        """Return the slice of each parameter, for `K` students and `M` teachers."""
        scalars = {name: slice(index, index + 1) for name, _, index, _ in self.scalars}
        return scalars | _make_consecutive_slices(self.lists, K, M, len(scalars))

    def pack(self, model: Model) -> Floats:
        """Return the value array of `model`."""
        numbers = model.parameter_values | {"L": model.L}
        scalars = [float(numbers[scalar.name]) for scalar in self.scalars]
        lists = (numbers[name] for name, _ in self.lists)
        return np.concatenate([scalars, *lists, model.teachers.T.ravel()])

    def unpack(self, values: Floats, K: int, M: int) -> dict[str, Any]:
        """Return the parameters in `values` by name, without T."""
        arrays = {name: values[span] for name, span in self.get_slices(K, M).items()}
        return arrays | {
            name: int(values[index]) if is_integer else values[index]
            for name, is_integer, index, _ in self.scalars
        }

    def iterate_indices(self, names: Container[str], K: int, M: int) -> Iterator[int]:
        """Yield the indices in the value array of the parameters `names`."""
        for name, span in self.get_slices(K, M).items():
            yield from range(span.start, span.stop) if name in names else ()

    def permute_units(self, values: Floats, students: Integers, teachers: Integers) -> Floats:
        """Return `values` with its per-unit lists and T in the orders `students` and `teachers`."""
        permuted, orders = values.copy(), {"K": students, "M": teachers}
        slices, T = self.get_slices(len(students), len(teachers)), np.s_[-(len(teachers) ** 2) :]
        for name, size in self.lists:
            permuted[slices[name]] = values[slices[name]][orders.get(str(size), ...)]
        permuted[T] = values[T].reshape(len(teachers), -1)[np.ix_(teachers, teachers)].ravel()
        return permuted


class ScheduleTable(NamedTuple):
    """A model's schedules for kernels. It is read-only, so threads at different α can share it."""

    entries: Any  # a record of `_ENTRY_DTYPE` for each scheduled number
    breakpoints: Floats  # the rows `at` and `values` of all schedules, concatenated
    # Indices into `entries`, or `NOT_SCHEDULED`, for the values that engines use themselves:
    decay: int
    drift: int
    weights: int  # of the first cluster

    @classmethod
    def from_model(cls, model: Model, layout: ValueLayout) -> Self:
        """Return the table of the schedules of `model`, whose parameters have `layout`."""
        value_indices = {
            DRIFT_KEY: [_NO_INDEX],
            WEIGHTS_KEY: [_NO_INDEX] * model.data.cluster_count,
        }
        for name, span in layout.get_slices(model.K, model.M).items() if model.schedules else ():
            value_indices[name] = list(range(span.start, span.stop))
        records: list[tuple[Any, ...]] = []
        first_entries, breakpoints, end = {}, [np.zeros((2, 0))], 0
        for name, schedule in model.schedules.items():
            first_entries[name] = len(records)
            for index, (at, values, shape, period) in zip(
                value_indices[name], cycle(split_schedule(schedule))
            ):
                breakpoints.append(np.array([at, values]))
                records.append((index, end, end := end + len(at), shape, period))
        engine_entries = (
            first_entries.get(name, NOT_SCHEDULED)
            for name in (model.rule.decay or "", DRIFT_KEY, WEIGHTS_KEY)
        )
        return cls(
            np.array(records, _ENTRY_DTYPE), np.concatenate(breakpoints, axis=1), *engine_entries
        )


@routine
def get_scheduled_value(table: ScheduleTable, entry: int, alpha: float) -> float:
    """Return the value at `alpha` of the scheduled number `table.entries[entry]`."""
    prevent_inlining()
    record, breakpoints = table.entries[entry], table.breakpoints
    at = breakpoints[0, record.start : record.stop]
    values = breakpoints[1, record.start : record.stop]
    return evaluate_schedule(Schedule(at, values, record["shape"], record.period), alpha)


@routine
def write_values(table: ScheduleTable, constants: Floats, alpha: float, out: Any) -> None:
    """Copy `constants` to the pointer `out`, with the scheduled ones evaluated at `alpha`."""
    for index in range(len(constants)):
        out[index] = constants[index]
    for entry in range(len(table.entries)):
        if table.entries[entry].value_index != _NO_INDEX:
            out[table.entries[entry].value_index] = get_scheduled_value(table, entry, alpha)
