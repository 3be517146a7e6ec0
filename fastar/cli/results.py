"""The commands that read a result: info, plot and export."""

import os
import reprlib
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastar.cli.options import ResultArgument, parse_alpha_range, split_commas
from fastar.cli.terminal import print_message
from fastar.errors import FastarError
from fastar.paths import parse_user_path
from fastar.runner.storage import load
from fastar.runner.storage.files import check_output_path, replace_atomically, resolve_symlink

if TYPE_CHECKING:
    from xarray import DataArray, DataTree

_MAX_LISTED_VALUES = 6  # `info` abbreviates longer lists


def info(
    file: ResultArgument,
    spec: Annotated[
        bool, typer.Option("--spec", help="Print only the spec that reruns it.")
    ] = False,
) -> None:
    """Summarise a result."""
    result = load(file)
    if spec:
        sys.stdout.buffer.write(result.attrs["spec"].encode())
        return
    print_message("\n".join(describe_result(result)))
    from fastar.curves import summary

    if lines := summary(result):
        print_message("\n".join(["", *lines]))


def plot(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Results, or checkpoints of runs.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="IMAGE",
            help="PNG, PDF or SVG. By default FILE with .png, or A-vs-B.png.",
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="TEXT", help="A name in the legend, once for each file."),
    ] = None,
) -> None:
    """Draw the figure that fits a result, or overlay several results."""
    names = _choose_legend_names(files, labels)
    results = {name: load(file) for name, file in zip(names, files, strict=True)}
    default_path = files[0].with_name(f"{'-vs-'.join(file.stem for file in files)}.png")
    for file in files:
        image_path = resolve_output_path(output or default_path, source=file)
    from fastar.plots import save_figure

    save_figure(results if labels or len(files) > 1 else results[names[0]], image_path)
    print_message(f"Wrote {image_path}")


def _choose_legend_names(files: list[Path], labels: list[str] | None) -> list[str]:
    """Return a unique name for each of `files`: its label, or else its stem, or else its path."""
    if labels and len(labels) != len(files):
        raise FastarError(f"--label: give one for each file: {len(files)}, not {len(labels)}")
    for names in [labels] if labels else [[file.stem for file in files], list(map(str, files))]:
        if len(set(names)) == len(names):
            return names
    raise FastarError(f"{max(names, key=names.count)!r} is given twice")


def export(
    file: ResultArgument,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="CSV", help="By default, standard output."),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this group, such as theory.")
    ] = None,
    alpha: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help="Only these values of alpha, as in 1,10 or 100:1e4."),
    ] = None,
    datasets: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Only these datasets, as in eps_g,R.")
    ] = None,
    mean: Annotated[
        bool, typer.Option("--mean", help="The replicas' means, with their standard errors.")
    ] = False,
) -> None:
    """Write a result as tidy CSV."""
    alpha_ranges = [parse_alpha_range(text) for text in split_commas(alpha)]
    from fastar.curves.tables import make_tables
    from fastar.runner.storage.export import write_csv

    result = load(file)
    if group is not None and group not in result.children:
        raise FastarError(f"{file} has no group {group!r}; it has {', '.join(result.children)}")
    groups = [group] if group else list(result.children)
    tables = make_tables(result, groups, split_commas(datasets), alpha_ranges, mean)
    if output is None:
        write_csv(tables, sys.stdout.buffer)
        return
    csv_path = resolve_output_path(output, source=file)
    if csv_path.suffix in (".h5", ".checkpoint"):
        raise FastarError(f"{csv_path} is the name of a result, not of a CSV file")
    with replace_atomically(csv_path) as stream:
        write_csv(tables, stream)
    print_message(f"Wrote {csv_path}")


def resolve_output_path(path: Path, source: Path) -> Path:
    """Return the output `path`, resolved. Reject it if it is invalid or is the input `source`."""
    target = resolve_symlink(path)
    check_output_path(target)
    if os.path.realpath(target) == os.path.realpath(parse_user_path(source)):
        raise FastarError(f"cannot write {path}: it is the file that is being read")
    return target


def describe_result(result: DataTree) -> Iterator[str]:
    """Yield the lines with which `info` describes `result`."""
    from fastar.runner.execution.status_summary import StatusSummary

    if result.attrs["title"]:
        yield result.attrs["title"]
    provenance = f"fastar {result.attrs['fastar_version']} at {result.attrs['created']}"
    if "progress" in result.attrs:
        progress = result.attrs["progress"]
        yield f"A checkpoint with {progress:.1%} of the work, started by {provenance}"
    else:
        yield f"Made by {provenance}"
    for key, entry in tomllib.loads(result.attrs["spec"]).get("schedule", {}).items():
        period = f", with period {entry['period']:g}" if "period" in entry else ""
        description = f"{_format_values(entry['values'])} at α = {_format_values(entry['at'])}"
        yield f"Schedule of {key} ({entry['shape']}): {description}{period}"
    for name, node in result.children.items():
        group = node.to_dataset()
        methods = ", ".join(dict.fromkeys(group["method"].values.flat))
        statuses = StatusSummary.from_arrays(group["status"], group["message"])
        yield f"\n{name} ({methods}): {statuses}"
        for axis in group.coords:
            yield f"  {axis:<12} {_format_values(_list_coordinates(group[axis]))}"
        yield f"  {'datasets':<12} {', '.join(map(str, group.data_vars))}"


def _list_coordinates(axis: DataArray) -> Any:
    """Return the values along `axis`; for a swept list or matrix, their abbreviated text."""
    from fastar.runner.storage.layout import parse_swept_values

    coordinates = axis.values.ravel()
    if "values" not in axis.attrs:
        return coordinates
    swept_values = parse_swept_values(axis.attrs["values"])
    return [reprlib.repr(swept_values[index]) for index in coordinates]


def _format_values(values: Any) -> str:
    """Return `values`, a list or an array, in full or as their count, first and last."""
    listed = values if len(values) <= _MAX_LISTED_VALUES else (values[0], values[-1])
    texts = [f"{value:g}" if isinstance(value, float) else str(value) for value in listed]
    if len(values) <= _MAX_LISTED_VALUES:
        return ", ".join(texts)
    return f"{len(values):,} values from {texts[0]} to {texts[1]}"
