"""Finds where a rule that reads α changes abruptly, so that no solver step passes over a pulse.

A checksum of the rule's steps on fixed patterns is evaluated on a fine grid of α, one segment at a
time. The segment is divided into a binary tree of cells. A cell is *nonsmooth* if the checksum's
sixth differences across it exceed a tolerance. Each nonsmooth cell with two smooth halves gives a
breakpoint at its centre. A discontinuity is located to adjacent floats.
"""

import numpy as np

from fastar.compiler import BoundRule
from fastar.engines.flow.probe import RuleProbe, perturb_students
from fastar.model.state import Students
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays

_RELATIVE_SPACING = 0.9e-4  # of the grid, relative to α + `_ALPHA_OFFSET`
_ALPHA_OFFSET = 1e-3
_SEGMENT_INTERVALS, _CELL_INTERVALS = 1024, 16
_SMOOTHNESS_TOLERANCE = 1e-7  # of a sixth difference, relative to the segment's largest checksum
_MAX_SEGMENTS_PER_CALL = 16
_MAX_PENDING = 256  # the capacity for breakpoints that have been found but not reached
_TILE_COUNT = 4


class BreakpointScanner:
    """Scans the rule `bound` up to α = `end`, at a fixed state near the students `start`."""

    def __init__(self, bound: BoundRule, start: Students, end: float) -> None:
        self._students = perturb_students(start, bound.model.teachers.T, one_sided=True)
        self._probe, self._end = RuleProbe(bound, _TILE_COUNT), end
        self._pending = np.full(_MAX_PENDING, np.nan)
        self._jump = np.zeros(2)  # the α and the height of the latest jump
        self._pulse = np.zeros(
            2
        )  # the α and the width of the latest pulse of about the least width

    def get_checkpoint_views(self) -> Arrays:
        """Return views of the scanner's state. Assign to them to restore it."""
        return {"pending": self._pending, "jump": self._jump, "pulse": self._pulse}

    def find_next_breakpoint(self, alpha: float) -> float:
        """Return the next breakpoint from `alpha` on, or the end of the range that was scanned.

        The rule may jump between the result and the next float.
        """
        breakpoints = self._pending[self._pending > alpha]
        for _ in range(0 if len(breakpoints) else _MAX_SEGMENTS_PER_CALL):
            breakpoints = self._scan_segment(alpha)
            alpha = breakpoints[-1]
            if len(breakpoints) > 1 or alpha >= self._end:
                break
        self._pending.fill(np.nan)
        self._pending[: len(breakpoints)] = breakpoints[:_MAX_PENDING]
        return float(breakpoints[0])

    def _scan_segment(self, start: float) -> Floats:
        """Return the breakpoints of the segment that begins at `start`, and then its end."""
        spacing, (pulse_alpha, width) = _RELATIVE_SPACING * (start + _ALPHA_OFFSET), self._pulse
        if start < 10 * pulse_alpha:  # recurring pulses become ever shorter relative to α
            spacing = min(spacing, width / 2)
        grid = np.linspace(
            start, min(start + _SEGMENT_INTERVALS * spacing, self._end), _SEGMENT_INTERVALS + 1
        )
        checksums = self._probe.compute_checksums(self._students, grid)
        if not np.ptp(checksums):
            return grid[-1:]
        limit, breakpoints = _SMOOTHNESS_TOLERANCE * np.abs(checksums).max(), [grid[-1:]]
        is_nonsmooth = _is_nonsmooth(_split_into_cells(checksums), limit)
        breakpoints.append(
            self._refine_cells(_split_into_cells(grid)[is_nonsmooth][:, [0, -1]], limit)
        )
        while len(is_nonsmooth) > 1:
            grid = grid[::2]
            checksums = checksums[::2]
            has_nonsmooth_half = is_nonsmooth[::2] | is_nonsmooth[1::2]
            is_nonsmooth = _is_nonsmooth(_split_into_cells(checksums), limit) | has_nonsmooth_half
            breakpoints.append(
                _split_into_cells(grid)[is_nonsmooth & ~has_nonsmooth_half, _CELL_INTERVALS // 2]
            )
        found = np.unique(np.concatenate(breakpoints))
        return found[found >= start]

    def _refine_cells(self, ends: Floats, limit: float) -> Floats:
        """Bisect the nonsmooth cells `ends[cell, :]`, and return the breakpoints in them."""
        breakpoints, jumps = [np.zeros(0)], []
        while len(ends):
            grid = np.linspace(ends[:, 0], ends[:, 1], 2 * _CELL_INTERVALS + 1, axis=1)
            checksums = self._probe.compute_checksums(self._students, grid.ravel()).reshape(
                grid.shape
            )
            halves = np.stack(
                [checksums[:, : _CELL_INTERVALS + 1], checksums[:, _CELL_INTERVALS:]], axis=1
            )
            is_nonsmooth = _is_nonsmooth(halves, limit)
            # The grid has reached adjacent floats, or at α = 0 a spacing far below any step.
            is_finest = np.ptp(ends, axis=1) <= 2 * _CELL_INTERVALS * np.spacing(ends[:, 0] + 1e-10)
            for alphas, changes in zip(grid[is_finest], np.diff(checksums[is_finest]), strict=True):
                index = np.abs(changes).argmax()
                jumps.append((alphas[index], changes[index]))
            is_nonsmooth &= len(ends) < _SEGMENT_INTERVALS  # else no α is smooth: give up
            breakpoints.append(grid[~is_finest & ~is_nonsmooth.any(axis=1), _CELL_INTERVALS])
            ends = np.stack([grid[:, [0, _CELL_INTERVALS]], grid[:, [_CELL_INTERVALS, -1]]], axis=1)
            ends = ends[is_nonsmooth & ~is_finest[:, None]]
        for alpha, height in sorted(jumps):
            self._record_jump(alpha, height)
        return np.concatenate([*breakpoints, [alpha for alpha, _ in jumps]])

    def _record_jump(self, alpha: float, height: float) -> None:
        """Record a jump of `height` at `alpha`, and a pulse if it reverses the previous jump."""
        width, is_reversal = alpha - self._jump[0], abs(height + self._jump[1]) < 0.01 * abs(height)
        is_shortest = alpha > 10 * self._pulse[0] or width < 2 * self._pulse[1]
        if is_reversal and is_shortest and width > 1e-8 * alpha:
            self._pulse[:] = alpha, width
        self._jump[:] = alpha, height


def _split_into_cells(values: Floats) -> Floats:
    """Return a view of `values` as [cell, point]. Adjacent cells share an end point."""
    return np.lib.stride_tricks.sliding_window_view(values, _CELL_INTERVALS + 1)[::_CELL_INTERVALS]


def _is_nonsmooth(cells: Floats, limit: float) -> np.ndarray:
    return np.abs(np.diff(cells, 6)).max(axis=-1) > limit
