"""Tests the settings that each need a vLLM engine of their own."""

import pytest

from nemo_rl_lite.utils.errors import InputError
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import ON_RAY, in_engines, take_step

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("family", "tp_size"),
    [("qwen2", 2), ("gpt2", 1), ("mixtral", 1)],
    ids=[
        "tensor parallel, untied and with biases",
        "transposed weights, with LoRA merged in",
        "experts that transformers fuses",
    ],
)
def test_other_layouts_are_refitted(tiny_model, tmp_path, family, tp_size):
    settings = ["policy.generation.backend=vllm", f"policy.generation.vllm_cfg.tensor_parallel_size={tp_size}"]
    settings += [f"policy.dtensor_cfg.lora_cfg.enabled={family == 'gpt2'}"]
    with start_grpo(grpo_config(tiny_model(f"wide {family}"), tmp_path, *ON_RAY, *settings)) as grpo:
        steps = [take_step(grpo) for _ in range(3)]
    assert max(metrics["train/token_mult_prob_error"] for metrics in steps) < 1.0002
    assert steps[-1]["train/kl_penalty"] > 1e-3


def kv_cache_bytes(engine):
    return engine.llm.llm_engine.vllm_config.cache_config.kv_cache_memory_bytes


def test_a_bf16_engine_under_an_fp32_trainer_is_blamed_on_its_dtype_once(tiny_model, tmp_path, capsys):
    settings = ["policy.generation.vllm_cfg.precision=bfloat16", "cluster.cpu_workers_per_node=2"]
    settings += ["policy.generation.vllm_cfg.cpu_kv_cache_mib=2048"]
    with start_grpo(grpo_config(tiny_model("wide llama"), tmp_path, *ON_RAY, *settings)) as grpo:
        assert all(1.001 < take_step(grpo)["train/token_mult_prob_error"] < 1.2 for _ in range(2))
        assert in_engines(grpo, kv_cache_bytes) == [256 * 2**20]  # a step could not fill more
    assert grpo.sampler.backend == "vllm"  # chosen by `auto`
    printed = capsys.readouterr().out
    assert printed.count("policy.generation.vllm_cfg.precision=float32") == 1
    assert "policy.precision=float32" not in printed  # the trainer does not round


def test_what_vllm_refuses_is_one_message(tiny_model, tmp_path):
    config = grpo_config(
        tiny_model("wide llama"), tmp_path, *ON_RAY, "policy.generation.vllm_cfg.tensor_parallel_size=3"
    )
    with pytest.raises(InputError, match=r"vLLM.*divisible") as caught, start_grpo(config):
        pass
    assert "\n" not in str(caught.value)
