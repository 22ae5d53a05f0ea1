"""The recurrent operators over a pack, against fp64 a token at a time."""

import math
import random

import pytest
import torch

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.ops.recurrence import tree
from nemo_rl_lite.ops.recurrence.tree import Tree
from tests.support.operators import assert_near, both_ways
from tests.support.recurrence import cases

CPU = torch.device("cpu")
# Chains of segments that are shorter than a convolution, lengths on each side of a chunk's, and a lone token.
SEGMENTS = [
    Segment(*pair) for pair in [(1, None), (1, 0), (2, 1), (64, 2), (65, 2), (3, 4), (1, 5), (200, None), (63, 7)]
]
SEGMENTS += [Segment(5, 7), Segment(1, None)]
OPERATORS = pytest.mark.parametrize("name", ["delta rule", "mamba 2", "convolution"])


@OPERATORS
def test_outputs_and_gradients_are_near_fp64(name, monkeypatch):
    inputs, ours, plain = cases(SEGMENTS)[name]
    expected = both_ways(plain, inputs, torch.float64)
    for batch_tokens in (tree.BATCH_TOKENS, 128):  # which cuts the longest segment
        monkeypatch.setattr(tree, "BATCH_TOKENS", batch_tokens)
        assert_near(both_ways(lambda *own: ours(Tree(SEGMENTS, CPU), *own)[0], inputs), expected, 1e-5)

    orphans = Tree([Segment(length, None) for length, _ in SEGMENTS], CPU)
    with pytest.raises(AssertionError):
        assert_near(both_ways(lambda *own: ours(orphans, *own)[0], inputs), expected, 1e-2)


def test_fast_decays_lose_no_precision():
    (x, dt, a, *others), ours, plain = cases(SEGMENTS)["mamba 2"]
    inputs = [x, (10 * dt) ** 4, 100 * a, *others]  # a chunk's decays add up to thousands, and a few are near 0
    got = both_ways(lambda *own: ours(Tree(SEGMENTS, CPU), *own)[0], inputs)
    assert_near(got, both_ways(plain, inputs, torch.float64), 1e-5)


@pytest.mark.parametrize("name", ["delta rule", "mamba 2"])
def test_backward_keeps_the_inputs_and_one_state_for_each_parent(name):
    segments = [Segment(256, None), *[Segment(4, 0)] * 100]
    inputs, ours, _ = cases(segments)[name]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        ours(Tree(segments, CPU), *(x.clone().requires_grad_() for x in inputs))
    assert sum(storage.nbytes() for storage in kept.values()) < 1.05 * sum(x.nbytes for x in inputs)


def test_batches_are_few_bounded_and_mostly_tokens():
    rng = random.Random(0)
    segments = [Segment(9000, None), *(Segment(rng.randint(1, 1000), 0) for _ in range(32))]
    pack = Tree(segments, CPU)
    sizes = [math.prod(batch.shape) for batch in pack.padded.batches]
    assert max(sizes) <= tree.BATCH_TOKENS
    assert len(sizes) <= 12
    assert sum(sizes) < 1.25 * pack.starts[-1]
    assert [batch.shape for batch in pack.varlen.batches] == [(1, 9000), (1, pack.starts[-1] - 9000)]
