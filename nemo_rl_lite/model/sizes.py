"""A model's sizes, from its config alone: it is built on the meta device, and one forward pass is traced there."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.layers import find_layers
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.transforms import attention
from nemo_rl_lite.model.transforms.fp8 import fp8_linears
from nemo_rl_lite.model.transforms.fuse import fuse_blocks
from nemo_rl_lite.model.transforms.hybrid import keep_gpu_kernels_to_gpus
from nemo_rl_lite.model.transforms.lora import add_adapters
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.ops.logprobs import LogitTransform
from nemo_rl_lite.utils.errors import InputError, summarize

_TRACED_TOKENS = 512
_GUESSED_WIDTHS = 24  # values that a layer keeps for a token, in hidden sizes; Llama 3's keep 17
_META = torch.device("meta")


@dataclass(frozen=True)
class ModelSizes:
    """Weights are counted in parameters. The root is all that lies outside the layers."""

    layer_weights: list[int]
    root_weights: int
    head_weights: int
    trained_in_layers: int
    trained_in_root: int
    fp8_weights: int
    vocabulary: int
    hidden: int
    cached_values: int  # that a sampler's KV cache holds for a token
    token_bytes: list[float]  # that each layer keeps for backward, on one tensor-parallel rank
    trace_failure: str | None  # why `token_bytes` are only a guess

    @property
    def weights(self) -> int:
        return sum(self.layer_weights) + self.root_weights

    @property
    def trained(self) -> int:
        return self.trained_in_layers + self.trained_in_root


def meta_model(model_config: PreTrainedConfig) -> LogprobModel:
    model_config = copy.deepcopy(model_config)
    try:
        with _META:
            model = AutoModelForCausalLM.from_config(model_config, dtype=torch.float32, attn_implementation="eager")
    except Exception as error:  # each architecture refuses its config in its own way
        raise InputError(f"policy.model_name: its config makes no model: {summarize(error)}") from None
    return LogprobModel(model, LogitTransform(), shares_prompts=True)


def _share_of_layers(model_config: PreTrainedConfig, ranks: int) -> PreTrainedConfig:
    """The config of a model whose layers are one tensor-parallel rank's."""
    model_config = copy.deepcopy(model_config)
    if ranks > 1:
        text = model_config.get_text_config()
        text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if getattr(text, name, None):
                setattr(text, name, getattr(text, name) // ranks)
    return model_config


def _trace(config: PolicyConfig, model_config: PreTrainedConfig) -> list[float]:
    """Adds up, for each layer, the tensors that autograd saves."""
    lm = meta_model(_share_of_layers(model_config, config.dtensor_cfg.tensor_parallel_size))
    keep_gpu_kernels_to_gpus(lm)
    patch_norms(lm)
    lm.model.set_attn_implementation(attention.IMPLEMENTATION)
    add_adapters(lm, config, 0, _META)
    fuse_blocks(lm)
    for weight in lm.parameters():
        weight.data = weight.data.to(DTYPES[config.precision].compute)

    layers = find_layers(lm)
    casting = {lm.model.get_submodule(name) for name in fp8_linears(lm)} if config.fp8_cfg.enabled else set()
    kept = dict.fromkeys(layers, 0)
    inside: list[nn.Module] = []  # the layer that is running, and perhaps an FP8 linear in it
    seen = {(weight.untyped_storage(), is_cast) for weight in lm.parameters() for is_cast in (False, True)}

    def count(tensor: Tensor) -> None:
        is_cast = bool(inside) and inside[-1] in casting
        if inside and (tensor.untyped_storage(), is_cast) not in seen:
            seen.add((tensor.untyped_storage(), is_cast))
            kept[inside[0]] += tensor.numel() if is_cast else tensor.untyped_storage().nbytes()

    def leave(*_: Any) -> None:
        inside.pop()

    with ExitStack() as context:
        for module in (*layers, *casting):
            module.register_forward_pre_hook(lambda module, _: inside.append(module))
            module.register_forward_hook(leave)
        context.enter_context(torch.enable_grad())
        context.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)))
        context.enter_context(attention.attending_within((Segment(_TRACED_TOKENS, None),)))
        ids = torch.arange(_TRACED_TOKENS, device=_META)
        lm.head_input(ids, position_ids=ids[None])
    return [size / _TRACED_TOKENS for size in kept.values()]


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)


def _key_width(model_config: PreTrainedConfig, hidden: int) -> int:
    sizes = {key: value for key, value in model_config.get_text_config().to_dict().items() if isinstance(value, int)}
    heads = sizes.get("num_attention_heads") or 1
    return sizes.get("num_key_value_heads", heads) * sizes.get("head_dim", hidden // heads)


def measure_model(config: PolicyConfig, model_config: PreTrainedConfig) -> ModelSizes:
    lm = meta_model(model_config)
    add_adapters(lm, config, 0, _META)
    layers = find_layers(lm)
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    in_root = set(lm.parameters()) - in_layers
    head = lm.model.get_output_embeddings() or lm.model.get_input_embeddings()
    vocabulary, hidden = head.weight.shape
    try:
        token_bytes, failure = _trace(config, model_config), None
    except Exception as error:  # a forward pass that reads its tensors' values can fail in any way there
        token_bytes = [_GUESSED_WIDTHS * hidden * DTYPES[config.precision].compute.itemsize] * len(layers)
        failure = summarize(error)
    in_fp8 = fp8_linears(lm) if config.fp8_cfg.enabled else []
    return ModelSizes(
        layer_weights=[_count(layer.parameters()) for layer in layers],
        root_weights=_count(in_root),
        head_weights=head.weight.numel(),
        trained_in_layers=_count(weight for weight in in_layers if weight.requires_grad),
        trained_in_root=_count(weight for weight in in_root if weight.requires_grad),
        fp8_weights=_count(lm.model.get_submodule(name).weight for name in in_fp8),
        vocabulary=vocabulary,
        hidden=hidden,
        cached_values=2 * len(layers) * _key_width(model_config, hidden),
        token_bytes=token_bytes,
        trace_failure=failure,
    )
