"""Tests the settings that each need a vLLM engine of their own."""

import pytest

from nemo_rl_lite.utils.errors import InputError
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import ON_RAY, in_engines, take_step

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("family", "tp_size", "lora", "refit"),
    [
        pytest.param("qwen2", 2, True, "only the adapters", id="tensor parallel, untied, with biases and adapters"),
        pytest.param("qwen2", 2, False, "Refit: through", id="tensor parallel", marks=pytest.mark.slow),
        pytest.param("llama", 1, True, "only the adapters", id="tied, with adapters", marks=pytest.mark.slow),
        pytest.param("gpt2", 1, True, "takes no adapters", id="transposed weights, with LoRA merged in"),
        pytest.param("mixtral", 1, False, "its experts", id="experts that transformers fuses"),
        pytest.param("mixtral", 1, True, "takes no adapters", id="experts, with LoRA", marks=pytest.mark.slow),
    ],
)
def test_other_layouts_are_refitted(tiny_model, tmp_path, capsys, family, tp_size, lora, refit):
    settings = ["policy.generation.backend=vllm", f"policy.generation.vllm_cfg.tensor_parallel_size={tp_size}"]
    settings += [f"policy.dtensor_cfg.lora_cfg.enabled={lora}", "policy.dtensor_cfg.lora_cfg.dim=6"]
    settings += [f"policy.generation.exact={'auto' if family in ('qwen2', 'mixtral') else 'false'}"]
    with start_grpo(grpo_config(tiny_model(f"wide {family}"), tmp_path, *ON_RAY, *settings)) as grpo:
        steps = [take_step(grpo) for _ in range(3)]
    assert max(metrics["train/token_mult_prob_error"] for metrics in steps) < 1.0002
    assert steps[-1]["train/kl_penalty"] > 1e-3
    assert refit in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_enforce_eager_false_makes_vllm_compile(tiny_model, tmp_path):
    setting = "policy.generation.vllm_cfg.enforce_eager=false"
    with start_grpo(grpo_config(tiny_model("wide llama"), tmp_path, *ON_RAY, setting)) as grpo:
        assert in_engines(grpo, lambda engine: int(engine.llm.llm_engine.vllm_config.compilation_config.mode)) != [0]
        assert max(take_step(grpo)["train/token_mult_prob_error"] for _ in range(2)) < 1.0002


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


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["vllm_cfg.tensor_parallel_size=3"], "divisible"),
        pytest.param(["vllm_kwargs.max_num_sqs=3"], "max_num_sqs", marks=pytest.mark.slow),
        pytest.param(
            ["vllm_cfg.tensor_parallel_size=2", "vllm_kwargs.load_format=pt"], "weights", marks=pytest.mark.slow
        ),
    ],
    ids=["by its config", "an unknown argument", "in one of its processes"],
)
def test_what_vllm_refuses_is_one_message(tiny_model, tmp_path, settings, cause):
    config = grpo_config(tiny_model("wide llama"), tmp_path, *ON_RAY, *(f"policy.generation.{key}" for key in settings))
    with pytest.raises(InputError, match=f"vLLM.*{cause}") as caught, start_grpo(config):
        pass
    assert "\n" not in str(caught.value)
