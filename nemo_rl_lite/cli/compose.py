"""Composes a config with Hydra, from the defaults, a file and overrides, and checks it against the schema."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli.nemo_rl.files import refuse_nemo_rl_config
from nemo_rl_lite.cli.sweep import as_sweep
from nemo_rl_lite.config.migration import advice
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.typed import annotation_of, is_section, needs_quotes, tidy
from nemo_rl_lite.config.validate import keys_of, leaves, mark_given, validate
from nemo_rl_lite.utils.compat.hydra import expand_sweeps
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.shipped import CONFIGS
from nemo_rl_lite.utils.text_files import read_text

_DATA_KEYS = [f"{split}.{key}" for split in ("train", "validation") for key in ("data_path", "dataset_name", "sources")]


def _primary_config(algorithm: str) -> str:
    """Returns the name of the file in configs/ that lists the algorithm's Hydra groups."""
    return algorithm if (CONFIGS / f"{algorithm}.yaml").exists() else "any_algorithm"


def _listed_groups(algorithm: str) -> list[str]:
    primary = yaml.safe_load(read_text(CONFIGS / f"{_primary_config(algorithm)}.yaml"))
    return [group for entry in primary["defaults"] if isinstance(entry, dict) for group in entry]


def _groups(schema: type[RunConfig]) -> dict[str, list[str]]:
    """Returns the Hydra groups that a user chooses from, with their options."""
    names = [name for name in _listed_groups(schema.algorithm) if "/" not in name]
    return {name: sorted(path.stem for path in (CONFIGS / name).glob("*.yaml")) for name in names}


def _with_subgroups(overrides: list[str], schema: type[RunConfig], problems: list[str]) -> list[str]:
    """Checks the groups' choices, and makes each choose the same in its subgroups."""
    groups = _groups(schema)
    kept = []
    for text in overrides:
        key, _, value = text.partition("=")
        if key in groups and value not in groups[key]:
            problems.append(f"{key}={value}: should be one of {', '.join(groups[key])}")
            continue
        subgroups = [name for name in _listed_groups(schema.algorithm) if name.startswith(f"{key}/")]
        kept += [text, *(f"{name}={value}" for name in subgroups)]
    return kept


@contextmanager
def _blaming(source: str, hint: str = "") -> Iterator[None]:
    """Turns an error of YAML or Hydra into one that names its source."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source}: {summarize(error)}{hint}") from None


def _refuse_list(schema: type[RunConfig], key: str, value: object) -> None:
    """Refuses a list in place of a section. Hydra cannot merge one, and would not say where."""
    if isinstance(value, list) and is_section(annotation_of(schema, key)):
        raise InputError(advice(key, keys_of(schema)) or f"{key} is a section of keys, not a list")


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    """Notes a problem and goes on, so that the user hears of all at once."""
    try:
        yield
    except InputError as error:
        problems += str(error).splitlines()


def _parse(text: str, multirun: bool, schema: type[RunConfig]) -> Override:
    parser = OverridesParser.create()
    with _blaming(repr(text), """; write KEY=VALUE, and quote a value with special characters: 'KEY="a, b"'"""):
        override = parser.parse_override(text)
    key, _, typed = text.partition("=")
    is_number = not override.is_sweep_override() and isinstance(override.value(), int | float)
    if is_number and needs_quotes(annotation_of(schema, override.key_or_group), typed):
        override = parser.parse_override(f"{key}='{typed}'")
    _refuse_list(schema, override.key_or_group, override.value())
    if override.is_hydra_override():
        raise InputError(f"{text}: Hydra's own keys are not used; output_dir sets where a run writes")
    if override.is_sweep_override() and not (multirun and override.is_discrete_sweep()):
        raise InputError(f"{text}: several values need --multirun; a list is [a,b], and text with commas is quoted")
    return override


def _expand(overrides: Sequence[str], multirun: bool, schema: type[RunConfig], problems: list[str]) -> list[list[str]]:
    """Returns each run's overrides. Keys are forced in, so that the schema judges them: it knows the nearest key."""
    parsed = []
    for text in overrides:
        with _noting(problems):
            parsed.append(_parse(text, multirun, schema))

    unforced = ("~", *(f"{group}=" for group in _groups(schema)))

    def forced(text: str) -> str:
        text = text.lstrip("+")
        return text if text.startswith(unforced) else f"++{text}"

    return [[forced(text) for text in run] for run in expand_sweeps(parsed)]


def _compose(name: str, overrides: list[str], **nodes: Any) -> DictConfig:
    for node_name, node in nodes.items():
        ConfigStore.instance().store(node_name, node)
    callers = GlobalHydra.instance().hydra  # the program may be a Hydra application itself
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            config = compose(name, overrides)
    finally:
        GlobalHydra.instance().hydra = callers
    OmegaConf.set_struct(config, False)
    return config


def _read_config_file(path: Path, schema: type[RunConfig]) -> DictConfig:
    """Reads a config file. Its `defaults` list may name files beside it, and ours."""
    text = read_text(path)
    with _blaming(str(path)):
        tree = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(tree, yaml.MappingNode):
            raise InputError(f"{path}: expected sections of keys, such as 'policy:'")
        OmegaConf.create(text)  # so that its errors have the lines of the file
        refuse_nemo_rl_config(path)
        node = OmegaConf.create(yaml.serialize(tidy(tree, schema)))
        for key, value in leaves(OmegaConf.to_container(node)):
            _refuse_list(schema, key, value)
        if "defaults" not in node:
            return node  # type: ignore[return-value]
        node.hydra = {"searchpath": [f"file://{path.absolute().parent}"]}
        return _compose("config_file", [], base={}, config_file=node)


def builtin_defaults(algorithm: str) -> dict[str, Any]:
    """Returns the defaults that differ for the algorithm's built-in data."""
    path = CONFIGS / "builtin" / f"{algorithm}.yaml"
    return yaml.safe_load(read_text(path)) if path.exists() else {}


def _check_file_keys(file: Path | None, keys: Container[str], schema: type[RunConfig]) -> None:
    if "hydra" in keys:
        raise InputError(f"{file}: Hydra's own keys are not used; output_dir sets where a run writes")
    for group in _groups(schema):
        if group in keys:
            raise InputError(f"{file}: {group} is a group; choose from it with 'defaults: [{group}: NAME, _self_]'")


def _given_keys(values: Any, baseline: Any, file: Any, overrides: list[str]) -> set[str]:
    """Returns the keys that the user has set: by name, or through a group that changes them."""
    unset = dict(leaves(baseline))
    changed = {key for key, value in leaves(values) if key not in unset or value != unset[key]}
    in_file = {key for key, _ in leaves(OmegaConf.to_container(OmegaConf.create(file)))}
    typed = {text.lstrip("+~").partition("=")[0] for text in overrides}
    precision = {"policy.precision"} if "precision" in typed else set()  # its group may choose the default
    return changed | in_file | typed | precision


def load_configs(
    overrides: Sequence[str], file: Path | None = None, multirun: bool = False, *, algorithm: str
) -> list[RunConfig]:
    """Returns the checked config of each run."""
    schema = SCHEMAS[algorithm]
    primary = _primary_config(algorithm)
    defaults = schema().model_dump(mode="json")
    tuned = builtin_defaults(algorithm)
    with _blaming(str(file)):
        own = _read_config_file(file, schema) if file else {}
        base = OmegaConf.merge(defaults, own)
    _check_file_keys(file, base, schema)

    def config_of(run: list[str]) -> RunConfig:
        run = _with_subgroups(run, schema, problems)
        baseline = defaults
        with _blaming("config"):
            composed = _compose(primary, run, base=base)
            names_data = any(OmegaConf.select(composed, f"data.{key}") for key in _DATA_KEYS)
            if tuned and not names_data:
                baseline = OmegaConf.to_container(OmegaConf.merge(defaults, tuned))  # type: ignore[assignment]
                composed = _compose(primary, run, base=OmegaConf.merge(baseline, own))
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        config = validate(schema, values)
        mark_given(config, _given_keys(values, baseline, own, run))
        return config

    problems: list[str] = []
    runs = _expand(overrides, multirun, schema, problems)
    configs = []
    for run in runs:
        with _noting(problems):
            configs.append(config_of(run))
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return as_sweep(configs, runs) if multirun else configs
