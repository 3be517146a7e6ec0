"""The commands that read a spec: run, check and merge."""

import math
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastar.cli import results
from fastar.cli.options import (
    ExtendOption,
    OutputOption,
    OverwriteOption,
    SettingsOption,
    SpecArgument,
    ThreadsOption,
    parse_duration,
)
from fastar.cli.terminal import open_progress_display, open_spinner, print_message
from fastar.errors import ExitStatus, FastarError
from fastar.runner.execution.display import format_duration, format_size, format_slurm_time
from fastar.runner.execution.supervisor import (
    CHECKPOINT_SECONDS,
    STOP_SIGNALS,
    RunStopped,
    Supervisor,
)

if TYPE_CHECKING:
    from fastar.runner.execution.plan import RunPlan

_LONG_SIMULATION_SECONDS = 3600  # above this CPU time, `check` suggests the diffusion engine

_make_duration_option = partial(typer.Option, parser=parse_duration, metavar="TIME")


def run(
    spec: SpecArgument,
    output: OutputOption = None,
    settings: SettingsOption = None,
    threads: ThreadsOption = None,
    plot: Annotated[bool, typer.Option("--plot", help="Also draw the result, as PNG.")] = False,
    overwrite: OverwriteOption = False,
    extend: ExtendOption = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do part I of N, from 0, for `merge` to join.")
    ] = None,
    mpi: Annotated[bool, typer.Option("--mpi", help="Share the work among MPI ranks.")] = False,
    time_limit: Annotated[
        float | None,
        _make_duration_option(help="Stop with a checkpoint after this long, as in 90s or 2h."),
    ] = None,
    checkpoint_every: Annotated[
        float, _make_duration_option(help="The most work that a kill can lose.")
    ] = CHECKPOINT_SECONDS,
) -> None:
    """Run a spec, or resume it from its checkpoint."""
    if shard is not None and (mpi or plot):
        raise FastarError(f"--shard cannot be combined with {'--mpi' if mpi else '--plot'}")
    start_time = time.monotonic()
    supervisor = Supervisor(checkpoint_every, start_time + (time_limit or math.inf))
    supervisor.print_message = partial(print_message, to_stderr=True)
    with supervisor.catch_signals(), ExitStack() as stack:
        from fastar.runner.execution.mpi import MpiScheduler, join_world
        from fastar.runner.execution.resources import get_default_thread_count
        from fastar.runner.execution.runner import run_to_file
        from fastar.runner.execution.shards import Shard, run_shard
        from fastar.runner.execution.thread_pool import ThreadScheduler

        parsed_shard = None if shard is None else Shard.parse(shard)
        world = stack.enter_context(join_world(threads)) if mpi else None
        if mpi and world is None:
            return
        output_path = _choose_output_path(spec, output)
        try:
            with supervisor.raise_on_signal():
                plan = _load_plan(spec, settings, output_path, extend, overwrite)
            scheduler = (
                MpiScheduler(world, plan)
                if world
                else ThreadScheduler(threads or get_default_thread_count())
            )
            with open_progress_display() as supervisor.show_progress:
                if parsed_shard:
                    has_run = run_shard(
                        plan, output_path, parsed_shard, scheduler, supervisor, overwrite
                    )
                else:
                    has_run = run_to_file(plan, output_path, scheduler, supervisor, overwrite)
        except RunStopped:
            raise _report_stop(supervisor.received_signal) from None
    elapsed_text = f"in {format_duration(time.monotonic() - start_time)}"
    if parsed_shard:
        state = f"finished {elapsed_text}" if has_run else "is already finished"
        print_message(f"Shard {shard} of {output_path} {state}")
        return
    print_message(
        f"{'Extended' if plan.extended_result_id else 'Wrote'} {output_path} {elapsed_text}"
        if has_run
        else _describe_finished_result(output_path)
    )
    has_failures = _report_statuses(output_path)
    if plot:
        results.plot([output_path])
    raise typer.Exit(ExitStatus.FAILED if has_failures else 0)


def merge(
    spec: SpecArgument,
    output: OutputOption = None,
    settings: SettingsOption = None,
    overwrite: OverwriteOption = False,
    extend: ExtendOption = False,
) -> None:
    """Join the shards of a job array into one result."""
    from fastar.runner.execution import shards

    output_path = _choose_output_path(spec, output)
    has_run = shards.merge_shards(
        _load_plan(spec, settings, output_path, extend, overwrite), output_path, overwrite
    )
    print_message(f"Wrote {output_path}" if has_run else _describe_finished_result(output_path))
    raise typer.Exit(ExitStatus.FAILED if _report_statuses(output_path) else 0)


def check(
    spec: SpecArgument,
    settings: SettingsOption = None,
    threads: ThreadsOption = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Compile and time nothing. The time is then a guess.")
    ] = False,
) -> None:
    """Validate a spec, and estimate its time, memory and file size."""
    from fastar.numerics.jit.interpreter import defer_signals_in_compiler
    from fastar.runner.execution.estimation import estimate_resources, measure_slowdowns
    from fastar.runner.execution.plan import RunPlan
    from fastar.runner.execution.resources import get_default_thread_count
    from fastar.runner.spec import load_spec

    with defer_signals_in_compiler(signal.SIGINT):
        plan = RunPlan(load_spec(spec, settings or ()))
        threads = threads or get_default_thread_count()
        with open_spinner("Compiling, and timing a part of the work"):
            slowdowns = {} if quick else measure_slowdowns(plan)
    estimate = estimate_resources(plan, threads, slowdowns)
    print_message(f"{spec} is valid{f': {plan.spec.title}' if plan.spec.title else ''}")
    for group, problems in plan.problems.items():
        methods = Counter(problem.method for problem in problems)
        engines = ", ".join(
            f"{name} at {_format_count(count, 'point')}" for name, count in methods.items()
        )
        basis = "timed here" if all((group, name) in slowdowns for name in methods) else "a guess"
        duration = format_duration(estimate.core_seconds[group])
        print_message(f"{group:<13}{engines}; {duration} on one core ({basis})")
    print_message(
        f"{'time':<13}about {format_duration(estimate.wall_seconds)} "
        f"on {_format_count(threads, 'thread')}; "
        f"ask a scheduler for {format_duration(estimate.time_limit_seconds)} "
        f"(--time={format_slurm_time(estimate.time_limit_seconds)})\n"
        f"{'threads':<13}it can use up to {estimate.max_threads:,}\n"
        f"{'memory':<13}about {format_size(estimate.memory_bytes)}\n"
        f"{'file size':<13}about {format_size(estimate.file_bytes)}, "
        "and as much again while it runs"
    )
    has_exact_simulation = any(
        problem.method != "diffusion" for problem in plan.problems.get("simulation", ())
    )
    if has_exact_simulation and estimate.core_seconds["simulation"] > _LONG_SIMULATION_SECONDS:
        print_message(
            f'{"hint":<13}the simulation takes over an hour on one core. method = "diffusion" '
            "approximates it, at a cost that hardly grows with N or α"
        )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _load_plan(
    spec: Path, settings: list[str] | None, output_path: Path, extend: bool, overwrite: bool
) -> RunPlan:
    """Return the plan for the file `spec`. Stop signals are deferred while Numba compiles."""
    from fastar.numerics.jit.interpreter import defer_signals_in_compiler
    from fastar.runner.execution.extension import create_plan
    from fastar.runner.spec import load_spec

    with defer_signals_in_compiler(*STOP_SIGNALS):
        return create_plan(load_spec(spec, settings or ()), output_path, extend, overwrite)


def _choose_output_path(spec: Path, output: Path | None) -> Path:
    return results.resolve_output_path(output or Path(f"{spec.stem}.h5"), source=spec)


def _describe_finished_result(output_path: Path) -> str:
    return f"{output_path} is already finished; --overwrite would run it again"


def _report_stop(received_signal: signal.Signals | None) -> typer.Exit:
    """Print why the run stopped, and return the exit for `received_signal` or the time limit."""
    cause = f"by {received_signal.name}" if received_signal else "at the time limit"
    print_message(
        f"Stopped {cause}. The work so far is saved: the same command resumes it", to_stderr=True
    )
    return typer.Exit(
        ExitStatus.INTERRUPTED if received_signal == signal.SIGINT else ExitStatus.STOPPED
    )


def _report_statuses(output_path: Path) -> bool:
    """Print each group with a status other than `ok`, and return whether any point failed."""
    from fastar.runner.execution.status_summary import read_status_summaries

    summaries = read_status_summaries(output_path)
    for group, summary in summaries.items():
        if not summary.is_all_ok:
            print_message(f"{group}: {summary}", to_stderr=summary.has_failures)
    return any(summary.has_failures for summary in summaries.values())
