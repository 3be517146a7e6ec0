"""The command `fastar`. Each subcommand imports its dependencies lazily, so `--help` is fast."""

import atexit
import gc
from typing import Annotated

import typer

from fastar.cli import examples, results, runs
from fastar.cli.terminal import report_errors
from fastar.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich would parse "[sweep]" as a tag
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fastar {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Simulations and order-parameter flows for the statistical mechanics of on-line learning.

    To begin, `fastar example` lists specs that are ready to run.
    """
    # Importing the engines creates a million long-lived objects. Collect garbage less often, and
    # skip the collection at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


for command in (
    runs.run,
    runs.check,
    runs.merge,
    results.info,
    results.plot,
    results.export,
    examples.example,
):
    app.command()(report_errors()(command))
