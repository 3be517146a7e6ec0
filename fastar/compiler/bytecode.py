"""Analyses bytecode: the names that a function reads, and a canonical text of its instructions.

It also rewrites one pattern of bytecode that Numba cannot type.
"""

import builtins
import dis
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

Constant = int | float | complex | tuple | np.generic | np.ndarray

# Whether these are present depends on line breaks, and on where a module was imported.
_LAYOUT_OPERATIONS = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL"}
# The argument of these is an index or a distance, which `dis` resolves to its meaning.
_RESOLVED_OPCODES = {*dis.haslocal, *dis.hasfree, *dis.hasname, *dis.hasconst, *dis.hasjump}
_CODE_UNIT_BYTES = 2  # an opcode and its argument


class ExternalNames(NamedTuple):
    """The names that a function reads other than its local variables."""

    paths: tuple[tuple[str, ...], ...]  # from a global or enclosed name, as ("np", "random")
    attributes: frozenset[str]  # read from any other object, such as the `alpha` of `p.alpha`

    @property
    def member_names(self) -> frozenset[str]:
        """All names that the function may read from a module."""
        return self.attributes.union(*(path[1:] for path in self.paths))


@cache
def find_external_names(code: CodeType) -> ExternalNames:
    """Return the external names of `code` and of the functions defined within it."""
    paths: list[list[str]] = []
    attributes = set()
    for inner_code in walk_code(code):
        is_on_path = False
        for instruction in dis.get_instructions(inner_code):
            if instruction.opname == "LOAD_GLOBAL" or (
                instruction.opname == "LOAD_DEREF" and instruction.argval in code.co_freevars
            ):
                paths.append([instruction.argval])
                is_on_path = True
            elif instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                is_on_path = False
            elif is_on_path := is_on_path and not instruction.is_jump_target:
                paths[-1].append(instruction.argval)
            else:
                attributes.add(instruction.argval)
    return ExternalNames(tuple(dict.fromkeys(map(tuple, paths))), frozenset(attributes))


def get_outer_values(function: FunctionType) -> dict[str, Any]:
    """Return the global, enclosed and built-in values that `function` loads, by name."""
    code, values = function.__code__, {}
    enclosed = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for name, *_ in find_external_names(code).paths:
        if name in enclosed:
            with suppress(ValueError):  # the cell is empty
                values[name] = enclosed[name].cell_contents
        elif name in function.__globals__:
            values[name] = function.__globals__[name]
        elif hasattr(builtins, name):
            values[name] = getattr(builtins, name)
    return values


def resolve_references(function: FunctionType) -> dict[str, Any]:
    """Return the outer values of `function` by name, sorted.

    The modules, callables and constants that it takes from a module have names like "np.random".
    """
    values = get_outer_values(function)
    for name, *attributes in find_external_names(function.__code__).paths:
        value = values.get(name)
        for attribute in attributes:
            if not isinstance(value, ModuleType):
                break
            name, value = f"{name}.{attribute}", getattr(value, attribute, None)
            if callable(value) or isinstance(value, ModuleType | Constant):
                values[name] = value
    return dict(sorted(values.items()))


def describe_code(code: CodeType) -> str:
    """Return the parameters and instructions of `code` as text.

    It does not depend on the function's name, file, docstring or line numbers, or on whether its
    module was compiled whole or, as in a notebook, one statement at a time.
    """
    bytecode = dis.Bytecode(code)
    operations: list[tuple[str, Any]] = []
    indices = {}  # into `operations`, by offset
    for instruction in bytecode:
        indices[instruction.offset] = len(operations)
        operations += _split_instruction(instruction)
    operations = [
        (name, indices[operand] if dis.opmap[name] in dis.hasjump else operand)
        for name, operand in operations
    ]
    handlers = [
        [indices.get(offset) for offset in entry[:3]]
        for entry in vars(bytecode)["exception_entries"]
    ]
    parameters = *inspect.getargs(code), code.co_argcount, code.co_posonlyargcount
    return repr((parameters, operations, handlers))


def _split_instruction(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    """Return the names and operands of the operations that `instruction` performs."""
    name = instruction.opname.replace("_BORROW", "")
    opcode, operand = instruction.opcode, instruction.argval
    if name in _LAYOUT_OPERATIONS:
        return []
    if opcode in dis.haslocal and isinstance(operand, tuple):  # as LOAD_FAST_LOAD_FAST
        return list(zip(re.findall("[A-Z]+_FAST", name), operand, strict=True))
    if isinstance(operand, CodeType):
        return [(name, describe_code(operand))]
    if isinstance(operand, frozenset):
        return [(name, sorted(map(repr, operand)))]
    return [(name, operand if opcode in _RESOLVED_OPCODES else instruction.arg)]


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and then the code of every function defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def merge_duplicated_returns(code: CodeType) -> CodeType:
    """Return `code`, with each copy of a return sequence replaced by a jump to the last copy.

    CPython copies the last few instructions of `return make(0 if c else x)` into both branches of
    the conditional. Numba then types `make` once for an int and once for a float, and cannot unify
    the results. With one shared copy it unifies 0 and x first, as it does for any other
    conditional.
    """
    instructions, bytecode = list(dis.get_instructions(code)), bytearray(code.co_code)
    ends = [i for i, each in enumerate(instructions) if each.opname == "RETURN_VALUE"]
    last_ends = {instructions[end].positions: end for end in ends}
    for end in ends:
        last = last_ends[instructions[end].positions]
        if end != last and (length := _count_shared_instructions(instructions, end, last)) > 1:
            start, stop = instructions[end - length + 1].start_offset, instructions[end].end_offset
            target = instructions[last - length + 1].start_offset
            high, low = divmod((target - start) // _CODE_UNIT_BYTES - 2, 256)
            jump = bytes([dis.EXTENDED_ARG, high, dis.opmap["JUMP_FORWARD"], low])
            padding = bytes([dis.opmap["NOP"], 0]) * (
                (stop - start - len(jump)) // _CODE_UNIT_BYTES
            )
            bytecode[start:stop] = jump + padding
    constants = tuple(
        merge_duplicated_returns(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    )
    return code.replace(co_code=bytes(bytecode), co_consts=constants)


def _count_shared_instructions(instructions: list[dis.Instruction], end: int, last: int) -> int:
    """Return how many instructions up to index `end` are copies of those up to index `last`."""
    count = 0
    for copy, original in zip(instructions[end::-1], instructions[last::-1], strict=False):
        is_copy = all(
            getattr(copy, field) == getattr(original, field)
            for field in ("opcode", "arg", "positions")
        )
        if not is_copy or copy.jump_target is not None:
            break
        count += 1
        if copy.is_jump_target:
            break
    return count
