"""DAPO's dynamic sampling: further prompts stand in for those whose completions all got the same reward."""

import numpy as np

from nemo_rl_lite.algorithms.grpo.advantages import rewards_vary
from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.on_policy import OnPolicyAlgorithm
from nemo_rl_lite.rollout.episodes import Episode


async def sample_spares(
    algorithm: OnPolicyAlgorithm[GRPOConfig], step: int, episodes: list[list[Episode]]
) -> list[list[Episode]]:
    """Samples and rewards more batches, until as many groups vary as `episodes` has groups. It is off by default.

    The prompts are drawn at random, so that the epoch's order and its number of steps stay as they are.
    """
    settings = algorithm.config.grpo
    if not settings.use_dynamic_sampling:
        return []
    pool = algorithm.job.dataset.train
    mixture = algorithm.job.dataset.mixture
    spares: list[list[Episode]] = []
    for attempt in range(1, settings.dynamic_sampling_max_gen_batches):
        if sum(map(rewards_vary, episodes + spares)) >= len(episodes):
            break
        rng = np.random.default_rng([settings.seed, step, attempt])
        indices = rng.choice(len(pool), len(episodes), replace=False)
        if mixture:  # those are places in an epoch, which has the sources' shares
            indices = mixture.order(shuffle=True, seed=settings.seed, epoch=step)[indices]
        prompts = [pool[index] for index in indices.tolist()]
        spares += await algorithm.rollouts.run(algorithm.plan(step, prompts, attempt, kept_texts=0))
    return spares
