"""The dtypes of each precision."""

from dataclasses import dataclass

import torch

from nemo_rl_lite.config.schema import Precision


@dataclass(frozen=True)
class Dtypes:
    layers: torch.dtype  # as stored; embeddings, the final norm and the head are always stored in fp32
    compute: torch.dtype


DTYPES: dict[Precision, Dtypes] = {
    "float32": Dtypes(torch.float32, torch.float32),
    "bfloat16-mixed": Dtypes(torch.float32, torch.bfloat16),
    "bfloat16": Dtypes(torch.bfloat16, torch.bfloat16),
}
