"""The command line. Nothing heavy is imported until the config has been checked."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from nemo_rl_lite.cli.compose import SCHEMAS, builtin_defaults, load_configs
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.errors import Interrupted, ReportedError
from nemo_rl_lite.terminal import say, say_error
from nemo_rl_lite.tracking.run_folder import config_as_yaml


def _parse(words: Sequence[str]) -> argparse.Namespace:
    previews = list(words[:1]) == ["preview"]
    epilog = (
        "ALGORITHM --help lists its keys. `nemo-rl-lite preview ALGORITHM ...` shows its data, and loads no weights."
    )
    if schema := next((SCHEMAS[word] for word in words if word in SCHEMAS), None):
        defaults = leaves(schema().model_dump(mode="json"))
        keys = "\n".join(f"  {key}={'null' if value is None else value}" for key, value in defaults)
        epilog = f"keys, with their defaults:\n{keys}\n\nprecision=NAME is short for policy.precision=NAME."
    parser = argparse.ArgumentParser(
        prog="nemo-rl-lite preview" if previews else "nemo-rl-lite",
        description="Show the data as a run would read it." if previews else "Post-train a language model.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("algorithm", choices=list(SCHEMAS))
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a YAML file, over the defaults and under overrides"
    )
    parser.add_argument("--cfg", choices=["job"], help="print the resolved config instead of running")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B,... in turn")
    parser.set_defaults(previews=previews)
    return parser.parse_intermixed_args(words[previews:])


def _run(arguments: argparse.Namespace) -> None:
    configs = load_configs(arguments.overrides, arguments.config, arguments.multirun, arguments.algorithm)
    if arguments.cfg:
        documents = [config_as_yaml(config.model_dump(mode="json")) for config in configs]
        sys.stdout.buffer.write("---\n".join(documents).encode())  # UTF-8 in any locale, as --config reads it
        return
    name = "preview" if arguments.previews else arguments.algorithm
    module = importlib.import_module(f"nemo_rl_lite.algorithms.{name}")
    for number, config in enumerate(configs, 1):
        if arguments.multirun:
            say(f"Run {number} of {len(configs)}: {config.output_dir}")
        if not config.data.train.is_named and (tuned := builtin_defaults(config.algorithm)):
            say(f"Defaults for the built-in data: {', '.join(f'{key}={value}' for key, value in leaves(tuned))}")
        getattr(module, f"run_{name}")(config)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `nemo-rl-lite ARGV`, and returns its exit code."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    stopped_by = signal.SIGINT

    def interrupt(*_: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        raise KeyboardInterrupt  # unwinds as Ctrl-C does, so that the workers are stopped

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        _run(arguments)
    except Interrupted as interruption:
        say_error(f"Interrupted. {interruption}")
        return interruption.exit_code
    except ReportedError as error:
        say_error(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        say_error("Interrupted. The metrics and checkpoints so far are kept; no new checkpoint was saved.")
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0
