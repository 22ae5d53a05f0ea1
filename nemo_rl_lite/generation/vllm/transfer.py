"""Plugs our transport into vLLM's weight-transfer API. This runs inside each vLLM worker."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.generation.vllm.checksums import Sources
from nemo_rl_lite.generation.vllm.options import TRANSFER_BACKEND
from nemo_rl_lite.utils.compat import vllm as vllm_compat


@dataclass
class _InitInfo:
    link: Link


@dataclass
class _UpdateInfo:
    bucket: Bucket


class BucketTransfer(WeightTransferEngine):
    """Receives buckets and loads them into one vLLM worker's model."""

    init_info_cls = _InitInfo
    update_info_cls = _UpdateInfo

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        """Opens the transport. The link's rank is that of the replica's first worker."""
        rank = init_info.link.rank + self.parallel_config.rank
        self.transport = Transport(replace(init_info.link, rank=rank), self.device)
        self.sources: Sources = defaultdict(dict)
        self._knows_sources = False

    def start_weight_update(self) -> None:
        """Prepares the model for weights in checkpoint format."""
        vllm_compat.start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Takes one bucket. On a CPU it bypasses the base class, which would synchronize an accelerator."""
        if self.device.type == "cpu":
            self.receive_weights(self.parse_update_info(update_info))
        else:
            super().update_weights(update_info)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        """Receives a bucket and loads it. The first refit loads one tensor at a time, to learn where each goes."""
        tensors = self.transport.receive(update_info.bucket)
        if self._knows_sources:
            vllm_compat.load_weights(self.model, tensors)
            return
        for name, tensor in tensors.items():
            for parameter_name in vllm_compat.load_weights(self.model, {name: tensor}):
                self.sources[parameter_name][name] = tensor.numel()

    def finish_weight_update(self) -> None:
        """Converts the new weights for vLLM's kernels."""
        vllm_compat.finish_reload(self.model, self.model_config)
        self._knows_sources = True
        if self.device.type == "cpu":
            vllm_compat.repack_cpu_experts(self.model)

    def shutdown(self) -> None:
        """Does nothing, since the link ends with the process."""


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, BucketTransfer)
