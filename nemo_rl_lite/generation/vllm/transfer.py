"""Runs inside each vLLM worker: our transport behind vLLM's weight-transfer API, and checksums of what it holds."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.generation.vllm.engine import TRANSFER_BACKEND
from nemo_rl_lite.ops.checksum import checksum


@dataclass
class _InitInfo:
    link: Link


@dataclass
class _UpdateInfo:
    bucket: Bucket


@dataclass(frozen=True)
class Held:
    """One of vLLM's parameters, which may fuse several of the policy's."""

    sources: list[str]
    checksums: list[int]  # of its parts; over all ranks they add up to the unsharded parts', times the number of ranks


class BucketTransfer(WeightTransferEngine):
    init_info_cls, update_info_cls = _InitInfo, _UpdateInfo

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        link = replace(init_info.link, rank=init_info.link.rank + self.parallel_config.rank)
        self.transport = Transport(link, self.device)
        self.sources: dict[str, dict[str, int]] = defaultdict(dict)  # for each parameter: sent names and their sizes
        self._knows_sources = False

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        if self.device.type == "cpu":  # the base class would synchronize an accelerator
            self.receive_weights(self.parse_update_info(update_info))
        else:
            super().update_weights(update_info)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        tensors = self.transport.receive(update_info.bucket)
        if self._knows_sources:
            self.model.load_weights(list(tensors.items()))
            return
        for name, tensor in tensors.items():
            for parameter in self.model.load_weights([(name, tensor)]) or ():  # one at a time, to see where each goes
                self.sources[parameter][name] = tensor.numel()

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        self._knows_sources = True
        # vLLM 0.31 packs experts for its CPU kernel at the first load, and not on a reload.
        if self.device.type == "cpu":
            for layer in self.model.modules():
                kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
                if kernel and "w13_weight" in layer._parameters:
                    kernel.fused_experts.process_weights_after_loading(layer)

    def shutdown(self) -> None:
        """The link ends with the process."""


class WorkerExtension:
    """vLLM mixes this into its workers. Importing it there is also what registers the transfer."""

    weight_transfer_engine: BucketTransfer

    def holdings(self, dtype: torch.dtype) -> dict[str, Held]:
        transfer = self.weight_transfer_engine
        held, seen, ranks = {}, set(), transfer.parallel_config.tensor_parallel_size
        for name, parameter in transfer.model.named_parameters():
            sources = transfer.sources.get(name) or transfer.sources.get(name.replace(".routed_experts.", "."), {})
            if not sources and ("lm_head" not in name or parameter.data_ptr() in seen):
                continue  # not one of the policy's. A head that has come untied is reported, with no source
            seen.add(parameter.data_ptr())
            layer = transfer.model.get_submodule(name.rpartition(".")[0])
            sizes = getattr(layer, "output_partition_sizes", [])
            parts = parameter.split(sizes) if sizes and sum(sizes) == len(parameter) else [parameter]
            copies = [1] * len(parts)
            if parameter.numel() == sum(sources.values()):
                copies = [ranks] * len(parts)
            elif len(parts) == 3:  # with fewer key and value heads than ranks, ranks share them
                copies[1:] = [getattr(layer, "num_kv_head_replicas", 1)] * 2
            checksums = [checksum(part, dtype) * (ranks // count) for part, count in zip(parts, copies, strict=True)]
            held[name] = Held(list(sources), checksums)
        return held


WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, BucketTransfer)
