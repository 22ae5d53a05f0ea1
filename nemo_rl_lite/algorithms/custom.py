"""`register_algorithm`: makes a whole algorithm of a user's loss and settings."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import create_model

from nemo_rl_lite.algorithms.base import Algorithm
from nemo_rl_lite.algorithms.registry import BUILT_IN, SCHEMAS, algorithm_class, register
from nemo_rl_lite.algorithms.user_loss import choose_loss, users_loss
from nemo_rl_lite.config.schema import AlgorithmSettings, ReferenceSettings, RunConfig
from nemo_rl_lite.data.builder import GroupBuilder
from nemo_rl_lite.loss import OLD_LOGPROBS, REFERENCE_LOGPROBS, LossInput, LossOutput, reference_gap
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.source_files import function_digests
from nemo_rl_lite.utils.user_code import SOURCES, Function

_HYDRAS_NAMES = ("defaults", "hydra", "precision", "size")


def _only_checks(batch: LossInput) -> LossOutput:
    return LossOutput(batch.scores.logprobs.new_zeros(()), maxima=reference_gap(batch))


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError('an algorithm needs a name of small letters, digits and _, as in @register_algorithm("mine")')
    if name in (*BUILT_IN, *RunConfig.model_fields, *RunConfig.__class_vars__, *dir(RunConfig), *_HYDRAS_NAMES):
        raise InputError(f"register_algorithm: the name {name} is taken; choose another")


def _check_columns(columns: Sequence[str]) -> None:
    if isinstance(columns, str) or not all(isinstance(column, str) and column for column in columns):
        raise InputError(f'register_algorithm: columns should be a list of names, such as ["reward"], got {columns!r}')
    for column in (REFERENCE_LOGPROBS, OLD_LOGPROBS):
        if column in columns:
            raise InputError(f"register_algorithm: the column name {column} is taken; choose another")


def _config_like(data_like: str) -> RunConfig:
    offline = [name for name in sorted(BUILT_IN) if SCHEMAS[name]().generation is None]
    if data_like not in offline:
        raise InputError(f"register_algorithm: data_like should be one of {', '.join(offline)}, got {data_like!r}")
    return SCHEMAS[data_like]()


def _section(settings: type[AlgorithmSettings], reference: bool) -> type[AlgorithmSettings]:
    if not (isinstance(settings, type) and issubclass(settings, AlgorithmSettings)):
        raise InputError(f"register_algorithm: settings should be a subclass of AlgorithmSettings, got {settings!r}")
    for key, field in settings.model_fields.items():
        if field.is_required():
            raise InputError(f"register_algorithm: {settings.__name__}.{key} needs a default")
    if not reference:
        return settings
    bases = (ReferenceSettings,) if settings is AlgorithmSettings else (settings, ReferenceSettings)
    return create_model(settings.__name__, __base__=bases)


def _schema(name: str, section: type[AlgorithmSettings], like: RunConfig) -> type[RunConfig]:
    class Config(RunConfig):
        algorithm = name

        @property
        def unsplit_sequences(self) -> int:
            return like.unsplit_sequences

    sections: dict[str, Any] = {name: (section, section())}
    return create_model(f"{name}_config", __base__=Config, **sections)


def _algorithm(loss: Callable[..., Any], builder: GroupBuilder) -> type[Algorithm[RunConfig]]:
    class Custom(Algorithm[RunConfig]):
        def __init__(self, config: RunConfig) -> None:
            super().__init__(config)
            own = functools.partial(users_loss, f"{config.algorithm}'s loss", loss, (config.schedule,), _only_checks)
            self.loss_fn = choose_loss(config, own)

        @classmethod
        def group_builder(cls, config: RunConfig) -> GroupBuilder:
            return builder

    return Custom


def register_algorithm(
    name: str,
    *,
    data_like: str,
    settings: type[AlgorithmSettings] = AlgorithmSettings,
    columns: Sequence[str] = (),
    reference: bool = False,
) -> Callable[[Function], Function]:
    """Registers `loss(settings, batch)` as an algorithm, which `load_config(name)` then knows.

    It reads data as the algorithm `data_like` does, and each numeric column in `columns` too. `settings` is its config
    section. With `reference`, `batch.reference_logprobs` are those of the policy's first weights.
    """
    _check_name(name)
    _check_columns(columns)
    like = _config_like(data_like)
    schema = _schema(name, _section(settings, reference), like)
    builder = replace(algorithm_class(data_like).group_builder(like), numeric_columns=tuple(columns))

    def decorate(loss: Function) -> Function:
        try:
            inspect.signature(loss).bind("settings", "batch")
        except TypeError:
            raise InputError(f"register_algorithm: {name}'s loss should take (settings, batch)") from None
        algorithm = _algorithm(loss, builder)
        register(schema, lambda: algorithm)  # replaces an earlier one, since a notebook's cell may be run again
        SOURCES["algorithm", name] = function_digests(loss)
        return loss

    return decorate
