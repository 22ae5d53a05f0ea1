"""Judges a run's numerics from its metrics, in plain words. The report, wandb's alerts and its summary all use this."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.config.schema import DPOConfig, RunConfig

History = dict[int, dict[str, float]]  # each step's metrics
Level = Literal["ok", "warning", "error"]


class Finding(NamedTuple):
    level: Level
    title: str
    text: str


def _series(history: History, name: str) -> dict[int, float]:
    return {step: metrics[name] for step, metrics in history.items() if name in metrics}


def _steps(steps: list[int]) -> str:
    return f"at step {steps[0]}" if len(steps) == 1 else f"at {len(steps)} steps, the first being {steps[0]}"


def _reference(config: RunConfig, history: History) -> Iterator[Finding]:
    gap = history.get(1, {}).get("train/ref_logprob_max_abs_diff")
    if gap is None or (isinstance(config, DPOConfig) and config.dpo.reference_model_name):
        return
    if gap == 0:
        yield Finding("ok", "The reference is exact", "At step 1 its logprobs equal the policy's to the bit.")
    else:
        text = f"At step 1, with equal weights, its logprobs differ from the policy's by up to {gap:.3g}."
        yield Finding("error", "The reference is not exact", text)


def _sampler(config: RunConfig, history: History) -> Iterator[Finding]:
    if not isinstance(config, GRPOConfig):
        return
    if errors := _series(history, "train/token_mult_prob_error"):
        limit, worst = config.logprob_error_limit, max(errors.values(), key=lambda e: math.inf if math.isnan(e) else e)
        size = f"token_mult_prob_error reached {worst:.7g}, against a limit of {limit:g}"
        if high := [step for step, error in errors.items() if not error <= limit]:
            yield Finding("warning", "The logprob error is high", f"{size}. It was over {_steps(high)}.")
        else:
            yield Finding("ok", "The sampler agrees with the trainer", f"{size}.")
    if refits := _series(history, "train/refit_mismatched_tensors"):
        if wrong := [step for step, count in refits.items() if count]:
            yield Finding(
                "error", "A refit went wrong", f"The sampler's weights were not the policy's {_steps(wrong)}."
            )
        else:
            yield Finding("ok", "Every refit was verified", "The sampler's checksums matched the policy's.")


def _gradients(history: History) -> Iterator[Finding]:
    if norms := _series(history, "train/grad_norm"):
        if skipped := [step for step, norm in norms.items() if not math.isfinite(norm)]:
            yield Finding("warning", "A gradient was not finite", f"The update was skipped {_steps(skipped)}.")
        else:
            yield Finding("ok", "Every gradient was finite", f"The largest norm was {max(norms.values()):.4g}.")


def findings(config: RunConfig, history: History) -> list[Finding]:
    return [*_reference(config, history), *_sampler(config, history), *_gradients(history)]


def verdict(found: list[Finding]) -> tuple[Level, str]:
    """The worst level, and one sentence."""
    wordings: dict[Level, str] = {"error": "Do not trust these numbers", "warning": "Take care"}
    for level, wording in wordings.items():
        if titles := [finding.title.lower() for finding in found if finding.level == level]:
            return level, f"{wording}: {'; '.join(titles)}."
    return ("ok", "Every check of the numerics passed.") if found else ("warning", "No update is on record to judge.")
