"""The small sets that serve when no training data is named. They are generated, and no question is in one twice."""

import random
from typing import Any

Rows = list[dict[str, Any]]

_SYSTEM = "Be helpful."
_QUESTIONS = ("What is {}?", "Work out {}.", "How much is {}?", "Calculate {}.")
_CONFIDENT = ("It is {}.", "The answer is {}.", "That makes {}.", "You get {}.")
_HEDGING = ("Maybe {}, who knows.", "I guess {}?", "Could be {}, perhaps.", "Not sure, {}?", "Possibly {}.")


def _sums(count: int) -> Rows:
    """For DPO, a confident answer is preferred to a hedging one. SFT learns the confident ones."""
    rng = random.Random(0)
    return [
        {
            "system": _SYSTEM,
            "prompt": rng.choice(_QUESTIONS).format(f"{a} + {b}"),
            "chosen": rng.choice(_CONFIDENT).format(a + b),
            "rejected": rng.choice(_HEDGING).format(a + b),
        }
        for a, b in rng.sample([(a, b) for a in range(2, 30) for b in range(a, 30)], count)
    ]


def _verifiable(count: int) -> Rows:
    """One earlier exchange shows that a short answer is wanted, which keeps sampling quick on a CPU."""
    opening = [("system", "Be brief."), ("user", "What comes after 7?"), ("assistant", "8")]
    rows = []
    for number in random.Random(0).sample(range(20, 500), count):
        turns = [*opening, ("user", f"What comes after {number}?")]
        rows.append({"prompt": [{"role": role, "content": text} for role, text in turns], "answer": str(number + 1)})
    return rows


def builtin_rows(algorithm: str) -> tuple[Rows, Rows]:
    """Training and validation rows."""
    rows, held_out = (_verifiable(292), 100) if algorithm == "grpo" else (_sums(128), 32)
    return rows[:-held_out], rows[-held_out:]
