"""Format sizes and durations, and show a run's progress on a terminal or in a notebook."""

import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

DISPLAY_DELAY_SECONDS = 1.0  # a loop of short runs must not fill a notebook with empty outputs
REFRESH_SECONDS = 0.25

_SIZE_UNITS = (("bytes", 1), ("kB", 1e3), ("MB", 1e6), ("GB", 1e9), ("TB", 1e12), ("PB", 1e15))
_TIME_UNITS = (("s", 1), ("min", 60), ("h", 3600), ("days", 86_400), ("years", 31_557_600))

ProgressCallback = Callable[[float], None]  # takes the completed fraction of the work


def format_size(size: float) -> str:
    """Return `size`, in bytes, as text such as "1.5 GB"."""
    return _format_in_largest_unit(size, _SIZE_UNITS)


def format_duration(seconds: float) -> str:
    """Return `seconds` as text such as "2.5 min"."""
    return _format_in_largest_unit(seconds, _TIME_UNITS)


def format_slurm_time(seconds: int) -> str:
    """Return `seconds` in Slurm's format, [days-]hours:minutes:seconds."""
    days, remainder = divmod(seconds, 86_400)
    time_of_day = f"{remainder // 3600:02}:{remainder // 60 % 60:02}:{remainder % 60:02}"
    return f"{days}-{time_of_day}" if days else time_of_day


def _format_in_largest_unit(value: float, units: tuple[tuple[str, float], ...]) -> str:
    """Return `value` to two significant digits, in the largest of `units` that it reaches."""
    name, scale = next((unit for unit in reversed(units) if value >= unit[1]), units[0])
    return f"{float(f'{value / scale:.2g}'):g} {name}"


class TimeRemainingEstimator:
    """Extrapolates the rate of progress since the first update. `str` gives a status line.

    The first update is the baseline, since a resumed run does not start at progress 0.
    """

    def __init__(self) -> None:
        self._baseline: tuple[float, float] | None = None  # time and progress
        self.progress = self.elapsed_seconds = self.progress_gain = 0.0

    def update(self, progress: float) -> None:
        """Record that the fraction `progress` of the work is now complete."""
        now = time.monotonic()
        start_time, start_progress = self._baseline = self._baseline or (now, progress)
        self.progress, self.elapsed_seconds = progress, now - start_time
        self.progress_gain = progress - start_progress

    def __str__(self) -> str:
        if self._baseline is None:
            return "Compiling"
        text = f"{self.progress:.1%} after {format_duration(self.elapsed_seconds)}"
        if (gain := self.progress_gain) <= 0:
            return text
        remaining_seconds = self.elapsed_seconds * (1 - self.progress) / gain
        return f"{text}; about {format_duration(remaining_seconds)} left"


def open_progress_bar(is_enabled: bool) -> AbstractContextManager[ProgressCallback]:
    """Return a context that shows a progress bar if `is_enabled` and the session is interactive.

    Worker threads and child processes show none, since their bars would overwrite each other.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_enabled and is_main_thread and multiprocessing.parent_process() is None:
        if _is_notebook():
            return _show_notebook_bar()
        if sys.stderr and sys.stderr.isatty():
            return show_terminal_bar()
    return nullcontext(lambda progress: None)


@contextmanager
def show_terminal_bar() -> Iterator[ProgressCallback]:
    """Show a transient progress bar on stderr, and yield the function that updates it."""
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("left"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        refresh_per_second=1 / REFRESH_SECONDS,
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task, total = bar.add_task("Compiling", total=None), 10**6

        def update_bar(fraction: float) -> None:
            if bar.tasks[0].total is None:  # exclude a resumed run's saved work from the rate
                bar.reset(task, description="Running", total=total, completed=int(fraction * total))
            bar.update(task, completed=fraction * total)

        yield update_bar


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def _show_notebook_bar() -> Iterator[ProgressCallback]:
    """Show an HTML progress bar, and yield the function that updates it.

    The bar of `rich` would need ipywidgets. A thread refreshes this one, also during compilation.
    """
    from IPython.display import DisplayHandle

    estimator, closed, handle = TimeRemainingEstimator(), threading.Event(), DisplayHandle()

    def render_bar() -> dict[str, str]:
        html = f'<progress value="{estimator.progress:.4f}"></progress> {estimator}'
        return {"text/html": html, "text/plain": str(estimator)}

    def refresh_until_closed() -> None:
        if closed.wait(DISPLAY_DELAY_SECONDS):
            return
        handle.display(render_bar(), raw=True)
        while not closed.wait(REFRESH_SECONDS):
            handle.update(render_bar(), raw=True)
        handle.update({"text/html": "", "text/plain": ""}, raw=True)

    refresh_thread = threading.Thread(target=refresh_until_closed, daemon=True)
    refresh_thread.start()
    try:
        yield estimator.update
    finally:
        closed.set()
        refresh_thread.join()
