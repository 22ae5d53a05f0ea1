"""The one forward pass that serves the policy, the reference and validation."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.policy.attention import attending_within


class Scorer(nn.Module):
    """Maps a pack to the fp32 logprobs of its targets. It is the FSDP root, and logits never leave it."""

    def __init__(self, model: PreTrainedModel, transform: LogitTransform, shares_prompts: bool) -> None:
        super().__init__()
        self.model, self.transform, self.shares_prompts = model, transform, shares_prompts
        # Turns off dropout, whether a module or a config field sets it, and routers' noise. Gradients still flow.
        self.eval()

    def forward(self, pack: Pack) -> Tensor:
        if self.shares_prompts:
            with attending_within(pack.segments):
                hidden = self._hidden_states(pack.input_ids, position_ids=pack.position_ids[None])
        else:
            sequences = pack.input_ids.split([segment.length for segment in pack.segments])
            hidden = torch.cat([self._hidden_states(ids) for ids in sequences])
        head = self.model.get_output_embeddings()
        # Unlike indexing, an embedding lookup adds up a repeated row's gradients in a fixed order.
        scored = nn.functional.embedding(pack.rows, hidden)
        return token_logprobs(scored, head.weight, head.bias, pack.targets, self.transform)

    def _hidden_states(self, ids: Tensor, **positions: Tensor) -> Tensor:
        # Given no mask, transformers would take every jump in the positions for the start of a new document.
        no_padding = torch.ones_like(ids[None])
        return self.model.base_model(input_ids=ids[None], attention_mask=no_padding, use_cache=False, **positions)[0][0]
