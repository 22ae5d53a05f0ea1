"""Trains SmolLM2-135M-Instruct with SFT and GRPO in each precision, and plots the curves. See docs/precision.md."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator

SAMPLER = "policy.generation.vllm_cfg.precision"
SFT = [
    "sft.max_num_steps=16",
    "sft.val_period=4",
    "policy.train_global_batch_size=4",
    "policy.optimizer.kwargs.lr=1e-5",
]
# The transformers sampler, since vLLM's bf16 is several times slower on a CPU without bf16 instructions.
GRPO = ["grpo.max_num_steps=10", "grpo.num_prompts_per_step=8", "policy.generation.backend=transformers"]
RUNS = {
    "sft": {precision: [f"precision={precision}"] for precision in ("float32", "bfloat16-mixed", "bfloat16")},
    "grpo": {
        "float32": ["precision=float32"],
        "bfloat16-mixed": ["precision=bfloat16-mixed", f"{SAMPLER}=bfloat16"],
        "bfloat16": ["precision=bfloat16", f"{SAMPLER}=bfloat16"],
        "float32 over a bf16 sampler": ["precision=float32", f"{SAMPLER}=bfloat16"],
    },
}
PANELS = {  # metric: whether its axis is logarithmic
    "sft": {"train/loss": False, "validation/loss": False, "train/unchanged_weight_fraction": False},
    "grpo": {
        "train/reward": False,
        "train/refit_logprob_mean_abs_error": True,
        "train/gen_kl_error": True,
        "train/kl_penalty": False,
    },
}

Records = list[dict[str, Any]]


def train(algorithm: str, overrides: list[str], folder: Path) -> Records:
    """A run that has finished in this folder is read, and not repeated."""
    if not (folder / "model").exists():
        settings = [*overrides, f"output_dir='{folder}'", "logger.wandb_enabled=false", "checkpointing.enabled=false"]
        subprocess.run([sys.executable, "-m", "nemo_rl_lite.cli", algorithm, *settings], check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curve(records: Records, metric: str) -> dict[int, float]:
    return {record["step"]: record[metric] for record in records if metric in record}


def plot(algorithm: str, runs: dict[str, Records], path: Path) -> None:
    panels = PANELS[algorithm]
    figure, axes = plt.subplots(1, len(panels), figsize=(3.6 * len(panels), 3.3), layout="constrained")
    for axis, (metric, logarithmic) in zip(axes, panels.items(), strict=True):
        for (name, records), style in zip(runs.items(), ("-o", "--s", ":^", "-.d"), strict=False):
            axis.plot(*zip(*curve(records, metric).items(), strict=True), style, markersize=3, label=name)
        axis.set(title=metric, xlabel="step", yscale="log" if logarithmic else "linear")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(runs), frameon=False)
    figure.savefig(path, dpi=90)


def summarize(algorithm: str, name: str, records: Records) -> str:
    first, *_, last = curve(records, "validation/loss" if algorithm == "sft" else "validation/accuracy").values()
    means = (
        "timing/train/total_step_time",
        "train/token_mult_prob_error",
        "train/gen_kl_error",
        "train/unchanged_weight_fraction",
    )
    parts = [f"{m} {statistics.fmean(values.values()):.7g}" for m in means if (values := curve(records, m))]
    memory = records[-1]["performance/peak_memory_mib"]
    return (
        f"{algorithm}, {name}: validation {first:.4f} to {last:.4f}, peak {memory:.0f} MiB; means: {', '.join(parts)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sft-data", help="a file to fine-tune on, of which 0.8%% is held out; by default the built-in set"
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/precision"))
    arguments = parser.parse_args()
    data = (
        [f"data.train.data_path='{arguments.sft_data}'", "data.validation_fraction=0.008"] if arguments.sft_data else []
    )
    lines = []
    for algorithm, common in (("sft", SFT + data), ("grpo", GRPO)):
        runs = {
            name: train(algorithm, common + own, arguments.output / f"{algorithm}-{name.replace(' ', '-')}")
            for name, own in RUNS[algorithm].items()
        }
        plot(algorithm, runs, arguments.output / f"precision-{algorithm}.png")
        lines += [summarize(algorithm, name, records) for name, records in runs.items()]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
