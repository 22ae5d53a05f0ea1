"""The built-in preference set: a confident answer to a sum is preferred to a hedging one."""

import random

from nemo_rl_lite.data.files import Row

TRAIN_ROWS = 96
VALIDATION_ROWS = 32

_SYSTEM = "Be helpful."
_QUESTIONS = ("What is {}?", "Work out {}.", "How much is {}?", "Calculate {}.")
_CONFIDENT = ("It is {}.", "The answer is {}.", "That makes {}.", "You get {}.")
_HEDGING = ("Maybe {}, who knows.", "I guess {}?", "Could be {}, perhaps.", "Not sure, {}?", "Possibly {}.")


def builtin_rows() -> tuple[list[Row], list[Row]]:
    """Training and validation rows, with no sum in both."""
    rng = random.Random(0)
    sums = rng.sample([(a, b) for a in range(2, 30) for b in range(a, 30)], TRAIN_ROWS + VALIDATION_ROWS)
    rows = [
        Row(
            f"built-in row {number}",
            {
                "system": _SYSTEM,
                "prompt": rng.choice(_QUESTIONS).format(f"{a} + {b}"),
                "chosen": rng.choice(_CONFIDENT).format(a + b),
                "rejected": rng.choice(_HEDGING).format(a + b),
            },
        )
        for number, (a, b) in enumerate(sums, 1)
    ]
    return rows[:TRAIN_ROWS], rows[TRAIN_ROWS:]
