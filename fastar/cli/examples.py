"""The command `example`, which lists and prints the bundled specs, rules and job scripts."""

import ast
import sys
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

from fastar.cli.terminal import print_message
from fastar.errors import FastarError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# `runs/` is inside the package in a wheel, and next to it in a clone.
EXAMPLES_DIRECTORY = (
    _PACKAGE_DIRECTORY / "runs"
    if (_PACKAGE_DIRECTORY / "runs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "runs"
)


def example(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One from the list.")] = None,
) -> None:
    """List the shipped specs, rules and job scripts, or print one."""
    files = {path.stem: path for path in sorted(EXAMPLES_DIRECTORY.glob("*.toml"))}
    files |= {
        path.name: path
        for path in [
            *sorted(EXAMPLES_DIRECTORY.glob("*.py")),
            *sorted(EXAMPLES_DIRECTORY.glob("slurm/*")),
        ]
    }
    if name is None:
        width = max(map(len, files))
        print_message(
            "\n".join(f"{key:<{width}}  {_read_summary(path)}" for key, path in files.items())
        )
        return
    if not (path := files.get(name.removesuffix(".toml"))):
        suggestion = "".join(f" Did you mean {key!r}?" for key in get_close_matches(name, files, 1))
        raise FastarError(f"there is no example {name!r}.{suggestion} `fastar example` lists them")
    sys.stdout.buffer.write(path.read_bytes())
    if path.suffix == ".toml":
        rule = tomllib.loads(path.read_text("utf-8")).get("model", {}).get("rule", "")
        if rule_file := rule.rpartition(":")[0]:
            print_message(
                f"It needs its rule beside it: fastar example {rule_file} > {rule_file}",
                to_stderr=True,
            )


def _read_summary(path: Path) -> str:
    """Return the title of a spec, the summary of a module, or the second line of a script."""
    text = path.read_text("utf-8")
    if path.suffix == ".toml":
        return tomllib.loads(text).get("title", "")
    if path.suffix == ".py":
        return (ast.get_docstring(ast.parse(text)) or "").partition("\n")[0]
    return text.splitlines()[1].removeprefix("# ")
