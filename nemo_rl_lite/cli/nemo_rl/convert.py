"""`nemo-rl-lite convert`: prints a NeMo RL config as ours, and names each setting that is dropped or changed."""

import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.cli.nemo_rl.algorithms import convert_algorithm
from nemo_rl_lite.cli.nemo_rl.conversion import Conversion
from nemo_rl_lite.cli.nemo_rl.data import convert_data
from nemo_rl_lite.cli.nemo_rl.files import read_config
from nemo_rl_lite.cli.nemo_rl.policy import convert_policy
from nemo_rl_lite.config.migration import nemo_rl_advice
from nemo_rl_lite.config.validate import keys_of, nested, validate
from nemo_rl_lite.tracking.run_folder import config_as_yaml
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.redaction import excerpt
from nemo_rl_lite.utils.terminal import say_error

_WIDTH = 116
_OTHER_MEANING = ("data.num_workers",)  # the same name as a key of ours
_NULL_IS_A_VALUE = ("policy.max_grad_norm", "checkpointing.keep_top_k")
_MODEL_KEYS = ("policy.model_name", "teacher.model_name")
_NO_MODEL = "/path/to/model"


class Converted(NamedTuple):
    algorithm: str
    settings: dict[str, Any]
    notes: list[str]


def _listing(heading: str, entries: list[str]) -> str:
    lines = textwrap.wrap(", ".join(entries), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([f"{heading}:", *lines])


def _copy_or_drop(conversion: Conversion) -> None:
    """Copies the keys that we share, and reports the others."""
    known = set(keys_of(SCHEMAS[conversion.algorithm])) - set(_OTHER_MEANING)
    by_advice = defaultdict(list)
    idle = []
    for key, value in conversion.theirs.items():
        is_empty = value is None or value in ([], {})
        if key in known:
            if not is_empty or key in _NULL_IS_A_VALUE:
                conversion.ours.setdefault(key, value)
        elif is_empty or value is False:
            idle.append(key)
        else:
            by_advice[nemo_rl_advice(key) or "there is nothing like it"].append(f"{key}={excerpt(value)}")
    for advice, settings in by_advice.items():
        conversion.notes.append(_listing(f"Dropped ({advice.removeprefix('drop it: ')})", settings))
    if idle or conversion.sections_off:
        conversion.notes.append(_listing("Dropped (they are off or empty there)", [*conversion.sections_off, *idle]))


def _name_missing_models(conversion: Conversion) -> None:
    """Gives each unnamed model a placeholder, so that our default model cannot stand in for it."""
    for key in keys_of(SCHEMAS[conversion.algorithm]):
        if key in _MODEL_KEYS and key not in conversion.ours:
            conversion.ours[key] = _NO_MODEL
            conversion.note(key, f"it names no model; replace {_NO_MODEL}")


def convert(path: Path) -> Converted:
    values = read_config(path.expanduser())
    algorithm = next((name for name in SCHEMAS if isinstance(values.get(name), dict)), None)
    if algorithm is None:
        raise InputError(f"{path} has no section of an algorithm that we have: {', '.join(SCHEMAS)}")
    conversion = Conversion(algorithm, values)
    try:
        convert_policy(conversion)
        convert_data(conversion)
        convert_algorithm(conversion)
        _copy_or_drop(conversion)
        _name_missing_models(conversion)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:  # any value may have any type
        raise InputError(f"{path} has a value of another type than NeMo RL takes: {summarize(error)}") from None
    settings = nested(dict(sorted(conversion.ours.items())))
    return Converted(algorithm, settings, list(dict.fromkeys(conversion.notes)))


def run_convert(path: Path) -> None:
    algorithm, settings, notes = convert(path)
    text = f"# nemo-rl-lite {algorithm} --config THIS_FILE\n{config_as_yaml(settings)}"
    sys.stdout.buffer.write(text.encode())  # UTF-8 in any locale, as --config reads it
    sys.stdout.flush()
    for note in notes:
        say_error(f"- {note}")
    try:
        validate(SCHEMAS[algorithm], settings)
    except InputError as error:
        raise InputError(f"the config above needs a change before it loads:\n{error}") from None
