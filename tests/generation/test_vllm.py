"""Tests the settings that each need a vLLM engine of their own. Only those with several processes run on Ray."""

import pytest

from nemo_rl_lite.utils.errors import InputError
from tests.support.forked import on_vllm
from tests.support.marks import long, slow
from tests.support.runs import grpo_config, start_grpo
from tests.support.sampling import NOT_EXACT, ON_RAY, in_engines, take_step

pytestmark = pytest.mark.vllm


def three_steps(grpo):
    return [take_step(grpo) for _ in range(3)]


def lora_settings(enabled):
    return f"policy.dtensor_cfg.lora_cfg.enabled={enabled}", "policy.dtensor_cfg.lora_cfg.dim=6"


def assert_refitted(steps):
    assert max(metrics["train/token_mult_prob_error"] for metrics in steps) < 1.0002
    assert steps[-1]["train/kl_penalty"] > 1e-3


@pytest.mark.parametrize(
    ("family", "lora", "refit"),
    [
        slow("llama", True, "adapters unmerged", id="tied, with adapters"),
        pytest.param("gpt2", True, "takes no adapters", id="transposed weights, with LoRA merged in"),
        pytest.param("mixtral", False, "its experts", id="experts that transformers fuses"),
        slow("mixtral", True, "takes no adapters", id="experts, with LoRA"),
    ],
)
def test_other_layouts_are_refitted(tiny_model, tmp_path, family, lora, refit):
    exact = [] if family == "mixtral" else [NOT_EXACT]
    steps, printed = on_vllm(three_steps, tiny_model(f"wide {family}"), tmp_path, *lora_settings(lora), *exact)
    assert_refitted(steps)
    assert refit in printed


@pytest.mark.parametrize(
    ("lora", "refit"), [long(True, "adapters unmerged", id="with adapters"), slow(False, "Refit: through", id="whole")]
)
def test_tensor_parallel_ranks_are_refitted_untied_and_with_biases(tiny_model, tmp_path, capsys, lora, refit):
    settings = *ON_RAY, "policy.generation.vllm_cfg.tensor_parallel_size=2", *lora_settings(lora)
    with start_grpo(grpo_config(tiny_model("wide qwen2"), tmp_path, *settings)) as grpo:
        assert_refitted(three_steps(grpo))
    assert grpo.sampler.backend == "vllm"  # chosen by `auto`
    assert refit in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_enforce_eager_false_makes_vllm_compile(tiny_model, tmp_path):
    setting = "policy.generation.vllm_cfg.enforce_eager=false"
    with start_grpo(grpo_config(tiny_model("wide llama"), tmp_path, *ON_RAY, setting)) as grpo:
        assert in_engines(grpo, lambda engine: int(engine.llm.llm_engine.vllm_config.compilation_config.mode)) != [0]
        assert max(take_step(grpo)["train/token_mult_prob_error"] for _ in range(2)) < 1.0002


def errors_and_cache_bytes(grpo):
    errors = [take_step(grpo)["train/token_mult_prob_error"] for _ in range(2)]
    return errors, in_engines(grpo, lambda engine: engine.llm.llm_engine.vllm_config.cache_config.kv_cache_memory_bytes)


def test_a_bf16_engine_under_an_fp32_trainer_is_blamed_on_its_dtype_once(tiny_model, tmp_path):
    settings = "policy.generation.vllm_cfg.precision=bfloat16", "policy.generation.vllm_cfg.cpu_kv_cache_mib=2048"
    (errors, cache_bytes), printed = on_vllm(errors_and_cache_bytes, tiny_model("wide llama"), tmp_path, *settings)
    assert all(1.001 < error < 1.2 for error in errors)
    assert cache_bytes == [256 * 2**20]  # a step could not fill more
    assert printed.count("policy.generation.vllm_cfg.precision=float32") == 1
    assert "policy.precision=float32" not in printed  # the trainer does not round


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        pytest.param(["vllm_cfg.tensor_parallel_size=3"], "divisible", id="by its config"),
        pytest.param(["vllm_kwargs.max_num_sqs=3"], "max_num_sqs", id="an unknown argument"),
    ],
)
def test_what_vllm_refuses_is_one_message(tiny_model, tmp_path, settings, cause):
    with pytest.raises(InputError, match=f"vLLM.*{cause}") as caught:
        on_vllm(three_steps, tiny_model("wide llama"), tmp_path, *(f"policy.generation.{key}" for key in settings))
    assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_so_is_a_failure_in_one_of_its_processes(tiny_model, tmp_path):
    settings = "policy.generation.vllm_cfg.tensor_parallel_size=2", "policy.generation.vllm_kwargs.load_format=pt"
    config = grpo_config(tiny_model("wide llama"), tmp_path, *ON_RAY, *settings)
    with pytest.raises(InputError, match=r"vLLM.*weights") as caught, start_grpo(config):
        pass
    assert "\n" not in str(caught.value)
