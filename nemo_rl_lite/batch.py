"""Groups of token sequences, and the packs (micro-batches) that hold them with no padding and each prompt once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_TOKEN = -1  # may end a continuation, so that the hidden state of its last real token is read
NO_EXPERT = -1  # in a route, where the trainer's own router chooses
MIN_SHARED_TOKENS = 8  # a shorter common prefix is not worth a segment's overhead

# Lists or arrays. A rollout's tokens stay arrays from the engine to the pack.
Tokens = Sequence[int] | np.ndarray
Mask = Sequence[bool] | np.ndarray
Values = Sequence[float] | np.ndarray


class Routes(NamedTuple):
    """The experts that a sampler chose for a group's tokens. Each array is (tokens, layers with experts, top k)."""

    prompt: np.ndarray
    continuations: Sequence[np.ndarray]  # without each one's last token, which no forward pass has read


@dataclass(frozen=True)
class Group:
    """A prompt and its continuations. Each continuation has at least one scored token."""

    prompt: Sequence[int]
    continuations: Sequence[Tokens]
    masks: Sequence[Mask] | None = None  # which tokens of each continuation are scored; None is all
    separable: bool = False  # whether the loss lets its continuations lie in different packs
    values: Mapping[str, Sequence[Values]] = field(default_factory=dict)  # for the loss, by scored token
    branches: bool = False  # whether continuations may begin alike, and are packed as a prefix tree
    routes: Routes | None = None  # for router replay

    def select(self, chosen: Sequence[int]) -> "Group":
        """Returns the group with only these of its continuations."""
        routes = self.routes and Routes(self.routes.prompt, [self.routes.continuations[index] for index in chosen])
        return replace(
            self,
            continuations=[self.continuations[index] for index in chosen],
            masks=self.masks and [self.masks[index] for index in chosen],
            values={name: [values[index] for index in chosen] for name, values in self.values.items()},
            routes=routes,
        )

    def with_values(self, name: str, values: Sequence[Values]) -> "Group":
        """Returns the group with one more value for each scored token of each continuation."""
        return replace(self, values={**self.values, name: values})

    def with_constants(self, name: str, constants: Sequence[float]) -> "Group":
        """Returns the group with one more value, which is the same for all of a continuation's tokens."""
        pairs = zip(constants, self.scored_lengths, strict=True)
        return self.with_values(name, [[constant] * length for constant, length in pairs])

    @property
    def scored_lengths(self) -> list[int]:
        if self.masks:
            return [int(np.count_nonzero(mask)) for mask in self.masks]
        return [len(continuation) for continuation in self.continuations]

    @property
    def sequence_lengths(self) -> list[int]:
        return [len(self.prompt) + len(continuation) for continuation in self.continuations]


class Totals(NamedTuple):
    """The size of a global batch, over all packs and ranks."""

    groups: int
    sequences: int
    tokens: int  # scored ones

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Totals":
        lengths = [length for group in groups for length in group.scored_lengths]
        return cls(len(groups), len(lengths), sum(lengths))


class Segment(NamedTuple):
    """A run of a pack's tokens that attends to itself, and to all that its parent attends to."""

    length: int
    parent: int | None  # the index of an earlier segment


class Member(NamedTuple):
    """Where one of a pack's sequences lies in the global batch."""

    group: int
    continuation: int


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a GPU through pinned memory, so that the host does not wait."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


@dataclass(frozen=True)
class Pack:
    """One micro-batch. docs/architecture.md has a figure."""

    input_ids: Tensor
    position_ids: Tensor
    segments: tuple[Segment, ...]
    # The token at index predictors[i] predicts targets[i]. Both run sequence by sequence.
    predictors: Tensor  # stays on the host, which divides them among ranks
    targets: Tensor
    scored_lengths: tuple[int, ...]  # each sequence's number of targets
    values: dict[str, Tensor]  # the groups' values, one for each target
    is_filler: bool = False  # it only keeps its rank in step with the others' collectives
    needs_backward: bool = True  # false if its loss is known to have no gradient
    members: tuple[Member, ...] = ()  # one for each sequence; `plan_packs` sets them
    routes: Tensor | None = None  # int16 (tokens, layers with experts, top k): the sampler's experts, or NO_EXPERT

    def to(self, device: torch.device) -> "Pack":
        return replace(
            self,
            input_ids=to_device(self.input_ids, device),
            position_ids=to_device(self.position_ids, device),
            targets=to_device(self.targets, device),
            values={name: to_device(value, device) for name, value in self.values.items()},
            routes=None if self.routes is None else to_device(self.routes, device),
        )

    def split_by_sequence(self, per_token: Tensor) -> tuple[Tensor, ...]:
        return per_token.split(list(self.scored_lengths))

    def sum_by_sequence(self, per_token: Tensor) -> Tensor:
        # index_add would use atomics on a GPU, whose order varies.
        return torch.stack([tokens.sum() for tokens in self.split_by_sequence(per_token)])

    def by_sequence(self, name: str) -> Tensor:
        """Returns a value that is constant along each sequence, once for each."""
        return torch.stack([tokens[0] for tokens in self.split_by_sequence(self.values[name])])


def common_prefix_length(prompts: Sequence[Tokens]) -> int:
    if len(prompts) == 1:
        return len(prompts[0])
    length = 0
    for tokens in zip(*prompts, strict=False):
        if len(set(tokens)) > 1:
            break
        length += 1
    return length


class _Placed(NamedTuple):
    """Where a run of tokens lies in a pack."""

    segment: int | None  # its last
    indices: np.ndarray


def _joined(parts: Iterable[Tokens | Mask | Values], dtype: type) -> np.ndarray:
    arrays = [part if isinstance(part, np.ndarray) else np.fromiter(part, dtype) for part in parts]
    return np.concatenate(arrays, dtype=dtype, casting="same_kind")


@dataclass
class _PackBuilder:
    ids: list[Tokens] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    length: int = 0
    routes: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # indices, and their tokens' routes

    def add(self, tokens: Tokens, parent: int | None = None, first_position: int = 0) -> _Placed:
        """Appends a segment, unless there is no token."""
        indices = np.arange(self.length, self.length + len(tokens))
        if not len(tokens):
            return _Placed(parent, indices)
        self.ids.append(tokens)
        self.positions.append(np.arange(first_position, first_position + len(tokens)))
        self.segments.append(Segment(len(tokens), parent))
        self.length += len(tokens)
        return _Placed(len(self.segments) - 1, indices)

    def add_tree(self, sequences: Sequence[Tokens], root: int | None = None, first_position: int = 0) -> list[_Placed]:
        """Appends sequences as a prefix tree, so that what several begin with is stored once."""
        placed = [_Placed(root, np.arange(0))] * len(sequences)
        branches: list[tuple[Sequence[int], int]] = [(range(len(sequences)), 0)]
        for members, start in branches:  # the list grows as it is read
            by_prefix = defaultdict(list)
            for index in members:
                if len(sequences[index]) > start:
                    by_prefix[tuple(sequences[index][start : start + MIN_SHARED_TOKENS])].append(index)
            for indices in by_prefix.values():
                stop = start + common_prefix_length([sequences[index][start:] for index in indices])
                before = placed[indices[0]]
                added = self.add(sequences[indices[0]][start:stop], before.segment, first_position + start)
                so_far = _Placed(added.segment, np.concatenate([before.indices, added.indices]))
                for index in indices:
                    placed[index] = so_far
                branches.append((indices, stop))
        return placed

    def add_sharing_prompts(self, groups: Sequence[Group]) -> Iterator[np.ndarray]:
        """Appends the groups, and yields each continuation's predictors."""
        for group, prompt in zip(groups, self.add_tree([group.prompt for group in groups]), strict=True):
            inputs = [continuation[:-1] for continuation in group.continuations]  # the last token predicts nothing
            if group.branches:
                placed = self.add_tree(inputs, prompt.segment, len(group.prompt))
            else:
                placed = [self.add(tokens, prompt.segment, len(group.prompt)) for tokens in inputs]
            if group.routes:
                self.routes.append((prompt.indices, group.routes.prompt))
                self.routes += zip([own.indices for own in placed], group.routes.continuations, strict=True)
            yield from (np.concatenate([prompt.indices[-1:], own.indices]) for own in placed)

    def add_whole_sequences(self, groups: Sequence[Group]) -> Iterator[np.ndarray]:
        """Appends each sequence as one segment, and yields its predictors."""
        for group in groups:
            for index, continuation in enumerate(group.continuations):
                inputs = continuation[:-1] if continuation[-1] == NO_TOKEN else continuation
                added = self.add(_joined([group.prompt, inputs], np.int64))
                if group.routes:
                    self.routes.append((added.indices, group.routes.prompt))
                    self.routes.append((added.indices[len(group.prompt) :], group.routes.continuations[index]))
                yield added.indices[len(group.prompt) - 1 :][: len(continuation)]

    def joined_routes(self) -> Tensor | None:
        """Returns each token's route. A token that several sequences share takes that of the first."""
        if not self.routes:
            return None
        joined = np.full((self.length, *self.routes[0][1].shape[1:]), NO_EXPERT, np.int16)
        for indices, routes in reversed(self.routes):
            joined[indices[: len(routes)]] = routes
        return torch.from_numpy(joined)


def _masks(group: Group) -> Sequence[Mask]:
    return group.masks or [np.ones(len(tokens), bool) for tokens in group.continuations]


def build_pack(groups: Sequence[Group], share_prompts: bool = True) -> Pack:
    """Lays groups end to end. Without `share_prompts`, each segment is one whole sequence."""
    builder = _PackBuilder()
    add = builder.add_sharing_prompts if share_prompts else builder.add_whole_sequences
    predictors = _joined(add(groups), np.int64)
    targets = _joined((tokens for group in groups for tokens in group.continuations), np.int64)
    scored = _joined((mask for group in groups for mask in _masks(group)), bool)
    values = {}
    for name in groups[0].values:
        values[name] = torch.from_numpy(_joined((own for group in groups for own in group.values[name]), np.float32))
    return Pack(
        input_ids=torch.from_numpy(_joined(builder.ids, np.int64)),
        position_ids=torch.from_numpy(_joined(builder.positions, np.int64)),
        segments=tuple(builder.segments),
        predictors=torch.from_numpy(predictors[scored]),
        targets=torch.from_numpy(targets[scored]),
        scored_lengths=tuple(length for group in groups for length in group.scored_lengths),
        values=values,
        routes=builder.joined_routes(),
    )
