"""A simulated `cuda:0` for torch's CPU build. docs/gpus.md says what it shows and what it cannot.

With SIMULATED_GPU=values its kernels run on the host. With SIMULATED_GPU=dry it computes shapes only.
"""

import importlib
import os

MODE = os.environ.get("SIMULATED_GPU")
IS_DRY = MODE == "dry"


def install():
    if MODE not in ("values", "dry"):
        raise ValueError(f"SIMULATED_GPU should be values or dry, not {MODE!r}")
    from tests.simulated_gpu import native

    native.library()
    # As they are imported, these would ask a GPU for Triton and for its driver.
    for name in ("torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils"):
        importlib.import_module(name)

    from tests.simulated_gpu import collectives, launcher, operators, runtime

    for part in (operators, runtime, collectives, launcher):
        part.install()
