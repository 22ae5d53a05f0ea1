"""Short ways to start our own code."""

import functools
import itertools
import json
import math
from pathlib import Path

import pytest

from nemo_rl_lite import run
from nemo_rl_lite.algorithms.dpo.config import DPOConfig, DPOSection
from nemo_rl_lite.algorithms.dpo.loss import dpo_loss
from nemo_rl_lite.cluster.model import load_model
from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.runner.prepare import prepare_run
from tests.support.tiny import random_pairs
from tests.support.workers import unload_all

DPO_LOSS = functools.partial(dpo_loss, DPOSection())
PRECISIONS = ["float32", "bfloat16-mixed", "bfloat16"]
# Left to choose, a GPU would recompute no layer of a tiny model.
EVERY_LAYER_RECOMPUTED = {"activation_checkpointing": True, "recomputed_layers": 1000}


def load_policy(
    workers,
    folder,
    precision="float32",
    tokens=128,
    checkpointing=False,
    reference="resident",
    lora=(),
    mesh=(),
    name="policy",
    trainable=True,
    alone=True,
    batch_invariant=False,
    **settings,
):
    recomputing = EVERY_LAYER_RECOMPUTED if checkpointing else {}
    settings |= {
        "sequence_packing": {"train_mb_tokens": tokens},
        "dtensor_cfg": {**recomputing, "lora_cfg": dict(lora), **dict(mesh)},
    }
    if alone:
        workers.apply(unload_all)
    return load_model(
        workers,
        PolicyConfig(model_name=folder, precision=precision, **settings),
        reference,
        seed=0,
        sample=random_pairs(8, seed=1),
        name=name,
        trainable=trainable,
        batch_invariant=batch_invariant,
    )


def assert_exact_first_step(policy):
    groups = random_pairs(7)
    assert policy.evaluate(groups, DPO_LOSS)["ref_logprob_max_abs_diff"] == 0.0
    first = policy.forward_backward(groups, DPO_LOSS).metrics
    assert first["ref_logprob_max_abs_diff"] == 0.0
    assert math.isclose(first["loss"], math.log(2), rel_tol=3e-7)
    assert 0 < policy.step(1e-3).grad_norm < math.inf
    # So the two really are different models, and the gradient pointed the right way.
    second = policy.evaluate(groups, DPO_LOSS)
    assert second["ref_logprob_max_abs_diff"] > 0
    assert second["loss"] < first["loss"]


def trained(config):
    return run(config).output_dir


def local_config(folder, output_dir, *, dpo=(), policy=(), data=(), **sections):
    sections = {"cluster": {"launcher": "local", "gpus_per_node": 0}, "logger": {"wandb_enabled": False}} | sections
    policy = {"model_name": folder, "precision": "float32", "optimizer": {"kwargs": {"lr": 1e-3}}} | dict(policy)
    dpo = {"max_num_steps": 2} | dict(dpo)
    return DPOConfig(output_dir=str(output_dir), dpo=dpo, policy=policy, data=dict(data), **sections)


def grpo_config(folder, output_dir, *overrides):
    """A random model earns rewards that differ, and finishes some completions."""
    rewards = Path(__file__).with_name("user_functions.py")
    settings = [f"policy.model_name='{folder}'", f"output_dir='{output_dir}'", f"grpo.rewards=['{rewards}:vowels']"]
    settings += ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false", "precision=float32"]
    settings += ["grpo.max_num_steps=2", "grpo.num_prompts_per_step=3", "grpo.num_generations_per_prompt=4"]
    settings += ["policy.generation.max_new_tokens=10", "policy.optimizer.kwargs.lr=3e-3"]
    from nemo_rl_lite.cli.compose import load_configs  # here, since tests/gpu runs without Hydra

    return load_configs([*settings, *overrides], algorithm="grpo")[0]


def start_grpo(config):
    return prepare_run(config).start()


def read_metrics(folder, name="metrics.jsonl"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (folder / name).read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def exactness_cases(*compiled_in_ci):
    """Every (precision, checkpointing, compiled). Compiling takes minutes, so most such cases are slow ones."""
    cases = []
    for precision, checkpointing, compiled in itertools.product(PRECISIONS, (False, True), (False, True)):
        speed = pytest.mark.long if (precision, checkpointing) in compiled_in_ci else pytest.mark.slow
        name = f"{precision}-{'checkpointed' if checkpointing else 'plain'}-{'compiled' if compiled else 'eager'}"
        cases.append(pytest.param(precision, checkpointing, compiled, marks=[speed] * compiled, id=name))
    return pytest.mark.parametrize(("precision", "checkpointing", "compiled"), cases)
