"""Run a program, and compile each of its kernels and rules for other CPUs as well.

Usage: `python -m tests.numerics.jit.cross_compile PROGRAM`

It prints, as JSON, the program's value and whether each function's assembly uses vector arithmetic.
Run it with an empty cache, in its own process: LLVM aborts on code that it cannot compile.
"""

import copy
import json
import re
import sys

from llvmlite import binding as llvm

from fastar.numerics.jit import compilation, pipelines
from tests.numerics.jit import programs

# The triple and the CPU, and a regular expression for arithmetic on its widest vectors.
TARGETS = {
    "aarch64": ("aarch64-unknown-linux-gnu", "neoverse-n1", r"fm(ul|la)\s+v\d+\.(2d|4s)"),
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", r"v(mul|fmadd\d+)p[sd]\s.*%zmm"),
}


def emit_assembly(library, optimise, triple, cpu):
    """Return the assembly of the linked `library` for `triple` and `cpu`, after `optimise`."""
    codegen = copy.copy(library._codegen)
    codegen._tm = machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=3)
    clone = type(library)(codegen, library.name)
    clone._final_module = module = library._final_module.clone()
    module.triple, module.data_layout = triple, str(machine.target_data)
    for function in module.functions:
        # Numba has already turned its own reference counting into this machine's instructions.
        if function.name.startswith("NRT_") and not function.is_declaration:
            function.linkage = "available_externally"
    optimise(clone)
    clone._final_module.verify()
    return machine.emit_assembly(clone._final_module)


def main(program):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    optimise = pipelines._KernelLibrary._optimize_final_module
    uses_vectors = {name: {} for name in TARGETS}

    def optimise_for_all_targets(library):
        for name, (triple, cpu, vector_arithmetic) in TARGETS.items():
            assembly = emit_assembly(library, optimise, triple, cpu)
            label = f"{library.name} {len(uses_vectors[name])}"
            if not isinstance(
                library, pipelines._SlpVectorisedLibrary
            ):  # two units fill no wide vector
                uses_vectors[name][label] = bool(re.search(vector_arithmetic, assembly))
        optimise(library)

    pipelines._KernelLibrary._optimize_final_module = optimise_for_all_targets
    value = getattr(programs, program)()
    print(
        json.dumps(
            {"value": value, "cache_directory": compilation.get_cache_directory().name}
            | uses_vectors
        )
    )


if __name__ == "__main__":
    main(sys.argv[1])
