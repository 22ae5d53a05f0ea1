"""Each form of a reward gets its own arguments."""

import pytest

from nemo_rl_lite.rollout.episodes import Reward
from nemo_rl_lite.utils.errors import InputError, RewardError
from nemo_rl_lite.utils.user_code import REGISTERED
from tests.rewards.support import MESSAGES, example, scored, started, totals


@pytest.fixture
def start(monkeypatch):
    def with_function(function, **settings):
        monkeypatch.setitem(REGISTERED["reward"], "mine", function)
        return started(rewards=["mine"], **settings)

    return with_function


def test_trls_form_gets_a_list_for_each_column_and_may_be_async(start):
    seen = {}

    async def mine(completions, trainer_state, log_metric, log_extra, **others):
        seen.update(others, completions=completions, steps=(trainer_state.global_step, trainer_state.max_steps))
        log_metric("size", len(completions))
        log_extra("remark", ["a", "b"])
        return [1, {"score": 0.5, "bonus": 3}]

    assert scored(start(mine), example(prompt=MESSAGES, level=3), "4", "55") == [
        Reward(1, {"mine": 1}, {"mine/size": 2}),
        Reward(0.5, {"mine": 0.5}, {"mine/size": 2, "mine/bonus": 3}),
    ]
    assert seen == {
        "prompts": [MESSAGES] * 2,
        "completions": [[{"role": "assistant", "content": text}] for text in ("4", "55")],
        "completion_ids": [[52], [53, 53]],
        "level": [3, 3],
        "steps": (2, 9),
    }


def test_trls_form_gets_text_if_the_prompts_are_text(start):
    rewards = start(lambda prompts, completions: [len(p + c) for p, c in zip(prompts, completions, strict=True)])
    assert totals(scored(rewards, example(prompt="2 + 2?"), "4", "55")) == [7, 8]


@pytest.mark.parametrize("first", ["4", ""])
@pytest.mark.parametrize("read", [lambda chat: chat[0]["content"], lambda chat: chat[-1].get("content")])
def test_one_that_reads_messages_gets_those_although_the_prompts_are_text(start, caplog, read, first):
    rewards = start(lambda completions: [len(read(one)) for one in completions])
    for _ in range(2):
        assert totals(scored(rewards, example(prompt="2 + 2?"), first, "55")) == [len(first), 2]
    assert caplog.text.count("reads messages") == 1


def test_one_that_reads_text_and_fails_on_an_empty_reply_is_not_given_messages(start):
    rewards = start(lambda completions: [one[0] == "4" for one in completions])
    with pytest.raises(RewardError, match="string index out of range"):
        scored(rewards, example(prompt="2 + 2?"), "", "4")


@pytest.mark.parametrize("result", [1.0, [1.0], None, "ab"])
def test_trls_form_must_give_a_reward_for_each(start, result):
    with pytest.raises(RewardError, match="line 7; it should give a list with a reward for each of the 2 completions"):
        scored(start(lambda completions: result), example(), "4", "5")


def test_a_column_that_trls_form_needs_is_checked_before_the_run(start):
    rewards = start(lambda completions, solution, **others: [])
    rewards.check_data([example(solution="4")])
    with pytest.raises(InputError, match=r"needs the column solution, but a.jsonl, line 7 has level"):
        rewards.check_data([example(level=3)])


def test_verls_form_takes_what_it_names_and_falls_back_to_the_answer(start):
    rewards = start(lambda solution_str, ground_truth, method="strict": solution_str == ground_truth)
    assert totals(scored(rewards, example(), "4", "5")) == [1, 0]
    assert totals(scored(rewards, example(reward_model={"ground_truth": "5"}), "4", "5")) == [0, 1]


@pytest.mark.parametrize(
    ("column", "given"), [(None, {"num_turns": 1}), ({"a": 2}, {"a": 2, "num_turns": 1}), ("a note", "a note")]
)
def test_verls_extra_info(start, column, given):
    rewards = start(lambda solution_str, extra_info: extra_info == given)
    assert totals(scored(rewards, example(extra_info=column), "4")) == [1]


def test_a_broken_cell_of_verls_is_a_failure_with_its_row(start):
    with pytest.raises(RewardError, match=r"mine failed on a.jsonl, line 7: .*reward_model"):
        scored(start(lambda solution_str, ground_truth: 1), example(reward_model='{"ground_truth": '), "4")


@pytest.mark.parametrize(
    ("function", "warning"),
    [
        (lambda prompt, completion, row: 1, None),
        (lambda _, response, example, scale=2: 1, None),
        (lambda prompt, completion, answer: 1, "so answer gets the row"),
        (lambda completion, prompt, row: 1, "so completion gets the prompt and prompt gets the completion"),
        (lambda prediction, gold, strict=True: 1, "gold gets the completion and strict gets the row"),
    ],
)
def test_a_signature_that_merely_binds_is_warned_of(start, caplog, function, warning):
    assert totals(scored(start(function), example(), "4")) == [1]
    assert [warning in record.message for record in caplog.records] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completion, answer: 1, r"should take \(prompt, completion, row\), or"),
        (lambda solution_str, ground_truth, tokenizer: 1, "also needs tokenizer"),
    ],
)
def test_one_that_does_not_bind_is_refused(start, function, message):
    with pytest.raises(InputError, match=message):
        start(function)
