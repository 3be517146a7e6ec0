"""Record the spec and the code that produced a result, and compare two such records."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

import tomli_w

from fastar.numerics.jit.digest import ENGINE_DIGEST
from fastar.rules.loading import BUILT_IN_NAMES
from fastar.runner.execution.plan import RunPlan
from fastar.runner.spec import Document, Spec
from fastar.runner.spec.sweep import parse_axes
from fastar.runner.spec.tables import GROUPS
from fastar.runner.spec.values import format_value
from fastar.runner.storage.layout import FORMAT_VERSION
from fastar.runner.storage.records import ComputeEnvironment, build_environment_attributes
from fastar.version import __version__

ENGINE_VERSION = f"{__version__} {ENGINE_DIGEST}"
MAX_LISTED_DIFFERENCES = 6


def build_root_attributes(
    plan: RunPlan, environments: Collection[ComputeEnvironment]
) -> dict[str, Any]:
    """Return the root attributes of the result of `plan`, as computed in `environments`.

    They contain no user name, host name or directory, since results are shared.
    """
    spec = plan.spec
    default_keys = [key for key in get_unswept_settings(plan.document) if is_default(spec, key)]
    attributes = {
        "format_version": FORMAT_VERSION,
        "title": spec.title,
        "spec": tomli_w.dumps(plan.document),
        "defaults": " ".join(default_keys),
        "fastar_version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "engine_digest": ENGINE_DIGEST,
        "rule_digest": _join_rule_digests(spec),
    }
    if any(name not in BUILT_IN_NAMES for name in spec.rules):
        attributes["rule_source"] = _join_rule_sources(spec)
        attributes["rule_source_digest"] = " ".join(
            rule.source_digest or "none" for rule in spec.identities.values()
        )
    return attributes | build_environment_attributes(environments)


def get_code_version(spec: Spec) -> str:
    """Return a string that identifies the engines and the rules of `spec`."""
    return f"{ENGINE_VERSION} {_join_rule_digests(spec)}"


def build_fingerprint(plan: RunPlan) -> dict[str, Any]:
    """Return all that the result of `plan` depends on, under keys that error messages can quote.

    A checkpoint is resumed, and shards are merged, only if their fingerprints are equal.
    """
    fingerprint = flatten_spec(plan.document) | {
        "the rule's code": _join_rule_digests(plan.spec),
        "the engine version": ENGINE_VERSION,
    }
    if plan.extended_result_id:
        fingerprint["the result that it extends"] = plan.extended_result_id
    return fingerprint


def describe_differences(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Return a message on the keys that differ between `recorded` and `current`, or ""."""
    differences = [
        f"{key} is {_format_entry(recorded, key)} there and {_format_entry(current, key)} here"
        for key in {**current, **recorded}
        if recorded.get(key) != current.get(key)
    ]
    if (omitted_count := len(differences) - MAX_LISTED_DIFFERENCES) > 0:
        differences[MAX_LISTED_DIFFERENCES:] = [f"{omitted_count} more"]
    return "; ".join(differences)


def flatten_spec(document: Document) -> dict[str, Any]:
    """Return the settings of `document` that affect the result, by dotted key.

    The name of a user's rule is replaced by a placeholder, since only its code identifies it.
    """
    settings = get_unswept_settings(document) | (sweep := get_swept_values(document))
    settings.pop("title", None)
    rule_names = list_rule_names(document)
    user_rules = [name for name in rule_names if name not in BUILT_IN_NAMES]
    placeholders = {
        name: f"a user's rule{f' #{i + 1}' * (i > 0)}" for i, name in enumerate(user_rules)
    }
    labels = [placeholders.get(name, name) for name in sweep.get("model.rule") or rule_names]
    return settings | {
        "model.rule": labels if "model.rule" in sweep else labels[0],
        "the list of groups": [name for name in GROUPS if name in document],
        "the order of the sweep": list(document.get("sweep", {})),
    }


def list_rule_names(document: Document) -> list[str]:
    """Return the distinct rule names in `document`, in the order of the recorded digests."""
    swept_names = get_swept_values(document).get("model.rule")
    return list(dict.fromkeys(swept_names or [document["model"]["rule"]]))


def get_swept_values(document: Document) -> dict[str, list[Any]]:
    """Return the values of each key that `document` sweeps."""
    return {axis.key: axis.values for axis in parse_axes(document.get("sweep", {}))}


def get_unswept_settings(document: Document) -> dict[str, Any]:
    """Return the unswept values of `document`, by "seed", "table.key" or "schedule.table.key.x"."""
    settings = {}
    for name, value in document.items():
        if not isinstance(value, dict):
            settings[name] = value
        elif name == "schedule":
            tables = {f"{name}.{key}": entry for key, entry in value.items()}
            settings |= get_unswept_settings(tables)
        elif name != "sweep":
            settings |= {f"{name}.{key}": item for key, item in value.items()}
    return settings


def is_default(spec: Spec, key: str) -> bool:
    """Return whether `key` has one of fastar's defaults in `spec`.

    The default of a parameter of a user's rule counts as explicit, since the user chose it.
    """
    if key.startswith("schedule."):
        return False
    table, _, name = key.rpartition(".")
    user_rules = (rule for rule_name, rule in spec.rules.items() if rule_name not in BUILT_IN_NAMES)
    if table == "model" and any(name in rule.parameters for rule in user_rules):
        return False
    return not spec.has_explicit_key(table, name)


def _join_rule_sources(spec: Spec) -> str:
    sources = [rule.source for name, rule in spec.identities.items() if name not in BUILT_IN_NAMES]
    return "\n\n".join(dict.fromkeys(sources))


def _join_rule_digests(spec: Spec) -> str:
    return " ".join(rule.digest for rule in spec.identities.values())


def _format_entry(settings: Mapping[str, Any], key: str) -> str:
    return format_value(settings[key]) if key in settings else "absent"
