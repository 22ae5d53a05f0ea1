"""The GPU's benchmarks. They print their figures, and fail only on a wrong result or a wait."""

import random
import time

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig

from nemo_rl_lite.batch import Group
from nemo_rl_lite.ops.rms_norm import rms_norm
from nemo_rl_lite.workers import trainer as worker
from tests.support.norms import EPS
from tests.support.oracle import BETA
from tests.support.runs import DPO_LOSS, PRECISIONS, load_policy
from tests.support.timing import is_real_gpu, microseconds
from tests.support.tiny import random_pairs

ONE_BILLION = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SMALL = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
STEPS, LR = 4, 5e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("hidden", [2048, 8192])
def test_rms_norm_beside_a_copy_and_torchs(device, report, hidden, dtype):
    x = torch.randn((1 << (27 if is_real_gpu(device) else 15)) // hidden, hidden, device=device, dtype=dtype)
    weight, copy = x[0].clone(), torch.empty_like(x)

    def plain(x, weight):
        return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS) * weight).to(dtype)

    torch.compiler.reset()
    compiled = torch.compile(plain)
    norms = {
        "ours": lambda: rms_norm(x, weight, EPS),
        "torch's": lambda: F.rms_norm(x, (hidden,), weight, EPS),
        "compiled": lambda: compiled(x, weight),
    }
    torch.testing.assert_close(norms["ours"](), plain(x, weight))
    copying = microseconds(device, lambda: copy.copy_(x))
    shares = ", ".join(f"{name} {copying / microseconds(device, norm):.0%}" for name, norm in norms.items())
    report(f"RMSNorm, {hidden} {dtype}, of a copy's {2 * x.nbytes / copying / 1e3:.0f} GB/s: {shares}")


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_host_does_not_wait_until_a_batchs_metrics_are_read(group, tiny_model, monkeypatch, precision):
    policy, as_floats = load_policy(group, tiny_model("wide llama"), precision), worker._as_floats
    policy.forward_backward(random_pairs(8), DPO_LOSS)
    monkeypatch.setattr(worker, "_as_floats", lambda metrics: torch.cuda.set_sync_debug_mode(0) or as_floats(metrics))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device="cuda").item()
        assert policy.forward_backward(random_pairs(8, seed=1), DPO_LOSS).metrics["loss"] > 0
    finally:
        torch.cuda.set_sync_debug_mode(0)


def padded_loop(folder, device):
    """fp32 weights under bf16 autocast, two pairs at a time. Returns a function that takes a step."""
    policy, reference = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    optimizer = torch.optim.AdamW(policy.parameters(), lr=LR, weight_decay=0, fused=True)

    def sums(model, ids, labels):
        with torch.autocast(device, torch.bfloat16):  # padding on the right needs no mask
            logits = model(ids, use_cache=False).logits
        return -F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none").view_as(ids).sum(1)

    def step(pairs):
        chosen_loss = 0
        for start in range(0, len(pairs), 2):
            sides = [(pair.prompt, reply) for pair in pairs[start : start + 2] for reply in pair.continuations]
            ids, labels = (
                torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, padding).to(device)
                for rows, padding in (
                    ([p + r[:-1] for p, r in sides], 0),
                    ([[-100] * (len(p) - 1) + r for p, r in sides], -100),
                )
            )
            with torch.no_grad():
                before = sums(reference, ids, labels)
            after = sums(policy, ids, labels)
            (-F.logsigmoid(BETA * ((after - before)[::2] - (after - before)[1::2])).sum() / len(pairs)).backward()
            chosen_loss -= after[::2].detach().sum() / len(pairs)
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return chosen_loss.item()

    return step


def test_a_dpo_step_beside_a_padded_loop(device, group, report, tmp_path):
    sizes, scale, batch = (ONE_BILLION, 32, 32) if is_real_gpu(device) else (SMALL, 1, 4)
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    rng = random.Random(0)

    def tokens(most):
        return [rng.randrange(config.vocab_size) for _ in range(rng.randint(2 * scale, most * scale))]

    pairs = [Group(tokens(32), [tokens(16), tokens(16)]) for _ in range(batch)]

    def timed(step):
        """The first step's loss on the chosen replies, and the fastest step's seconds. Each ends by reading a value."""
        marks, losses = [time.perf_counter()], []
        for _ in range(STEPS):
            losses.append(step(pairs))
            marks.append(time.perf_counter())
        return losses[0], min(map(float.__sub__, marks[1:], marks))

    expected, padded = timed(padded_loop(tmp_path, device))
    for compiled in (False, True):
        policy = load_policy(group, str(tmp_path), "bfloat16-mixed", tokens=256 * scale, compile=compiled)

        def step(pairs, policy=policy):
            return (policy.forward_backward(pairs, DPO_LOSS).metrics | policy.step(LR).metrics)["sft_loss"]

        loss, seconds = timed(step)
        assert loss == pytest.approx(expected, rel=5e-3)
        report(f"DPO, compile={compiled}: {seconds:.3f} s a step, {padded / seconds:.2f} times the padded loop")
