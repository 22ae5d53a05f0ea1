"""Groups of tokens, and the packs that lay them end to end with no padding and each prompt stored once."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

MIN_SHARED_TOKENS = 8  # that prompts must begin with for a segment to be worth its overhead


@dataclass(frozen=True)
class Group:
    """A prompt and its continuations, none of them empty and each with a scored token."""

    prompt: Sequence[int]
    continuations: Sequence[Sequence[int]]
    masks: Sequence[Sequence[bool]] | None = None  # which tokens of each continuation are scored; None is all
    separable: bool = False  # whether the loss lets its continuations lie in different packs
    values: Mapping[str, Sequence[Sequence[float]]] = field(default_factory=dict)  # for the loss, by scored token

    def select(self, chosen: Sequence[int]) -> "Group":
        """The group with only these of its continuations."""
        return replace(
            self,
            continuations=[self.continuations[index] for index in chosen],
            masks=self.masks and [self.masks[index] for index in chosen],
            values={name: [values[index] for index in chosen] for name, values in self.values.items()},
        )

    @property
    def scored_lengths(self) -> list[int]:
        return [int(sum(mask)) for mask in self.masks] if self.masks else list(map(len, self.continuations))

    @property
    def sequence_lengths(self) -> list[int]:
        return [len(self.prompt) + len(continuation) for continuation in self.continuations]


class Totals(NamedTuple):
    """The size of a whole batch, over all packs and ranks."""

    groups: int
    sequences: int
    tokens: int  # scored ones

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "Totals":
        lengths = [length for group in groups for length in group.scored_lengths]
        return cls(len(groups), len(lengths), sum(lengths))


class Segment(NamedTuple):
    """A run of a pack's rows that attends to itself and, if it continues one, to all that its `parent` does."""

    length: int
    parent: int | None  # the number of an earlier segment


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would make the host wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if tensor.is_cpu and device.type == "cuda" else tensor


@dataclass(frozen=True)
class Pack:
    input_ids: Tensor
    position_ids: Tensor
    segments: tuple[Segment, ...]
    # Row rows[i] predicts targets[i]. They run sequence by sequence, with scored_lengths[s] entries for sequence s.
    predictors: Tensor  # stays on the host, which shares them out among ranks
    targets: Tensor
    scored_lengths: tuple[int, ...]
    values: dict[str, Tensor]  # the groups' values, one for each target
    is_filler: bool = False
    members: tuple[int, ...] = ()  # in a plan, the indices of its groups, counting each part of a split one

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: to_device(getattr(self, name), device) for name in ("input_ids", "position_ids", "targets")}
        values = {name: to_device(value, device) for name, value in self.values.items()}
        return replace(self, values=values, **tensors)  # type: ignore[arg-type]

    def sum_by_sequence(self, per_token: Tensor) -> Tensor:
        # index_add would use atomics on a GPU, whose order varies.
        return torch.stack([tokens.sum() for tokens in per_token.split(list(self.scored_lengths))])


def _common_length(prompts: Sequence[Sequence[int]]) -> int:
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))


def build_pack(groups: Sequence[Group], share_prompts: bool = True) -> Pack:
    """Without `share_prompts`, each segment is one whole sequence."""
    ids: list[int] = []
    positions: list[int] = []
    segments: list[Segment] = []
    rows: list[int] = []
    ends: dict[int, tuple[int, int]] = {}  # of each group's prompt: its last segment and row

    def add_segment(tokens: Sequence[int], parent: int | None = None, first_position: int = 0) -> range:
        ids.extend(tokens)
        positions.extend(range(first_position, first_position + len(tokens)))
        if len(tokens):
            segments.append(Segment(len(tokens), parent))
        return range(len(ids) - len(tokens), len(ids))

    # Prompts form a tree: what several begin with, such as a system prompt, is stored once too.
    branches: list[tuple[Sequence[int], int | None, int]] = [(range(len(groups)), None, 0)] if share_prompts else []
    for members, parent, start in branches:
        alike = defaultdict(list)
        for index in members:
            alike[tuple(groups[index].prompt[start : start + MIN_SHARED_TOKENS])].append(index)
        for indices in alike.values():
            prompts = [groups[index].prompt[start:] for index in indices]
            length, segment = _common_length(prompts), len(segments)
            ends |= dict.fromkeys(indices, (segment, add_segment(prompts[0][:length], parent, start)[-1]))
            branches.append(([i for i in indices if len(groups[i].prompt) > start + length], segment, start + length))

    for index, group in enumerate(groups):
        for continuation in group.continuations:
            if share_prompts:  # the last token predicts nothing
                rows += [ends[index][1], *add_segment(continuation[:-1], ends[index][0], len(group.prompt))]
            else:
                rows += add_segment([*group.prompt, *continuation])[len(group.prompt) - 1 : -1]

    targets = [token for group in groups for continuation in group.continuations for token in continuation]
    scored = [flag for group in groups for flag in chain(*group.masks or ([True] * n for n in group.scored_lengths))]
    return Pack(
        input_ids=torch.tensor(ids),
        position_ids=torch.tensor(positions),
        segments=tuple(segments),
        predictors=torch.tensor(list(compress(rows, scored))),
        targets=torch.tensor(list(compress(targets, scored))),
        scored_lengths=tuple(length for group in groups for length in group.scored_lengths),
        values={
            name: torch.tensor([value for group in groups for value in chain(*group.values[name])], dtype=torch.float32)
            for name in groups[0].values
        },
    )


def _parts(group: Group, max_tokens: int) -> Iterator[Group]:
    """Splits a separable group that is over the budget. Each part repeats the prompt."""
    chosen: list[int] = []
    size = len(group.prompt)
    for index, continuation in enumerate(group.continuations):
        if group.separable and chosen and size + len(continuation) - 1 > max_tokens:
            yield group.select(chosen)
            chosen, size = [], len(group.prompt)
        chosen.append(index)
        size += len(continuation) - 1
    yield group.select(chosen)


def _fill_bins(sizes: list[int], count: int, max_tokens: int, max_groups: int) -> list[list[int]] | None:
    """Longest first, each into the lightest bin with room. A group over the budget gets a bin to itself."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    with_room = [(0, b) for b in range(count)]  # a heap
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        _, lightest = heapq.heappop(with_room)
        if bins[lightest] and loads[lightest] + sizes[index] > max_tokens:
            return None
        bins[lightest].append(index)
        loads[lightest] += sizes[index]
        if len(bins[lightest]) < max_groups:
            heapq.heappush(with_room, (loads[lightest], lightest))
    return [sorted(bins[b]) for b in sorted(range(count), key=lambda b: -loads[b])]


def plan_packs(
    groups: Sequence[Group], ranks: int, max_tokens: int, max_groups: int | None = None, share_prompts: bool = True
) -> list[list[Pack]]:
    """Each rank's packs. Every forward is a collective, so all ranks get equally many, of like cost, or filler."""
    # Unshared sequences are each a forward of their own, so there the packs must hold equally many too.
    groups = [part for group in groups for part in _parts(group, max_tokens if share_prompts else 0)]
    max_groups = (max_groups or len(groups)) if share_prompts else 1
    shared = _common_length([group.prompt for group in groups])
    shared = shared if share_prompts and MIN_SHARED_TOKENS <= shared < max_tokens else 0  # once in each pack
    sizes = [len(group.prompt) - shared + sum(len(tokens) - 1 for tokens in group.continuations) for group in groups]
    max_tokens -= shared
    fewest = max(-(-sum(min(size, max_tokens) for size in sizes) // max_tokens), -(-len(groups) // max_groups))
    rounds = max(1, -(-fewest // ranks))
    while (bins := _fill_bins(sizes, rounds * ranks, max_tokens, max_groups)) is None:
        rounds += 1 + rounds // 16

    token = groups[0].prompt[:1]
    filler = replace(build_pack([Group(token, [token] * len(groups[0].continuations))], share_prompts), is_filler=True)
    packs = [
        replace(build_pack([groups[i] for i in members], share_prompts), members=tuple(members)) if members else filler
        for members in bins
    ]
    return [packs[rank::ranks] for rank in range(ranks)]
