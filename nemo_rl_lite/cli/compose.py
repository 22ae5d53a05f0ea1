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
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.config.migration import advice
from nemo_rl_lite.config.schema import RunConfig
from nemo_rl_lite.config.typed import annotation_of, is_section, needs_quotes, tidy
from nemo_rl_lite.config.validate import leaves, validate
from nemo_rl_lite.tracking.run_folder import timestamped_folder
from nemo_rl_lite.utils.compat.hydra import expand_sweeps
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.shipped import CONFIGS
from nemo_rl_lite.utils.text_files import read_text

_DATA_KEYS = "train.data_path", "train.dataset_name", "validation.data_path", "validation.dataset_name"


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


def _with_subgroups(overrides: list[str], schema: type[RunConfig]) -> list[str]:
    """Checks the groups' choices, and makes each choose the same in its subgroups."""
    groups = _groups(schema)
    added = []
    for text in overrides:
        key, _, value = text.partition("=")
        if key not in groups:
            continue
        if value not in groups[key]:
            raise InputError(f"{key}={value}: should be one of {', '.join(groups[key])}")
        added += [f"{name}={value}" for name in _listed_groups(schema.algorithm) if name.startswith(f"{key}/")]
    return overrides + added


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
        raise InputError(advice(key) or f"{key} is a section of keys, not a list")


def _expand(overrides: Sequence[str], multirun: bool, schema: type[RunConfig]) -> list[list[str]]:
    """Returns each run's overrides. Keys are forced in, so that the schema judges them: it knows the nearest key."""
    parser = OverridesParser.create()
    parsed = []
    for text in overrides:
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
        parsed.append(override)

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


def _in_own_folders(config: RunConfig, sweep: Path, index: int) -> RunConfig:
    saving = config.checkpointing
    if saving.checkpoint_dir:
        saving = saving.model_copy(update={"checkpoint_dir": str(Path(saving.checkpoint_dir, str(index)))})
    output_dir = str(Path(config.output_dir or sweep, str(index)))
    return config.model_copy(update={"output_dir": output_dir, "checkpointing": saving})


def _check_file_keys(file: Path | None, keys: Container[str], schema: type[RunConfig]) -> None:
    if "hydra" in keys:
        raise InputError(f"{file}: Hydra's own keys are not used; output_dir sets where a run writes")
    for group in _groups(schema):
        if group in keys:
            raise InputError(f"{file}: {group} is a group; choose from it with 'defaults: [{group}: NAME, _self_]'")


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

    configs = []
    for run in _expand(overrides, multirun, schema):
        run = _with_subgroups(run, schema)
        with _blaming("config"):
            composed = _compose(primary, run, base=base)
            names_data = any(OmegaConf.select(composed, f"data.{key}") for key in _DATA_KEYS)
            if tuned and not names_data:
                composed = _compose(primary, run, base=OmegaConf.merge(defaults, tuned, own))
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        configs.append(validate(schema, values))
    if multirun:
        sweep = timestamped_folder("sweep")
        configs = [_in_own_folders(config, sweep, index) for index, config in enumerate(configs)]
    return configs
