"""Kahneman-Tversky optimization: learning from completions that are each labelled desirable or not."""

import functools
from collections.abc import Sequence

from nemo_rl_lite.algorithms.base import Algorithm, StepResult, count_tokens, in_section
from nemo_rl_lite.algorithms.kto.config import KTOConfig
from nemo_rl_lite.algorithms.kto.data import LabelledBuilder, is_desirable
from nemo_rl_lite.algorithms.kto.loss import KL, kto_loss, mean_log_ratio
from nemo_rl_lite.algorithms.user_loss import choose_loss
from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Metrics
from nemo_rl_lite.utils.terminal import say


def mismatched(groups: Sequence[Group], max_length: int) -> list[Group]:
    """Gives each prompt the completion of the nearest earlier example with another prompt, cut to fit."""
    if all(group.prompt == groups[0].prompt for group in groups):
        return []
    result = []
    for index, group in enumerate(groups):
        other = index - 1  # a negative one wraps around
        while groups[other].prompt == group.prompt:
            other -= 1
        room = max_length - len(group.prompt)
        result.append(Group(group.prompt, [groups[other].continuations[0][:room]]))
    return result


def _as_means(metrics: Metrics, groups: Sequence[Group]) -> Metrics:
    """Divides each label's sums by its count, and leaves out those of a label that the batch lacks."""
    means = dict(metrics)
    desirable = sum(map(is_desirable, groups))
    counts = {"chosen": desirable, "rejected": len(groups) - desirable}
    for side, count in counts.items():
        for name in (f"rewards/{side}", f"logps/{side}"):
            total = means.pop(name)
            if count:
                means[name] = total / count
    if all(counts.values()):
        means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
    return means


class KTO(Algorithm[KTOConfig]):
    headline_metrics = ("loss", "rewards/margins", "kl", "grad_norm")

    def __init__(self, config: KTOConfig) -> None:
        super().__init__(config)
        self.loss_fn = choose_loss(config, functools.partial(kto_loss, config.kto))

    @classmethod
    def group_builder(cls, config: KTOConfig) -> LabelledBuilder:
        return LabelledBuilder()

    def look_ahead(self, examples: list[Group]) -> None:
        """Does nothing, since the packs hold the step's own KL estimate."""

    def step(self, step: int, examples: list[Group], lr: float) -> StepResult:
        kl = self.estimate_kl(examples)
        groups = [group.with_constants(KL, [kl]) for group in examples]
        batch = self.policy.forward_backward(groups, self.loss_fn)
        update = self.policy.step(lr)
        metrics = _as_means(batch.metrics, groups) | {"kl": kl} | update.metrics
        return StepResult(in_section("train", metrics), count_tokens(groups), [update])

    def validate(self, step: int, examples: Sequence[Group]) -> Metrics:
        examples = list(examples)
        kl = self.estimate_kl(examples)
        groups = [group.with_constants(KL, [kl]) for group in examples]
        return _as_means(self.policy.evaluate(groups, self.loss_fn), groups) | {"kl": kl}

    def estimate_kl(self, groups: Sequence[Group]) -> float:
        """Estimates KL(policy, reference) over the global batch, so that it does not depend on the micro-batches."""
        crossed = mismatched(groups, self.job.max_length)
        if not crossed:
            say("KTO: this batch has only one prompt, so its KL cannot be estimated and is taken as 0")
            return 0.0
        return max(self.policy.evaluate(crossed, mean_log_ratio)["loss"], 0.0)
