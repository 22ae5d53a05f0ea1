"""Awkward functions get the same outcome in the driver and in reward workers. The tests share one Ray."""

import asyncio
import os
import signal

import psutil
import pytest

from nemo_rl_lite.cluster.ray.session import ray_session
from nemo_rl_lite.rollout.episodes import Reward
from nemo_rl_lite.runner.signals import StopRequest, deferring_signals
from nemo_rl_lite.utils.errors import InputError, RewardError
from nemo_rl_lite.utils.user_code import REGISTERED
from nemo_rl_lite.workers.functions import FunctionWorker
from tests.rewards.support import CASES, example, scored, started, totals
from tests.support.runs import grpo_config, read_metrics, trained


@pytest.fixture(scope="module")
def start_pool():
    with ray_session(None):
        import ray

        from nemo_rl_lite.cluster.ray.function_pool import RayFunctionPool

        actor_class = ray.remote(num_cpus=0)(FunctionWorker)
        yield lambda functions, size: RayFunctionPool(lambda _: actor_class.remote(), functions, size)


def cases(*names):
    return [f"{CASES}:{name}" for name in names]


@pytest.fixture
def in_worker(start_pool):
    return lambda *names, **settings: started(start_pool, rewards=cases(*names), reward_workers=1, **settings)


@pytest.fixture(params=["driver", "worker"])
def start(request):
    if request.param == "worker":
        return request.getfixturevalue("in_worker")
    return lambda *names, **settings: started(rewards=cases(*names), **settings)


def test_a_child_of_a_reward_can_be_terminated(start, tmp_path):
    rewards = start("runs_code")
    with deferring_signals(StopRequest()):  # as during a run's steps
        assert totals(scored(rewards, example(log=tmp_path / "pid"), "4")) == [-1]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_call_past_its_limit_is_masked_whatever_it_does_about_that(start):
    names = ["sets_its_own_alarm", "catches_everything", "catches_its_cancellation", "never_awaits"]
    slow, quick = scored(start(*names, reward_timeout_seconds=0.5), example(), "60", "0")
    assert slow == Reward(timeouts=4, masked=True)
    assert quick == Reward(4, dict.fromkeys(names, 1))


def test_an_async_call_is_not_charged_for_the_others(start):
    rewards = start("blocks_briefly", reward_timeout_seconds=3)
    assert totals(scored(rewards, example(), *["4"] * 64)) == [1] * 64


def test_async_rewards_run_inside_a_running_loop_and_draw_the_same_in_any_order(start):
    async def cell():
        loop = asyncio.get_running_loop()
        result = totals(scored(start("draws"), example(), "0.2", "0"))
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is loop
        return result

    first, second = asyncio.run(cell())
    assert first != second
    assert [first, second] == totals(scored(started(rewards=cases("draws")), example(), "0", "0.2"))


def test_verls_and_trls_forms_get_their_arguments_and_may_not_apply(start):
    rewards = start("compute_score", "batched", reward_weights=[1, 2])

    def score(source, answer):
        prompt = example(data_source=source, reward_model={"ground_truth": "5"}, extra_info={"index": 7})
        prompt.row["answer"] = answer
        return scored(rewards, prompt, "4", "5")

    extras = {"compute_score/index": 7}
    assert score("sums", "4") == [
        Reward(2, {"compute_score": 0, "batched": 1}, extras),
        Reward(1, {"compute_score": 1, "batched": 0}, extras),
    ]
    assert [one.parts for one in score("sums", "")] == [{"compute_score": 0}, {"compute_score": 1}]
    assert [one.parts for one in score("poems", "4")] == [{"batched": 1}, {"batched": 0}]
    assert totals(score("poems", "")) == [None, None]


def test_an_error_names_the_function_the_example_and_the_line(start):
    with pytest.raises(RewardError, match=r"cases.py:raises failed on a.jsonl, line 7: KeyError at line \d+: 'absent'"):
        scored(start("raises"), example(), "4")


def test_a_crash_is_one_message_with_the_function_and_the_example(in_worker):
    with pytest.raises(RewardError, match=r"cases.py:crashes failed on a.jsonl, line 7: its reward worker died"):
        scored(in_worker("crashes"), example(), "crash")


def test_a_crash_that_is_skipped_costs_one_call(in_worker, caplog):
    rewards = in_worker("crashes", on_reward_error="skip")
    assert totals(scored(rewards, example(), "4", "crash", "4")) == [1, None, 1]
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "cases.py:crashes failed on a.jsonl, line 7" in warning


def test_a_call_that_cannot_be_interrupted_ends_with_its_worker(in_worker):
    rewards = in_worker("ignores_signals", reward_timeout_seconds=0.5)
    assert scored(rewards, example(), "600", "0") == [
        Reward(timeouts=1, masked=True),
        Reward(1, {"ignores_signals": 1}),
    ]


def test_a_worker_that_is_killed_in_a_call_or_between_two_costs_nothing(in_worker, tmp_path):
    rewards = in_worker("is_killed_once", "process_id", reward_weights=[0, 1])
    prompt = example(log=tmp_path / "pid")
    (second,) = totals(scored(rewards, prompt, "4"))
    assert second not in (os.getpid(), int((tmp_path / "pid").read_text()))
    os.kill(int(second), signal.SIGKILL)
    (reward,) = scored(rewards, prompt, "4")
    assert not reward.masked
    assert reward.total != second


def test_a_registered_function_travels_unless_it_cannot_be_pickled(start_pool, monkeypatch):
    monkeypatch.setitem(REGISTERED["reward"], "mine", lambda prompt, completion, row: len(completion))
    assert totals(scored(started(start_pool, rewards=["mine"], reward_workers=1), example(), "four")) == [4]
    generator = (number for number in range(3))
    monkeypatch.setitem(REGISTERED["reward"], "mine", lambda prompt, completion, row: next(generator))
    with pytest.raises(InputError, match=r"cannot load the functions.*file.py:function"):
        started(start_pool, rewards=["mine"], reward_workers=1)


@pytest.mark.long
def test_a_run_with_workers_gets_the_rewards_of_one_without(start_pool, tiny_model, tmp_path):
    noisy = CASES.parents[1] / "support/user_functions.py:noisy_vowels"

    def samples(name, *overrides):
        settings = [f"grpo.rewards=[math,format,'{noisy}','{CASES}:process_id']", "grpo.reward_weights=[1,1,1,0]"]
        settings += ["grpo.val_at_start=false", "data.validation_fraction=0.02", "grpo.max_num_steps=1"]
        settings += ["policy.generation.backend=transformers"]
        folder = trained(grpo_config(tiny_model("llama"), tmp_path / name, *settings, *overrides))
        return read_metrics(folder, "samples.jsonl")

    here = samples("driver")
    there = samples("workers", "cluster.launcher=ray", "cluster.cpu_workers_per_node=1", "grpo.reward_workers=2")
    assert [one["reward"] for one in there] == [one["reward"] for one in here]
    assert {one["rewards"]["process_id"] for one in here} == {os.getpid()}
    assert os.getpid() not in {one["rewards"]["process_id"] for one in there}
