"""Finds users' functions, such as losses and rewards, by a registered name or as file.py:function."""

import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar, get_args

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.source_files import by_relative_name, file_digests, function_digests

Kind = Literal["loss", "reward", "environment", "tool", "agent"]
Function = TypeVar("Function", bound=Callable[..., Any])

REGISTERED: dict[Kind, dict[str, Callable[..., Any]]] = {kind: {} for kind in get_args(Kind)}
USERS_MODULES: list[ModuleType] = []  # the files that configs have named, and the sibling files that they import
# The hashes of each function's source when it was imported, by its kind and its name in a config.
SOURCES: dict[tuple[str, str], dict[str, str]] = {}
_SIBLINGS: dict[Path, str] = {}  # the hash of each file that a named file has imported
_PARAMETERS = {"loss": ["batch"], "environment": ["messages", "row"], "agent": ["base_url", "api_key", "row"]}


def _decorator(kind: Kind, name: str) -> Callable[[Function], Function]:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise InputError(f'a {kind} needs a name of letters, digits, _ and -, as in @register_{kind}("mine")')

    def register(function: Function) -> Function:
        REGISTERED[kind][name] = function  # replaces an earlier one, since a notebook's cell may be run again
        SOURCES[kind, name] = function_digests(function)
        return function

    return register


def register_loss(name: str) -> Callable[[Function], Function]:
    """Registers `f(batch: LossInput) -> Tensor | LossOutput`, for a key such as `dpo.loss`."""
    return _decorator("loss", name)


def register_reward(name: str) -> Callable[[Function], Function]:
    """Registers `f(prompt, completion, row) -> float`, for `grpo.rewards`."""
    return _decorator("reward", name)


def register_tool(name: str) -> Callable[[Function], Function]:
    """Registers a typed function, for `grpo.tools`. The model calls it by this name."""
    return _decorator("tool", name)


def register_agent(name: str) -> Callable[[Function], Function]:
    """Registers `f(base_url, api_key, row) -> float | None`, for `grpo.agent`."""
    return _decorator("agent", name)


def register_environment(name: str) -> Callable[[Function], Function]:
    """Registers `f(messages, row)`, which answers the model or returns None, or a class, for `grpo.environment`."""
    return _decorator("environment", name)


def describe_failure(error: BaseException, where: Callable[..., Any] | Path) -> str:
    """Describes an error in a user's code, with its last line in that file, or in that function's file."""
    if isinstance(where, Path):
        file = str(where)
    else:
        code = getattr(getattr(where, "step", where), "__code__", None)  # a callable object has none
        file = code.co_filename if code else ""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    at_line = f" at line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{at_line}: {error}"


def _forget_if_edited(siblings: dict[Path, str]) -> None:
    """Has Python import a file's siblings again if one has been edited since an earlier run in this process."""
    is_edited = any(_SIBLINGS.get(file, digest) != digest for file, digest in siblings.items())
    _SIBLINGS.update(siblings)
    if not is_edited:
        return
    files = set(map(str, siblings))
    for name, module in list(sys.modules.items()):
        if name != "__main__" and isinstance(module, ModuleType) and vars(module).get("__file__") in files:
            del sys.modules[name]
    USERS_MODULES[:] = [module for module in USERS_MODULES if module.__name__ in sys.modules]


@functools.cache
def _import_file(path: Path, modified: int, digests: tuple[str, ...]) -> ModuleType:
    """Imports a file once for each version of it and of the siblings that it imports."""
    spec = importlib.util.spec_from_file_location(f"_users_{path.stem}_{abs(hash(path))}", path)
    assert spec
    assert spec.loader
    already_imported = set(sys.modules)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)

    for name in sys.modules.keys() - already_imported:
        imported = sys.modules[name]
        file = vars(imported).get("__file__")  # not getattr, which would wake a lazy module
        if file and Path(file).parent == path.parent:
            USERS_MODULES.append(imported)
    return module


def _names_defined_in(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]


def _function_in_file(kind: Kind, key: str, file: str, name: str) -> Callable[..., Any]:
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"{key}: no such file: {file} (looked from {Path.cwd()})")
    digests = file_digests(path)
    _forget_if_edited({sibling: digest for sibling, digest in digests.items() if sibling != path})
    try:
        module = _import_file(path, path.stat().st_mtime_ns, tuple(digests.values()))
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {file} cannot be imported: {describe_failure(error, path)}") from None
    function = getattr(module, name, None)
    if not callable(function):
        defined = ", ".join(_names_defined_in(module)) or "none"
        raise InputError(f"{key}: {file} has no function {name!r}; it has {defined}")
    SOURCES[kind, f"{file}:{name}"] = by_relative_name(digests, path.parent, Path(file).parent)
    return function


def sources_of(text: str) -> dict[str, str]:
    """Returns the hashes of the source behind a name in a config. There are none if it names no user's function."""
    matches = [digests for (_, name), digests in SOURCES.items() if name == text]
    return {file: digest for digests in matches for file, digest in digests.items()}


def find_function(kind: Kind, key: str, text: str, builtin: Iterable[str] = ()) -> Callable[..., Any]:
    """Returns the function that `text` names, after checking its signature, if its kind has only one.

    `text` is the value of the config's `key`. The `builtin` names appear only in the error for an unknown name.
    """
    file, _, name = text.rpartition(":")
    if file.endswith(".py"):
        function = _function_in_file(kind, key, file, name)
    elif text in REGISTERED[kind]:
        function = REGISTERED[kind][text]
    else:
        known = ", ".join([*builtin, *REGISTERED[kind]]) or "a registered name"
        raise InputError(f"{key}: expected {known} or file.py:function, got {text!r}")
    parameters = _PARAMETERS.get(kind)
    if kind == "environment" and inspect.isclass(function):
        parameters = ["row"]
    if parameters is None:
        return function
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise InputError(f"{key}: {text} should take ({', '.join(parameters)})") from None
    return function
