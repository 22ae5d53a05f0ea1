"""Defines the commands, their flags and their help."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli.load import as_overrides
from nemo_rl_lite.config.schema import WandbConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.tracking.model_card import read_model_card
from nemo_rl_lite.tracking.run_folder import RunFolder, model_of
from nemo_rl_lite.utils.errors import InputError

_COMMANDS = {
    "preview": "Show the data as a run would read it, without loading any weights.",
    "plan": "Estimate a job's GPU memory, host memory and disk, and say what to change if it does not fit.",
    "eval": "Evaluate a model, or with `eval RUN` a run's. The last line is the metrics, as JSON.",
    "export": "Write any checkpoint that a run has kept as a Hugging Face model.",
    "chat": "Talk to a model, with the template and the stop tokens that it was trained with.",
    "convert": "Print a NeMo RL config as ours. What is dropped or changed goes to standard error.",
    "report": "Write one HTML page on a run, or one that compares several.",
    "workspace": "Save a wandb workspace with the sections Training, Numerics and Speed.",
}
WITH_CONFIG = ("train", "preview", "plan", "eval")


def _epilog(words: Sequence[str], command: str) -> str | None:
    if command not in WITH_CONFIG:
        return None
    schema = next((SCHEMAS[word] for word in words if word in SCHEMAS), None)
    if schema:
        defaults = leaves(schema().model_dump(mode="json"))
        keys = "\n".join(f"  {key}={'null' if value is None else value}" for key, value in defaults)
        groups = "precision=NAME is short for policy.precision=NAME, and size=NAME sets a model and its parallelism."
        return f"keys, with their defaults:\n{keys}\n\n{groups}"
    hint = "With an algorithm, --help lists its keys."
    if command != "train":
        return hint
    others = "\n".join(f"  nemo-rl-lite {name:10} {text}" for name, text in _COMMANDS.items())
    return f"{hint}\n\nother commands:\n{others}"


def _gibibytes(text: str) -> float:
    with suppress(ValueError):
        if 0.001 <= float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number of GiB, such as 80, got {text!r}")


def _step(text: str) -> int | str:
    if text.lower() == "best":
        return "best"
    if not text.removeprefix("step_").isdecimal():
        raise argparse.ArgumentTypeError(f"should be a step's number, or best, got {text!r}")
    return int(text.removeprefix("step_"))


def _at_least(lowest: int, kind: type[int] | type[float], text: str) -> float:
    with suppress(ValueError):
        if lowest <= kind(text) < 1e9:
            return kind(text)
    raise argparse.ArgumentTypeError(f"should be a number, at least {lowest}, got {text!r}")


def _with_run_spelt_out(words: Sequence[str]) -> list[str]:
    """Turns `eval RUN_OR_MODEL ...` into `eval ALGORITHM policy.model_name=MODEL ...`."""
    if len(words) < 2 or words[0] != "eval" or words[1] in SCHEMAS or not Path(words[1]).expanduser().is_dir():
        return list(words)
    model = Path(model_of(words[1])).expanduser()
    trained_with = read_model_card(model).get("settings") or RunFolder(model).record().get("settings", {})
    algorithm = next((name for name in SCHEMAS if name in trained_with), None)
    if algorithm is None:
        raise InputError(f"{words[1]} is no run or model of ours; write `eval ALGORITHM policy.model_name=MODEL`")
    return ["eval", algorithm, *as_overrides({"policy.model_name": model}), *words[2:]]


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parses the command line. Training has no command word, which rules out subparsers."""
    words = _with_run_spelt_out(words)
    command = words[0] if words and words[0] in _COMMANDS else "train"
    parser = argparse.ArgumentParser(
        prog="nemo-rl-lite" if command == "train" else f"nemo-rl-lite {command}",
        description=_COMMANDS.get(command, "Post-train a language model."),
        epilog=_epilog(words, command),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    if command == "report":
        add("runs", nargs="+", metavar="RUN", help="an output_dir, or a folder of them")
        add("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    elif command == "export":
        add("run", type=Path, metavar="RUN", help="an output_dir, or one checkpoint's folder")
        add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new folder")
        add("--step", type=_step, metavar="N|best", help="default: the latest")
        add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as the run's model/")
    elif command == "chat":
        add("model", metavar="RUN_OR_MODEL", help="an output_dir, a model's folder or a hub id")
        add("--system", metavar="TEXT", help="default: the run's data.system_prompt")
        add("--temperature", type=partial(_at_least, 0, float), default=0.0, help="default: 0, which is greedy")
        add("--max-new-tokens", type=partial(_at_least, 1, int), default=1024, metavar="N", help="default: %(default)s")
    elif command == "convert":
        add(
            "file",
            type=Path,
            metavar="FILE",
            help="a config for NeMo RL's SFT, DPO, GRPO, distillation or reward model",
        )
    elif command == "workspace":
        add("--project", default=WandbConfig().project, help="default: %(default)s")
        add("--entity", help="default: your own")
    else:
        add("algorithm", choices=list(SCHEMAS))
        add("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides")
        add("--config", type=Path, metavar="FILE", help="a YAML file, over the defaults and under overrides")
        add("--cfg", choices=["job"], help="print the resolved config instead of running")
        add("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B,... in turn")
    if command == "plan":
        add("--gpu-memory", type=_gibibytes, default=80, metavar="GIB", help="of one GPU; default: %(default)s")
        add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(command=command)
    return parser.parse_intermixed_args(words if command == "train" else words[1:])
