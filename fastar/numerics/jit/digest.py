"""The digest of the numerical source, which tags the compile cache, results and checkpoints."""

import hashlib
import sys
from pathlib import Path

# All other source is hashed, so a new package needs no entry. An omission only costs a compilation.
_NON_NUMERICAL_PATHS = (
    "api.py",
    "compiler/validation/",
    "cli/",
    "curves/",
    "plots/",
    "runner/",
    "runs/",  # the examples, which a wheel installs here
)


def compute_source_digest(package_directory: Path) -> str:
    """Return a hash of the Python files in `package_directory` that can affect a result."""
    digest = hashlib.sha256()
    excluded_prefixes = tuple(
        f"{package_directory.as_posix()}/{path}" for path in _NON_NUMERICAL_PATHS
    )
    for file in sorted(package_directory.rglob("*.py")):
        if not file.as_posix().startswith(excluded_prefixes):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


ENGINE_DIGEST = compute_source_digest(Path(sys.modules["fastar"].__path__[0]))
