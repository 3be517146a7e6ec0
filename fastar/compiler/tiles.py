"""The layout of a tile, the array through which an engine and a rule exchange data.

A tile is an array [row, lane] that holds one pattern in each lane. The engine writes the rows that
the rule reads, and the rule writes its steps.
"""

from itertools import accumulate
from typing import NamedTuple

from fastar.model.model import Model
from fastar.numerics.jit.compilation import inline
from fastar.numerics.jit.vector import Vector

ABSENT = -1


class TileRows(NamedTuple):
    """The first row of each quantity in a tile. The students' fields x start at row 0."""

    y: int
    # The steps: one for each student, then one for each entry of the variables, then d.J.
    f: int  # those of `step`
    g: int  # those of `bag`
    known: int  # the term of known mean, for the students alone
    result: int  # the return value of `step` or `error`, or the argument `mean` of `bag`
    normal: int
    uniform: int
    position: int  # of the pattern in its bag
    # From here on, the context: what all patterns of one cluster share at one state.
    alpha: int
    cluster: int
    variables: int
    Q: int  # ABSENT unless the rule reads Q or R
    R: int  # ABSENT unless it reads R
    total: int  # the number of rows
    variable_count: int
    dJ: int  # relative to f or g; ABSENT unless the rule sets it

    def get_output_slice(self, output: str) -> slice:
        """Return the rows of `output`, which is "f", "g" or "known", or no rows for ""."""
        first = getattr(self, output) if output else 0
        return slice(first, first + {"": 0, "known": self.y}.get(output, count_step_rows(self)))


# Relative to `TileRows.alpha`. A formula receives the context without a `TileRows`.
CLUSTER_OFFSET, VARIABLES_OFFSET = 1, 2


def make_tile_rows(
    model: Model, reads: tuple[str, ...], sets_dJ: bool, result_count: int
) -> TileRows:
    """Return the tile layout for `model`, with `result_count` rows for return values.

    `reads` and `sets_dJ` are as in `RuleShape`.
    """
    K, V = model.K, model.variable_count
    step_count = K + V + K * K * sets_dJ
    noise_counts = model.normal_count, model.uniform_count
    row_counts = K, model.M, step_count, step_count, K, result_count, *noise_counts
    y, f, g, known, result, normal, uniform, position = accumulate(row_counts)
    alpha = position + 1
    cluster, variables = alpha + CLUSTER_OFFSET, alpha + VARIABLES_OFFSET
    end = variables + V
    Q = R = ABSENT
    if "Q" in reads or "R" in reads:
        Q, end = end, end + K * K
    if "R" in reads:
        R, end = end, end + K * len(model.teachers.T)
    pattern, context = (result, normal, uniform, position), (alpha, cluster, variables, Q, R)
    return TileRows(y, f, g, known, *pattern, *context, end, V, K + V if sets_dJ else ABSENT)


@inline
def count_step_rows(rows: TileRows) -> int:
    """Return the number of rows of f, which equals that of g."""
    return rows.g - rows.f


@inline
def count_result_rows(rows: TileRows) -> int:
    """Return the number of rows for the return value of `step`."""
    return rows.normal - rows.result


@inline
def propagate_nan(value: Vector) -> Vector:
    """Return 0 if `value` is finite, or else NaN. Adding it propagates NaN without a branch."""
    return 0 * value
