"""Estimates one training worker's GPU memory, and from it decides what to keep and what to recompute."""

import functools
from dataclasses import dataclass

from nemo_rl_lite.config.schema import PolicyConfig, Reference
from nemo_rl_lite.model.dtypes import DTYPES
from nemo_rl_lite.model.sizes import ModelSizes
from nemo_rl_lite.ops.logprobs import GPU_CHUNK_ELEMENTS
from nemo_rl_lite.parallel.fsdp import needs_fsdp

# The share of a GPU that may be filled to save time. The rest is for fragmentation, NCCL and this estimate's error.
FILLED_SHARE = 0.8
_BACKWARD_SHARE = 0.5  # of a layer's activations, which its backward holds beside them as gradients and scratch
_FP32_BYTES = 4


@dataclass(frozen=True)
class Footprint:
    """One worker's memory, in bytes. `tokens` are a micro-batch's, and `recomputed` counts layers from the first."""

    model: ModelSizes
    config: PolicyConfig
    reference: Reference
    workers: int
    gpu_bytes: int

    @functools.cached_property
    def state(self) -> dict[str, float]:
        """The worker's share of all that lasts through a step, whether on the GPU or offloaded."""
        model = self.model
        in_layers = sum(model.layer_weights)
        stored_bytes = DTYPES[self.config.precision].layers.itemsize
        remainder_bytes = _FP32_BYTES - stored_bytes  # the optimizer keeps the rest of a bf16 weight's bits
        root = _FP32_BYTES * model.root_weights
        has_copy = self.reference is not None and not self.config.dtensor_cfg.lora_cfg.is_own_reference
        whole = {
            "weights": stored_bytes * in_layers + root,
            "gradients": stored_bytes * model.trained_in_layers + _FP32_BYTES * model.trained_in_root,
            "optimizer": 2 * _FP32_BYTES * model.trained + remainder_bytes * model.trained_in_layers,
            "reference": self._compute_bytes * in_layers + root if has_copy else 0,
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
        """Whether there is room to cast the weights to FP8 once a step, and not at each use."""
        dtensor = self.config.dtensor_cfg
        recomputable = len(self.model.layer_weights) if dtensor.activation_checkpointing else 0
        recomputed = dtensor.recomputed_layers or recomputable
        return self._fits(self.config.sequence_packing.train_mb_tokens, recomputed, keeps_fp8=True)

    def recomputed_layers(self, tokens: int) -> int:
        """Returns how many layers to recompute: as few as the memory allows, unless the config says how many."""
        dtensor = self.config.dtensor_cfg
        layers = len(self.model.layer_weights)
        if not dtensor.activation_checkpointing:
            return 0
        if dtensor.recomputed_layers:
            return min(dtensor.recomputed_layers, layers)
        if self.model.trace_failure:
            return layers
        for recomputed in range(layers):
            if self._fits(tokens, recomputed, self.keeps_fp8_weights):
                return recomputed
        return layers

    def peak(self, tokens: int) -> dict[str, float]:
        """Returns the parts of the memory at its peak."""
        return self._peak(tokens, self.recomputed_layers(tokens), self.keeps_fp8_weights)

    def _fits(self, tokens: int, recomputed: int, keeps_fp8: bool) -> bool:
        return sum(self._peak(tokens, recomputed, keeps_fp8).values()) <= FILLED_SHARE * self.gpu_bytes

    def _peak(self, tokens: int, recomputed: int, keeps_fp8: bool) -> dict[str, float]:
        local_tokens = tokens / self.config.dtensor_cfg.context_parallel_size
        parts = {name: size for name, size in self.state.items() if name not in self.offloaded}
        parts["FP8 weights"] = self.model.fp8_weights / self._tp_size if keeps_fp8 else 0.0
        activations = self._activations(local_tokens, recomputed, keeps_fp8)
        is_all_recomputed = recomputed == len(self.model.layer_weights)
        phases = [
            {"activations": activations, "temporary": self._in_head(local_tokens)},
            {"activations": activations, "temporary": self._in_layer(local_tokens, is_all_recomputed)},
            {"activations": 0.0, "temporary": self._after_backward()},
        ]
        return parts | max(phases, key=lambda phase: sum(phase.values()))

    @property
    def _compute_bytes(self) -> int:
        return DTYPES[self.config.precision].compute.itemsize

    @property
    def _tp_size(self) -> int:
        return self.config.dtensor_cfg.tensor_parallel_size

    @functools.cached_property
    def _computed_weights(self) -> list[float]:
        """How many of each layer's weights this worker computes with."""
        ep_size = self.config.dtensor_cfg.expert_parallel_size
        pairs = zip(self.model.layer_weights, self.model.layer_experts, strict=True)
        return [(weights - experts) / self._tp_size + experts / ep_size for weights, experts in pairs]

    @property
    def _head_share(self) -> float:
        return 1 / self._tp_size if self.model.split_root_weights else 1

    @property
    def _uses_fsdp(self) -> bool:
        return needs_fsdp(self.config, self.workers, offloaded=self.config.dtensor_cfg.cpu_offload)

    def _activations(self, local_tokens: float, recomputed: int, keeps_fp8: bool) -> float:
        """Returns what the forward pass saves for backward."""
        model = self.model
        checkpointed_inputs = recomputed * model.hidden * self._compute_bytes
        if self.config.dtensor_cfg.sequence_parallel:
            checkpointed_inputs //= self._tp_size
        saved = local_tokens * (sum(model.token_bytes[recomputed:]) + checkpointed_inputs)
        # A layer that is not recomputed also saves the casts that it made of its weights.
        weights = sum(self._computed_weights[recomputed:])
        if self.config.fp8_cfg.enabled:
            return saved if keeps_fp8 else saved + weights
        if self.config.precision == "bfloat16-mixed" and not self._uses_fsdp:
            return saved + self._compute_bytes * weights
        return saved

    def _gathered_root(self) -> float:
        left_to_others = self.model.split_root_weights * (1 - self._head_share)
        return _FP32_BYTES * (self.model.root_weights - left_to_others) if self._uses_fsdp else 0

    def _head_gradient(self) -> float:
        return _FP32_BYTES * min(self.model.head_weights, self.model.trained_in_root) * self._head_share

    def _in_head(self, local_tokens: float) -> float:
        """Returns the temporary memory while the head runs."""
        model = self.model
        own_logits = local_tokens * model.vocabulary / self._tp_size  # a share of the vocabulary, or of the tokens
        logits = min(own_logits, GPU_CHUNK_ELEMENTS) * (_FP32_BYTES + self._compute_bytes)
        head_weights = model.head_weights * self._head_share
        cast_head = self._compute_bytes * head_weights if self._compute_bytes < _FP32_BYTES else 0
        hidden_states = 3 * self._compute_bytes * local_tokens * model.hidden
        return self._gathered_root() + self._head_gradient() + cast_head + logits + hidden_states

    def _in_layer(self, local_tokens: float, is_recomputed: bool) -> float:
        """Returns the temporary memory during the largest layer's backward."""
        weights = max(self._computed_weights, default=0)
        activations = local_tokens * max(self.model.token_bytes, default=0)
        working = activations * (_BACKWARD_SHARE + 1 if is_recomputed else _BACKWARD_SHARE)
        if not self._uses_fsdp:
            return working + _FP32_BYTES * weights
        # This layer's weights and the next one's, its gradients, and the last layer's while they are reduced.
        in_transit = weights * (3 * self._compute_bytes + _FP32_BYTES)
        return self._gathered_root() + self._head_gradient() + working + in_transit

    def _after_backward(self) -> float:
        """Returns the size of the root's gradients and the copy that is reduced. Gathering the root takes as much."""
        return 2 * max(self._gathered_root(), self._head_gradient())
