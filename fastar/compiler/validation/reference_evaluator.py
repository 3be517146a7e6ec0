"""Runs a rule as plain Python, where errors have tracebacks, as a reference for compiled code."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from fastar.compiler.error_messages import (
    get_definition_location,
    get_error_location,
    make_python_error,
)
from fastar.compiler.function_copies import make_python_copy
from fastar.compiler.origins import is_from_fastar
from fastar.compiler.signatures import SIGNATURES
from fastar.compiler.tiles import count_result_rows, count_step_rows
from fastar.compiler.validation.inputs import (
    count_draws_per_pattern,
    get_teacher_vectors,
    make_tiles,
)
from fastar.compiler.validation.rule_instance import FormulaCaller, RuleInstance
from fastar.errors import RuleError
from fastar.model.state import Students
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.vector import WIDE_LANES

_Number = int | float | np.integer | np.floating | np.bool
_RELATIVE_TOLERANCE = 1e-5  # of the largest value: enough for a helper in single precision


def check_near_state(
    instance: RuleInstance, widths: Mapping[str, int], students: Students, alpha: float
) -> None:
    """Raise the first `RuleError` that occurs at or near `students`, at `alpha`.

    `widths` holds the roles that are in use, each with the width of its tiles.
    """
    # A flow stops just before the states where its rule fails, so also check perturbed states.
    rng = np.random.default_rng(0)
    perturbations = [1e-6 * rng.standard_normal((3, *part.shape)) for part in students]
    nearby = [
        (
            Students(
                *(a * (1 + sign * n[i]) for a, n in zip(students, perturbations, strict=True))
            ),
            2 * WIDE_LANES,
        )
        for sign in (1, -1)
        for i in range(3)
    ]
    for state, pattern_count in [(students, 96 * WIDE_LANES), *nearby]:
        evaluator = ReferenceEvaluator(instance, state, alpha, pattern_count)
        evaluator.evaluate_all(widths)
        for role, width in widths.items():
            evaluator.compare_compiled(role, width)


class ReferenceEvaluator:
    """Evaluates a rule on `pattern_count` random patterns, at `students` and `alpha`.

    For `compare_compiled`, `pattern_count` must be a multiple of the tile width. The outputs of a
    function are an array [entry, pattern]: its return values, and then the arrays that it writes.
    """

    def __init__(
        self, instance: RuleInstance, students: Students, alpha: float, pattern_count: int
    ) -> None:
        self._instance, self._states, self._alpha = instance, students.select(None), alpha
        self._J, self._tuple_length = np.array(students.J[0], order="C"), 0
        draw_count = count_draws_per_pattern(instance.model, self._J.shape[1])
        self._draws = np.random.default_rng(0).standard_normal((1, 1, draw_count, pattern_count))
        self._outputs: dict[str, Floats] = {}  # [the results and then the steps, pattern]
        self._arithmetic_errors: dict[str, RuleError] = {}
        self.returning_roles: set[str] = set()  # the roles that have returned a value

    def evaluate_all(self, used_roles: Container[str]) -> None:
        """Run the functions as Python. Raise `RuleError` if one fails or gives a non-finite value.

        `averages` runs only if it is in `used_roles`.
        """
        for role, function in self._instance.code.functions.items():
            # Unused averages need not be valid, and fastar's own can take minutes in Python.
            if role == "averages" and (role not in used_roles or is_from_fastar(function)):
                continue
            try:
                self._outputs[role] = self._evaluate_in_python(
                    role, float, self._make_patterns(role)
                )
            except RuleError as error:
                if (outputs := self._evaluate_with_python_floats(role)) is None:
                    raise error from None
                self._outputs[role] = outputs

    def compare_compiled(self, role: str, width: int) -> None:
        """Raise `RuleError` if `role`, compiled for `width` lanes, differs from `evaluate_all`."""
        if role not in self._outputs:
            return
        expected, actual = self._outputs[role], self._evaluate_compiled(role, width)
        if (np.isnan(expected) & ~np.isfinite(actual)).any():
            raise self._arithmetic_errors[role]
        if (mismatches := _find_mismatches(actual, expected)).any():
            python_float_outputs = self._evaluate_with_python_floats(role)
            if python_float_outputs is None or _find_mismatches(actual, python_float_outputs).any():
                largest = abs(expected[mismatches]).argmax()
                python, numba = expected[mismatches][largest], actual[mismatches][largest]
                hint = ", whose integers have 64 bits and no negative powers; use floats"
                raise self._instance.make_error(
                    role,
                    f"`{role}` gives {python:.6g} in Python but {numba:.6g} in Numba"
                    + (hint if np.isnan(numba) else ""),
                )

    def find_tuple_length(self) -> int:
        """Return the length of the tuple that `step` returns, or 0 for a number.

        Errors are ignored, since `evaluate_all` reports them.
        """
        for number_type in (float, object):
            with suppress(RuleError):
                self._evaluate_in_python("step", number_type, self._make_patterns("step"))
                break
        return self._tuple_length

    def evaluate_on_signs(self) -> Floats:
        """Return the result of `step` for each sign vector. `pattern_count` must be 2^(K + M)."""
        field_count = self._instance.shape.rows.f
        patterns = self._make_patterns("step")
        bits = np.arange(2**field_count) >> np.arange(field_count)[:, None] & 1
        patterns[:field_count] = 1 - 2 * bits
        return self._evaluate_with_fallback("step", patterns)[0]

    def compute_variable_steps(self) -> Floats:
        """Return the variables' steps [entry, pattern], for `step` and then for `bag`."""
        model, steps = self._instance.model, []
        for role in self._instance.select_defined_roles(("step", "bag")):
            self._outputs[role] = self._evaluate_with_fallback(role, self._make_patterns(role))
            steps.append(self._outputs[role][self._count_results(role) + model.K :])
        return np.nan_to_num(np.hstack(steps)[: model.variable_count])

    def _evaluate_with_fallback(self, role: str, patterns: Floats) -> Floats:
        """Return the outputs of `role` for Python floats, or for NumPy's if that fails."""
        try:
            return self._evaluate_in_python(role, object, patterns)
        except RuleError:
            return self._evaluate_in_python(role, float, patterns)

    def _evaluate_with_python_floats(self, role: str) -> Floats | None:
        """Return the outputs of `role` for Python floats, or None if it fails on them.

        For these, as in Numba, `(x[0] > 0) + (x[1] > 0)` is a count. For NumPy's it is an `or`.
        """
        try:
            outputs = self._evaluate_in_python(role, object, self._make_patterns(role))
        except RuleError:
            return None
        return outputs if np.isfinite(outputs).all() else None

    def _make_patterns(self, role: str) -> Floats:
        """Return the inputs [row, pattern] of `role`. A formula gets one pattern per cluster.

        The patterns cycle through the clusters and the positions in a bag, in descending order.
        """
        instance, rows, draws = self._instance, self._instance.shape.rows, self._draws
        draws = draws if SIGNATURES[role].is_tiled else draws[..., : instance.cluster_count]
        counter, alpha = ~np.arange(draws.shape[-1]), np.array(self._alpha)
        tiles = make_tiles(
            instance, role, self._states, alpha, counter % instance.cluster_count, draws
        )
        patterns = tiles[0, 0]
        patterns[rows.position] = counter % instance.model.L
        if role == "bag":
            results = self._outputs["step"][: count_result_rows(rows)]
            patterns[rows.result : rows.normal] = np.nan_to_num(results)
        return patterns

    def _count_results(self, role: str) -> int:
        return count_result_rows(self._instance.shape.rows) if role == "step" else 1

    def _evaluate_compiled(self, role: str, width: int) -> Floats:
        instance, signature, rows = self._instance, SIGNATURES[role], self._instance.shape.rows
        if not signature.is_tiled:
            tiles = self._make_patterns(role).T[:, None, :, None]
            J = self._J[None].repeat(len(tiles), axis=0)
            B = get_teacher_vectors(role, instance.model)
            formula = FormulaCaller(instance, role, J, B, tiles)
            parts = [
                formula.evaluate(instance),
                *(getattr(formula, a) for a in self._make_output_arrays(role)),
            ]
            return np.hstack([part.reshape(len(J), -1) for part in parts]).T
        tiles = self._make_patterns(role).reshape(rows.total, -1, width).swapaxes(0, 1).copy()
        instance.apply_to_tiles(role, tiles)
        patterns = tiles.swapaxes(0, 1).reshape(rows.total, -1)
        results = patterns[rows.result :][: self._count_results(role)]
        results = results if signature.returns_value else np.zeros_like(results)
        return np.vstack([results, patterns[rows.get_output_slice(signature.output_rows)]])

    def _make_output_arrays(self, role: str) -> dict[str, Floats]:
        """Return zeroed arrays for the output arguments of `role`, with `d` flattened."""
        signature, (K, M, _) = SIGNATURES[role], self._instance.shape.sizes
        shapes = {"steps": K, "response": (K, K + M), "diffusion": (K, K)}
        arrays = {name: np.zeros(shapes[name]) for name in signature.arguments if name in shapes}
        d = np.zeros(count_step_rows(self._instance.shape.rows) - K)
        return arrays | ({"d": d} if signature.may_take_d else {})

    def _evaluate_in_python(self, role: str, number_type: type, patterns: Floats) -> Floats:
        """Return the outputs of `role` for `patterns`.

        `number_type` is the dtype of its inputs: `float` for NumPy's floats, `object` for Python's.
        """
        instance, signature, model = self._instance, SIGNATURES[role], self._instance.model
        shape, rows, K, outputs = instance.shape, instance.shape.rows, model.K, []
        p_class = shape.get_p_class(signature)
        names = signature.get_arguments(instance.code.functions[role])
        tracked, B = model.teachers.tracked_vectors, get_teacher_vectors(role, model)
        R = self._J[:, : tracked.shape[1]] @ tracked.T
        arrays = {"J": self._J, "B": B, "Q": self._J @ self._J.T, "R": R, "T": model.teachers.T}
        state = {name: _make_read_only_copy(array, number_type) for name, array in arrays.items()}
        parameters = shape.layout.unpack(
            _make_read_only_copy(instance.values, number_type), K, model.M
        )
        variables = _make_read_only_copy(self._states.variables[0], number_type)
        parameters |= {name: variables[span] for name, span in model.variable_slices.items()}
        patterns = _make_read_only_copy(patterns.T, number_type)
        mean = slice(rows.result, rows.normal) if shape.tuple_length else rows.result
        for pattern in patterns:
            state |= {
                "x": pattern[: rows.y],
                "y": pattern[rows.y : rows.f],
                "mean": pattern[mean],
                "alpha": pattern[rows.alpha],
                "position": int(pattern[rows.position]),
                "cluster": int(pattern[rows.cluster]),
                "normal": pattern[rows.normal : rows.uniform],
                "uniform": pattern[rows.uniform : rows.position],
            }
            output_arrays = self._make_output_arrays(role)
            arguments = (
                state
                | output_arrays
                | {"p": p_class(*map((state | parameters).get, p_class._fields))}
            )
            if "d" in names:
                d = [output_arrays["d"][span] for span in model.variable_slices.values()]
                if shape.sets_dJ:
                    d.append(output_arrays["d"][-K * K :].reshape(K, K))
                arguments["d"] = shape.d_class(*d)
            outputs.append(
                self._call_in_python(
                    role, [arguments[name] for name in names], [*output_arrays.values()]
                )
            )
        return np.array(outputs).T

    def _call_in_python(
        self, role: str, arguments: list[Any], output_arrays: list[Floats]
    ) -> Floats:
        """Call `role` on `arguments`, and return its results followed by `output_arrays`."""
        code, shape = self._instance.code, self._instance.shape
        function = code.functions[role]
        try:
            python_copy = make_python_copy(function, code.dependencies.digest)
            with np.errstate(all="ignore"):
                result = python_copy(*arguments)
            numbers = self._convert_result(role, result)
        except ArithmeticError as error:
            # Compiled code continues with infinity, which is harmless in 1 / (1 + exp(1000)).
            self._arithmetic_errors.setdefault(
                role, make_python_error(role, function, shape, error)
            )
            return np.full(
                self._count_results(role) + sum(array.size for array in output_arrays), np.nan
            )
        except Exception as error:
            raise make_python_error(role, function, shape, error) from None
        if result is not None:
            self.returning_roles.add(role)
        outputs = np.concatenate([numbers, *output_arrays], axis=None)
        if not np.isfinite(outputs).all():
            description = "NaN" if np.isnan(outputs).any() else "an infinite value"
            raise RuleError(f"{_locate_nan(python_copy, arguments)}: `{role}` gives {description}")
        return outputs

    def _convert_result(self, role: str, result: Any) -> list[float]:
        """Return `result` as a list of floats. Raise TypeError if `role` may not return it."""
        if not SIGNATURES[role].returns_value:
            return [0.0]
        members = [result]
        if role == "step" and isinstance(result, tuple) and result:
            members, self._tuple_length = list(result), len(result)
        elif role == "step" and result is None:
            members = [0.0]
        if not all(isinstance(member, _Number) for member in members):
            requirement = "set f[k], and return nothing, a number or a tuple of numbers"
            raise TypeError(f"it must {requirement if role == 'step' else 'return a number'}")
        if len(members) != self._count_results(role):
            raise TypeError("it must return equally many numbers for every pattern")
        return list(map(float, members))


def _locate_nan(function: Callable[..., Any], arguments: list[Any]) -> str:
    """Return the location of the first floating-point error of function(*arguments)."""
    try:
        with np.errstate(all="raise", under="ignore"):
            function(*arguments)
    except FloatingPointError as error:
        return f"{get_error_location(error, function)}: {error}"
    return get_definition_location(function)


def _find_mismatches(actual: Floats, expected: Floats) -> Any:
    """Return a mask of where `actual` differs from `expected`, except where that is NaN."""
    allowed = _RELATIVE_TOLERANCE * abs(np.nan_to_num(expected)).max() + 1e-12
    return ~(abs(actual - expected) <= allowed) & ~np.isnan(expected)


def _make_read_only_copy(array: Floats, number_type: type) -> Any:
    copy: Any = np.array(array, number_type, order="C")
    copy.flags.writeable = False
    return copy
