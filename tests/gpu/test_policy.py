"""The policy on a real device, through the in-process launcher."""

import pytest
import torch

from nemo_rl_lite.algorithms.grpo.config import GRPOConfig
from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.ops.checksum import checksum
from tests.support import user_functions
from tests.support.marks import slow_if_simulated
from tests.support.oracle import assert_gradients_close, drift, stock_loss_and_gradients
from tests.support.resuming import assert_same_run
from tests.support.runs import (
    DPO_LOSS,
    PRECISIONS,
    assert_exact_first_step,
    load_policy,
    local_config,
    read_metrics,
    trained,
)
from tests.support.tiny import random_pairs


@pytest.mark.parametrize(
    ("precision", "checkpointing", "compiled"),
    [
        *((precision, checkpointing, False) for precision in PRECISIONS for checkpointing in (False, True)),
        ("bfloat16-mixed", True, True),
        slow_if_simulated("float32", True, True),
        slow_if_simulated("bfloat16", True, True),
    ],
)
def test_reference_equals_policy(group, tiny_model, precision, checkpointing, compiled):
    assert_exact_first_step(
        load_policy(group, tiny_model("llama"), precision, checkpointing=checkpointing, compile=compiled)
    )


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2", "gpt2", "mixtral", "bamba"])
def test_families_are_exact_and_give_the_stock_gradients(group, tiny_model, family):
    assert_exact_first_step(load_policy(group, tiny_model(family), "bfloat16-mixed"))
    policy, pairs = load_policy(group, tiny_model(family)), random_pairs(6)
    model = drift(group.worker.models["policy"].lm.model)
    loss, gradients = stock_loss_and_gradients(tiny_model(family), pairs)
    assert policy.forward_backward(pairs, DPO_LOSS).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert_gradients_close({name: p.grad.full_tensor().cpu() for name, p in model.named_parameters()}, gradients)


def test_a_deterministic_run_repeats(cluster, tiny_model, tmp_path):
    policy = {"precision": "bfloat16-mixed", "deterministic": True}
    runs = [
        trained(local_config(tiny_model("llama"), tmp_path / name, policy=policy, cluster=cluster)) for name in "ab"
    ]
    assert len({(run / "model/model.safetensors").read_bytes() for run in runs}) == 1


@pytest.mark.parametrize("reference", ["offloaded", "precomputed"])
def test_a_reference_that_is_not_on_the_device_is_exact(cluster, tiny_model, tmp_path, reference):
    settings = {"dpo": {"reference": reference}, "policy": {"precision": "bfloat16-mixed"}, "cluster": cluster}
    _, first, second = read_metrics(trained(local_config(tiny_model("llama"), tmp_path, **settings)))
    assert first["train/ref_logprob_max_abs_diff"] == 0 < second["train/ref_logprob_max_abs_diff"]


@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_fp8_is_exact(group, device, tiny_model, family, checkpointing):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    settings = {"checkpointing": checkpointing, "fp8_cfg": {"enabled": True}}
    assert_exact_first_step(load_policy(group, tiny_model(family), "bfloat16-mixed", **settings))


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_resumed_run_is_the_unbroken_one(cluster, tiny_model, tmp_path, offloaded):
    policy = {"precision": "bfloat16", "deterministic": True, "dtensor_cfg": {"cpu_offload": offloaded}}

    def run(name, steps):
        settings = {"dpo": {"max_num_steps": steps, "val_period": 2}, "policy": policy, "cluster": cluster}
        return trained(local_config(tiny_model("llama"), tmp_path / name, **settings))

    run("resumed", 2)
    assert_same_run(run("resumed", 4), run("unbroken", 4))


def test_lora_is_exact(group, tiny_model):
    pytest.importorskip("peft")
    assert_exact_first_step(load_policy(group, tiny_model("llama"), "bfloat16", lora={"enabled": True}))


@pytest.mark.parametrize(("precision", "limit"), [("float32", 1.001), ("bfloat16", 1.1)])
def test_grpo_samples_what_the_trainer_scores_across_sleep_and_refit(cluster, tiny_model, tmp_path, precision, limit):
    generation = {"max_new_tokens": 12, "temperature": 0.7, "top_k": 200}
    policy = {"model_name": tiny_model("llama"), "precision": precision, "generation": generation}
    policy["optimizer"] = {"kwargs": {"lr": 3e-3}}
    schedule = {"max_num_steps": 3, "val_at_start": False, "rewards": [f"{user_functions.__file__}:vowels"]}
    schedule |= {"num_prompts_per_step": 3, "num_generations_per_prompt": 4}
    config = GRPOConfig(
        output_dir=str(tmp_path), policy=policy, grpo=schedule, cluster=cluster, logger={"wandb_enabled": False}
    )
    records = read_metrics(trained(config))
    assert max(record["train/token_mult_prob_error"] for record in records) < limit
    assert records[0]["train/kl_penalty"] == 0 < records[-1]["train/kl_penalty"]


def _sum_in_child(bucket, results):
    received = Transport(Link("CUDA IPC"), torch.device("cuda:0")).receive(bucket)
    results.put(checksum(received["weight"], bucket.dtype))


def test_a_bucket_reaches_another_process_through_cuda_ipc(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    weight, context = torch.randn(300, 70).bfloat16(), torch.multiprocessing.get_context("spawn")
    sender, results = Transport(Link("CUDA IPC"), torch.device("cuda:0")), context.Queue()
    bucket = Bucket({"weight": (300, 70)}, weight.dtype, {}, sender.send(weight.cuda().flatten()))
    (child := context.Process(target=_sum_in_child, args=(bucket, results))).start()
    assert results.get(timeout=120) == checksum(weight, weight.dtype)
    child.join()
