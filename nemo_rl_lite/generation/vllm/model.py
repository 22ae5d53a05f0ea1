"""Plugs the trainer's forward pass into vLLM, which keeps the scheduling, the paging and the prefix cache.

Importing this registers the model and its loader. It subclasses vLLM's plug-in classes, so it needs vLLM installed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheLayout, SlidingWindowSpec

from nemo_rl_lite.model.decoder import Decoder, DecoderSpec
from nemo_rl_lite.model.transforms.paged_attention import LayerCache
from nemo_rl_lite.ops.attention.paged import AttentionLayer, PagedBatch

NAME = "nemo_rl_lite"


class _BatchBuilder(AttentionMetadataBuilder):
    """Describes each step that vLLM schedules as a `PagedBatch`."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PagedBatch:
        step = common_attn_metadata
        return PagedBatch(
            query_starts=step.query_start_loc.int(),
            lengths=step.seq_lens.int(),
            page_table=step.block_table_tensor.int(),
            slots=step.slot_mapping.long(),
            page_size=self.kv_cache_spec.block_size,
            max_queries=step.max_query_len,
            max_length=step.max_seq_len,
        )


class _Backend(AttentionBackend):
    """Asks vLLM for pages in our layout. The attention itself runs in the model."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[_BatchBuilder]:
        return _BatchBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)


class _CacheLayer(nn.Module, AttentionLayerBase):
    """Stands for one attention layer. vLLM sets its `kv_cache`."""

    kv_cache: Tensor

    def __init__(self, layer: AttentionLayer) -> None:
        super().__init__()
        self.layer = layer

    def get_attn_backend(self) -> type[_Backend]:
        return _Backend

    def get_kv_cache_spec(self, vllm_config: Any) -> FullAttentionSpec | SlidingWindowSpec:
        sizes = {
            "block_size": vllm_config.cache_config.block_size,
            "num_kv_heads": self.layer.kv_heads,
            "head_size": self.layer.head_dim,
            "dtype": vllm_config.model_config.dtype,
        }
        if self.layer.window:  # vLLM then frees the pages behind it
            return SlidingWindowSpec(**sizes, sliding_window=self.layer.window)
        return FullAttentionSpec(**sizes)


class ExactModel(nn.Module):
    """Implements vLLM's interface of a language model with a `Decoder`."""

    supports_mrope = True  # vLLM insists, where the config has a position for each axis of an image

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        spec: DecoderSpec = vllm_config.load_config.model_loader_extra_config["decoder"]
        device = torch.empty(0).device
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):  # vLLM has changed both defaults
            self.decoder = Decoder(spec, device)
        self._caches = {f"layers.{index}.attention": _CacheLayer(layer) for index, layer in enumerate(spec.layers)}
        vllm_config.compilation_config.static_forward_context.update(self._caches)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.decoder.lm.model.get_input_embeddings()(input_ids)

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: Any) -> tuple[Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    def forward(self, input_ids: Tensor, positions: Tensor, **_: Any) -> Tensor:
        if positions.dim() == 2:  # in text, the axes agree
            positions = positions[0]
        batches = get_forward_context().attn_metadata
        caches = None  # while vLLM measures the activations' memory
        if batches:
            caches = [LayerCache(own.layer, own.kv_cache, batches[name]) for name, own in self._caches.items()]
        return self.decoder(input_ids.long(), positions, caches)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)


class _NoLoader(BaseModelLoader):
    """Reads no file, since the first refit brings every weight."""

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        pass


ModelRegistry.register_model(ExactModel.__name__, ExactModel)
register_model_loader(NAME)(_NoLoader)
