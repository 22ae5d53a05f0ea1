"""The command line: Hydra composes a config, the schema checks it, and only then is anything heavy imported."""

import argparse
import importlib
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.config.grpo import GRPOConfig
from nemo_rl_lite.config.schema import DPOConfig, RunConfig
from nemo_rl_lite.config.validate import leaves, validate
from nemo_rl_lite.errors import InputError, ReportedError, summarize
from nemo_rl_lite.shipped import CONFIGS
from nemo_rl_lite.terminal import say, say_error
from nemo_rl_lite.textfile import read_text
from nemo_rl_lite.tracking.run_folder import config_as_yaml, timestamped_folder

SCHEMAS: dict[str, type[RunConfig]] = {schema.algorithm: schema for schema in (DPOConfig, GRPOConfig)}


def _parser() -> argparse.ArgumentParser:
    keys = "\n".join(
        f"  {key}={'null' if value is None else value}" for key, value in leaves(DPOConfig().model_dump(mode="json"))
    )
    parser = argparse.ArgumentParser(
        prog="nemo-rl-lite",
        description="Post-train a language model.",
        epilog=f"keys, with their defaults:\n{keys}\n\nprecision=NAME is short for policy.precision=NAME.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("algorithm", choices=list(SCHEMAS))
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a YAML file, over the defaults and under overrides"
    )
    parser.add_argument("--cfg", choices=["job"], help="print the resolved config instead of running")
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of KEY=A,B,... in turn")
    return parser


@contextmanager
def _blaming(source: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source}: {summarize(error)}{hint}") from None


def _expand(overrides: Sequence[str], multirun: bool) -> list[list[str]]:
    """The overrides of each run. Keys are forced in, so that the schema, which knows the nearest key, judges them."""
    parsed = []
    for text in overrides:
        with _blaming(repr(text), """; write KEY=VALUE, and quote a value with special characters: 'KEY="a, b"'"""):
            override = OverridesParser.create().parse_override(text)
        if override.is_hydra_override():
            raise InputError(f"{text}: Hydra's own keys are not used; output_dir sets where a run writes")
        if override.is_sweep_override() and not (multirun and override.is_discrete_sweep()):
            raise InputError(f"{text}: several values need --multirun; a list is [a,b], and text with commas is quoted")
        parsed.append(override)

    def forced(text: str) -> str:
        text = text.lstrip("+")
        return text if text.startswith(("~", "precision=")) else f"++{text}"

    return [[forced(text) for text in run] for run in BasicSweeper.split_arguments(parsed, None)[0]]


def _compose(name: str, overrides: list[str], **nodes: Any) -> DictConfig:
    for node_name, node in nodes.items():
        ConfigStore.instance().store(node_name, node)
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        config = compose(name, overrides)
    OmegaConf.set_struct(config, False)
    return config


def _read_config_file(path: Path) -> DictConfig:
    """Its `defaults` list may name files beside it, and ours."""
    text = read_text(path)
    with _blaming(str(path)):
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise InputError(f"{path}: expected sections of keys, such as 'policy:'")
        node = OmegaConf.create(text)
        if "defaults" not in node:
            return node  # type: ignore[return-value]
        node.hydra = {"searchpath": [f"file://{path.absolute().parent}"]}
        return _compose("config_file", [], base={}, config_file=node)


def load_configs(
    overrides: Sequence[str], file: Path | None = None, multirun: bool = False, algorithm: str = "dpo"
) -> list[RunConfig]:
    """The checked config of each run."""
    precisions = sorted(path.stem for path in (CONFIGS / "precision").glob("*.yaml"))
    configs = []
    with _blaming(str(file)):
        base = OmegaConf.merge(SCHEMAS[algorithm]().model_dump(mode="json"), _read_config_file(file) if file else {})
    if "hydra" in base or "precision" in base:
        raise InputError(f"{file}: has a top-level hydra or precision key; use output_dir and policy.precision")
    for run in _expand(overrides, multirun):
        for text in run:
            if text.startswith("precision=") and text.removeprefix("precision=") not in precisions:
                raise InputError(f"{text}: should be one of {', '.join(precisions)}")
        with _blaming("config"):
            values: Any = OmegaConf.to_container(
                _compose(algorithm, run, base=base), resolve=True, throw_on_missing=True
            )
        configs.append(validate(SCHEMAS[algorithm], values))
    if multirun:
        sweep = timestamped_folder("sweep")
        folders = [str(Path(config.output_dir or sweep, str(index))) for index, config in enumerate(configs)]
        configs = [config.model_copy(update={"output_dir": f}) for config, f in zip(configs, folders, strict=True)]
    return configs


def _run(arguments: argparse.Namespace) -> None:
    configs = load_configs(arguments.overrides, arguments.config, arguments.multirun, arguments.algorithm)
    if arguments.cfg:
        documents = [config_as_yaml(config.model_dump(mode="json")) for config in configs]
        sys.stdout.buffer.write("---\n".join(documents).encode())  # UTF-8 in any locale, as --config reads it
        return
    module = importlib.import_module(f"nemo_rl_lite.algorithms.{arguments.algorithm}")
    for number, config in enumerate(configs, 1):
        if arguments.multirun:
            say(f"Run {number} of {len(configs)}: {config.output_dir}")
        getattr(module, f"run_{arguments.algorithm}")(config)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `nemo-rl-lite ARGV`, and returns its exit code."""
    arguments = _parser().parse_intermixed_args(argv)
    stopped_by = signal.SIGINT

    def interrupt(*_: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.SIGTERM
        raise KeyboardInterrupt  # unwinds as Ctrl-C does, so that the workers are stopped

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        _run(arguments)
    except ReportedError as error:
        say_error(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        say_error("Interrupted. The metrics so far are kept; the model is not saved.")
        return 128 + stopped_by
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


if __name__ == "__main__":
    sys.exit(main())
