"""Checks at start-up that a run can replay its sampler's routes."""

import numpy as np
from transformers import PreTrainedConfig

from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.generation.routes import refuse_replay
from nemo_rl_lite.model.towers import build_on_meta
from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.utils.terminal import say

_REMEDY = "use policy.generation.backend=transformers"


def count_expert_layers(model: PreTrainedConfig) -> int:
    """Raises InputError if the model has none."""
    layers = len(find_experts(build_on_meta(model)))
    if not layers:
        raise refuse_replay(f"it needs a model with transformers' fused experts, and {model.model_type} has none")
    return layers


def probe_routes(sampler: Sampler, layers: int, most_tokens: int) -> None:
    """Asks every engine for one token's route, and says what a step's routes cost. Raises InputError for a bad one."""
    request = Request([0], seed=0, max_new_tokens=1, cache_salt="probe", routes_from=0)
    token_bytes = 0
    for completion in sampler.generate([request] * sampler.replicas):
        routes = completion.routes
        assert routes is not None
        if routes.shape[1] != layers:
            raise refuse_replay(f"the sampler has {routes.shape[1]} layers of experts, and not {layers}; {_REMEDY}")
        if not np.diff(np.sort(routes)).all():  # a buffer that nothing wrote names one expert again and again
            raise refuse_replay(f"the sampler's kernels do not report their experts; {_REMEDY}")
        token_bytes = routes.nbytes
    most = f"{token_bytes * most_tokens / 2**30:.2g} GiB"
    say(f"Router replay: on; the driver holds {token_bytes} bytes of routes a token, and at most {most} for a step")
