"""Parsing of user-supplied paths."""

import os
from pathlib import Path

from fastar.errors import FastarError


def parse_user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as a `Path` with `~` expanded. Raise `FastarError` if it is not a path."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise FastarError(f"{path!r:.80} is not a path")
    return Path(expand_home(os.fsdecode(path)))


def expand_home(text: str) -> str:
    """Return `text` with a leading `~` expanded.

    As in a shell, a name such as "~old.h5" is unchanged; `Path.expanduser` would raise an error.
    """
    return os.path.expanduser(text)  # noqa: PTH111
