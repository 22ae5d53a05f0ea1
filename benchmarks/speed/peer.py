"""TRL's side of the benchmark. It runs in an environment of its own, and writes metrics as a run of ours does."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from reward import last_number
from transformers import AutoModelForCausalLM, TrainerCallback


class Recorder(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.started

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            record = {"step": state.global_step, "train/loss": logs["loss"]}
            record["train/mean_gen_tokens_per_sample"] = logs.get("completions/mean_length")
            with self.path.open("a") as file:
                print(json.dumps(record | {"timing/train/total_step_time": self.seconds}), file=file)


def as_conversation(row: dict[str, Any], algorithm: str) -> dict[str, Any]:
    if algorithm == "dpo":
        return {name: row[name] for name in ("prompt", "chosen", "rejected")}
    prompt = [{"role": "user", "content": row["question"]}]
    if algorithm == "sft":
        return {"prompt": prompt, "completion": [{"role": "assistant", "content": row["answer"]}]}
    return {"prompt": prompt, "answer": row["answer"]}


def reward(prompts: list[Any], completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [
        last_number(p, c[0]["content"], {"answer": a}) for p, c, a in zip(prompts, completions, answer, strict=True)
    ]


def train(algorithm: str, model_name: str, data: Path, rows: int, settings: dict[str, Any]) -> None:
    lines = data.read_text(encoding="utf-8").splitlines()[:rows]
    parts: dict[str, Any] = {
        "model": AutoModelForCausalLM.from_pretrained(model_name, dtype="float32"),
        "args": getattr(trl, f"{algorithm.upper()}Config")(**settings),
        "train_dataset": Dataset.from_list([as_conversation(json.loads(line), algorithm) for line in lines]),
        "callbacks": [Recorder(Path(settings["output_dir"], "metrics.jsonl"))],
    }
    if algorithm == "dpo":
        parts["ref_model"] = AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    if algorithm == "grpo":
        parts["reward_funcs"] = reward
    getattr(trl, f"{algorithm.upper()}Trainer")(**parts).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in (("algorithm", str), ("model_name", str), ("data", Path), ("rows", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("settings", type=json.loads)
    train(**vars(parser.parse_args()))
