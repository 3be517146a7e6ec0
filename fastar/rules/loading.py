"""Loads the rule that `model.rule` names: a built-in rule, or one from a Python file.

A rule file and the modules in its directory are executed from their current source on every load.
While the file runs they are ordinary modules under their own names, as dataclasses, pickle and
Numba's cache expect. Afterwards `sys.modules` is restored.
"""

import pkgutil
import re
import site
import sys
import threading
import traceback
from collections.abc import Container, Sequence
from difflib import get_close_matches
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import fastar.rules
from fastar.errors import RuleError, SpecError
from fastar.numerics.jit.introspection import disable_caching
from fastar.rules.contract import Rule
from fastar.rules.sources import RecordingLoader

BUILT_IN_NAMES = ("ar", "ensemble", "sgd")
BUILT_IN_PACKAGE = fastar.rules.__name__

# A file that matches may draw a random number or read the clock on import, so it is loaded twice.
_NONDETERMINISTIC_IMPORT = re.compile(
    r"(import|from|,|\.) *(random|secrets|uuid|time|datetime|urandom|rvs)\b"
)
# Maps the rule from the first load to that from the second. Validation compares the two.
reloaded_rules: WeakKeyDictionary[Rule, Rule] = WeakKeyDictionary()

# Never shadowed or reloaded: a second copy of one of these would break fastar itself.
_PROTECTED_MODULES = {"fastar", "llvmlite", "numba", "numpy", "scipy", *sys.builtin_module_names}
_import_lock = threading.RLock()


class _ImportedFile(NamedTuple):
    module: ModuleType
    sources: list[str]  # of the file and of the local modules that it imported


def get_imported_built_ins() -> dict[str, Rule]:
    """Return the built-in rules imported so far, whose functions a user rule may therefore use."""
    names = [name for name in BUILT_IN_NAMES if f"{BUILT_IN_PACKAGE}.{name}" in sys.modules]
    return {name: load_rule(name, Path()) for name in names}


def load_rule(name: str, directory: Path) -> Rule:
    """Return the built-in rule `name`, or load "file.py:name" relative to `directory`."""
    if name in BUILT_IN_NAMES:
        return getattr(import_module(f"{BUILT_IN_PACKAGE}.{name}"), name)
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise SpecError(
            f"model.rule: {name!r} is not one of {', '.join(BUILT_IN_NAMES)}, nor of the form "
            f"'file.py:name'{_format_suggestion(name.lower(), list(BUILT_IN_NAMES))}"
        )
    imported = _import_file(path := (directory / file).resolve())
    rules = {key: value for key, value in vars(imported.module).items() if isinstance(value, Rule)}
    if attribute not in rules:
        raise SpecError(
            f"model.rule: {file} has no Rule called {attribute!r}; it has "
            f"{', '.join(rules) or 'none'}{_format_suggestion(attribute, list(rules))}"
        )
    if any(map(_NONDETERMINISTIC_IMPORT.search, imported.sources)):
        reloaded_rules[rules[attribute]] = getattr(_import_file(path).module, attribute)
    return rules[attribute]


def _format_suggestion(name: str, candidates: list[str]) -> str:
    """Return a message suffix with the candidate closest to `name`, or "" if none is close."""
    return "".join(f". Did you mean {match!r}?" for match in get_close_matches(name, candidates, 1))


def _import_file(path: Path) -> _ImportedFile:
    """Execute the file at `path`, and convert any exception into a one-line error."""
    try:
        path.read_bytes()
    except OSError as error:
        raise SpecError(f"model.rule: cannot read {path}: {error.strerror}") from None
    try:
        return _execute_file(path)
    except SyntaxError as error:
        raise RuleError(f"{error.filename or path}:{error.lineno or 1}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
        raise RuleError(f"{_locate_error(error, path)}: {cause.splitlines()[0]}") from None


def _locate_error(error: BaseException, path: Path) -> str:
    """Return "file:line" of the innermost frame of `error` in `path` or its local modules."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        is_library = {"site-packages", "fastar"} & (set(file.parts) - set(path.parts))
        if file.is_relative_to(path.parent) and not is_library:
            return f"{file}:{frame.lineno}"
    return str(path)


def _execute_file(path: Path) -> _ImportedFile:
    """Execute the file at `path`. As for a script, modules in its directory take precedence."""
    directories = dict.fromkeys(_list_modules(path.parent) - {path.stem}, path.parent)
    packages = [directory.name for directory in takewhile(_is_package, path.parents)][::-1]
    name = ".".join([*packages, path.stem.replace(".", "_")])
    if packages:
        directories[packages[0]] = path.parents[len(packages)]
    else:
        name = f"fastar_rule_{name}" if _is_installed(name) else name
        directories[name] = path.parent
    finder = _RuleModuleFinder(directories, name, path)
    with _import_lock:
        invalidate_caches()
        shadowed_modules = _unload_modules(directories)
        sys.meta_path.insert(0, finder)
        try:
            return _ImportedFile(import_module(name), [loader.text for loader in finder.loaders])
        finally:
            sys.meta_path.remove(finder)
            for module in _unload_modules(directories).values():
                # Numba could not load cached code of a module that is not importable.
                for value in vars(module).values():
                    disable_caching(value)
            sys.modules.update(shadowed_modules)


class _RuleModuleFinder:
    """An import finder for the module `name` at `path`, and the top-level names in `directories`.

    An entry in `sys.path` would load them from .pyc files, and so could miss an edit.
    """

    def __init__(self, directories: dict[str, Path], name: str, path: Path) -> None:
        self._directories, self._name, self._path = directories, name, path
        self.loaders: list[RecordingLoader] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not (directory := self._directories.get(name.partition(".")[0])):
            return None
        if name == self._name:
            spec = spec_from_file_location(name, self._path, submodule_search_locations=None)
        else:
            spec = PathFinder.find_spec(name, path or [str(directory)])
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = RecordingLoader(name, spec.loader.path)
            self.loaders.append(spec.loader)
        return spec


def _list_modules(directory: Path) -> set[str]:
    """Return the names that can be imported from `directory`.

    A subdirectory without __init__.py ranks below an installed package, as in Python.
    """
    names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    names |= {child.name for child in directory.glob("*/") if not _is_installed(child.name)}
    return {
        name for name in names - _PROTECTED_MODULES if name.isidentifier() and name != "__main__"
    }


def _is_package(directory: Path) -> bool:
    is_importable = directory.name.isidentifier() and directory.name not in _PROTECTED_MODULES
    return is_importable and (directory / "__init__.py").is_file()


def _is_installed(name: str) -> bool:
    directories = [*site.getsitepackages(), site.getusersitepackages()]
    is_known = name in sys.stdlib_module_names or name in _PROTECTED_MODULES or name == "__main__"
    return is_known or PathFinder.find_spec(name, directories) is not None


def _unload_modules(packages: Container[str]) -> dict[str, ModuleType]:
    """Remove `packages` and their submodules from `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
