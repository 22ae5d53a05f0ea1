"""Makes a reward model of a language model: one more linear, `score`, in place of the head over the vocabulary.

That head is tied to the embedding, so it takes no memory of its own, and the probe can still check the layers.
"""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from nemo_rl_lite.model.lazy import read
from nemo_rl_lite.model.weight_files import WeightFiles
from nemo_rl_lite.utils.errors import InputError, summarize

SCORE = "score.weight"  # as transformers' classifiers name it
_DEFAULT_STD = 0.02


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())


def refuse_classifier(config: PreTrainedConfig, key: str, name: str) -> None:
    if is_classifier(config):
        raise InputError(
            f"{key}: {name!r} is a reward model or another classifier, and has no head for text. "
            f"To reward with it in GRPO, set grpo.rewards=[model:{name}]"
        )


def tie_head(model: PreTrainedModel) -> None:
    model.get_output_embeddings().weight = model.get_input_embeddings().weight


def add_score(model: PreTrainedModel, export_config: PreTrainedConfig) -> None:
    """Adds the linear, on the meta device."""
    model.score_config = export_config
    model.score = nn.Linear(model.get_output_embeddings().in_features, 1, bias=False, device="meta")


def first_score(model: PreTrainedModel, files: WeightFiles, seed: int) -> Tensor:
    """Returns a reward model's own weight, or for a language model a random one, drawn as transformers does."""
    shape = (1, model.get_output_embeddings().in_features)
    if not is_classifier(model.config):
        std = getattr(model.config.get_text_config(), "initializer_range", _DEFAULT_STD)
        return std * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if SCORE not in files.meta or files.meta[SCORE].shape != shape:
        raise InputError(f"policy.model_name: {model.name_or_path!r} is a classifier, but not one with a single score")
    return read(files.reader()(SCORE)).to(torch.float32, copy=True)


def classifier_config(model: PreTrainedModel, last_ids: Collection[int]) -> PreTrainedConfig:
    """Returns the config of the export, or raises InputError if transformers' classifier is not this model and a score.

    `last_ids` are tokens that end a conversation.
    """
    config: Any = copy.deepcopy(model.config)
    config.num_labels = 1
    text = config.get_text_config()
    if getattr(text, "pad_token_id", None) in last_ids:  # the classifier would take it for padding, and skip it
        text.pad_token_id = None
    problem = f"policy.model_name: a {config.model_type} model cannot become a reward model"
    try:
        with torch.device("meta"):
            classifier = AutoModelForSequenceClassification.from_config(config)
    except Exception as error:  # each architecture refuses its config in its own way
        raise InputError(f"{problem}: {summarize(error)}") from None
    differing = {name for name, _ in classifier.named_parameters()} ^ {SCORE, *dict(model.named_parameters())}
    if differing:
        raise InputError(f"{problem}: transformers' classifier for it differs in {min(differing)}")
    config.architectures = [type(classifier).__name__]
    return config
