"""The datasets in which a result stores the order parameters and the rule's variables."""

from functools import reduce

import numpy as np

from fastar.model import Model
from fastar.model.state.coordinates import Students, split_into_blocks
from fastar.numerics.arrays import Floats
from fastar.numerics.jit.compilation import kernel
from fastar.problem import Arrays, ResultField
from fastar.rules.names import get_index_axis_name
from fastar.toolkit import overlap


def get_state_axes(model: Model) -> Arrays:
    """Return the coordinates of the axes of the state datasets of `model`."""
    axes = model.teachers.get_axes(model.K)
    for name, entries in model.variable_slices.items():
        axes[_get_variable_axis(model, name)] = np.arange(entries.stop - entries.start)
    if model.data.block_count > 1:
        axes["block"] = np.arange(model.data.block_count)
    return axes


def declare_state_datasets(model: Model, *leading: str) -> dict[str, ResultField]:
    """Return the declarations of the state datasets of `model`, with the axes `leading` first."""
    fields = model.teachers.declare_datasets(*leading)
    if model.data.block_count > 1:
        block_fields = model.teachers.declare_datasets(*leading, "block")
        fields |= {"Q_block": block_fields["Q"], "R_block": block_fields["R"]}
    return fields | {
        name: ResultField((*leading, _get_variable_axis(model, name)))
        for name in model.variable_slices
    }


def _get_variable_axis(model: Model, variable: str) -> str:
    """Return the axis name of `variable`: "student", "teacher", or an index axis of its own."""
    axis = {"K": "student", "M": "teacher"}.get(str(model.rule.variables[variable].size))
    return (
        axis if axis and axis in model.teachers.get_axes(model.K) else get_index_axis_name(variable)
    )


def compute_state_datasets(
    model: Model, students: Students, tracked_vectors: Floats | None = None
) -> Arrays:
    """Return the values of the state datasets for `students`.

    If each replica has its own teachers, `tracked_vectors[replica]` holds them.
    """
    tracked_vectors = split_into_blocks(
        model.teachers.tracked_vectors if tracked_vectors is None else tracked_vectors, model
    )
    shape = *students.shape, model.data.block_count, model.K
    Q, R = np.empty((*shape, model.K)), np.empty((*shape, tracked_vectors.shape[-1]))
    _compute_overlaps(*(a.reshape(-1, *a.shape[-3:]) for a in (students.J, tracked_vectors, Q, R)))
    datasets = {
        name: students.variables[..., entries] for name, entries in model.variable_slices.items()
    }
    if model.data.block_count > 1:
        datasets |= {"Q_block": Q, "R_block": R}
    blocks = range(model.data.block_count)  # summed in a fixed order
    Q, R = (reduce(np.add, (a[..., b, :, :] for b in blocks)) for a in (Q, R))
    with np.errstate(all="ignore"):
        rho = R / np.sqrt(Q.diagonal(axis1=-2, axis2=-1))[..., None]
    return model.teachers.compute_datasets(Q, R, rho) | datasets


@kernel
def _compute_overlaps(J: Floats, tracked_vectors: Floats, Q: Floats, R: Floats) -> None:
    """Set `Q[i]` and `R[i]` from the students `J[i]`.

    Each entry of `tracked_vectors` serves an equal run of consecutive states. BLAS is avoided,
    since its roundoff can depend on a state's index in the array.
    """
    for i in range(len(J)):
        for b, teachers in enumerate(tracked_vectors[i * len(tracked_vectors) // len(J)]):
            for k, student in enumerate(J[i, b]):
                for j, other in enumerate(J[i, b]):
                    Q[i, b, k, j] = overlap(student, other)
                for m, teacher in enumerate(teachers):
                    R[i, b, k, m] = overlap(teacher, student)
