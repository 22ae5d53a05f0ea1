"""GRPO with a reward of your own beside a built-in one. Its arguments are overrides."""

import sys
from typing import Any

import nemo_rl_lite as rl


@rl.register_reward("brevity")
def brevity(prompt: list[dict[str, Any]], completion: str, row: dict[str, Any]) -> float:
    return -len(completion) / 100


if __name__ == "__main__":
    settings = ["grpo.rewards=[math,brevity]", "grpo.max_num_steps=2", "grpo.num_prompts_per_step=4"]
    result = rl.run(rl.load_config("grpo", *settings, *sys.argv[1:]))
    print("brevity:", result.metrics["train/reward/brevity"])
