"""Counts the floating-point operations that a pack needs, for MFU. Recomputation is not counted."""

from typing import NamedTuple

from torch import Tensor

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.ops.attention.contexts import Contexts


class _Costs(NamedTuple):
    per_token: float
    per_target: float
    per_key: float  # for each pair of a query and a key


def _matmuls(weight: Tensor, backward: bool) -> int:
    """Backward takes one more for the input's gradient, and another for a trained weight's."""
    return 2 + weight.requires_grad if backward else 1


def _costs(lm: LogprobModel, backward: bool) -> _Costs:
    settings = lm.model.config.get_text_config().to_dict()
    sizes = {name: value for name, value in settings.items() if isinstance(value, int)}  # some differ by layer
    active_experts = sizes.get("num_experts_per_tok")
    layers = find_layers(lm)
    matrices = [weight for layer in layers for weight in layer.parameters() if weight.dim() > 1]
    per_token = 0.0
    for weight in matrices:
        share = active_experts / len(weight) if weight.dim() == 3 and active_experts else 1
        per_token += 2 * weight.numel() * share * _matmuls(weight, backward)
    head = lm.model.get_output_embeddings().weight
    width = sizes.get("num_attention_heads", 0) * sizes.get("head_dim", 0) or head.shape[1]
    per_key = 4 * width * len(layers) * (3 if backward else 1)
    return _Costs(per_token, 2 * head.numel() * _matmuls(head, backward), per_key)


class FlopCounter:
    def __init__(self, lm: LogprobModel) -> None:
        self._costs = {backward: _costs(lm, backward) for backward in (False, True)}
        self._ranks = lm.dims.model_parallel.size() if lm.dims else 1

    def count(self, pack: Pack, backward: bool) -> float:
        """Returns this rank's share of a forward pass, or of a forward and a backward pass."""
        if pack.is_filler:
            return 0.0
        contexts = Contexts(pack.segments, pack.input_ids.device)
        segments = zip(contexts.lengths, contexts.positions, strict=True)
        keys = sum(length * (before + (length + 1) / 2) for length, before in segments)
        costs = self._costs[backward]
        total = len(pack.input_ids) * costs.per_token + len(pack.targets) * costs.per_target + keys * costs.per_key
        return total / self._ranks
