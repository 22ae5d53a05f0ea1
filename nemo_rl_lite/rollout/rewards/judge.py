"""The `judge` reward: a model behind an OpenAI-compatible server rates each reply."""

import os
import re
from typing import Any

from nemo_rl_lite.config.rollout import JudgeConfig
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.rollout.rewards.reasoning import after_reasoning
from nemo_rl_lite.utils.errors import summarize
from nemo_rl_lite.utils.redaction import excerpt
from nemo_rl_lite.utils.time_limit import TIMED_OUT
from nemo_rl_lite.workers.functions import CallFailed

_NUMBER = r"[-+]?(?>\d+(?:\.\d+)?|\.\d+)"  # atomic, so that a part of one never matches
_MARKED = re.compile(
    rf"(?:\b(?:score|rating)\b[\s\"'*]*(?:[:=]|is)[\s\"'*`]*|\[\[|\\boxed\{{)({_NUMBER})(?!,?\d)", re.I
)
_ALONE = re.compile(rf"({_NUMBER})(?:\s*/\s*\d+)?")
_WORDS = {"yes": 1.0, "no": 0.0}


def read_verdict(text: str) -> float:
    """Returns the last number that is marked as the score, or else a number, a yes or a no that is the whole reply."""
    final = after_reasoning(text).strip().rstrip(".").strip("*`")
    marked = _MARKED.findall(final)
    if marked:
        return float(marked[-1])
    alone = _ALONE.fullmatch(final)
    if alone:
        return float(alone[1])
    if final.lower() in _WORDS:
        return _WORDS[final.lower()]
    raise CallFailed(
        f"the judge gave {excerpt(text)}, which has no `Score: NUMBER` and is not just a number, yes or no"
    )


class Judge:
    """Asks through OpenAI's client, which backs off after a 429, a 5xx or a lost connection."""

    def __init__(self, config: JudgeConfig, seconds: float) -> None:
        import openai  # slow, and only the judge needs it

        self._config = config
        key = os.environ.get(config.api_key_variable) or "none"
        self._client = openai.AsyncOpenAI(
            base_url=config.base_url, api_key=key, timeout=seconds, max_retries=config.max_retries
        )

    def _question(self, messages: list[Message], completion: str, answer: str | None, row: dict[str, Any]) -> str:
        conversation = "\n\n".join(f"{message['role']}: {message['content']}" for message in messages)
        fields = row | {"prompt": conversation, "completion": completion, "answer": answer or ""}
        # In one pass, so that braces in a reply stay text. Those around no field's name stay too, as in JSON.
        return re.sub(r"\{(\w+)\}", lambda match: str(fields.get(match[1], match[0])), self._config.prompt)

    async def __call__(self, messages: list[Message], completion: str, answer: str | None, row: dict[str, Any]) -> Any:
        import openai

        question = self._question(messages, completion, answer, row)
        try:
            response = await self._client.chat.completions.create(
                model=self._config.model or "", messages=[{"role": "user", "content": question}], temperature=0
            )
        except openai.APITimeoutError:
            return TIMED_OUT
        except openai.APIError as error:
            raise CallFailed(f"{self._config.base_url}: {summarize(error)}") from None
        if not getattr(response, "choices", None):  # the client does not validate what it gets
            raise CallFailed(f"{self._config.base_url} gave no chat completion, but {excerpt(response)}")
        return read_verdict(response.choices[0].message.content or "")
