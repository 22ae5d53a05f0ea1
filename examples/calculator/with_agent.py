"""GRPO on an agent that is written against the `openai` client. Run warm_up.py first. Its arguments are overrides."""

import json
import sys
from typing import Any

from openai import AsyncOpenAI
from warm_up import GRPO_SETTINGS, TOOL

import nemo_rl_lite as rl

CLIENT = AsyncOpenAI(api_key="unset")  # shared, since making one for each episode is slow


def multiply(arguments: str) -> str:
    factors = json.loads(arguments)
    if not all(isinstance(factors.get(name), int) for name in "ab"):
        return "Error: a and b must be integers"
    return str(factors["a"] * factors["b"])


@rl.register_agent("calculator")
async def agent(base_url: str, api_key: str, row: dict[str, Any]) -> float:
    """Asks the question, runs the model's calls, and rewards its answer."""
    messages = list(row["prompt"])
    tools: list[Any] = [TOOL]
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    for _ in range(2):
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=tools)
        reply = completion.choices[0].message.model_dump(exclude_none=True)
        if "tool_calls" not in reply:
            return float(reply["content"] == str(row["answer"]))
        messages.append(reply)
        for call in reply["tool_calls"]:
            result = multiply(call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return 0.0


if __name__ == "__main__":
    rl.run(rl.load_config("grpo", *GRPO_SETTINGS, "grpo.agent=calculator", "grpo.rewards=[]", *sys.argv[1:]))
