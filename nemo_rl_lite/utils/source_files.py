"""Hashes the source of users' functions, so that a resume can tell whether it has been edited."""

import ast
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]


def _imports(source: bytes, folder: Path, root: Path) -> Iterator[tuple[Path, str]]:
    """Yields each dotted name that a file in `folder` may import, with the folder to look in."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((root, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = folder.joinpath(*[".."] * (node.level - 1)).resolve() if node.level else root
            yield from ((start, f"{node.module or ''}.{alias.name}") for alias in node.names)


def _module_files(start: Path, dotted: str) -> Iterator[Path]:
    """Yields the files under `start` that importing a name runs."""
    path = start
    for part in filter(None, dotted.split(".")):
        path = path / part
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if file.is_file() and not file.is_relative_to(_PACKAGE):
                yield file


def file_digests(path: Path) -> dict[Path, str]:
    """Hashes a file, and those in or under its folder that it imports, directly or not.

    modulefinder is not used, since it fails on a folder that has an imported name and no __init__.py.
    """
    digests: dict[Path, str] = {}
    pending = [path]
    while pending:
        file = pending.pop()
        if file in digests:
            continue
        with suppress(OSError, SyntaxError, ValueError):  # importing it says more
            source = file.read_bytes()
            digests[file] = hashlib.sha256(source).hexdigest()
            for start, dotted in _imports(source, file.parent, path.parent):
                pending += _module_files(start, dotted)
    return digests


def by_relative_name(digests: dict[Path, str], folder: Path, shown_as: Path = Path()) -> dict[str, str]:
    """Names each file by its path from `folder`, so that the names do not depend on where the project is."""
    return {str(shown_as / os.path.relpath(file, folder)): digest for file, digest in digests.items()}


def function_digests(function: Callable[..., Any]) -> dict[str, str]:
    """Hashes a function's files, by their names, and its own text, which is all that one in a notebook has."""
    defined = inspect.unwrap(getattr(function, "func", function))  # the former for a partial
    if not inspect.isroutine(defined):
        defined = type(defined)
    digests: dict[str, str] = {}
    with suppress(OSError, TypeError):  # it has no source
        path = Path(inspect.getfile(defined)).resolve()
        digests = by_relative_name(file_digests(path), path.parent)
        digests[defined.__name__] = hashlib.sha256(inspect.getsource(defined).encode()).hexdigest()
    return digests
