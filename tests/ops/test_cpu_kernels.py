"""kernels/cpu/ against fp64 and PyTorch, built for this processor, for plain AVX2, and for an emulated AVX-512 BF16."""

import functools
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from nemo_rl_lite.batch import Segment
from nemo_rl_lite.config.schema import AdamWConfig
from nemo_rl_lite.ops import attention
from nemo_rl_lite.ops.activation import GELU_TANH, SILU, activate
from nemo_rl_lite.ops.adamw import adamw_step, join, split, sum_of_squares
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.attention.paged import AttentionLayer
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.elementwise import rope, swiglu
from nemo_rl_lite.ops.linear import matmul, recompute_in_backward, wide_linear
from nemo_rl_lite.ops.logprobs import LogitTransform, token_logprobs
from nemo_rl_lite.ops.rms_norm import cpu as rms_norm_cpu
from nemo_rl_lite.ops.rms_norm import pytorch as rms_norm_torch
from nemo_rl_lite.utils.compat.torch_ops import cpu_has_amx, cpu_has_bf16_instructions
from tests.support.norms import EPS, SHAPES, STYLES, assert_same_bits, norm_inputs
from tests.support.operators import ATTENTION_SCALE, assert_near, both_ways, noise, plain_attention
from tests.support.paging import attend_in_pieces

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
CPU = torch.device("cpu")
BF16 = torch.bfloat16
DTYPES = st.sampled_from([torch.float32, BF16])
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)


def noise_in(dtype, *shapes):
    return [tensor.to(dtype) for tensor in noise(*shapes)]


@pytest.fixture(
    scope="module", autouse=True, params=["native", "haswell", pytest.param("emulated", marks=pytest.mark.slow)]
)
def kernels(request):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the kernels need AVX2")
    with pytest.MonkeyPatch.context() as patches:
        if request.param == "emulated":
            patches.setattr(cpu, "_FLAGS", [*cpu._FLAGS, "-O1", f"-I{Path(__file__).with_name('avx512_bf16')}"])
        library = cpu.build("native" if request.param == "native" else "haswell")
        patches.setattr(cpu, "_library", lambda: library)
        yield request.param


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


SIZES = st.sampled_from([1, 2, 5, 6, 7, 16, 47, 64, 65, 130, 385, 800, 1283])


@settings(seeded, max_examples=100)
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans(), DTYPES)
def test_a_matmul_is_near_fp64_in_every_layout(m, n, k, flip_a, flip_b, dtype):
    a, b, c = noise((m, k), (k, n), (m, n))
    a, b = (matrix.T.contiguous().T if flip else matrix for matrix, flip in ((a, flip_a), (b, flip_b)))
    a, b = a.to(dtype), b.to(dtype)
    exact = a.double() @ b.double()
    assert_near([matmul(a, b), matmul(a, b, add_to=c.clone())], [exact, exact + c])
    assert_same_bits([wide_linear(a, b.T, None)], [matmul(a, b).to(dtype)])  # rounded once


@both_dtypes
def test_a_matmul_of_several_blocks_each_way_equals_its_parts(dtype):
    a, b = noise_in(dtype, (1300, 1211), (1300, 2070))
    with threads(1):
        whole = wide_linear(a.T, b.T, None)
    assert torch.equal(whole[-70:], wide_linear(a.T[-70:].contiguous(), b.T, None))
    assert torch.equal(whole[:, -70:], matmul(a.T, b[:, -70:]).to(dtype))


def test_the_dot_product_is_used_where_the_processor_has_it_and_no_amx(kernels):
    has_only_avx512 = cpu_has_bf16_instructions() and not cpu_has_amx()
    assert cpu.has_bf16_dot() == {"native": has_only_avx512, "haswell": False, "emulated": True}[kernels]


@pytest.mark.parametrize("rows", [3, 70])
def test_a_bf16_matmul_reads_nothing_past_an_odd_depth(rows):
    a, b = noise_in(BF16, (rows, 34), (34, 40))
    a[:, 33] = b[33] = torch.nan
    for left in (a, a.T.contiguous().T):
        for right in (b, b.T.contiguous().T):
            assert_near([matmul(left[:, :33], right[:33])], [a[:, :33].double() @ b[:33].double()])
            assert wide_linear(left, right.T, None).isnan().all()


@both_dtypes
def test_a_matmul_takes_slices_and_broadcasts_and_refuses_a_mismatch(dtype):
    a, b = noise_in(dtype, (40, 60), (60, 90))
    for left, right in ((a[::2, ::3], b[:20, 5:]), (a[:1].expand(9, 60), b[:, :1].expand(60, 7)), (a[:, :1], b[:1])):
        assert_near([matmul(left, right)], [left.double() @ right.double()])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul(a, b[1:])


@both_dtypes
@pytest.mark.parametrize("depth", [900, 1537])
def test_a_tokens_matmul_depends_on_neither_its_neighbours_nor_threads(dtype, depth):
    a, b = noise_in(dtype, (131, depth), (700, depth))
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


@seeded
@given(forests(), st.sampled_from([3, 8, 64, 80]), st.sampled_from([None, 7, 130]), st.sampled_from([None, 2.0]))
def test_bf16_attention_is_within_a_few_roundings_of_fp64(segments, width, window, softcap):
    contexts = Contexts(segments, CPU, window)
    inputs = noise_in(BF16, *((contexts.starts[-1], count, width) for count in (6, 2, 2)))
    exact = both_ways(functools.partial(plain_attention, segments, window, softcap), inputs, torch.float64)
    ours = functools.partial(attention.on_cpu, contexts=contexts, scale=ATTENTION_SCALE, softcap=softcap)
    for got, want in zip(both_ways(ours, inputs, BF16), exact, strict=True):
        assert got.dtype == BF16
        assert (got - want).norm() <= 2**-7 * want.norm() + 1e-4


@seeded
@given(forests(), st.sampled_from([None, 7]), DTYPES, st.data())
def test_attention_for_some_tokens_has_the_bits_of_attention_for_all(segments, window, dtype, data):
    whole = Contexts(segments, CPU, window)
    read = torch.tensor(sorted(data.draw(st.sets(st.integers(0, whole.starts[-1] - 1), min_size=1, max_size=4))))
    some = whole.for_tokens(read)
    rows = some.query_indices
    assert torch.isin(read, rows).all()
    assert rows[0] == read[0]
    inputs = noise_in(dtype, *((whole.starts[-1], count, 16) for count in (6, 2, 2)))
    expected = both_ways(lambda q, k, v: attention.on_cpu(q, k, v, whole, 0.3)[rows], inputs, dtype)
    ours = both_ways(lambda q, k, v: attention.on_cpu(q[rows], k, v, some, 0.3), inputs, dtype)
    assert torch.equal(ours[0], expected[0])
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    assert_near(ours, expected, tolerance)
    assert_near(both_ways(lambda q, k, v: attention.by_blocks(q[rows], k, v, some, 0.3), inputs), expected, tolerance)


@both_dtypes
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (75, 2.0)])
def test_attentions_bits_depend_on_neither_threads_nor_where_a_sequence_is_cut(window, softcap, dtype):
    def run(*segments):
        contexts = Contexts(segments, CPU, window)
        attend = functools.partial(attention.on_cpu, contexts=contexts, scale=0.3, softcap=softcap)
        return both_ways(attend, noise((300, 6, 16), (300, 2, 16), (300, 2, 16)), dtype)

    with threads(3):
        whole = run(Segment(300, None))
    with threads(1):
        assert_same_bits(run(Segment(300, None)), whole)
    assert torch.equal(run(Segment(41, None), Segment(130, 0), Segment(129, 1))[0], whole[0])
    assert not torch.equal(run(Segment(41, None), Segment(130, 0), Segment(129, 0))[0], whole[0])


@seeded
@given(
    st.sampled_from([(1, 1), (6, 2), (7, 1), (72, 1)]),
    st.sampled_from([3, 8, 64, 80]),
    st.sampled_from([None, 1, 7, 40]),
    st.sampled_from([None, 2.0]),
    st.sampled_from([5, 32, 128]),
    DTYPES,
)
def test_paged_attention_has_the_bits_of_attention_over_a_pack(heads, width, window, softcap, page_size, dtype):
    sequences = [noise_in(dtype, *((n, count, width) for count in (*heads, heads[1]))) for n in (1, 33, 140)]
    layer = AttentionLayer(heads[1], width, window, "our CPU kernel")
    with threads(3):
        paged = attend_in_pieces(sequences, layer, page_size, 0.3, softcap)
    packed = [
        attention.on_cpu(*qkv, Contexts([Segment(len(qkv[0]), None)], CPU, window), 0.3, softcap) for qkv in sequences
    ]
    assert_same_bits(paged, packed)


@both_dtypes
@pytest.mark.parametrize(
    ("ours", "stock"), [(SILU, F.silu), (GELU_TANH, functools.partial(F.gelu, approximate="tanh"))]
)
def test_an_activation_is_near_fp64_and_the_same_wherever_an_element_lies(ours, stock, dtype):
    (x,) = noise_in(dtype, (2111, 11))
    x = x * torch.logspace(-2, 3, 11).to(dtype)
    with threads(3):
        results = both_ways(functools.partial(activate, activation=ours), [x], dtype)
    assert_near(results, both_ways(stock, [x], torch.float64), 2e-6 if dtype == torch.float32 else 2**-7)
    assert torch.equal(torch.cat([activate(row, ours) for row in x.split(1)]), results[0])


def test_flash_gets_keys_from_a_whole_block_whatever_the_window():
    (call,) = Contexts([Segment(600, None), Segment(9, 0)], CPU, window=40).for_tokens(torch.tensor([600])).runs
    assert call.key_indices.tolist() == list(range(512, 609))


@both_dtypes
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("shape", [*SHAPES, (1100, 24)], ids=str)
def test_the_norm_has_the_bits_of_the_pytorch_path(shape, style, dtype):
    x, weight, dy = norm_inputs(shape, dtype)

    def run(path):
        y, rstd = path.forward(x, weight, EPS, *STYLES[style])
        return y, rstd, *path.backward(dy, x, weight, rstd, *STYLES[style])

    assert_same_bits(run(rms_norm_cpu), run(rms_norm_torch))


@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_swiglu_is_near_fp64(size):
    gate, up = noise((211, 101), (211, 101))
    exact = both_ways(lambda gate, up: F.silu(gate) * up, (gate * size, up), torch.float64)
    assert_near(both_ways(swiglu, (gate * size, up)), exact)
    assert swiglu(torch.tensor([torch.nan]), torch.ones(1)).isnan()


def test_bf16_swiglu_rounds_where_the_stock_one_does():
    inputs = noise_in(BF16, (211, 101), (211, 101))
    ours = both_ways(swiglu, inputs, BF16)
    assert (ours[0] == F.silu(inputs[0]) * inputs[1]).float().mean() > 0.999  # the exponentials' last bits differ
    assert_near(ours, both_ways(lambda gate, up: F.silu(gate) * up, inputs, torch.float64), 2**-7)


@both_dtypes
def test_rope_has_the_stock_bits(dtype):
    x, cos, sin = noise_in(dtype, (1, 3, 150, 44), (1, 150, 44), (1, 150, 44))
    stock = both_ways(lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0], [x], dtype)
    assert_same_bits(both_ways(lambda x: rope(x, cos, sin), [x], dtype), stock)
    cos, sin = noise(cos.shape, sin.shape)
    assert_same_bits([rope(x, cos, sin)], [apply_rotary_pos_emb(x, x, cos, sin)[0].to(dtype)])


def test_the_bf16_head_has_fp32_logprobs():
    inputs, targets = noise_in(BF16, (9, 64), (5003, 64)), torch.arange(9) * 7919 % 5003
    exact = both_ways(lambda h, w: -F.cross_entropy(h @ w.T, targets, reduction="none"), inputs, torch.float64)
    ours = both_ways(lambda h, w: token_logprobs(h, w, None, targets, LogitTransform()).logprobs, inputs, BF16)
    assert_near(ours[:1], exact[:1])
    assert_near(ours[1:], exact[1:], 2**-7)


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


def test_a_bf16_weight_and_its_remainder_step_as_the_fp32_weight_does():
    exact, *gradients = noise(*[(70_003,)] * 4)
    weight, remainder = torch.empty_like(exact, dtype=BF16), torch.empty_like(exact, dtype=torch.int16)
    split(exact, weight, remainder)
    states = [{"mean": exact * 0, "mean_square": exact.abs() * 0, "step": torch.zeros(())} for _ in range(2)]
    for gradient in gradients:
        gradient, before = gradient.to(BF16), weight.clone()
        adamw_step(exact, gradient.float(), states[0], AdamWConfig(), 1e-3, 0.5)
        changed = adamw_step(weight, gradient, states[1] | {"remainder": remainder}, AdamWConfig(), 1e-3, 0.5)
        assert 0 < changed == weight.ne(before).sum() < len(weight)
        assert torch.equal(join(weight, remainder), exact)
    assert sum_of_squares(weight) == sum_of_squares(weight.float())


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
