"""The progress bar of `fastar.run`, in a script, a terminal and a notebook."""

import io
import sys
import threading
from types import SimpleNamespace

import fastar
from fastar.runner.execution import display
from tests.runner.execution.support import SMALL_SPEC


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def test_script_prints_no_progress(capfd):
    fastar.run(SMALL_SPEC)
    assert capfd.readouterr() == ("", "")


def test_terminal_shows_a_bar_unless_progress_is_false(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := FakeTerminal())
    fastar.run(SMALL_SPEC, progress=False)
    assert not terminal.getvalue()
    fastar.run(SMALL_SPEC)
    assert "100%" in terminal.getvalue() and sys.stderr is terminal


def test_notebook_has_one_output_that_is_updated_and_cleared(monkeypatch):
    outputs, halfway = [], threading.Event()

    def record_html(bundle, raw):
        outputs.append(bundle["text/html"])
        if "50.0%" in outputs[-1]:
            halfway.set()

    handle = SimpleNamespace(display=record_html, update=record_html)
    shell = SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    ipython_display = SimpleNamespace(DisplayHandle=lambda: handle)
    monkeypatch.setitem(sys.modules, "IPython.display", ipython_display)
    with display.open_progress_bar(True) as show_progress:
        show_progress(1.0)
    assert not outputs  # the run ended within DISPLAY_DELAY_SECONDS
    monkeypatch.setattr(display, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(display, "REFRESH_SECONDS", 0.001)
    with display.open_progress_bar(True) as show_progress:
        show_progress(0.0)
        show_progress(0.5)
        assert halfway.wait(10)
    assert (
        '<progress value="0.5000">' in outputs[-2] and "left" in outputs[-2] and outputs[-1] == ""
    )
