"""Converts a failure of a rule's function into one line with its location and its cause."""

import re
import traceback
from typing import Any

from numba import NumbaError

from fastar import toolkit
from fastar.compiler.adapters import get_definition
from fastar.compiler.dependencies import DependencyGraph
from fastar.compiler.origins import is_from_scipy, is_library_file, list_user_overloads
from fastar.compiler.signatures import SIGNATURES, RuleShape
from fastar.errors import RuleError
from fastar.rules.names import CONTEXT_NAMES

_SIZE_HINTS = {
    "N": "a rule is the same for every N, and fastar divides its steps by √N",
    "K": "the number of students is len(x), or len(J)",
    "M": "the number of teachers is len(y), or len(B)",
}
# Each key is a regular expression for the message of Python or Numba.
_HINTS_BY_PATTERN = {
    r"read-?only|can't set attribute|'(Changes|Parameters)' object|setitem\(Changes": (
        "a rule changes nothing that it reads, and sets only the entries of its steps, as in "
        "f[k] = … or d.{name}[0] = …"
    ),
    r"with a sequence|arrays can be converted|truth value of an array|setitem\(array.*array": (
        "variables and lists are arrays, even of one number, so read them as in p.{name}[0]"
    ),
    r"name 'd' is not defined": "make `d` its last argument",
    r"unify return type.*Tuple": "`step` must return equally many numbers for every pattern",
}


def get_definition_location(function: Any) -> str:
    """Return "file:line" of the definition of `function`."""
    code = get_definition(function).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def get_error_location(error: Exception, function: Any) -> str:
    """Return "file:line" of the innermost user frame of `error`, or else of `function`."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not is_library_file(frame.filename)]
    if not user_frames:
        return get_definition_location(function)
    return f"{user_frames[-1].filename}:{user_frames[-1].lineno}"


def make_python_error(role: str, function: Any, shape: RuleShape, error: Exception) -> RuleError:
    """Return the `RuleError` for `error`, which `function` raised when run as plain Python."""
    if isinstance(error, NumbaError):  # from a decorated helper
        return make_compilation_error(role, function, shape, error)
    signature, first_line = SIGNATURES[role], str(error).partition("\n")[0]
    if isinstance(error, AttributeError) and isinstance(error.obj, shape.get_p_class(signature)):
        cause = _describe_missing_p_field(error.name or "", role, shape)
    elif isinstance(error, AttributeError) and isinstance(error.obj, shape.d_class):
        cause = _describe_missing_d_field(error.name or "", shape)
    elif isinstance(error, TypeError) and _is_argument_mismatch(function, error):
        names = ", ".join(signature.arguments).replace("steps", signature.output_rows)
        names += "[, d]" * signature.may_take_d
        cause = f"a rule's `{role}` takes ({names}), but this one {first_line.partition(' ')[2]}"
    else:
        cause = f"{type(error).__name__} in `{role}`: {first_line}{_find_hint(first_line, shape)}"
    return RuleError(f"{get_error_location(error, function)}: {cause}")


def make_compilation_error(
    role: str, function: Any, shape: RuleShape, error: Exception
) -> RuleError:
    """Return the `RuleError` for `error`, which Numba raised when it compiled `function`.

    It keeps only the first location in the user's code and the first reason of Numba's message.
    """
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    locations = re.findall(r'File "([^"]+)", line (\d+)', text)
    user_locations = (f"{file}:{line}" for file, line in locations if not is_library_file(file))
    location = next(user_locations, get_definition_location(function))
    if unknown := re.search(r"Unknown attribute '(\w+)' of type Parameters\(", text):
        return RuleError(f"{location}: {_describe_missing_p_field(unknown[1], role, shape)}")
    if unknown := re.search(r"Unknown attribute '(\w+)' of type Changes\(", text):
        return RuleError(f"{location}: {_describe_missing_d_field(unknown[1], shape)}")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    reasons = [line for line in lines if not line.startswith("Failed in ")] or [repr(error)]
    if reasons[0].endswith(":") and len(reasons) > 1:
        reasons[0] = f"{reasons[0]} {reasons[1].removeprefix('>>> ')}"
    hint = _suggest_toolkit(function) or _find_hint(reasons[0], shape)
    return RuleError(f"{location}: Numba cannot compile this: {reasons[0][:200]}{hint}")


def _suggest_toolkit(function: Any) -> str:
    """Return a pointer to the toolkit if `function` uses SciPy, or else an empty string."""
    used = (value for _, value in DependencyGraph(function).library_values if callable(value))
    if any(is_from_scipy(value) and not list_user_overloads(value) for value in used):
        return f"; SciPy does not compile, but fastar.toolkit has {', '.join(toolkit.__all__)}"
    return ""


def _is_argument_mismatch(function: Any, error: Exception) -> bool:
    """Return whether `error` concerns the arguments, and arose before `function` was entered."""
    frames = traceback.extract_tb(error.__traceback__)
    filename = get_definition(function).__code__.co_filename
    was_entered = any(frame.filename == filename for frame in frames)
    return "argument" in str(error) and not was_entered


def _describe_missing_p_field(name: str, role: str, shape: RuleShape) -> str:
    variables = (name for name, _ in shape.variables)
    field_names = ", ".join([*shape.layout.names, *variables, *SIGNATURES[role].readable_names])
    cause = f"`{role}` cannot read p.{name}" if name in CONTEXT_NAMES else f"p has no {name!r}"
    hint = f"; {_SIZE_HINTS[name]}" if name in _SIZE_HINTS else ""
    return f"{cause}: in `{role}` it holds {field_names}{hint}"


def _find_hint(reason: str, shape: RuleShape) -> str:
    """Return "; " and the hint of `_HINTS_BY_PATTERN` for `reason`, or an empty string."""
    names = [name for name, _ in (*shape.variables, *shape.layout.lists)]
    hints = (hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.search(pattern, reason))
    hint = next(hints, None)
    if hint is None or ("{name}" in hint and not names):
        return ""
    return "; " + hint.format(name=next(iter(names), ""))


def _describe_missing_d_field(name: str, shape: RuleShape) -> str:
    field_names = ", ".join([*(name for name, _ in shape.variables), "J"])
    return f"d has no {name!r}: it holds {field_names}; declare others in the rule's `variables`"
