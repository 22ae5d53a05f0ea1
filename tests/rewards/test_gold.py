from types import SimpleNamespace

import pytest

from nemo_rl_lite.algorithms import on_policy
from nemo_rl_lite.algorithms.registry import algorithm_class
from nemo_rl_lite.cli.load import load_config
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.rollout.rewards.math import gold, parsing
from nemo_rl_lite.utils.errors import InputError
from tests.rewards.support import MESSAGES, scored, started


def prompts(answers, file="a.jsonl"):
    return [Prompt([1], MESSAGES, None, {}, answer, f"{file}, line {line}") for line, answer in enumerate(answers, 1)]


@pytest.mark.parametrize(
    ("problem", "answers"),
    [
        (None, ["7", "1,250", "1 250", "2, 5", "(2,5)", r"35\%", "$7", "5 km", r"\text{odd}", "x=1 or x=2", "2e-9"]),
        (None, ["3 and 4 make 7\n#### 7", "From 3 and 4, \\boxed{7}", "She has 7 eggs."]),
        (gold.UNREADABLE, ["Paris", r"\frac{1}{", "1/0", r"2\unknown", "<think>7", "less than 7", "N/A maybe"]),
        (gold.UNMARKED, ["7 eggs in 2 days", "\\boxed{3} for the first part, then \\boxed{7}"]),
        (gold.COMMA, ["2,5", "0,125", "1.234,56", "12,5 %"]),
        (gold.GROUPS, ["100,200,300"]),
        (gold.EITHER, ["3 or 4"]),
        (gold.LETTER, ["5 m"]),
    ],
)
def test_each_problem_is_named(problem, answers):
    assert {answer: gold.find_problem(answer) for answer in answers} == dict.fromkeys(answers, problem)


def test_a_rare_answer_that_math_cannot_read_is_reported_and_stops_nothing(caplog):
    rewards = started()
    examples = prompts(["4", "Paris", "4"])
    rewards.check_data(examples)
    assert [scored(rewards, prompt, "4")[0].total for prompt in examples] == [1, 0, 1]
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert warning.message.startswith("1 example(s) of 3")
    assert "line 2: 'Paris'" in warning.message


def test_data_whose_answers_are_mostly_words_is_refused_only_for_the_math_reward():
    examples = prompts(["4", "Paris", "Lyon"])
    started(rewards=["exact_match"]).check_data(examples)
    with pytest.raises(InputError, match=r"line 2: 'Paris'.*grpo\.rewards names other rewards"):
        started().check_data(examples)


def test_numbers_need_no_parser_and_formulas_of_one_shape_need_one_parse():
    parsing.parse.cache_clear()
    answers = [text for number in range(1, 300) for text in (f"{number}", f"{number} km", f"x^2 + {number}")]
    started().check_data(prompts(answers))
    assert parsing.parse.cache_info().misses == 1


def test_every_training_and_validation_answer_is_checked_before_training(caplog, monkeypatch, tiny_model):
    monkeypatch.setattr(on_policy, "choose_engines", lambda *_: None)
    train = prompts(["4"] * 999 + ["Paris"], "train.jsonl")
    validation = prompts(["4", "2,5"], "validation.jsonl")
    dataset = SimpleNamespace(train=train, validation=validation)
    config = load_config("grpo", f"policy.model_name={tiny_model('llama')}")
    job = SimpleNamespace(config=config, evaluates=False, dataset=dataset, encoder=None, max_length=9, total_steps=1)
    algorithm_class("grpo").create(config).prepare(job)
    assert "train.jsonl, line 1000" in caplog.text
    assert "validation.jsonl, line 2" in caplog.text
