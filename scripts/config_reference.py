"""Prints docs/keys.md, from the schema's defaults and the docstrings under its fields. `make docs` runs this."""

import ast
import inspect
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.config.schema import AlgorithmSettings

HEAD = """# Config keys

`make docs` writes this page from the schema in `nemo_rl_lite/config/`. [configuration.md](configuration.md) says how
keys are set. ALGORITHM stands for `sft`, `dpo`, `kto`, `rm`, `distillation` or `grpo`. Only the last two have
`policy.generation`. Only GRPO has `loss_fn`, and only distillation `teacher`."""


def meaning(section: type[BaseModel], name: str) -> str:
    for owner in section.__mro__[: section.__mro__.index(BaseModel)]:
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(owner)).body[0].body):  # type: ignore[attr-defined]
            if isinstance(field, ast.AnnAssign) and ast.unparse(field.target) == name and isinstance(after, ast.Expr):
                return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", " ".join(ast.literal_eval(after.value).split()))
    raise SystemExit(f"{section.__name__}.{name} has no docstring")


def keys(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    for name, value in section:
        if isinstance(value, BaseModel):
            yield from keys(value, f"{prefix}{name}.")
        else:
            is_common = isinstance(section, AlgorithmSettings) and name in AlgorithmSettings.model_fields
            yield ("ALGORITHM." if is_common else prefix) + name, value, meaning(type(section), name)


def page() -> str:
    defaults: dict[str, dict[str, str]] = {}
    meanings = {}
    for algorithm, schema in SCHEMAS.items():
        for key, value, text in keys(schema()):
            meanings[key] = text
            defaults.setdefault(key, {})[algorithm] = f"`{value if isinstance(value, str) else json.dumps(value)}`"
    tables: dict[str, list[str]] = {}
    for key, own in defaults.items():
        values = set(own.values())
        default = values.pop() if len(values) == 1 else ", ".join(f"{name} {value}" for name, value in own.items())
        title = "policy.generation" if key.startswith("policy.generation.") else key.partition(".")[0]
        tables.setdefault(title, []).append(f"| `{key}` | {default} | {meanings[key]} |")
    header = "| key | default | meaning |", "|---|---|---|"
    return "\n\n".join([HEAD, *("\n".join([f"## {title}\n", *header, *rows]) for title, rows in tables.items())])


if __name__ == "__main__":
    print(page())
