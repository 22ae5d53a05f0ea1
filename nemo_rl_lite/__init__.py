"""Post-training for language models. The names below are the public API (docs/api.md); every module is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl_lite.algorithms.custom import register_algorithm
    from nemo_rl_lite.cli.load import load_config
    from nemo_rl_lite.config.schema import AlgorithmSettings
    from nemo_rl_lite.loss import LossInput, LossOutput
    from nemo_rl_lite.rollout.rewards.builtin import math_reward
    from nemo_rl_lite.runner.api import Result, evaluate, run
    from nemo_rl_lite.runner.reports import write_report
    from nemo_rl_lite.utils.errors import InputError, RunError
    from nemo_rl_lite.utils.user_code import (
        register_agent,
        register_environment,
        register_loss,
        register_reward,
        register_tool,
    )

__all__ = [
    "AlgorithmSettings",
    "InputError",
    "LossInput",
    "LossOutput",
    "Result",
    "RunError",
    "evaluate",
    "load_config",
    "math_reward",
    "register_agent",
    "register_algorithm",
    "register_environment",
    "register_loss",
    "register_reward",
    "register_tool",
    "run",
    "write_report",
]
_HOMES = {
    "utils.errors": ("InputError", "RunError"),
    "utils.user_code": ("register_agent", "register_environment", "register_loss", "register_reward", "register_tool"),
    "loss": ("LossInput", "LossOutput"),
    "rollout.rewards.builtin": ("math_reward",),
    "runner.reports": ("write_report",),
    "runner.api": ("Result", "evaluate", "run"),
    "cli.load": ("load_config",),
    "config.schema": ("AlgorithmSettings",),
    "algorithms.custom": ("register_algorithm",),
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Imports a name when it is first used, so that `--help` does not wait for torch."""
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
