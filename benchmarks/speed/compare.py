"""Times this library and TRL, one after the other, on the CPU. `make bench` runs it; see docs/performance.md."""

import argparse
import functools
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
from measure import STEP_TIME, Measurement
from trainers import BATCH_SIZE, Workload, run_ours, run_trl
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from nemo_rl_lite.cli.compose import load_configs
from nemo_rl_lite.config.schema import Precision
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.ops.backends.heap import keep_freed_memory
from nemo_rl_lite.ops.rms_norm import rms_norm
from nemo_rl_lite.utils.compat.torch_ops import cpu_has_bf16_instructions
from nemo_rl_lite.workers.meter import matmul_rate

LOSS_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}
COMPARISONS = {
    "chat": "dpo",
    "long": "dpo",
    "sft": "sft",
    "grpo": "grpo",
    "rm": "rm",
    "distillation": "distillation",
}  # each part's algorithm
PARTS = [*COMPARISONS, "exact", "ray", "scaling", "norm"]
PHASES = "generation", "reference_forward", "teacher_forward", "forward", "backward", "optimizer", "refit"
WORDS = "the of and to in is that it was for on are as with they at be this from have or by one had not but"


def random_text(rng: random.Random, mean_words: int) -> str:
    count = rng.randint(mean_words // 2, mean_words * 3 // 2)
    return " ".join(rng.choices(WORDS.split(), k=count))


def write_random_data(path: Path, prompt_words: int, reply_words: int, pairs: bool) -> Path:
    """Writes 20 batches of random words: preference pairs, or else questions with answers."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(20 * BATCH_SIZE):
            question = random_text(rng, prompt_words)
            answer = f"{random_text(rng, reply_words)} 7"
            example: dict[str, object] = {"question": question, "answer": answer}
            if pairs:
                example = {}
                for side in ("chosen", "rejected"):
                    example[side] = [{"role": "assistant", "content": random_text(rng, reply_words)}]
                example["prompt"] = [{"role": "user", "content": random_text(rng, prompt_words)}]
            print(json.dumps(example), file=file)
    return path


def phase_seconds(run: Measurement) -> dict[str, float]:
    """Returns the mean time of each phase that the run logged."""
    return {name: run.mean(f"timing/train/{name}") for name in PHASES if f"timing/train/{name}" in run.steps[0]}


def amount_per_step(run: Measurement, rate_name: str) -> float:
    """Converts a metric that is per second to its mean amount per step, without step 1."""
    return statistics.fmean(step[rate_name] * step[STEP_TIME] for step in run.steps[1:])


def each_step(run: Measurement, name: str, spec: str) -> str:
    return ", ".join(format(step[name], spec) for step in run.steps)


def default_precision(algorithm: str) -> Precision:
    return load_configs([], algorithm=algorithm)[0].policy.precision


@functools.cache
def peak_flops(precision: Precision) -> float:
    return matmul_rate(torch.device("cpu"), DTYPES[precision].compute, repeats=100)


def show_speed(ours: Measurement, peer: Measurement, precision: Precision) -> None:
    # Both are credited with the tokens and the FLOPs of our step, which is the same work.
    tokens = amount_per_step(ours, "performance/tokens_per_sec")
    flops = amount_per_step(ours, "performance/model_tflops") * 1e12
    for name, run in (("ours", ours), ("TRL", peer)):
        mfu = flops / run.seconds / peak_flops(precision)
        print(
            f"  {name:4} {run.seconds:6.1f} s a step, {tokens / run.seconds:4.0f} tokens/s, MFU {mfu:4.0%}, "
            f"peak {run.peak_gib:.2f} GiB, first step done after {run.first_step_seconds:.0f} s; "
            f"each: {each_step(run, STEP_TIME, '.1f')}"
        )
    print(f"  {peer.seconds / ours.seconds:.2f} times as fast, in {ours.peak_gib / peer.peak_gib:.2f} of the memory")
    print("  our phases:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in phase_seconds(ours).items()))


def check_same_work(work: Workload, ours: Measurement, peer: Measurement) -> None:
    """Exits if the losses disagree or, in GRPO, if we skipped a group's backward pass."""
    if work.algorithm in ("grpo", "distillation"):
        lengths = " and ".join(f"{run.mean('train/mean_gen_tokens_per_sample'):.0f}" for run in (ours, peer))
        print(f"  the samples differ, so losses are not compared; completions have {lengths} tokens")
        if any(step.get("train/zero_variance_groups") for step in ours.steps):
            raise SystemExit("A group's rewards were all equal, so the two did not do the same work")
        return
    gap = max(abs(a["train/loss"] - b["train/loss"]) for a, b in zip(ours.steps, peer.steps, strict=True))
    print(f"  losses {each_step(ours, 'train/loss', '.6f')}; TRL's within {gap:.1e}")
    if not gap < LOSS_TOLERANCES[DTYPES[work.precision].compute]:  # also if it is NaN
        raise SystemExit("The losses disagree, so the two did not do the same work")


def compare_with_trl(work: Workload, folder: Path, python: Path, compiles: bool) -> None:
    """Prints both trainers' speed and memory, in float32 and then in the algorithm's default precision."""
    print(f" float32, {peak_flops('float32') / 1e9:.0f} GFLOP/s:", flush=True)
    in_float32 = run_ours(work, folder / "ours")
    peer = run_trl(work, folder / "trl", python, torch_compile=compiles)
    show_speed(in_float32, peer, work.precision)
    check_same_work(work, in_float32, peer)

    work = replace(work, precision=default_precision(work.algorithm))
    if work.precision == "float32":
        return
    print(f" {work.precision}, {peak_flops(work.precision) / 1e9:.0f} GFLOP/s:", flush=True)
    ours = run_ours(work, folder / "ours in bf16")
    if cpu_has_bf16_instructions():
        peer = run_trl(work, folder / "trl in bf16", python, torch_compile=compiles)
    else:
        print("  this CPU lacks bf16 instructions, so TRL is at its fastest in float32: its run above stands in")
    show_speed(ours, peer, work.precision)
    print(f"  our step is {ours.seconds / in_float32.seconds:.2f} times our float32 step")
    check_same_work(work, ours, peer)


def compare_launchers(work: Workload, folder: Path) -> None:
    """Prints the step time with and without Ray.

    A machine's speed varies by more than Ray costs, so the time outside the worker's phases is printed too.
    """
    runs = {name: run_ours(work, folder / name, f"cluster.launcher={name}") for name in ("ray", "local")}
    for name, run in runs.items():
        outside = run.seconds - sum(phase_seconds(run).values())
        print(f"  {name:5} {run.seconds:.2f} s a step, {outside / run.seconds:.2%} of it outside the phases")
    print(f"  Ray's step is {runs['ray'].seconds / runs['local'].seconds:.3f} times the local one")


def compare_samplers(work: Workload, folder: Path) -> None:
    """Prints GRPO's step time with the exact sampler, and with vLLM's own model."""
    work = replace(work, precision=default_precision("grpo"))
    runs = {name: run_ours(work, folder / name, f"policy.generation.exact={name}") for name in ("true", "false")}
    for name, run in runs.items():
        phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in phase_seconds(run).items())
        print(f"  exact={name:5} {run.seconds:.1f} s a step ({phases}), peak {run.peak_gib:.2f} GiB")
        print(f"    token_mult_prob_error: {each_step(run, 'train/token_mult_prob_error', '.7g')}")
    print(f"  the exact step is {runs['true'].seconds / runs['false'].seconds:.2f} times the other")


def compare_batch_sizes(work: Workload, folder: Path) -> None:
    """Prints the step time and the memory at the usual batch size and at ten times that."""
    large_size = 10 * BATCH_SIZE
    small = run_ours(replace(work, steps=20), folder / "small")
    large = run_ours(replace(work, steps=2), folder / "large", f"policy.train_global_batch_size={large_size}")
    # The large run's step 2 has the examples of the small run's steps 11 to 20. Step 10 is dropped as the warm-up.
    small = replace(small, steps=small.steps[9:])
    for size, run in ((BATCH_SIZE, small), (large_size, large)):
        print(f"  {size} examples: {run.seconds:.1f} s a step, peak {run.peak_gib:.2f} GiB")
    print(f"  {large.seconds / small.seconds:.1f} times the time, {large.peak_gib / small.peak_gib:.2f} of the memory")


def milliseconds(function: Callable[[], object]) -> float:
    """Times one call, as the best of nine rounds."""
    calls = 20
    return min(timeit.repeat(function, number=calls, repeat=9)) / calls * 1e3


def compare_norms() -> None:
    """Prints the time of our RMSNorm and of transformers'."""
    keep_freed_memory()  # for both
    stock = LlamaRMSNorm(576)
    x = torch.randn(2048, 576, requires_grad=True)
    grad_output = torch.randn(2048, 576)

    def show(name: str, norm: Callable[[], torch.Tensor]) -> None:
        with_backward = milliseconds(lambda: torch.autograd.grad(norm(), (x, stock.weight), grad_output))
        forward = milliseconds(norm)
        print(f"  {name:5} {forward:.2f} ms forward, {with_backward:.2f} ms with backward, on 2,048 x 576")

    show("ours", lambda: rms_norm(x, stock.weight, stock.variance_epsilon, round_first=True))
    show("stock", lambda: stock(x))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Random words stand in for a file that is not named.")
    parser.add_argument("--peer-python", type=Path, required=True, help="the Python of an environment with TRL")
    parser.add_argument("--eager-peer", action="store_true", help="run TRL without torch.compile, which takes minutes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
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
    cores = len(os.sched_getaffinity(0))
    cpu = get_cpu_info()["brand_raw"]
    print(f"{cores} cores of {cpu}, {torch.backends.cpu.get_cpu_capability()}; {arguments.model}")

    pair_files = {
        "chat": arguments.chat_pairs or write_random_data(scratch / "random_pairs.jsonl", 200, 200, pairs=True),
        "long": arguments.long_pairs or write_random_data(scratch / "random_long_pairs.jsonl", 1000, 60, pairs=True),
    }
    questions = arguments.questions or write_random_data(scratch / "random_questions.jsonl", 60, 100, pairs=False)
    for part in arguments.only:
        if part == "norm":
            print("norm:", flush=True)
            compare_norms()
            continue
        algorithm = COMPARISONS.get(part, "grpo" if part == "exact" else "sft")
        data = pair_files.get("long" if part == "rm" else part, questions)
        work = Workload(algorithm, arguments.model, data, arguments.steps, teacher=arguments.teacher)
        print(f"{part}: {algorithm.upper()} on {data.name}", flush=True)
        if part == "exact":
            compare_samplers(work, scratch / part)
        elif part == "ray":
            compare_launchers(work, scratch / part)
        elif part == "scaling":
            compare_batch_sizes(work, scratch / part)
        else:
            compare_with_trl(work, scratch / part, arguments.peer_python, not arguments.eager_peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse_arguments(), Path(folder))
