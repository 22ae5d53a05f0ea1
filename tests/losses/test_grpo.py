"""GRPO through the real packs and model, against a plain fp64 loop and against TRL."""

import functools
import math
import random
import statistics

import pytest
import torch

from nemo_rl_lite.algorithms.grpo.advantages import group_advantages, length_penalty, with_advantages
from nemo_rl_lite.algorithms.grpo.config import GRPOSection, LossConfig
from nemo_rl_lite.algorithms.grpo.loss import grpo_loss
from nemo_rl_lite.batch import Group, Totals, build_pack
from nemo_rl_lite.loss import LossInput
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.ops.logprobs import LogprobsWithEntropy, TokenLogprobs
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.rollout.episodes import Branch, Episode, Reward
from tests.support.oracle import assert_gradients_close, drift, stock_model
from tests.support.runs import load_policy
from tests.support.tiny import VOCABULARY, tiny_tokenizer

TEMPERATURE, WIDTH = 0.8, 12
BASE = {"reference_policy_kl_penalty": 0.3, "ratio_clip_min": 0.1, "ratio_clip_max": 0.15}
MASKING = {"importance_ratio_min": 0.9, "importance_ratio_max": 1.2}
CASES = {  # ours, and TRL's
    "token level": ({}, {"loss_type": "bnpo"}),
    "sequence level": ({"token_level_loss": False}, {"loss_type": "grpo"}),
    "dr_grpo": ({"fixed_length_normalizer": WIDTH}, {"loss_type": "dr_grpo"}),
    "gspo": (
        {"token_level_loss": False, "sequence_level_importance_ratios": True},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ),
    "truncated importance sampling": (
        {"use_importance_sampling_correction": True, "truncated_importance_sampling_ratio": 1.2},
        {
            "loss_type": "bnpo",
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_max": 1.2,
        },
    ),
    "cispo": ({"use_cispo": True}, {"loss_type": "cispo", "epsilon_high": 1.15}),
    "masked tokens": (
        MASKING | {"importance_ratio_mask": "token", "use_importance_sampling_correction": True},
        {
            "loss_type": "bnpo",
            "vllm_importance_sampling_mode": "token_mask",
            "vllm_importance_sampling_clip_min": 0.9,
            "vllm_importance_sampling_clip_max": 1.2,
        },
    ),
    "masked sequences": (MASKING | {"importance_ratio_mask": "sequence"}, None),  # TRL's takes the product
    "entropy": ({"entropy_coef": 0.7}, {"loss_type": "bnpo", "entropy_coef": 0.7}),
}


def logits_of(model, prompt, reply):
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE


def logprobs_of(model, prompt, reply):
    return logits_of(model, prompt, reply).log_softmax(1)[range(len(reply)), reply]


@pytest.fixture
def sequences(tiny_model):
    """Each is (prompt, reply, mask, advantage, the first pass's logprobs, the sampler's, the reference's)."""
    rng, made = random.Random(0), []
    reference, first = stock_model(tiny_model("llama"), torch.float64), drift(stock_model(tiny_model("llama"))).double()
    for prompt in ([rng.randrange(3, VOCABULARY) for _ in range(6)] for _ in range(3)):
        for _ in range(4):
            reply = [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(1, WIDTH))]
            mask = [True] + [rng.random() < 0.8 for _ in reply[1:]]
            old, ref = (logprobs_of(model, prompt, reply).detach() for model in (first, reference))
            sampled = old + torch.tensor([rng.gauss(0, 0.3) for _ in reply])
            made.append((prompt, reply, mask, rng.gauss(0, 1), old, sampled, ref))
    return made


def second_update(group, folder, sequences, settings):
    """Our metrics and gradients when the policy has left both the reference and the first pass."""
    groups = []
    for start in range(0, len(sequences), 4):
        prompts, replies, masks, advantages, _, sampled, _ = zip(*sequences[start : start + 4], strict=True)
        values = {
            "advantages": [[a] * sum(mask) for a, mask in zip(advantages, masks, strict=True)],
            "sampler_logprobs": [g[mask].tolist() for g, mask in zip(sampled, masks, strict=True)],
        }
        groups.append(Group(prompts[0], replies, masks, separable=True, values=values))
    policy, loss_fn = (
        load_policy(group, folder, tokens=20),
        functools.partial(grpo_loss, LossConfig(**BASE, **settings)),
    )
    policy.train_with(LogprobHead(Sampling(TEMPERATURE), with_entropy="entropy_coef" in settings))
    model = drift(group.worker.models["policy"].lm.model)
    _, groups = policy.forward_backward(groups, loss_fn, Sampling(TEMPERATURE), keep_as="old_logprobs")
    model.zero_grad()
    drift(model)
    metrics, _ = policy.forward_backward(groups, loss_fn, Sampling(TEMPERATURE))
    assert 0 < metrics["clip_fraction"] < 0.9
    assert 0 < metrics.get("importance_masked_fraction", 0.5) < 0.9
    return metrics, {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}


def k(x):
    return math.exp(x) - 1 - x


@pytest.mark.parametrize("case", CASES)
def test_loss_gradients_and_metrics_match_a_plain_fp64_loop(local_group, tiny_model, sequences, case):
    model, rows, gaps = drift(drift(stock_model(tiny_model("llama")))).double(), [], []
    entropies = []
    for prompt, reply, mask, advantage, old, sampled, ref in sequences:
        new, old, sampled, ref = (values[mask] for values in (logprobs_of(model, prompt, reply), old, sampled, ref))
        ratio = ((new - old).mean() if case == "gspo" else new - old).exp()
        objective = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.15) * advantage)
        weight = (old - sampled).exp().clamp(max=1.2) if case.startswith("truncated") else 1
        if case == "cispo":
            objective = ratio.detach().clamp(max=1.15) * advantage * new
        if case.startswith("masked"):
            own = (old - sampled).exp() if case == "masked tokens" else (old - sampled).mean().exp()
            weight = ((own >= 0.9) & (own <= 1.2)) * (own if case == "masked tokens" else 1)
        entropy = torch.distributions.Categorical(logits=logits_of(model, prompt, reply)[mask]).entropy()
        bonus = 0.7 * entropy if case == "entropy" else 0
        rows.append(0.3 * ((ref - new).exp() - (ref - new) - 1) - weight * objective - bonus)
        entropies += entropy.tolist()
        gaps += zip(sampled.tolist(), old.tolist(), (ref - new).tolist(), strict=True)
    if case in ("sequence level", "gspo"):
        loss = torch.stack([row.mean() for row in rows]).mean()
    else:
        loss = torch.cat(rows).sum() / (len(rows) * WIDTH if case == "dr_grpo" else len(gaps))
    loss.backward()

    metrics, gradients = second_update(local_group, tiny_model("llama"), sequences, CASES[case][0])
    assert_gradients_close(gradients, {name: parameter.grad for name, parameter in model.named_parameters()})
    definitions = {
        "kl_penalty": lambda g, p, x: k(x),
        "token_mult_prob_error": lambda g, p, x: math.exp(abs(g - p)),
        "gen_kl_error": lambda g, p, x: k(p - g),
        "policy_kl_error": lambda g, p, x: k(g - p),
        "js_divergence_error": lambda g, p, x: (
            sum(k(v - math.log((math.exp(g) + math.exp(p)) / 2)) for v in (g, p)) / 2
        ),
        "sampling_importance_ratio": lambda g, p, x: math.exp(p - g),
        "approx_entropy": lambda g, p, x: -math.exp(p - g) * p,
    }
    expected = {name: statistics.fmean(f(*gap) for gap in gaps) for name, f in definitions.items()}
    expected |= {"loss": loss.item(), "refit_logprob_max_abs_error": max(abs(g - p) for g, p, _ in gaps)}
    if case == "entropy":
        expected["entropy"] = statistics.fmean(entropies)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=5e-5)


@pytest.mark.parametrize("case", [case for case, (_, theirs) in CASES.items() if theirs])
def test_loss_and_gradients_match_trl(local_group, tiny_model, sequences, tmp_path, case):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    metrics, gradients = second_update(local_group, tiny_model("llama"), sequences, CASES[case][0])
    arguments = trl.GRPOConfig(
        str(tmp_path),
        **{"beta": 0.3, "epsilon": 0.1, "epsilon_high": 0.15, "use_bias_correction_kl": False, **CASES[case][1]},
        **{"temperature": TEMPERATURE, "max_completion_length": WIDTH, "use_cpu": True, "bf16": False, "report_to": []},
    )
    model = drift(drift(stock_model(tiny_model("llama"))))
    prompts = datasets.Dataset.from_list([{"prompt": "a"}])
    trainer = trl.GRPOTrainer(model, lambda **_: [], arguments, prompts, processing_class=tiny_tokenizer())
    trainer.use_vllm = "vllm_importance_sampling_mode" in CASES[case][1]  # which only turns its correction on

    def padded(column, dtype):
        rows = [torch.as_tensor(sequence[column], dtype=dtype) for sequence in sequences]
        return torch.stack([torch.nn.functional.pad(row, (0, WIDTH - len(row))) for row in rows])

    prompt_ids, replies = torch.tensor([sequence[0] for sequence in sequences]), padded(1, torch.long)
    inputs = {
        **{"prompt_ids": prompt_ids, "prompt_mask": torch.ones_like(prompt_ids), "completion_ids": replies},
        **{"completion_mask": (replies > 0).long(), "tool_mask": padded(2, torch.long)},
        "advantages": torch.tensor([sequence[3] for sequence in sequences]),
        **{f"{name}_per_token_logps": padded(4 + n, torch.float) for n, name in enumerate(("old", "sampling", "ref"))},
    }
    inputs["num_items_in_batch"] = inputs["tool_mask"].sum()
    loss = trainer.compute_loss(model.eval(), inputs)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=5e-5)
    assert_gradients_close(gradients, {name: parameter.grad for name, parameter in model.named_parameters()})


@pytest.mark.parametrize("gap", [-100.0, 100.0])
@pytest.mark.parametrize("case", CASES)
def test_log_ratios_of_100_stay_finite(case, gap):
    values = {"advantages": [[1.0], [-1.0]], "sampler_logprobs": [[-101 + 2 * gap]] * 2}
    pack, logprobs = build_pack([Group([1], [[2], [3]], values=values)]), torch.full((2,), -101.0, requires_grad=True)
    other, scores = logprobs.detach() + gap, LogprobsWithEntropy(logprobs, logprobs, torch.zeros(2).bool(), -logprobs)
    output = grpo_loss(LossConfig(**BASE, **CASES[case][0]), LossInput(pack, scores, other, other, Totals(1, 2, 2)))
    output.loss.backward()
    assert all(value.isfinite() for value in (output.loss, logprobs.grad.norm(), *output.metrics.values()))


def test_the_kl_term_reads_unfiltered_logprobs_and_the_ratio_filtered_ones():
    pack = build_pack([Group([1], [[2]], values={"advantages": [[0.0]], "sampler_logprobs": [[-1.0]]})])
    scores = TokenLogprobs(torch.tensor([-2.0]), torch.tensor([-1.0]), torch.tensor([True]))
    sums = grpo_loss(LossConfig(), LossInput(pack, scores, scores.logprobs, scores.filtered, Totals(1, 1, 1))).metrics
    assert [sums[name] for name in ("kl_penalty", "sampling_importance_ratio", "filtered_token_misses")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("leave_one_out", "normalize", "winner"),
    [(False, False, 0.75), (True, False, 1), (False, True, 1.5), (True, True, 2)],
)
def test_advantages_are_bounded_and_equal_rewards_give_exactly_zero(leave_one_out, normalize, winner):
    advantages = functools.partial(group_advantages, leave_one_out=leave_one_out, normalize=normalize)
    assert advantages([1, 0, 0, 0]) == pytest.approx([winner, *[-winner / 3] * 3], rel=1e-3)
    assert advantages([0.1] * 7) == [0.0] * 7
    assert advantages([0.1 + 0.2, 0.3, 0.3]) == pytest.approx([0] * 3, abs=1e-11)


def test_the_soft_length_penalty_is_trls():
    from trl.rewards import get_soft_overlong_punishment

    theirs = get_soft_overlong_punishment(20, 5)([[0] * length for length in range(1, 25)])
    ours = [-length_penalty(length, 20, GRPOSection(overlong_buffer_fraction=0.25)) for length in range(1, 25)]
    assert ours == pytest.approx(theirs)


def episode(tokens=1, **parts):
    branches = [Branch([1], logprobs=torch.zeros(tokens).numpy())]
    return Episode(None, (), [], branches, reward=Reward(sum(parts.values()), parts))


def test_the_length_penalty_tells_equal_rewards_apart():
    settings = GRPOSection(overlong_buffer_fraction=0.5, overlong_buffer_penalty=3, normalize_rewards=False)
    (group,) = with_advantages([[episode(2, a=1), episode(8, a=1)]], 1, settings, max_new_tokens=10)
    assert group.advantages == pytest.approx([1.8, -1.8])


def test_each_reward_is_normalized_apart_whatever_its_scale_and_where_it_applies():
    groups = [
        [episode(a=1000, b=0), episode(a=0, b=1), episode(a=0)],
        [episode(a=5, b=0), episode(a=5, b=0), episode(a=5, b=3)],
    ]
    settings = GRPOSection(normalize_each_reward=True, use_leave_one_out_baseline=False)
    got = [value for group in with_advantages(groups, 2, settings, {"b": 2}) for value in group.advantages]
    third, half = 3**-0.5, 2**-0.5
    sums = [2 * third - 2 * half, -third + 2 * half, -third, -2 * third, -2 * third, 4 * third]
    assert got == pytest.approx([value / statistics.stdev(sums) for value in sums], abs=1e-3)
