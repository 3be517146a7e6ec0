"""Only `fastar.numerics.jit` uses Numba's private API."""

import ast

import numba

from tests.support import ROOT

SOURCE_FILES = sorted(ROOT.glob("fastar/**/*.py"))
JIT_FILES = [path for path in SOURCE_FILES if path.parent.name == "jit"]
# The low-level half of `numba.extending` is omitted: it exposes private objects.
PUBLIC_NAMES = {
    *(f"numba.{name}" for name in (*numba.__all__, "__version__", "config", "types")),
    "numba",
    "numba.NumbaError",
    "numba.carray",
    "numba.get_thread_id",
    "numba.extending.overload",
    "numba.extending.register_jitable",
    "llvmlite.binding.get_host_cpu_name",
}


def find_nodes(path, node_class):
    return [
        node
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, node_class)
    ]


def find_used_names(path):
    imported = {alias.name for node in find_nodes(path, ast.Import) for alias in node.names}
    for node in find_nodes(path, ast.ImportFrom):
        imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    attributes = find_nodes(path, ast.Attribute)
    return imported | {ast.unparse(node) for node in attributes if isinstance(node.value, ast.Name)}


def test_other_packages_use_only_the_public_api():
    restricted_prefixes = ("numba", "llvmlite", "fastar.numerics.jit.internals")
    violations = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in set(SOURCE_FILES) - set(JIT_FILES)
        for name in find_used_names(path) - PUBLIC_NAMES
        if name.startswith(restricted_prefixes)
    }
    assert not violations
