"""An adaptive solver for dy/dt = f(t, y) over many decades of t. It knows nothing of learning.

| module | job |
|---|---|
| `system` | The interface of an equation. |
| `rkf45`, `extrapolation` | One explicit step, and one implicit step. |
| `control` | Step-size controllers, for a deterministic f and for a sampled one. |
| `stiffness` | The choice between the two steppers. |
| `roundoff`, `equalities` | The estimate of rounding error, and what that must not break. |
| `local_error` | The error estimate of one step. |
| `integration` | The options, and the state that a checkpoint holds. |
| `solver` | The loop that joins them. |

The error of a step is measured *in tolerances*: `System.compute_distance` is 1 for a difference
that just meets the requested accuracy. A step size h is a length in log time, τ = ln(1 + t).
"""
