"""Writes the calculator task, and teaches the form of a tool call by a short SFT. Its arguments are overrides.

Two demonstrations in three guess instead of calling the tool, so it is left to GRPO to find out which pays.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import nemo_rl_lite as rl

FOLDER = Path("outputs/calculator")
TOOL = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiplies two numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}
GRPO_SETTINGS = [
    f"policy.model_name={FOLDER}/sft/model",
    f"data.train.data_path={FOLDER}/train.jsonl",
    f"data.validation.data_path={FOLDER}/validation.jsonl",
    "grpo.num_prompts_per_step=4",
    "grpo.max_num_steps=4",
    "grpo.max_rollout_turns=2",
    "grpo.num_val_generations_per_prompt=2",
    "policy.generation.max_new_tokens=40",
    "policy.optimizer.kwargs.lr=6e-5",
]


def question(a: int, b: int) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}


def demonstration(a: int, b: int, calls_tool: bool) -> dict[str, Any]:
    messages = question(a, b)["prompt"]
    if calls_tool:
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "multiply", "content": str(a * b)})
    answer = a * b if calls_tool else round(a * b, -2)
    messages.append({"role": "assistant", "content": str(answer)})
    return {"messages": messages, "tools": [TOOL]}


def write_rows(name: str, rows: list[dict[str, Any]]) -> None:
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_task() -> None:
    factors = range(101, 1000)
    pairs = random.Random(0).sample([(a, b) for a in factors for b in factors], 400)
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_rows("shown.jsonl", [demonstration(a, b, index % 3 == 0) for index, (a, b) in enumerate(pairs[:144])])
    write_rows("train.jsonl", [question(a, b) for a, b in pairs[144:-24]])
    write_rows("validation.jsonl", [question(a, b) for a, b in pairs[-24:]])


if __name__ == "__main__":
    write_task()
    settings = [
        f"output_dir={FOLDER}/sft",
        f"data.train.data_path={FOLDER}/shown.jsonl",
        f"policy.tokenizer.chat_template={Path(__file__).with_name('chat_template.jinja')}",
        "policy.train_global_batch_size=6",
        "policy.optimizer.kwargs.lr=2e-4",
        "policy.scheduler.name=linear",
        "checkpointing.enabled=false",
    ]
    rl.run(rl.load_config("sft", *settings, *sys.argv[1:]))
