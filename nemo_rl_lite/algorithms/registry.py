"""Lists the algorithms. A config class is imported at once, and an algorithm, which needs torch, when it is run."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nemo_rl_lite.config.schema import RunConfig

if TYPE_CHECKING:
    from nemo_rl_lite.algorithms.base import Algorithm

SCHEMAS: dict[str, type[RunConfig]] = {}
_LOADERS: dict[str, Callable[[], type["Algorithm[Any]"]]] = {}


def register(schema: type[RunConfig], load: Callable[[], type["Algorithm[Any]"]]) -> None:
    SCHEMAS[schema.algorithm] = schema
    _LOADERS[schema.algorithm] = load


def algorithm_class(name: str) -> type["Algorithm[Any]"]:
    return _LOADERS[name]()


def _register_builtin(schema: str, algorithm: str) -> None:
    register(
        pkgutil.resolve_name(f"{__package__}.{schema}"), lambda: pkgutil.resolve_name(f"{__package__}.{algorithm}")
    )


_register_builtin("distillation.config:DistillationConfig", "distillation.algorithm:Distillation")
_register_builtin("dpo.config:DPOConfig", "dpo.algorithm:DPO")
_register_builtin("grpo.config:GRPOConfig", "grpo.algorithm:GRPO")
_register_builtin("kto.config:KTOConfig", "kto.algorithm:KTO")
_register_builtin("rm.config:RMConfig", "rm.algorithm:RM")
_register_builtin("sft.config:SFTConfig", "sft.algorithm:SFT")

BUILT_IN = frozenset(SCHEMAS)
