"""Splits a global batch into packs within a token budget, equally many for each data-parallel rank."""

import functools
import heapq
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nemo_rl_lite.batch import MIN_SHARED_TOKENS, Group, Member, Pack, Routes, build_pack, common_prefix_length

CHUNK_PACKS = 16  # that a rank is sent at a time, which bounds the driver's memory and the length of a call
Recipe = Callable[[], Pack]


class Packs(Sequence[Pack]):
    """One rank's packs. Those after the first chunk are built only when they are read, and are not kept."""

    def __init__(self, recipes: list[Recipe]) -> None:
        self._recipes = recipes
        self._first = [build() for build in recipes[:CHUNK_PACKS]]

    def __len__(self) -> int:
        return len(self._recipes)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return self._first[chosen] if chosen < len(self._first) else self._recipes[chosen]()


class _Part(NamedTuple):
    """A group, or those of its continuations that go into one pack."""

    group: Group
    members: list[Member]


def _split(group: Group, max_tokens: int) -> Iterator[list[int]]:
    """Yields the continuations of each part. Only a separable group that is over the budget has several."""
    chosen: list[int] = []
    size = len(group.prompt)
    for index, continuation in enumerate(group.continuations):
        inputs = len(continuation) - 1
        if group.separable and chosen and size + inputs > max_tokens:
            yield chosen
            chosen = []
            size = len(group.prompt)  # each part repeats the prompt
        chosen.append(index)
        size += inputs
    yield chosen


def _parts(groups: Sequence[Group], max_tokens: int) -> list[_Part]:
    parts = []
    for index, group in enumerate(groups):
        for chosen in _split(group, max_tokens):
            members = [Member(index, continuation) for continuation in chosen]
            parts.append(_Part(group.select(chosen), members))
    return parts


def _fill_bins(sizes: list[int], count: int, max_tokens: int, max_groups: int) -> list[list[int]] | None:
    """Puts each size, largest first, into the lightest bin. Returns the bins, heaviest first, or None if too few.

    A size over the budget gets a bin to itself.
    """
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    with_room = [(0, number) for number in range(count)]  # a heap
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        _, lightest = heapq.heappop(with_room)
        if bins[lightest] and loads[lightest] + sizes[index] > max_tokens:
            return None
        bins[lightest].append(index)
        loads[lightest] += sizes[index]
        if len(bins[lightest]) < max_groups:
            heapq.heappush(with_room, (loads[lightest], lightest))
    heaviest_first = sorted(range(count), key=lambda number: -loads[number])
    return [sorted(bins[number]) for number in heaviest_first]


def _balance(sizes: list[int], ranks: int, max_tokens: int, max_groups: int) -> list[list[int]]:
    """Fills about the fewest bins that are a multiple of `ranks`."""
    tokens = sum(min(size, max_tokens) for size in sizes)
    fewest = max(math.ceil(tokens / max_tokens), math.ceil(len(sizes) / max_groups))
    per_rank = max(1, math.ceil(fewest / ranks))
    while True:
        bins = _fill_bins(sizes, per_rank * ranks, max_tokens, max_groups)
        if bins is not None:
            return bins
        per_rank += 1 + per_rank // 16


def _build(parts: list[_Part], share_prompts: bool, needs_backward: bool) -> Pack:
    pack = build_pack([part.group for part in parts], share_prompts)
    members = tuple(member for part in parts for member in part.members)
    return replace(pack, members=members, needs_backward=needs_backward)


def _filler(like: Group, share_prompts: bool, needs_backward: bool = True) -> Pack:
    token = like.prompt[:1]
    count = len(like.continuations)
    routes = like.routes and Routes(like.routes.prompt[:1], [like.routes.prompt[:0]] * count)
    group = Group(token, [token] * count, routes=routes)
    return replace(build_pack([group], share_prompts), is_filler=True, needs_backward=needs_backward)


def plan_packs(
    groups: Sequence[Group],
    ranks: int,
    max_tokens: int,
    max_groups: int | None = None,
    share_prompts: bool = True,
    without_gradient: Collection[int] = (),
) -> list[Packs]:
    """Returns each rank's packs. Every forward is a collective, so a rank with too few gets filler.

    The groups at the indices `without_gradient` come last, in packs of their own that need no backward pass.
    """
    # Unshared sequences are each a forward of their own, so there the packs must hold equally many too.
    parts = _parts(groups, max_tokens if share_prompts else 0)
    max_groups = (max_groups or len(parts)) if share_prompts else 1
    trained = [part for part in parts if part.members[0].group not in without_gradient]
    untrained = [part for part in parts if part.members[0].group in without_gradient]

    if trained:
        recipes = _pack(trained, ranks, max_tokens, max_groups, share_prompts, needs_backward=True)
    else:  # the optimizer still steps, on a gradient of zeros
        recipes = [functools.partial(_filler, parts[0].group, share_prompts)] * ranks
    if untrained:
        recipes += _pack(untrained, ranks, max_tokens, max_groups, share_prompts, needs_backward=False)
    return [Packs(recipes[rank::ranks]) for rank in range(ranks)]


def _pack(
    parts: list[_Part], ranks: int, max_tokens: int, max_groups: int, share_prompts: bool, needs_backward: bool
) -> list[Recipe]:
    """Plans a multiple of `ranks` packs, the heaviest first."""
    shared = common_prefix_length([part.group.prompt for part in parts])  # stored once in each pack
    if not (share_prompts and MIN_SHARED_TOKENS <= shared < max_tokens):
        shared = 0
    sizes = []
    for group, _ in parts:
        inputs = sum(len(tokens) - 1 for tokens in group.continuations)
        sizes.append(len(group.prompt) - shared + inputs)

    recipes: list[Recipe] = []
    for indices in _balance(sizes, ranks, max_tokens - shared, max_groups):
        if indices:
            own = [parts[index] for index in indices]
            recipes.append(functools.partial(_build, own, share_prompts, needs_backward))
        else:
            recipes.append(functools.partial(_filler, parts[0].group, share_prompts, needs_backward))
    return recipes
