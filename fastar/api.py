"""The Python entry points `run` and `flow`."""

import os
from collections.abc import Callable
from numbers import Integral
from signal import SIGINT
from typing import Any

from numpy.typing import ArrayLike
from xarray import DataTree

from fastar.errors import FastarError, SpecError, warn_caller
from fastar.numerics.jit.interpreter import defer_signals_in_compiler
from fastar.runner.execution.display import open_progress_bar
from fastar.runner.execution.existing_result import require_same_run
from fastar.runner.execution.extension import create_plan
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.resources import get_default_thread_count
from fastar.runner.execution.runner import run_in_memory, run_to_file
from fastar.runner.execution.status_summary import StatusSummary
from fastar.runner.execution.supervisor import Supervisor
from fastar.runner.execution.thread_pool import ThreadScheduler
from fastar.runner.spec import SpecSource, load_spec
from fastar.runner.storage.files import resolve_symlink
from fastar.runner.storage.tree import build_tree, read_tree


def run(
    spec: SpecSource,
    out: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    *,
    overwrite: bool = False,
    extend: bool = False,
    progress: bool = True,
) -> DataTree:
    """Solve `spec`, a path or a dict, and return the result as `load` would.

    Without `out`, nothing is written. With it, the run keeps a checkpoint beside that file and
    resumes from an existing one. A finished result of the same spec is loaded; that of another spec
    is replaced only if `overwrite` is true. With `extend`, the spec may have more replicas, more
    swept values or a later end than the file, and only the missing parts are computed.

    `threads` defaults to the number of CPUs available to this process, and does not affect the
    result. A terminal or a notebook shows a progress bar, unless `progress` is false.

    Raise `SpecError` if `spec` is invalid. Warn about failed, unresolved or undecided points, a
    finished result from another version of fastar, and points that `extend` must recompute.
    """
    if extend and out is None:
        raise FastarError("extend: needs `out`, the file of the result to extend")
    scheduler = ThreadScheduler(_resolve_thread_count(threads))
    path = None if out is None else resolve_symlink(out)
    with defer_signals_in_compiler(SIGINT):
        parsed_spec = load_spec(spec)
        plan = create_plan(parsed_spec, path, extend, overwrite) if path else RunPlan(parsed_spec)
    with open_progress_bar(progress) as show_progress:
        supervisor = Supervisor(show_progress=show_progress)
        if path is None:
            result = build_tree(run_in_memory(plan, scheduler, supervisor))
        else:
            run_to_file(plan, path, scheduler, supervisor, overwrite)
            result = read_tree(path)
            require_same_run(plan, path, result.attrs)  # another run may have replaced it already
    for name, group in result.children.items():
        variables = group.variables
        summary = StatusSummary.from_arrays(variables["status"].values, variables["message"].values)
        if summary.has_failures or summary.messages:
            warn_caller(f"{name}: {summary}", RuntimeWarning)
    return result


@defer_signals_in_compiler(SIGINT)
def flow(spec: SpecSource, threads: int | None = None) -> Callable[..., Any]:
    """Return the right-hand side of the N → ∞ flow: `dQ, dR = flow(spec)(Q, R, alpha=0.0)`.

    `spec` needs only [model]; `seed`, and `method` and `samples` of [theory], apply if given, as do
    [data] and [schedule]. Variables are passed by name: `dQ, dR, dv = flow(spec)(Q, R, v=v)`.
    `threads` is as in `run`.
    """
    from fastar.engines.flow import create_right_hand_side

    parsed_spec = load_spec(spec)
    for axis in parsed_spec.sweep:
        if axis.table in ("", "model", "data") or axis.key in ("theory.method", "theory.samples"):
            raise SpecError(f"sweep: a flow belongs to one point, but {axis.key} is swept")
    theory, seed = parsed_spec.get_table("theory", {}), parsed_spec.get_table("", {})["seed"]
    evaluate = create_right_hand_side(
        parsed_spec.get_model({}),
        parsed_spec.get_table("start", {}),
        theory["method"],
        theory.get("samples"),
        seed,
        _resolve_thread_count(threads),
    )
    is_compiled = False

    def evaluate_flow(
        Q: ArrayLike, R: ArrayLike, alpha: float = 0.0, **variables: ArrayLike
    ) -> Any:
        """Return dQ/dα and dR/dα at `Q`, `R` and `alpha`, then the rates of `variables`."""
        nonlocal is_compiled
        if is_compiled:  # replacing the signal handler would take as long as the evaluation
            return evaluate(Q, R, alpha, **variables)
        with defer_signals_in_compiler(SIGINT):
            rates = evaluate(Q, R, alpha, **variables)
        is_compiled = True
        return rates

    return evaluate_flow


def _resolve_thread_count(threads: int | None) -> int:
    """Return `threads` after validating it, or the default if it is None."""
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise SpecError(f"threads: must be a whole number of at least 1, not {threads!r}")
    return threads or get_default_thread_count()
