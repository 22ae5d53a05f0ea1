"""transformers' private APIs for fused experts. Tested with the versions that pyproject.toml allows."""

from typing import Any

from torch import Tensor


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Applies a model's own gated activation. Every implementation of experts in transformers calls this method."""
    return experts._apply_gate(gate_and_up)
