"""Reading spec files (encodings, syntax errors, paths), and `--set`."""

import re

import pytest

from fastar import SpecError
from fastar.runner.spec import load_spec
from tests.runner.execution.support import HEBB_SOURCE, SMALL_SPEC, override_spec

SPEC_TEXT = """title = "λ = 0.1"
[model]
rule = "ar"
lam = 0.1
[alpha]
end = 10
[theory]
[sweep]
"model.L" = [1, 2]
"""


def load_settings(directory, content):
    """Write `content` as a spec in `directory`, and return its tables and its sweep."""
    (directory / "spec.toml").write_bytes(content)
    spec = load_spec(directory / "spec.toml")
    return [spec.get_table(name, {}) for name in spec.tables], spec.sweep


@pytest.mark.parametrize(
    "content",
    [
        SPEC_TEXT.encode("utf-8-sig"),
        SPEC_TEXT.replace("\n", "\r\n").encode(),
        SPEC_TEXT.replace("\n", "\r").encode(),
        SPEC_TEXT.replace("\n", " \t\n\n  ").encode(),
        SPEC_TEXT.replace('"model.L"', "model.L").encode(),
        SPEC_TEXT.replace("[1, 2]", "[1.0, 2e0,]").strip().encode(),
    ],
)
def test_formatting_variant_gives_same_settings(tmp_path, content):
    assert load_settings(tmp_path, content) == load_settings(tmp_path, SPEC_TEXT.encode())


@pytest.mark.parametrize(
    ("valid_line", "invalid_line", "hint"),
    [
        ("lam = 0.1", "lam = .1", "a digit on each side"),
        ("lam = 0.1", "lam = 0,1", "no comma"),
        ("lam = 0.1", "lam\u00a0= 0.1", "invisible character"),
        ("end = 10", "end = 10^4", "as in 1e6"),
        ('rule = "ar"', "rule = “ar”", "straight quotes"),
        ('rule = "ar"', "rule = ar", "needs quotes"),
        ("end = 10", "end = True", "lower case"),
    ],
)
def test_syntax_error_quotes_line_and_gives_hint(tmp_path, valid_line, invalid_line, hint):
    with pytest.raises(SpecError, match=rf"line \d+.*\n  {re.escape(invalid_line)}\n.*{hint}"):
        load_settings(tmp_path, SPEC_TEXT.replace(valid_line, invalid_line).encode())


def test_non_utf8_file_is_rejected(tmp_path):
    with pytest.raises(SpecError, match="saved as UTF-8"):
        load_settings(tmp_path, SPEC_TEXT.encode("utf-16"))


def test_a_missing_file_is_a_spec_error(tmp_path):
    with pytest.raises(SpecError, match="No such file"):
        load_spec(tmp_path / "spec.toml")


def test_rule_path_is_relative_to_spec(tmp_path):
    (tmp_path / "rules.py").write_text(HEBB_SOURCE)
    (tmp_path / "spec.toml").write_text('model.rule = "rules.py:hebb"')
    assert load_spec(tmp_path / "spec.toml").get_model({}).settings["eta"] == 1


def test_tilde_is_expanded_in_spec_and_rule_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "rules.py").write_text(HEBB_SOURCE)
    (tmp_path / "spec.toml").write_text('model.rule = " ~/rules.py : hebb"')
    assert list(load_spec("~/spec.toml").rules) == ["~/rules.py:hebb"]


def test_settings_accept_toml_or_unquoted_words():
    settings = ["seed=3", "model.signal=average", "start.Q0 = [[2, 0], [0, 3]]", "title=2024"]
    spec = load_spec(SMALL_SPEC, settings)
    assert spec.get_table("", {}) == {"title": "2024", "seed": 3}
    assert spec.get_model({}).settings["signal"] == "average"
    assert spec.get_start({}).Q.tolist() == [[2, 0], [0, 3]]


def test_setting_removes_or_adds_sweep():
    swept = override_spec(SMALL_SPEC, sweep={"model.lam": [0.1, 0.2]})
    spec = load_spec(swept, ["model.lam=0.3", "sweep.model.L=[2, 4]"])
    assert [(axis.key, axis.values) for axis in spec.sweep] == [("model.L", [2, 4])]
    assert spec.get_model({}).settings["lam"] == 0.3


@pytest.mark.parametrize(("setting", "message"), [("lam", "KEY=VALUE"), ("lam=1", "in .model.")])
def test_invalid_setting_is_rejected(setting, message):
    with pytest.raises(SpecError, match=message):
        load_spec(SMALL_SPEC, [setting])
