"""kernels/cpu/ against fp64 and PyTorch, built for this processor and for plain AVX2."""

import functools
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.config.schema import AdamWConfig
from nemo_rl_lite.ops import attention
from nemo_rl_lite.ops.adamw import adamw_step, sum_of_squares
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.elementwise import rope, swiglu
from nemo_rl_lite.ops.linear import matmul, recompute_in_backward, wide_linear
from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.ops.rms_norm import cpu as rms_norm_cpu
from nemo_rl_lite.ops.rms_norm import pytorch as rms_norm_torch
from tests.support.norms import EPS, SHAPES, assert_same_bits, norm_inputs
from tests.support.operators import ATTENTION_SCALE, assert_near, both_ways, noise, plain_attention

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True, params=["native", "haswell"])
def kernels(request):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the kernels need AVX2")
    library = cpu.build(request.param)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(cpu, "_library", lambda: library)
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


SIZES = st.sampled_from([1, 2, 5, 6, 7, 16, 47, 64, 65, 130, 385, 800])


@seeded
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans())
def test_a_matmul_is_near_fp64_in_every_layout(m, n, k, flip_a, flip_b):
    a, b, c = noise((m, k), (k, n), (m, n))
    a, b = (matrix.T.contiguous().T if flip else matrix for matrix, flip in ((a, flip_a), (b, flip_b)))
    exact = a.double() @ b.double()
    assert_near([matmul(a, b), matmul(a, b, add_to=c.clone())], [exact, exact + c])


def test_a_matmul_takes_slices_and_broadcasts_and_refuses_a_mismatch():
    a, b = noise((40, 60), (60, 90))
    for left, right in ((a[::2, ::3], b[:20, 5:]), (a[:1].expand(9, 60), b[:, :1].expand(60, 7)), (a[:, :1], b[:1])):
        assert_near([matmul(left, right)], [left.double() @ right.double()])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul(a, b[1:])


def test_a_tokens_matmul_depends_on_neither_its_neighbours_nor_threads():
    a, b = noise((131, 900), (700, 900))
    with threads(3):
        together = matmul(a, b.T)
    with threads(1):
        assert torch.equal(torch.cat([matmul(rows, b.T) for rows in a.split([1, 7, 123])]), together)


@st.composite
def forests(draw):
    lengths = draw(st.lists(st.sampled_from([1, 2, 9, 33, 97, 150]), min_size=1, max_size=5))
    return [Segment(n, draw(st.sampled_from([None, *range(own)]))) for own, n in enumerate(lengths)]


@seeded
@given(
    forests(),
    st.sampled_from([(1, 1), (6, 2), (4, 1)]),
    st.sampled_from([3, 8, 64, 80]),
    st.sampled_from([None, 1, 7, 40, 130]),
    st.sampled_from([None, 0.7, 50.0]),
)
def test_attention_is_near_fp64(segments, heads, width, window, softcap):
    contexts = Contexts(segments, CPU, window)
    inputs = noise(*((contexts.starts[-1], count, width) for count in (heads[0], heads[1], heads[1])))
    exact = both_ways(functools.partial(plain_attention, segments, window, softcap), inputs, torch.float64)
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(attention.BLOCK_SCORES, "cpu", 5000)  # so that a segment takes several blocks
        for attend in (attention.on_cpu, attention.by_blocks):
            ours = functools.partial(attend, contexts=contexts, scale=ATTENTION_SCALE, softcap=softcap)
            assert_near(both_ways(ours, inputs), exact, 2e-5)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (75, 2.0)])
def test_attentions_bits_depend_on_neither_threads_nor_where_a_sequence_is_cut(window, softcap):
    def run(*segments):
        contexts = Contexts(segments, CPU, window)
        attend = functools.partial(attention.on_cpu, contexts=contexts, scale=0.3, softcap=softcap)
        return both_ways(attend, noise((300, 6, 16), (300, 2, 16), (300, 2, 16)))

    with threads(3):
        whole = run(Segment(300, None))
    with threads(1):
        assert_same_bits(run(Segment(300, None)), whole)
    assert torch.equal(run(Segment(41, None), Segment(130, 0), Segment(129, 1))[0], whole[0])
    assert not torch.equal(run(Segment(41, None), Segment(130, 0), Segment(129, 0))[0], whole[0])


@pytest.mark.parametrize("unit_offset", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES, (1100, 24)], ids=str)
def test_the_norm_has_the_bits_of_the_pytorch_path(shape, unit_offset):
    x, weight, dy = norm_inputs(shape, torch.float32)

    def run(path):
        y, rstd = path.forward(x, weight, EPS, unit_offset, False)
        return y, rstd, *path.backward(dy, x, weight, rstd, unit_offset, False)

    assert_same_bits(run(rms_norm_cpu), run(rms_norm_torch))


@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_swiglu_is_near_fp64(size):
    gate, up = noise((211, 101), (211, 101))
    exact = both_ways(lambda gate, up: F.silu(gate) * up, (gate * size, up), torch.float64)
    assert_near(both_ways(swiglu, (gate * size, up)), exact)
    assert swiglu(torch.tensor([torch.nan]), torch.ones(1)).isnan()


def test_rope_has_the_stock_bits():
    x, cos, sin = noise((1, 3, 150, 44), (1, 150, 44), (1, 150, 44))
    stock = both_ways(lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0], [x])
    assert_same_bits(both_ways(lambda x: rope(x, cos, sin), [x]), stock)


@pytest.mark.parametrize("vocabulary", [1, 17, 50_001])
def test_the_head_is_near_fp64(vocabulary):
    inputs, targets = noise((9, 8), (vocabulary, 8)), torch.arange(9) * 7919 % vocabulary
    exact = both_ways(lambda h, w: -F.cross_entropy(h @ w.T, targets, reduction="none"), inputs, torch.float64)
    assert_near(both_ways(lambda h, w: token_logprobs(h, w, None, targets, LogitTransform()).logprobs, inputs), exact)
    with pytest.raises(IndexError, match="each token needs a target"):
        token_logprobs(*inputs, None, targets + vocabulary, LogitTransform())


def test_adamw_follows_torchs_in_fp64():
    weight, *gradients = noise(*[(70_003,)] * 4)
    exact, config = weight.double(), AdamWConfig(weight_decay=0.1, betas=(0.8, 0.95))
    optimizer = torch.optim.AdamW([exact], lr=0.01, betas=config.betas, weight_decay=0.1)
    state = {"mean": torch.zeros_like(weight), "mean_square": torch.zeros_like(weight), "step": torch.zeros(())}
    for gradient in gradients:
        exact.grad, before = gradient.double() * 0.5, weight.clone()
        optimizer.step()
        assert adamw_step(weight, gradient, state, config, 0.01, 0.5) == weight.ne(before).sum()
    assert_near([weight], [exact], 3e-7)
    assert sum_of_squares(weight).item() == pytest.approx(weight.double().square().sum().item(), rel=1e-13)


@pytest.mark.parametrize("changed", [False, True])
def test_a_remade_input_is_not_kept_unless_it_was_changed_in_place(changed):
    def run(call):
        def block(gate, up, weight):
            x = call(swiglu, gate, up)
            return wide_linear(x.mul_(2) if changed else x, weight, None)

        kept = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.data_ptr()) or t, lambda t: t):
            return both_ways(block, noise((5, 8), (5, 8), (3, 8))), len(kept)

    (remade, few), (plain, many) = run(recompute_in_backward), run(lambda function, *inputs: function(*inputs))
    assert_same_bits(remade, plain)
    assert (few, many) == (3 + changed, 4)
