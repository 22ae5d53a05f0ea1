"""Knows, from a model's config, what vLLM's kernels need of it. vLLM itself would fail late, and obscurely."""

from transformers import PreTrainedConfig

_CPU_DELTA_HEAD_SIZES = (64, 128)
_CPU_EXPERT_ALIGNMENT = 32


def needs_bfloat16(model: PreTrainedConfig) -> bool:
    """Tells whether the model has Gated DeltaNet layers, as Qwen3.5 has. vLLM's kernels for them take no float32."""
    text = model.get_text_config()
    return hasattr(text, "linear_key_head_dim") and "linear_attention" in text.layer_types


def model_obstacle(model: PreTrainedConfig, precision: str, on_cpus: bool) -> str | None:
    """Returns why vLLM cannot run the model in this precision, or None."""
    text = model.get_text_config()
    width = getattr(text, "moe_intermediate_size", None)
    if on_cpus and isinstance(width, int) and width % _CPU_EXPERT_ALIGNMENT:
        return f"on a CPU, vLLM pads experts of width {width}, which is no multiple of 32, and then cannot reload them"
    if not needs_bfloat16(model):
        return None
    sizes = (text.linear_key_head_dim, text.linear_value_head_dim)
    if on_cpus and (sizes[0] != sizes[1] or sizes[0] not in _CPU_DELTA_HEAD_SIZES):
        return f"vLLM's Gated DeltaNet on a CPU needs key and value heads both of 64 or 128, and these are {sizes}"
    if precision == "float32":
        return "vLLM's Gated DeltaNet takes no float32; it needs policy.generation.vllm_cfg.precision=bfloat16"
    return None
