"""Judges whether a run learns, from its settings and then a step at a time. docs/runs.md lists the rules."""

import math
from collections import Counter
from collections.abc import Iterator

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.tracking.verdict import Finding, History, findings

STREAK = 5  # steps in a row, for a symptom that one unlucky batch may show too
MOSTLY_CUT_OFF = 0.8
COLLAPSED_ENTROPY = 0.1  # of the first step's
SOLVED_REWARD = 0.8  # from here to 1, a policy is right to be sure of itself
_LR = "policy.optimizer.kwargs.lr"
_EQUAL_REWARDS = "train/zero_variance_groups"

Metrics = dict[str, float]


def judge_settings(config: RunConfig, total_steps: int | None) -> list[Finding]:
    """Finds the settings that keep a run from learning. `total_steps` is None if it is not known."""
    found = []
    policy = config.policy
    lr = policy.optimizer.kwargs.lr
    warmup = policy.scheduler.warmup_steps
    if total_steps and warmup > total_steps:
        text = (
            f"It has {warmup} steps and the run {total_steps}, so the rate reaches only {total_steps / warmup:.0%} of "
            "its peak. Lower policy.scheduler.warmup_steps, or use policy.scheduler.warmup_ratio."
        )
        found.append(Finding("warning", "The warm-up is longer than the run", text))
    full_fine_tuning_lr = 5e-6 if config.generation else 1e-5
    if policy.dtensor_cfg.lora_cfg.enabled and 0 < lr <= full_fine_tuning_lr:
        text = f"Adapters usually need about ten times {lr:g}. Raise {_LR}."
        found.append(Finding("warning", "LoRA has a full fine-tune's learning rate", text))
    return found


class LearningCheck:
    """Reports each problem once, at the step that confirms it."""

    def __init__(self, config: RunConfig, total_steps: int | None) -> None:
        self._config = config
        self._needed = min(STREAK, total_steps or STREAK)
        self._streaks: Counter[str] = Counter()
        self._first: Metrics = {}
        self._lowest_loss = math.inf
        self._highest_accuracy = 0.0
        self.found = {finding.title: finding for finding in judge_settings(config, total_steps)}

    def observe(self, step: int, metrics: Metrics) -> list[Finding]:
        """Takes the next step's metrics, and returns the problems that are new."""
        self._first = metrics | self._first
        confirmed = [(title, f"At step {step}, {text}") for title, text in self._validation_symptoms(metrics)]
        if step:
            symptoms = dict(self._step_symptoms(metrics))
            self._streaks = Counter({title: self._streaks[title] + 1 for title in symptoms})
            steps = f"At step {step}" if self._needed == 1 else f"From step {step - self._needed + 1} to {step}"
            lasting = [title for title in symptoms if self._streaks[title] >= self._needed]
            confirmed += [(title, f"{steps}, {symptoms[title]}") for title in lasting]
        new = {title: Finding("warning", title, text) for title, text in confirmed if title not in self.found}
        self.found |= new
        return list(new.values())

    def _step_symptoms(self, metrics: Metrics) -> Iterator[tuple[str, str]]:
        """Yields the title and the text of each problem that this step shows."""
        name = self._config.algorithm
        reward = metrics.get("train/reward", math.nan)
        if metrics.get(_EQUAL_REWARDS) == 1:
            text = (
                f"each prompt's completions all had the same reward, {reward:.3g} on average. Read samples.jsonl; then "
                f"change {name}.rewards or the prompts' difficulty, or raise {name}.num_generations_per_prompt."
            )
            yield "There is no learning signal", text
        elif metrics.get("train/grad_norm") == 0 or metrics.get("train/lr") == 0:
            text = f"the gradient or the rate was 0. Check {_LR}, and the data with `nemo-rl-lite preview`."
            yield "There is no learning signal", text

        if metrics.get("train/truncation_rate", 0) >= MOSTLY_CUT_OFF:
            text = (
                f"at least {MOSTLY_CUT_OFF:.0%} of the replies reached a token limit. "
                "Raise policy.generation.max_new_tokens, and policy.max_total_sequence_length with it."
            )
            yield "Most replies are cut off", text

        entropy = metrics.get("train/approx_entropy", math.inf)
        first_entropy = self._first.get("train/approx_entropy", 0)
        is_solved = SOLVED_REWARD <= reward <= 1
        if _EQUAL_REWARDS in metrics and entropy < COLLAPSED_ENTROPY * first_entropy and not is_solved:
            text = (
                f"it was under {COLLAPSED_ENTROPY:.0%} of its first {first_entropy:.3g}, so the policy has stopped "
                f"exploring. Lower {_LR}, or raise loss_fn.entropy_coef or loss_fn.reference_policy_kl_penalty."
            )
            yield "The entropy has collapsed", text

        # The first loss is the untrained model's, so it shows nothing itself. A policy gradient's loss never does.
        first_loss = self._first.get("train/loss", math.inf)
        loss = metrics.get("train/loss", -math.inf)
        if _EQUAL_REWARDS not in metrics and loss > first_loss + abs(first_loss) + 1:
            yield "The training loss has diverged", f"it was far above its first {first_loss:.3g}. Lower {_LR}."

    def _validation_symptoms(self, metrics: Metrics) -> Iterator[tuple[str, str]]:
        cure = f"Lower {_LR}, or set {self._config.algorithm}.early_stopping_patience."
        if "validation/loss" in metrics:
            loss = metrics["validation/loss"]
            lowest = self._lowest_loss
            if not loss <= lowest + abs(lowest) / 2 + 0.1:  # also if it is NaN
                yield "The validation loss has diverged", f"it was {loss:.3g}, up from {lowest:.3g}. {cure}"
            self._lowest_loss = min(lowest, loss)
        elif "validation/accuracy" in metrics:
            accuracy = metrics["validation/accuracy"]
            highest = self._highest_accuracy
            if accuracy < min(highest / 2, highest - 0.2):
                yield "The validation accuracy has collapsed", f"it was {accuracy:.3g}, down from {highest:.3g}. {cure}"
            self._highest_accuracy = max(highest, accuracy)


def all_findings(config: RunConfig, history: History, total_steps: int | None) -> list[Finding]:
    """Returns the problems with a run's learning, and then the findings on its numerics."""
    check = LearningCheck(config, total_steps)
    for step, metrics in history.items():
        check.observe(step, metrics)
    return [*check.found.values(), *findings(config, history)]
