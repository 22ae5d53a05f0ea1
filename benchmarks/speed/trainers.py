"""Starts either trainer on one workload, with the same model, examples, order, optimizer and precision."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import Measurement, measure

from nemo_rl_lite.config.schema import Precision

HERE = Path(__file__).parent
BATCH_SIZE = 8  # examples a step, outside GRPO
PROMPTS = 4  # a step, in GRPO
SAMPLES = 8  # for each prompt
NEW_TOKENS = 128
MAX_LENGTH = 4096
LR = 5e-6

# TRL's fastest settings that we found; docs/performance.md lists what was tried.
TRL_ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
}
TRL_MICRO_BATCH = {"dpo": 1, "sft": 2, "grpo": 4, "rm": 1, "distillation": 4}


@dataclass(frozen=True)
class Workload:
    algorithm: str
    model: str
    data: Path
    steps: int
    precision: Precision = "float32"
    teacher: str | None = None  # in distillation


def run_ours(work: Workload, folder: Path, *overrides: str) -> Measurement:
    """Measures this library's command line on a workload."""
    settings = [
        f"policy.model_name='{work.model}'",
        f"data.train.data_path='{work.data}'",
        f"output_dir='{folder}'",
        f"precision={work.precision}",
        "data.shuffle=false",
        "cluster.gpus_per_node=0",
        "checkpointing.enabled=false",
        f"{work.algorithm}.max_num_steps={work.steps}",
        f"policy.optimizer.kwargs.lr={LR}",
        "logger.wandb_enabled=false",
        "data.on_long_row=error",
        f"policy.max_total_sequence_length={MAX_LENGTH}",
    ]
    if work.algorithm == "grpo":
        settings += [
            f"grpo.num_prompts_per_step={PROMPTS}",
            f"grpo.num_generations_per_prompt={SAMPLES}",
            f"policy.generation.max_new_tokens={NEW_TOKENS}",
            "loss_fn.reference_policy_kl_penalty=0",
            f"grpo.rewards=['{HERE / 'reward.py'}:last_number']",
        ]
    else:
        settings.append(f"policy.train_global_batch_size={BATCH_SIZE}")
    if work.algorithm == "distillation":
        settings += [f"teacher.model_name='{work.teacher}'", f"policy.generation.max_new_tokens={NEW_TOKENS}"]
    command = [sys.executable, "-m", "nemo_rl_lite.cli", work.algorithm, *settings, *overrides]
    return measure(command, folder, {})


def run_trl(work: Workload, folder: Path, python: Path, **changes: Any) -> Measurement:
    """Measures TRL on a workload, under the given Python. `changes` override settings of its config."""
    batch = PROMPTS * SAMPLES if work.algorithm == "grpo" else BATCH_SIZE
    micro_batch = changes.get("per_device_train_batch_size", TRL_MICRO_BATCH[work.algorithm])
    settings: dict[str, Any] = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": work.precision == "bfloat16-mixed",  # autocast, with fp32 weights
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
        settings |= {
            "num_generations": SAMPLES,
            "max_completion_length": NEW_TOKENS,
            "beta": 0,
            "shuffle_dataset": False,
        }
        num_examples = work.steps * PROMPTS
    elif work.algorithm == "distillation":
        settings |= {
            "teacher_model_name_or_path": work.teacher,
            "max_completion_length": NEW_TOKENS,
            "beta": 1,  # the reverse KL
            "shuffle_dataset": False,
        }
        num_examples = work.steps * BATCH_SIZE
    else:
        settings |= {"max_length": MAX_LENGTH, "train_sampling_strategy": "sequential"}
        num_examples = work.steps * BATCH_SIZE
    settings |= changes
    dtype = "bfloat16" if work.precision == "bfloat16" else "float32"
    arguments = [work.algorithm, work.model, dtype, work.data, num_examples, json.dumps(settings)]
    return measure([str(word) for word in (python, HERE / "peer.py", *arguments)], folder, TRL_ALLOCATOR)
