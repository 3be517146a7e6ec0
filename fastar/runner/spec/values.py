"""The kinds of value that keys have, as pydantic validators with messages for a spec's author."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Any

from pydantic import PlainValidator

from fastar.model.keys import MAX_UNITS
from fastar.rules.contract import MAX_SIZE, Parameter
from fastar.runner.spec.limits import MAX_TOKEN_LENGTH

MAX_OVERLAP = 1e100

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True)
_FLAGS |= dict.fromkeys(("false", "no", "off", "0"), False)


class RangeValue(float):
    """A value that a range produced. As a count, it stands for the nearest whole number."""


class _Checked(list[Any]):
    """A list or a matrix that has been checked, and need not be again at every point of a sweep."""


def round_coordinate(value: float) -> float:
    """A computed coordinate as it would be typed, so that `.sel(lam=0.3)` finds it."""
    return float(f"{value:.13g}")


def format_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, dict):
        return "a table"
    return reprlib.repr(value)


def find_closest_name(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the name in `known` most like `make_choice_validator`, if difflib's similarity reaches `cutoff`."""
    by_lower_case = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower(), by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else None


def match_choice(typed: Any, choices: Collection[str]) -> str | None:
    """The choice that was meant, whatever its case, its blanks, and the mark between its words."""
    if isinstance(typed, bool) or not isinstance(typed, str | int):
        return None
    if (word := str(typed).strip()) in choices:
        return word
    matches = [choice for choice in choices if _spelling(choice) == _spelling(word)]
    if len(matches) > 1:
        raise ValueError(f"{format_value(typed)} could mean {' or '.join(map(repr, matches))}")
    return matches[0] if matches else None


def _spelling(word: str) -> str:
    return re.sub(
        r"(?<=\w)[\s_-]+(?=\w)", "-", unicodedata.normalize("NFKC", word).strip().casefold()
    )


def _read_number(text: str) -> float:
    """A whole number stays exact, as a seed must."""
    typed = text.strip().replace("−", "-")
    if len(typed) > MAX_TOKEN_LENGTH:
        raise ValueError(f"has too many characters for a number; the limit is {MAX_TOKEN_LENGTH}")
    for kind in int, float:
        with suppress(ValueError):
            return kind(typed)
    if re.fullmatch(r"[-+]?\d[\d.]*,[\d,.]+", typed):
        raise ValueError(
            f"the comma in {format_value(text)} could mark decimals, thousands or a list; "
            "write numbers as 0.5, 10000 or 1e4"
        )
    raise ValueError(f"must be a number such as 2, 0.5 or 1e6, not the text {format_value(text)}")


def check_number(declared: Parameter, value: Any) -> float:
    if isinstance(value, str):
        value = _read_number(value)
    if isinstance(value, list):
        raise ValueError("must be one number; to try several, list them in [sweep]")
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError(f"must be a number, not {format_value(value)}")
    if math.isinf(value):
        if not declared.infinite:
            raise ValueError(f"must be finite, not {value}")
    elif declared.integer:
        if value != round(value) and not isinstance(value, RangeValue):
            raise ValueError(f"must be a whole number, not {value!r}")
        value = round(value)
    else:
        value = float(value)
    _check_range(declared, value)
    return value


def _check_range(declared: Parameter, value: float) -> None:
    for words, bound, holds in (
        ("at least", declared.at_least, lambda bound: value >= bound),
        ("above", declared.above, lambda bound: value > bound),
        ("at most", declared.at_most, lambda bound: value <= bound),
        ("below", declared.below, lambda bound: value < bound),
    ):
        if bound is not None and not holds(bound):
            raise ValueError(f"must be {words} {format_value(bound)}, not {format_value(value)}")


def _check_word(choices: tuple[str, ...], value: Any) -> str:
    if (choice := match_choice(value, choices)) is not None:
        return choice
    near = find_closest_name(value, choices) if isinstance(value, str) else None
    hint = f". Did you mean {near!r}?" if near else ""
    raise ValueError(
        f"must be one of {', '.join(map(repr, choices))}, not {format_value(value)}{hint}"
    )


def _check_flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if (word := match_choice(value, _FLAGS)) is None:
        raise ValueError(f"must be true or false, not {format_value(value)}")
    return _FLAGS[word]


def _check_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"must be text in quotes, not {format_value(value)}")
    if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in value):
        raise ValueError("holds a character that is not text")
    return value


def _check_matrix(value: Any) -> float | list[Any]:
    """Return a number, a flat list for the diagonal, or a list of rows, with each entry checked."""
    if isinstance(value, _Checked):
        return value
    entry = partial(check_number, Parameter(at_least=-MAX_OVERLAP, at_most=MAX_OVERLAP))
    if not isinstance(value, list):
        return entry(value)
    rows = [item for item in value if isinstance(item, list)]
    if 0 < len(rows) < len(value):
        raise ValueError(
            "must be a number, a diagonal as in [1, 2], or a list of rows as in [[1, 0], [0, 2]]"
        )
    if max([len(value), *map(len, rows)]) > MAX_UNITS:
        raise ValueError(f"has too many rows or columns; the limit is {MAX_UNITS}")
    return _Checked([list(map(entry, row)) for row in rows] or map(entry, value))


def _check_list(declared: Parameter, value: Any) -> list[float]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"must be a list of numbers, not {format_value(value)}")
    # The extremes come first, so that a million values are not read before one is refused.
    if set(map(type, value)) <= {int, float}:
        for extreme in min(value), max(value):
            check_number(declared, extreme)
    return [check_number(declared, item) for item in value]


def _check_interval(declared: Parameter, value: Any) -> list[float]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"must be two numbers, [low, high], not {format_value(value)}")
    low, high = _check_list(declared, value)
    if not low < high:
        raise ValueError(f"must be [low, high] with low below high, not {format_value(value)}")
    return [low, high]


def _check_texts(value: Any) -> str | list[str]:
    return (
        list(map(_check_text, value)) if isinstance(value, list) and value else _check_text(value)
    )


def _check_intervals(value: Any) -> list[float] | list[list[float]]:
    check = partial(_check_interval, Parameter(at_least=-MAX_OVERLAP, at_most=MAX_OVERLAP))
    is_nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return list(map(check, value)) if is_nested else check(value)


def _check_numbers(declared: Parameter, value: Any) -> float | list[float]:
    """A list, or one number for all its entries."""
    if isinstance(value, _Checked):
        return value
    if not isinstance(value, list):
        return check_number(declared, value)
    if len(value) > MAX_SIZE:
        raise ValueError(f"has too many entries; the limit is {MAX_SIZE}")
    if any(isinstance(item, list) for item in value):
        raise ValueError("must be a number or a list of numbers, not a list of lists")
    return _Checked(_check_list(declared, value))


def _check_rows(declared: Parameter, value: Any) -> Any:
    """A number for all, or a list with a number or a list for each."""
    if isinstance(value, _Checked) or not isinstance(value, list) or not value:
        return _check_numbers(declared, value)
    return _Checked(_check_numbers(declared, row) for row in value)


def check_value(declared: Parameter, value: Any) -> Any:
    if declared.size:
        return _check_numbers(declared, value)
    if declared.choices:
        return _check_word(declared.choices, value)
    return check_number(declared, value)


def make_parameter_validator(declared: Parameter) -> PlainValidator:
    return PlainValidator(partial(check_value, declared))


def make_real_validator(**bounds: Any) -> PlainValidator:
    return make_parameter_validator(Parameter(**bounds))


def make_integer_validator(at_least: int, at_most: float) -> PlainValidator:
    return make_parameter_validator(Parameter(integer=True, at_least=at_least, at_most=at_most))


def make_choice_validator(*choices: str) -> PlainValidator:
    return PlainValidator(partial(_check_word, choices))


def make_list_validator(**bounds: Any) -> PlainValidator:
    return PlainValidator(partial(_check_list, Parameter(**bounds)))


def make_vector_validator(**bounds: Any) -> PlainValidator:
    return PlainValidator(partial(_check_numbers, Parameter(**bounds)))


def make_rows_validator(**bounds: Any) -> PlainValidator:
    return PlainValidator(partial(_check_rows, Parameter(**bounds)))


def make_interval_validator(**bounds: Any) -> PlainValidator:
    return PlainValidator(partial(_check_interval, Parameter(**bounds)))


FLAG = PlainValidator(_check_flag)
TEXT = PlainValidator(_check_text)
TEXTS = PlainValidator(_check_texts)  # one, or a list
INTERVALS = PlainValidator(_check_intervals)  # likewise
MATRIX = PlainValidator(_check_matrix)
