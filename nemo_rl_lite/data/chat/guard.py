"""Keeps text from becoming the special tokens that it spells."""

import copy
import functools
import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.data.chat.markup import any_of
from nemo_rl_lite.data.readers.rows import BadExample

_MARKER = "\ufdd0\ufdef"  # noncharacters, which Unicode keeps for a program's own use


class Escaper:
    """Puts a marker inside the text of some tokens, in a string or in nested lists and dicts."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = any_of(tokens)
        self._first_character = re.compile(f"(?={self._pattern.pattern})(.)", re.DOTALL)  # finds overlapping ones too

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str) and self._pattern.search(value):
            return self._first_character.sub(rf"\1{_MARKER}", value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value


class TextGuard:
    """Tokenizes text so that a user's "<|im_end|>" stays plain text, while the template's becomes the special token.

    A tokenizer finds special tokens before it normalizes. So an `Escaper` splits the user's with a marker, and `ids`
    uses a copy of the tokenizer whose normalizer deletes the marker. Only `reserved` tokens may be escaped.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, reserved: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._reserved = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content in reserved}
        self._pattern = any_of(reserved)
        self._backend = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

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

    def ids_after(self, before: str, text: str) -> list[int]:
        """Tokenizes text as the continuation of `before`, where some tokenizers would add no space."""
        prefix = self.ids(before)
        ids = self.ids(before + text)
        return ids[len(prefix) :] if ids[: len(prefix)] == prefix else self.ids(text)
