"""Turns a turn into tokens: the context as the model sees it at inference, and all that follows it as the reply."""

import functools
import json
import os
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.chat.tokenizer import TextGuard, leading_bos
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError, summarize

Tools = list[dict[str, Any]] | None

_MARK = "zq0mark0qz"  # plain letters, which pass through a template's filters unchanged
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_MARKED_REPLY = {"role": "assistant", "content": _MARK}


def _call(name: str) -> Message:
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


_TOOL = {
    "type": "function",
    "function": {"name": _MARK, "description": "c", "parameters": {"type": "object", "properties": {}}},
}
# Many templates pass over what they do not know. Each of these has the mark only in that part.
_PROBES: dict[str, tuple[list[Message], Tools]] = {
    "system": ([{"role": "system", "content": _MARK}, _USER], None),
    "tool": ([_USER, _call("f"), {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": _MARK}], None),
    "tools": ([_USER], [_TOOL]),
    "tool_calls": ([_USER, _call(_MARK)], None),
    "reasoning_content": ([_USER, _REPLY | {"reasoning_content": _MARK}], None),
    "thinking": ([_USER, _REPLY | {"thinking": _MARK}], None),
}


class ChatEncoder:
    """The tokenizer must have a chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, object]) -> None:
        self.tokenizer, self._template_kwargs = tokenizer, template_kwargs
        self._bos, self._eos = leading_bos(tokenizer), tokenizer.eos_token_id
        self._left_out = {name for name, probe in _PROBES.items() if _MARK not in (self._probe(*probe) or _MARK)}
        # Some tokenizers do not mark their roles' tokens as special.
        self._frame = self._probe([_USER, _REPLY, _USER], None) or ""
        added = tokenizer.added_tokens_decoder.items()
        reserved = {
            i for i, token in added if token.special or (token.content.strip() and token.content in self._frame)
        }
        self._guard = TextGuard(tokenizer, reserved)
        self._terminators = ({i for i, token in added if token.special} - {tokenizer.unk_token_id}) | {self._eos}
        self.appended_eos = 0

    def fingerprint(self) -> str:
        """Text that differs whenever the tokens would. A rendering is in it, since a template may write the date."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        parts = vocabulary, self.tokenizer.special_tokens_map, self.tokenizer.chat_template, self._template_kwargs
        return json.dumps([*parts, self._frame, self._bos], default=str, sort_keys=True)

    def holds_special_text(self, value: Any) -> bool:
        return self._guard.escape(value) != value

    def prompt_ids(self, context: list[Message], tools: Tools = None) -> list[int]:
        return self._prompt(self._checked(context, tools), self._guard.escape(tools))[1]

    def encode(
        self, context: list[Message], replies: Sequence[Message], tools: Tools = None
    ) -> tuple[list[int], list[list[int]]]:
        """The prompt's ids, and each reply's with its terminator."""
        turns, tools = self._checked([*context, *replies], tools), self._guard.escape(tools)
        context, replies = turns[: len(context)], turns[len(context) :]
        prompt, ids = self._prompt(context, tools)
        return ids, [self._reply_ids(prompt, ids, self._reply_text(context, prompt, reply, tools)) for reply in replies]

    def encode_text(self, context: str, replies: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """Likewise with no template. With no context and no BOS, the prompt is empty."""
        prompt = self._bos + self._guard.escape(context)
        ids, ending = self._guard.ids(prompt), self.tokenizer.eos_token or ""
        return ids, [self._reply_ids(prompt, ids, self._guard.escape(reply) + ending) for reply in replies]

    def ids_between_replies(self, context: list[Message], added: list[Message], tools: Tools = None) -> list[int]:
        """What follows the text of a reply to `context`: its closing, `added`, and the next reply's opening."""
        turns = self._checked([*context, _MARKED_REPLY, *added], tools)
        text = self._render(turns, self._guard.escape(tools), add_generation_prompt=True)
        earlier = json.dumps([context, tools]).count(_MARK)
        text = text.split(_MARK, earlier + 1)[-1]
        # With something in front, or some tokenizers would put a space there.
        whole, front = self._guard.ids("0" + text), self._guard.ids("0")
        return whole[len(front) :] if whole[: len(front)] == front else self._guard.ids(text)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: EOS, and the one that the template closes a turn with."""
        closing = (self._probe([_USER, _MARKED_REPLY], None) or "").rpartition(_MARK)[2]
        closers = [token for token in self._guard.ids(closing) if token in self._terminators]
        return sorted({*closers[:1], self._eos} - {None})

    def reply_text(self, ids: list[int]) -> str:
        """Sampled ids as text, less their terminator. Other special tokens stay, as a tool call may use them."""
        return self.tokenizer.decode(ids[:-1] if ids[-1] in self.stop_ids else ids, clean_up_tokenization_spaces=False)

    def _checked(self, messages: list[Message], tools: Tools) -> list[Message]:
        """The messages, escaped. Refuses those that would be trained on in part."""
        used = {name for message in messages for name in (message["role"], *message)} | ({"tools"} if tools else set())
        if lost := min(used & self._left_out, default=None):
            cure = "data.columns.tools=null drops them, and " if lost == "tools" else ""
            part = f"{lost} turns" if lost in ("system", "tool") else lost
            raise BadExample(
                f"has {part}, which the chat template leaves out; {cure}policy.tokenizer.chat_template sets another"
            )
        return self._guard.escape(messages)

    def _probe(self, messages: list[Message], tools: Tools) -> str | None:
        try:
            return self._render(messages, tools)
        except BadExample:
            return None

    def _render(self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False) -> str:
        options = {"tools": tools, **self._template_kwargs} if tools else self._template_kwargs
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
            is_ours = isinstance(error, TemplateSyntaxError) or "keyword argument" in str(error)
            if is_ours:
                raise InputError(f"policy.tokenizer: the chat template cannot be used: {summarize(error)}") from None
            raise BadExample(f"the chat template refuses it: {summarize(error)}") from None

    def _prompt(self, context: list[Message], tools: Tools) -> tuple[str, list[int]]:
        text = self._render(context, tools, add_generation_prompt=True)
        if not (ids := self._guard.ids(text)):
            raise BadExample("its prompt has no tokens, so nothing predicts the reply's first")
        return text, ids

    def _reply_text(self, context: list[Message], prompt: str, reply: Message, tools: Tools) -> str:
        whole = self._render([*context, reply], tools)
        if len(whole) > len(prompt) and whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes a finished conversation differently from an open one. Keep the open one, as at inference,
        # and take from the finished one only what follows the reply's opening.
        before, mark, closing = self._render([*context, _MARKED_REPLY], tools).rpartition(_MARK)
        if not mark:
            raise InputError("policy.tokenizer: the chat template leaves the assistant's reply out")
        already_opened = prompt[len(os.path.commonprefix([prompt, before])) :]  # noqa: RUF071 - such as "<think>\n"
        if reply.keys() <= {"role", "content", "name", "weight"}:
            return reply["content"].removeprefix(already_opened) + closing
        if not whole.startswith(before):
            raise BadExample(
                "the chat template writes this reply's calls or reasoning after another opening than the prompt's"
            )
        return whole[len(before) :].removeprefix(already_opened)

    def _reply_ids(self, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
        whole = self._guard.ids(prompt + reply)
        if whole[: len(prompt_ids)] == prompt_ids:
            return self._terminated(whole[len(prompt_ids) :])
        # A token spans the boundary. Tokenize the reply apart; some tokenizers would then put a space before it, which
        # something in front prevents.
        for front in ("", "\n", "0", self.tokenizer.eos_token or ""):
            ids = self._guard.ids(front + reply)[len(self._guard.ids(front)) :]
            if self.tokenizer.decode(prompt_ids + ids) == self.tokenizer.decode(whole):
                return self._terminated(ids)
        raise BadExample("this tokenizer cannot part the prompt's end from the reply's start")

    def _terminated(self, ids: list[int]) -> list[int]:
        """Unless a terminator is scored, the model never learns to stop."""
        if self._terminators.intersection(ids):
            return ids
        if self._eos is None:
            raise InputError("policy.tokenizer: has no EOS token, and the chat template ends no reply with its own")
        self.appended_eos += 1
        return [*ids, self._eos]
