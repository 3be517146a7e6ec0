"""The distribution of a sum of return values of `step` over the independent patterns of a bag.

With `signs=True`, `step` returns one of finitely many values, so the distribution is discrete.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import allocating_kernel, allocating_routine, routine

MAX_BAG_SUMS = 10_000  # the largest number of distinct values in a distribution
TOO_MANY_SUMS_MESSAGE = (
    f"what `step` returns adds up to more than {MAX_BAG_SUMS} different sums within a bag"
)
_RELATIVE_ROUNDOFF = 1e-15  # per term


class DiscreteDistribution(NamedTuple):
    """The possible values of a random number, and the probability of each."""

    values: Floats
    probabilities: Floats


class BagSumCost(NamedTuple):
    """The size of the result of `compute_sum_distribution`, and the time to compute it."""

    sum_count: int  # 0 if it exceeds `MAX_BAG_SUMS`
    seconds: float


@allocating_routine
def compute_sum_distribution(term_count: int, term: DiscreteDistribution) -> DiscreteDistribution:
    """Return the distribution of a sum of `term_count` independent draws from `term`.

    Its values are distinct and ascending. It is empty if there are more than `MAX_BAG_SUMS`, or if
    a value is not finite.
    """
    total = DiscreteDistribution(np.zeros(1), np.ones(1))
    if term_count == 0:
        return total
    term = _convolve(total, term, 1)  # this sorts the values, and merges equal ones
    if len(term.values) <= 2:
        return _compute_binomial_sum(term_count, term)
    for term_number in range(1, term_count + 1):
        total = _convolve(total, term, term_number)
        if len(total.values) == 0:
            break
    return total


@lru_cache(64)
def estimate_sum_cost(term_count: int, values: frozenset[float]) -> BagSumCost:
    """Return the cost of a sum of `term_count` terms, each of which takes one of `values`."""
    sum_count = _count_sums(term_count, np.array(list(values)))
    return BagSumCost(
        sum_count, 3e-9 * sum_count * (term_count * len(values) / 2 if len(values) > 2 else 1)
    )


@allocating_kernel
def _count_sums(term_count: int, values: Floats) -> int:
    uniform = DiscreteDistribution(values, np.ones(len(values)) / len(values))
    return len(compute_sum_distribution(term_count, uniform).values)


@allocating_routine
def _convolve(
    total: DiscreteDistribution, term: DiscreteDistribution, term_count: int
) -> DiscreteDistribution:
    """Return the distribution of `total` + `term`, a sum of `term_count` terms.

    Each value of `term` shifts the sorted values of `total`. The shifted copies are merged in
    ascending order, and sums that agree within their roundoff become one value.
    """
    size, shifts = len(total.values), term.values
    capacity = min(size * len(shifts), MAX_BAG_SUMS)
    values, probabilities = np.empty(capacity), np.empty(capacity)
    cursors = np.zeros(len(shifts), np.int64)  # the next unmerged index in each shifted copy
    cancellation = 2 * term_count * _find_max_cancellation(shifts)
    sum_count, remaining = 0, size * len(shifts)
    while remaining and sum_count < capacity:
        smallest, probability = math.inf, 0.0
        for i in range(len(shifts)):
            if cursors[i] < size:
                smallest = min(smallest, total.values[cursors[i]] + shifts[i])
        merge_limit = smallest + _RELATIVE_ROUNDOFF * term_count * (abs(smallest) + cancellation)
        for i in range(len(shifts)):
            while (
                cursors[i] < size and total.values[cursors[i]] + shifts[i] <= merge_limit < math.inf
            ):
                probability += total.probabilities[cursors[i]] * term.probabilities[i]
                cursors[i], remaining = cursors[i] + 1, remaining - 1
        values[sum_count], probabilities[sum_count] = smallest, probability
        sum_count += 1
    sum_count = 0 if remaining else sum_count
    return DiscreteDistribution(values[:sum_count], probabilities[:sum_count])


@routine
def _find_max_cancellation(values: Floats) -> float:
    """Return the largest magnitude that can cancel when two of `values` are added."""
    max_positive = max_negative = 0.0
    for value in values:
        max_positive, max_negative = max(max_positive, value), max(max_negative, -value)
    return min(max_positive, max_negative)


@allocating_routine
def _compute_binomial_sum(term_count: int, term: DiscreteDistribution) -> DiscreteDistribution:
    """Return `compute_sum_distribution` for a `term` of at most two values, in linear time.

    Entry n is the sum in which n terms take the larger value.
    """
    size = term_count + 1 if len(term.values) == 2 else len(term.values)
    if not 0 < size <= MAX_BAG_SUMS:
        return DiscreteDistribution(np.empty(0), np.empty(0))
    values, probabilities = np.empty(size), np.ones(size)
    odds = term.probabilities[-1] / term.probabilities[0]
    # The recurrence starts at the mode, so that it cannot overflow.
    mode = min(int(size / (1 + 1 / odds)), size - 1) if odds > 0 else 0
    for n in range(mode + 1, size):
        probabilities[n] = probabilities[n - 1] * odds * (size - n) / n
    for n in range(mode, 0, -1):
        probabilities[n - 1] = probabilities[n] / odds * n / (size - n)
    total = probabilities.sum()
    for n in range(size):
        values[n] = (term_count - n) * term.values[0] + n * term.values[-1]
        probabilities[n] /= total
    return DiscreteDistribution(values, probabilities)


def select_largest_cost(costs: Iterable[BagSumCost]) -> BagSumCost:
    """Return the one of `costs` with the most sums, where a `sum_count` of 0 counts as infinite."""
    return max(costs, key=lambda cost: cost.sum_count or math.inf)
