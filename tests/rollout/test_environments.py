"""Environments that are classes: their state, their rewards and their clean-up."""

import asyncio
import time

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.utils.errors import RewardError
from tests.rollout.scripted import Unfinished, assert_holds_what_was_sampled, play


@pytest.fixture
def game():
    """A class that counts its turns. Tests override its methods."""

    class Game:
        made = []  # noqa: RUF012

        def __init__(self, row):
            self.row = row
            self.turns = 0
            self.closes = 0
            self.made.append(self)

        def step(self, messages):
            self.turns += 1
            return (None, 1) if messages[-1]["content"] == "19" else (f"Try {self.turns}", -0.25)

        def close(self):
            self.closes += 1

    return Game


def play_with(environment, replies, **settings):
    rl.register_environment("game")(environment)
    return play(replies, **{"environment": "game", "max_rollout_turns": 3, "rewards": []} | settings)


def closes(game):
    return [instance.closes for instance in game.made]


def test_each_episode_has_its_own_instance_and_the_rewards_of_its_turns_add_up(game):
    episodes, sampler = play_with(game, ["1", "1", "2", "2", "19"], count=2, rewards=["exact_match"])
    for episode in episodes:
        assert [turn["content"] for turn in episode.messages[1:]] == ["1", "Try 1", "2", "Try 2", "19"]
        assert (episode.reward.parts, episode.reward.total) == ({"exact_match": 1, "environment": 0.5}, 1.5)
    assert closes(game) == [1, 1]
    assert game.made[0].row == episodes[0].prompt.row
    assert game.made[0].row is not game.made[1].row
    assert_holds_what_was_sampled(episodes, sampler)


def test_it_rewards_the_last_reply_at_the_turn_limit(game):
    (episode,), _ = play_with(game, ["1"])
    assert (episode.turns, episode.reward.total, episode.messages[-1]["role"]) == (3, -0.75, "assistant")
    assert closes(game) == [1]


@pytest.mark.parametrize("reply", ["1", Unfinished("1")])
def test_an_episode_that_earns_nothing_has_0_and_is_trained_on(game, reply):
    game.step = lambda self, messages: (None, 1) if messages[-1]["content"] == "19" else "No"
    (episode,), _ = play_with(game, [reply])
    assert (episode.reward.total, episode.reward.masked, closes(game)) == (0, False, [1])


def test_a_function_may_reward_a_turn_too():
    (episode,), _ = play_with(lambda messages, row: ("Again", 2), ["1"])
    assert (episode.turns, episode.reward.total) == (3, 4)


def test_methods_may_be_async_and_close_may_be_absent():
    class Waits:
        def __init__(self, row):
            pass

        async def step(self, messages):
            await asyncio.sleep(0)
            return None, 3

    (episode,), _ = play_with(Waits, ["1"])
    assert episode.reward.total == 3


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, messages: 1 / 0, "failed on row 1: ZeroDivisionError"),
        (lambda self, messages: ("Again", "much"), "should give a finite number"),
        (lambda self, messages: {"content": "no role"}, "response.role"),
    ],
)
def test_a_failure_stops_the_run_or_masks_the_episode_and_closes_either_way(game, step, message):
    game.step = step
    with pytest.raises(RewardError, match=f"grpo.environment: game .*{message}"):
        play_with(game, ["1"], count=2)
    episodes, _ = play_with(game, ["1"], count=2, on_reward_error="skip")
    assert [episode.reward.masked for episode in episodes] == [True, True]
    assert closes(game) == [1] * 4


def test_a_step_that_hangs_masks_the_episode(game):
    game.step = lambda self, messages: time.sleep(60)
    (episode,), _ = play_with(game, ["1"], reward_timeout_seconds=0.5)
    assert (episode.reward.masked, episode.reward.timeouts, closes(game)) == (True, 1, [1])


def test_an_episode_whose_instance_cannot_be_made_is_not_sampled(game):
    game.__init__ = lambda self, row: 1 / 0
    (episode,), sampler = play_with(game, ["1"], on_reward_error="skip")
    assert (episode.reward.masked, sampler.requests) == (True, [])


def test_it_is_closed_when_the_sampler_fails(game):
    with pytest.raises(rl.RunError, match="engine"):
        play_with(game, ["1", "1", rl.RunError("engine")], count=2)
    assert closes(game) == [1, 1]


def test_an_async_close_runs_to_its_end_when_another_episode_stops_the_run(game):
    async def step(self, messages):
        if self is game.made[0]:
            raise OSError("down")
        if self is game.made[1]:  # this one is closing already, and the others are in a step
            return None
        await asyncio.sleep(20)

    async def close(self):
        await asyncio.sleep(0.1 * game.made.index(self))
        self.closes += 1

    game.step = step
    game.close = close
    with pytest.raises(RewardError, match="OSError"):
        play_with(game, ["1"], count=4)
    assert closes(game) == [1] * 4


def test_a_class_of_another_shape_is_refused(game):
    game.step = None
    with pytest.raises(rl.InputError, match=r"needs a method step\(self, messages\)"):
        play_with(game, ["1"])
    with pytest.raises(rl.InputError, match=r"should take \(row\)"):
        play_with(type("Bare", (), {"__init__": lambda self: None}), ["1"])
