"""The identity of a rule, as a result records it.

Two rules are the same if they have equal declarations and constants, and either equal bytecode or
equal normalised source. Bytecode exists wherever a function runs, and source outlasts versions of
Python. When neither matches, the rule counts as changed.
"""

import __future__

import ast
import warnings
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, fields, replace
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastar import toolkit
from fastar.compiler.bytecode import Constant, describe_code, resolve_references, walk_code
from fastar.compiler.dependencies import DependencyGraph
from fastar.compiler.origins import get_module_name, is_from_fastar
from fastar.compiler.signatures import get_rule_functions
from fastar.rules.contract import (
    Exact,
    KnownTerm,
    Observable,
    Parameter,
    Rule,
    SignsClaim,
    Variable,
)
from fastar.rules.loading import get_imported_built_ins
from fastar.rules.sources import get_executed_text, list_source_versions

_Declaration = Rule | Parameter | Variable | Observable | Exact | KnownTerm
_Definition = ast.FunctionDef | ast.Lambda
_ORDERED_FIELDS = ("variables", "observables")  # a saved state holds them in the order of the rule


class RuleIdentity(NamedTuple):
    """Two digests of a rule, either of which identifies it, and its source text."""

    digest: str  # with the functions' bytecode
    source_digest: str | None  # with their normalised source, if that is available for all
    source: str  # for display only


def compute_rule_identity(rule: Rule) -> RuleIdentity:
    """Return the digests of `rule`, and the source of its functions other than fastar's own."""
    graph = _RuleDependencyGraph(rule)
    for name, built_in in get_imported_built_ins().items():
        if _RuleDependencyGraph(built_in).description == graph.description:
            graph.description = name
    definitions = list(map(_find_definition, graph.functions))
    bodies = [ast.unparse(definition) for definition in definitions if definition]
    texts = [
        *map(_format_function, graph.functions, definitions, strict=True),
        *map(_format_partial, graph.partials),
    ]
    return RuleIdentity(
        graph.compute_digest(describe_code(function.__code__) for function in graph.functions),
        graph.compute_digest(bodies) if all(definitions) else None,
        "\n\n".join(dict.fromkeys(texts)),
    )


class _RuleDependencyGraph(DependencyGraph):
    """Also describes a rule's declaration, and fastar's functions only by their public names."""

    def __init__(self, rule: Rule) -> None:
        self._public_names = list_public_names()
        super().__init__(rule)

    def _describe(self, value: Any) -> str:
        if isinstance(value, FunctionType) and is_from_fastar(value):
            import_path = f"{get_module_name(value)}.{value.__qualname__}"
            return self._public_names.get(_get_code_key(value), import_path)
        if isinstance(value, ModuleType) and is_from_fastar(value):
            return value.__name__
        return super()._describe(value)

    def _decompose(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, _Declaration):
            return type(value).__name__, _list_declared_fields(value)
        return super()._decompose(value)


def list_public_names() -> dict[tuple[str, CodeType], str]:
    """Return the names by which users reach fastar's functions, such as "ar step".

    They do not change when fastar's source is renamed or moved.
    """
    functions: dict[str, Any] = {f"toolkit {n}": getattr(toolkit, n) for n in toolkit.__all__}
    for name, rule in get_imported_built_ins().items():
        parts: dict[str, Any] = get_rule_functions(rule)
        parts |= {f"default of {key}": value.default for key, value in rule.parameters.items()}
        parts |= dict(_list_declared_fields(rule.exact)) if rule.exact else {}
        functions |= {f"{name} {key}": part for key, part in parts.items()}
    return {_get_code_key(f): name for name, f in functions.items() if callable(f)}


def _get_code_key(function: FunctionType) -> tuple[str, CodeType]:
    """Return a key that is equal for a copy of `function` that was pickled by value."""
    return get_module_name(function), function.__code__


def _list_declared_fields(declaration: _Declaration) -> list[tuple[str, Any]]:
    """Return the fields that differ from their defaults, since a later fastar may have more."""
    if isinstance(declaration, Parameter):  # bounds only validate, so they cannot change a result
        default = declaration.default
        default = float(default) if isinstance(default, int) else default
        bounds: dict[str, Any] = dict.fromkeys(("at_least", "above", "at_most", "below"))
        declaration = replace(declaration, default=default, **bounds)
    declared = []
    for field in fields(declaration):
        value = getattr(declaration, field.name)
        if field.default_factory is not MISSING:  # a mapping
            items = list(value.items())
            value = (items if field.name in _ORDERED_FIELDS else sorted(items)) or field.default
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if value != field.default and not isinstance(value, SignsClaim):  # implied by the functions
            declared.append((field.name, value))
    return sorted(declared)


def _format_function(function: FunctionType, definition: _Definition | None) -> str:
    """Return the file of `function` if fastar executed it, or else `definition` and its constants.

    Any other file may have been edited since its import, so the constants and defaults are printed
    from their values. This sets the defaults of `definition`.
    """
    if text := get_executed_text(function):
        return text
    if definition is None:
        return f"# The source of {function.__name__} is not available, or has been edited."
    arguments, keywords = definition.args, function.__kwdefaults__ or {}
    arguments.defaults = [ast.Name(_format_value(value)) for value in function.__defaults__ or ()]
    arguments.kw_defaults = [
        ast.Name(_format_value(keywords[each.arg])) if each.arg in keywords else None
        for each in arguments.kwonlyargs
    ]
    constants = [
        f"{name} = {_format_value(value)}"
        for name, value in resolve_references(function).items()
        if isinstance(value, Constant)
    ]
    return "\n".join([*constants, ast.unparse(definition)])


def _format_partial(function: partial[Any]) -> str:
    keywords = (f"{name}={_format_value(value)}" for name, value in function.keywords.items())
    return (
        f"# partial({', '.join([*map(_format_value, (function.func, *function.args)), *keywords])})"
    )


def _format_value(value: Any) -> str:
    """Return the `repr` of a constant, the name of a function, or "..." for anything else."""
    with np.printoptions(floatmode="unique"):
        is_literal = value is None or isinstance(value, Constant | str)
        return repr(value) if is_literal else getattr(value, "__name__", "...")


def _find_definition(function: FunctionType) -> _Definition | None:
    """Return the normalised syntax tree of `function`, or None if no known text compiles to it.

    The tree has no decorators, defaults, annotations or docstrings. Decorators and defaults have
    been evaluated, and count by their values.
    """
    code = function.__code__
    for text in list_source_versions(function):
        for node in _parse_definitions(text):
            if getattr(node, "name", "<lambda>") == code.co_name:
                definition = _strip_header(deepcopy(node))
                if _compiles_to(definition, code):
                    return _Normaliser().visit(definition)
    return None


@lru_cache(maxsize=32)
def _parse_definitions(text: str) -> list[_Definition]:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, _Definition)]
    return []


def _strip_header(definition: _Definition) -> _Definition:
    """Remove from `definition` all that is evaluated outside its body, and return it."""
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    if isinstance(definition, ast.FunctionDef):
        definition.decorator_list, definition.type_params, definition.returns = [], [], None
    return definition


def _compiles_to(definition: _Definition, code: CodeType) -> bool:
    """Return whether `definition` gives the bytecode `code`, with the same free variables."""
    module: Any = ast.parse(f"def enclosing({', '.join(code.co_freevars)}): pass")
    if isinstance(definition, ast.Lambda):
        module.body[0].body = [ast.copy_location(ast.Return(definition), definition)]
    else:
        is_free = definition.name in code.co_freevars  # as in a recursive closure
        module.body[0].body = [*([] if is_free else [ast.Global([definition.name])]), definition]
    flags = code.co_flags & __future__.annotations.compiler_flag
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        compiled = compile(ast.fix_missing_locations(module), "", "exec", flags, dont_inherit=True)
        _, _, candidate, *_ = walk_code(compiled)
        return describe_code(candidate) == describe_code(code)
    return False


class _Normaliser(ast.NodeTransformer):
    """Removes docstrings, and the annotations of local variables."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Assign([node.target], node.value, lineno=node.lineno) if node.value else node
