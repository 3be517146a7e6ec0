"""Ctrl-C during compilation stops the run, and leaves the compiler usable."""

import signal

import numba
import pytest
from llvmlite.binding import ExecutionEngine
from numba.core import event

import fastar
from fastar.numerics.jit.interpreter import defer_signals_in_compiler
from tests.runner.execution.support import (
    HEBB_SOURCE,
    SMALL_SPEC,
    invoke_cli,
    override_spec,
    write_spec,
)


@pytest.fixture
def spec(tmp_path):
    """Return a spec whose engines are compiled, and whose rule is in no cache."""
    (tmp_path / "rule.py").write_text(HEBB_SOURCE)
    spec = override_spec(SMALL_SPEC, theory=None) | {"model": {"rule": f"{tmp_path}/rule.py:hebb"}}
    fastar.run(spec, threads=1)
    unique_factor = 1 + hash(tmp_path) % 10**9 / 10**10
    (tmp_path / "rule.py").write_text(HEBB_SOURCE.replace("p.eta *", f"{unique_factor} * p.eta *"))
    return spec


@pytest.fixture
def interrupt_llvm_callback(spec, monkeypatch):
    """Raise SIGINT once, within a ctypes callback, where Python discards exceptions."""
    find_module = ExecutionEngine._find_module_ptr

    def raise_sigint_once(engine, pointer):
        monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", find_module)
        signal.raise_signal(signal.SIGINT)
        return find_module(engine, pointer)

    monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", raise_sigint_once)


def test_run_raises_keyboard_interrupt_and_can_be_repeated(spec, interrupt_llvm_callback):
    with pytest.raises(KeyboardInterrupt):
        fastar.run(spec, threads=1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (fastar.run(spec, threads=1)["simulation/status"] == "ok").all()


def test_flow_raises_keyboard_interrupt(spec, interrupt_llvm_callback):
    with pytest.raises(KeyboardInterrupt):
        fastar.flow(spec, threads=1)(1.0, 0.5)


@pytest.mark.parametrize("command", ["run", "check"])
def test_command_exits_with_130(tmp_path, spec, interrupt_llvm_callback, command):
    write_spec(tmp_path, spec)
    result = invoke_cli(tmp_path, command, "spec.toml")
    assert result.exit_code == 130 and "Error" not in result.output


def test_signal_is_handled_before_the_next_compiler_pass():
    class InterruptingListener(event.Listener):
        pass_count = 0

        def on_start(self, _):
            self.pass_count += 1
            signal.raise_signal(signal.SIGINT)

        def on_end(self, _):
            pass

    with (
        pytest.raises(KeyboardInterrupt),
        event.install_listener("numba:run_pass", InterruptingListener()) as listener,
        defer_signals_in_compiler(signal.SIGINT),
    ):
        numba.njit(lambda x: x + 1)(1)
    assert listener.pass_count == 1


def test_signal_in_a_finalizer_is_not_lost():
    class Resource:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), defer_signals_in_compiler(signal.SIGINT):
        Resource()
