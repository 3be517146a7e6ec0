"""Compiler pipelines that optimise a kernel and all its callees as one program.

By default, Numba optimises and assembles every function together with all its callees, so code that
is six calls deep is compiled six times. These pipelines keep routines as LLVM IR and do that work
once, in the kernel, which makes a cold start several times faster.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from fastar.numerics.jit.internals import (
    Compiler,
    JITCodeLibrary,
    NativeLowering,
    NopythonRewrites,
    register_pass,
)
from fastar.numerics.jit.signature_cache import cache_operator_signatures
from fastar.numerics.jit.tuples import TupleFieldLower

_FULL_UNROLL_HINT = "llvm.loop.unroll.full"
# The reference count is the first word of an array's MemInfo, which is null for external memory.
_NON_ATOMIC_REFCOUNT_IR = """
define internal void @plain_incref(ptr %meminfo) {
  %external = icmp eq ptr %meminfo, null
  br i1 %external, label %done, label %count
count:
  %old = load i64, ptr %meminfo
  %new = add i64 %old, 1
  store i64 %new, ptr %meminfo
  br label %done
done:
  ret void
}
define internal void @plain_decref(ptr %meminfo) {
  %external = icmp eq ptr %meminfo, null
  br i1 %external, label %done, label %count
count:
  %old = load i64, ptr %meminfo
  %new = sub i64 %old, 1
  store i64 %new, ptr %meminfo
  %last = icmp eq i64 %new, 0
  br i1 %last, label %free, label %done
free:
  call void @NRT_MemInfo_call_dtor(ptr %meminfo)
  br label %done
done:
  ret void
}
"""


class _Library(JITCodeLibrary):
    """Base of the code libraries below, each of which holds one function's LLVM module."""

    def _optimize_functions(self, module: Any) -> None:
        """Run only cheap simplifications on `module`. The kernel optimises it in full later."""
        module.data_layout = self._codegen._data_layout
        builder = llvm.create_pass_builder(self._codegen._tm, llvm.create_pipeline_tuning_options())
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, builder)


class _RoutineLibrary(_Library):
    """A routine. It remains LLVM IR, which is optimised and assembled with each kernel."""

    callees: Sequence[Any] = ()
    _linking_libraries: list[Any]
    _shared_module: Any

    def finalize(self) -> None:
        """Finalize without linking the callees, or each level of calls would copy all below it."""
        self.callees = list(self._linking_libraries)
        self._linking_libraries = []
        for callee in self.callees:  # initialisers for a cached kernel, such as thread launch
            self._reload_init.update(callee._reload_init)
        super().finalize()

    def _get_module_for_linking(self) -> Any:
        self._ensure_finalized()
        if self._shared_module is None:
            self._shared_module = self._final_module.clone()
            for callee in _sort_callers_first(self)[1:]:  # LLVM links only referenced functions
                is_routine = isinstance(callee, _RoutineLibrary)
                module = callee._final_module if is_routine else callee._get_module_for_linking()
                self._shared_module.link_in(module, preserve=True)
        return self._shared_module

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        # Numba stores the address of each function's environment, so assemble only that.
        environment_globals = [
            v for v in self._final_module.global_variables if v.linkage == llvm.Linkage.common
        ]
        stub = llvm.parse_assembly("\n".join(map(str, environment_globals)))
        stub.triple = self._final_module.triple
        self._codegen._add_module(stub)
        self._codegen._engine.finalize_object()
        self._finalized = True
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"  # else Numba copies the module to do this


def _sort_callers_first(root: _RoutineLibrary) -> list[Any]:
    """Return `root` and its transitive callees in topological order."""
    visited: dict[Any, None] = {}

    def visit(library: Any) -> None:
        if library not in visited:
            for callee in getattr(library, "callees", ()):
                visit(callee)
            visited[library] = None

    visit(root)
    return list(reversed(visited))


class _KernelLibrary(_Library):
    """A kernel. Its vectors are explicit, so LLVM's unrolling and vectorisation are disabled."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            # LLVM may drop the unused arguments of a function that no other module can call.
            if function.linkage == llvm.Linkage.linkonce_odr and function.name.startswith("_ZN"):
                function.linkage = "internal"
                # The loader would bind later calls of its old name to this altered copy.
                function.name += ".internal"
            # The wrapper that unpacks Python's arguments is long, and runs once in a call.
            if function.name.startswith("_ZN7cpython") and not function.is_declaration:
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")
        self._run_passes()

    def _run_passes(self) -> None:
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _ThreadLocalLibrary(_KernelLibrary):
    """A function whose arrays no other thread accesses, so reference counts need not be atomic.

    Non-atomic counts save 6 to 12% of the CPU time of an exact flow from sums over signs, and
    nothing measurable with the built-in formulas. Numba has no option for them, and llvmlite cannot
    change the callee of a parsed call, so the calls are renamed in the module's text.
    """

    _final_module: Any

    def _run_passes(self) -> None:
        super()._run_passes()  # first, since pruning recognises only Numba's function names
        text = re.sub(
            r"call void @NRT_(incref|decref)\(", r"call void @plain_\1(", str(self._final_module)
        )
        declaration = (
            "" if "@NRT_MemInfo_call_dtor(" in text else "declare void @NRT_MemInfo_call_dtor(ptr)"
        )
        self._final_module = llvm.parse_assembly(text + declaration + _NON_ATOMIC_REFCOUNT_IR)


class _UnrolledLibrary(_RoutineLibrary):
    """A routine whose loops are fully unrolled wherever inlining makes their lengths constant."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            for index, block in enumerate(function.blocks):
                if any(
                    target in function.blocks[: index + 1] for target in block.terminator.operands
                ):
                    add_loop_hints(block.terminator, [_FULL_UNROLL_HINT])
        super().add_ir_module(module)


class _LoopVectorisedLibrary(_KernelLibrary):
    """A function whose loop over lanes is auto-vectorised.

    LLVM vectorises only innermost loops, so the callees are first inlined and their loops unrolled.
    """

    _final_module: Any

    def _run_passes(self) -> None:
        builder = llvm.create_pass_builder(
            self._codegen._tm, llvm.create_pipeline_tuning_options(3)
        )
        inliner = llvm.create_new_module_pass_manager()
        inliner.add_always_inliner_pass()
        inliner.run(self._final_module, builder)
        for function in self._final_module.functions:
            if not function.is_declaration:
                builder.getFunctionPassManager().run(function, builder)
        # LLVM would warn of each loop that it could not unroll, so disable the hints.
        self._final_module = llvm.parse_assembly(
            str(self._final_module).replace(_FULL_UNROLL_HINT, "closed")
        )
        with _suppress_llvm_remarks():
            JITCodeLibrary._optimize_final_module(self)


class _SlpVectorisedLibrary(_LoopVectorisedLibrary):
    """A function without a loop over lanes. The SLP vectoriser packs its unrolled statements."""

    def _run_passes(self) -> None:
        super()._run_passes()
        tuning = llvm.create_pipeline_tuning_options(3)
        tuning.slp_vectorization = True
        builder = llvm.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


@contextmanager
def _suppress_llvm_remarks() -> Iterator[None]:
    """Discard stderr, where LLVM reports each loop that it was told to vectorise and could not.

    LLVM writes directly to the file descriptor, and llvmlite cannot install a diagnostic handler.
    """
    saved_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)


def add_loop_hints(back_edge: Any, *hints: list[Any]) -> None:
    """Attach `hints` to a loop's `back_edge`, in a metadata node whose first operand is itself."""
    module = back_edge.module
    node = ir.MDValue(module, (), name=str(len(module.metadata)))
    node.operands = (node, *map(module.add_metadata, hints))
    back_edge.set_metadata("llvm.loop", node)


def replace_pass(manager: Any, old: type, new: type) -> None:
    """Replace the pass `old`, or a subclass of it, by `new` in the pass `manager`."""
    for index, (pass_class, description) in enumerate(manager.passes):
        if issubclass(pass_class, old):
            manager.passes[index] = new, description
            manager.finalize()
            return
    raise LookupError(f"Numba's pipeline has no pass {old.__name__}")


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "fastar_lowering"
    lowering_class = TupleFieldLower


def _create_pipeline(library_class: type) -> type:
    """Return a compiler pipeline that emits its code into a `library_class`."""

    class Pipeline(Compiler):
        def define_pipelines(self) -> list[Any]:
            (manager,) = super().define_pipelines()
            if not self.state.flags.nrt:  # that pass only rewrites array allocations
                manager.passes[:] = [p for p in manager.passes if p[0] is not NopythonRewrites]
            replace_pass(manager, NativeLowering, _Lowering)
            return [manager]

        def compile_extra(self, function: Any) -> Any:
            library = library_class(self.state.targetctx.codegen(), function.__qualname__)
            library.enable_object_caching()
            self.state.library = library
            with cache_operator_signatures():
                return super().compile_extra(function)

    return Pipeline


STANDALONE_PIPELINE = Compiler  # Numba's default, for functions that Python can call
ROUTINE_PIPELINE, KERNEL_PIPELINE, THREAD_LOCAL_PIPELINE = map(
    _create_pipeline, (_RoutineLibrary, _KernelLibrary, _ThreadLocalLibrary)
)
UNROLLED_PIPELINE, LOOP_VECTORISED_PIPELINE, SLP_VECTORISED_PIPELINE = map(
    _create_pipeline, (_UnrolledLibrary, _LoopVectorisedLibrary, _SlpVectorisedLibrary)
)
