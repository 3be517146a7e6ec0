"""The final status of a trajectory: an integer code in kernels, and a name in results."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

OK, DIVERGED, FAILED, UNRESOLVED, UNDECIDED = range(5)
_NAMES = np.array(["ok", "diverged", "failed", "unresolved", "undecided"])


def get_status_names(codes: ArrayLike) -> NDArray[Any]:
    """Return an array of the names of `codes`, with the same shape."""
    return _NAMES[np.asarray(codes), ...]
