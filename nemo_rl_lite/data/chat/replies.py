"""Writes the text that follows a prompt when the model gives a certain reply."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl_lite.data import notes
from nemo_rl_lite.data.chat import probes
from nemo_rl_lite.data.chat.coverage import REASONING, Coverage, refuse_missing
from nemo_rl_lite.data.chat.markup import Markup
from nemo_rl_lite.data.chat.messages import REASONING_FIELDS, Message, Tools, reasoning_of
from nemo_rl_lite.data.chat.reasoning import ReasoningTags, SplitReply, tags_in_template
from nemo_rl_lite.data.chat.template import ChatTemplate
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.utils.errors import InputError

_MARK = probes.mark(0)


@dataclass(frozen=True)
class PromptText:
    """An escaped conversation, and its text up to where the model starts its reply."""

    messages: list[Message]
    tools: Tools
    text: str


@dataclass(frozen=True)
class ReplyWriter:
    template: ChatTemplate
    coverage: Coverage
    markup: Markup
    tags: ReasoningTags | None
    eos: str | None

    def prompt(self, messages: list[Message], tools: Tools) -> PromptText:
        return PromptText(messages, tools, self.template.render(messages, tools, is_prompt=True))

    def check(self, reply: Message, tools: Tools) -> None:
        """Refuses a reply with a part that cannot be written. Reasoning can be, between the template's own tags."""
        missing = self.coverage.missing_in_reply(self.template, reply, tools)
        refuse_missing(missing - {REASONING})
        if missing and not tags_in_template(self.template.source):
            refuse_missing(frozenset(reply.keys() & set(REASONING_FIELDS)))

    def write(self, prompt: PromptText, reply: Message, next_role: str | None = None) -> str:
        """Returns the reply's text with its terminator. That is the template's own, wherever it is usable."""
        self.check(reply, prompt.tools)
        text = self._body(prompt, reply)
        header = self.markup.header_after_reply
        if header and text.endswith(header):
            self.template.notes.append(notes.HEADER_CUT)
            text = text.removesuffix(header)
        return self._terminated(text, next_role or ("tool" if "tool_calls" in reply else "user"))

    def _body(self, prompt: PromptText, reply: Message) -> str:
        field_is_new = "reasoning" in reply or not reply.keys() & set(self.template.dialect.reasoning_fields)
        if reasoning_of(reply) and field_is_new:
            self.template.notes.append(notes.REASONING_PLACED)
        if self.tags is None:
            return self._own(prompt, reply) or self._after_opening(prompt, reply)

        inline = self.tags.split(reply["content"])
        if inline and inline.reasoning and reasoning_of(reply):
            raise BadExample("a reply has reasoning both in its text and in a field of its own")
        in_text = inline or SplitReply("", reply["content"])
        parts = SplitReply(reasoning_of(reply) or in_text.reasoning, in_text.answer)
        state = self.tags.state_of(prompt.text)
        if parts.reasoning and state == "closed":
            raise BadExample(
                "a reply has reasoning, but the prompt closes the reasoning block; "
                "switch thinking on in policy.tokenizer.chat_template_kwargs"
            )
        needs_block = bool(parts.reasoning) and (
            inline is not None or tags_in_template(self.template.source) is not None
        )
        for index, candidate in enumerate(self._forms(reply, inline)):
            text = self._own(prompt, candidate)
            has_block = self.tags.closing in text and parts.reasoning.strip() in text
            if text and self.tags.is_well_formed(state, text) and (has_block or not needs_block):
                if index:
                    self.template.notes.append(notes.REASONING_PLACED)
                return text
        return self._assembled(prompt, reply, parts, self.tags)

    def _forms(self, reply: Message, inline: SplitReply | None) -> Iterator[Message]:
        """Yields the reply as it is, and then with its reasoning in the other places where a template may want it."""
        yield reply
        if inline is None or self.tags is None:
            return
        if self.template.dialect.reasoning_fields:
            yield {"reasoning_content": inline.reasoning} | reply | {"content": inline.answer}
        if self.tags.opening not in reply["content"]:
            yield reply | {"content": self.tags.opening + reply["content"]}

    def _own(self, prompt: PromptText, reply: Message) -> str:
        """Returns the template's text for the reply, or "" if its rendering does not continue the prompt."""
        whole = self.template.render([*prompt.messages, reply], prompt.tools)
        return whole[len(prompt.text) :] if whole.startswith(prompt.text) else ""

    def _assembled(self, prompt: PromptText, reply: Message, parts: SplitReply, tags: ReasoningTags) -> str:
        """Writes the reasoning block itself, and then the template's text for the rest of the reply."""
        bare = {key: value for key, value in reply.items() if key not in REASONING_FIELDS} | {"content": parts.answer}
        before_block = PromptText(prompt.messages, prompt.tools, tags.without_block(prompt.text))
        rest = self._own(before_block, bare) or self._after_opening(before_block, bare)
        block = tags.block(prompt.text, parts.reasoning)
        text = block + tags.without_empty_block(rest)
        if not tags.is_well_formed(tags.state_of(prompt.text), text):
            raise BadExample(f"the chat template would not give a reply one whole {tags.opening} block")
        if block or bare != reply:
            self.template.notes.append(notes.REASONING_PLACED if bare != reply else notes.BLOCK_CLOSED)
        return text

    def _after_opening(self, prompt: PromptText, reply: Message) -> str:
        """Serves a template that writes a finished conversation differently from an open one.

        The open one is kept, as at inference. Of the finished one, only what follows the reply's opening is taken.
        """
        marked = self.template.render([*prompt.messages, probes.reply(_MARK)], prompt.tools)
        before_reply, mark, closing = marked.rpartition(_MARK)
        if not mark:
            raise InputError("policy.tokenizer: the chat template leaves the assistant's reply out")
        shared = os.path.commonprefix([prompt.text, before_reply])  # noqa: RUF071 - these are not paths
        already_in_prompt = prompt.text[len(shared) :]
        if reply.keys() <= {"role", "content", "name", "weight", "has_media"}:
            return reply["content"].removeprefix(already_in_prompt) + closing
        whole = self.template.render([*prompt.messages, reply], prompt.tools)
        if not whole.startswith(before_reply):
            raise BadExample(
                "the chat template writes this reply's calls or reasoning after another opening than the prompt's"
            )
        return whole[len(before_reply) :].removeprefix(already_in_prompt)

    def _terminated(self, text: str, next_role: str) -> str:
        """Ends a reply that has no terminator, or the model would never learn to stop."""
        if any(terminator in text for terminator in (*self.markup.terminators, self.eos) if terminator):
            return text
        following = self.markup.following.get(next_role) or self.markup.following.get("user")
        if following:
            self.template.notes.append(notes.ENDED_AS_FOLLOWED)
            return text + following
        if self.eos is None:
            raise InputError("policy.tokenizer: has no EOS token, and the chat template ends no reply with its own")
        self.template.notes.append(notes.GIVEN_EOS)
        return text + self.eos
