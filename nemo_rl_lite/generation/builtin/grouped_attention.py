"""Decodes with grouped-query attention without repeating the KV heads, which would copy the cache for every token."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from nemo_rl_lite.utils.compat.transformers import attention_implementation

IMPLEMENTATION = "grouped_queries"


def group_queries(model: Any) -> None:
    """Switches a model to this implementation, if it has grouped-query attention and uses SDPA."""
    is_grouped = any(getattr(module, "num_key_value_groups", 1) != 1 for module in model.modules())
    if is_grouped and attention_implementation(model) == "sdpa":
        model.set_attn_implementation(IMPLEMENTATION)


def _grouped_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attends for one new token, treating the query heads that share a KV head as that head's several queries."""
    batch, heads, tokens, head_dim = query.shape
    has_extra_tensors = any(isinstance(option, Tensor) for name, option in options.items() if name != "position_ids")
    has_mask_per_head = attention_mask is not None and attention_mask.shape[1] > 1
    if tokens > 1 or has_extra_tensors or has_mask_per_head:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    kv_heads = key.shape[1]
    grouped = query.reshape(batch, kv_heads, -1, head_dim)
    scale = options.get("scaling")
    output = nn.functional.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=scale)
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(IMPLEMENTATION, _grouped_sdpa)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
