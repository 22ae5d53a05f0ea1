"""A model on its way through the transforms."""

import functools
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedConfig

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import Dtypes
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms.lora import Adapters
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.fsdp import needs_fsdp


@dataclass(kw_only=True)
class Patching:
    """A model on its way through the transforms that decide its numbers, which the exact sampler applies too."""

    lm: LogprobModel
    attention: str  # the name of an implementation
    config: PolicyConfig
    dtypes: Dtypes
    device: torch.device
    seed: int
    adapters: Adapters | None = None
    score_config: PreTrainedConfig | None = None  # of its export, if it is a reward model
    fused: str | None = None  # what to tell the user

    @functools.cached_property
    def layers(self) -> list[nn.Module]:
        return find_layers(self.lm)


@dataclass(kw_only=True)
class Build(Patching):
    """A model on its way through all the transforms, with all that they read and find."""

    dims: ParallelDims
    offloaded: bool
    skipping_obstacle: str | None  # why the last layer must run at every token
    rowwise_with_bias: set[nn.Module] = field(default_factory=set)
    split_by_expert: set[nn.Parameter] = field(default_factory=set)
    split_by_vocabulary: set[nn.Parameter] = field(default_factory=set)

    @property
    def uses_fsdp(self) -> bool:
        return needs_fsdp(self.config, self.dims.world.size(), self.offloaded)
