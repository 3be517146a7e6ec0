"""Fixtures for all tests. Shared functions are in the modules called `support`."""

import signal

import pytest


@pytest.fixture(autouse=True)
def install_default_interrupt_handler():
    """Make SIGINT raise KeyboardInterrupt; a shell starts background jobs with it ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
