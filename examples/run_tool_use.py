"""GRPO over several turns: the model may ask a calculator before it answers. Its arguments are overrides."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

import nemo_rl_lite as rl

SHOWN = [
    ("system", "Use the calculator."),
    ("user", "What is 31 times 47?"),
    ("assistant", "calc(31 * 47)"),
    ("user", "Result: 1457"),
    ("assistant", "1457"),
]


@rl.register_environment("calculator")
def calculator(messages: list[dict[str, Any]], row: dict[str, Any]) -> str | None:
    """The environment. A reply that calls nothing is the final answer."""
    if call := re.search(r"calc\((\d{1,9}) ?\* ?(\d{1,9})\)", messages[-1]["content"]):
        return f"Result: {int(call[1]) * int(call[2])}"
    return None


def write_questions(path: Path) -> None:
    rng = random.Random(0)
    with open(path, "w") as file:
        for a, b in ((rng.randint(12, 99), rng.randint(12, 99)) for _ in range(100)):
            prompt = [{"role": role, "content": text} for role, text in [*SHOWN, ("user", f"What is {a} times {b}?")]]
            print(json.dumps({"prompt": prompt, "answer": a * b}), file=file)


if __name__ == "__main__":
    Path("outputs").mkdir(exist_ok=True)
    write_questions(Path("outputs/products.jsonl"))
    settings = [
        "data.train.data_path=outputs/products.jsonl",
        "data.validation_fraction=0.2",
        "grpo.environment=calculator",
        "grpo.max_rollout_turns=2",
        "policy.generation.max_new_tokens=16",
    ]
    rl.run(rl.load_config("grpo", *settings, *sys.argv[1:]))
