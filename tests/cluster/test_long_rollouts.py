"""An engine on a real Ray is hung when it makes no progress, and not when its rollout takes long."""

import signal
import time

import psutil
import pytest

from nemo_rl_lite.rollout import rollouts
from nemo_rl_lite.utils.errors import WorkerLost
from nemo_rl_lite.utils.event_loop import run_until
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import ON_RAY, in_engines

TIMEOUT_SECONDS = 4
NEW_TOKENS = 40


@pytest.mark.long
def test_a_long_rollout_finishes_and_a_frozen_engine_is_named(tiny_model, tmp_path, monkeypatch, capsys):
    def slow_down(engine):
        extend = engine._extend
        seconds = 4 * TIMEOUT_SECONDS / NEW_TOKENS
        engine._extend = lambda *arguments: time.sleep(seconds) or extend(*arguments)

    def freeze_within_a_reply(engine):
        extend = engine._extend

        def freezing(sequences, logits):
            if len(sequences[0].tokens) == 3:
                psutil.Process().send_signal(signal.SIGSTOP)
            extend(sequences, logits)

        engine._extend = freezing

    monkeypatch.setattr(rollouts, "FIRST_REPORT_SECONDS", 2)
    settings = *ON_RAY, "policy.generation.backend=transformers", f"policy.generation.max_new_tokens={NEW_TOKENS}"
    with start_grpo(grpo_config(tiny_model("llama"), tmp_path, *settings)) as grpo:
        plan = grpo.plan(1, grpo.job.examples(1))
        in_engines(grpo, slow_down)
        watch = grpo.sampler._engines._watch
        watch.deadline_seconds = TIMEOUT_SECONDS  # only now, since the probe's first calls may be slow
        started = time.monotonic()
        groups = run_until(grpo.rollouts.run(plan))
        assert time.monotonic() - started > 3 * TIMEOUT_SECONDS
        assert [episode.turns for group in groups for episode in group] == [1] * 12
        assert "Rollout of step 1: " in capsys.readouterr().out

        engine = psutil.Process(watch.processes["generation worker 0"].pid)
        in_engines(grpo, freeze_within_a_reply)
        started = time.monotonic()
        named = rf"^generation worker 0 \(pid {engine.pid} on .*\) hangs: its process or node is frozen\n`advance`"
        with pytest.raises(WorkerLost, match=named):
            run_until(grpo.rollouts.run(plan))
        assert time.monotonic() - started < TIMEOUT_SECONDS + 30
    assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE
