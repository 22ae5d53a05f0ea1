import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl_lite.batch import Group, Totals, build_pack
from nemo_rl_lite.packing import plan_packs

TOKENS = st.lists(st.integers(0, 99), min_size=1, max_size=12)
OPENINGS = st.sampled_from([[], [7] * 5, [7] * 9, [7] * 9 + [8] * 10, [7] * 9 + [9] * 8, [6] * 8])
PROMPTS = st.builds(list.__add__, OPENINGS, TOKENS) | OPENINGS.filter(bool)
GROUPS = st.lists(st.builds(Group, PROMPTS, st.lists(TOKENS, min_size=2, max_size=2)), min_size=1, max_size=14)
seeded = settings(derandomize=True, max_examples=80, deadline=None, database=None)


def contexts(pack):
    """For each scored token, the tokens that its row attends to, followed by the token itself."""
    pieces = [ids.tolist() for ids in pack.input_ids.split([segment.length for segment in pack.segments])]
    wholes, seen = [], []
    for segment, piece in zip(pack.segments, pieces, strict=True):
        before = [] if segment.parent is None else wholes[segment.parent]
        wholes.append(before + piece)
        seen += [before + piece[: row + 1] for row in range(segment.length)]
    assert pack.position_ids.tolist() == [len(context) - 1 for context in seen]
    return [[*seen[row], target] for row, target in zip(pack.predictors.tolist(), pack.targets.tolist(), strict=True)]


def expected_contexts(groups):
    return [[*g.prompt, *reply[: n + 1]] for g in groups for reply in g.continuations for n in range(len(reply))]


@seeded
@given(GROUPS, st.booleans())
def test_each_token_is_predicted_from_exactly_what_precedes_it(groups, share):
    pack = build_pack(groups, share)
    assert contexts(pack) == expected_contexts(groups)
    assert pack.scored_lengths == tuple(len(reply) for group in groups for reply in group.continuations)


@seeded
@given(GROUPS, st.integers(1, 5), st.integers(1, 90), st.none() | st.integers(1, 4), st.booleans())
def test_a_plan_holds_every_group_once_within_its_limits(groups, ranks, budget, most, share):
    plan = plan_packs(groups, ranks, budget, most, share)
    assert len(plan) == ranks
    assert len({len(packs) for packs in plan}) == 1
    real = [pack for packs in plan for pack in packs if not pack.is_filler]
    assert sorted(context for pack in real for context in contexts(pack)) == sorted(expected_contexts(groups))
    for pack in real:
        pairs = len(pack.scored_lengths) / 2
        assert pairs == 1 or (len(pack.input_ids) <= budget and pairs <= (most or pairs))
    if not share:
        assert {len(pack.segments) for packs in plan for pack in packs} == {2}


@seeded
@given(st.lists(st.tuples(PROMPTS, st.lists(PROMPTS, min_size=1, max_size=5)), min_size=1, max_size=4), st.booleans())
def test_branches_given_as_arrays_are_predicted_from_exactly_what_precedes_them(rows, share):
    groups = [Group(prompt, [np.array(ids, np.int32) for ids in replies], branches=True) for prompt, replies in rows]
    assert contexts(build_pack(groups, share)) == expected_contexts(groups)


def test_what_branches_begin_with_is_stored_once():
    opening = list(range(10, 20))
    pack = build_pack([Group([1, 2], [[*opening, 3, 4], [*opening, 5, 6]], branches=True)])
    assert pack.input_ids.tolist() == [1, 2, *opening, 3, 5]


def test_a_prompt_is_stored_once():
    assert build_pack([Group([1, 2], [[3, 4], [5, 6, 7]])]).input_ids.tolist() == [1, 2, 3, 5, 6]


def test_what_prompts_begin_with_is_stored_once_and_leaves_room_for_more():
    groups = [Group([*range(50), 100 + n], [[1, 2]]) for n in range(5)]
    ((pack,),) = plan_packs(groups, 1, 60)
    assert pack.input_ids.tolist() == [*range(50), *range(100, 105), *[1] * 5]


@pytest.mark.parametrize("budget", [100, 1000])
def test_ranks_get_like_loads(budget):
    groups = [Group([n] * length, [[1], [1]]) for n, length in enumerate((90, 10, 50, 50, 60, 40, 70, 30))]
    loads = [sum(len(pack.input_ids) for pack in packs) for packs in plan_packs(groups, 2, budget)]
    assert loads == pytest.approx([200, 200], abs=10)  # taking turns would give 270 and 130


MASKED = st.lists(st.tuples(st.integers(0, 99), st.booleans()), min_size=1, max_size=9).filter(
    lambda run: any(flag for _, flag in run)
)


@seeded
@given(
    st.lists(st.tuples(TOKENS, st.lists(MASKED, min_size=1, max_size=5)), min_size=1, max_size=6),
    st.integers(1, 3),
    st.integers(1, 60),
    st.booleans(),
)
def test_masked_separable_groups_keep_each_scored_token_with_its_context_and_value(rows, ranks, budget, share):
    groups, expected = [], []
    for prompt, runs in rows:
        ids, masks = ([[pair[side] for pair in run] for run in runs] for side in (0, 1))
        values = [[] for _ in runs]
        for own, tokens, mask in zip(values, ids, masks, strict=True):
            for n in (n for n, scored in enumerate(mask) if scored):
                own.append(len(expected))
                expected.append([*prompt, *tokens[: n + 1]])
        groups.append(Group(prompt, ids, masks, separable=True, values={"number": values}))
    plan = plan_packs(groups, ranks, budget, share_prompts=share)
    real = [pack for packs in plan for pack in packs if not pack.is_filler]
    found = sorted(pair for pack in real for pair in zip(pack.values["number"].tolist(), contexts(pack), strict=True))
    assert found == list(enumerate(expected))
    assert Totals.of(groups) == (len(rows), sum(len(pack.scored_lengths) for pack in real), len(expected))
    assert all(len(pack.scored_lengths) == 1 or len(pack.input_ids) <= budget for pack in real)
    assert share or {len(pack.segments) for packs in plan for pack in packs} == {1}
