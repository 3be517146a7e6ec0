"""Learning a *window* of up to four patterns with two passes over the N-vectors in total.

A step f along ξ changes the field on a later pattern ξ′ by f ξ·ξ′. So the first pass computes all
fields of the window and the overlaps of its patterns. Each step then only corrects those fields,
and is deferred. The second pass adds the deferred steps to the students in order, so flushing a
window early changes no bit.

`window_products[row, position]` has one column per pattern. Its first `WINDOW_SIZE` rows are the
patterns' overlaps, and the rest are the fields of the students and then of the teachers.
"""

import math

import numpy as np

from fastar.engines.simulation.kernel_config import KernelConfig, is_bag_cancelled
from fastar.engines.simulation.weight_space.arrays import ReplicaViews, WeightScratch
from fastar.engines.simulation.weight_space.patterns import view_pattern
from fastar.engines.simulation.weight_space.vector_ops import FourViews, add_steps_4x4, dot_4x4
from fastar.numerics.arrays import Integers
from fastar.numerics.jit.compilation import inline, routine
from fastar.numerics.jit.views import View, view_chunks, view_scalars

WINDOW_SIZE = 4  # maximum number of patterns in a window


def compute_window_positions(bag_count: int, L: int, max_length: int) -> Integers:
    """Return the position in its window of each pattern of `bag_count` bags, then a sentinel 0.

    A window has at most `max_length` patterns: whole bags, or a nearly equal part of a longer bag.
    """
    span = max(max_length // L, 1) * L
    length = math.ceil(span / math.ceil(span / max_length))
    return np.append(np.arange(bag_count * L) % span % length, 0)


@routine
def compute_window_products(vectors: ReplicaViews, scratch: WeightScratch, start: int) -> None:
    """Compute `scratch.window_products` for the window that begins at pattern `start`."""
    stop = start + 1
    while vectors.window_positions[stop]:
        stop += 1
    xi = _view_window_patterns(scratch, vectors.J, start, stop)
    window_products = view_chunks(scratch.window_products, WINDOW_SIZE)
    if stop - start == 4:
        _fill_window_products(vectors.J, vectors.B, xi, 4, window_products)
    else:
        _fill_window_products(vectors.J, vectors.B, xi, 3, window_products)


@inline
def _fill_window_products(J: View, B: View, xi: FourViews, pattern_count: int, out: View) -> None:
    """Write the overlaps of `xi` and the fields of `J` and `B` to `out`, four vectors per pass."""
    last_vector = len(J) + len(B) - 1

    def get_vector(i: int) -> View:
        return J[i] if i < len(J) else B[min(i, last_vector) - len(J)]

    for i in range(0, last_vector + 1, 4):
        group = (get_vector(i), get_vector(i + 1), get_vector(i + 2), get_vector(i + 3))
        row = WINDOW_SIZE + i
        if i == 0:
            fields, (out[0], out[1], out[2]) = dot_4x4(group, xi, pattern_count)
            (out[row], out[row + 1], out[row + 2], out[row + 3]) = fields
        elif i + 2 <= last_vector:
            (out[row], out[row + 1], out[row + 2], out[row + 3]) = dot_4x4(
                group, xi, pattern_count
            )[0]
        else:
            out[row], out[row + 1] = dot_4x4(group, xi, pattern_count)[0][:2]


@inline
def copy_window_fields(scratch: WeightScratch, position: int, tile: View, field_count: int) -> None:
    """Copy the `field_count` fields of the pattern at `position` of the window to `tile`."""
    for i in range(field_count):
        tile[i] = view_scalars(scratch.window_products)[WINDOW_SIZE + i, position]


@inline
def defer_steps(
    config: KernelConfig,
    scratch: WeightScratch,
    pattern_index: int,
    position: int,
    tile: View,
    first_row: int,
) -> None:
    """Defer the steps along pattern `pattern_index`, and correct the window's later fields.

    The steps are in `tile` from `first_row` on. `position` is that of the pattern in its window.
    """
    window_products = view_chunks(scratch.window_products, WINDOW_SIZE)
    deferred_steps = view_scalars(scratch.deferred_steps)
    inverse_N = 1 / config.N
    overlaps = window_products[position]
    for k in range(config.K):
        step = tile[first_row + k] * inverse_N
        deferred_steps[pattern_index, k] += step
        window_products[WINDOW_SIZE + k] += step * overlaps


@routine
def apply_deferred_steps(
    config: KernelConfig, J: View, scratch: WeightScratch, start: int, stop: int
) -> None:
    """Add the deferred steps of the batch's patterns [`start`, `stop`) to `J`, and clear them."""
    deferred_steps = view_scalars(scratch.deferred_steps)
    for n in range(start, stop, WINDOW_SIZE):
        if is_bag_cancelled(config):
            break
        xi, pattern_count = _view_window_patterns(scratch, J, n, stop), min(stop - n, WINDOW_SIZE)
        for k in range(0, len(J), 4):
            # Each branch passes literal counts, for which `add_steps_4x4` is specialised.
            if len(J) - k > 2 and pattern_count == 4:
                add_steps_4x4(J, k, 4, deferred_steps, n, xi, 4)
            elif len(J) - k > 2:
                add_steps_4x4(J, k, 4, deferred_steps, n, xi, 3)
            elif pattern_count == 4:
                add_steps_4x4(J, k, 2, deferred_steps, n, xi, 4)
            else:
                add_steps_4x4(J, k, 2, deferred_steps, n, xi, 3)
    for i in range(start * len(J), stop * len(J)):  # a flat index into [pattern, student]
        deferred_steps[0, i] = 0.0


@inline
def flush_window(
    config: KernelConfig, vectors: ReplicaViews, scratch: WeightScratch, bag_in_batch: int
) -> None:
    """Apply the steps that the current window has deferred before bag `bag_in_batch`."""
    pattern_index = bag_in_batch * config.rule.L
    window_start = pattern_index - vectors.window_positions[pattern_index]
    apply_deferred_steps(config, vectors.J, scratch, window_start, pattern_index)


@inline
def _view_window_patterns(scratch: WeightScratch, J: View, start: int, stop: int) -> FourViews:
    """Return four patterns from `start` on, repeating pattern `stop` − 1 as padding."""

    def view_position(position: int) -> View:
        return view_pattern(scratch.inputs, min(start + position, stop - 1), J)

    return view_position(0), view_position(1), view_position(2), view_position(3)
