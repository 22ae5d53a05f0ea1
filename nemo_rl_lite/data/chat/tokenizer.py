"""Loads a tokenizer with the run's chat template, and keeps users' text from becoming its special tokens."""

import copy
import functools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.text_files import read_text

_TEMPLATES = {
    "plain": (
        "{% for m in messages %}{{ '\\n\\n' if not loop.first }}{{ m.role | capitalize }}: {{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '\\n\\nAssistant:' if add_generation_prompt }}"
    ),
    "passthrough": "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}",
}
_BREAK = "\ufdd0\ufdef"  # noncharacters, which Unicode keeps for a program's own use


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> str:
    """The BOS token's text if the tokenizer puts one before a text, or else nothing."""
    return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""


def load_tokenizer(config: PolicyConfig) -> PreTrainedTokenizerBase:
    key = "policy.tokenizer.name" if config.tokenizer.name else "policy.model_name"
    name = config.tokenizer.name or config.model_name
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{key}: no tokenizer can be loaded from {name!r}: {summarize(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one where files are missing
        raise InputError(f"{key}: {name!r} holds no tokenizer; policy.tokenizer.name names one")
    return with_template(tokenizer, config.tokenizer.chat_template)


def with_template(tokenizer: PreTrainedTokenizerBase, template: str | None) -> PreTrainedTokenizerBase:
    if not (template or tokenizer.chat_template):
        say('Template: "User: ... Assistant: ...", as the tokenizer has none; policy.tokenizer.chat_template sets one')
        template = "plain"
    if template in _TEMPLATES:
        tokenizer.chat_template = ("{{ bos_token }}" if leading_bos(tokenizer) else "") + _TEMPLATES[template]
    elif template:
        is_jinja = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_jinja else read_text(Path(template).expanduser())
    return tokenizer


class TextGuard:
    """Tokenizes text in which a user's "<|im_end|>" stays letters while the template's is the token.

    A tokenizer finds special tokens before it normalizes. So `escape` breaks the user's with a mark, and a copy of
    the tokenizer that deletes the mark as it normalizes never sees them whole.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: Collection[int]) -> None:
        self._tokenizer, self._reserved = tokenizer, set(reserved)
        added = tokenizer.added_tokens_decoder
        self._texts = sorted((added[index].content for index in reserved), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._texts)) or "(?!)")
        self._inside = re.compile(f"(?={self._pattern.pattern})(.)", re.DOTALL)  # also those that overlap
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

    def escape(self, value: Any) -> Any:
        """Every text in nested lists and objects."""
        if isinstance(value, str):
            return self._inside.sub(rf"\1{_BREAK}", value) if self._pattern.search(value) else value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    @functools.cached_property
    def _unbreaking(self) -> Tokenizer:
        if self._backend is None:
            raise BadExample("holds a special token's text, which this kind of tokenizer cannot keep as text")
        definition = json.loads(self._backend.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}, definition["normalizer"]]
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in definition["added_tokens"]:
            token["normalized"] &= token["id"] not in self._reserved
        return Tokenizer.from_str(json.dumps(definition))

    def ids(self, text: str) -> list[int]:
        """With no BOS or EOS of the tokenizer's own, since a template writes those."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadExample("holds half of a UTF-16 surrogate pair, which is not text") from None
        if _BREAK not in text:
            if self._backend:
                return self._backend.encode(text, add_special_tokens=False).ids
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids = self._unbreaking.encode(text, add_special_tokens=False).ids
        if sum(index in self._reserved for index in ids) > len(self._pattern.findall(text)):
            raise BadExample("holds a special token's text, which this tokenizer has no other way to spell")
        return ids
