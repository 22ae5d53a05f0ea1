"""Finds a reference that is not the policy's own starting point, and checks that one which is gives the same bits."""

from pathlib import Path

from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.cluster.group import WorkerGroup
from nemo_rl_lite.cluster.model import Metrics, Model, load_model
from nemo_rl_lite.config.schema import LoraConfig, PolicyConfig, RunConfig
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.model.first_adapter import ADAPTER_KEY, with_adapters_settings
from nemo_rl_lite.model.pretrained import load_model_config
from nemo_rl_lite.tracking.model_card import read_model_card
from nemo_rl_lite.tracking.stored_settings import usable_settings
from nemo_rl_lite.tracking.verdict import judge_reference
from nemo_rl_lite.utils.errors import InputError, RunError
from nemo_rl_lite.utils.terminal import say, warn
from nemo_rl_lite.workers.refit import RefitWorker


def _parent(folder: Path) -> tuple[str | None, str | None, str | None]:
    """Returns the name, the revision and the first adapter of the model that this one was trained from, if known."""
    card = read_model_card(folder)
    if not card:
        return None, None, None
    settings = dict(leaves(usable_settings(card)))
    return settings["policy.model_name"], card.get("parent_revision"), settings.get(ADAPTER_KEY)


def find_other_reference(job: Job) -> PolicyConfig | None:
    """Returns the policy's config with the reference's name and revision, if that is not the policy as it is loaded."""
    settings = job.config.reference_settings
    if settings is None:
        return None
    name = settings.reference_model_name
    revision = job.provenance.revisions.get("reference")
    key = f"{job.config.algorithm}.reference_model_name"
    policy = job.config.policy
    lora = policy.dtensor_cfg.lora_cfg
    if lora.adapter:
        lora = LoraConfig()  # it is the policy's own
    if job.evaluates and not name:
        name, revision, adapter = _parent(Path(policy.model_name))
        lora = LoraConfig(adapter=adapter) if adapter else lora
        found = f"{name}, the parent in the model's card" if name else "the model itself, so every reward is 0"
        say(f"Reference: {found}; {key} names another")
    if not name:
        return None
    theirs = load_model_config(name, key, revision).get_text_config().vocab_size
    ours = load_model_config(policy.model_name, revision=policy.revision).get_text_config().vocab_size
    if theirs != ours:
        raise InputError(f"{key}: has {theirs} tokens and the policy {ours}; they must share a tokenizer")
    layout = policy.dtensor_cfg.model_copy(update={"lora_cfg": lora})
    reference = policy.model_copy(update={"model_name": name, "revision": revision, "dtensor_cfg": layout})
    return with_adapters_settings(reference)


def load_other_reference(job: Job, workers: WorkerGroup[RefitWorker], config: PolicyConfig) -> Model:
    """Loads a frozen model with the policy's precision and parallelism."""
    return load_model(workers, config, None, job.config.schedule.seed, job.sample, name="reference", trainable=False)


def check_exact_reference(config: RunConfig, first_step: Metrics) -> None:
    """Checks step 1, when the policy still is the reference, so that any difference is a fault in the numerics."""
    finding = judge_reference(config, first_step)
    settings = config.reference_settings
    if finding is None or settings is None:
        return
    if finding.level == "ok":
        say(f"Exactness: {finding.clause}")
    elif settings.require_exact_reference:
        raise RunError(
            f"{finding.clause}. Some layer is random, or computes differently with gradients than without. On a GPU, "
            f"try policy.deterministic=true; {config.algorithm}.require_exact_reference=false trains regardless"
        )
    else:
        warn(finding.clause)
