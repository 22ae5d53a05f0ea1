"""Measures the `math` reward on public answers: `python benchmarks/math_reward.py FOLDER`.

FOLDER is evaluation/data of https://github.com/QwenLM/Qwen2.5-Math.
"""

import argparse
import json
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl_lite import math_reward
from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.rewards.math.gold import UNREADABLE, find_problem
from nemo_rl_lite.rollout.rewards.weighted import WeightedRewards

FORMS = {"boxed": "So it is $\\boxed{{{}}}$.", "labelled": "Answer: {}", "tagged": "<answer>{}</answer>"}


def read_rows(path: Path) -> list[dict[str, Any]]:
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def last_box(solution: str) -> str:
    """Returns the content of a solution's last box, without the reward's own code."""
    start = solution.index("{", max(solution.rfind("\\boxed"), solution.rfind("\\fbox")))
    depth = 0
    for end in range(start, len(solution)):
        depth += {"{": 1, "}": -1}.get(solution[end], 0)
        if depth == 0:
            break
    return solution[start + 1 : end].strip()


def gold_answers(folder: Path) -> Iterator[tuple[str, list[str]]]:
    yield "MATH", [last_box(row["solution"]) for row in read_rows(folder / "math/test.jsonl")]
    yield "OlympiadBench", [row["final_answer"][0] for row in read_rows(folder / "olympiadbench/test.jsonl")]
    yield "Minerva", [last_box(row["solution"]) for row in read_rows(folder / "minerva_math/test.jsonl")]


def with_another_digit(answer: str) -> str | None:
    """Changes the last digit of an answer, which nearly always makes it wrong."""
    changed = re.sub(r"\d(?=\D*$)", lambda digit: str(int(digit[0]) % 9 + 1), answer)
    return changed if changed != answer else None


def measure_check(answers: list[str], count: int = 100_000) -> None:
    """Times the start-up check on answers whose numbers are redrawn, so that fewer of them repeat."""
    generator = random.Random(0)
    drawn = generator.choices(answers, k=count)
    redrawn = [re.sub(r"[1-9]", lambda _: str(generator.randint(1, 9)), answer) for answer in drawn]
    prompts = [Prompt([], [], None, {}, answer, f"line {line}") for line, answer in enumerate(redrawn)]
    started = time.process_time()
    WeightedRewards(Calls(RolloutSettings(), "grpo")).check_data(prompts)
    print(f"Check of {count} answers, {len(set(redrawn))} distinct: {time.process_time() - started:.0f} s of CPU")


def measure_answers(name: str, answers: list[str], verbose: bool) -> None:
    problems = {answer: find_problem(answer) for answer in answers}
    readable = [answer for answer in answers if problems[answer] != UNREADABLE]
    ambiguous = [answer for answer in readable if problems[answer]]
    unreadable = [answer for answer in answers if problems[answer] == UNREADABLE]
    print(f"{name}: {len(answers)} answers")
    print(f"  {len(unreadable)} unreadable", unreadable if verbose else "")
    print(f"  {len(ambiguous)} ambiguous", ambiguous if verbose else "")
    for form, template in FORMS.items():
        missed = [answer for answer in readable if not math_reward(template.format(answer), answer)]
        print(f"  {form}: {len(readable) - len(missed)} of {len(readable)} match themselves", missed if verbose else "")

    wrong = [(changed, answer) for answer in readable for changed in [with_another_digit(answer)] if changed]
    accepted = [pair for pair in wrong if any(math_reward(form.format(pair[0]), pair[1]) for form in FORMS.values())]
    print(f"  with a digit changed, {len(accepted)} of {len(wrong)} match in any form", accepted if verbose else "")


def measure_replies(folder: Path, verbose: bool) -> None:
    """Compares the reward with the flags that Qwen's own grader gave to its model's replies."""
    count = 0
    disputed = []
    for row in read_rows(folder / "eval_rm_maj_example/math_cot_100.jsonl"):
        for reply, flag in zip(row["code"], row["score"], strict=True):
            count += 1
            if math_reward(reply, row["solution"]) != flag:
                disputed.append((reply[-80:], row["answer"], flag))
    print(f"Replies to MATH: {count - len(disputed)} of {count} agree with their flags", disputed if verbose else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list the answers behind each count")
    arguments = parser.parse_args()
    data_sets = dict(gold_answers(arguments.folder))
    measure_check([answer for answers in data_sets.values() for answer in answers])  # first, while nothing is cached
    for name, answers in data_sets.items():
        measure_answers(name, answers, arguments.verbose)
    measure_replies(arguments.folder, arguments.verbose)
