"""`load_config`, which gives a program the config that the command line would run."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli.compose import load_configs
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.utils.errors import InputError

if TYPE_CHECKING:
    from nemo_rl_lite.algorithms.dpo.config import DPOConfig
    from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
    from nemo_rl_lite.algorithms.sft.config import SFTConfig

_File = str | os.PathLike[str] | None


# These only tell a type checker of an algorithm's own section. A new algorithm works without one.
@overload
def load_config(algorithm: Literal["sft"], *overrides: str, file: _File = None) -> "SFTConfig": ...
@overload
def load_config(algorithm: Literal["dpo"], *overrides: str, file: _File = None) -> "DPOConfig": ...
@overload
def load_config(algorithm: Literal["grpo"], *overrides: str, file: _File = None) -> "GRPOConfig": ...
@overload
def load_config(algorithm: str, *overrides: str, file: _File = None) -> RunConfig: ...
def load_config(algorithm: str, *overrides: str, file: _File = None) -> RunConfig:
    """Returns the config that `nemo-rl-lite ALGORITHM --config FILE OVERRIDES` would run."""
    if algorithm not in SCHEMAS:
        raise InputError(f"the algorithm should be one of {', '.join(SCHEMAS)}, got {algorithm!r}")
    if not all(isinstance(text, str) for text in overrides):
        raise InputError(f'each override is an argument of its own, such as "{algorithm}.max_num_steps=2"')
    return load_configs(overrides, Path(file) if file else None, algorithm=algorithm)[0]
