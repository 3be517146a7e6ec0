"""Summarize the statuses of the points of a result."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastar.runner.storage.reader import open_result, read_values

MAX_LISTED_MESSAGES = 3


class StatusSummary(NamedTuple):
    """The statuses of one group. `str` gives the counts and the first few messages."""

    counts: Counter[str]  # by status name
    messages: list[str]  # the distinct causes of failure

    @classmethod
    def from_arrays(cls, status: ArrayLike, message: ArrayLike) -> StatusSummary:
        """Return the summary of a group's datasets `status` and `message`."""
        counts: Counter[Any] = Counter(np.asarray(status).flat)
        del counts[""]  # the padding of a sweep
        return cls(counts, [text for text in dict.fromkeys(np.asarray(message).flat) if text])

    @property
    def has_failures(self) -> bool:
        return "failed" in self.counts

    @property
    def is_all_ok(self) -> bool:
        return set(self.counts) <= {"ok"}

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.most_common())
        return "\n  ".join([counts, *self.messages[:MAX_LISTED_MESSAGES]])


def read_status_summaries(path: Path) -> dict[str, StatusSummary]:
    """Return the summary of each group of the result at `path`."""
    with open_result(path) as file:
        return {
            name: StatusSummary.from_arrays(
                read_values(group["status"]), read_values(group["message"])
            )
            for name, group in file.items()
        }
