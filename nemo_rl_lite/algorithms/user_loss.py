"""A user's loss in place of an algorithm's, whose metrics and checks stay."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.loss import LossFunction, LossInput, LossOutput
from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.user_code import describe_failure, find_function


def _users_loss(label: str, function: Callable[..., Any], builtin: LossFunction, batch: LossInput) -> LossOutput:
    with torch.no_grad():
        standard = builtin(batch)
    try:
        given = function(batch)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise RunError(f"{label} failed: {describe_failure(error, function)}") from error
    own = given if isinstance(given, LossOutput) else LossOutput(given)
    for name, value in (("the loss", own.loss), *own.sums.items(), *own.maxima.items()):
        if not isinstance(value, Tensor) or value.dim():
            found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise RunError(f"{label} gave {found} for {name}; it should give a tensor of no dimensions")
    if batch.scores.logprobs.requires_grad and not own.loss.requires_grad:
        raise RunError(f"{label} gave a loss that does not depend on batch.scores")
    if taken := (own.sums.keys() | own.maxima.keys()) & {"loss", *standard.sums, *standard.maxima}:
        raise RunError(f"{label} gave the metric {min(taken)}, which the algorithm logs itself; name it otherwise")
    return LossOutput(own.loss, standard.sums | own.sums, standard.maxima | own.maxima)


def choose_loss(config: RunConfig, builtin: LossFunction) -> LossFunction:
    key, text = f"{config.algorithm}.loss", config.schedule.loss
    if text is None:
        return builtin
    return functools.partial(_users_loss, f"{key}: {text}", find_function("loss", key, text), builtin)
