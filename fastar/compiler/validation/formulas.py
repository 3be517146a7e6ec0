"""Checks a formula against sampled means of the functions that it claims to average.

A small sample screens several states for mismatches. The formula is rejected only if a large,
independent sample at the same state confirms one.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastar.compiler.signatures import AVERAGED_ROLES
from fastar.compiler.validation.bag_samples import BagSample
from fastar.compiler.validation.inputs import draw_students
from fastar.compiler.validation.rule_instance import FormulaCaller, RuleInstance
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.vector import WIDE_LANES

Mask = NDArray[np.bool]

# The length and alignment for `draw_students`, and α. A quick check uses the first four rows.
_STATES = np.array(
    [
        (0.6, 0.8, 0.4),
        (2.5, -0.6, 3e2),
        (9.0, 2.5, 1e7),
        (0.15, 0.3, 9.0),
        (1.0, 7.0, 0.0),
        (1.5, 1.3, 2.0),
        (0.01, 1.0, 40.0),
        (70.0, 0.0, 3e3),
        (0.4, -2.5, 1e5),
        (3e3, 1.5, 1e11),
    ]
)
_MAX_SAMPLE_DOUBLES = 2**22  # in one sample
_CONFIRMATION_ROUNDS = 64  # of independent samples, before a formula is rejected
_QUADRATURE_TOLERANCE = 1e-3  # of a typical value, for formulas that integrate numerically
_RARE_EVENT_COUNT = 10  # a sample may lack an event whose expected count is this large


class _MismatchCriterion(NamedTuple):
    """The condition under which a formula differs from a sample."""

    standard_errors: float  # the minimum difference
    max_relative_error: float  # of the sampled ⟨F²⟩; above it the standard errors are unreliable


# For the first sample, by `is_thorough`.
_SCREENING_CRITERIA = {False: _MismatchCriterion(5.0, 0.3), True: _MismatchCriterion(3.5, 0.3)}
_CONTINUATION_CRITERION = _MismatchCriterion(1.0, np.inf)  # to draw a further sample
_REJECTION_CRITERION = _MismatchCriterion(6.0, 0.1)  # after the last round


class FormulaCheck:
    """Checks the formula `role`. With `is_thorough`, it screens more states and patterns."""

    def __init__(self, instance: RuleInstance, role: str, is_thorough: bool) -> None:
        model, self._role, self._criterion = instance.model, role, _SCREENING_CRITERIA[is_thorough]
        roles = instance.select_defined_roles(AVERAGED_ROLES[role])
        L = instance.get_bag_length(roles)
        doubles_per_tile = WIDE_LANES * (
            instance.shape.rows.total + model.K * (model.M + 2 * model.K)
        )
        max_tiles = max(_MAX_SAMPLE_DOUBLES // doubles_per_tile, 32)
        state_count, tile_count = (len(_STATES), 256) if is_thorough else (4, 16)
        state_count = max(state_count, instance.cluster_count)
        bags_per_lane = max(min(tile_count, max_tiles // state_count) // L, 1)
        state_count = min(state_count, max(max_tiles // (bags_per_lane * L), 2))
        lengths, alignments, alpha = np.resize(_STATES, (state_count, 3)).T
        states = draw_students(model, lengths, alignments, np.random.default_rng(0))
        clusters = np.arange(state_count) % instance.cluster_count
        self._sample = BagSample(instance, roles, states, alpha, clusters, bags_per_lane, seed=0)
        J = self._sample.J
        self._formula = FormulaCaller(instance, role, J, self._sample.B, self._sample.tiles)
        self._vectors = np.pad(J, ((0, 0), (0, model.M), (0, 0)))  # J, and then B
        make_sample = partial(
            BagSample, instance, roles, bags_per_lane=max(min(256, max_tiles) // L, 1)
        )
        self._draw_sample = lambda i, seed: make_sample(
            states.select([i]), alpha[[i]], clusters[[i]], seed=seed
        )
        # The same false positive may recur at every point of a sweep.
        self._draw_cached_sample = lru_cache(4)(self._draw_sample)

    def run(self, instance: RuleInstance) -> None:
        """Raise `RuleError` if the formula is wrong at the parameter values of `instance`."""
        tables = zip(
            self._evaluate_formula(instance), self._sample.compute_means(instance), strict=False
        )
        for table, (predicted, means) in enumerate(tables):
            candidates = _find_mismatches(
                predicted, means, self._sample.pattern_count, self._criterion
            )
            for state in np.flatnonzero(candidates.any(axis=(1, 2, 3))).tolist():
                self._confirm_mismatch(instance, table, state, predicted[state], candidates[state])

    def _evaluate_formula(self, instance: RuleInstance) -> list[Floats]:
        """Return the formula's values for the leading columns of `BagSample.compute_means`.

        They are NaN where the formula raised an exception.
        """
        J, B, formula = self._sample.J, self._sample.B, self._formula
        result = formula.evaluate(instance)[:, None, None]
        if self._role == "eps_g":
            return [result[:, None]]
        self._vectors[:, J.shape[1] :] = B
        drift = formula.response @ self._vectors + result  # Stein's lemma; `result` is 0 or NaN
        if self._role == "response":
            return [drift[:, None]]
        mean_d = formula.d[..., None] + result
        return [np.concatenate([drift, formula.diffusion], 2)[:, None], mean_d[..., None]]

    def _confirm_mismatch(
        self, instance: RuleInstance, table: int, state: int, predicted: Floats, candidates: Mask
    ) -> None:
        """Raise `RuleError` if further samples at `state` confirm one of `candidates`.

        `candidates` is a mask of `predicted`, the formula's values for table number `table`.
        """
        rounds = []
        for seed in range(1, _CONFIRMATION_ROUNDS + 1):
            sample = (self._draw_cached_sample if seed == 1 else self._draw_sample)(state, seed)
            rounds.append(sample.compute_means(instance)[table][0])
            means, pattern_count = np.concatenate(rounds, axis=-1), seed * sample.pattern_count
            mismatches = _find_mismatches(predicted, means, pattern_count, _CONTINUATION_CRITERION)
            if not (candidates & mismatches).any():
                return
        # A rare event may belong to a whole bag, and there are fewer bags than patterns.
        confirmed = candidates & _find_mismatches(
            predicted, means, _CONFIRMATION_ROUNDS * sample.bag_count, _REJECTION_CRITERION
        )
        if confirmed.any():
            group, k, column = np.argwhere(confirmed)[0].tolist()
            lanes = means[group, k, column]
            sampled = f"{lanes.mean():.4g} ± {lanes.std() / len(lanes) ** 0.5:.1g}"
            functions = " and ".join(f"`{role}`" for role in sample.roles)
            quantity = (
                instance.format_d_entry(group) if table else self._name_quantity(k, column, sample)
            )
            raise instance.make_error(
                self._role,
                f"`{self._role}` gives {quantity} = {predicted[group, k, column]:.4g}, but "
                f"sampling {functions} gives {sampled}, at {_describe_state(instance, sample, k)}",
            )

    def _name_quantity(self, k: int, column: int, sample: BagSample) -> str:
        if self._role == "eps_g":
            return "ε_g"
        if (j := column - sample.J.shape[2]) >= 0:
            return f"diffusion[{k}, {j}]"
        return f"Σ_i response[{k}, i] (J, B)[i, {column}]"


def _find_mismatches(
    predicted: Floats, means: Floats, draw_count: int, criterion: _MismatchCriterion
) -> Mask:
    """Return a mask of the entries of predicted[..., k, :] that differ from the sample `means`.

    An entry differs if its distance exceeds the standard errors of `criterion`, plus a tolerance
    for quadrature and for events too rare for `draw_count` draws. Non-finite entries never differ.
    """
    lane_count, K, column_count = means.shape[-1], *predicted.shape[-2:]
    mean = means.sum(axis=-1) / lane_count
    deviations = means - mean[..., None]
    error = np.sqrt(np.vecdot(deviations, deviations) / (lane_count * (lane_count - 1)))
    excess = (
        abs(predicted - mean[..., :column_count])
        - criterion.standard_errors * error[..., :column_count]
    )
    if not (is_outside := excess > 0).any():
        return is_outside
    squares, square_errors = (a[..., -K:].diagonal(axis1=-2, axis2=-1) for a in (mean, error))
    # The root mean square of F_k. Where the sample is unreliable it is NaN, so no mismatch counts.
    rms = np.sqrt(
        np.where(square_errors > criterion.max_relative_error * squares, np.nan, squares)
    )[..., None]
    tolerance = _QUADRATURE_TOLERANCE + _RARE_EVENT_COUNT / draw_count
    first_product = means.shape[-2] - K  # the first column of second moments
    # If no pattern gave a step, steps are rare, and their mean is bounded by Cauchy-Schwarz.
    diffusion = (
        predicted[..., first_product:] if column_count > first_product else np.ones((1, 1, 1))
    )
    formula_squares = diffusion.diagonal(axis1=-2, axis2=-1)[..., None]
    allowed = np.where(rms == 0, np.sqrt(10 * tolerance * abs(formula_squares)), tolerance * rms)
    allowed_products = np.where(rms * rms.mT == 0, np.inf, tolerance * rms * rms.mT)
    allowed = np.concatenate([allowed.repeat(first_product, axis=-1), allowed_products], axis=-1)
    return excess > allowed[..., :column_count] + 1e-14


def _describe_state(instance: RuleInstance, sample: BagSample, k: int) -> str:
    J, B = sample.J[0, k], sample.B[0]
    overlaps = f"J[{k}]² = {J @ J:.3g}, J[{k}]·B[0] = {J @ B:.3g}, B[0]² = {B @ B:.3g}"
    return ", ".join([overlaps, *instance.describe_context(sample.tiles[0, 0, :, 0])])
