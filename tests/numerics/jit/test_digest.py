import pytest

from fastar.numerics.jit.digest import _NON_NUMERICAL_PATHS, compute_source_digest
from tests.support import ROOT


@pytest.mark.parametrize(
    ("file", "is_hashed"),
    [
        ("a_new_package/deep/engine.py", True),
        ("a_new_module.py", True),
        ("clipping/engine.py", True),  # the excluded `cli` is only a prefix of its name
        ("compiler/codegen.py", True),
        ("compiler/validation/reference_evaluator.py", False),
        ("plots/figure.py", False),
        ("runs/perceptrons.py", False),
    ],
)
def test_digest_depends_on_all_but_the_excluded_files(tmp_path, file, is_hashed):
    path = tmp_path / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("a = 1")
    before = compute_source_digest(tmp_path)
    path.write_text("a = 2")
    assert (compute_source_digest(tmp_path) != before) == is_hashed


def test_each_excluded_path_exists():
    """With a stale entry, any edit of the moved package would recompile every engine."""
    missing = [path for path in _NON_NUMERICAL_PATHS if not (ROOT / "fastar" / path).exists()]
    assert missing == ["runs/"]  # only a wheel has the examples in the package
