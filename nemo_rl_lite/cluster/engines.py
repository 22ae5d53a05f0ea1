"""Describes a run's generation workers, before and after they start."""

from collections.abc import Callable
from dataclasses import dataclass

from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.generation.builtin.engine import TransformersEngine
from nemo_rl_lite.generation.engine import Engine
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.generation.vllm.engine import VllmEngine

ENGINES: dict[str, type[Engine]] = {"vllm": VllmEngine, "transformers": TransformersEngine}


@dataclass(frozen=True)
class EngineSpec:
    generation: GenerationConfig
    backend: str  # a key of ENGINES
    overlapped: bool = False  # they sample while the policy trains


@dataclass(frozen=True)
class Engines:
    spec: EngineSpec
    group: WorkerGroup[Engine]
    new_link: Callable[[], Link]  # gives the trainer's end; called late, since it picks a free port
