"""Generates the states and patterns on which a rule is checked. No run's seed affects them."""

import numpy as np

from fastar.compiler.tiles import ABSENT
from fastar.compiler.validation.rule_instance import RuleInstance
from fastar.model.model import Model
from fastar.model.state.coordinates import Students, pad_teachers
from fastar.numerics.arrays import Floats, Integers


def get_teacher_vectors(role: str, model: Model) -> Floats:
    """Return the teachers B whose fields or vectors the function of `role` receives."""
    teachers = model.teachers
    B = teachers.true_vectors if role in ("error", "eps_g") else teachers.observed_vectors
    return pad_teachers(B, model)


def draw_students(
    model: Model, lengths: Floats, alignments: Floats, rng: np.random.Generator
) -> Students:
    """Return a random one-block state for each entry of `lengths` and `alignments`.

    Student k has about that length. Its direction is that of a random unit vector plus the
    alignment times axis k mod M of the teachers' frame.
    """
    K, tracked_count, frame_size = (
        model.K,
        len(model.teachers.T),
        model.teachers.observed_vectors.shape[1],
    )
    J = rng.standard_normal((len(lengths), K, frame_size + K))
    J[..., tracked_count:frame_size] = 0  # only a teacher drawn from an ensemble has this axis
    axes = np.eye(frame_size + K)[np.arange(K) % model.M]
    J = _normalise(_normalise(J) + alignments[:, None, None] * axes)
    J = J * lengths[:, None, None] * rng.uniform(0.7, 1.4, (len(lengths), K, 1))
    return Students(J[:, None], _draw_variables(model, len(lengths), rng))


def _draw_variables(model: Model, state_count: int, rng: np.random.Generator) -> Floats:
    """Return plausible random values of the rule's variables, as [state, entry].

    A variable that is not per unit may be a rate or a probability, so it stays between 0 and its
    initial value.
    """
    start = _get_declared_start(model)
    variables = rng.uniform(0.1, 1, (state_count, model.variable_count))
    for name, span in model.variable_slices.items():
        if isinstance(model.rule.variables[name].size, str):
            variables[:, span] *= 2 * rng.choice([1, 1, -1], variables[:, span].shape)
    return variables * np.where(start, start, rng.choice([0.5, -0.5], variables.shape))


def _get_declared_start(model: Model) -> Floats:
    """Return the declared initial values of all variables, concatenated.

    A list of the wrong length is resized. It is not an error, since `[start]` may replace it.
    """
    variables = model.rule.variables.values()
    return np.concatenate(
        [
            [],
            *(
                np.resize(variable.start, model.resolve_size(variable.size))
                for variable in variables
            ),
        ]
    )


def make_typical_students(model: Model) -> Students:
    """Return a state at which any valid rule should give finite values."""
    J = draw_students(model, np.ones(1), np.ones(1), np.random.default_rng(0)).J[0]
    start = _get_declared_start(model)
    return Students(np.abs(J), np.where(start, start, 0.1))


def count_draws_per_pattern(model: Model, dimension: int) -> int:
    """Return how many variates a pattern with `dimension` coordinates and its noise need."""
    return dimension + model.normal_count + model.uniform_count


def make_tiles(
    instance: RuleInstance,
    role: str,
    states: Students,
    alpha: Floats,
    cluster: Integers,
    draws: Floats,
) -> Floats:
    """Return tiles[state, tile, row, lane] with the inputs of `role` at `states`.

    draws[state, tile, :, lane] are standard normal: first the pattern's coordinates, then the
    rule's noise. `alpha` and `cluster` broadcast to [state, tile, lane]. The tiles of a state cycle
    through the positions in a bag.
    """
    model, rows, J = instance.model, instance.shape.rows, states.J[:, 0]
    dimension, tile_count = J.shape[2], draws.shape[1]
    xi, normal, uniform = np.split(draws, [dimension, dimension + model.normal_count], axis=2)
    tiles = np.zeros((len(J), tile_count, rows.total, draws.shape[3]))
    tiles[:, :, : rows.y] = J[:, None] @ xi
    tiles[:, :, rows.alpha] = alpha
    tiles[:, :, rows.position] = np.arange(tile_count)[:, None] % model.L
    tiles[:, :, rows.cluster] = cluster
    _write_matrices(tiles, rows.variables, states.variables)
    tiles[:, :, rows.normal : rows.uniform] = normal
    if uniform.size:
        from scipy.special import ndtr

        tiles[:, :, rows.uniform : rows.position] = ndtr(uniform).clip(2.0**-53, 1 - 2.0**-53)
    if rows.Q != ABSENT:
        _write_matrices(tiles, rows.Q, J @ J.mT)
    write_teacher_rows(instance, get_teacher_vectors(role, model), J, xi, tiles)
    return tiles


def write_teacher_rows(
    instance: RuleInstance, B: Floats, J: Floats, xi: Floats, tiles: Floats
) -> None:
    """Write y and R to `tiles`, for the teachers `B`, the students `J` and the patterns `xi`."""
    rows, tracked = instance.shape.rows, instance.model.teachers.tracked_vectors
    tiles[:, :, rows.y : rows.f] = B @ xi
    if rows.R != ABSENT:
        _write_matrices(tiles, rows.R, J[..., : tracked.shape[1]] @ tracked.T)


def _write_matrices(tiles: Floats, first_row: int, matrices: Floats) -> None:
    """Write each state's flattened matrix to all its tiles and lanes, from `first_row` on."""
    tiles[:, :, first_row : first_row + matrices[0].size] = matrices.reshape(
        len(matrices), 1, -1, 1
    )


def _normalise(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
