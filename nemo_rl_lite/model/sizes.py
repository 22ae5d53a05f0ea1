"""Measures a model from its config alone: builds it on the meta device, and traces one forward pass there."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.towers import build_on_meta
from nemo_rl_lite.model.transforms import attention
from nemo_rl_lite.model.transforms.experts import find_experts, patch_experts
from nemo_rl_lite.model.transforms.fp8 import fp8_linears
from nemo_rl_lite.model.transforms.fuse import fuse_blocks
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.transforms.lora import choose_trained
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.ops.logprobs import LogitTransform
from nemo_rl_lite.parallel.vocabulary import vocabulary_obstacle
from nemo_rl_lite.utils.errors import InputError, summarize

_TRACED_TOKENS = 512
_GUESSED_WIDTHS = 24  # a layer's activations for a token, in hidden sizes; Llama 3's are 17
_META = torch.device("meta")


@dataclass(frozen=True)
class ModelSizes:
    """A model's sizes. Weights are counted in parameters. The root is all that lies outside the layers."""

    layer_weights: list[int]
    layer_experts: list[int]  # of each layer's weights, those of its fused experts
    root_weights: int
    split_root_weights: int  # those that tensor parallelism splits by vocabulary
    head_weights: int
    trained_in_layers: int
    trained_in_root: int
    fp8_weights: int
    vocabulary: int
    hidden: int
    cached_values: int  # that a sampler's KV cache holds for a token
    token_bytes: list[float]  # each layer's saved activations for a token, on one tensor-parallel rank
    trace_failure: str | None  # why `token_bytes` are only a guess

    @property
    def weights(self) -> int:
        return sum(self.layer_weights) + self.root_weights

    @property
    def trained(self) -> int:
        return self.trained_in_layers + self.trained_in_root


def meta_model(model_config: PreTrainedConfig) -> LogprobModel:
    """Builds the stock model on the meta device."""
    try:
        model = build_on_meta(model_config)
    except Exception as error:  # each architecture refuses its config in its own way
        raise InputError(f"policy.model_name: no model can be built from its config: {summarize(error)}") from None
    return LogprobModel(model, LogitTransform(), shares_prompts=True)


def _tensor_parallel_shard(model_config: PreTrainedConfig, ranks: int) -> PreTrainedConfig:
    """Returns the config of a model whose layers are one tensor-parallel rank's."""
    model_config = copy.deepcopy(model_config)
    if ranks > 1:
        text = model_config.get_text_config()
        text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if getattr(text, name, None):
                setattr(text, name, getattr(text, name) // ranks)
    return model_config


def _traceable_model(config: PolicyConfig, model_config: PreTrainedConfig) -> LogprobModel:
    """Builds a meta model with the transforms that change what is saved for backward."""
    lm = meta_model(_tensor_parallel_shard(model_config, config.dtensor_cfg.tensor_parallel_size))
    keep_gpu_kernels_to_gpus(lm)
    patch_norms(lm)
    attention.set_attention(lm.model, attention.IMPLEMENTATION)
    patch_experts(lm.model)
    choose_trained(lm, config, 0, _META)
    fuse_blocks(lm)
    for weight in lm.parameters():
        weight.data = weight.data.to(DTYPES[config.precision].compute)
    return lm


def _activation_bytes(config: PolicyConfig, model_config: PreTrainedConfig) -> list[float]:
    """Returns, for each layer, the bytes that autograd saves for a token."""
    lm = _traceable_model(config, model_config)
    layers = find_layers(lm)
    in_fp8 = {lm.model.get_submodule(name) for name in fp8_linears(lm)} if config.fp8_cfg.enabled else set()
    saved_bytes = dict.fromkeys(layers, 0)
    running: list[nn.Module] = []  # a layer, and perhaps an FP8 linear in it
    # A storage counts once as it is and once in FP8. Weights do not count.
    seen = {(weight.untyped_storage(), is_fp8) for weight in lm.parameters() for is_fp8 in (False, True)}

    def count(tensor: Tensor) -> None:
        if not running:
            return
        storage = tensor.untyped_storage()
        is_fp8 = running[-1] in in_fp8
        if (storage, is_fp8) not in seen:
            seen.add((storage, is_fp8))
            saved_bytes[running[0]] += tensor.numel() if is_fp8 else storage.nbytes()

    def enter(module: nn.Module, *_: Any) -> None:
        running.append(module)

    def leave(*_: Any) -> None:
        running.pop()

    for module in (*layers, *in_fp8):
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)
    ids = torch.arange(_TRACED_TOKENS, device=_META)
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)),
        attention.attending_within((Segment(_TRACED_TOKENS, None),)),
    ):
        lm.head_input(ids, position_ids=ids[None])
    return [size / _TRACED_TOKENS for size in saved_bytes.values()]


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)


def cached_values(model_config: PreTrainedConfig, lm: LogprobModel) -> int:
    """Returns how many values a sampler's KV cache holds for a token, if every layer has plain attention."""
    hidden = lm.model.get_input_embeddings().weight.shape[1]
    sizes = {key: value for key, value in model_config.get_text_config().to_dict().items() if isinstance(value, int)}
    heads = sizes.get("num_attention_heads") or 1
    key_width = sizes.get("num_key_value_heads", heads) * sizes.get("head_dim", hidden // heads)
    return 2 * len(find_layers(lm)) * key_width


def measure_model(config: PolicyConfig, model_config: PreTrainedConfig) -> ModelSizes:
    """Counts a model's weights and activations, as this config would train it."""
    lm = meta_model(model_config)
    choose_trained(lm, config, 0, _META)
    layers = find_layers(lm)
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    in_root = set(lm.parameters()) - in_layers
    head = lm.model.get_output_embeddings() or lm.model.get_input_embeddings()
    vocabulary, hidden = head.weight.shape
    try:
        token_bytes = _activation_bytes(config, model_config)
        failure = None
    except Exception as error:  # a forward pass that reads its tensors' values can fail in any way on meta
        token_bytes = [_GUESSED_WIDTHS * hidden * DTYPES[config.precision].compute.itemsize] * len(layers)
        failure = summarize(error)
    in_fp8 = fp8_linears(lm) if config.fp8_cfg.enabled else []
    tp_size = config.dtensor_cfg.tensor_parallel_size
    is_split = tp_size > 1 and not vocabulary_obstacle(lm.model, tp_size)
    return ModelSizes(
        layer_weights=[_count(layer.parameters()) for layer in layers],
        layer_experts=[_count(w for own in find_experts(layer).values() for w in own.parameters()) for layer in layers],
        root_weights=_count(in_root),
        split_root_weights=_count({head.weight, lm.model.get_input_embeddings().weight}) if is_split else 0,
        head_weights=head.weight.numel(),
        trained_in_layers=_count(weight for weight in in_layers if weight.requires_grad),
        trained_in_root=_count(weight for weight in in_root if weight.requires_grad),
        fp8_weights=_count(lm.model.get_submodule(name).weight for name in in_fp8),
        vocabulary=vocabulary,
        hidden=hidden,
        cached_values=cached_values(model_config, lm),
        token_bytes=token_bytes,
        trace_failure=failure,
    )
