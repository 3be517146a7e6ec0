from functools import partial

import pytest

from tests.rules.support import write_rule


@pytest.fixture
def write_model(tmp_path):
    """Return `write_rule` for the test's temporary directory."""
    return partial(write_rule, tmp_path)
