"""Results and checkpoints on disk. No other package depends on their file formats."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fastar.errors import FastarError
from fastar.paths import parse_user_path
from fastar.runner.storage.files import append_suffix
from fastar.runner.storage.journal import is_journal

if TYPE_CHECKING:
    from xarray import DataTree


def load(path: str | os.PathLike[str]) -> DataTree:
    """Return the result or checkpoint at `path` as a tree with a node for each group.

    Large datasets are read lazily, and only the selected part. Nothing in the file is executed.
    """
    file = parse_user_path(path)
    _check_for_counterpart(file)
    # Imported lazily: `fastar run` needs no xarray, and only a checkpoint needs pydantic_core.
    if is_journal(file):
        from fastar.runner.storage.checkpoint_reader import read_checkpoint

        return read_checkpoint(file)
    from fastar.runner.storage.tree import read_tree

    return read_tree(file)


def _check_for_counterpart(file: Path) -> None:
    """If `file` is missing but its checkpoint or result exists, raise an error that names it."""
    if not file.name or os.path.lexists(file):
        return
    if is_journal(checkpoint := append_suffix(file, "checkpoint")):
        raise FastarError(f"{file} is not finished; {checkpoint} holds the work so far")
    if file.suffix == ".checkpoint" and os.path.lexists(result := file.with_suffix("")):
        raise FastarError(f"there is no {file}: its run has finished, and the result is {result}")
