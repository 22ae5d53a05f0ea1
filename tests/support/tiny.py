"""Tiny random models, and real tokenizers trained on a few lines."""

import functools
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from nemo_rl_lite.batch import Group

VOCABULARY = 384
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = "system\nuser\nassistant\n\n\n What is 12 + 7? The answer is 19. Maybe, who knows. Hello there, I guess\n\n"

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # large enough for attention to matter
    "attention_dropout": 0.5,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 20}),  # wider than the start-up probe, so only the mask can tell
    "gemma2": ("gemma2", {**_ALTERNATING, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _ALTERNATING),
    "gpt2": ("gpt2", {"n_positions": 96, "resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5}),
    "mixtral": ("mixtral", {**_EXPERTS, "output_router_logits": True, "router_jitter_noise": 0.3}),
    "phimoe": ("phimoe", _EXPERTS),  # its router is a subclass of Linear that returns a tuple
    "bamba": ("bamba", _MAMBA),
    "olmo2": ("olmo2", {}),
    "granite": ("granite", {"logits_scaling": 4.0}),
    "phi": ("phi", {}),  # a bias in the head
    "gpt_oss": ("gpt_oss", {**_ALTERNATING, **_EXPERTS}),
    "bloom": ("bloom", {}),
    "longrope": ("phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 24}),
    "modernbert": ("modernbert-decoder", {}),  # more layers between the trunk and the head
    "recurrent_gemma": ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32}),  # keeps activations on modules
    "bert": ("bert", {}),
}


# vLLM's CPU attention takes no narrower head. With one key head, tensor-parallel ranks must share it.
_WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
_OTHERS = {"deep llama": ("llama", _WIDE | {"num_hidden_layers": 24})}
_OTHERS["xglm"] = ("xglm", {"attention_heads": 4, "ffn_dim": 48})  # adds an fp32 buffer to its embeddings
_OTHERS["falcon"] = ("falcon", {"head_dim": None})  # its linears are a subclass
_OTHERS["falcon mamba"] = ("falcon_mamba", {})  # multiplies by a weight itself, from the left
_OTHERS["gemma4"] = ("gemma4_text", {"vocab_size_per_layer_input": VOCABULARY, "global_head_dim": 16})  # sizes by layer
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_OTHERS["qwen3.5"] = ("qwen3_5_text", _DELTA | {"layer_types": ["linear_attention", "full_attention"]})
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_OTHERS["qwen3 moe"] = ("qwen3_moe", _ROUTED | {"norm_topk_prob": True})
_OTHERS["qwen3.5 moe"] = ("qwen3_5_moe_text", _OTHERS["qwen3.5"][1] | _ROUTED | {"shared_expert_intermediate_size": 16})
_OTHERS["falcon h1"] = ("falcon_h1", _MAMBA | {"mamba_d_ssm": 64})  # an fp32 buffer scales its projections
_OTHERS["jamba"] = ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1})  # Mamba 1
_OTHERS["qwen3 next"] = ("qwen3_next", _OTHERS["qwen3.5 moe"][1])
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
_NEMOTRON |= {"layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention"]}
_OTHERS["nemotron h"] = ("nemotron_h", _NEMOTRON | {"num_hidden_layers": None})
_OTHERS["wide qwen3 moe"] = ("qwen3_moe", _OTHERS["qwen3 moe"][1] | _WIDE | {"moe_intermediate_size": 32})
_OTHERS["untied llama"] = ("llama", {"tie_word_embeddings": False})
_OTHERS["biased llama"] = ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 50})
_OTHERS["phi3"] = ("phi3", {})  # its SiLU is not part of a SwiGLU that we fuse
_OTHERS["wordy llama"] = ("llama", {"vocab_size": 20_000})
_OTHERS["gelu llama"] = ("llama", {"hidden_act": "gelu"})
_OTHERS |= {
    f"wide {name}": (FAMILIES[name][0], FAMILIES[name][1] | _WIDE) for name in ("llama", "qwen2", "gpt2", "mixtral")
}


@functools.cache
def _trained_backend(metaspace):
    backend = Tokenizer(models.BPE())
    if metaspace:  # like SentencePiece: a space is put before the text
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [chr(c) for c in range(10, 127)]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    specials = ["<s>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet)
    backend.train_from_iterator([_TEXT], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def tiny_tokenizer(template=CHATML, metaspace=False):
    """It adds a BOS of its own, and its pad is its EOS."""
    tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    backend = Tokenizer.from_str(_trained_backend(metaspace))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def save_tiny_model(family, folder):
    model_type, extras = (FAMILIES | _OTHERS)[family]
    torch.manual_seed(0)
    settings = {key: value for key, value in (_SMALL | extras).items() if value is not None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start at 1 and biases at 0, where mistakes would not show
                parameter += 0.2 * torch.randn_like(parameter)
    # Samplers must ignore all of this.
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=9.0)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def random_pairs(count, seed=0):
    rng = random.Random(seed)

    def tokens(most):
        return [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(1, most))]

    shortest = Group([5], [[6], [7, 8]])
    return [shortest, *(Group(tokens(30), [tokens(20), tokens(20)]) for _ in range(count - 1))]


def nested_pairs():
    """Prompts with prefixes within prefixes. Some segments are shorter than a convolution, and some span chunks."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, VOCABULARY) for _ in range(count)]

    system = tokens(70)
    task = system + tokens(9)
    prompts = [task + tokens(1), task + tokens(2), task, system + tokens(130), tokens(1), tokens(2)]
    replies = [(2, 66), (1, 5), (3, 20), (12, 9), (4, 2), (65, 3)]
    return [Group(prompt, [tokens(a), tokens(b)]) for prompt, (a, b) in zip(prompts, replies, strict=True)]
