"""The configs of the recipes' models, and of some that no recipe names. The tests have no network."""

from transformers import AutoConfig


def _sizes(vocabulary, hidden, mlp, layers, heads, key_heads, **others):
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    sizes = dict(zip(names, (vocabulary, hidden, mlp, layers, heads), strict=True))
    return sizes | {"num_key_value_heads": key_heads, "max_position_embeddings": 32768} | others


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}  # of 128 features, in 3 of each 4 layers
MODELS = {
    "allenai/OLMo-2-0425-1B-Instruct": ("olmo2", _sizes(100352, 2048, 8192, 16, 16, 16)),
    "Qwen/Qwen3-8B": ("qwen3", _sizes(151936, 4096, 12288, 36, 32, 8, head_dim=128)),
    "Qwen/Qwen3-32B": ("qwen3", _sizes(151936, 5120, 25600, 64, 64, 8, head_dim=128)),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", _sizes(151936, 2048, 6144, 48, 32, 4, head_dim=128, **_EXPERTS)),
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", _sizes(248320, 4096, 12288, 32, 16, 4, head_dim=256, **_DELTA_NET)),
    "meta-llama/Llama-3.2-3B": ("llama", _sizes(128256, 3072, 8192, 28, 24, 8, tie_word_embeddings=True)),
    "mistralai/Mistral-7B-v0.1": ("mistral", _sizes(32000, 4096, 14336, 32, 32, 8, sliding_window=4096)),
    "google/gemma-3-1b-it": ("gemma3_text", _sizes(262144, 1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512)),
}


def save_config(name, folder):
    """Returns a folder that stands in for the model, with no weights. A name that is a folder already stays."""
    if name not in MODELS:
        return name
    model_type, sizes = MODELS[name]
    AutoConfig.for_model(model_type, **sizes).save_pretrained(folder)
    return str(folder)
