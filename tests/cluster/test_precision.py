"""What each precision really does, on two workers."""

import itertools

import pytest
import torch
from torch import bfloat16, float32

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group
from tests.support.layouts import whole_gradients
from tests.support.marks import slow
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import PRECISIONS, load_policy
from tests.support.tiny import VOCABULARY, random_pairs
from tests.support.watching import start_watching, stop_watching

TABLE = {"float32": (float32, float32), "bfloat16-mixed": (float32, bfloat16), "bfloat16": (bfloat16, bfloat16)}
OUTSIDE = ("embed_tokens", "lm_head", "model.norm", "wte", "wpe", "ln_f")


def is_outside(name):
    return any(part in name for part in OUTSIDE)


@pytest.mark.parametrize("reduction", [float32, bfloat16], ids=["fp32 reduction", "bf16 reduction"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "untied llama", slow("gpt2")])
def test_operators_and_collectives_have_the_dtypes_of_the_table(workers, tiny_model, family, precision, reduction):
    stored, compute = TABLE[precision]
    settings = {"reference": None, "tokens": 4096, "grad_reduce_dtype": str(reduction).removeprefix("torch.")}
    policy = load_policy(workers, tiny_model(family), precision, **settings)
    workers.apply(start_watching)
    policy.forward_backward(random_pairs(5), sft_loss)
    held = workers.apply(
        lambda w: {n: (p.dtype, p.grad.dtype, p.numel()) for n, p in w.models["policy"].lm.named_parameters()}
    )[0]
    policy.step(1e-3)
    products, reduced, others = workers.apply(stop_watching)[1]

    assert {name: kinds[:2] for name, kinds in held.items()} == {
        n: (float32 if is_outside(n) else stored,) * 2 for n in held
    }
    outside, total = (sum(size for n, (*_, size) in held.items() if is_outside(n) or every) for every in (False, True))
    assert reduced == ({float32: total} if reduction == float32 else {float32: outside, bfloat16: total - outside})
    # The logits' gradient, as wide as the vocabulary, is the one operand that stays fp32 on a CPU.
    rounded = {is_bf16 for size, is_bf16 in products if size % VOCABULARY or size == 32 * VOCABULARY}
    assert rounded == {compute == bfloat16}
    assert others == {name: {float32} for name in ("embedding_dense_backward", "_log_softmax", "_fused_adamw_")}

    bits = {"weights": stored, "products": compute, "gradients": stored, "reduction": reduction, "optimizer": float32}
    assert policy.precision_metrics == {
        **{f"precision/layers/{role}_bits": 8 * dtype.itemsize for role, dtype in bits.items()},
        **{f"precision/embeddings/{role}_bits": 8 * compute.itemsize if role == "products" else 32 for role in bits},
    }


def test_the_three_precisions_give_three_curves_and_bfloat16_takes_less_memory(workers, tiny_model):
    def state_bytes(worker):
        tensors = [p.to_local() for p in worker.models["policy"].lm.parameters()] + [
            p.grad.to_local() for p in worker.models["policy"].lm.parameters()
        ]
        return sum(
            t.nbytes
            for t in (
                *tensors,
                *(t for state in worker.models["policy"].optimizer._state.values() for t in state.values()),
            )
        )

    curves, unchanged, sizes = {}, {}, {}
    for precision in PRECISIONS:
        policy, curves[precision] = load_policy(workers, tiny_model("llama"), precision, tokens=40, reference=None), []
        for step in range(8):
            curves[precision].append(policy.forward_backward(random_pairs(6), sft_loss).metrics["loss"])
            sizes[precision] = workers.apply(state_bytes)[0] if step else 0
            unchanged[precision] = policy.step(2e-4).metrics["unchanged_weight_fraction"]
    for first, second in itertools.combinations(curves.values(), 2):
        assert first[-1] != second[-1]
        assert first == pytest.approx(second, rel=5e-3)
    assert unchanged["float32"] < 0.01 > unchanged["bfloat16-mixed"]
    assert 0.2 < unchanged["bfloat16"] < 0.55  # the layers are 55% of this model
    assert sizes["bfloat16"] < 0.95 * sizes["bfloat16-mixed"]


@pytest.mark.parametrize("family", ["llama", "untied llama", slow("gpt2")])
def test_embedding_gradients_lose_nothing_to_bf16_reduction(workers, tiny_model, family):
    """With -s, this prints each table's error against fp64."""
    groups = [Group([5, 6, 7], [[8 + (n * k) % 5 for k in range(90)]]) for n in range(16)]  # few tokens, often repeated
    model = stock_model(tiny_model(family), torch.float64)
    (-torch.cat([stock_logprobs(model, group.prompt, group.continuations[0]) for group in groups]).mean()).backward()
    exact = {name: p.grad for name, p in model.named_parameters() if is_outside(name) and p.dim() == 2}

    def errors(precision, reduction, plant=None):
        policy = load_policy(
            workers, tiny_model(family), precision, reference=None, tokens=4096, grad_reduce_dtype=reduction
        )
        workers.apply(plant or id)
        policy.forward_backward(groups, sft_loss)
        got = whole_gradients(workers)
        found = {name: ((got[name] - want).norm() / want.norm()).item() for name, want in exact.items()}
        print(
            family, precision, reduction, "for embeddings too" * bool(plant), {n: f"{e:.1e}" for n, e in found.items()}
        )
        return found

    def reduce_embeddings_in_bf16(worker):
        worker.models["policy"].lm._get_fsdp_state()._fsdp_param_group._reduce_dtype = bfloat16

    for precision in ("bfloat16-mixed", "float32"):
        assert errors(precision, "bfloat16") == (found := errors(precision, "float32"))
    errors("bfloat16-mixed", "bfloat16", reduce_embeddings_in_bf16)
    assert max(found.values()) < 1e-5 < 1e-3 < min(errors("float32", "bfloat16", reduce_embeddings_in_bf16).values())
