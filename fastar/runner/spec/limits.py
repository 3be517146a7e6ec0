"""Size limits for any spec, and a deep copy that enforces them before validation."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastar.errors import SpecError

MAX_FILE_LENGTH = 30_000_000  # characters
MAX_VALUES = 2_000_000  # summed over all lists
MAX_LIST_LENGTH = 1_000_000
MAX_POINTS = 100_000  # in a sweep
MAX_LISTED_BREAKPOINTS = 10_000  # in [schedule]
MAX_BREAKPOINTS = 100_000  # passed during a run, counting every period
MAX_LISTS = 500_000
MAX_KEYS = 1_000  # including table names
MAX_DEPTH = 16
MAX_TOKEN_LENGTH = 200  # characters in a key or a number
MAX_STRING_LENGTH = 100_000  # characters

_INTEGER_BOUND = 10**MAX_TOKEN_LENGTH


def check_limit(limit: int, amount: float, location: object, quantity: str) -> None:
    """Raise `SpecError` if `amount` of `quantity`, found at `location`, exceeds `limit`."""
    if amount > limit:
        raise SpecError(f"{location}: has too many {quantity}; the limit is {limit:,}")


def copy_document(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy of `document`, with containers and NumPy values as TOML's types.

    Raise `SpecError` as soon as a limit is exceeded, which also stops a cyclic document.
    """
    return _DocumentCopier().copy_value(document, (), 0)


class _DocumentCopier:
    """Copies values recursively, and counts them. `keys` is the path of the current value."""

    def __init__(self) -> None:
        self._key_count = self._list_count = self._value_count = 0

    def copy_value(self, value: Any, keys: tuple[str, ...], depth: int) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is float:
            return value
        location = ".".join(keys[:2]) or "the spec"
        if isinstance(value, str):
            check_limit(MAX_STRING_LENGTH, len(value), location, "characters")
        elif isinstance(value, int) and abs(value) >= _INTEGER_BOUND:
            check_limit(MAX_TOKEN_LENGTH, math.inf, location, "digits")
        elif isinstance(value, Mapping | list | tuple | range | np.ndarray):
            check_limit(MAX_DEPTH, depth, location, "levels of nesting")
            if isinstance(value, Mapping):
                return self._copy_table(value, keys, depth + 1, location)
            return self._copy_list(value, keys, depth + 1, location)
        return value

    def _copy_table(
        self, table: Mapping[Any, Any], keys: tuple[str, ...], depth: int, location: str
    ) -> dict[str, Any]:
        self._key_count += len(table)
        check_limit(MAX_KEYS, self._key_count, location, "keys and tables")
        for key in table:
            if not isinstance(key, str):
                raise SpecError(f"{location}: a key must be text, not {type(key).__name__}")
            check_limit(MAX_TOKEN_LENGTH, len(key), location, "characters in a key")
        return {str(key): self.copy_value(item, (*keys, key), depth) for key, item in table.items()}

    def _copy_list(self, items: Any, keys: tuple[str, ...], depth: int, location: str) -> Any:
        if isinstance(items, np.ndarray):
            count = math.prod(max(size, 1) for size in items.shape)
            check_limit(MAX_VALUES, count, location, "values")
            return self.copy_value(items.tolist(), keys, depth)
        items = items[: MAX_LIST_LENGTH + 1]  # `len` overflows for a very long range
        check_limit(MAX_LIST_LENGTH, len(items), location, "values in one list")
        self._list_count += 1
        self._value_count += len(items)
        check_limit(MAX_LISTS, self._list_count, location, "lists")
        check_limit(MAX_VALUES, self._value_count, location, "values")
        item_types = set(map(type, items))
        if item_types <= {float} or (
            item_types <= {int, float} and max(map(abs, items)) < _INTEGER_BOUND
        ):
            return list(items)  # fast path for long lists of numbers
        return [self.copy_value(item, keys, depth) for item in items]
