"""An engine's end of a refit, for vLLM's own model: its workers load the buckets, and its LoRA runs the adapters."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nemo_rl_lite.generation.engine import EngineConfig
from nemo_rl_lite.generation.transport import Bucket, Link
from nemo_rl_lite.generation.vllm.checksums import mismatched_tensors
from nemo_rl_lite.generation.vllm.options import is_eager
from nemo_rl_lite.model.transforms.lora import PEFT_PREFIX, is_adapter
from nemo_rl_lite.ops.checksum import checksum
from nemo_rl_lite.utils.compat import vllm as vllm_compat

_ADAPTER_ID = 1


def lora_arguments(config: EngineConfig, arguments: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Returns the further arguments with which vLLM runs the adapters, or none and the reason why it cannot."""
    if config.lora.target_experts:
        return {}, "vLLM gets no adapters of experts (policy.dtensor_cfg.lora_cfg.target_experts)"
    if config.lora.modules_to_save:
        return {}, "vLLM's LoRA takes no modules that are trained in full (policy.dtensor_cfg.lora_cfg.modules_to_save)"
    ranks = [rank for rank in vllm_compat.lora_ranks() if rank >= config.lora.dim]
    if not ranks:
        return {}, f"vLLM's LoRA takes no rank of {config.lora.dim}"
    if config.on_gpu and config.dtype == torch.float32:
        return {}, "vLLM's LoRA takes no float32 on GPUs"
    obstacle = vllm_compat.lora_obstacle(arguments, config.on_gpu)
    if obstacle:
        return {}, obstacle
    return {"enable_lora": True, "max_lora_rank": min(ranks)}, None


class _Adapter:
    """Hands each refit's adapters to vLLM, which reads them only from a folder in peft's format."""

    def __init__(self, llm: Any, config: EngineConfig) -> None:
        from vllm.lora.request import LoRARequest

        self._llm = llm
        self._config = config
        self._folder = tempfile.TemporaryDirectory()
        self.request = LoRARequest("policy", _ADAPTER_ID, self._folder.name)
        self.received: dict[str, Tensor] = {}

    def finish(self, sent: dict[str, int]) -> list[str]:
        """Loads the adapters that were received. Returns the names of those that vLLM does not run as sent."""
        lora = self._config.lora
        # With the scale in B, vLLM changes no value, so that its checksums can be compared.
        scaled = {
            name: (tensor.float() * (lora.alpha / lora.dim if ".lora_B." in name else 1)).to(self._config.dtype)
            for name, tensor in self.received.items()
        }
        folder = Path(self._folder.name)
        stored = {PEFT_PREFIX + name.replace(".default.", "."): tensor for name, tensor in scaled.items()}
        save_file(stored, folder / "adapter_model.safetensors")
        modules = sorted({name.partition(".lora_")[0] for name in scaled})
        settings = {"r": lora.dim, "lora_alpha": lora.dim, "target_modules": modules}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        self._llm.llm_engine.remove_lora(_ADAPTER_ID)
        self._llm.llm_engine.add_lora(self.request)

        held = set.intersection(*self._llm.collective_rpc("adapter_checksums", args=(_ADAPTER_ID,)))
        arrived = {name: checksum(tensor, tensor.dtype) for name, tensor in self.received.items()}
        self.received = {}
        intact = [name for name in arrived if arrived[name] == sent[name]]
        running = {name for name in intact if checksum(scaled[name], scaled[name].dtype) in held}
        return [name for name in sent if name not in running]


class VllmWeights:
    """Loads the buckets of a refit through vLLM's weight-transfer API, and verifies them."""

    def __init__(self, llm: Any, config: EngineConfig, runs_adapters: bool) -> None:
        self._llm = llm
        self._config = config
        self._is_updating = False
        self.adapter = _Adapter(llm, config) if runs_adapters else None

    def open_link(self, link: Link) -> None:
        self._llm.init_weight_transfer_engine({"init_info": {"link": link}})

    def load_bucket(self, bucket: Bucket) -> None:
        if self.adapter and all(map(is_adapter, bucket.shapes)):
            self.adapter.received |= self._llm.collective_rpc("receive_on_first_rank", args=(bucket,))[0]
            return
        if not self._is_updating:
            self._llm.start_weight_update()
            self._is_updating = True
        self._sent_dtype = bucket.dtype
        self._llm.update_weights({"update_info": {"bucket": bucket}})

    def finish(self, sent: dict[str, int]) -> list[str]:
        """Ends the update, and returns the names of the tensors whose checksums differ from `sent`."""
        if self._is_updating:
            self._llm.finish_weight_update()
            self._is_updating = False
            if not self._config.on_gpu and is_eager(self._config):
                self._llm.collective_rpc("use_our_matmul")
        weights = {name: value for name, value in sent.items() if not is_adapter(name)}
        adapters = {name: value for name, value in sent.items() if is_adapter(name)}
        by_rank = self._llm.collective_rpc("parameter_checksums", args=(self._sent_dtype,))
        return mismatched_tensors(weights, by_rank) + (self.adapter.finish(adapters) if self.adapter else [])
