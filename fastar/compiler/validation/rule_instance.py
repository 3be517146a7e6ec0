"""A rule with one model's parameter values, whose compiled functions Python can call."""

from ctypes import CFUNCTYPE, c_double, c_ssize_t, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np

from fastar.compiler.error_messages import get_definition_location
from fastar.compiler.rule_code import RuleCode
from fastar.compiler.signatures import RuleShape
from fastar.compiler.tiles import count_step_rows
from fastar.errors import RuleError
from fastar.model.model import Model
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.vector import WIDE_LANES

# `TILE_FUNCTION_SIGNATURE` and `FORMULA_SIGNATURE` with void pointers, which are faster to pass.
_make_tile_function = cache(CFUNCTYPE(c_double, c_void_p, c_ssize_t, c_void_p))
_make_formula_function = cache(
    CFUNCTYPE(c_double, c_void_p, c_void_p, *[c_ssize_t] * 3, *[c_void_p] * 4)
)


class RuleInstance(NamedTuple):
    """The code of a rule, with the shape and the parameter values of `model`."""

    code: RuleCode
    model: Model
    shape: RuleShape
    values: Floats  # in the shape's `ValueLayout`

    def select_defined_roles(self, roles: tuple[str, ...]) -> tuple[str, ...]:
        """Return those of `roles` for which the rule has a function."""
        return tuple(role for role in roles if role in self.code.functions)

    @property
    def cluster_count(self) -> int:
        """The number of clusters that the rule can distinguish: 1 unless it reads `p.cluster`."""
        return self.model.data.cluster_count if "cluster" in self.shape.reads else 1

    def get_bag_length(self, roles: tuple[str, ...]) -> int:
        """Return the number of patterns on which `roles` must be evaluated together."""
        reads_position = "position" in self.shape.reads and "error" not in roles
        return self.model.L if "bag" in roles or reads_position else 1

    def describe_context(self, lane: Floats) -> list[str]:
        """Return "name = value" for the α, cluster and variables that the rule reads in `lane`."""
        rows, reads = self.shape.rows, self.shape.reads
        scalars = {"alpha": "α", "cluster": "p.cluster"}
        return [
            *(
                f"{scalars[key]} = {lane[getattr(rows, key)]:.3g}"
                for key in reads
                if key in scalars
            ),
            *(
                f"{name} = [{', '.join(f'{value:.3g}' for value in lane[rows.variables :][span])}]"
                for name, span in self.model.variable_slices.items()
            ),
        ]

    def format_d_entry(self, entry: int) -> str:
        """Return the expression, such as "d.J[0, 1]", for index `entry` of the flattened `d`."""
        for name, span in self.model.variable_slices.items():
            if entry < span.stop:
                return f"d.{name}[{entry - span.start}]"
        return "d.J[{}, {}]".format(*divmod(entry - self.model.variable_count, self.model.K))

    def get_address(self, role: str, width: int = WIDE_LANES) -> int:
        """Return the address of the compiled function for `role` and tiles of `width` lanes."""
        return self.code.get_address(role, self.shape, width)

    def apply_to_tiles(self, role: str, tiles: Floats) -> None:
        """Run the per-pattern function of `role` on every lane of tiles[..., row, lane]."""
        assert tiles.flags.c_contiguous
        row_count, width = tiles.shape[-2:]
        function = _make_tile_function(self.get_address(role, width))
        function(tiles.ctypes.data, tiles.size // (row_count * width), self.values.ctypes.data)

    def make_error(self, role: str, cause: str) -> RuleError:
        """Return an error with the location of `role`, `cause` and the parameter values."""
        settings, rule = self.model.settings, self.model.rule
        assignments = ", ".join(f"{name} = {settings[name]!r}" for name in rule.parameters)
        suffix = f" (with {assignments})" if assignments else ""
        return RuleError(f"{get_definition_location(self.code.functions[role])}: {cause}{suffix}")


class FormulaCaller:
    """Calls the formula `role` at the fixed states J[state], for any parameter values.

    Each state has the context of the first lane of its tiles[state, tile, row, lane].
    """

    def __init__(
        self, instance: RuleInstance, role: str, J: Floats, B: Floats, tiles: Floats
    ) -> None:
        assert J.flags.c_contiguous and B.flags.c_contiguous
        (state_count, K, dimension), M, rows = J.shape, len(B), instance.shape.rows
        out = np.zeros((state_count, K * (2 * K + M) + count_step_rows(rows) - K))
        response, diffusion, self.d = np.split(out, [K * (K + M), K * (2 * K + M)], axis=1)
        self.response, self.diffusion = (
            a.reshape(state_count, K, -1) for a in (response, diffusion)
        )
        contexts = tiles[:, 0, rows.alpha :, 0].copy()
        self._function = _make_formula_function(instance.get_address(role))
        self._inputs = J, B, contexts  # keeps the memory behind the addresses alive
        self._arguments = [
            ((j.ctypes.data, B.ctypes.data, K, M, dimension, context.ctypes.data), row.ctypes.data)
            for j, context, row in zip(J, contexts, out, strict=True)
        ]

    def evaluate(self, instance: RuleInstance) -> Floats:
        """Return the formula's value at each state, or NaN where it raised an exception.

        This also sets the attributes `response`, `diffusion` and `d`.
        """
        values = instance.values.ctypes.data
        return np.array(
            [self._function(*leading, values, out, None) for leading, out in self._arguments]
        )
