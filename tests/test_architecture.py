"""Holds the rules of docs/architecture.md that import-linter cannot."""

import ast
import re
from pathlib import Path

import pytest

from nemo_rl_lite.algorithms.registry import BUILT_IN

PACKAGE = Path(__file__).parents[1] / "nemo_rl_lite"
MODULES = {path.relative_to(PACKAGE): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
# Tables of other libraries' keys, which spell out ours.
ADVICE = {Path("config/migration.py"), Path("cli/nemo_rl/algorithms.py"), Path("cli/nemo_rl/data.py")}
NAME = re.compile(rf"({'|'.join(BUILT_IN)})(Config|Section|\.[\w.]*)?", re.IGNORECASE)


def is_only_for_types(node):
    if isinstance(node, ast.FunctionDef):
        return any(ast.unparse(decorator) == "overload" for decorator in node.decorator_list)
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def words_in(node):
    """Every identifier, imported module and string in code that runs."""
    if is_only_for_types(node):
        return
    for field in ("id", "attr", "name", "module", "arg"):
        if isinstance(getattr(node, field, None), str):
            yield from getattr(node, field).split(".")
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from words_in(child)


def algorithms_named(source):
    """A whole word counts, or a whole key; a sentence of advice that mentions one does not."""
    matches = map(NAME.fullmatch, words_in(ast.parse(source)))
    return {match[1].lower() for match in matches if match}


def test_no_module_outside_an_algorithms_own_names_it():
    named = {}
    for path, source in MODULES.items():
        own = set(path.parts[1:2]) if path.parts[0] == "algorithms" else set()
        others = algorithms_named(source) - own
        if others:
            named[str(path)] = others
    assert named.keys() == set(map(str, ADVICE))


@pytest.mark.parametrize(
    "source",
    [
        'x = config.algorithm == "grpo"',
        "x = isinstance(config, GRPOConfig)",
        'x = {"grpo": 1}[name]',
        "x = config.grpo.seed",
        'x = key.startswith("grpo.rewards")',
        "from nemo_rl_lite.algorithms.grpo import loss",
    ],
)
def test_that_check_sees_a_branch(source):
    assert algorithms_named(source) == {"grpo"}


def test_kto_takes_one_line_outside_its_folder():
    outside = [source for path, source in MODULES.items() if "kto" not in path.parts and path not in ADVICE]
    lines = [line for source in outside for line in source.splitlines() if re.search(r"\bkto\b", line, re.IGNORECASE)]
    assert len(lines) == 1


def test_grpos_step_reads_as_its_five_verbs_on_one_screen():
    module = ast.parse(MODULES[Path("algorithms/grpo/algorithm.py")])
    grpo = next(node for node in module.body if getattr(node, "name", "") == "GRPO")
    step = next(node for node in grpo.body if getattr(node, "name", "") == "step")
    assert step.end_lineno - step.lineno < 24
    verbs = re.findall(r"[._](sample|reward|advantages|update|refit)(?=\(|_and_)", ast.unparse(step))
    assert verbs == ["sample", "reward", "advantages", "update", "refit"]


def test_the_product_has_no_mocks():
    assert [str(path) for path, source in MODULES.items() if "unittest" in source] == []


def test_only_compat_imports_a_librarys_private_names():
    private = []
    for path, source in MODULES.items():
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        if "compat" not in path.parts and any(re.search(r"[ .]_[a-zA-Z]", ast.unparse(node)) for node in imports):
            private.append(str(path))
    assert private == []


def test_the_manual_lists_the_transforms_in_order_and_every_layer():
    from nemo_rl_lite.model.transforms.order import TRANSFORMS

    page = (PACKAGE.parent / "docs/architecture.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == [transform.__name__ for transform in TRANSFORMS]
    paths = set(re.findall(r"`([\w/]+(?:\.py|/))`", page)) - {"nemo_rl_lite/", "compat/"}
    assert [path for path in paths if not (PACKAGE / path).exists()] == []
    top_level = {f"{path.parts[0]}/" if path.parts[1:] else path.name for path in MODULES}
    assert top_level - paths == {"__init__.py"}


def test_the_manuals_figure_of_a_pack_is_what_is_built():
    from nemo_rl_lite.batch import Group, build_pack

    system = "01234567"
    groups = [(system + "ab", ["xyz", "uv"]), (system + "c", ["mn"])]
    pack = build_pack([Group(prompt.encode(), [reply.encode() for reply in replies]) for prompt, replies in groups])
    built = {
        "input_ids": bytes(pack.input_ids[8:].tolist()).decode(),
        "position_ids": "".join(map(str, pack.position_ids[8:].tolist())),
        "parent": "".join(str(segment.parent) for segment in pack.segments[1:]),
        "targets": bytes(pack.targets.tolist()).decode(),
        "predictors": bytes(pack.input_ids[pack.predictors].tolist()).decode(),
    }
    page = (PACKAGE.parent / "docs/architecture.md").read_text()
    for name, text in built.items():
        (line,) = re.findall(rf"^{name} .*", page, re.MULTILINE)
        assert text in re.sub(r"[ |]", "", line), name
