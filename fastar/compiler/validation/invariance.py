"""Checks claims that a rule's outputs are invariant under a transformation of its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar, NamedTuple

import numpy as np

from fastar.compiler.signatures import SIGNATURES
from fastar.compiler.tiles import ABSENT
from fastar.compiler.validation.inputs import (
    count_draws_per_pattern,
    draw_students,
    get_teacher_vectors,
    make_tiles,
    write_teacher_rows,
)
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.model.teachers import Teachers
from fastar.numerics.arrays import Floats

_PATTERN_COUNTS = {False: 256, True: 8192}  # by `is_thorough`
_MAX_VARIANT_DOUBLES = 2**20  # in the tiles of one variant
# A difference below this fraction of a tile's largest output needs no roundoff estimate.
_RELATIVE_TOLERANCE = 1e-9
# The roundoff estimate scales the inputs by `_SCALE_COUNT` factors within `_SCALE_RANGE` of 1. That
# range changes the last digits even of single-precision intermediates, yet a cubic follows a smooth
# function across it to 10⁻²⁰. The residual of the cubic has 12 degrees of freedom, so a rounding
# error exceeds `_ROUNDOFF_MARGIN` times its root mean square with a probability below 10⁻¹⁵.
_SCALE_COUNT, _SCALE_RANGE, _FIT_DEGREE = 16, 1e-5, 3
_ROUNDOFF_MARGIN = 100


class _VariantOutput(NamedTuple):
    """One result of a rule's function, for all variants."""

    role: str
    name: str  # as an error message gives it
    values: Floats  # [variant, entry, tile, lane], with the entries in the first variant's order


class InvarianceCheck(ABC):
    """Compares the outputs of `roles` on several variants of the same patterns.

    Each tile has `width` lanes and a separate state. `is_thorough` selects the number of patterns.
    """

    claim: ClassVar[str]  # as written in the rule's declaration
    reorders_arithmetic: ClassVar[bool]  # whether the variants may round differently

    def __init__(
        self, instance: RuleInstance, roles: tuple[str, ...], width: int, is_thorough: bool
    ) -> None:
        model, rng = instance.model, np.random.default_rng(0)
        pattern_count = min(
            _PATTERN_COUNTS[is_thorough], _MAX_VARIANT_DOUBLES // instance.shape.rows.total
        )
        tile_count = max(pattern_count // width, 4)
        # Most lengths and times are moderate, but some are extreme.
        lengths = np.exp(0.8 * np.sinh(rng.permutation(np.linspace(-2.9, 3.3, tile_count))))
        states = draw_students(model, lengths, np.sinh(rng.uniform(-2.5, 4, tile_count)), rng)
        J, lane_shape = states.J[:, 0], (tile_count, 1, width)
        alpha = 10 ** (17 * np.linspace(0, 1, tile_count * width) ** 2 - 2) - 0.01
        draws = rng.standard_normal(
            (tile_count, 1, count_draws_per_pattern(model, J.shape[2]), width)
        )
        draws[..., ::4] *= 3  # so that rare branches are taken too
        cluster, position = (
            rng.integers(n, size=lane_shape) for n in (instance.cluster_count, model.L)
        )
        self._base_tiles = make_tiles(
            instance, roles[0], states, alpha.reshape(lane_shape), cluster, draws
        )
        self._base_tiles[:, :, instance.shape.rows.position] = position
        self._roles, self._J, self._xi = roles, J, draws[:, :, : J.shape[2]]
        self._mixing_weights = np.minimum(rng.uniform(0, 1.5, (tile_count, width)), 1)
        self._teachers: Teachers | None = None

    @abstractmethod
    def _make_variants(self, instance: RuleInstance) -> Iterator[Floats]:
        """Yield the variants of `_base_tiles`. Each is compared with the first."""

    @abstractmethod
    def _describe_variant(self, variant: int) -> str:
        """Return the words of an error message for how `variant` differs from the first."""

    def _get_hint(self, instance: RuleInstance) -> str:
        return ""

    def _apply_role(self, instance: RuleInstance, role: str, tiles: Floats) -> None:
        instance.apply_to_tiles(role, tiles)

    def _align_steps(self, steps: Floats) -> Floats:
        """Return steps[variant, tile, i, lane] as [variant, i, tile, lane].

        The steps i of every variant are in the order of the first variant.
        """
        return steps.swapaxes(1, 2)

    def run(self, instance: RuleInstance) -> None:
        """Raise `RuleError` if the claim fails at the parameter values of `instance`."""
        if instance.model.teachers is not self._teachers:
            B = get_teacher_vectors(self._roles[0], instance.model)
            write_teacher_rows(instance, B, self._J, self._xi, self._base_tiles)
            self._tiles: Floats = np.array(list(self._make_variants(instance)), order="C")
            self._teachers = instance.model.teachers
        for index, output in enumerate(self._evaluate(instance, self._tiles, self._mixing_weights)):
            self._compare(instance, output, index)

    def _evaluate(
        self, instance: RuleInstance, tiles: Floats, weights: Floats
    ) -> Iterator[_VariantOutput]:
        """Run each role on tiles[variant, tile, row, lane], and yield views of its outputs.

        weights[tile, lane] mixes the results of `step` into the mean that `bag` receives.
        """
        rows, K = instance.shape.rows, instance.model.K
        results = tiles[:, :, rows.result : rows.normal]
        for role in self._roles:
            if role == "bag" and instance.shape.tuple_length:
                # A tuple's members may be per unit, so each variant mixes its own adjacent lanes.
                results += (1 - weights[:, None]) * (np.roll(results, 1, axis=-1) - results)
            elif role == "bag":  # a mean over the bag lies between the values that `step` returns
                results[:] = results[0] * weights[:, None]
            self._apply_role(instance, role, tiles)
            if output_rows := SIGNATURES[role].output_rows:
                steps = self._align_steps(tiles[:, :, rows.get_output_slice(output_rows)])
                for prefix, entries in {"": slice(K), **_get_d_slices(instance)}.items():
                    yield _VariantOutput(role, f"{prefix}`{role}`", steps[:, entries])
            is_read_by_bag = (
                role == "step" and "bag" in self._roles and not instance.shape.tuple_length
            )
            if role == "error" or is_read_by_bag:
                yield _VariantOutput(role, f"`{role}`", tiles[:, None, :, rows.result])

    def _compare(self, instance: RuleInstance, output: _VariantOutput, index: int) -> None:
        """Raise if the variants of `output`, number `index`, differ by more than their roundoff.

        Values that are not finite are reported elsewhere.
        """
        differences = abs(output.values[1:] - output.values[0])
        if not differences.any():
            return
        magnitudes = np.fmax.reduce(abs(output.values[0]), axis=(0, 2))
        # Where terms cancel, a tile's outputs are only roundoff, so other tiles set a floor.
        finite = np.sort(magnitudes[np.isfinite(magnitudes)])
        typical = finite[len(finite) * 3 // 4] if len(finite) else 0.0
        floor = np.fmin(1e-5 * _RELATIVE_TOLERANCE * typical, 1e-12)
        exceeds = differences > _RELATIVE_TOLERANCE * magnitudes[:, None] + floor
        for tile in np.flatnonzero(exceeds.any(axis=(0, 1, 3))).tolist():
            violations = np.where(exceeds[:, :, tile], differences[:, :, tile], 0)
            if self.reorders_arithmetic:
                roundoff = self._estimate_roundoff(instance, index, tile)
                tolerance = _ROUNDOFF_MARGIN * np.fmax(roundoff[0], roundoff[1:])
                violations[violations <= tolerance] = 0
            if violations.any():
                variant, entry, lane = np.argwhere(violations == violations.max())[0].tolist()
                before, after = output.values[[0, variant + 1], entry, tile, lane]
                raise instance.make_error(
                    output.role,
                    f"the rule says `{self.claim}`, but {output.name} changes "
                    f"{self._describe_variant(variant + 1)}, by {after - before:.3g} from "
                    f"{before:.6g}, at {self._describe_state(instance, tile, lane)}"
                    f"{self._get_hint(instance)}",
                )

    def _estimate_roundoff(self, instance: RuleInstance, index: int, tile: int) -> Floats:
        """Return the roundoff of output number `index` in `tile`, as [variant, entry, lane].

        Scaling the fields, variables and overlaps by a factor near 1 changes the exact output
        smoothly, and its rounding errors at random. The roundoff is therefore the root mean square
        residual of a polynomial in that factor (Moré and Wild, SIAM J. Sci. Comput. 33, 1292).
        """
        rows, offsets = instance.shape.rows, np.random.default_rng(0).uniform(size=_SCALE_COUNT)
        tiles = self._tiles[:, [tile] * _SCALE_COUNT].copy()
        for scaled in (tiles[:, :, : rows.f], tiles[:, :, rows.variables :]):
            scaled *= 1 - _SCALE_RANGE * offsets[:, None, None]
        outputs = self._evaluate(instance, tiles, self._mixing_weights[[tile] * _SCALE_COUNT])
        values = next(islice(outputs, index, None)).values
        orthogonal = np.linalg.qr(np.vander(offsets, _FIT_DEGREE + 1), mode="complete").Q
        residuals = orthogonal[:, _FIT_DEGREE + 1 :].T @ values
        return np.sqrt(np.mean(residuals**2, axis=2))

    def _describe_state(self, instance: RuleInstance, tile: int, lane: int) -> str:
        """Return the fields, overlaps and context of one pattern, as text."""
        rows, pattern, J = instance.shape.rows, self._base_tiles[tile, 0, :, lane], self._J[tile]
        tracked = instance.model.teachers.tracked_vectors
        arrays = {"x": pattern[: rows.y], "y": pattern[rows.y : rows.f], "Q": J @ J.T}
        arrays["R"] = J[:, : tracked.shape[1]] @ tracked.T
        with np.printoptions(threshold=9, edgeitems=1, formatter={"float": "{:.3g}".format}):
            texts = [
                f"{name} = {' '.join(np.array2string(array, separator=', ').split())}"
                for name, array in arrays.items()
            ]
        return ", ".join([*instance.describe_context(pattern), *texts])


def _get_d_slices(instance: RuleInstance) -> dict[str, slice]:
    """Return the slice of the steps for each field of `d`, by its prefix in an error message.

    The fields are compared separately, since their magnitudes may differ.
    """
    K, dJ = instance.model.K, instance.shape.rows.dJ
    slices = {
        name: slice(K + span.start, K + span.stop)
        for name, span in instance.model.variable_slices.items()
    }
    slices |= {} if dJ == ABSENT else {"J": slice(dJ, None)}
    return {f"the d.{name} of ": span for name, span in slices.items()}


class SignCheck(InvarianceCheck):
    """Checks `signs=True`. A false claim would give the exact flow of a different rule.

    The variants have fields of ±1, the original fields, and fields with random magnitudes.
    """

    claim = "signs=True"
    reorders_arithmetic = False

    def _make_variants(self, instance: RuleInstance) -> Iterator[Floats]:
        base, fields = self._base_tiles[:, 0], slice(instance.shape.rows.f)
        signs, scaled = base.copy(), base.copy()
        signs[:, fields] = np.copysign(1.0, base[:, fields])
        decades = np.random.default_rng(0).uniform(-1, 1, base[:, fields].shape)
        scaled[:, fields] = signs[:, fields] * 10 ** (20 * decades**3)
        yield from (signs, base, scaled)

    def _describe_variant(self, variant: int) -> str:
        return "with the sizes of the fields"
