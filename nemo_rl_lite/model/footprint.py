"""Estimates the memory of one policy worker on a GPU, and from it decides what to keep and what to compute again."""

import functools
from dataclasses import dataclass

from nemo_rl_lite.config.schema import PolicyConfig, Reference
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.sizes import ModelSizes
from nemo_rl_lite.ops.logprobs import GPU_CHUNK_ELEMENTS
from nemo_rl_lite.parallel.fsdp import needs_fsdp

# The share of a GPU that optional things may fill. The rest is for fragmentation, NCCL and this estimate's error.
FILLED_SHARE = 0.8
_BACKWARD_SHARE = 0.5  # of a layer's activations, which its backward holds beside them as gradients and scratch


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes. `tokens` are those of a pack, and `recomputed` counts layers from the first."""

    model: ModelSizes
    config: PolicyConfig
    reference: Reference
    workers: int
    gpu_bytes: int

    @functools.cached_property
    def state(self) -> dict[str, float]:
        """The worker's share of all that lasts through a step, whether on the GPU or offloaded."""
        model, dtypes = self.model, DTYPES[self.config.precision]
        in_layers, stored = sum(model.layer_weights), dtypes.layers.itemsize
        has_copy = self.reference is not None and not self.config.dtensor_cfg.lora_cfg.enabled
        whole = {
            "weights": stored * in_layers + 4 * model.root_weights,
            "gradients": stored * model.trained_in_layers + 4 * model.trained_in_root,
            "optimizer": 8 * model.trained + (4 - stored) * model.trained_in_layers,  # a bf16 weight has a remainder
            "reference": has_copy * (dtypes.compute.itemsize * in_layers + 4 * model.root_weights),
        }
        return {name: size / self.workers for name, size in whole.items()}

    @property
    def offloaded(self) -> set[str]:
        """The parts of `state` that stay in host memory."""
        if self.config.dtensor_cfg.cpu_offload:
            return set(self.state)
        return {"reference"} if self.reference == "offloaded" else set()

    @functools.cached_property
    def keeps_fp8_weights(self) -> bool:
        """Whether there is room to cast them once a step, and not at each use."""
        layout = self.config.dtensor_cfg
        most = len(self.model.layer_weights) if layout.activation_checkpointing else 0
        return self._fits(self.config.sequence_packing.train_mb_tokens, layout.recomputed_layers or most, True)

    def recomputed_layers(self, tokens: int) -> int:
        """As few as the memory allows, unless the config says how many."""
        layout, count = self.config.dtensor_cfg, len(self.model.layer_weights)
        if not layout.activation_checkpointing:
            return 0
        if layout.recomputed_layers or self.model.trace_failure:
            return min(layout.recomputed_layers or count, count)
        return next((few for few in range(count) if self._fits(tokens, few, self.keeps_fp8_weights)), count)

    def peak(self, tokens: int) -> dict[str, float]:
        """The parts of the memory at its peak."""
        return self._peak(tokens, self.recomputed_layers(tokens), self.keeps_fp8_weights)

    def _fits(self, tokens: int, recomputed: int, keeps_fp8: bool) -> bool:
        return sum(self._peak(tokens, recomputed, keeps_fp8).values()) <= FILLED_SHARE * self.gpu_bytes

    def _peak(self, tokens: int, recomputed: int, keeps_fp8: bool) -> dict[str, float]:
        layout = self.config.dtensor_cfg
        rows = tokens / layout.context_parallel_size
        parts = {name: size for name, size in self.state.items() if name not in self.offloaded}
        parts["FP8 weights"] = keeps_fp8 * self.model.fp8_weights / layout.tensor_parallel_size
        activations = self._activations(rows, recomputed, keeps_fp8)
        is_all_recomputed = recomputed == len(self.model.layer_weights)
        moments = [
            {"activations": activations, "temporary": self._in_head(rows)},
            {"activations": activations, "temporary": self._in_layer(rows, is_all_recomputed)},
            {"activations": 0.0, "temporary": self._after_backward()},
        ]
        return parts | max(moments, key=lambda moment: sum(moment.values()))

    @property
    def _value_bytes(self) -> int:
        return DTYPES[self.config.precision].compute.itemsize

    @property
    def _is_sharded(self) -> bool:
        return needs_fsdp(self.config, self.workers, on_gpu=True, offloaded=self.config.dtensor_cfg.cpu_offload)

    def _activations(self, rows: float, recomputed: int, keeps_fp8: bool) -> float:
        model = self.model
        saved = rows * (sum(model.token_bytes[recomputed:]) + recomputed * model.hidden * self._value_bytes)
        # A layer that is not recomputed also keeps the copies that it made of its weights.
        kept_weights = sum(model.layer_weights[recomputed:]) / self.config.dtensor_cfg.tensor_parallel_size
        if self.config.fp8_cfg.enabled:
            return saved + (not keeps_fp8) * kept_weights
        is_cast_by_layers = not self._is_sharded and self.config.precision == "bfloat16-mixed"
        return saved + is_cast_by_layers * self._value_bytes * kept_weights

    def _gathered_root(self) -> float:
        return self._is_sharded * 4 * self.model.root_weights

    def _head_gradient(self) -> float:
        return 4 * min(self.model.head_weights, self.model.trained_in_root)

    def _in_head(self, rows: float) -> float:
        model, size = self.model, self._value_bytes
        scored = rows / self.config.dtensor_cfg.tensor_parallel_size
        logits = min(scored * model.vocabulary, GPU_CHUNK_ELEMENTS) * (4 + size)
        rounded_head = (size < 4) * size * model.head_weights
        return self._gathered_root() + self._head_gradient() + rounded_head + logits + 3 * size * rows * model.hidden

    def _in_layer(self, rows: float, is_recomputed: bool) -> float:
        weights = max(self.model.layer_weights, default=0) / self.config.dtensor_cfg.tensor_parallel_size
        working = rows * max(self.model.token_bytes, default=0) * (_BACKWARD_SHARE + is_recomputed)
        if not self._is_sharded:
            return working + 4 * weights
        # This layer's weights and the next one's, its gradients, and the last layer's while they are reduced.
        in_transit = weights * (3 * self._value_bytes + 4)
        return self._gathered_root() + self._head_gradient() + working + in_transit

    def _after_backward(self) -> float:
        """The root's gradients, and the copy of them that is reduced. Gathering the root takes as much."""
        return max(8 * self.model.root_weights * self._is_sharded, 2 * self._head_gradient())
