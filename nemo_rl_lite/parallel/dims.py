"""The device mesh of data x context x tensor parallelism, its view for experts, and the sizes that a model allows."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import PreTrainedConfig

from nemo_rl_lite.config.schema import DTensorConfig
from nemo_rl_lite.utils.compat.torch import flatten_mesh, set_collective_timeout
from nemo_rl_lite.utils.errors import InputError

# The driver's deadline comes first, since it can name the rank that the others wait for.
COLLECTIVE_TIMEOUT = timedelta(days=7)


class ParallelDims:
    """The mesh and its slices. `tp` varies fastest and then `cp`, so that both stay within a node.

    Experts see the same workers as `expert_fsdp` x `ep`, so expert parallelism takes no workers of its own.
    """

    def __init__(self, device_type: str, cp: int, tp: int, ep: int = 1) -> None:
        dp = dist.get_world_size() // (cp * tp)
        mesh = init_device_mesh(device_type, (dp, cp, tp), mesh_dim_names=("dp", "cp", "tp"))
        self.device = torch.device("cuda:0" if device_type == "cuda" else "cpu")
        self.dp = mesh["dp"]
        self.cp = mesh["cp"]
        self.tp = mesh["tp"]
        self.world = flatten_mesh(mesh, "world")
        self.fsdp = flatten_mesh(mesh["dp", "cp"], "fsdp")  # over which FSDP shards a layer
        self.model_parallel = flatten_mesh(mesh["cp", "tp"], "model_parallel")  # a replica: it runs the same packs
        experts = init_device_mesh(device_type, (self.world.size() // ep, ep), mesh_dim_names=("expert_fsdp", "ep"))
        self.ep = experts["ep"]
        self.expert_fsdp = experts["expert_fsdp"]  # the ranks that own the same experts
        for part in (self.dp, self.cp, self.tp, self.world, self.fsdp, self.model_parallel, self.ep, self.expert_fsdp):
            set_collective_timeout(part, COLLECTIVE_TIMEOUT)

    @property
    def splits_the_model(self) -> bool:
        """Whether the ranks do more than run the same model on different packs."""
        return self.model_parallel.size() > 1 or self.ep.size() > 1

    def __str__(self) -> str:
        experts = f", and {self.ep.size()}-way expert parallel" if self.ep.size() > 1 else ""
        return f"{self.dp.size()} data x {self.cp.size()} context x {self.tp.size()} tensor parallel{experts}"


def _size_problem(tp: int, cp: int, model: PreTrainedConfig, workers_per_node: int) -> str | None:
    text = model.get_text_config()
    if tp > 1 and not text.base_model_tp_plan:
        return f"transformers has no tensor-parallel plan for {model.model_type}"
    heads = getattr(text, "num_attention_heads", None) or 1
    divisions = [
        (tp * cp, workers_per_node, "worker(s) on a node"),
        (tp * cp, heads, "attention heads"),
        (tp, getattr(text, "num_key_value_heads", None) or heads, "key-value heads"),
    ]
    mlp_width = getattr(text, "intermediate_size", None)
    if isinstance(mlp_width, int):
        divisions.append((tp, mlp_width, "MLP features"))
    for divisor, size, what in divisions:
        if size % divisor:
            return f"{divisor} does not divide {size} {what}"
    return None


def check_sizes(config: DTensorConfig, model: PreTrainedConfig, workers_per_node: int) -> None:
    """Refuses parallel sizes that do not divide the workers or the model, and lists those that would."""
    tp = config.tensor_parallel_size
    cp = config.context_parallel_size
    problem = _size_problem(tp, cp, model, workers_per_node)
    if not problem:
        return
    sizes = range(1, workers_per_node + 1)
    fitting = [f"{t} x {c}" for t in sizes for c in sizes if not _size_problem(t, c, model, workers_per_node)]
    raise InputError(
        f"policy.dtensor_cfg: tensor_parallel_size x context_parallel_size is {tp} x {cp}, but {problem}. "
        f"These sizes fit the model and the workers: {', '.join(fitting)}"
    )
