"""Asynchronous GRPO: later steps' rollouts are sampled while this step's is trained on.

A step trains on its own prompts, as in a synchronous run. Its rollout starts at most `max_trajectory_age_steps` steps
early, which is what bounds a token's age. So no episode is dropped for being slow, and none is trained on twice.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from nemo_rl_lite.algorithms.base import StepResult
from nemo_rl_lite.algorithms.grpo.algorithm import GRPO
from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.grpo.saved_rollout import Rollout, as_state, as_tensors, load_rollouts, outdating_changes
from nemo_rl_lite.checkpoint.store import Checkpoint
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.utils.event_loop import cancel_all, event_loop, run_until
from nemo_rl_lite.utils.terminal import say


class AsyncGRPO(GRPO):
    lag_remedy = "a lower policy.optimizer.kwargs.lr or grpo.async_grpo.enabled=false"

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self._options = config.grpo.async_grpo
        self._ahead: dict[int, asyncio.Future[Rollout]] = {}  # by step
        age = self._options.max_trajectory_age_steps
        lead = "one step" if age == 1 else f"up to {age} steps"
        say(f"Rollouts: {lead} ahead of training, with importance sampling to correct for that")

    @property
    def may_repeat(self) -> bool:
        return self._options.is_one_step

    def stop(self) -> None:
        run_until(cancel_all(self._ahead.values()))
        self._ahead.clear()
        super().stop()

    def step(self, step: int, examples: list[Prompt], lr: float) -> StepResult:
        last = step + self._options.max_trajectory_age_steps
        self._start_rollouts(step, step if self._options.is_one_step else last)
        rollout = run_until(self._ahead[step])
        del self._ahead[step]
        self.job.folder.log_samples(step, rollout.samples)
        self._start_rollouts(step + 1, last)

        # Training is what moves to a thread, since rewards need the main one for their time limit.
        thread = ThreadPoolExecutor(1)
        updating = event_loop().run_in_executor(thread, self.update, step, rollout.minibatches, lr)
        thread.shutdown(wait=False)
        trained = run_until(updating)
        if self._options.is_one_step and self._ahead:
            run_until(asyncio.wait(self._ahead.values()))  # its error, if any, belongs to the next step
        refit_seconds = self.refit(step, self._options.in_flight_weight_updates)
        return self._result(rollout, trained, refit_seconds)

    def _start_rollouts(self, first: int, last: int) -> None:
        # One-step mode goes past the last step too, if that is saved: an extended run is then the same as a longer one.
        extra = self._options.is_one_step and self.config.checkpointing.enabled
        for step in range(first, min(last, self.job.total_steps + extra) + 1):
            if step not in self._ahead:
                self._ahead[step] = event_loop().create_task(self._collect(step))

    async def _collect(self, step: int) -> Rollout:
        started = time.perf_counter()
        prompts = self.job.examples(step)
        rollout = self.with_advantages(step, await self.sample_and_reward(step, prompts), len(prompts), started)
        if rollout.minibatches and self._options.is_one_step:
            self.policy.plan_ahead(rollout.minibatches[0], self._without_gradient(rollout.minibatches[0]))
        return rollout

    def _finished(self) -> dict[int, Rollout]:
        """Returns the rollouts that a checkpoint holds. After a resume, the others are sampled again."""
        done = {step: task for step, task in self._ahead.items() if task.done()}
        return {step: task.result() for step, task in done.items() if not task.exception()}

    def state(self) -> dict[str, Any]:
        return {"rollouts": as_state(self._finished())}

    def tensors(self) -> dict[str, Tensor]:
        return as_tensors(self._finished())

    def resume(self, checkpoint: Checkpoint) -> None:
        super().resume(checkpoint)
        if outdating_changes(checkpoint):
            return
        for step, rollout in load_rollouts(checkpoint).items():
            self._ahead[step] = event_loop().create_future()
            self._ahead[step].set_result(rollout)
