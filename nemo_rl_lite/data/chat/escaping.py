"""Decides which tokens each kind of text may spell, as `data.special_tokens` says."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.config.data import SpecialTokens
from nemo_rl_lite.data import notes
from nemo_rl_lite.data.chat.guard import Escaper
from nemo_rl_lite.data.chat.markup import Markup, any_of
from nemo_rl_lite.data.chat.messages import REASONING_FIELDS, Message
from nemo_rl_lite.data.chat.reasoning import ReasoningTags


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


class Escaping:
    """Escapes messages.

    With `auto`, no text can open or close a turn. An assistant's may spell any other token, and others' no special one.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        markup: Markup,
        tags: ReasoningTags | None,
        mode: SpecialTokens,
        noted: list[str],
    ) -> None:
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        pattern = any_of(token.content for token in added if token.content.strip())
        reasoning = set(pattern.findall(tags.opening + tags.closing)) if tags else set()
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token} & special
        framing = (markup.framing - reasoning) | named

        self.reserved = special | markup.framing | markup.calling | reasoning
        by_mode = {"auto": (framing, framing | special), "text": (self.reserved, self.reserved), "parse": ((), ())}
        in_replies, elsewhere = by_mode[mode]
        self._in_replies = Escaper(in_replies)
        self._elsewhere = Escaper(elsewhere)
        self._any_reserved = any_of(self.reserved)
        self._noted = noted

    def _escaped(self, value: Any, escaper: Escaper) -> Any:
        if isinstance(value, str) and not self._any_reserved.search(value):  # as nearly all text
            return value
        escaped = escaper(value)
        if escaped != value:
            self._noted.append(notes.SPECIAL_AS_TEXT)
        if any(self._any_reserved.search(text) for text in _strings(escaped)):
            self._noted.append(notes.TOKENS_KEPT)
        return escaped

    def other(self, value: Any) -> Any:
        """Escapes anything but an assistant's own words."""
        return self._escaped(value, self._elsewhere)

    def reply(self, text: str) -> str:
        return self._escaped(text, self._in_replies)

    def message(self, message: Message) -> Message:
        own_words = ("content", *REASONING_FIELDS) if message["role"] == "assistant" else ()
        return {key: self.reply(value) if key in own_words else self.other(value) for key, value in message.items()}
