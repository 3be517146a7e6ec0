"""Checks that analyse a rule's code without running it."""

from types import FunctionType
from typing import Any

import numba
import numpy as np

from fastar.compiler.adapters import find_parameter, get_definition
from fastar.compiler.error_messages import get_definition_location
from fastar.compiler.origins import get_module_name, is_rule_code, list_user_overloads
from fastar.compiler.rule_code import RuleCode
from fastar.compiler.signatures import SIGNATURES
from fastar.errors import RuleError
from fastar.numerics.jit.introspection import (
    ArrayArgument,
    UnreadableCodeError,
    get_python_function,
)
from fastar.rules.loading import reloaded_rules

_RANDOM_MODULES = ("random", "_random", "secrets", "uuid", "numpy.random")
_ENVIRONMENT_MODULES = ("time", "datetime", "os", "posix", "nt")


def check_reproducibility(code: RuleCode) -> None:
    """Raise `RuleError` if the results of `code` could depend on more than the spec and seed."""
    # After `lib = np`, the bytecode shows only that the attribute `random` of some object is read.
    may_alias = "random" in code.dependencies.attributes - set(code.rule.parameters)
    for function, value in code.dependencies.library_values:
        module, location = get_module_name(value), get_definition_location(function)
        if _is_in_packages(module, _RANDOM_MODULES) or (may_alias and value is np):
            raise RuleError(
                f"{location}: `random` would not follow the seed; declare `normals` or "
                "`uniforms`, and read p.normal or p.uniform"
            )
        if _is_in_packages(module, _ENVIRONMENT_MODULES) or value is numba.get_thread_id:
            raise RuleError(
                f"{location}: `{getattr(value, '__name__', module)}` would not follow the "
                "seed; a rule may depend only on its arguments and on constants"
            )
    reloaded = reloaded_rules.get(code.rule)
    if reloaded and RuleCode(reloaded).dependencies.digest != code.dependencies.digest:
        raise RuleError(
            f"{get_definition_location(code.rule.step)}: the rule reads a constant that changes "
            "each time its file is loaded, and so would not follow the seed; give its generator "
            "a fixed seed"
        )


def _is_in_packages(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def check_step_writes(code: RuleCode, returning_roles: set[str]) -> None:
    """Raise `RuleError` if `code` cannot write a step, or rebinds an output argument.

    `returning_roles` are those that have returned a value. Steps that are always 0 are valid.
    """
    writing_roles = set()
    for role in [role for role in ("step", "bag") if role in code.functions]:
        function, signature = get_python_function(code.functions[role]), SIGNATURES[role]
        arguments = signature.get_arguments(function)
        for output in [name for name in ("steps", "d") if name in arguments]:
            index = find_parameter(function, len(arguments), arguments.index(output))
            try:
                array = ArrayArgument(get_definition(function), index, _resolve_callee)
                if array.may_be_written():
                    writing_roles.add(role)
            except UnreadableCodeError:  # compilation will report the cause
                return
            if location := array.find_rebinding():
                entry = f"{array.name}{'.NAME' * (output == 'd')}[k]"
                raise RuleError(
                    f"{location}: `{array.name} = …` makes a new variable, and "
                    f"sets no step; write `{entry} = …`"
                )
    if "bag" in returning_roles - writing_roles:  # it returns its step instead of writing it
        role = "bag"
    elif not writing_roles:
        role = "step"
    else:
        return
    hint = ", since its return value is not a step" if role in returning_roles else ""
    raise RuleError(
        f"{get_definition_location(code.functions[role])}: `{role}` never sets a step: write "
        f"`{SIGNATURES[role].output_rows}[k] = …`{hint}"
    )


def _resolve_callee(callee: Any) -> FunctionType | None:
    """Return the Python function of `callee` if its code can be analysed, or else None."""
    function = get_python_function(callee)
    is_plain = is_rule_code(function, FunctionType) and not list_user_overloads(function)
    return function if is_plain else None
