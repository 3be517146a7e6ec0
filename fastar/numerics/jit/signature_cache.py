"""A cache of operator signatures, which Numba would resolve again at each of thousands of uses."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba import types

_OPERATORS = {function for function in vars(operator).values() if callable(function)} | {len, range}
_signatures: dict[Any, Any] = {}

_get_call_type = types.Function.get_call_type


def _get_cached_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    if keywords or function.typing_key not in _OPERATORS:
        return _get_call_type(function, context, arguments, keywords)
    key = function, context, tuple(arguments)
    if key not in _signatures:
        signature = _get_call_type(function, context, arguments, keywords)
        if function.get_impl_key(signature) is not function.typing_key:
            return signature  # an overload, which is compiled with its caller's flags
        _signatures[key] = signature
    return _signatures[key]


@contextmanager
def cache_operator_signatures() -> Iterator[None]:
    """Cache the signatures of operators in this context. The caller must hold the compiler lock."""
    previous, types.Function.get_call_type = types.Function.get_call_type, _get_cached_call_type
    try:
        yield
    finally:
        types.Function.get_call_type = previous
