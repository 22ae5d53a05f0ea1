"""Tokenizes conversations. The prompt is the context as the model sees it at inference; the reply is all after it."""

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
_USER = {"role": "user", "content": "a"}
_REPLY = {"role": "assistant", "content": "b"}
_MARKED_REPLY = {"role": "assistant", "content": _MARK}
_MARKED_TOOL = {
    "type": "function",
    "function": {"name": _MARK, "description": "c", "parameters": {"type": "object", "properties": {}}},
}


def _call(name: str) -> Message:
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


# Many templates silently drop the parts that they do not know. Each probe has the mark only in one such part.
_PROBES: dict[str, tuple[list[Message], Tools]] = {
    "system": ([{"role": "system", "content": _MARK}, _USER], None),
    "tool": ([_USER, _call("f"), {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": _MARK}], None),
    "tools": ([_USER], [_MARKED_TOOL]),
    "tool_calls": ([_USER, _call(_MARK)], None),
    "reasoning_content": ([_USER, _REPLY | {"reasoning_content": _MARK}], None),
    "thinking": ([_USER, _REPLY | {"thinking": _MARK}], None),
}


class ChatEncoder:
    """Turns messages into token ids through a tokenizer's chat template, which it must have."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, object]) -> None:
        self.tokenizer = tokenizer
        self.appended_eos = 0  # how many replies the template left without a terminator
        self._template_kwargs = template_kwargs
        self._bos_text = leading_bos(tokenizer)
        self._eos_id = tokenizer.eos_token_id
        self._dropped_parts = self._find_dropped_parts()
        self._sample_rendering = self._probe([_USER, _REPLY, _USER])

        special_ids = set()
        template_ids = set()  # some tokenizers do not mark their roles' tokens as special
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                special_ids.add(token_id)
            elif token.content.strip() and token.content in self._sample_rendering:
                template_ids.add(token_id)
        self._guard = TextGuard(tokenizer, special_ids | template_ids)
        self._terminators = (special_ids - {tokenizer.unk_token_id}) | {self._eos_id}

    def fingerprint(self) -> str:
        """Returns text that differs whenever the tokens would."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        parts = [
            vocabulary,
            self.tokenizer.special_tokens_map,
            self.tokenizer.chat_template,
            self._template_kwargs,
            self._sample_rendering,  # a template may write the date
            self._bos_text,
        ]
        return json.dumps(parts, default=str, sort_keys=True)

    def holds_special_text(self, value: Any) -> bool:
        """Whether any text in a value spells a special token."""
        return self._guard.escape(value) != value

    def prompt_ids(self, context: list[Message], tools: Tools = None) -> list[int]:
        """Tokenizes a context, up to where the model starts its reply."""
        self._refuse_dropped_parts(context, tools)
        _, ids = self._prompt(self._guard.escape(context), self._guard.escape(tools))
        return ids

    def encode(
        self, context: list[Message], replies: Sequence[Message], tools: Tools = None
    ) -> tuple[list[int], list[list[int]]]:
        """Returns the prompt's ids, and the ids of each alternative reply with its terminator."""
        self._refuse_dropped_parts([*context, *replies], tools)
        context = self._guard.escape(context)
        tools = self._guard.escape(tools)
        prompt, prompt_ids = self._prompt(context, tools)
        reply_ids = []
        for reply in replies:
            text = self._render_reply(context, prompt, self._guard.escape(reply), tools)
            reply_ids.append(self._reply_ids(prompt, prompt_ids, text))
        return prompt_ids, reply_ids

    def encode_text(self, context: str, replies: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """Like `encode`, for plain text with no template. With no context and no BOS, the prompt is empty."""
        prompt = self._bos_text + self._guard.escape(context)
        prompt_ids = self._guard.ids(prompt)
        eos_text = self.tokenizer.eos_token or ""
        reply_ids = [self._reply_ids(prompt, prompt_ids, self._guard.escape(reply) + eos_text) for reply in replies]
        return prompt_ids, reply_ids

    def ids_between_replies(self, context: list[Message], added: list[Message], tools: Tools = None) -> list[int]:
        """Tokenizes what follows the text of a reply to `context`: its closing, `added`, and the next one's opening."""
        messages = [*context, _MARKED_REPLY, *added]
        self._refuse_dropped_parts(messages, tools)
        rendering = self._render(self._guard.escape(messages), self._guard.escape(tools), add_generation_prompt=True)
        earlier_marks = json.dumps([context, tools]).count(_MARK)  # users' text may hold the mark too
        text = rendering.split(_MARK, earlier_marks + 1)[-1]
        # Some tokenizers put a space at the start of a text, which a prefix prevents.
        ids = self._guard.ids("0" + text)
        prefix_ids = self._guard.ids("0")
        if ids[: len(prefix_ids)] == prefix_ids:
            return ids[len(prefix_ids) :]
        return self._guard.ids(text)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: EOS, and the one that the template closes a turn with."""
        closing = self._probe([_USER, _MARKED_REPLY]).rpartition(_MARK)[2]
        closing_ids = [token for token in self._guard.ids(closing) if token in self._terminators]
        stop_ids = set(closing_ids[:1])
        if self._eos_id is not None:
            stop_ids.add(self._eos_id)
        return sorted(stop_ids)

    def reply_text(self, ids: list[int]) -> str:
        """Decodes sampled ids without their terminator. Other special tokens stay, as a tool call may use them."""
        if ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _find_dropped_parts(self) -> set[str]:
        """Finds the roles and fields that the template accepts but does not write."""
        dropped = set()
        for part, (messages, tools) in _PROBES.items():
            rendering = self._probe(messages, tools)
            if rendering and _MARK not in rendering:
                dropped.add(part)
        return dropped

    def _refuse_dropped_parts(self, messages: list[Message], tools: Tools) -> None:
        """Refuses a conversation that the template would write only in part."""
        used = {"tools"} if tools else set()
        for message in messages:
            used.add(message["role"])
            used.update(message.keys())
        dropped = used & self._dropped_parts
        if not dropped:
            return
        part = min(dropped)
        cure = "policy.tokenizer.chat_template sets another"
        if part == "tools":
            cure = f"data.columns.tools=null drops them, and {cure}"
        if part in ("system", "tool"):
            part = f"{part} turns"
        raise BadExample(f"has {part}, which the chat template leaves out; {cure}")

    def _probe(self, messages: list[Message], tools: Tools = None) -> str:
        """Renders a made-up conversation. Returns the empty string if the template refuses it."""
        try:
            return self._render(messages, tools)
        except BadExample:
            return ""

    def _render(self, messages: list[Message], tools: Tools, add_generation_prompt: bool = False) -> str:
        options = {"tools": tools, **self._template_kwargs} if tools else self._template_kwargs
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
            is_config_error = isinstance(error, TemplateSyntaxError) or "keyword argument" in str(error)
            if is_config_error:
                raise InputError(f"policy.tokenizer: the chat template cannot be used: {summarize(error)}") from None
            raise BadExample(f"the chat template refuses it: {summarize(error)}") from None

    def _prompt(self, context: list[Message], tools: Tools) -> tuple[str, list[int]]:
        """Returns the text and the ids of an escaped context's prompt."""
        text = self._render(context, tools, add_generation_prompt=True)
        ids = self._guard.ids(text)
        if not ids:
            raise BadExample("its prompt has no tokens, so nothing predicts the reply's first")
        return text, ids

    def _render_reply(self, context: list[Message], prompt: str, reply: Message, tools: Tools) -> str:
        """Returns the text that follows `prompt` when the model gives this reply."""
        whole = self._render([*context, reply], tools)
        if len(whole) > len(prompt) and whole.startswith(prompt):
            return whole[len(prompt) :]

        # The template writes a finished conversation differently from an open one. Keep the open one, as at inference,
        # and take from the finished one only what follows the reply's opening.
        before_reply, mark, closing = self._render([*context, _MARKED_REPLY], tools).rpartition(_MARK)
        if not mark:
            raise InputError("policy.tokenizer: the chat template leaves the assistant's reply out")
        shared = os.path.commonprefix([prompt, before_reply])  # noqa: RUF071 - these are not paths
        already_in_prompt = prompt[len(shared) :]  # such as "<think>\n"
        is_only_text = reply.keys() <= {"role", "content", "name", "weight"}
        if is_only_text:
            return reply["content"].removeprefix(already_in_prompt) + closing
        if not whole.startswith(before_reply):
            raise BadExample(
                "the chat template writes this reply's calls or reasoning after another opening than the prompt's"
            )
        return whole[len(before_reply) :].removeprefix(already_in_prompt)

    def _reply_ids(self, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
        """Tokenizes a reply as the continuation of `prompt_ids`."""
        whole = self._guard.ids(prompt + reply)
        if whole[: len(prompt_ids)] == prompt_ids:
            return self._terminated(whole[len(prompt_ids) :])

        # A token spans the boundary, so tokenize the reply on its own. Some tokenizers then put a space before it,
        # which a prefix prevents.
        for prefix in ("", "\n", "0", self.tokenizer.eos_token or ""):
            prefix_length = len(self._guard.ids(prefix))
            ids = self._guard.ids(prefix + reply)[prefix_length:]
            if self.tokenizer.decode(prompt_ids + ids) == self.tokenizer.decode(whole):
                return self._terminated(ids)
        raise BadExample("this tokenizer cannot separate the prompt's end from the reply's start")

    def _terminated(self, ids: list[int]) -> list[int]:
        """Appends EOS to a reply that has no terminator, or the model would never learn to stop."""
        if self._terminators.intersection(ids):
            return ids
        if self._eos_id is None:
            raise InputError("policy.tokenizer: has no EOS token, and the chat template ends no reply with its own")
        self.appended_eos += 1
        return [*ids, self._eos_id]
