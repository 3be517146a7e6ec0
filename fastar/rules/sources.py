"""Records the source from which functions were compiled, since files can be edited later."""

import inspect
from collections import defaultdict
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType, FunctionType

_source_versions: defaultdict[str, dict[str, None]] = defaultdict(
    dict
)  # ordered sets, by file name


class RecordingLoader(SourceFileLoader):
    """A loader that compiles a module from its source, and stores that source in `text`.

    It reads no .pyc file, whose timestamp would miss an edit made within the same second.
    """

    text = ""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        code = compile(source, self.path, "exec", dont_inherit=True)
        self.text = decode_source(source)
        return code


def get_executed_text(function: FunctionType) -> str | None:
    """Return the text of the module that defines `function`, if fastar itself executed that."""
    loader = function.__globals__.get("__loader__")
    return loader.text if isinstance(loader, RecordingLoader) else None


def record_source(function: FunctionType) -> None:
    """Store the current text of the file, cell or prompt input that defines `function`, if any."""
    with suppress(OSError):
        text = get_executed_text(function) or "".join(inspect.findsource(function)[0])
        _source_versions[function.__code__.co_filename][text] = None


def list_source_versions(function: FunctionType) -> list[str]:
    """Return each text that the file of `function` is known to have had, the latest first."""
    record_source(function)
    return list(reversed(_source_versions[function.__code__.co_filename]))
