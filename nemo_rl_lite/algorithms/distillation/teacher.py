"""Checks and loads the teacher."""

from nemo_rl_lite.algorithms.distillation.config import DistillationConfig
from nemo_rl_lite.algorithms.job import Job
from nemo_rl_lite.cluster.launch import Cluster
from nemo_rl_lite.cluster.model import Model, load_model
from nemo_rl_lite.config.schema import Fp8Config, LoraConfig, PolicyConfig, TokenizerConfig
from nemo_rl_lite.data.chat.tokenizer import load_tokenizer
from nemo_rl_lite.model.heads import DivergenceHead
from nemo_rl_lite.model.pretrained import load_model_config, position_limit
from nemo_rl_lite.model.score import refuse_classifier
from nemo_rl_lite.ops.divergence import Divergence
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.terminal import say

_KEY = "teacher.model_name"


def _check_vocabulary(job: Job, teacher: PolicyConfig) -> None:
    ours = job.encoder.tokenizer.get_vocab()
    theirs = load_tokenizer(teacher).get_vocab()
    differing = ours.items() ^ theirs.items()
    if differing:
        token, _ = min(differing, key=lambda item: (item[1], item[0]))
        raise InputError(
            f"{_KEY}: {teacher.model_name!r} has another vocabulary than {job.config.policy.model_name!r}: "
            f"{len(theirs)} tokens against {len(ours)}, and {token!r} is {theirs.get(token, 'missing')} in the "
            f"teacher's and {ours.get(token, 'missing')} in the student's"
        )


def find_teacher(job: Job, config: DistillationConfig) -> PolicyConfig:
    """Returns the settings of a teacher that suits the student: its precision and parallelism, but no LoRA or FP8."""
    name = config.teacher.model_name
    if name is None:
        raise InputError(f"{_KEY} is not set; name a model with the vocabulary of policy.model_name")
    revision = job.provenance.revisions.get("teacher")
    model = load_model_config(name, _KEY, revision)
    refuse_classifier(model, _KEY, name)
    limit = position_limit(model, samples=False)
    if limit and limit < job.max_length:
        raise InputError(f"{_KEY}: {name!r} takes {limit} tokens; lower policy.max_total_sequence_length to that")
    student = job.config.policy
    layout = student.dtensor_cfg.model_copy(update={"lora_cfg": LoraConfig(), "cpu_offload": config.teacher.offloaded})
    tokenizer = TokenizerConfig(chat_template="plain")  # only its vocabulary is read
    changes = {"dtensor_cfg": layout, "tokenizer": tokenizer, "fp8_cfg": Fp8Config(), "frozen_modules": []}
    teacher = student.model_copy(update={"model_name": name, "revision": revision, **changes})
    _check_vocabulary(job, teacher)
    return teacher


def load_teacher(job: Job, cluster: Cluster, config: PolicyConfig, batch_invariant: bool) -> Model:
    """Loads it frozen. It computes as the student does, so that equal weights give equal bits."""
    where = "in host memory" if config.dtensor_cfg.cpu_offload else "resident"
    say(f"Teacher: {config.model_name}, {where}")
    seed = job.config.schedule.seed
    return load_model(cluster.workers, config, None, seed, (), "teacher", False, batch_invariant=batch_invariant)


def divergence_head(config: DistillationConfig, sampling: Sampling) -> DivergenceHead:
    settings = config.distillation
    return DivergenceHead(Divergence(settings.forward_kl_weight, settings.topk_logits_k), sampling)
