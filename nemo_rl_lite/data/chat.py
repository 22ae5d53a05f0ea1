"""Turns a pair into tokens: the prompt as the model sees it at inference, and all that follows it as the reply."""

import os
import re
from pathlib import Path

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from nemo_rl_lite.batch import Group
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.data.files import BadRow
from nemo_rl_lite.data.pairs import Message, Pair
from nemo_rl_lite.errors import InputError, summarize
from nemo_rl_lite.textfile import read_text

_MARK = "\ue000reply\ue000"  # private-use characters, which no template treats specially


def load_tokenizer(config: PolicyConfig) -> PreTrainedTokenizerBase:
    key = "policy.tokenizer.name" if config.tokenizer.name else "policy.model_name"
    name = config.tokenizer.name or config.model_name
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{key}: no tokenizer can be loaded from {name!r}: {summarize(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one where files are missing
        raise InputError(f"{key}: {name!r} holds no tokenizer; policy.tokenizer.name names one")
    if template := config.tokenizer.chat_template:
        is_jinja = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_jinja else read_text(Path(template).expanduser())
    return tokenizer


class ChatEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, object]) -> None:
        self._tokenizer, self._template_kwargs = tokenizer, template_kwargs
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special_ids = set(special)
        self._special_text = re.compile("|".join(map(re.escape, special.values())) or "(?!)")
        self.appended_eos = 0

    def encode(self, pair: Pair) -> Group:
        texts = {"prompt": [m["content"] for m in pair.prompt], "chosen": [pair.chosen], "rejected": [pair.rejected]}
        for field, contents in texts.items():
            if found := next(filter(None, map(self._special_text.search, contents)), None):
                raise BadRow(f"field {field!r}: holds the special token {found[0]}, which could forge a turn")
        prompt = self._render(pair.prompt, add_generation_prompt=True)
        if not (prompt_ids := self._ids(prompt)):
            raise BadRow("field 'prompt': has no tokens, so nothing predicts the reply's first")
        replies = [self._reply_text(pair.prompt, prompt, reply) for reply in (pair.chosen, pair.rejected)]
        return Group(prompt_ids, [self._terminated(self._reply_ids(prompt, prompt_ids, reply)) for reply in replies])

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self._ids(self._render(messages, add_generation_prompt=True))

    def ids_between_replies(self, messages: list[Message], added: list[Message]) -> list[int]:
        """What follows the text of a reply to `messages`: its closing, `added`, and the next reply's opening."""
        turns = [*messages, {"role": "assistant", "content": _MARK}, *added]
        return self._ids(self._render(turns, add_generation_prompt=True).rpartition(_MARK)[2])

    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: EOS, and the one that the template closes a turn with."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        closing = [t for t in self._ids(self._render(turns).rpartition(_MARK)[2]) if t in self._special_ids]
        return sorted({*closing[:1], self._tokenizer.eos_token_id} - {None})

    def _ids(self, text: str) -> list[int]:
        # A template writes its own BOS.
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if not self._tokenizer.chat_template:
            if [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
                raise BadRow("field 'prompt': several turns need a chat template; set policy.tokenizer.chat_template")
            adds_bos = self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id
            return (self._tokenizer.bos_token if adds_bos else "") + "".join(m["content"] for m in messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **self._template_kwargs
            )
        except (TemplateSyntaxError, TypeError) as error:
            raise InputError(f"policy.tokenizer: the chat template cannot be used: {summarize(error)}") from None
        except TemplateError as error:
            raise BadRow(f"field 'prompt': the chat template refuses it: {summarize(error)}") from None

    def _reply_text(self, messages: list[Message], prompt: str, reply: str) -> str:
        whole = self._render([*messages, {"role": "assistant", "content": reply}])
        if len(whole) > len(prompt) and whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes a finished conversation differently from an open one. Keep the open one, as at inference,
        # and take from the finished one only what closes the turn.
        before, mark, closing = self._render([*messages, {"role": "assistant", "content": _MARK}]).rpartition(_MARK)
        if not mark:
            raise InputError("policy.tokenizer: the chat template leaves the assistant's reply out")
        already_opened = prompt[len(os.path.commonprefix([prompt, before])) :]  # noqa: RUF071 - such as "<think>\n"
        return reply.removeprefix(already_opened) + closing

    def _reply_ids(self, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
        whole = self._ids(prompt + reply)
        if whole[: len(prompt_ids)] == prompt_ids:
            return whole[len(prompt_ids) :]
        # A token spans the boundary. Tokenize the reply apart; some tokenizers would then put a space before it, which
        # something in front prevents.
        for front in ("", "\n", "0", self._tokenizer.eos_token or ""):
            ids = self._ids(front + reply)[len(self._ids(front)) :]
            if self._tokenizer.decode(prompt_ids + ids) == self._tokenizer.decode(whole):
                return ids
        raise BadRow("field 'prompt': this tokenizer cannot part its end from the reply's start")

    def _terminated(self, ids: list[int]) -> list[int]:
        """Unless a terminator is scored, the model never learns to stop."""
        if self._special_ids.intersection(ids) - {self._tokenizer.unk_token_id} or self._tokenizer.eos_token_id in ids:
            return ids
        if self._tokenizer.eos_token_id is None:
            raise InputError("policy.tokenizer: has no EOS token, and the chat template ends no reply with its own")
        self.appended_eos += 1
        return [*ids, self._tokenizer.eos_token_id]
