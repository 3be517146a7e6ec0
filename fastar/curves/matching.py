"""Means over replicas whose units have specialised in different orders."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from xarray import DataArray, Dataset, DataTree

from fastar.curves.replicas import (
    ReplicaMoments,
    compute_mean_and_band,
    compute_moments,
    get_last_values,
    has_started,
    load_batches,
)
from fastar.curves.results import CURVE_GROUPS, ResultSweep, list_variables
from fastar.curves.symmetry import (
    UNIT_AXES,
    ReplicaMask,
    UnitPermutation,
    compute_cosine_tolerance,
    find_standard_order,
    infer_symmetry,
)
from fastar.errors import FastarError
from fastar.model.matrices import label_exchangeable_vectors
from fastar.numerics.arrays import Floats, Integers

# Takes the indices of some replicas and their final ρ.
type PermutationFinder = Callable[[slice, Floats], UnitPermutation]


class MatchedOverlaps(NamedTuple):
    """The mean and standard deviation of a dataset over replicas with matched units."""

    mean: DataArray
    spread: DataArray
    replicas: int  # the number of replicas that were started
    used: int  # the number of those in the mean
    renumbered: int  # the number of those whose units were permuted or flipped


def matched_overlaps(result: DataTree, name: str = "rho") -> MatchedOverlaps:
    """Return the mean and spread of a simulated dataset of `result`, with the units matched.

    `result` is one point of a sweep, and `name` is "rho", "Q", "R" or a variable with an entry for
    each unit. A user's rule may treat its units differently, so they are never permuted: the mean
    is over the replicas that specialised in the most common order.
    """
    return UnitMatcher(result).compute_mean(name)


def compute_point_mean(result: DataTree, group: Dataset, name: str) -> MatchedOverlaps:
    """Return the mean and band of any curve `name` of `group`, at the single point of `result`."""
    if needs_matching(group, name) and has_started(group).any():
        return matched_overlaps(result, name)
    return MatchedOverlaps(*compute_mean_and_band(group, name), 0, 0, 0)


def needs_matching(group: Dataset, name: str) -> bool:
    """Return whether the dataset `name` of `group` is a simulated curve for each unit."""
    axes = set(group[name].dims)
    return "rho" in group and {"replica", "alpha"} <= axes and not axes.isdisjoint(UNIT_AXES)


class UnitMatcher:
    """The permutations that give the replicas at one point of a sweep a common order of units."""

    def __init__(self, result: DataTree) -> None:
        """Find the permutations from the final ρ of the simulation in `result`."""
        group = ResultSweep.from_result(result, "simulation").groups["simulation"]
        if "rho" not in group or group.rho.ndim != 4:
            raise FastarError("expected a committee's replicas at one point of a sweep; use `.sel`")
        self._group = group = _drop_padding(group)
        used = has_started(group).values
        if not used.any():
            raise FastarError("no replica of this point has started")
        self._replica_count = int(used.sum())
        symmetry, T = infer_symmetry(result, group), group["T"].values
        classes = label_exchangeable_vectors(T) if symmetry.permutes_teachers else np.arange(len(T))
        finder = _make_permutation_finder(result, group, classes, symmetry.flips_signs)
        moments, permutation = _average_rho(group, used, finder)
        # A second pass over the file is needed only if the first shows that no unit may move.
        if len(np.unique(np.hstack(permutation)[used], axis=0)) == 1:
            if permutation.differs_from_identity().any():
                moments, permutation = _average_rho(
                    group, used, lambda _, finals: UnitPermutation.make_identity(*finals.shape)
                )
        elif not symmetry.permutes_students:
            majority, flips = _select_majority(permutation, used), permutation.drop_reordering()
            final_rho = flips.permute_values(_load_final_values(group.rho))
            used &= majority | _is_near_majority(final_rho, majority, T)
            moments, permutation = _average_rho(
                group, used, lambda replicas, _: flips.select_replicas(replicas)
            )
        self._rho_moments, self._permutation, self._used = moments, permutation, used

    def compute_mean(self, name: str) -> MatchedOverlaps:
        """Return the mean and spread of the dataset `name`, with the units matched."""
        if name not in self._group.data_vars or not needs_matching(self._group, name):
            raise FastarError(f"name: {name!r} is not a simulated curve with an entry per unit")
        if name == "rho":
            moments = self._rho_moments
        else:
            moments = compute_moments(self._load_matched_batches(self._group[name]))
        used_count = int(self._used.sum())
        permuted_count = int(self._permutation.differs_from_identity()[self._used].sum())
        mean, spread = moments.mask_incomplete(used_count)
        return MatchedOverlaps(mean, spread, self._replica_count, used_count, permuted_count)

    def _load_matched_batches(self, values: DataArray) -> Iterator[DataArray]:
        """Yield the used replicas of `values`, permuted at the same α as their ρ."""
        is_odd = values.name not in list_variables(self._group) or self._is_odd(values)
        for replicas, batch in _enumerate_batches(values):
            permutation = self._permutation.select_replicas(replicas)
            if (changed := permutation.differs_from_identity()).any():
                permutation, batch = permutation.select_replicas(changed), batch.copy()
                applies, _ = _permute_rho(self._group.rho[replicas].values[changed], permutation)
                original = batch.values[changed]
                permuted = permutation.permute_values(original, batch.dims[1:], is_odd)
                batch.values[changed] = np.where(applies.T, permuted.T, original.T).T
            yield batch[self._used[replicas]]

    def _is_odd(self, variable: DataArray) -> bool:
        """Return whether flipping `variable` with its student reduces its variance over replicas.

        That is so for a second layer, and not for a learning rate.
        """
        if (self._permutation.signs > 0).all():
            return False
        finals, axes = _load_final_values(variable), variable.dims[2:]
        candidates = (self._permutation.permute_values(finals, axes, odd) for odd in (True, False))
        odd, even = (np.nan_to_num(values[self._used]).var(axis=0).sum() for values in candidates)
        return bool(odd < even)


def _enumerate_batches(values: DataArray) -> Iterator[tuple[slice, DataArray]]:
    """Yield each batch of `values` with the indices of its replicas."""
    replicas = slice(0)
    for batch in load_batches(values):
        yield (replicas := slice(replicas.stop, replicas.stop + len(batch))), batch


def _load_final_values(values: DataArray) -> Floats:
    """Return each replica's last finite entry of `values`."""
    return np.concatenate([get_last_values(batch.values) for batch in load_batches(values)])


def _drop_padding(group: Dataset) -> Dataset:
    """Return `group` without the NaN units with which a sweep of K or M pads smaller committees."""
    K = int(group.Q.isel(replica=0, student2=0).notnull().any("alpha").sum()) or 1
    M = int(group["T"].isel(teacher2=0).notnull().sum()) or 1
    return group.head(student=K, student2=K, teacher=M, teacher2=M)


def _make_permutation_finder(
    result: DataTree, group: Dataset, teacher_classes: Integers, flips_signs: bool
) -> PermutationFinder:
    """Return a function that puts replicas of `group` in the order of the theory of `result`.

    Without a theory it puts them in the standard order. `teacher_classes` and `flips_signs` give
    the symmetry.
    """
    (K, M), T, reference = group.rho.shape[2:], group["T"].values, None
    if (theory := ResultSweep.from_result(result, *CURVE_GROUPS).groups.get("theory")) is not None:
        final = get_last_values(theory.rho.values[None, :, :K, :M])
        reference = find_standard_order(
            final, T, teacher_classes, flips_signs & _has_learnt(theory)
        )
    may_flip = _has_learnt(group) if flips_signs else np.zeros(group.sizes["replica"], bool)
    return lambda replicas, finals: find_standard_order(
        finals, T, teacher_classes, may_flip[replicas], reference
    )


def _has_learnt(group: Dataset) -> ReplicaMask:
    """Return for each replica of `group` whether its final ε_g is at most its initial one.

    An antiparallel student in such a replica shows that the model is symmetric under its sign.
    """
    batches = (batch.values for batch in load_batches(group.eps_g))
    return np.concatenate(
        [get_last_values(eps_g) <= get_last_values(eps_g[:, ::-1]) for eps_g in batches]
    )


def _average_rho(
    group: Dataset, used: ReplicaMask, find_permutation: PermutationFinder
) -> tuple[ReplicaMoments, UnitPermutation]:
    """Return the moments of ρ over the `used` replicas of `group`, and all the permutations.

    `find_permutation` is called on each batch, so that the file is read once.
    """
    permutations: list[UnitPermutation] = []

    def load_matched_batches() -> Iterator[DataArray]:
        for replicas, batch in _enumerate_batches(group.rho):
            permutation = find_permutation(replicas, get_last_values(batch.values))
            permutations.append(permutation)
            if (changed := permutation.differs_from_identity()).any():
                batch, original = batch.copy(), batch.values[changed]
                applies, permuted = _permute_rho(original, permutation.select_replicas(changed))
                batch.values[changed] = np.where(applies[..., None, None], permuted, original)
            yield batch if used[replicas].all() else batch[used[replicas]]

    moments = compute_moments(load_matched_batches())
    return moments, UnitPermutation(*map(np.vstack, zip(*permutations, strict=True)))


def _permute_rho(rho: Floats, permutation: UnitPermutation) -> tuple[ReplicaMask, Floats]:
    """Return where `permutation` applies, as [replica, alpha], and `rho` permuted at every α.

    It applies where it brings ρ closer to the permuted final ρ, so the initial overlaps are kept.
    """
    original = np.ascontiguousarray(np.moveaxis(rho, 1, -1))  # contiguous curves permute fastest
    permuted = permutation.permute_values(original)
    final = permutation.permute_values(get_last_values(rho))
    applies = np.einsum("rkma,rkm->ra", permuted - original, final) > 0
    return applies, np.moveaxis(permuted, -1, 1)


def _select_majority(permutation: UnitPermutation, used: ReplicaMask) -> ReplicaMask:
    """Return the `used` replicas with the most common assignment of students in `permutation`.

    Of equally common assignments, the first in lexicographic order is taken.
    """
    (replica_count, K), M = permutation.students.shape, permutation.teachers.shape[1]
    assignments = np.full((replica_count, K), -1, np.int8)
    np.put_along_axis(assignments, permutation.students[:, :M], permutation.teachers[:, :K], 1)
    _, labels = np.unique(assignments, axis=0, return_inverse=True)
    return used & (labels == np.bincount(labels, used).argmax())


def _is_near_majority(final_rho: Floats, majority: ReplicaMask, T: Floats) -> ReplicaMask:
    """Return the replicas whose `final_rho` is within the tolerance for `T` of the `majority` mean.

    A student halfway between two teachers is assigned to either by chance.
    """
    differences = np.abs(final_rho - final_rho[majority].mean(axis=0)) / np.sqrt(T.diagonal())
    return differences.max(axis=(1, 2)) <= compute_cosine_tolerance(T)
