"""The small generated datasets that serve when no training data is named. No question is in one twice."""

import random
from typing import Any, NamedTuple

_SYSTEM = "Be helpful."
_QUESTIONS = ("What is {}?", "Work out {}.", "How much is {}?", "Calculate {}.")
_CONFIDENT = ("It is {}.", "The answer is {}.", "That makes {}.", "You get {}.")
_HEDGING = ("Maybe {}, who knows.", "I guess {}?", "Could be {}, perhaps.", "Not sure, {}?", "Possibly {}.")


class BuiltinData(NamedTuple):
    train: list[dict[str, Any]]
    validation: list[dict[str, Any]]


def sums() -> BuiltinData:
    """Returns pairs in which a confident answer to a sum is preferred to a hedging one."""
    rng = random.Random(0)
    operands = [(a, b) for a in range(2, 30) for b in range(a, 30)]
    rows = [
        {
            "system": _SYSTEM,
            "prompt": rng.choice(_QUESTIONS).format(f"{a} + {b}"),
            "chosen": rng.choice(_CONFIDENT).format(a + b),
            "rejected": rng.choice(_HEDGING).format(a + b),
        }
        for a, b in rng.sample(operands, 128)
    ]
    return BuiltinData(rows[:96], rows[96:])


def successors() -> BuiltinData:
    """Returns questions with verifiable answers. An earlier exchange asks for short ones, which a CPU samples fast."""
    opening = [("system", "Be brief."), ("user", "What comes after 7?"), ("assistant", "8")]
    rows = []
    for number in random.Random(0).sample(range(20, 500), 292):
        turns = [*opening, ("user", f"What comes after {number}?")]
        prompt = [{"role": role, "content": text} for role, text in turns]
        rows.append({"prompt": prompt, "answer": str(number + 1)})
    return BuiltinData(rows[:192], rows[192:])
