"""The chat templates of the installed TRL, each on a small tokenizer that has its family's control tokens."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken

from tests.support.tiny import tiny_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
VISION_ONLY = ("idefics2", "idefics3", "llava_next", "smolvlm")  # they take no plain text as a turn's content
NAMES = sorted(
    path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training") and path.stem not in VISION_ONLY
)

_CONTROL = re.compile(
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?(?:assistant|user)>"
)
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|tool_result|arg_key|arg_value|function_calls)>")
_ROLE_TOKENS = {"phi": ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]}  # built from the role's name
_EOS = {
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "gptoss": "<|return|>",
    "llama": "<|eot_id|>",
    "mistral": "</s>",
    "qwen": "<|im_end|>",
    "nemotron": "<|im_end|>",
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def _of_family(table, name, default):
    return next((value for family, value in table.items() if name.startswith(family)), default)


@functools.cache
def family_tokenizer(name, special_tags=False):
    """`<think>` and `<tool_call>` are special in some real tokenizers, and plain added tokens in others."""
    source = source_of(name)
    tokenizer = tiny_tokenizer(source)
    eos = _of_family(_EOS, name, "<|endoftext|>")
    control = {*_CONTROL.findall(source), *_of_family(_ROLE_TOKENS, name, []), eos}
    tags = set(_TAGS.findall(source))
    if tags & {"<think>", "</think>"}:
        tags |= {"<think>", "</think>"}
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in sorted(control)], True)
    tokenizer.add_tokens(
        [AddedToken(text, special=special_tags, normalized=False) for text in sorted(tags)], special_tags
    )
    tokenizer.eos_token = eos
    return tokenizer
