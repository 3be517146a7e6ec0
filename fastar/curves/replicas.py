"""Statistics over the replicas of a dataset, read in batches since it may not fit in memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from xarray import DataArray, Dataset

from fastar.errors import FastarError
from fastar.numerics.arrays import Floats, Integers
from fastar.rules.names import get_error_name
from fastar.runner.storage.layout import PENDING

BATCH_VALUES = 2**21


class ReplicaMoments(NamedTuple):
    """Moments over the replicas that have a finite value."""

    mean: DataArray
    spread: DataArray  # the standard deviation; NaN for a single replica
    finite_count: DataArray

    def mask_incomplete(self, replica_count: DataArray | int) -> tuple[DataArray, DataArray]:
        """Return the mean and spread, with NaN where fewer than `replica_count` values exist.

        The replicas that remain after others have diverged are a biased sample.
        """
        is_complete = self.finite_count >= replica_count
        return self.mean.where(is_complete), self.spread.where(is_complete)


def require_curves(curves: DataArray, *allowed_axes: str) -> None:
    """Raise FastarError unless `curves` has the axis α and, if given, only `allowed_axes`."""
    if not isinstance(curves, DataArray) or "alpha" not in curves.dims:
        raise FastarError("expected values against alpha, such as result['theory'].eps_g")
    if allowed_axes and (others := [str(name) for name in curves.dims if name not in allowed_axes]):
        raise FastarError(f"select one value of {' and of '.join(others)} first, as with `.sel`")


def load_batches(values: DataArray) -> Iterator[DataArray]:
    """Yield `values` in memory, about BATCH_VALUES at a time, with `replica` as the first axis.

    An array without that axis is one batch of one replica.
    """
    if "replica" not in values.dims:
        yield values.compute().expand_dims("replica")
        return
    replica_count = values.sizes["replica"]
    step = max(1, BATCH_VALUES * replica_count // max(1, values.size))
    for start in range(0, replica_count, step):
        yield values.isel(replica=slice(start, start + step)).compute().transpose("replica", ...)


def compute_moments(batches: Iterable[DataArray]) -> ReplicaMoments:
    """Return the moments over the replicas of all `batches`.

    They are merged by the update of Chan, Golub and LeVeque, since Σx² − n mean² would cancel.
    """
    count = mean = squares = np.zeros(())
    for batch in batches:
        batch_count, batch_mean, batch_squares = _reduce_batch(batch.values)
        weight, difference = batch_count / np.maximum(count + batch_count, 1), batch_mean - mean
        squares = squares + batch_squares + count * weight * difference**2
        count, mean = count + batch_count, mean + weight * difference
    template = batch[:1].sum("replica", keep_attrs=True)  # indexing would fail on an empty batch
    return ReplicaMoments(
        template.copy(data=np.where(count > 0, mean, np.nan)),
        template.copy(data=np.sqrt(squares / np.where(count > 1, count - 1, np.nan))),
        template.copy(data=count),
    )


def _reduce_batch(rows: Floats) -> tuple[Integers, Floats, Floats]:
    """Return the count, mean and sum of squared deviations of the finite values along axis 0."""
    if (is_finite := np.isfinite(rows)).all():  # masks triple the time, and most batches need none
        count, mean = np.full(rows.shape[1:], len(rows)), rows.sum(axis=0) / max(len(rows), 1)
        deviations = rows - mean
    else:
        count = is_finite.sum(axis=0)
        mean = rows.sum(axis=0, where=is_finite) / np.maximum(count, 1)
        deviations = np.where(is_finite, rows - mean, 0.0)
    return count, mean, np.einsum("r...,r...->...", deviations, deviations)


def mean_and_spread(values: DataArray) -> tuple[DataArray, DataArray]:
    """Return the mean and standard deviation of `values` over the replicas that have a value."""
    return compute_moments(load_batches(values))[:2]


def get_last_values(values: Floats) -> Floats:
    """Return for each replica of `values` [replica, alpha, ...] the last entry that is finite."""
    is_finite = np.isfinite(values.reshape(*values.shape[:2], -1)[..., 0])
    return values[np.arange(len(values)), -1 - is_finite[:, ::-1].argmax(axis=1)]


def has_started(group: Dataset) -> DataArray:
    """Return for each replica of `group` whether it is neither pending nor a sweep's padding."""
    return ~group.status.isin(["", PENDING])


def count_replicas(group: Dataset) -> DataArray | int:
    """Return the number of started replicas at each point of `group`."""
    return has_started(group).sum("replica") if "replica" in group.dims else 1


def compute_complete_mean(group: Dataset, name: str) -> tuple[DataArray, DataArray]:
    """Return the mean and spread of the dataset `name`, where all started replicas have a value."""
    return compute_moments(load_batches(group[name])).mask_incomplete(count_replicas(group))


def compute_mean_and_band(group: Dataset, name: str = "eps_g") -> tuple[DataArray, DataArray]:
    """Return the mean of the dataset `name`, and its standard error or its replicas' spread."""
    if (error_name := get_error_name(name)) in group:
        return group[name], group[error_name]
    return compute_complete_mean(group, name)
