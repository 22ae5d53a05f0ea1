"""Rebuilds the config of a stored run, and lends a trained model's settings to its evaluation."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict, create_model

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.config.schema import AlgorithmSettings, ReferenceSettings, RunConfig
from nemo_rl_lite.config.typed import annotation_of, is_section, needs_quotes
from nemo_rl_lite.config.validate import leaves, nested, validate
from nemo_rl_lite.tracking.model_card import read_model_card
from nemo_rl_lite.tracking.stored_settings import usable_settings
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say

# An evaluation does not inherit where a run wrote, how it used its machines, or what its export has built in.
_NOT_INHERITED = (
    *("output_dir", "checkpointing", "logger", "cluster", "reward_workers", "async_grpo", "offloaded", "cache_dir"),
    *("dtensor_cfg", "fp8_cfg", "compile", "frozen_modules", "policy.model_name", "policy.revision", "num_workers"),
    *("tokenizer.name", "tokenizer.revision", "tokenizer.chat_template", "tokenizer.add_tokens"),
    *("generation.backend", "generation.exact", "colocated", "cpu_replicas", "vllm_cfg", "vllm_kwargs"),
)
_DATA = ("data.train.", "data.validation.", "data.validation_fraction")


def _stand_in_schema(name: str, settings: dict[str, Any]) -> type[RunConfig]:
    """Makes a schema for an algorithm that another program registered. Its own keys are taken as they are."""
    base = ReferenceSettings if "reference_model_name" in settings[name] else AlgorithmSettings
    section = type("Section", (base,), {"model_config": ConfigDict(extra="allow")})
    sections: dict[str, Any] = {name: (section, section())}
    schema = create_model("Config", __base__=RunConfig, **sections)
    schema.algorithm = name
    return schema


def _without_redacted(settings: dict[str, Any], schema: Any) -> dict[str, Any]:
    """Drops each number or fixed choice that was redacted, since its type does not allow the mark."""
    kept = {}
    for key, value in settings.items():
        annotation = annotation_of(schema, key)
        if is_section(annotation) and isinstance(value, dict):
            kept[key] = _without_redacted(value, annotation)
        elif "<secret" not in str(value) or needs_quotes(annotation, str(value)):
            kept[key] = value
    return kept


def stored_config(record: dict[str, Any], where: Path) -> RunConfig:
    try:
        name = record["identity"]["algorithm"]
        schema = SCHEMAS.get(name) or _stand_in_schema(name, record["settings"])
        return validate(schema, _without_redacted(record["settings"], schema))
    except (InputError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{where} holds no settings that this version knows: {error}") from None


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in leaves(settings) if value != {}}


def with_runs_settings(config: RunConfig, has_data: bool) -> RunConfig:
    """Gives each key that the user has not set the value that `policy.model_name` was trained with.

    `has_data` says that the program passes validation data of its own.
    """
    card = read_model_card(Path(config.policy.model_name))
    if config.algorithm not in card.get("settings", {}):
        return config
    schema = type(config)
    given = _flat(config.model_dump(mode="json", exclude_unset=True))
    stored = _flat(_without_redacted(usable_settings(card), schema))
    inherited = {
        key: value for key, value in stored.items() if not any(f".{part}." in f".{key}." for part in _NOT_INHERITED)
    }
    if has_data or config.data.is_named or config.data.validation_fraction:
        inherited = {key: value for key, value in inherited.items() if not key.startswith(_DATA)}
    defaults = _flat(schema().model_dump(mode="json"))
    taken = [f"{key}={value}" for key, value in inherited.items() if key not in given and value != defaults.get(key)]
    say(f"Settings: those that the model was trained with, unless given here{': ' * bool(taken)}{', '.join(taken)}")
    return validate(schema, nested(inherited | given))
