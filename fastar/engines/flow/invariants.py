"""Linear invariants: states that a rule cannot leave, such as a perfect student or equal students.

If a combination Σ c_k J_k lies in the teachers' span, and the rule's steps have Σ c_k F_k = 0 on
every pattern, it stays there. The flow equation does not ensure that: an angle θ often grows at a
rate like 1/θ times the probability of an error, so any roundoff would start a second solution.

Steps along the students, the sphere and the teachers' drift must keep it in the span too.
"""

import numpy as np

from fastar.compiler import BoundRule
from fastar.compiler.tiles import ABSENT
from fastar.engines.flow.probe import RuleProbe, perturb_students
from fastar.model.state import Students
from fastar.numerics.arrays import Floats

_TILE_COUNT = 48  # 1,536 patterns
_OUTLIER_COUNT = 2  # on so many patterns, roundoff may give two equal fields different signs
_STEP_ROUNDOFF = 1e-12  # relative to the steps of students in general position
_COEFFICIENT_ROUNDOFF = 1e-14


class LinearInvariants:
    """Tests invariants by running the rule on fixed patterns."""

    def __init__(self, bound: BoundRule) -> None:
        self._probe, self._model = RuleProbe(bound, _TILE_COUNT), bound.model
        self._dJ_row = bound.shape.rows.dJ

    def select_conserved(self, invariants: Floats, students: Students, alpha: float) -> Floats:
        """Return orthonormal rows that span the `invariants` that hold at this state."""
        steps = self._compute_steps(students, alpha)
        typical = self._compute_steps(perturb_students(students, self._model.teachers.T), alpha)
        scale = (np.abs(steps) + np.abs(typical)).mean(axis=(0, 2), keepdims=True)
        residuals = steps / (scale + 1e-300) @ invariants.T
        residuals[np.argsort(np.abs(residuals).sum(axis=(1, 2)))[-_OUTLIER_COUNT:]] = 0.0
        rows = residuals.reshape(-1, len(invariants)) / len(steps) ** 0.5
        if self._model.has_drift and self._model.get_snapshot(alpha).data.drift:
            J = students.concatenate_blocks()
            rows = np.vstack([rows, (invariants @ J).T / (np.abs(J).max() + 1e-300)])
        svd = np.linalg.svd(rows, full_matrices=False)
        is_conserved = svd.S <= _STEP_ROUNDOFF
        conserved = invariants if is_conserved.all() else svd.Vh[is_conserved] @ invariants
        return np.where(np.abs(conserved) < _COEFFICIENT_ROUNDOFF, 0.0, conserved)

    def _compute_steps(self, students: Students, alpha: float) -> Floats:
        """Return [pattern, direction, student]: the steps along the pattern, and out of the span.

        NaN counts as 0 here; the flow itself reports it.
        """
        x, steps = (
            np.nan_to_num(a, posinf=0.0, neginf=0.0)
            for a in self._probe.compute_steps(students, alpha)
        )
        K, J = self._model.K, students.concatenate_blocks()
        F, mixing = steps[:, :K], np.zeros((len(x), K, K))
        if self._dJ_row == ABSENT and not self._model.sphere:
            return F[:, None]
        if self._dJ_row != ABSENT:
            mixing += steps[:, self._dJ_row :].reshape(-1, K, K)
        if self._model.sphere:
            Q = J @ J.T
            radial = (F * x + F**2 / 2 + (mixing * Q).sum(axis=2)) / Q.diagonal()
            mixing -= radial[:, :, None] * np.eye(K)
        outside = Students(students.J[..., -K:], students.variables).concatenate_blocks()
        return np.concatenate([F[:, None], (mixing @ np.linalg.qr(outside.T).R.T).mT], axis=1)
