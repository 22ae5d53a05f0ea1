"""Separates a reply's reasoning from its answer, by the markers of current model families."""

import re

_TAGS = "think|thinking|thought|reasoning|seed:think"
_OPENER = re.compile(
    rf"<(?:{_TAGS})>"
    r"|\[THINK\]"  # Mistral
    r"|<\|channel>thought"  # Gemma 4
    r"|<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?"  # gpt-oss, whose commentary holds tool calls
    r"|\Aanalysis(?=[A-Z])"  # the same, decoded without special tokens
    r"|to=self<\|message\|>"  # Muse
    r"|<\|content_thinking\|>"  # Inkling
    r"|<\|START_THINKING\|>"  # Command
    r"|◁think▷"  # Kimi
)
_CLOSER = re.compile(
    rf"</(?:{_TAGS})>"
    r"|\[/THINK\]"
    r"|<channel\|>"
    r"|<\|channel\|>final[^\n]{0,40}?<\|message\|>"
    r"|assistantfinal"
    r"|(?:<\|start\|>assistant(?: to=user)?|\A ?to=user)<\|message\|>"
    r"|<\|content_text\|>"
    r"|<\|END_THINKING\|>"
    r"|◁/think▷"
)
_CONTROL_TOKEN = re.compile(r"<\|start\|>assistant|<[|\uff5c][\w▁]+[|\uff5c]>|<turn\|>|<end_of_turn>|</s>|<eos>")


def after_reasoning(reply: str) -> str:
    """Returns what follows the reasoning, or "" if that is unfinished. The prompt may have opened the block."""
    rest = _CLOSER.split(reply)[-1]
    if _OPENER.search(rest):
        return ""
    return _CONTROL_TOKEN.sub("", rest)


def with_think_tags(reply: str) -> str:
    """Respells any family's reasoning markers as <think> and </think>, and drops other control tokens."""
    reply = _OPENER.sub("<think>", reply)
    reply = _CLOSER.sub("</think>", reply)
    return _CONTROL_TOKEN.sub("", reply)
