"""Runs a user's loss, and checks what it gives. The algorithm's own metrics and checks stay."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.loss import LossFunction, LossInput, LossOutput
from nemo_rl_lite.utils.compat.torch import is_out_of_memory
from nemo_rl_lite.utils.errors import RunError
from nemo_rl_lite.utils.user_code import describe_failure, find_function


def _check_scalars(label: str, output: LossOutput) -> None:
    for name, value in (("the loss", output.loss), *output.metrics.items()):
        if isinstance(value, Tensor) and value.dim() == 0:
            continue
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise RunError(f"{label} gave {found} for {name}; it should give a tensor of no dimensions")


def users_loss(
    label: str, function: Callable[..., Any], arguments: tuple[Any, ...], builtin: LossFunction, batch: LossInput
) -> LossOutput:
    """Returns `function(*arguments, batch)`, with the metrics of `builtin` added."""
    with torch.no_grad():
        standard = builtin(batch)
    try:
        given = function(*arguments, batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise RunError(f"{label} failed: {describe_failure(error, function)}") from error
    own = given if isinstance(given, LossOutput) else LossOutput(given)
    _check_scalars(label, own)
    if any(field.requires_grad for field in batch.scores) and not own.loss.requires_grad:
        raise RunError(f"{label} gave a loss that does not depend on batch.scores")
    taken = own.metrics.keys() & {"loss", *standard.metrics}
    if taken:
        raise RunError(f"{label} gave the metric {min(taken)}, which the algorithm logs itself; name it otherwise")
    return LossOutput(
        own.loss, standard.sums | own.sums, standard.maxima | own.maxima, standard.token_sums | own.token_sums
    )


def choose_loss(config: RunConfig, builtin: LossFunction) -> LossFunction:
    """Returns the loss that `ALGORITHM.loss` names, or else `builtin`."""
    text = config.schedule.loss
    if text is None:
        return builtin
    key = f"{config.algorithm}.loss"
    return functools.partial(users_loss, f"{key}: {text}", find_function("loss", key, text), (), builtin)
