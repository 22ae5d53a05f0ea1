"""The exact sampler's model: the trainer's own forward pass, unsharded, on a paged KV cache."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.loading import ModelSpec, assign
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms import paged_attention
from nemo_rl_lite.model.transforms.order import NUMERIC_TRANSFORMS, Patching
from nemo_rl_lite.model.transforms.paged_attention import LayerCache, attending_to
from nemo_rl_lite.ops.attention.paged import AttentionLayer
from nemo_rl_lite.ops.invariance import batch_invariant
from nemo_rl_lite.ops.logprobs import head_logits


@dataclass(frozen=True)
class DecoderSpec:
    """All that the trainer must tell an engine, for it to build a `Decoder`."""

    model: ModelSpec
    policy: PolicyConfig
    layers: list[AttentionLayer]


def dtypes_as_read(lm: LogprobModel) -> dict[str, torch.dtype]:
    """Returns the dtype in which the forward pass reads each weight, under every name that the weight has.

    That is the compute dtype, but for the head's bias and for an embedding that does more than look up rows.
    """
    head = lm.model.get_output_embeddings()
    dtypes = {}
    for name, weight in lm.model.named_parameters(remove_duplicate=False):
        owner = lm.model.get_submodule(name.rpartition(".")[0])
        is_special_embedding = isinstance(owner, nn.Embedding) and type(owner) is not nn.Embedding
        stays_fp32 = weight is head.bias or (is_special_embedding and owner in lm.outside_layers)
        dtypes[name] = torch.float32 if stays_fp32 else lm.compute
    return dtypes


class Decoder(nn.Module):
    """Gives the trainer's logits to the bit. Its weights are unset until a refit."""

    def __init__(self, spec: DecoderSpec, device: torch.device) -> None:
        super().__init__()
        self.layers = spec.layers
        self.device = device
        self.lm = spec.model.empty_model()
        self.lm.batch_invariant = True
        dtypes = DTYPES[spec.policy.precision]
        attention = paged_attention.IMPLEMENTATION
        patching = Patching(lm=self.lm, attention=attention, config=spec.policy, dtypes=dtypes, device=device, seed=0)
        for transform in NUMERIC_TRANSFORMS:
            transform(patching)
        self._allocate()

    def _allocate(self) -> None:
        """Gives each weight memory in the dtype that it is read in. Tied weights stay tied if those agree."""
        model = self.lm.model
        weights = dict(model.named_parameters(remove_duplicate=False))
        allocated: dict[tuple[int, torch.dtype], nn.Parameter] = {}
        for name, dtype in dtypes_as_read(self.lm).items():
            key = (id(weights[name]), dtype)
            if key not in allocated:
                memory = torch.zeros(weights[name].shape, dtype=dtype, device=self.device)
                allocated[key] = nn.Parameter(memory, requires_grad=False)
            assign(model, name, allocated[key])
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            assign(model, name, buffer.to(self.device, copy=True))

    def forward(self, token_ids: Tensor, positions: Tensor, caches: Iterable[LayerCache] | None) -> Tensor:
        """Runs new tokens of several sequences, which lie end to end. Returns (tokens, hidden)."""
        with batch_invariant(self.device), attending_to(caches), self.lm.casting_root_weights():
            hidden = self.lm.head_input(token_ids, position_ids=positions[None])
        return hidden.to(self.lm.compute)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns (tokens, vocabulary), in fp32."""
        with batch_invariant(self.device):
            weight, bias, transform, *_ = self.lm.unembedding()
            return head_logits(hidden, weight, bias, transform)
