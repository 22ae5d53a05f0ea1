"""Trains with TRL for the benchmark, in an environment of its own, and writes metrics under our names."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from reward import last_number
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback


class Recorder(TrainerCallback):
    """Appends each step's loss, completion length and time to a JSON Lines file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.started

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        record = {
            "step": state.global_step,
            "train/loss": logs["loss"],
            "train/mean_gen_tokens_per_sample": logs.get("completions/mean_length"),
            "train/zero_variance_groups": logs.get("frac_reward_zero_std"),
            "timing/train/total_step_time": self.seconds,
        }
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)


def as_conversation(example: dict[str, Any], algorithm: str) -> dict[str, Any]:
    """Converts an example to TRL's conversational format."""
    if algorithm in ("dpo", "rm"):
        return {name: example[name] for name in ("prompt", "chosen", "rejected")}
    prompt = [{"role": "user", "content": example["question"]}]
    if algorithm == "sft":
        return {"prompt": prompt, "completion": [{"role": "assistant", "content": example["answer"]}]}
    return {"prompt": prompt, "answer": example["answer"]}


def reward(prompts: list[Any], completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Adapts `last_number` to TRL's batched signature."""
    return [
        last_number(prompt, completion[0]["content"], {"answer": gold})
        for prompt, completion, gold in zip(prompts, completions, answer, strict=True)
    ]


def load_classifier(name: str, dtype: str) -> Any:
    """Loads a reward model whose score starts as ours does with the default seed, so that the losses compare."""
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype, num_labels=1)
    noise = torch.randn(model.score.weight.shape, generator=torch.Generator().manual_seed(42))
    model.score.weight.data.copy_(model.config.initializer_range * noise)
    return model


def train(algorithm: str, model_name: str, dtype: str, data: Path, num_examples: int, settings: dict[str, Any]) -> None:
    """Trains on the file's first examples. `settings` are the arguments of the algorithm's TRL config."""
    name = {"rm": "Reward", "distillation": "Distillation"}.get(algorithm, algorithm.upper())
    config_class = getattr(trl, f"{name}Config")
    trainer_class = getattr(trl, f"{name}Trainer")
    lines = data.read_text(encoding="utf-8").splitlines()[:num_examples]
    examples = [as_conversation(json.loads(line), algorithm) for line in lines]
    load = load_classifier if algorithm == "rm" else AutoModelForCausalLM.from_pretrained
    arguments: dict[str, Any] = {
        "model": load(model_name, dtype=dtype),
        "args": config_class(**settings),
        "train_dataset": Dataset.from_list(examples),
        "callbacks": [Recorder(Path(settings["output_dir"], "metrics.jsonl"))],
    }
    if algorithm == "dpo":
        arguments["ref_model"] = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    if algorithm == "distillation":
        teacher = settings["teacher_model_name_or_path"]
        arguments["teacher_model"] = AutoModelForCausalLM.from_pretrained(teacher, dtype=dtype)
    if algorithm == "grpo":
        arguments["reward_funcs"] = reward
    trainer_class(**arguments).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("algorithm")
    parser.add_argument("model_name")
    parser.add_argument("dtype")
    parser.add_argument("data", type=Path)
    parser.add_argument("num_examples", type=int)
    parser.add_argument("settings", type=json.loads)
    train(**vars(parser.parse_args()))
