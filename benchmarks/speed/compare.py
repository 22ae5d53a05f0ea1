"""Times this library beside TRL, in turn, on this machine's CPU. `make bench` runs it; see docs/performance.md."""

import argparse
import json
import os
import random
import statistics
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from cpuinfo import get_cpu_info
from measure import Measurement
from trainers import ROWS, Workload, ours, trl
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from nemo_rl_lite.ops.backends.heap import keep_freed_memory
from nemo_rl_lite.ops.rms_norm import rms_norm
from nemo_rl_lite.workers.meter import matmul_rate

LOSS_TOLERANCE = 1e-4
COMPARISONS = {"chat": "dpo", "long": "dpo", "sft": "sft", "grpo": "grpo"}
PARTS = [*COMPARISONS, "ray", "scaling", "norm"]
PHASES = "generation", "reference_forward", "forward", "backward", "optimizer", "refit"
WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "it",
    "was",
    "for",
    "on",
    "are",
    "as",
    "with",
    "they",
    "at",
    "be",
    "this",
    "from",
    "have",
    "or",
    "by",
    "one",
    "had",
    "not",
    "but",
]


def made_up(path: Path, prompt_words: int, reply_words: int) -> Path:
    """Rows that serve as pairs, and as questions with answers."""
    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(words // 2, words * 3 // 2)))

    with path.open("w") as file:
        for _ in range(20 * ROWS):
            row: dict[str, object] = {"question": text(prompt_words), "answer": f"{text(reply_words)} 7"}
            if "pairs" in path.name:
                row = {side: [{"role": "assistant", "content": text(reply_words)}] for side in ("chosen", "rejected")}
                row["prompt"] = [{"role": "user", "content": text(prompt_words)}]
            print(json.dumps(row), file=file)
    return path


def phases(run: Measurement) -> dict[str, float]:
    return {name: run.mean(f"timing/train/{name}") for name in PHASES if f"timing/train/{name}" in run.steps[0]}


def compare(work: Workload, folder: Path, python: Path, compiles: bool, rate: float) -> None:
    runs = {"ours": ours(work, folder / "ours"), "TRL": trl(work, folder / "trl", python, torch_compile=compiles)}
    own, peer = runs.values()
    # Both are credited with the tokens and the products of our step, which is the same work.
    tokens, flops = (
        statistics.fmean(step[name] * step["timing/train/total_step_time"] for step in own.steps[1:])
        for name in ("performance/tokens_per_sec", "performance/model_tflops")
    )
    for name, run in runs.items():
        print(
            f"  {name:4} {run.seconds:6.1f} s a step, {tokens / run.seconds:4.0f} tokens/s, "
            f"{flops * 1e12 / run.seconds / rate:4.0%} of the product rate, peak {run.peak_gib:.2f} GiB, "
            f"first step done after {run.first_step_seconds:.0f} s; "
            f"each: {', '.join(format(step['timing/train/total_step_time'], '.1f') for step in run.steps)}"
        )
    print(f"  {peer.seconds / own.seconds:.2f} times as fast, in {own.peak_gib / peer.peak_gib:.2f} of the memory")
    print("  our phases:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in phases(own).items()))
    if work.algorithm == "grpo":
        lengths = " and ".join(f"{run.mean('train/mean_gen_tokens_per_sample'):.0f}" for run in runs.values())
        print(f"  the samples differ, so losses are not compared; completions have {lengths} tokens")
        return
    gap = max(abs(a["train/loss"] - b["train/loss"]) for a, b in zip(own.steps, peer.steps, strict=True))
    print(f"  losses {', '.join(format(step['train/loss'], '.6f') for step in own.steps)}; TRL's within {gap:.1e}")
    if not gap < LOSS_TOLERANCE:
        raise SystemExit("The losses disagree, so the two did not do the same work")


def cost_of_ray(work: Workload, folder: Path) -> None:
    """A machine's speed wanders by more than Ray costs, so the time outside the worker's phases is given too."""
    runs = {launcher: ours(work, folder / launcher, f"cluster.launcher={launcher}") for launcher in ("ray", "local")}
    for name, run in runs.items():
        outside = run.seconds - sum(phases(run).values())
        print(f"  {name:5} {run.seconds:.2f} s a step, {outside / run.seconds:.2%} of it outside the phases")
    print(f"  Ray's step is {runs['ray'].seconds / runs['local'].seconds:.3f} times the local one")


def scaling(work: Workload, folder: Path) -> None:
    """The large batch's second step has the rows of the small one's steps 11 to 20."""
    small = ours(replace(work, steps=20), folder / "small")
    large = ours(replace(work, steps=2), folder / "large", f"policy.train_global_batch_size={10 * ROWS}")
    small = replace(small, steps=small.steps[9:])
    for rows, run in ((ROWS, small), (10 * ROWS, large)):
        print(f"  {rows} rows: {run.seconds:.1f} s a step, peak {run.peak_gib:.2f} GiB")
    print(f"  {large.seconds / small.seconds:.1f} times the time, {large.peak_gib / small.peak_gib:.2f} of the memory")


def norms() -> None:
    keep_freed_memory()  # for both
    stock, x, dy = LlamaRMSNorm(576), torch.randn(2048, 576, requires_grad=True), torch.randn(2048, 576)

    def milliseconds(function: Callable[[], object]) -> float:
        return min(timeit.repeat(function, number=20, repeat=9)) / 20 * 1e3

    def show(name: str, norm: Callable[[], torch.Tensor]) -> None:
        both = milliseconds(lambda: torch.autograd.grad(norm(), (x, stock.weight), dy))
        print(f"  {name:5} {milliseconds(norm):.2f} ms forward, {both:.2f} ms with backward, on 2,048 x 576")

    show("ours", lambda: rms_norm(x, stock.weight, stock.variance_epsilon, round_first=True))
    show("stock", lambda: stock(x))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Random words stand in for a file that is not named.")
    parser.add_argument("--peer-python", type=Path, required=True, help="of an environment with TRL")
    parser.add_argument("--eager-peer", action="store_true", help="spare TRL its minutes of torch.compile")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-pairs", type=Path, help="JSON Lines with prompt, chosen and rejected, as messages")
    parser.add_argument("--long-pairs", type=Path, help="likewise, with long prompts")
    parser.add_argument("--questions", type=Path, help="JSON Lines with question and answer, such as GSM8K's")
    parser.add_argument("--steps", type=int, default=3, help="the first of them is not counted")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    for path in (arguments.peer_python, arguments.chat_pairs, arguments.long_pairs, arguments.questions):
        if path and not path.is_file():
            parser.error(f"no such file: {path}")
    return arguments


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    rate = matmul_rate(torch.device("cpu"), torch.float32, repeats=100)
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores of {get_cpu_info()['brand_raw']}, {rate / 1e9:.0f} GFLOP/s; {arguments.model} in float32")
    files = {
        "chat": arguments.chat_pairs or made_up(scratch / "random_pairs.jsonl", 200, 200),
        "long": arguments.long_pairs or made_up(scratch / "random_long_pairs.jsonl", 1000, 60),
    }
    questions = arguments.questions or made_up(scratch / "random_questions.jsonl", 60, 100)
    for part in arguments.only:
        work = Workload(COMPARISONS.get(part, "sft"), arguments.model, files.get(part, questions), arguments.steps)
        print(f"{part}:" if part == "norm" else f"{part}: {work.algorithm.upper()} on {work.data.name}", flush=True)
        if part in COMPARISONS:
            compare(work, scratch / part, arguments.peer_python, not arguments.eager_peer, rate)
        elif part == "norm":
            norms()
        else:
            (cost_of_ray if part == "ray" else scaling)(work, scratch / part)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse(), Path(folder))
