"""The methods that the engine calls in each vLLM worker. Importing this there also registers the transfer."""

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform

from nemo_rl_lite.generation.transport import Bucket
from nemo_rl_lite.generation.vllm import sampler
from nemo_rl_lite.generation.vllm.checksums import ParameterChecksums, checksum_parameters
from nemo_rl_lite.generation.vllm.routes import RouteRecorder
from nemo_rl_lite.generation.vllm.transfer import BucketTransfer
from nemo_rl_lite.ops.backends.heap import keep_freed_memory
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.ops.linear import uses_our_matmul, wide_linear
from nemo_rl_lite.utils.compat import vllm as vllm_compat
from nemo_rl_lite.utils.compat import vllm_cpu, vllm_routes

if current_platform.is_cpu():  # a worker imports this before its model
    vllm_cpu.prepare_imports()


def _transfer(worker: object) -> BucketTransfer:
    return vllm_compat.transfer_engine_of(worker)


class WorkerExtension:
    """vLLM's workers mix this class in."""

    def use_our_sampler(self) -> None:
        vllm_compat.set_sampler(self, sampler.draw)

    def tune_for_cpu(self, is_eager: bool) -> None:
        keep_freed_memory()
        if is_eager:
            torch.compiler.set_stance("force_eager")  # vLLM would still compile small functions, which never pays

    def use_our_matmul(self) -> None:
        """Gives the linears of vLLM's own model our CPU matmul, until the next update of its weights."""
        transfer = _transfer(self)
        if uses_our_matmul(transfer.device, transfer.model_config.dtype):
            vllm_compat.set_cpu_linears(transfer.model, wide_linear)

    def expert_layers(self) -> list[int]:
        return vllm_routes.expert_layers(self)

    def record_routes(self) -> vllm_routes.CacheShape:
        self._route_recorder = RouteRecorder(self)
        return self._route_recorder.cache

    def take_routes(self, names: list[str]) -> dict[str, np.ndarray]:
        return {name: self._route_recorder.logs.pop(name).whole() for name in names}

    def receive_on_first_rank(self, bucket: Bucket) -> dict[str, Tensor]:
        """Receives a bucket, as every rank must. The first returns its tensors, in host memory."""
        transfer = _transfer(self)
        tensors = transfer.transport.receive(bucket)
        if transfer.parallel_config.rank:
            return {}
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def parameter_checksums(self, dtype: torch.dtype) -> dict[str, ParameterChecksums]:
        """Checksums the weights that this worker holds."""
        transfer = _transfer(self)
        tp_size = transfer.parallel_config.tensor_parallel_size
        return checksum_parameters(transfer.model, transfer.sources, tp_size, dtype)

    def adapter_checksums(self, adapter_id: int) -> set[int]:
        """Checksums the matrices of an adapter that this worker's layers use."""
        return {checksum(tensor, tensor.dtype) for tensor in vllm_compat.adapter_tensors(self, adapter_id)}
