"""Defines the commands, their flags and their help."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.config.schema import WandbConfig
from nemo_rl_lite.config.validate import leaves

_COMMANDS = {
    "preview": "Show the data as a run would read it, without loading any weights.",
    "plan": "Estimate a job's GPU memory, host memory and disk, and say what to change if it does not fit.",
    "eval": "Evaluate a model on the validation data. The last line is the metrics, as JSON.",
    "report": "Write one HTML page on a run, or one that compares several.",
    "workspace": "Save a wandb workspace with the sections Training, Numerics and Speed.",
}


def _epilog(words: Sequence[str], command: str) -> str | None:
    if command in ("report", "workspace"):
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


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parses the command line. Training has no command word, which rules out subparsers."""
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
