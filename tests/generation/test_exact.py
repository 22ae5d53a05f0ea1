"""The exact sampler in the built-in engine. test_exact_vllm.py has it in vLLM."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.profiler import profile

from nemo_rl_lite.batch import Group
from nemo_rl_lite.generation.builtin import engine, paged
from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.ops import draw, linear
from nemo_rl_lite.ops.attention.paged import CPU_PAGE_TOKENS
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.tracking.run_folder import REPORT
from nemo_rl_lite.utils.errors import InputError, RunError
from tests.support.exactness import COLD, HOT, LORA, TOP_K, TOP_P, TURNS, assert_exact_steps
from tests.support.marks import slow
from tests.support.oracle import stock_logprobs, stock_model
from tests.support.runs import PRECISIONS, grpo_config, read_metrics, start_grpo, trained
from tests.support.sampling import as_lists, in_engines, sample_all, take_step

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma3", "gemma2", "gpt2", "phi", "phi3", "olmo2", "granite"]
OPTIONS = itertools.cycle([(COLD, TOP_P), (HOT, LORA), (TOP_K, *TURNS), (HOT, TOP_P, LORA, *TURNS)])


def cases():
    for family, precision in itertools.product(FAMILIES, PRECISIONS):
        is_in_ci = precision == "bfloat16" or family == "llama" or (family, precision) == ("gemma3", "bfloat16-mixed")
        marks = [] if is_in_ci else [pytest.mark.slow]
        yield pytest.param(family, precision, next(OPTIONS), marks=marks, id=f"{family}-{precision}")


@pytest.mark.parametrize(("family", "precision", "options"), list(cases()))
def test_every_token_has_the_trainers_bits_across_refits(tiny_model, tmp_path, family, precision, options):
    with start_grpo(grpo_config(tiny_model(family), tmp_path, f"precision={precision}", *options)) as grpo:
        assert_exact_steps(grpo)


def random_requests(lengths, copies, new_tokens, sampling=PLAIN):
    rng = random.Random(0)
    prompts = [[rng.randrange(3, 384) for _ in range(length)] for length in lengths]
    return [Request(prompt, seed, new_tokens, sampling) for seed, prompt in enumerate(prompts * copies)]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_prompts_in_chunks_give_the_stock_logprobs_whatever_the_batch(tiny_model, tmp_path, monkeypatch, family):
    requests = random_requests([1, 31, 32, 64, 333], copies=3, new_tokens=40)
    with start_grpo(grpo_config(tiny_model(family), tmp_path, "policy.max_total_sequence_length=400")) as grpo:
        together = grpo.sampler.generate(requests)
        groups = [Group(request.prompt, [done.tokens]) for request, done in zip(requests, together, strict=True)]
        outputs = grpo.policy.forward(groups, LogprobHead(PLAIN))
        monkeypatch.setattr(paged, "STEP_TOKENS", 50)
        monkeypatch.setattr(paged, "CACHE_TOKENS", 800)  # so that requests wait, and join as others finish
        assert as_lists(grpo.sampler.generate(requests[::-1])) == as_lists(together[::-1])
    stock = stock_model(tiny_model(family))
    for request, done, (output,) in zip(requests, together, outputs, strict=True):
        assert torch.equal(output.logprobs, torch.tensor(done.logprobs))
        expected = stock_logprobs(stock, request.prompt, done.tokens.tolist())
        assert done.logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4)


def plant_stock_norm(engine):
    norm = engine.model.model.layers[0].input_layernorm
    norm.forward = lambda x: norm.weight * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.variance_epsilon))


def test_one_stock_operator_stops_the_run(tiny_model, tmp_path):
    with start_grpo(grpo_config(tiny_model("wide llama"), tmp_path)) as grpo:
        take_step(grpo)
        in_engines(grpo, plant_stock_norm)
        with pytest.raises(RunError, match=r"not exact: the logprobs of \d+ token.* at step 2.*exact=false"):
            take_step(grpo)


def test_a_probe_that_differs_turns_the_check_off_or_is_refused(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(draw, "target_logprobs", lambda logits, tokens: logits.log_softmax(1).gather(1, tokens)[:, 0])
    with start_grpo(grpo_config(tiny_model("llama"), tmp_path)) as grpo:
        metrics = take_step(grpo)
    assert metrics["train/sampler_must_be_exact"] == 0 < metrics["train/sampler_mismatched_tokens"]
    assert "of a probe's 12 logprobs differ" in " ".join(capsys.readouterr().out.split())
    config = grpo_config(tiny_model("llama"), tmp_path / "new", "policy.generation.exact=true")
    with pytest.raises(InputError, match=r"exact=true cannot hold: .* logprobs differ"), start_grpo(config):
        pass


@pytest.mark.parametrize(
    ("family", "setting", "reason"),
    [
        ("mixtral", (), "experts"),
        ("bloom", (), "one sequence at a time"),
        ("bamba", (), "recurrent layers round"),
        slow("gpt_oss", (), "no sinks"),
        ("gelu llama", (), "PyTorch's gelu"),
        ("llama", ("policy.fp8_cfg.enabled=true", "precision=bfloat16"), "FP8"),
        ("llama", ("policy.generation.vllm_cfg.precision=bfloat16",), "not the policy's compute dtype"),
        ("llama", ("policy.generation.vllm_cfg.enforce_eager=false",), "compiles its own model"),
        ("llama", ("policy.generation.vllm_kwargs.kv_cache_dtype=fp8",), "kv_cache_dtype"),
    ],
)
def test_what_cannot_be_exact_says_why_and_true_is_refused(tiny_model, tmp_path, capsys, family, setting, reason):
    with start_grpo(grpo_config(tiny_model(family), tmp_path, *setting)) as grpo:
        assert take_step(grpo)["train/sampler_must_be_exact"] == 0
    assert reason in " ".join(capsys.readouterr().out.split()).partition("Exact sampler: off, since")[2]
    config = grpo_config(tiny_model(family), tmp_path / "new", *setting, "policy.generation.exact=true")
    with pytest.raises(InputError, match=f"exact=true cannot hold: .*{reason}"), start_grpo(config):
        pass


@pytest.mark.parametrize(
    "key",
    [
        "policy.compile=true",
        "policy.dtensor_cfg.tensor_parallel_size=2",
        "policy.generation.vllm_cfg.tensor_parallel_size=2",
    ],
)
def test_true_is_refused_for_a_setting_before_any_worker_starts(tiny_model, tmp_path, key):
    with pytest.raises(InputError, match=f"cannot hold: under {key.partition('=')[0]}"):
        start_grpo(grpo_config(tiny_model("llama"), tmp_path, key, "policy.generation.exact=true"))


def test_it_needs_our_cpu_kernels(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_library", lambda: "g++ is missing")
    config = grpo_config(tiny_model("llama"), tmp_path / "new", "policy.generation.exact=true")
    with pytest.raises(InputError, match=r"cannot hold: .*g\+\+ is missing"), start_grpo(config):
        pass


def test_a_cpu_with_amx_takes_our_matmul_to_be_exact_and_says_so(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(linear, "cpu_has_amx", lambda: True)
    monkeypatch.setattr(linear, "cpu_has_bf16_instructions", lambda: True)
    with start_grpo(grpo_config(tiny_model("llama"), tmp_path, "precision=bfloat16")) as grpo:
        assert_exact_steps(grpo, steps=2)
    assert "exact=false would let the linears use this CPU's AMX" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("overlapped", "claimed"), [(False, True), (True, False)])
def test_the_report_says_so_unless_the_sampler_lags(tiny_model, tmp_path, overlapped, claimed):
    folder = trained(grpo_config(tiny_model("llama"), tmp_path / "run", f"grpo.async_grpo.enabled={overlapped}"))
    assert ("The sampler is exact" in (folder / REPORT).read_text()) == claimed
    first, second = (step["train/sampler_mismatched_tokens"] for step in read_metrics(folder) if step["step"])
    assert first == 0
    assert (second == 0) == claimed


@pytest.mark.parametrize("exact", ["true", "false"])
def test_adapters_stay_unmerged_and_a_refit_sends_only_them(tiny_model, tmp_path, monkeypatch, exact):
    settings = "precision=bfloat16", "policy.generation.vllm_cfg.precision=bfloat16", f"policy.generation.exact={exact}"
    with start_grpo(grpo_config(tiny_model("llama"), tmp_path, LORA, *settings)) as grpo:
        (weights,) = in_engines(grpo, lambda engine: engine.weights)
        before = {name: parameter.clone() for name, parameter in weights.parameters.items()}
        sent = []
        receive = weights.transport.receive
        monkeypatch.setattr(weights.transport, "receive", lambda bucket: sent.extend(bucket.shapes) or receive(bucket))
        take_step(grpo)
        assert sent == [name for name in before if ".lora_" in name]
        changed = [name for name, parameter in weights.parameters.items() if not torch.equal(parameter, before[name])]
        assert changed == [name for name in before if ".lora_B." in name]

        weights.parameters["model.norm.weight"].add_(1)
        assert grpo.sampler.refit(version=1) == ["model.norm.weight"]  # frozen weights are still verified


@pytest.mark.parametrize("exact", ["true", "false"])
def test_a_batchs_memory_is_bounded_by_its_logits(tiny_model, tmp_path, monkeypatch, exact):
    def peak_bytes(most_logits):
        monkeypatch.setattr(engine, "CHUNK_ELEMENTS", most_logits)
        monkeypatch.setattr(paged, "CACHE_TOKENS", 400 * CPU_PAGE_TOKENS)  # the profiler counts untouched pages too
        config = grpo_config(tiny_model("wordy llama"), tmp_path, f"policy.generation.exact={exact}")
        requests = random_requests([4], copies=400, new_tokens=1, sampling=Sampling(top_p=0.9))
        with start_grpo(config) as grpo, profile(profile_memory=True) as recording:
            monkeypatch.setattr("nemo_rl_lite.ops.backends.heap._MIN_ELEMENTS", 1 << 40)  # the profiler sees no malloc
            (completions,) = in_engines(grpo, lambda engine: sample_all(engine, requests))  # nor another thread
        events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
        return sizes.cumsum(0).max(), [completion.tokens.tolist() for completion in completions]

    (bounded, tokens), (whole, same_tokens) = peak_bytes(1 << 18), peak_bytes(1 << 30)
    assert bounded < 400 * 4 * 20_000 / 2 < whole / 2
    assert tokens == same_tokens


def test_a_requests_random_numbers_are_its_seeds_stream():
    assert [draw.uniform_for(7, index) for index in range(100)] == np.random.default_rng(7).random(100).tolist()
