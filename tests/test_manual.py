"""What the manual and configs/ say is what the code does."""

import re
import runpy
from pathlib import Path

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.algorithms.registry import SCHEMAS
from nemo_rl_lite.config import migration as elsewhere
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.tracking.panels import SECTIONS
from nemo_rl_lite.utils.shipped import CONFIGS
from tests.support.runs import read_metrics

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
KEYS = {key for schema in SCHEMAS.values() for key, _ in leaves(schema().model_dump())}


def test_the_page_of_keys_is_the_generated_one():
    page = runpy.run_path(str(ROOT / "scripts/config_reference.py"))["page"]()
    assert (ROOT / "docs/keys.md").read_text() == page + "\n", "run `make docs`"
    assert [key for key in KEYS if f"`{key}`" not in page and f"`ALGORITHM.{key.partition('.')[2]}`" not in page] == []


def test_every_link_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert len(links) > 50
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_metric_is_in_the_manual_and_every_panel_is_of_a_metric(unbroken):
    runs = unbroken("sft"), unbroken("dpo"), unbroken("grpo"), unbroken("dpo", "policy.fp8_cfg.enabled=true")
    logged = {name for run in runs for record in read_metrics(run) for name in record} - {"step"}
    assert {name for panels in SECTIONS.values() for panel in panels for name in panel} <= logged
    names = {re.sub(r"(fp8_\w+|reward|precision)/.*", r"\1/", name).removeprefix("validation") for name in logged}
    names = {re.sub(r"@\d+", "@", name) for name in names}
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in names if not re.search(f"{name}[`A-Z]", manual)] == []


@pytest.mark.parametrize("algorithm", SCHEMAS)
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("size/*.yaml")), ids=lambda path: path.stem)
def test_each_size_fits_the_schema_and_is_in_the_manual(algorithm, path):
    config = rl.load_config(algorithm, f"size={path.stem}", "data.train.data_path=a", "cluster.max_restarts=7")
    assert config.policy.model_name != SCHEMAS[algorithm]().policy.model_name
    assert config.cluster.gpus_per_node % config.policy.dtensor_cfg.tensor_parallel_size == 0
    assert config.cluster.max_restarts == 7
    assert algorithm != "grpo" or config.policy.generation.max_new_tokens == 1024
    assert config.policy.precision.startswith("bfloat16")
    assert f"`{path.stem}`" in (ROOT / "docs/configuration.md").read_text()


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("policy.megatron_cfg.enabled=true", "no Megatron backend; policy.dtensor_cfg"),
        ("policy.dtensor_cfg.enabled=true", "drop it"),
        ("policy.sequence_packing.enabled=true", "always packed"),
        ("policy.scheduler=[{name:a}]", "use policy.scheduler.name"),
        ("data.train_data_path=a", "use data.train.data_path"),
        ("data.train.input_key=a", "use data.columns"),
        ("grpo.val_batch_size=8", "train_mb_tokens"),
        ("env.math.num_workers=8", "use grpo.rewards"),
        ("learning_rate=1e-5", "is TRL's; use policy.optimizer.kwargs.lr"),
    ],
)
def test_another_librarys_key_gets_advice(override, advice):
    with pytest.raises(rl.InputError, match=advice):
        rl.load_config("grpo", override)


def test_advice_names_only_keys_that_exist():
    texts = " ".join([*elsewhere.NEMO_RL.values(), *elsewhere.TRL.values(), *elsewhere.VERL.values()])
    named = re.findall(r"\b(?:policy|data|dpo|grpo|loss_fn|logger|checkpointing)(?:\.\w+)+", texts)
    assert len(named) > 40
    assert [
        name for name in named if not any(f"{key}.".startswith(f"{name}.") for key in KEYS | {"data.columns.prompt"})
    ] == []
