"""Builds the prompts that an on-policy algorithm samples from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl_lite.batch import Group
from nemo_rl_lite.data.builder import BuildInput, Built, GroupBuilder
from nemo_rl_lite.data.builtin import BuiltinData, successors
from nemo_rl_lite.data.chat.messages import tool_name
from nemo_rl_lite.data.examples import Text, describe_fields
from nemo_rl_lite.data.readers.rows import BadExample


@dataclass(frozen=True)
class PromptBuilder(GroupBuilder):
    replies_used = 0
    extra_fields = ("answer",)

    section: str  # the algorithm's, for messages
    needs_answers: bool
    tools: str = "[]"  # the schemas of the run's own, as JSON

    def build(self, given: BuildInput) -> Iterator[Built]:
        example = given.example
        row = given.row
        if isinstance(example, Text):
            raise BadExample(
                f"{self.section.upper()} needs a prompt. "
                f"{describe_fields(row.value)}; data.columns.prompt says which it is"
            )
        answer = example.answer
        if answer is None and example.replies:
            answer = example.replies[0]["content"]
        if self.needs_answers and not (answer or "").strip():
            raise BadExample(
                "field 'answer': missing or empty; the rewards math and exact_match compare with it. "
                f"{describe_fields(row.value)}; data.columns.answer names another, "
                f"and {self.section}.rewards other rewards"
            )
        tools = example.tools
        own = json.loads(self.tools)
        if own:
            names = set(map(tool_name, own))
            tools = own + [tool for tool in tools or () if tool_name(tool) not in names]
        ids = given.encoder.prompt_ids(example.context, tools)
        details = {
            "messages": example.context,
            "tools": tools,
            "row": row.value,
            "answer": answer,
            "place": row.place,
            "template_kwargs": example.template_kwargs,
        }
        yield Built(Group(ids, []), details=details)

    def builtin_data(self) -> BuiltinData:
        return successors()
