"""Counts the floating-point operations that a pack needs, for MFU. Recomputed and skipped work is not counted."""

from typing import NamedTuple

from torch import Tensor, nn

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.ops.attention.contexts import Contexts


class _Costs(NamedTuple):
    per_token: float
    per_target: float
    per_key: float  # in one layer, for each pair of a query and a key
    saved_per_unread_token: float


def _matmuls(weight: Tensor, backward: bool) -> int:
    """Backward takes one more for the input's gradient, and another for a trained weight's."""
    return 2 + weight.requires_grad if backward else 1


def _costs(lm: LogprobModel, backward: bool) -> _Costs:
    settings = lm.model.config.get_text_config().to_dict()
    sizes = {name: value for name, value in settings.items() if isinstance(value, int)}  # some differ by layer
    active_experts = sizes.get("num_experts_per_tok")
    of_experts = {weight for name, weight in lm.named_parameters() if weight.dim() == 3 and "conv" not in name}

    def per_token(modules: list[nn.Module]) -> float:
        matrices = [weight for module in modules for weight in module.parameters() if weight.dim() > 1]
        total = 0.0
        for weight in matrices:
            share = active_experts / len(weight) if weight in of_experts and active_experts else 1
            total += 2 * weight.numel() * share * _matmuls(weight, backward)
        return total

    head = lm.model.get_output_embeddings().weight
    per_target = 2 * head.numel() * _matmuls(head, backward)
    width = sizes.get("num_attention_heads", 0) * sizes.get("head_dim", 0) or head.shape[1]
    per_key = 4 * width * (3 if backward else 1)
    return _Costs(per_token(find_layers(lm)), per_target, per_key, per_token(lm.skipping_modules))


def _is_recurrent(layer: nn.Module) -> bool:
    return any(name.endswith(".A_log") for name, _ in layer.named_parameters())


def _query_key_pairs(contexts: Contexts) -> float:
    segments = zip(contexts.positions, contexts.lengths, contexts.query_lengths, strict=True)
    return sum(queries * (before + length - (queries - 1) / 2) for before, length, queries in segments)


class FlopCounter:
    def __init__(self, lm: LogprobModel) -> None:
        self._costs = {backward: _costs(lm, backward) for backward in (False, True)}
        self._ranks = lm.dims.model_parallel.size() if lm.dims else 1
        self._layers = sum(not _is_recurrent(layer) for layer in find_layers(lm))
        self._tokens_to_read = lm.tokens_to_read

    def count(self, pack: Pack, backward: bool) -> float:
        """Returns this rank's share of a forward pass, or of a forward and a backward pass."""
        if pack.is_filler:
            return 0.0
        costs = self._costs[backward]
        tokens = len(pack.input_ids)
        contexts = Contexts(pack.segments, pack.input_ids.device)
        pairs = _query_key_pairs(contexts)
        total = tokens * costs.per_token + len(pack.targets) * costs.per_target + self._layers * pairs * costs.per_key
        read = self._tokens_to_read(pack)
        if read is not None:
            total -= (tokens - len(read)) * costs.saved_per_unread_token
            total -= (pairs - _query_key_pairs(contexts.for_tokens(read))) * costs.per_key
        return total / self._ranks
