"""Groups of token sequences, and the packs (micro-batches) that hold them with no padding and each prompt once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import Tensor

NO_TOKEN = -1  # may end a continuation, so that the hidden state of its last real token is read
MIN_SHARED_TOKENS = 8  # a shorter common prefix is not worth a segment's overhead


@dataclass(frozen=True)
class Group:
    """A prompt and its continuations. Each continuation has at least one scored token."""

    prompt: Sequence[int]
    continuations: Sequence[Sequence[int]]
    masks: Sequence[Sequence[bool]] | None = None  # which tokens of each continuation are scored; None is all
    separable: bool = False  # whether the loss lets its continuations lie in different packs
    values: Mapping[str, Sequence[Sequence[float]]] = field(default_factory=dict)  # for the loss, by scored token

    def select(self, chosen: Sequence[int]) -> "Group":
        """Returns the group with only these of its continuations."""
        return replace(
            self,
            continuations=[self.continuations[index] for index in chosen],
            masks=self.masks and [self.masks[index] for index in chosen],
            values={name: [values[index] for index in chosen] for name, values in self.values.items()},
        )

    def with_values(self, name: str, values: Sequence[Sequence[float]]) -> "Group":
        """Returns the group with one more value for each scored token of each continuation."""
        return replace(self, values={**self.values, name: values})

    def with_constants(self, name: str, constants: Sequence[float]) -> "Group":
        """Returns the group with one more value, which is the same for all of a continuation's tokens."""
        pairs = zip(constants, self.scored_lengths, strict=True)
        return self.with_values(name, [[constant] * length for constant, length in pairs])

    @property
    def scored_lengths(self) -> list[int]:
        if self.masks:
            return [int(sum(mask)) for mask in self.masks]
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

    def to(self, device: torch.device) -> "Pack":
        return replace(
            self,
            input_ids=to_device(self.input_ids, device),
            position_ids=to_device(self.position_ids, device),
            targets=to_device(self.targets, device),
            values={name: to_device(value, device) for name, value in self.values.items()},
        )

    def split_by_sequence(self, per_token: Tensor) -> tuple[Tensor, ...]:
        return per_token.split(list(self.scored_lengths))

    def sum_by_sequence(self, per_token: Tensor) -> Tensor:
        # index_add would use atomics on a GPU, whose order varies.
        return torch.stack([tokens.sum() for tokens in self.split_by_sequence(per_token)])

    def by_sequence(self, name: str) -> Tensor:
        """Returns a value that is constant along each sequence, once for each."""
        return torch.stack([tokens[0] for tokens in self.split_by_sequence(self.values[name])])


def common_prefix_length(prompts: Sequence[Sequence[int]]) -> int:
    length = 0
    for tokens in zip(*prompts, strict=False):
        if len(set(tokens)) > 1:
            break
        length += 1
    return length


class _PromptEnd(NamedTuple):
    segment: int
    token: int  # an index into the pack


@dataclass
class _PackBuilder:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)

    def add(self, tokens: Sequence[int], parent: int | None = None, first_position: int = 0) -> range:
        """Appends a segment, and returns its tokens' indices."""
        start = len(self.ids)
        self.ids.extend(tokens)
        self.positions.extend(range(first_position, first_position + len(tokens)))
        if len(tokens):
            self.segments.append(Segment(len(tokens), parent))
        return range(start, len(self.ids))

    def add_prompts(self, prompts: Sequence[Sequence[int]]) -> dict[int, _PromptEnd]:
        """Appends the prompts as a prefix tree, so that a common system prompt is stored once too."""
        ends = {}
        branches: list[tuple[Sequence[int], int | None, int]] = [(range(len(prompts)), None, 0)]
        for members, parent, start in branches:  # the list grows as it is read
            by_prefix = defaultdict(list)
            for index in members:
                by_prefix[tuple(prompts[index][start : start + MIN_SHARED_TOKENS])].append(index)
            for indices in by_prefix.values():
                stop = start + common_prefix_length([prompts[index][start:] for index in indices])
                segment = len(self.segments)
                added = self.add(prompts[indices[0]][start:stop], parent, start)
                ends.update(dict.fromkeys(indices, _PromptEnd(segment, added[-1])))
                longer = [index for index in indices if len(prompts[index]) > stop]
                branches.append((longer, segment, stop))
        return ends


def _scored_flags(group: Group) -> Iterator[bool]:
    masks = group.masks or [[True] * len(tokens) for tokens in group.continuations]
    return chain.from_iterable(masks)


def build_pack(groups: Sequence[Group], share_prompts: bool = True) -> Pack:
    """Lays groups end to end. Without `share_prompts`, each segment is one whole sequence."""
    builder = _PackBuilder()
    ends = builder.add_prompts([group.prompt for group in groups]) if share_prompts else {}
    predictors: list[int] = []
    for index, group in enumerate(groups):
        for continuation in group.continuations:
            if share_prompts:
                inputs = continuation[:-1]  # the last token predicts nothing
                added = builder.add(inputs, ends[index].segment, len(group.prompt))
                predictors += [ends[index].token, *added]
            else:
                inputs = continuation[:-1] if continuation[-1] == NO_TOKEN else continuation
                added = builder.add([*group.prompt, *inputs])
                predictors += added[len(group.prompt) - 1 :][: len(continuation)]

    targets = [token for group in groups for continuation in group.continuations for token in continuation]
    scored = [flag for group in groups for flag in _scored_flags(group)]
    values = {}
    for name in groups[0].values:
        flat = [value for group in groups for value in chain(*group.values[name])]
        values[name] = torch.tensor(flat, dtype=torch.float32)
    return Pack(
        input_ids=torch.tensor(builder.ids),
        position_ids=torch.tensor(builder.positions),
        segments=tuple(builder.segments),
        predictors=torch.tensor(list(compress(predictors, scored))),
        targets=torch.tensor(list(compress(targets, scored))),
        scored_lengths=tuple(length for group in groups for length in group.scored_lengths),
        values=values,
    )
