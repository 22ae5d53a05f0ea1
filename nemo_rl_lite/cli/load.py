"""`load_config`, which gives a program the config that the command line would run."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from hydra.core.override_parser.types import Quote, QuotedString

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli.compose import load_configs
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.tracking.run_folder import without_interpolation
from nemo_rl_lite.utils.errors import InputError

if TYPE_CHECKING:
    from nemo_rl_lite.algorithms.dpo.config import DPOConfig
    from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
    from nemo_rl_lite.algorithms.sft.config import SFTConfig

_File = str | os.PathLike[str] | None
_Override = str | Mapping[str, Any]


def _typed(key: str, value: Any) -> str:
    """Writes a value in Hydra's grammar."""
    if isinstance(value, str | os.PathLike):
        text = without_interpolation(os.fspath(value))
        is_group_choice = "." not in key and re.fullmatch(r"\w[\w-]*", text) and key != "output_dir"
        return text if is_group_choice else QuotedString(text, Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_typed(f'{key}.{name}', inner)}" for name, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_typed(f"{key}.", item) for item in value) + "]"
    try:
        return json.dumps(value.item() if hasattr(value, "item") else value)  # NumPy's numbers too
    except (TypeError, ValueError):
        raise InputError(f"{key}: should be text, a number, a list or a dict, got a {type(value).__name__}") from None


def as_overrides(override: _Override) -> list[str]:
    """Returns a KEY=VALUE for each entry of a dict, whose texts stay as they are."""
    if isinstance(override, str):
        return [override]
    return [f"{key}={_typed(key, value)}" for key, value in leaves(override) if key]


# These only tell a type checker of an algorithm's own section. A new algorithm works without one.
@overload
def load_config(algorithm: Literal["sft"], *overrides: _Override, file: _File = None) -> "SFTConfig": ...
@overload
def load_config(algorithm: Literal["dpo"], *overrides: _Override, file: _File = None) -> "DPOConfig": ...
@overload
def load_config(algorithm: Literal["grpo"], *overrides: _Override, file: _File = None) -> "GRPOConfig": ...
@overload
def load_config(algorithm: str, *overrides: _Override, file: _File = None) -> RunConfig: ...
def load_config(algorithm: str, *overrides: _Override, file: _File = None) -> RunConfig:
    """Returns the config that `nemo-rl-lite ALGORITHM --config FILE OVERRIDES` would run.

    An override is "KEY=VALUE", or a dict of keys and their values.
    """
    if algorithm not in SCHEMAS:
        raise InputError(f"the algorithm should be one of {', '.join(SCHEMAS)}, got {algorithm!r}")
    if not all(isinstance(override, str | Mapping) for override in overrides):
        raise InputError(f'each override is an argument of its own, such as "{algorithm}.max_num_steps=2", or a dict')
    texts = [text for override in overrides for text in as_overrides(override)]
    return load_configs(texts, Path(file) if file else None, algorithm=algorithm)[0]
