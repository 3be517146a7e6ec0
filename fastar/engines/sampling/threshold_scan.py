"""Finds the values of a teacher's field at which a rule is discontinuous.

Rare errors lie near those thresholds, so importance sampling is centred on them. On one batch of
patterns, the teacher's field is set to both ends of each cell of a grid. The cell is bisected
towards the larger change of the outputs. A change that persists down to roundoff is a
discontinuity.
"""

from functools import lru_cache

import numpy as np

from fastar.compiler import BoundRule
from fastar.engines.field_distribution import (
    FieldDistributions,
    create_distributions,
    get_distribution,
    update_distributions,
)
from fastar.engines.sampling.batch import (
    PILOT_BAG_COUNT,
    SampleBatch,
    SampleSource,
    apply_rule,
    create_sample_batches,
    create_sample_source,
    draw_batch,
    seed_batch,
    write_all_fields,
    write_batch_context,
)
from fastar.model.state.coordinates import Students, pad_teachers, split_into_blocks
from fastar.model.state.start import build_initial_variables
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import kernel, routine
from fastar.numerics.jit.vector import WIDE_LANES
from fastar.numerics.jit.vector_math import sum_lanes
from fastar.numerics.jit.views import view_wide_lanes
from fastar.numerics.random.streams import StreamPurpose
from fastar.toolkit import length

_MAX_THRESHOLDS, _MAX_SCANNED_TEACHERS = 8, 4
_GRID = np.linspace(-5, 5, 81) + 0.0137  # in units of the teacher's length; avoids round numbers
_MIN_AFFECTED_PATTERNS = 4  # with fewer, the location of a jump depends on the other fields too
_MIN_JUMP_FRACTION = 1 / 32  # of a cell's change; a smooth rule is below it in a few bisections


@lru_cache(maxsize=8)
def find_field_thresholds(bound: BoundRule, *roles: str) -> Floats:
    """Return the thresholds of the functions `roles` of `bound`, or [0] if there are none.

    They are in units of the teacher's length, in order of increasing magnitude.
    """
    model, rule = bound.model, bound.get_function_table(*roles, width=WIDE_LANES)
    source = create_sample_source(model, rule._replace(L=1), PILOT_BAG_COUNT, 0)
    teachers = model.teachers.observed_vectors if rule.step else model.teachers.true_vectors
    students, B = Students.zeros(model), pad_teachers(teachers, model)
    (M, size), K = B.shape, model.K
    distributions = create_distributions(model, rule, teachers)
    across = np.sqrt(model.data.shares)[:, None, None] * np.eye(K, size, size - K)
    students.J[:] = across + split_into_blocks(B.mean(axis=0, keepdims=True), model) / 2
    students.variables[:] = build_initial_variables(model, {})
    locations = np.full((min(M, _MAX_SCANNED_TEACHERS), len(_GRID) - 1), np.nan)
    _locate_jumps(
        source, distributions, students, create_sample_batches(source, 1).first, locations
    )
    thresholds = np.unique(locations[np.isfinite(locations)])
    thresholds = thresholds[np.diff(thresholds, prepend=-np.inf) > 1e-12]
    thresholds = np.where(abs(thresholds) < 2e-15, 0.0, thresholds)[
        np.argsort(abs(thresholds), kind="stable")
    ]
    return thresholds[:_MAX_THRESHOLDS] if len(thresholds) else np.zeros(1)


@kernel
def _locate_jumps(
    source: SampleSource,
    distributions: FieldDistributions,
    students: Students,
    batch: SampleBatch,
    locations: Floats,
) -> None:
    """Set `locations[teacher, cell]` for each cell of the grid that contains a discontinuity."""
    update_distributions(source.rule, distributions, students, 1.0)
    distribution = get_distribution(distributions, 0)
    seed_batch(source, StreamPurpose.PILOT, 0, 0, 0, batch)
    write_batch_context(source.rule, distribution, batch.tiles)
    draw_batch(source, 0, batch)
    for m in range(len(locations)):
        write_all_fields(distribution, batch.xi, batch.tiles)
        teacher_length = length(distribution.B[m])
        for cell in range(len(_GRID) - 1):
            low, high = _GRID[cell], _GRID[cell + 1]
            cell_change, affected_count = _measure_change(
                source, m, teacher_length * low, teacher_length * high, batch
            )
            change = cell_change
            while (
                affected_count >= _MIN_AFFECTED_PATTERNS
                and change > _MIN_JUMP_FRACTION * cell_change
            ):
                middle = (low + high) / 2
                if high - low < 1e-15:
                    locations[m, cell] = middle
                    break
                below = _measure_change(
                    source, m, teacher_length * low, teacher_length * middle, batch
                )
                above = _measure_change(
                    source, m, teacher_length * middle, teacher_length * high, batch
                )
                low, high = (low, middle) if below > above else (middle, high)
                change, affected_count = below if below > above else above


@routine
def _measure_change(
    source: SampleSource, m: int, low: float, high: float, batch: SampleBatch
) -> tuple[float, float]:
    """Return the change of the outputs as teacher `m`'s field goes from `low` to `high`.

    The result is Σ s and the effective number of affected patterns, (Σ s)²/Σ s², where s is one
    pattern's absolute change.
    """
    rows = source.rule.rows
    tiles = view_wide_lanes(batch.tiles)
    saved_outputs = view_wide_lanes(batch.saved_outputs)
    batch.saved_outputs.fill(0.0)
    for field in (low, high):
        for t in range(len(tiles)):
            tiles[t, rows.y + m] = field
        apply_rule(source.rule, batch.tiles)
        for t in range(len(tiles)):
            for k in range(source.output_count):
                saved_outputs[t, k] = tiles[t, rows.f + k] - saved_outputs[t, k]
    total = squares = 0.0
    for t in range(len(tiles)):
        size = 0.0
        for k in range(source.output_count):
            size += abs(saved_outputs[t, k])
        total, squares = total + sum_lanes(size), squares + sum_lanes(size * size)
    return total, total * total / squares if squares else 0.0
