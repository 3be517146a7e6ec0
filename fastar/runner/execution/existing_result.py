"""Decide whether an existing result file is the result of a plan.

A finished result stays finished when fastar changes. Only the user's choices are compared: the keys
that the spec sets explicitly, and the rule. Throughout, `attributes` are the root attributes of the
file, and `recorded_spec` is the spec that they hold.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastar.errors import FastarError, OlderResultWarning, SpecError, warn_caller
from fastar.rules.loading import BUILT_IN_NAMES
from fastar.runner.execution import provenance
from fastar.runner.execution.plan import RunPlan
from fastar.runner.execution.provenance import (
    describe_differences,
    flatten_spec,
    get_swept_values,
    get_unswept_settings,
    is_default,
    list_rule_names,
)
from fastar.runner.spec import Document, Spec
from fastar.runner.storage.files import check_output_path
from fastar.runner.storage.reader import (
    UnreadableFileError,
    compute_result_id,
    open_result,
    read_attributes,
)
from fastar.version import __version__

_OVERWRITE_OPTION = "--overwrite (in Python, overwrite=True)"
OVERWRITE_HINT = f"Choose another output, or replace it with {_OVERWRITE_OPTION}"

Attributes = Mapping[Any, Any]


def is_finished(plan: RunPlan, output_path: Path) -> bool:
    """Return whether `output_path` holds the result of `plan`. Warn if another version wrote it.

    Raise `FastarError` if it holds anything else, except the result that `plan` extends.
    """
    check_output_path(output_path)
    if not output_path.exists():
        return False
    try:
        with open_result(output_path) as file:
            file.verify_integrity()
            attributes = read_attributes(file)
    except UnreadableFileError:
        raise
    except FastarError as error:
        raise FastarError(f"{error}. {OVERWRITE_HINT}") from None
    if compute_result_id(attributes) == plan.extended_result_id:
        return False
    require_same_run(plan, output_path, attributes)
    recorded_spec = parse_recorded_spec(output_path, attributes)
    default_keys = find_default_keys(plan, attributes, recorded_spec)
    if version := describe_other_version(plan, attributes, recorded_spec, default_keys):
        message = (
            f"{output_path} was made by {version}. It is kept as it is; {_OVERWRITE_OPTION} "
            f"computes it again with {__version__}"
        )
        warn_caller(message, OlderResultWarning)
    return True


def require_same_run(plan: RunPlan, output_path: Path, attributes: Attributes) -> None:
    """Raise `FastarError` unless the `attributes` of `output_path` match `plan`."""
    if difference := describe_run_difference(plan, output_path, attributes):
        raise FastarError(
            f"{output_path} holds the result of another run: {difference}. {OVERWRITE_HINT}. "
            "If this run only asks for more, --extend (extend=True) computes what it lacks"
        )


def describe_run_difference(plan: RunPlan, output_path: Path, attributes: Attributes) -> str | None:
    """Return how the explicit keys or the rules in `attributes` differ from `plan`, or None."""
    recorded_spec = parse_recorded_spec(output_path, attributes)
    default_keys = find_default_keys(plan, attributes, recorded_spec)
    recorded, current = (
        {key: value for key, value in flatten_spec(document).items() if key not in default_keys}
        for document in (recorded_spec, plan.document)
    )
    if difference := describe_differences(recorded, current):
        return difference
    rule_differences = (
        describe_rule_difference(plan.spec, name, attributes, recorded_spec, recorded_name)
        for name, recorded_name in zip(plan.spec.rules, list_rule_names(recorded_spec), strict=True)
        if name not in BUILT_IN_NAMES  # a built-in rule is identified by its name
    )
    return next(filter(None, rule_differences), None)


def parse_recorded_spec(output_path: Path, attributes: Attributes) -> Document:
    """Return the spec in the `attributes` of `output_path`, or raise `FastarError`."""
    try:
        flatten_spec(recorded_spec := tomllib.loads(attributes["spec"]))  # validates its structure
    except KeyError, SpecError, tomllib.TOMLDecodeError:
        raise FastarError(f"{output_path} does not record its spec. {OVERWRITE_HINT}") from None
    return recorded_spec


def find_default_keys(plan: RunPlan, attributes: Attributes, recorded_spec: Document) -> set[str]:
    """Return the keys that neither `recorded_spec` nor the spec of `plan` sets explicitly."""
    recorded_defaults = set(attributes.get("defaults", "").split())
    recorded_keys = get_unswept_settings(recorded_spec) | get_swept_values(recorded_spec)
    new_keys = get_unswept_settings(plan.document).keys() - recorded_keys.keys()
    return {key for key in recorded_defaults | new_keys if is_default(plan.spec, key)}


def describe_other_version(
    plan: RunPlan, attributes: Attributes, recorded_spec: Document, default_keys: set[str]
) -> str:
    """Return a description of the version of fastar that wrote `attributes`.

    Return "" if it has the current engines, and the values of `plan` for `default_keys`.
    """
    recorded, current = get_unswept_settings(recorded_spec), get_unswept_settings(plan.document)
    keys = [key for key in recorded if key in default_keys and key in current and key != "title"]
    difference = describe_differences(
        {key: recorded[key] for key in keys}, {key: current[key] for key in keys}
    )
    version = attributes["fastar_version"]
    engine_version = f"{version} {attributes.get('engine_digest')}"
    if not difference and engine_version == provenance.ENGINE_VERSION:
        return ""
    prefix = "another build of " if version == __version__ else ""
    suffix = f", whose defaults differ: {difference}" if difference else ""
    return f"{prefix}fastar {version}{suffix}"


def describe_rule_difference(
    spec: Spec, name: str, attributes: Attributes, recorded_spec: Document, recorded_name: str
) -> str | None:
    """Return why the user's rule `name` in `spec` may differ from `recorded_name`, or None."""
    index, identity = list_rule_names(recorded_spec).index(recorded_name), spec.identities[name]
    digests = {"rule_digest": identity.digest, "rule_source_digest": identity.source_digest}
    for key, digest in digests.items():
        if attributes.get(key, "").split()[index : index + 1] == [digest]:
            return None
    if "rule_source_digest" in attributes:
        return "the rule's code is not the same"
    return (
        f"its rule cannot be compared with this one, since fastar {attributes['fastar_version']} "
        "recorded another kind of digest (fastar.load still opens it)"
    )
