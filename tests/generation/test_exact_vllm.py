"""The exact sampler in real vLLM."""

import random
from dataclasses import replace

import pytest
import torch

from nemo_rl_lite.batch import Group
from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.utils.errors import RunError
from tests.support.exactness import COLD, HOT, LORA, TOP_K, TOP_P, TURNS, assert_exact_steps
from tests.support.forked import in_fork, on_vllm
from tests.support.marks import long, slow
from tests.support.resuming import assert_same_run
from tests.support.runs import PRECISIONS, grpo_config, start_grpo, trained
from tests.support.sampling import as_lists, in_engines, take_step, watch_scheduler

pytestmark = pytest.mark.vllm

VLLM = "policy.generation.backend=vllm"
LONG = "policy.max_total_sequence_length=256"
# A prefill in chunks that end inside a page, and a cache of little more than one sequence for each kind of layer.
CRAMPED = (
    "policy.generation.vllm_kwargs.max_num_batched_tokens=24",
    "policy.generation.vllm_kwargs.max_num_seqs=12",
    "policy.generation.vllm_kwargs.num_gpu_blocks_override=14",
)
CONTEXT_PARALLEL = "policy.dtensor_cfg.context_parallel_size=2"
OPTIONS = [(COLD, TOP_P, *TURNS), (HOT, LORA, TOP_P, *TURNS), (HOT, TOP_K, *TURNS), (COLD, LORA)]
IN_CI = {("qwen2", "bfloat16-mixed")}
FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma3", "gemma2"]


def cases():
    for row, family in enumerate(FAMILIES):
        for column, precision in enumerate(PRECISIONS):
            marks = [] if (family, precision) in IN_CI else [pytest.mark.slow]
            yield pytest.param(
                family, precision, OPTIONS[(row + column + 3) % 4], marks=marks, id=f"{family}-{precision}"
            )


def long_requests(sampling):
    rng = random.Random(0)
    system = [rng.randrange(3, 384) for _ in range(70)]
    return [Request(system + [5 + seed % 3] * (seed % 3 * 9), seed, 100, sampling) for seed in range(12)]


def plant_stock_activation(engine):
    (model,) = engine.llm.apply_model(lambda model: model.decoder.lm.model)
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(torch.nn.functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def assert_exact_however_scheduled(grpo):
    in_engines(grpo, watch_scheduler)
    assert_exact_steps(grpo)

    requests = long_requests(grpo.sampling)
    completions = grpo.sampler.generate(requests)
    groups = [Group(request.prompt, [done.tokens]) for request, done in zip(requests, completions, strict=True)]
    for done, (output,) in zip(completions, grpo.policy.forward(groups, LogprobHead(grpo.sampling)), strict=True):
        assert torch.equal(output.filtered, torch.tensor(done.logprobs))
    for seen in in_engines(grpo, lambda engine: engine.seen):
        assert min(seen["chunked prefills"], seen["cache hits"], seen["preemptions"]) > 0, seen
    # Alone, it goes to the last replica.
    uncached = grpo.sampler.generate([replace(requests[0], cache_salt="its own")])
    assert as_lists(uncached) == as_lists(completions[:1])


@pytest.mark.parametrize(("family", "precision", "options"), list(cases()))
def test_every_token_has_the_trainers_bits_however_it_is_scheduled(tiny_model, tmp_path, family, precision, options):
    settings = LONG, *CRAMPED, *options, f"precision={precision}"
    on_vllm(assert_exact_however_scheduled, tiny_model(family), tmp_path, *settings)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        long("gemma3", (HOT, LORA, TOP_P, *TURNS, "precision=bfloat16"), id="data parallel"),
        slow("qwen3", (HOT, TOP_K, CONTEXT_PARALLEL, *TURNS), id="context parallel"),
    ],
)
def test_so_it_has_on_two_replicas_that_two_workers_refit(tiny_model, tmp_path, family, options):
    on_ray = "cluster.launcher=ray", "cluster.cpu_workers_per_node=2", "policy.generation.cpu_replicas=2"
    with start_grpo(grpo_config(tiny_model(family), tmp_path, *on_ray, VLLM, LONG, *CRAMPED, *options)) as grpo:
        assert_exact_however_scheduled(grpo)


def train(folder, output_dir, steps, *settings):
    common = VLLM, LONG, "precision=bfloat16", TOP_P, "grpo.val_period=2", f"grpo.max_num_steps={steps}"
    return trained(grpo_config(folder, output_dir, *common, *settings))


@pytest.mark.long
def test_the_engine_and_a_resume_change_no_bit(tiny_model, tmp_path):
    folder = tiny_model("llama")
    in_fork(train, folder, tmp_path / "resumed", 2)
    resumed, _ = in_fork(train, folder, tmp_path / "resumed", 4, *CRAMPED)
    built_in, _ = in_fork(train, folder, tmp_path / "built in", 4, "policy.generation.backend=transformers")
    assert_same_run(resumed, built_in)


@pytest.mark.slow
def test_replicas_change_no_bit_of_a_run(tiny_model, tmp_path):
    folder = tiny_model("llama")
    on_two = train(folder, tmp_path / "two", 4, "cluster.launcher=ray", "policy.generation.cpu_replicas=2")
    assert_same_run(on_two, train(folder, tmp_path / "one", 4, "cluster.launcher=ray"))


def step_with_a_stock_operator(grpo):
    take_step(grpo)
    in_engines(grpo, plant_stock_activation)
    take_step(grpo)


@pytest.mark.slow
def test_one_stock_operator_stops_the_run(tiny_model, tmp_path):
    with pytest.raises(RunError, match=r"not exact: the logprobs of \d+ token"):
        on_vllm(step_with_a_stock_operator, tiny_model("llama"), tmp_path)
