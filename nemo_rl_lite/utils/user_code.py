"""Users' losses, rewards and environments, by what a config calls them: a registered name, or file.py:function."""

import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

from nemo_rl_lite.utils.errors import InputError

Kind = Literal["loss", "reward", "environment"]
Function = TypeVar("Function", bound=Callable[..., Any])

REGISTERED: dict[Kind, dict[str, Callable[..., Any]]] = {"loss": {}, "reward": {}, "environment": {}}
USERS_MODULES: list[ModuleType] = []  # the files that configs have named, and those that they import from beside them
_PARAMETERS = {"loss": ["batch"], "reward": ["prompt", "completion", "row"], "environment": ["messages", "row"]}


def _registering(kind: Kind, name: str) -> Callable[[Function], Function]:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise InputError(f'a {kind} needs a name of letters, digits, _ and -, as in @register_{kind}("mine")')

    def register(function: Function) -> Function:
        REGISTERED[kind][name] = function  # a notebook's cell may be run again
        return function

    return register


def register_loss(name: str) -> Callable[[Function], Function]:
    """Decorates `f(batch: LossInput) -> Tensor | LossOutput`, for `dpo.loss`, `sft.loss` or `grpo.loss`."""
    return _registering("loss", name)


def register_reward(name: str) -> Callable[[Function], Function]:
    """Decorates `f(prompt, completion, row) -> float`, for `grpo.rewards`."""
    return _registering("reward", name)


def register_environment(name: str) -> Callable[[Function], Function]:
    """Decorates `f(messages, row)`, which answers the model or returns None, for `grpo.environment`."""
    return _registering("environment", name)


def describe_failure(error: BaseException, where: Callable[..., Any] | Path) -> str:
    """With the line that it came from in that function's file."""
    file = str(where) if isinstance(where, Path) else getattr(getattr(where, "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {error}"


@functools.cache
def _import_file(path: Path, modified: int) -> ModuleType:
    """Once, however many functions it supplies. It may import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"_users_{path.stem}_{abs(hash(path))}", path)
    assert spec
    assert spec.loader
    earlier = set(sys.modules)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    added = [sys.modules[name] for name in sys.modules.keys() - earlier]
    USERS_MODULES.extend(new for new in added if Path(vars(new).get("__file__") or "").parent == path.parent)
    return module


def _from_file(key: str, file: str, name: str) -> Callable[..., Any]:
    if not (path := Path(file).expanduser().absolute()).is_file():
        raise InputError(f"{key}: no such file: {file} (looked from {Path.cwd()})")
    try:
        module = _import_file(path, path.stat().st_mtime_ns)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {file} cannot be imported: {describe_failure(error, path)}") from None
    if not callable(function := getattr(module, name, None)):
        defined = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{key}: {file} has no function {name!r}; it has {', '.join(defined) or 'none'}")
    return function


def find_function(kind: Kind, key: str, text: str, builtin: Iterable[str] = ()) -> Callable[..., Any]:
    """`text` is the value of the config's `key`. The `builtin` names are only for the message."""
    file, _, name = text.rpartition(":")
    if not (function := _from_file(key, file, name) if file.endswith(".py") else REGISTERED[kind].get(text)):
        known = ", ".join([*builtin, *REGISTERED[kind]])
        raise InputError(f"{key}: expected {known or 'a registered name'} or file.py:function, got {text!r}")
    try:
        inspect.signature(function).bind(*_PARAMETERS[kind])
    except TypeError:
        raise InputError(f"{key}: {text} should take ({', '.join(_PARAMETERS[kind])})") from None
    return function
