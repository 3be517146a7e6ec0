"""Root finding for the flow: Powell's hybrid method from many random initial guesses.

Every length is relative to the students' own, so no scale of the model is assumed.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from scipy.optimize import root

from fastar.analysis.subspace_flow import SubspaceFlow, count_guesses
from fastar.errors import RuleError
from fastar.model.state.start import build_initial_variables
from fastar.model.state.symmetry import classify_units, is_symmetric
from fastar.numerics.arrays import Floats

_GUESS_LENGTH_RANGE = (0.03, 30.0)  # relative to a characteristic length
# Relative to the guess. Beyond it, a search is following a student that grows without bound.
_MAX_SCALED_COORDINATE = 1e4
_MIN_RELATIVE_LENGTH = 1e-3  # to a teacher's; a shorter point may be the origin
_SINGULAR_VALUE_CUTOFF = 1e-7  # relative; smaller ones may be finite-difference error
_MAX_SCAN_DECADES = 60  # above and below a teacher's length, for characteristic lengths


def find_fixed_point(flow: SubspaceFlow, guess: Floats) -> Floats:
    """Return the fixed point that a search from `guess` converges to, or an empty array."""
    return flow.journal.run_part(partial(_find_root, flow, guess))


def find_fixed_points(
    flow: SubspaceFlow, should_stop: Callable[[Floats], bool] | None = None
) -> list[Floats]:
    """Return the distinct fixed points found, up to permutations of the units.

    Stop at the first point for which `should_stop` returns true.
    """
    points: list[Floats] = []

    def find_new_root(guess: Floats) -> Floats:
        point = _find_root(flow, guess, guess_lengths.max())
        is_known = len(point) and any(are_equivalent(flow, point, other) for other in points)
        return np.zeros(0) if is_known else point

    def search_from(guesses: Iterable[Floats]) -> bool:
        for guess in guesses:
            if len(point := flow.journal.run_part(partial(find_new_root, guess))):
                points.append(point)
                if should_stop and should_stop(point):
                    return True
        return False

    basis, count, guesses = flow.basis, count_guesses(flow.basis.size) // 2, []
    if (
        basis.name == "full"
        and flow.model.K > 1
        and basis.is_symmetric_subspace_invariant(flow.model)
    ):
        symmetric = basis.with_name("symmetric")
        known = find_fixed_points(
            SubspaceFlow(flow.averaging, symmetric, flow.journal, flow.repeat)
        )
        guesses += [basis.project(*symmetric.split_point(point)) for point in known]
    characteristic = flow.journal.run_part(partial(_find_characteristic_lengths, flow))
    guess_lengths = np.outer(characteristic, np.geomspace(*_GUESS_LENGTH_RANGE, count))
    for lengths in guess_lengths:
        guesses += list(_draw_guesses(flow, lengths, seed=0))
    if not search_from(guesses):
        # Fixed points cluster at similar lengths, so the remaining guesses use the lengths found.
        rng = np.random.default_rng(2)
        found_lengths = sorted(filter(None, map(basis.compute_max_length, points)))
        near_lengths = (
            np.resize(found_lengths, count) * rng.lognormal(0, 0.3, count)
            if found_lengths
            else guess_lengths.ravel()
        )
        search_from(_draw_guesses(flow, near_lengths, rng))
    return points


def _draw_guesses(flow: SubspaceFlow, lengths: Floats, seed: int | np.random.Generator) -> Floats:
    """Return a random point for each of `lengths`, as rows."""
    rng = np.random.default_rng(seed)
    entry = flow.journal.run_part(lambda: [_draw_guess(flow, length, rng) for length in lengths])
    return entry.reshape(len(lengths), -1)


def _find_root(flow: SubspaceFlow, guess: Floats, max_family_length: float = np.inf) -> Floats:
    """Return the fixed point next to where a search from `guess` ends, or an empty array.

    A singular Jacobian is taken for a continuous family of fixed points only if no student exceeds
    `max_family_length`: rates also vanish as saturating units grow without bound.
    """
    basis = flow.basis
    if not np.isfinite(flow.compute_rates(guess)).all():
        with_initial_variables = basis.project(
            *basis.split_point(guess)[:2], basis.start.state.variables
        )
        if np.isfinite(flow.compute_rates(with_initial_variables)).all():
            return np.zeros(0)  # only the guessed variables are invalid
        raise RuleError(
            flow.averaging.bound.explain_failure(flow.to_students(with_initial_variables), 0.0)
        )
    point = _run_hybrid_method(flow, guess)
    if point is None:
        return np.zeros(0)
    for candidate in _list_candidates(flow, point, guess):
        # The rates of a long student are small anyway, so test the distance to the root instead.
        length = get_length_scale(flow, candidate)
        rates = (flow.compute_rates(candidate) / basis.compute_scales_at(candidate, length))[
            basis.mode_indices
        ]
        jacobian = flow.compute_jacobian(candidate, length)
        if _estimate_root_distance(jacobian, rates) < flow.precision.root_tolerance and (
            length < max_family_length or np.linalg.cond(jacobian) < 1 / _SINGULAR_VALUE_CUTOFF
        ):
            flow.check_constant_variables(candidate)
            return candidate
    return np.zeros(0)


def _list_candidates(flow: SubspaceFlow, point: Floats, guess: Floats) -> list[Floats]:
    """Return what a search from `guess` that has ended at `point` may have found, likeliest first.

    A search that tends to the origin, where all overlaps are 0, ends at an arbitrary tiny length.
    A short point is a root of its own only if the rates halfway to the origin far exceed its own.
    """
    basis, ratio = flow.basis, np.sqrt(flow.precision.root_tolerance)
    length, origin = basis.compute_max_length(point), point * (basis.length_powers == 0)
    reference = max(basis.compute_max_length(guess), get_teacher_length(flow))
    if flow.model.sphere or not 0 < length < max(_MIN_RELATIVE_LENGTH, ratio) * reference:
        return [point]
    scales, is_overlap = basis.compute_scales_at(point, length), basis.length_powers > 0
    at_point, at_midpoint = (
        np.abs(flow.compute_rates(each) / scales) for each in (point, (point + origin) / 2)
    )
    is_overlap_root, is_variable_root = (
        at_point[mask].max(initial=0) < ratio * at_midpoint[mask].max(initial=0)
        for mask in (is_overlap, ~is_overlap)
    )
    return [point, origin] if is_overlap_root else [origin, point] if is_variable_root else [origin]


def _run_hybrid_method(flow: SubspaceFlow, guess: Floats) -> Floats | None:
    """Return the point to which Powell's hybrid method converges from `guess`, or None.

    The unknowns x hold the matrix square root of `across`, so every iterate is feasible.
    """
    basis, precision = flow.basis, flow.precision
    length = basis.compute_max_length(guess) or get_teacher_length(flow)
    along, across, variables = basis.split_point(guess)
    scales = basis.compute_scales_at(guess, length)
    x_scales = np.where(basis.length_powers, length, scales)

    def to_point(x: Floats) -> Floats:
        along, root_of_across, variables = basis.split_point(x * x_scales)
        return basis.project(along, root_of_across @ root_of_across, variables)

    def compute_residual(x: Floats) -> Floats:
        if np.abs(x).max() < _MAX_SCALED_COORDINATE:
            point = to_point(x)
            rates = (
                flow.compute_rates(point) / rate_scales + (basis.project_to_sphere(point) - point)
            ) / scales
            if np.isfinite(rates.sum()):
                return rates
        return np.full(len(x), 1e12)

    values, vectors = np.linalg.eigh(across / length**2)
    root_of_across = length * (vectors * np.sqrt(np.maximum(values, 1e-12))) @ vectors.T
    x = basis.project(along, root_of_across, variables) / x_scales
    perturbed_across = 1.1 * across + 0.1 * length**2 * np.eye(len(across))
    perturbed = basis.project(1.1 * along, perturbed_across, 1.1 * variables)
    # Normalise weights and variables separately, since their time scales may differ greatly.
    speeds, is_overlap = np.abs(flow.compute_rates(perturbed) / scales), basis.length_powers > 0
    weight_speed = np.nanmax([1e-300, *speeds[is_overlap]])
    rate_scales = np.where(
        is_overlap, weight_speed, np.nanmax([1e-6 * weight_speed, *speeds[~is_overlap]])
    )
    options = {
        "xtol": precision.root_tolerance**2 / 10,
        "eps": precision.forward_difference_step**2,
        "factor": 1,
    }
    solution = root(
        compute_residual, x, method="hybr", options=options | {"maxfev": 60 * (len(x) + 1)}
    )
    if (
        not np.abs(solution.fun).max() < precision.root_tolerance
        or np.abs(solution.x).max() > _MAX_SCALED_COORDINATE / 10
    ):
        return None
    return basis.project_to_sphere(to_point(solution.x))


def _estimate_root_distance(jacobian: Floats, rates: Floats) -> float:
    """Return the length of a Newton step, or far more if `rates` leave the range of `jacobian`."""
    if not np.isfinite(jacobian).all():
        return np.inf
    step = np.linalg.lstsq(jacobian, rates, rcond=_SINGULAR_VALUE_CUTOFF)[0]
    residual = np.abs(jacobian @ step - rates).max() / (np.abs(jacobian).max() + 1e-300)
    return max(np.abs(step).max(), 1e4 * residual)


def get_teacher_length(flow: SubspaceFlow) -> float:
    """Return the length of the longest teacher."""
    return float(np.sqrt(flow.model.teachers.T.max()))


def get_length_scale(flow: SubspaceFlow, point: Floats) -> float:
    """Return the length of the longest student at `point`, or a short length at the origin."""
    return flow.basis.compute_max_length(point) or _MIN_RELATIVE_LENGTH * get_teacher_length(flow)


def _find_characteristic_lengths(flow: SubspaceFlow) -> Floats:
    """Return the lengths near which to search, each more than a decade from the others.

    They are the powers of ten at which students change from growing to shrinking, and a teacher's
    length. The two may be unrelated: a rule that reads only signs is independent of the latter.
    """
    if flow.model.sphere:
        return np.ones(1)  # each guess is rescaled to the sphere
    teacher_exponent, rng = np.log10(get_teacher_length(flow)), np.random.default_rng(1)
    crossovers = [
        _find_crossover_exponent(flow, _draw_guess(flow, 1.0, rng, angle), round(teacher_exponent))
        for angle in (1.5, 0.6)
    ]
    characteristic: list[float] = []
    for exponent in (*crossovers, teacher_exponent):
        if exponent is not None and all(abs(exponent - known) > 1 for known in characteristic):
            characteristic.append(exponent)
    return 10.0 ** np.array(characteristic)


def _find_crossover_exponent(flow: SubspaceFlow, direction: Floats, start: int) -> int | None:
    """Return the exponent nearest `start` at which students of length 10^exponent start to shrink.

    The students point along `direction`. Return None if there is no such exponent, or if roundoff
    determines the sign of the growth rate there.
    """

    def compute_growth_rate(length: float) -> float:
        point = direction * length**flow.basis.length_powers
        along_rate, across_rate, _ = flow.basis.split_point(flow.compute_rates(point))
        return 2 * (flow.basis.split_point(point)[0] * along_rate).sum() + across_rate.trace()

    step = 1 if compute_growth_rate(10.0**start) > 0 else -1
    for exponent in range(start + step, start + step * _MAX_SCAN_DECADES, step):
        rate = compute_growth_rate(10.0**exponent)
        if not rate * step > 0:
            roundoff = max(
                abs(compute_growth_rate(10.0**exponent * (1 + n * 1e-14)) - rate) for n in (1, 2, 3)
            )
            return exponent + (step < 0) if roundoff < 1e-3 * abs(rate) else None
    return None


def _draw_guess(
    flow: SubspaceFlow, length: float, rng: np.random.Generator, angle: float | None = None
) -> Floats:
    """Return a random point whose students have `length`, and `angle` to the teachers' span.

    The default angle is random. With probability 1/3, each student is near one teacher, at half the
    angle.
    """
    K, tracked = flow.model.K, flow.model.teachers.tracked_vectors / get_teacher_length(flow)
    along, angle = rng.standard_normal((K, len(tracked))), angle or rng.uniform(0.05, 1.5)
    if rng.random() < 1 / 3:
        along, angle = 0.2 * along + tracked[np.arange(K) % len(tracked)], angle / 2
    basis, across_factor = flow.basis, rng.standard_normal((K, K + 1))
    point = basis.project(along, across_factor @ across_factor.T, _draw_variables(flow, rng))
    along, across, variables = basis.split_point(point)
    along *= length * np.cos(angle) / np.linalg.norm(along, axis=1, keepdims=True)
    scale = length * np.sin(angle) / np.sqrt(across.diagonal())
    return basis.project_to_sphere(basis.project(along, across * np.outer(scale, scale), variables))


def _draw_variables(flow: SubspaceFlow, rng: np.random.Generator) -> Floats:
    """Return random variables: near their initial or their declared values, or of either sign."""
    initial, declared = flow.basis.start.state.variables, build_initial_variables(flow.model, {})
    if not flow.basis.is_dynamic.any():
        return initial
    normal = flow.basis.compute_variable_scales(declared) * rng.standard_normal(len(initial))
    return (initial, declared, normal, normal)[rng.integers(4)] * rng.lognormal(
        0, 0.5, len(initial)
    )


def are_equivalent(flow: SubspaceFlow, point: Floats, other: Floats, error: float = 0.0) -> bool:
    """Return whether `point` and `other` are equal, up to the numbering of the units.

    `error` is the relative error of their difference, beyond that of finding a root.
    """
    length = max(get_length_scale(flow, point), get_length_scale(flow, other))
    scales = np.maximum(*(flow.basis.compute_scales_at(each, length) for each in (point, other)))
    first, second = (_compute_permutation_invariants(flow, at / scales) for at in (point, other))
    return bool(np.abs(first - second).max() < flow.precision.min_root_distance + error)


def _compute_permutation_invariants(flow: SubspaceFlow, point: Floats) -> Floats:
    """Return a vector that is unchanged by permuting units of one kind, with their variables."""
    model, (along, across, variables) = flow.model, flow.basis.split_point(point)
    if not is_symmetric(model):
        return point
    # Hash each unit's kind and variables into one label. The cosines are generic weights, which do
    # not cancel.
    labels = dict(
        zip("KM", map(np.cos, classify_units(model, flow.basis.constant_variables)), strict=True)
    )
    shared = []
    for index, (name, entries) in enumerate(model.variable_slices.items()):
        if (size := model.rule.variables[name].size) in labels:
            labels[size] = labels[size] + np.cos(index + 0.5) * variables[entries]
        else:
            shared.append(variables[entries])
    labelled = [along * labels["K"][:, None], along * labels["M"], *labels.values()]
    # Unlike the sorted entries, these sums depend on which entries share a student or a teacher.
    sums = [np.square(along).sum(axis=1) + across.diagonal(), np.square(along).sum(axis=0)]
    return np.concatenate([*(np.sort(a, None) for a in (along, across, *sums, *labelled)), *shared])
