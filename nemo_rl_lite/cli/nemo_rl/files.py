"""Reads a NeMo RL config as NeMo RL does: with its parents, its `_override_` sections and its arithmetic."""

import operator
import shlex
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.text_files import read_text

_RESOLVERS = {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "max": max}
# Keys that all of its whole configs have, and none of ours.
_MARKS = ("policy.dtensor_cfg.enabled", "policy.megatron_cfg.enabled", "logger.log_dir", "logger.monitor_gpus")


class Unresolved(str):
    """Stands for a value that cannot be computed here, and says why."""


def _merged(base: Any, child: Any) -> Any:
    for key, section in child.items_ex(resolve=False):
        if isinstance(section, DictConfig) and section.pop("_override_", False):
            base.pop(key, None)
    return OmegaConf.merge(base, child)


def _with_parents(path: Path, children: tuple[Path, ...] = ()) -> DictConfig:
    if path.resolve() in children:
        raise InputError(f"{path}: its defaults lead back to it")
    try:
        config = OmegaConf.create(read_text(path))
        if not isinstance(config, DictConfig):
            raise InputError(f"{path}: expected sections of keys, such as 'policy:'")
        parents = config.pop("defaults", None) or []
        base = OmegaConf.create()
        for parent in parents if isinstance(parents, ListConfig | list) else [parents]:
            base = _merged(base, _with_parents(path.parent / str(parent), (*children, path.resolve())))
        return _merged(base, config)
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{line}: not a valid config: {getattr(error, 'problem', None) or summarize(error)}"
        ) from None


def _resolved(config: DictConfig) -> dict[str, Any]:
    """Resolves each value by itself, so that one unset variable does not cost the rest."""
    values: dict[str, Any] = {}
    for key in config:
        try:
            value = config[key]
            if isinstance(value, ListConfig):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            value = Unresolved(summarize(error))
        values[str(key)] = _resolved(value) if isinstance(value, DictConfig) else value
    return values


def read_config(path: Path) -> dict[str, Any]:
    for name, function in _RESOLVERS.items():
        OmegaConf.register_new_resolver(name, lambda a, b, *, function=function: function(a, b), replace=True)
    return _resolved(_with_parents(path))


def refuse_nemo_rl_config(path: Path) -> None:
    """Points to `convert`, if a file that is valid YAML is NeMo RL's."""
    try:
        keys = dict(leaves(OmegaConf.to_container(_with_parents(path))))
    except InputError:  # its defaults are Hydra's, or its parent is missing
        keys = {}
    names_one_parent = isinstance(yaml.safe_load(read_text(path)).get("defaults"), str)
    if names_one_parent or sum(mark in keys for mark in _MARKS) > 1:
        command = shlex.join(["nemo-rl-lite", "convert", str(path)])
        ours = ". In a config of ours, defaults is a list" if names_one_parent else ""
        raise InputError(f"{path} is a config for NeMo RL; `{command} > ours.yaml` converts it{ours}")
