"""The private names in transformers' files of recurrent models. Tested with the versions that pyproject.toml allows.

transformers has an interface for replacing attention, and none for these functions.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

RECURRENT_MASK = "create_recurrent_attention_mask"
RECURRENT_CONVOLUTION = "causal_conv1d_fn"
DELTA_RULE = "torch_chunk_gated_delta_rule"
MAMBA2_SCAN = "mamba2_chunk_scan"


def globals_called(forward: Callable[..., Any]) -> set[str]:
    """Returns the names that a forward pass looks up, inside any decorators."""
    function = inspect.unwrap(forward)
    return set(function.__code__.co_names) if isinstance(function, FunctionType) else set()
