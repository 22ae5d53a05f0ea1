"""GRPO's built-in task."""

import random

from nemo_rl_lite.data.files import Row

TRAIN_ROWS = 240
VALIDATION_ROWS = 100


def verifiable_rows() -> tuple[list[Row], list[Row]]:
    """Training and validation rows, with no question in both."""
    pairs = random.Random(0).sample(
        [(a, b) for a in range(10, 99) for b in range(10, 99)], TRAIN_ROWS + VALIDATION_ROWS
    )
    rows = [
        Row(f"built-in row {number}", {"prompt": f"What is {a} + {b}?", "answer": str(a + b)})
        for number, (a, b) in enumerate(pairs, 1)
    ]
    return rows[:TRAIN_ROWS], rows[TRAIN_ROWS:]
