"""The distribution of the patterns, and the teachers' drift: the table `[data]`.

A pattern comes from cluster c with probability w_c. With independent standard normal z and a_m, its
components in block b of the inputs are

    ξ = √s_cb z + Σ_m (μ_cm + √ω_m a_m) B_m/√N.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastar.errors import SpecError
from fastar.model.keys import parse_list
from fastar.numerics.arrays import Floats

MAX_CLUSTERS = 256
MAX_BLOCKS = 500

# The keys of `[data]` that can be scheduled, as they appear in `Model.schedules`.
DRIFT_KEY, WEIGHTS_KEY = "data.drift", "data.weights"


@dataclass(frozen=True, eq=False)
class DataDistribution:
    """The parsed table `[data]`. `weights`, `shares` and `teacher_shares` each sum to 1."""

    weights: Floats  # w[cluster]
    means: Floats  # μ[cluster, teacher]
    variances: Floats  # s[cluster, block]
    spikes: Floats  # ω[teacher]
    shares: Floats  # φ[block], of the inputs
    teacher_shares: Floats  # τ[block], of the teachers' overlaps
    drift: float  # δ

    @property
    def cluster_count(self) -> int:
        return len(self.weights)

    @property
    def block_count(self) -> int:
        return len(self.shares)

    @cached_property
    def max_variance_factor(self) -> float:
        """The largest factor by which a key scales the mean square of a field, and at least 1."""
        return max(self.variances.max(), self.spikes.max(), np.square(self.means).max(), 1.0)

    @cached_property
    def is_centred(self) -> bool:
        return not self.means.any()

    @cached_property
    def is_isotropic(self) -> bool:
        """Whether the covariance of the fields equals the matrix of overlaps."""
        return bool((self.variances == 1).all() and not self.spikes.any())

    @cached_property
    def is_standard_normal(self) -> bool:
        """Whether the patterns are those of a model without `[data]`."""
        return self.cluster_count == self.block_count == 1 and self.is_centred and self.is_isotropic

    def apply_scheduled_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the drift and weights in `values`. Other keys are ignored."""
        if not {DRIFT_KEY, WEIGHTS_KEY} & values.keys():
            return self
        weights = _normalise(
            "weights", np.full(self.cluster_count, values.get(WEIGHTS_KEY, self.weights))
        )
        return replace(self, weights=weights, drift=values.get(DRIFT_KEY, self.drift))


def build_data(settings: Mapping[str, Any], M: int) -> DataDistribution:
    """Return the distribution for `M` teachers from `settings`, the keys of `[data]`.

    Each value must already lie within its bounds. Raise `SpecError` if list lengths disagree.
    """
    cluster_count = _get_common_length(settings, ("weights", "means", "variances"), "cluster")
    variances = settings.get("variances")
    block_lists = [row for row in variances if np.ndim(row)] if isinstance(variances, list) else []
    first_row = {"variances": block_lists[0]} if block_lists else {}
    block_count = _get_common_length(
        {**settings, **first_row}, ("spectrum", "shares", "teacher_shares", *first_row), "block"
    )

    def parse_vector(key: str, count: int, default: Any, item_name: str) -> Floats:
        return parse_list(
            f"data.{key}", settings.get(key, default), count, f" (one for each {item_name})"
        )

    def parse_cluster_rows(key: str, count: int, default: float, item_name: str) -> Floats:
        value, hint = settings.get(key, default), f" (one for each {item_name})"
        rows = value if isinstance(value, list) else [value] * cluster_count
        return np.array(
            [parse_list(f"data.{key}[{c}]", row, count, hint) for c, row in enumerate(rows)]
        )

    shares = _normalise("shares", parse_vector("shares", block_count, 1, "block"))
    return DataDistribution(
        weights=_normalise("weights", parse_vector("weights", cluster_count, 1, "cluster")),
        means=parse_cluster_rows("means", M, 0, "teacher"),
        variances=parse_cluster_rows("variances", block_count, 1, "block")
        * parse_vector("spectrum", block_count, 1, "block"),
        spikes=parse_vector("spikes", M, 0, "teacher"),
        shares=shares,
        teacher_shares=_normalise(
            "teacher_shares", parse_vector("teacher_shares", block_count, shares, "block")
        ),
        drift=settings.get("drift", 0.0),
    )


def _get_common_length(settings: Mapping[str, Any], keys: tuple[str, ...], item_name: str) -> int:
    """Return the common length of those `keys` that are lists in `settings`, or 1 if none is."""
    lengths = {key: len(settings[key]) for key in keys if hasattr(settings.get(key), "__len__")}
    first_key, count = next(iter(lengths.items()), ("", 1))
    for key, length in lengths.items():
        if length != count:
            raise SpecError(
                f"data.{key}: lists {length} {item_name}s, but data.{first_key} lists {count}"
            )
    if count > (limit := {"cluster": MAX_CLUSTERS, "block": MAX_BLOCKS}[item_name]):
        raise SpecError(f"data.{first_key}: lists {count} {item_name}s; the limit is {limit}")
    return count


def _normalise(key: str, numbers: Floats) -> Floats:
    """Return `numbers`, the value of `data.{key}`, divided by their sum."""
    if not numbers.sum() > 0:
        raise SpecError(f"data.{key}: cannot all be 0")
    return numbers / numbers.sum()
