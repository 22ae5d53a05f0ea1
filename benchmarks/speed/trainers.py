"""Starts either trainer on one workload, with the same model, rows, order, optimizer and precision."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import Measurement, measure

HERE = Path(__file__).parent
ROWS, PROMPTS, SAMPLES, NEW_TOKENS, LR = 8, 4, 8, 128, 5e-6

# The fastest that we found; docs/performance.md lists what was tried.
TRL_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
}
TRL_MICRO_BATCH = {"dpo": 1, "sft": 2, "grpo": 4}


@dataclass(frozen=True)
class Workload:
    algorithm: str
    model: str
    data: Path
    steps: int


def ours(work: Workload, folder: Path, *overrides: str) -> Measurement:
    settings = [f"policy.model_name='{work.model}'", f"data.train.data_path='{work.data}'", f"output_dir='{folder}'"]
    settings += ["precision=float32", "data.shuffle=false", "cluster.gpus_per_node=0", "checkpointing.enabled=false"]
    settings += [f"{work.algorithm}.max_num_steps={work.steps}", f"policy.optimizer.kwargs.lr={LR}"]
    settings += ["logger.wandb_enabled=false", "data.on_long_row=error", "policy.max_total_sequence_length=4096"]
    if work.algorithm == "grpo":
        settings += [f"grpo.num_prompts_per_step={PROMPTS}", f"grpo.num_generations_per_prompt={SAMPLES}"]
        settings += [f"policy.generation.max_new_tokens={NEW_TOKENS}", "loss_fn.reference_policy_kl_penalty=0"]
        settings += [f"grpo.rewards=['{HERE / 'reward.py'}:last_number']", "policy.generation.backend=transformers"]
    else:
        settings += [f"policy.train_global_batch_size={ROWS}"]
    return measure([sys.executable, "-m", "nemo_rl_lite.cli", work.algorithm, *settings, *overrides], folder, {})


def trl(work: Workload, folder: Path, python: Path, **changes: Any) -> Measurement:
    batch = PROMPTS * SAMPLES if work.algorithm == "grpo" else ROWS
    micro_batch = changes.get("per_device_train_batch_size", TRL_MICRO_BATCH[work.algorithm])
    settings: dict[str, Any] = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "torch_compile": True,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "max_steps": work.steps,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if work.algorithm == "grpo":
        settings |= {"num_generations": SAMPLES, "max_completion_length": NEW_TOKENS, "beta": 0}
        settings |= {"shuffle_dataset": False}
    else:
        settings |= {"max_length": 4096, "train_sampling_strategy": "sequential"}
    rows = work.steps * (PROMPTS if work.algorithm == "grpo" else ROWS)
    command = [python, HERE / "peer.py", work.algorithm, work.model, work.data, rows, json.dumps(settings | changes)]
    return measure(list(map(str, command)), folder, TRL_ALLOCATOR)
