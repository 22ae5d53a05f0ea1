"""Heads: what a forward pass makes of the final hidden states. Full logits never leave one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from nemo_rl_lite.batch import NO_TOKEN, Group
from nemo_rl_lite.ops.divergence import Divergence, Teacher, token_divergences
from nemo_rl_lite.ops.logprobs import LogitTransform, LogprobsWithEntropy, TokenLogprobs, token_logprobs
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.ops.softmax import WHOLE, Softmax

# A NamedTuple of tensors, each with one entry for each scored token.
Output = TypeVar("Output", bound=tuple[Any, ...], covariant=True)


def map_output(function: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Applies a function to each tensor of a head's output."""
    return type(output)(*map(function, output))


class Unembedding(NamedTuple):
    """The language model's own output layer, or this rank's part of its vocabulary."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    softmax: Softmax = WHOLE
    score: Tensor | None = None  # (features,), in a reward model


class Head(Protocol[Output]):
    reads_vocabulary: ClassVar[bool] = True  # if so, ranks that split the vocabulary must get the same tokens

    def prepare(self, group: Group) -> Group:
        """Returns the group to pack. The head reads the hidden state that predicts each of its scored tokens."""
        return group

    def for_targets(self, indices: Tensor) -> "Head[Output]":
        """Returns the head for a rank that has only these of the pack's targets."""
        return self

    def __call__(self, hidden: Tensor, targets: Tensor, unembedding: Unembedding) -> Output:
        """Maps `hidden` (tokens, features) and `targets` (tokens,) to the outputs."""


@dataclass(frozen=True)
class LogprobHead(Head[TokenLogprobs | LogprobsWithEntropy]):
    """Gives the fp32 logprob of each scored token."""

    sampling: Sampling = PLAIN
    with_entropy: bool = False

    def __call__(
        self, hidden: Tensor, targets: Tensor, unembedding: Unembedding
    ) -> TokenLogprobs | LogprobsWithEntropy:
        weight, bias, transform, softmax, _ = unembedding
        return token_logprobs(hidden, weight, bias, targets, transform, self.sampling, softmax, self.with_entropy)


LOGPROBS = LogprobHead()


class Scalars(NamedTuple):
    values: Tensor  # fp32, one for each sequence


@dataclass(frozen=True)
class ScalarHead(Head[Scalars]):
    """Gives one number for each sequence: its last token's hidden state times `weight` (features,)."""

    reads_vocabulary = False
    weight: Tensor | None = None  # None is the model's own score

    def prepare(self, group: Group) -> Group:
        """Appends a placeholder as the only scored token, since the last real token is the one that predicts it."""
        continuations = [[*tokens, NO_TOKEN] for tokens in group.continuations]
        masks = [[False] * len(tokens) + [True] for tokens in group.continuations]
        values = {name: [own[-1:] for own in by_sequence] for name, by_sequence in group.values.items()}
        return Group(group.prompt, continuations, masks, group.separable, values)

    def __call__(self, hidden: Tensor, targets: Tensor, unembedding: Unembedding) -> Scalars:
        weight = unembedding.score if self.weight is None else self.weight
        assert weight is not None
        return Scalars(hidden.float() @ weight.to(hidden.device, torch.float32))


class HiddenStates(NamedTuple):
    states: Tensor  # (tokens, features), in the compute dtype


class HiddenHead(Head[HiddenStates]):
    """Gives what a head would read."""

    reads_vocabulary = False

    def __call__(self, hidden: Tensor, targets: Tensor, unembedding: Unembedding) -> HiddenStates:
        return HiddenStates(hidden)


class TokenDivergences(NamedTuple):
    """The scored tokens' logprobs, which have no gradient here, and their divergences from a teacher."""

    logprobs: Tensor
    filtered: Tensor
    missed: Tensor
    divergences: Tensor


@dataclass(frozen=True)
class DivergenceHead(Head[TokenDivergences]):
    divergence: Divergence
    sampling: Sampling = PLAIN  # for the logprobs alone
    teacher: Teacher | None = None  # a worker sets it for each pack

    def for_targets(self, indices: Tensor) -> "DivergenceHead":
        assert self.teacher
        return replace(self, teacher=self.teacher._replace(hidden=self.teacher.hidden[indices]))

    def __call__(self, hidden: Tensor, targets: Tensor, unembedding: Unembedding) -> TokenDivergences:
        assert self.teacher
        weight, bias, transform, softmax, _ = unembedding
        with torch.no_grad():
            own = token_logprobs(hidden, weight, bias, targets, transform, self.sampling, softmax)
        divergences = token_divergences(hidden, weight, bias, transform, self.teacher, self.divergence, softmax)
        return TokenDivergences(own.logprobs, own.filtered, own.missed, divergences)
