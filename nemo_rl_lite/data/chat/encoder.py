"""Tokenizes conversations. The prompt is the context as the model sees it at inference; the reply is all after it."""

import copy
import inspect
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from nemo_rl_lite.batch import Tokens
from nemo_rl_lite.config.data import SpecialTokens
from nemo_rl_lite.data import notes
from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.coverage import Coverage, refuse_missing
from nemo_rl_lite.data.chat.escaping import Escaping
from nemo_rl_lite.data.chat.guard import TextGuard
from nemo_rl_lite.data.chat.markup import read_markup
from nemo_rl_lite.data.chat.messages import Message, Tools, reasoning_of
from nemo_rl_lite.data.chat.reasoning import tags_in_template, tags_in_vocabulary
from nemo_rl_lite.data.chat.replies import PromptText, ReplyWriter
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.chat.tokenizer import leading_bos
from nemo_rl_lite.data.readers.rows import BadExample

_THINKING_SWITCHES = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
_PROMPT_END_TOKENS = 24  # enough to hold an opening tag that is spelt out


class ChatEncoder:
    """Turns messages into token ids through a tokenizer's chat template, which it must have.

    `notes` collects what the user should hear of. Whoever reads them clears them.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_kwargs: dict[str, Any],
        special_tokens: SpecialTokens = "auto",
        other_stop_ids: Collection[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.special_tokens = special_tokens
        template = ChatTemplate(tokenizer, template_kwargs)
        self.notes = template.notes
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        markup = read_markup(template, [text for text in added if text.strip()])
        tags = tags_in_template(template.source) or tags_in_vocabulary(added)
        self.writer = ReplyWriter(template, Coverage(template), markup, tags, tokenizer.eos_token)
        self.escaping = Escaping(tokenizer, markup, tags, special_tokens, self.notes)
        self.guard = TextGuard(tokenizer, self.escaping.reserved)
        self._bos_text = leading_bos(tokenizer)

        eos_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.terminator_ids = sorted(added[text] for text in markup.terminators) or eos_ids  # those that are trained
        self.stop_ids = sorted({*self.terminator_ids, *eos_ids, *other_stop_ids})

    def fingerprint(self) -> str:
        """Returns text that differs whenever the tokens would."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        template = self.writer.template
        parts = [
            backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items()),
            self.tokenizer.special_tokens_map,
            template.source,
            template.kwargs,
            template.probe([probes.user(), probes.reply(), probes.user()]),  # a template may write the date
            self._bos_text,
            self.special_tokens,
        ]
        return json.dumps(parts, default=str, sort_keys=True)

    def _with_template_kwargs(self, kwargs: dict[str, Any]) -> "ChatEncoder":
        other = copy.copy(self)
        other.writer = replace(self.writer, template=self.writer.template.with_kwargs(kwargs))
        return other

    def with_kwargs(self, kwargs: dict[str, Any]) -> "ChatEncoder":
        """Returns the encoder for an example that has `chat_template_kwargs` of its own."""
        if not kwargs:
            return self
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        for key in kwargs:
            if key in parameters or key == "messages":
                raise BadExample(f"field 'chat_template_kwargs': {key} is not a variable that a row may set")
            self.notes.append(notes.OWN_KWARGS if key in self.writer.template.source else notes.UNREAD_KWARGS)
        return self._with_template_kwargs(self.escaping.other(kwargs))

    def for_replies(self, replies: Sequence[Message]) -> "ChatEncoder":
        """Switches the template's thinking on, if a reply has reasoning and the user has not switched it off."""
        tags = self.writer.tags
        template = self.writer.template
        if tags is None or template.kwargs.keys() & _THINKING_SWITCHES.keys():
            return self
        inline = [tags.split(reply["content"]) for reply in replies]
        if not any(map(reasoning_of, replies)) and not any(parts and parts.reasoning for parts in inline):
            return self
        for switch in ({}, *({key: value} for key, value in _THINKING_SWITCHES.items())):
            if tags.state_of(template.with_kwargs(switch).probe([probes.user()], is_prompt=True)) == "closed":
                continue
            if switch:
                self.notes.append(notes.THINKING_ON)
            return self._with_template_kwargs(switch)
        return self

    def prompt(self, context: list[Message], tools: Tools) -> tuple[PromptText, list[int]]:
        """Returns the text and the ids of an escaped context's prompt."""
        writer = self.writer
        refuse_missing(writer.coverage.missing_in_prompt(writer.template, context, tools))
        prompt = writer.prompt(context, tools)
        ids = self.guard.ids(prompt.text)
        if not ids:
            raise BadExample("its prompt has no tokens, so nothing predicts the reply's first")
        return prompt, ids

    def escaped(self, messages: Sequence[Message]) -> list[Message]:
        return [self.escaping.message(message) for message in messages]

    def prompt_ids(self, context: list[Message], tools: Tools = None) -> list[int]:
        """Tokenizes a context, up to where the model starts its reply."""
        _, ids = self.prompt(self.escaped(context), self.escaping.other(tools))
        return ids

    def encode(
        self, context: list[Message], replies: Sequence[Message], tools: Tools = None
    ) -> tuple[list[int], list[list[int]]]:
        """Returns the prompt's ids, and the ids of each alternative reply with its terminator."""
        replies = self.escaped(replies)
        encoder = self.for_replies(replies)
        prompt, prompt_ids = encoder.prompt(self.escaped(context), self.escaping.other(tools))
        texts = [encoder.writer.write(prompt, reply) for reply in replies]
        return prompt_ids, [self.reply_ids(prompt.text, prompt_ids, text) for text in texts]

    def encode_text(self, context: str, replies: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """Like `encode`, for plain text with no template. With no context and no BOS, the prompt is empty."""
        if self.tokenizer.eos_token is None:
            raise BadExample("is plain text, and the tokenizer has no EOS token to end it with")
        prompt = self._bos_text + self.escaping.other(context)
        prompt_ids = self.guard.ids(prompt)
        texts = [self.escaping.reply(reply) + self.tokenizer.eos_token for reply in replies]
        return prompt_ids, [self.reply_ids(prompt, prompt_ids, text) for text in texts]

    def reply_ids(self, prompt: str, prompt_ids: list[int], reply: str) -> list[int]:
        """Tokenizes a reply's text as the continuation of `prompt_ids`."""
        whole = self.guard.ids(prompt + reply)
        if whole[: len(prompt_ids)] == prompt_ids:
            return whole[len(prompt_ids) :]

        # A token spans the boundary, so tokenize the reply on its own. Some tokenizers then put a space before it,
        # which a prefix prevents.
        for prefix in ("", "\n", "0", self.tokenizer.eos_token or ""):
            prefix_length = len(self.guard.ids(prefix))
            ids = self.guard.ids(prefix + reply)[prefix_length:]
            if self.tokenizer.decode(prompt_ids + ids) == self.tokenizer.decode(whole):
                return ids
        raise BadExample("this tokenizer cannot separate the prompt's end from the reply's start")

    def decode(self, ids: Tokens) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: list[int]) -> str:
        """Decodes sampled ids without their terminator. Other special tokens stay, as a tool call may use them."""
        return self.decode(ids[:-1] if ids[-1] in self.stop_ids else ids)

    def opened_reasoning(self, prompt_ids: Tokens) -> str:
        """Returns the tag of the reasoning block that a prompt leaves open, or "" if it leaves none."""
        tags = self.writer.tags
        end = self.decode(prompt_ids[-_PROMPT_END_TOKENS:])
        return tags.opening if tags and tags.state_of(end) == "open" else ""
