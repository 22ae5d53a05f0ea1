"""The exact sampler on a GPU, through the built-in engine: its operators, its bits and its cost."""

import functools
import random
import time
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import Group, Segment
from nemo_rl_lite.cluster.engines import Engines, EngineSpec
from nemo_rl_lite.cluster.local import LocalGroup
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.generation.builtin.engine import TransformersEngine
from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.model import logprob_model
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.ops.attention import flash, invariant, paged
from nemo_rl_lite.ops.attention.contexts import Contexts
from nemo_rl_lite.ops.invariance import batch_invariant
from nemo_rl_lite.ops.linear import matmul
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.errors import InputError
from tests.gpu.test_speed import ONE_BILLION, SMALL
from tests.support import user_functions
from tests.support.operators import ATTENTION_SCALE, assert_near, both_ways, noise, plain_attention
from tests.support.paging import attend_in_pieces
from tests.support.runs import load_policy, read_metrics, trained
from tests.support.timing import is_real_gpu
from tests.support.tiny import tiny_tokenizer

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_a_tokens_matmul_is_near_fp64_and_the_same_in_any_batch(gpu, dtype):
    shapes = [(3000, 4096, 1024), (3000, 14336, 4096)] if is_real_gpu(gpu) else [(131, 70, 65)]
    for m, k, n in shapes:
        a, b = (tensor.to(gpu, dtype) for tensor in noise((m, k), (n, k)))
        with batch_invariant(gpu):
            whole = matmul(a, b.T)
            parts = [matmul(rows, b.T) for rows in a.split([1, 7, 64, m - 72])]
        assert torch.equal(torch.cat(parts), whole)
        assert_near([whole.cpu()], [(a.double() @ b.double().T).cpu()], 1e-4)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k  # as before


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (BF16, 3e-2)], ids=str)
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (37, 2.0)])
def test_our_attention_is_near_fp64(gpu, window, softcap, dtype, tolerance):
    segments = [Segment(70, None), Segment(5, 0), Segment(1, 1), Segment(9, 0), Segment(3, None)]
    contexts = Contexts(segments, gpu, window)
    inputs = [tensor.to(dtype) for tensor in noise(*((contexts.starts[-1], heads, 40) for heads in (6, 2, 2)))]
    ours = functools.partial(invariant.invariant, contexts=contexts, scale=ATTENTION_SCALE, softcap=softcap)
    exact = both_ways(functools.partial(plain_attention, segments, window, softcap), inputs, torch.float64)
    assert_near(both_ways(ours, inputs, dtype, gpu), exact, tolerance)


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("path", ["flash", "flash on a torch without pages", "ours"])
def test_pages_give_the_bits_of_a_pack_that_shares_a_prompt(gpu, monkeypatch, path, window):
    if "without" in path:
        monkeypatch.setattr(paged, "has_paged_flash", lambda: False)
    prompt, reply, width = (1500, 700, 128) if is_real_gpu(gpu) else (300, 30, 8)
    qkv = [tensor.to(gpu, BF16) for tensor in noise(*((prompt + reply, heads, width) for heads in (2, 1, 1)))]
    contexts = Contexts([Segment(prompt, None), Segment(reply, 0)], gpu, window)
    softcap = 2.0 if path == "ours" else None
    packed = invariant.invariant(*qkv, contexts, 0.1, softcap) if softcap else flash.flash(*qkv, contexts, 0.1)
    layer = paged.AttentionLayer(1, width, window, "our batch-invariant kernel" if softcap else "FlashAttention")
    sequences = [qkv, [tensor[:9] for tensor in qkv]]
    whole, start = attend_in_pieces(sequences, layer, paged.GPU_PAGE_TOKENS, 0.1, softcap)
    assert torch.equal(whole, packed)
    assert torch.equal(start, packed[:9])


def grpo_config(cluster, model, folder, precision, exact=True, lora=False):
    generation = {"max_new_tokens": 5, "temperature": 0.7, "top_p": 0.9, "exact": exact}
    policy = {"model_name": model, "precision": precision, "generation": generation}
    policy |= {"optimizer": {"kwargs": {"lr": 3e-3}}, "dtensor_cfg": {"lora_cfg": {"enabled": lora}}}
    schedule = {"max_num_steps": 3, "val_at_start": False, "rewards": [f"{user_functions.__file__}:noisy_vowels"]}
    schedule |= {"num_prompts_per_step": 2, "num_generations_per_prompt": 3}
    data = {"train": {"data_path": str(folder.with_suffix(".jsonl"))}}
    folder.with_suffix(".jsonl").write_text("".join(f'{{"prompt": "What is {n}?"}}\n' for n in range(6)))
    sections = {"data": data, "cluster": cluster, "logger": {"wandb_enabled": False}}
    return GRPOConfig(output_dir=str(folder), policy=policy, grpo=schedule, **sections)


@pytest.mark.parametrize(
    ("family", "precision", "lora"),
    [
        ("llama", "float32", False),
        ("qwen2", "bfloat16-mixed", True),
        ("gemma3", "bfloat16", False),
        ("gemma2", "bfloat16", False),
    ],
)
def test_every_token_has_the_trainers_bits_across_sleep_and_refit(
    cluster, tiny_model, tmp_path, family, precision, lora
):
    if lora:
        pytest.importorskip("peft")
    records = read_metrics(trained(grpo_config(cluster, tiny_model(family), tmp_path / "run", precision, lora=lora)))
    assert [record["train/sampler_mismatched_tokens"] for record in records] == [0, 0, 0]
    assert [record["train/sampler_must_be_exact"] for record in records] == [1, 1, 1]
    assert records[0]["train/kl_penalty"] == 0 < records[-1]["train/kl_penalty"]


@pytest.mark.usefixtures("gpu")
def test_auto_leaves_it_off_and_says_so(cluster, tiny_model, tmp_path, capsys):
    pytest.importorskip("peft")
    folder = trained(grpo_config(cluster, tiny_model("llama"), tmp_path / "run", "float32", exact="auto", lora=True))
    assert "Exact sampler: off, since on GPUs it takes policy.generation.exact=true" in capsys.readouterr().out
    assert max(record["train/token_mult_prob_error"] for record in read_metrics(folder)) < 1.001


@pytest.mark.usefixtures("gpu")
def test_a_trainer_on_the_usual_kernels_fails_the_probe(cluster, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(logprob_model, "batch_invariant", lambda _: nullcontext())
    with pytest.raises(InputError, match="logprobs differ"):
        trained(grpo_config(cluster, tiny_model("wide llama"), tmp_path / "run", "bfloat16"))


def test_its_bits_and_its_cost_on_long_sequences(device, group, report, tmp_path):
    sizes, prompt, reply, copies = (ONE_BILLION, 700, 400, 16) if is_real_gpu(device) else (SMALL, 254, 4, 2)
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=BF16).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)  # an engine decodes what it samples
    rng = random.Random(0)
    prompts = [[rng.randrange(config.vocab_size) for _ in range(length)] for length in (prompt, prompt // 3)]
    sampling = Sampling(0.7, 0.95)
    repeated = [ids for ids in prompts for _ in range(copies)]
    requests = [Request(ids, seed, reply, sampling) for seed, ids in enumerate(repeated)]

    def seconds_of(function):
        """Times the second call. Each ends by reading a value."""
        function()
        started = time.perf_counter()
        return function(), time.perf_counter() - started

    for exact in (False, True):
        policy = load_policy(group, str(tmp_path), "bfloat16", 8192, reference=None, batch_invariant=exact)
        engine = LocalGroup(TransformersEngine(), group.on_gpus)
        engines = Engines(EngineSpec(GenerationConfig(), "transformers"), engine, lambda: Link("memory"))
        sampler = Sampler(engines, policy, prompt + reply, [], None)
        assert sampler.refit(version=0) == []
        completions, sampling_seconds = seconds_of(functools.partial(sampler.generate, requests))
        sampler.sleep()
        sampler.dispatcher.close()
        replies = [completion.tokens for completion in completions]
        groups = [Group(ids, replies[i * copies :][:copies], separable=True) for i, ids in enumerate(prompts)]
        outputs = policy.forward(groups, LogprobHead(sampling))
        computed = torch.cat([output.filtered for of_group in outputs for output in of_group])
        sampled = torch.cat([torch.from_numpy(completion.logprobs) for completion in completions])
        mismatched = int((computed != sampled).sum())
        _, training_seconds = seconds_of(functools.partial(policy.forward_backward, groups, sft_loss))
        times = f"sampling {sampling_seconds:.2f} s, forward and backward {training_seconds:.3f} s"
        report(f"exact={exact}: {mismatched} of {len(sampled)} tokens mismatched; {times}")
        assert (mismatched == 0) == exact
