"""An engine's end of a refit, for a model that has the policy's own weights under the same names."""

import torch
from torch import nn

from nemo_rl_lite.generation.transport import Bucket, Link, Transport
from nemo_rl_lite.model.transforms.lora import stock_name
from nemo_rl_lite.ops.checksum import checksum


class ModuleWeights:
    """Copies the buckets of a refit into a model, and verifies them."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.parameters = {stock_name(name): parameter for name, parameter in model.named_parameters()}
        self._device = device
        self._sent_dtypes = {name: parameter.dtype for name, parameter in self.parameters.items()}

    def open_link(self, link: Link) -> None:
        self.transport = Transport(link, self._device)

    @torch.no_grad()
    def load_bucket(self, bucket: Bucket) -> None:
        for name, tensor in self.transport.receive(bucket).items():
            self.parameters[name].copy_(tensor)
            self._sent_dtypes[name] = bucket.dtype

    def finish(self, sent: dict[str, int]) -> list[str]:
        """Returns the names of the tensors whose checksums differ from `sent`."""
        held = {name: checksum(parameter, self._sent_dtypes[name]) for name, parameter in self.parameters.items()}
        return [name for name in sent | held if sent.get(name) != held.get(name)]
