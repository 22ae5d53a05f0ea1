"""transformers' private APIs that we use. Tested with the versions that pyproject.toml allows."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

_SET_BY_LOADING = ("generation_config", "_weight_conversions")


def attention_implementation(model: PreTrainedModel) -> str:
    """Returns the attention implementation in use. Its setter is public, but may ignore a request."""
    return model.config._attn_implementation


def supports_sdpa(model: PreTrainedModel) -> bool:
    """Tells whether the model has an SDPA path. The public way to find out is an error."""
    return model._supports_sdpa


def attributes_set_by_loading(model: PreTrainedModel) -> dict[str, Any]:
    """Returns what `from_pretrained` sets and `from_config` does not. Saving needs them to undo renames."""
    return {name: value for name, value in vars(model).items() if name in _SET_BY_LOADING}


def as_in_checkpoint(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the fusing and renaming of weights at load time. Only `save_pretrained` does so publicly."""
    return revert_weight_conversion(model, weights)
