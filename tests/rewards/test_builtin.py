import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl_lite.algorithms.grpo.config import GRPOSection
from nemo_rl_lite.rollout.rewards import builtin
from nemo_rl_lite.utils.errors import InputError
from tests.rewards.support import started


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("The total is 1,234 dollars.", "1234"),
        ("1000", "1,000"),
        ("It is $1,234.50", "1234.5"),
        ("18", "$18"),
        ("so -5 degrees", "-5"),
        ("\N{MINUS SIGN}5", "-5"),
        ("a loss of -$5", "-5"),
        ("+5", "5"),
        ("12cm", "12"),
        ("5", "5 km"),
        ("**18** eggs. Hope that helps!", "3 * 6 = <<3*6=18>>18 eggs in 2 days\n#### 18"),
        ("The answer is 72. I checked it 2 times.", "72"),
        ("Answer: 72\nNow 3 more things", "72"),
        ("Answer: we add 3 and 4.\nSo it is 7", "7"),
        ("#### 1. Step one\nthe result is 8", "8"),
        ("<think>3</think><answer>4</answer> 5", "4"),
        ("\\boxed{\\frac{1}{2}} of 7", "0.5"),
        ("\\boxed{x+1}", "1+x"),
    ],
)
def test_right_answers_score_one(completion, answer):
    assert builtin.math(completion, answer) == 1
    assert builtin.math(completion, "987") == 0


@pytest.mark.parametrize(
    ("completion", "answer"), [("5", "-5"), ("", "0"), ("1,234", "234"), ("4 or 5", "4"), ("2", "2x")]
)
def test_wrong_answers_score_zero(completion, answer):
    assert builtin.math(completion, answer) == 0


def test_exact_match():
    assert [builtin.exact_match(text, "Paris") for text in (" Paris\n", "paris", "Paris.")] == [1, 0, 0]
    assert [builtin.exact_match(text, "Paris") for text in ("<think>Lyon?</think>\nParis", "<think>Paris")] == [1, 0]


@pytest.mark.parametrize("saved", [{}, {"format_pattern": r"\s*<think>.+?</think>\s*<answer>.+?</answer>\s*"}])
@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>", 1),
        ("<think>1 < 2</think><answer>x > 1</answer>", 1),
        ("Three and one.</think><answer>4</answer>", 1),
        ("[THINK]a[/THINK]<answer>4</answer>", 1),
        ("<|channel>thought\na<channel|><answer>4</answer>", 1),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|><answer>4</answer>", 1),
        ("<answer>4</answer>", 0),
        ("<think>a</think><answer>4</answer> more", 0),
        ("<think>\n</think><answer>4</answer>", 0),
        ("<think>\n<think>a</think><answer>4</answer>", 0),
        ("a</think>b</think><answer>4</answer>", 0),
        ("<think>a</think><think>b</think><answer>4</answer>", 0),
        ("<think>a</think><answer>3</answer><answer>4</answer>", 0),
        ("<think><answer>3</answer></think><answer>4</answer>", 0),
    ],
)
def test_the_default_format_has_each_tag_once(saved, completion, expected):
    pattern = re.compile(GRPOSection(**saved).format_pattern, re.DOTALL)
    assert builtin.has_format(pattern, completion) == expected


def test_a_reward_is_refused_off_the_main_thread_before_any_call():
    with ThreadPoolExecutor(1) as thread:
        created = thread.submit(started)
    with pytest.raises(InputError, match=r"grpo\.rewards needs the main thread"):
        created.result()


@pytest.mark.skipif("GSM8K_SOLUTIONS" not in os.environ, reason="GSM8K_SOLUTIONS names GSM8K's model solutions")
def test_the_math_reward_agrees_with_gsm8ks_own_flags():
    solutions = []
    with open(os.environ["GSM8K_SOLUTIONS"]) as file:
        for line in file:
            example = json.loads(line)
            solutions += [(value, example["ground_truth"]) for value in example.values() if isinstance(value, dict)]
    agreed = sum(builtin.math(one["solution"], truth) == one["is_correct"] for one, truth in solutions)
    print(f"{agreed} of {len(solutions)}")
    assert agreed == len(solutions)
