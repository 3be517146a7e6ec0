"""A spec as nested dictionaries, read from TOML or from a mapping, with `--set` applied."""

import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastar.errors import SpecError
from fastar.paths import parse_user_path
from fastar.runner.spec.limits import MAX_FILE_LENGTH, MAX_TOKEN_LENGTH, check_limit, copy_document

Document = dict[str, Any]
SpecSource = str | os.PathLike[str] | Mapping[str, Any]

# Common TOML syntax errors: a pattern to search for in the failing line, and a hint.
_SYNTAX_HINTS = (
    (r"^```", "remove the lines that fence a block of Markdown"),
    (r"[“”„‘’]", 'use straight quotes, as in "ar"'),
    (r"[−–]", "use a plain minus sign"),
    (r"[\u00a0\u2000-\u200b\u202f\ufeff]", "the line contains an invisible character: retype it"),
    (r"(?<![\w.])\.\d|\d\.(?![\w.])", "a decimal point needs a digit on each side, as in 0.5"),
    (r"=\s*-?\d+[, ']\d", "write numbers as 0.5, 10000 or 1e4, with no comma or space"),
    (r"\d\s*(\^|\*\*)\s*-?\d", "write powers of ten as in 1e6"),
    (r"\b(True|False|TRUE|FALSE|Inf|INF)\b", "true, false and inf are written in lower case"),
    (r"\\", "write a backslash twice, or use forward slashes"),
    (r"=\s*(?!true|false|inf|nan)[A-Za-z]", 'text needs quotes, as in "ar"'),
)
# An unquoted item of a list or an inline table (group 2), after its delimiter (group 1).
_UNQUOTED_ITEM = re.compile(r"""([\[,=]\s*+)([^\[\]{},='"]++)(?=[\]},])""")

# The tables whose entries are named by the keys of other tables. For each: an example entry, the
# keys that identify an inline table as one entry, and the participle for error messages.
_KEYED_TABLES = {
    "sweep": ("[0.08, 0.1]", {"from", "to"}, "swept"),
    "schedule": ("{ at = [0, 100], values = [0.03, 0.1] }", {"at", "values"}, "scheduled"),
}


def read_document(source: SpecSource) -> tuple[Document, Path]:
    """Return a copy of the spec in `source`, and the base directory for its rule file."""
    if isinstance(source, Mapping):
        return copy_document(source), Path.cwd()
    if not isinstance(source, str | os.PathLike):
        raise SpecError(f"a spec is a path or a dict, not {type(source).__name__}")
    if "\0" in str(source):
        raise SpecError(f"cannot read the spec {str(source)!r}: the path contains a null character")
    path = parse_user_path(source)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_LENGTH + 1)
        return copy_document(_parse_toml(text, path)), path.absolute().parent
    except OSError as error:
        raise SpecError(f"cannot read the spec {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SpecError(f"{path}: is not UTF-8 text; a spec is TOML, saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SpecError(
            f"{path}: is not valid TOML: {error}{_format_error_context(error)}"
        ) from None


def _parse_toml(text: str, origin: object) -> Document:
    """Return `text` parsed. A `SpecError` names `origin`; a `TOMLDecodeError` propagates."""
    check_limit(MAX_FILE_LENGTH, len(text), origin, "characters")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise SpecError(f"{origin}: has too many levels of nesting") from None
    except ValueError:  # Python's limit on the length of an integer
        raise SpecError(f"{origin}: has too many digits in a number") from None


def _format_error_context(error: tomllib.TOMLDecodeError) -> str:
    """Return the line at which parsing failed and a hint for it, each on a line of its own."""
    line = error.doc.split("\n")[error.lineno - 1].strip(" \t")[:200]
    hints = [hint for pattern, hint in _SYNTAX_HINTS if re.search(pattern, line.split("#")[0])]
    return "".join(f"\n  {part}" for part in [line, *hints[:1]] if part)


def pop_flattened_table(document: Document, table: str) -> Document:
    """Remove `table` ("sweep" or "schedule") from `document`, and return it with dotted keys.

    TOML parses an unquoted `model.lam` as a nested table, which becomes the key "model.lam" here.
    """
    example, entry_keys, participle = _KEYED_TABLES[table]
    if not isinstance(raw_table := document.pop(table, {}), dict):
        raise SpecError(f'{table}: must be a table, with lines such as "model.lam" = {example}')
    flattened: Document = {}
    for name, value in raw_table.items():
        is_nested = isinstance(value, dict) and "." not in name
        is_nested = is_nested and (name in ("model", "data") or not entry_keys & set(value))
        entries = {f"{name}.{key}": value[key] for key in value} if is_nested else {name: value}
        entries = {_join_keys(split_keys(key)): entry for key, entry in entries.items()}
        if duplicates := set(entries) & set(flattened):
            raise SpecError(f"{table}: {duplicates.pop()} is {participle} twice")
        flattened |= entries
    return flattened


def split_keys(line: str) -> list[str]:
    """Return the keys that a `line` of [sweep] names, such as "model.K, model.M"."""
    return [key.strip() for key in line.split(",")]


def _join_keys(keys: list[str]) -> str:
    return ", ".join(keys)


def set_key(document: Document, key: str, value: Any) -> None:
    """Set `key` ("seed" or "table.name") of `document` to `value`, creating a missing table."""
    table, separator, name = key.partition(".")
    if not separator:
        document[key] = value
    elif isinstance(document.setdefault(table, {}), dict):
        document[table][name] = value
    else:
        raise SpecError(f"{table}: must be a table for {key} to be set")


def apply_setting(document: Document, setting: str) -> None:
    """Apply the KEY=VALUE `setting` to `document`, and remove any sweep or schedule of KEY.

    VALUE is TOML or an unquoted word.
    """
    key, separator, text = (part.strip() for part in setting.partition("="))
    if not (key and separator):
        raise SpecError(
            f"--set {setting[:MAX_TOKEN_LENGTH]}: must have the form KEY=VALUE, as in model.lam=0.2"
        )
    check_limit(MAX_TOKEN_LENGTH, len(key), "--set", "characters in a key")
    value = copy_document({key: _parse_setting_value(key, text)})[key]
    key = _join_keys(split_keys(key.replace('"', "")))
    for table in _KEYED_TABLES:
        document[table] = pop_flattened_table(document, table)
        document[table].pop(key, None)
    document["sweep"] = dict(_remove_swept_key(key, *entry) for entry in document["sweep"].items())
    set_key(document, key, value)


def _remove_swept_key(key: str, line: str, rows: Any) -> tuple[str, Any]:
    """Return the [sweep] entry `line`, `rows` without the column of `key`.

    A malformed entry is returned unchanged, for `parse_axes` to report.
    """
    keys = split_keys(line)
    is_rectangular = isinstance(rows, list) and all(
        isinstance(row, list) and len(row) == len(keys) for row in rows
    )
    if key not in keys or not is_rectangular:
        return line, rows
    del keys[column := keys.index(key)]
    remaining = [row[:column] + row[column + 1 :] for row in rows]
    return _join_keys(keys), remaining if keys[1:] else [row[0] for row in remaining]


def _parse_setting_value(key: str, text: str) -> Any:
    """Return the value `text` of `key`. Strings need no quotes, since a shell strips them."""
    if key == "title" and not text.startswith(('"', "'")):
        return text
    if len(text) > MAX_TOKEN_LENGTH and not text.startswith(('"', "'", "[", "{")):
        return text  # a long path, or a number that validation will reject
    for toml in text, _UNQUOTED_ITEM.sub(r"\1'\2'", text):
        with suppress(tomllib.TOMLDecodeError):
            return _parse_toml(f"value = {toml}", f"--set {key}")["value"]
    return text
