"""Reads and writes the reasoning block that a reply may begin with.

transformers' `parse_response` cannot serve here: it only reads.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nemo_rl_lite.data.readers.rows import BadExample

PromptState = Literal["open", "closed", "none"]  # how a prompt leaves the reply's reasoning block


class SplitReply(NamedTuple):
    reasoning: str
    answer: str


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    after_closing: str = ""  # what the model writes before its answer, where it puts the tags on lines of their own

    def state_of(self, prompt: str) -> PromptState:
        end = prompt[-200:].rstrip()
        if end.endswith(self.opening):
            return "open"
        return "closed" if end.endswith(self.closing) else "none"

    def without_block(self, prompt: str) -> str:
        """Removes the open or empty block that a prompt ends with."""
        for tag in (self.closing, self.opening):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt

    def without_empty_block(self, reply: str) -> str:
        return re.sub(rf"\A\s*({re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*", "", reply)

    def is_well_formed(self, state: PromptState, reply: str) -> bool:
        """Tells whether the prompt and the reply hold one whole block between them, or none."""
        counts = reply.count(self.opening), reply.count(self.closing)
        if state == "open":
            return counts == (0, 1)
        if state == "none" and counts == (1, 1):
            return reply.index(self.opening) < reply.index(self.closing)
        return counts == (0, 0)

    def split(self, content: str) -> SplitReply | None:
        """Splits a reply's text at its block's end. The opening tag may be missing. Returns None if it has no tag."""
        if self.opening not in content and self.closing not in content:
            return None
        reasoning, closing, answer = content.lstrip().removeprefix(self.opening).partition(self.closing)
        if not closing or self.opening in reasoning + answer or self.closing in answer:
            raise BadExample(f"a reply must begin with one whole {self.opening} ... {self.closing} block, or have none")
        return SplitReply(reasoning.strip("\n"), answer.lstrip("\n"))

    def block(self, prompt: str, reasoning: str) -> str:
        """Returns what follows the prompt up to the answer."""
        state = self.state_of(prompt)
        if state == "open" and not prompt.endswith("\n"):
            return reasoning + self.closing
        rest = f"{reasoning}\n{self.closing}{self.after_closing}"
        if state == "open":
            return rest
        return f"{self.opening}\n{rest}" if reasoning else ""


KNOWN_TAGS = (
    ReasoningTags("<think>", "</think>", "\n\n"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("<seed:think>", "</seed:think>"),
)


def tags_in_template(source: str) -> ReasoningTags | None:
    return next((tags for tags in KNOWN_TAGS if tags.opening in source or tags.closing in source), None)


def tags_in_vocabulary(added_tokens: Container[str]) -> ReasoningTags | None:
    return next((tags for tags in KNOWN_TAGS if tags.closing in added_tokens), None)
