"""GRPO with a tool that the library runs. Run warm_up.py first. Its arguments are overrides."""

import sys

from warm_up import GRPO_SETTINGS

import nemo_rl_lite as rl


@rl.register_tool("multiply")
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


if __name__ == "__main__":
    rl.run(rl.load_config("grpo", *GRPO_SETTINGS, "grpo.tools=[multiply]", *sys.argv[1:]))
