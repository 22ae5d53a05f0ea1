"""Adds an algorithm from outside the library: reward-weighted regression. It takes overrides, such as rwr.beta=0.5."""

import sys
from pathlib import Path

import torch

import nemo_rl_lite as rl


class Settings(rl.AlgorithmSettings):
    beta: float = 1.0  # the lower, the more it favours the best replies


@rl.register_algorithm("rwr", data_like="sft", settings=Settings, columns=["reward"])
def reward_weighted(settings: Settings, batch: rl.LossInput) -> rl.LossOutput:
    weights = torch.exp((batch.pack.values["reward"] - 1) / settings.beta)
    loss = -(weights * batch.scores.logprobs).sum() / batch.totals.tokens
    return rl.LossOutput(loss, sums={"mean_weight": weights.sum() / batch.totals.tokens})


if __name__ == "__main__":
    data = Path(__file__).parent / "data" / "rated.jsonl"
    config = rl.load_config("rwr", f"data.train.data_path='{data}'", "policy.train_global_batch_size=4", *sys.argv[1:])
    print(rl.run(config).metrics["train/loss"])
