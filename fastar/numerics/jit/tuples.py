"""A calling convention that passes fastar's large named tuples by address.

Numba flattens a tuple into one argument per scalar, and an array has seven or more. Nested tuples
then give calls with hundreds of arguments, on which LLVM spends most of its time. The semantics
remain those of passing by value: tuples are immutable, and a routine loads the fields that it uses
in its entry block, so that no store to an array can force a reload.
"""

from collections import Counter
from typing import Any

from llvmlite import ir as llvm
from numba import types
from numba.extending import models, register_model

from fastar.numerics.jit.internals import Lower, cgutils, ir

_MAX_SCALARS_BY_VALUE = 8


class _ByAddressModel(models.TupleModel):
    def get_argument_type(self) -> Any:
        return self.get_value_type().as_pointer()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return _find_address(builder, value) or cgutils.alloca_once_value(builder, value)

    def from_argument(self, builder: Any, address: Any) -> Any:
        return _load_with_address(builder, address)


@register_model(types.NamedTuple)
def _choose_model(manager: Any, tuple_type: Any) -> Any:
    """Return the data model of `tuple_type`.

    Tuples of other packages keep Numba's convention, on which their cached code relies.
    """
    by_value = models.TupleModel(manager, tuple_type)
    is_fastar_tuple = tuple_type.instance_class.__module__.startswith("fastar.")
    is_large = _count_scalars(by_value.get_value_type()) > _MAX_SCALARS_BY_VALUE
    return _ByAddressModel(manager, tuple_type) if is_fastar_tuple and is_large else by_value


class TupleFieldLower(Lower):
    """A lowering that loads only the used fields of a tuple, and passes inner tuples uncopied."""

    def init(self) -> None:
        super().init()
        if not self.context.enable_nrt:  # reference counting needs a stack slot per variable
            # Numba would copy these to stack slots, which loses a tuple's `source_address`.
            self._singly_assigned_vars |= _find_entry_only_variables(self.blocks)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        value = super().lower_expr(result_type, expression)
        if isinstance(value, llvm.ExtractValue):
            with self.builder.goto_entry_block():
                if address := _find_address(self.builder, value):
                    return _load_with_address(self.builder, address)
        return value


def _count_scalars(llvm_type: Any) -> int:
    return (
        sum(map(_count_scalars, llvm_type.elements)) if isinstance(llvm_type, llvm.Aggregate) else 1
    )


def _load_with_address(builder: Any, address: Any) -> Any:
    """Load the value at `address`, and record the address on it for `_find_address`."""
    value = builder.load(address)
    value.source_address = address
    return value


def _find_address(builder: Any, value: Any) -> Any:
    """Return the address of `value` if it is part of an argument passed by address, else None."""
    if not isinstance(value, llvm.ExtractValue):
        return getattr(value, "source_address", None)
    parent = _find_address(builder, value.aggregate)
    return parent and cgutils.gep_inbounds(builder, parent, 0, *value.indices)


def _find_entry_only_variables(blocks: dict[int, Any]) -> set[str]:
    """Return the variables that are assigned exactly once, in the first of `blocks`."""

    def list_targets(block: Any) -> list[str]:
        return [statement.target.name for statement in block.find_insts(ir.Assign)]

    counts = Counter(name for block in blocks.values() for name in list_targets(block))
    return {name for name in list_targets(blocks[min(blocks)]) if counts[name] == 1}
