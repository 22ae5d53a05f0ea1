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
_MARKER = "\ufdd0\ufdef"  # noncharacters, which Unicode keeps for a program's own use


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the BOS token's text if the tokenizer starts each text with it, and else the empty string."""
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds_bos else ""


def load_tokenizer(config: PolicyConfig) -> PreTrainedTokenizerBase:
    key = "policy.tokenizer.name" if config.tokenizer.name else "policy.model_name"
    name = config.tokenizer.name or config.model_name
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=config.tokenizer_revision, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{key}: no tokenizer can be loaded from {name!r}: {summarize(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one where files are missing
        raise InputError(f"{key}: {name!r} holds no tokenizer; policy.tokenizer.name names one")
    return with_template(tokenizer, config.tokenizer.chat_template)


def with_template(tokenizer: PreTrainedTokenizerBase, template: str | None) -> PreTrainedTokenizerBase:
    """Sets the tokenizer's chat template from a built-in name, Jinja text or a file's path. None keeps its own."""
    if not (template or tokenizer.chat_template):
        say('Template: "User: ... Assistant: ...", as the tokenizer has none; policy.tokenizer.chat_template sets one')
        template = "plain"
    if template in _TEMPLATES:
        bos = "{{ bos_token }}" if leading_bos(tokenizer) else ""
        tokenizer.chat_template = bos + _TEMPLATES[template]
    elif template:
        is_jinja = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_jinja else read_text(Path(template).expanduser())
    return tokenizer


class TextGuard:
    """Tokenizes text so that a user's "<|im_end|>" stays plain text, while the template's becomes the special token.

    A tokenizer finds special tokens before it normalizes. So `escape` splits the user's with a marker, and `ids` uses a
    copy of the tokenizer whose normalizer deletes the marker. Users' text never becomes one of the `reserved` ids.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._reserved = set(reserved)
        added = tokenizer.added_tokens_decoder
        longest_first = sorted((added[index].content for index in reserved), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # (?!) matches nothing
        self._first_character = re.compile(f"(?={self._pattern.pattern})(.)", re.DOTALL)  # finds overlapping ones too
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

    def escape(self, value: Any) -> Any:
        """Puts the marker inside each reserved token's text, in a string or in nested lists and dicts."""
        if isinstance(value, str) and self._pattern.search(value):
            return self._first_character.sub(rf"\1{_MARKER}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    @functools.cached_property
    def _unescaping_backend(self) -> Tokenizer:
        """A copy of the tokenizer that deletes the marker after it has looked for reserved tokens."""
        if self._backend is None:
            raise BadExample("holds a special token's text, which this kind of tokenizer cannot keep as text")
        definition = json.loads(self._backend.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _MARKER}, "content": ""}]
        if definition["normalizer"]:
            steps.append(definition["normalizer"])
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:
            if token["id"] in self._reserved:
                token["normalized"] = False  # or it would be matched once the marker is gone
        return Tokenizer.from_str(json.dumps(definition))

    def ids(self, text: str) -> list[int]:
        """Tokenizes escaped text. No BOS or EOS is added, since the template writes those."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadExample("holds half of a UTF-16 surrogate pair, which is not text") from None
        if _MARKER not in text:
            if self._backend:
                return self._backend.encode(text, add_special_tokens=False).ids
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids = self._unescaping_backend.encode(text, add_special_tokens=False).ids
        reserved_in_ids = sum(token in self._reserved for token in ids)
        reserved_in_text = len(self._pattern.findall(text))
        if reserved_in_ids > reserved_in_text:
            raise BadExample("holds a special token's text, which this tokenizer has no other way to spell")
        return ids
