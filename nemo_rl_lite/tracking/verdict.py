"""Judges a run's numerics from its metrics, for the run's own checks, the report and wandb's alerts alike."""

import math
from typing import Literal, NamedTuple

from nemo_rl_lite.config.schema import RunConfig

History = dict[int, dict[str, float]]  # each step's metrics
Level = Literal["ok", "warning", "error"]

LOGPROB_ERROR = "train/token_mult_prob_error"
MISMATCHED_TOKENS = "train/sampler_mismatched_tokens"
MUST_BE_EXACT = "train/sampler_must_be_exact"


class Finding(NamedTuple):
    level: Level
    title: str
    text: str

    @property
    def clause(self) -> str:
        """The text, to put inside a message."""
        return self.text[0].lower() + self.text[1:].removesuffix(".")

    @property
    def title_clause(self) -> str:
        first, space, rest = self.title.partition(" ")
        return (first.lower() if first == first.capitalize() else first) + space + rest  # but "LoRA" stays


def _series(history: History, name: str) -> dict[int, float]:
    return {step: metrics[name] for step, metrics in history.items() if name in metrics}


def _steps(steps: list[int]) -> str:
    return f"at step {steps[0]}" if len(steps) == 1 else f"at {len(steps)} steps, the first being {steps[0]}"


def judge_reference(config: RunConfig, first_step: dict[str, float]) -> Finding | None:
    """Judges whether the reference gave the policy's bits at step 1. Returns None if it need not have."""
    gap = first_step.get("train/ref_logprob_max_abs_diff")
    settings = config.reference_settings
    if gap is None or settings is None or settings.reference_model_name:
        return None
    subject = "At step 1 the reference's and the policy's logprobs"
    if gap == 0:
        return Finding("ok", "The reference is exact", f"{subject} are bitwise equal.")
    return Finding("error", "The reference is not exact", f"{subject} differ by up to {gap:.3g}, with equal weights.")


def has_high_logprob_error(config: RunConfig, metrics: dict[str, float]) -> bool:
    """Tells whether a step's mismatch between sampler and trainer is over the limit, or NaN."""
    return LOGPROB_ERROR in metrics and not metrics[LOGPROB_ERROR] <= config.logprob_error_limit


def judge_exact_sampler(history: History) -> Finding | None:
    """Judges the steps at which the sampler had to give the trainer's bits. Returns None if there were none."""
    counts = _series(history, MISMATCHED_TOKENS)
    checked = {step: count for step, count in counts.items() if history[step].get(MUST_BE_EXACT)}
    if not checked:
        return None
    wrong = [step for step, count in checked.items() if count]
    if wrong:
        text = f"The logprobs of {sum(checked.values()):.0f} token(s) differ from the trainer's {_steps(wrong)}."
        return Finding("error", "The sampler is not exact", text)
    where = "every step" if len(checked) == len(counts) else f"{len(checked)} of {len(counts)} steps"
    return Finding(
        "ok", "The sampler is exact", f"At {where}, each sampled token had the trainer's logprob to the bit."
    )


def _judge_sampler(config: RunConfig, history: History) -> Finding | None:
    errors = _series(history, LOGPROB_ERROR)
    if not errors:
        return None
    worst = max(errors.values(), key=lambda error: math.inf if math.isnan(error) else error)
    size = f"token_mult_prob_error reached {worst:.7g}, against a limit of {config.logprob_error_limit:g}"
    high = [step for step, metrics in history.items() if has_high_logprob_error(config, metrics)]
    if high:
        return Finding("warning", "The logprob error is high", f"{size}. It was over {_steps(high)}.")
    return Finding("ok", "The sampler agrees with the trainer", f"{size}.")


def _judge_refits(history: History) -> Finding | None:
    refits = _series(history, "train/refit_mismatched_tensors")
    if not refits:
        return None
    wrong = [step for step, count in refits.items() if count]
    if wrong:
        return Finding("error", "A refit went wrong", f"The sampler's weights were not the policy's {_steps(wrong)}.")
    return Finding("ok", "Every refit was verified", "The sampler's checksums matched the policy's.")


def _judge_gradients(history: History) -> Finding | None:
    norms = _series(history, "train/grad_norm")
    if not norms:
        return None
    skipped = [step for step, norm in norms.items() if not math.isfinite(norm)]
    if skipped:
        return Finding("warning", "A gradient was not finite", f"The update was skipped {_steps(skipped)}.")
    return Finding("ok", "Every gradient was finite", f"The largest norm was {max(norms.values()):.4g}.")


def findings(config: RunConfig, history: History) -> list[Finding]:
    judged = [
        judge_reference(config, history.get(1, {})),
        judge_exact_sampler(history),
        _judge_sampler(config, history),
        _judge_refits(history),
        _judge_gradients(history),
    ]
    return [finding for finding in judged if finding]


def verdict(found: list[Finding]) -> tuple[Level, str]:
    """Returns the worst level, and one sentence."""
    wordings: dict[Level, str] = {"error": "Do not trust these numbers", "warning": "Take care"}
    for level, wording in wordings.items():
        titles = [finding.title_clause for finding in found if finding.level == level]
        if titles:
            return level, f"{wording}: {'; '.join(titles)}."
    return ("ok", "Every check of the numerics passed.") if found else ("warning", "No update is on record to judge.")
