"""A rule's functions at one moment, and their compiled wrappers for any `RuleShape`."""

import hashlib
from typing import Any

from fastar.compiler.codegen import WrapperDefinition, compile_wrapper
from fastar.compiler.dependencies import DependencyGraph
from fastar.compiler.error_messages import make_compilation_error
from fastar.compiler.parameter_values import ArrayDeclaration, ValueLayout
from fastar.compiler.signatures import SIGNATURES, RuleShape, UnitCounts, get_rule_functions
from fastar.compiler.tiles import TileRows, make_tile_rows
from fastar.model.model import Model
from fastar.rules.contract import Rule
from fastar.rules.names import CONTEXT_NAMES

# By the digest of the rule's code, the role and the shape.
_compiled_wrappers: dict[tuple[str, str, RuleShape], Any] = {}
_NO_ROWS = TileRows(*[0] * len(TileRows._fields))


def get_unit_counts(model: Model) -> UnitCounts:
    """Return K, M and the number of tracked teachers of `model`."""
    return model.K, model.M, len(model.teachers.T)


class RuleCode:
    """The functions of `rule`. Each instance analyses them anew, so it detects edited helpers."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.functions = rule, get_rule_functions(rule)
        self.dependencies = DependencyGraph(self.functions)
        self._addresses: dict[tuple[str, UnitCounts, int], int] = {}

    def make_shape(self, model: Model, tuple_length: int) -> RuleShape:
        """Return the shape for `model`. `tuple_length` is as in `RuleShape`."""
        rule, attributes = self.rule, self.dependencies.attributes
        reads = tuple(name for name in CONTEXT_NAMES if name in attributes)
        takes_d = any(
            "d" in SIGNATURES[role].get_arguments(function)
            for role, function in self.functions.items()
        )
        sets_dJ = takes_d and "J" in attributes
        variables = tuple(
            ArrayDeclaration(name, variable.size) for name, variable in rule.variables.items()
        )
        rows = make_tile_rows(model, reads, sets_dJ, max(tuple_length, 1))
        layout, sizes = ValueLayout.from_rule(rule), get_unit_counts(model)
        return RuleShape(layout, variables, reads, sets_dJ, tuple_length, sizes, rows)

    def get_address(self, role: str, shape: RuleShape, width: int) -> int:
        """Return the address of the C function for `role`, which is compiled on first use.

        It takes tiles of `width` lanes, unless it is a formula.
        """
        if (request := (role, shape.sizes, width)) not in self._addresses:
            self._addresses[request] = self._get_wrapper(role, shape, width).address
        return self._addresses[request]

    def _get_wrapper(self, role: str, shape: RuleShape, width: int) -> Any:
        if SIGNATURES[role].is_tiled:
            shape = shape._replace(width=width)
        else:  # formulas take their sizes at run time
            shape = shape._replace(sizes=(0, 0, 0), rows=_NO_ROWS)
        if (inputs := (self.dependencies.digest, role, shape)) not in _compiled_wrappers:
            key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
            _compiled_wrappers[inputs] = self._compile_wrapper(role, shape, key)
        return _compiled_wrappers[inputs]

    def _compile_wrapper(self, role: str, shape: RuleShape, key: str) -> Any:
        function, signature = self.functions[role], SIGNATURES[role]
        digest = self.dependencies.digest
        # A tile function vectorises only without heap allocation, so try that first.
        for uses_heap in (False, True) if signature.is_tiled else (True,):
            definition = WrapperDefinition(function, signature, shape, uses_heap, digest)
            try:
                return compile_wrapper(definition, key)
            except Exception as error:
                last_error = error
        raise make_compilation_error(role, function, shape, last_error) from None
