"""Checks the settings for a mixture of experts (MoE) against the model and the workers, before any weight is read."""

from transformers import PreTrainedConfig

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.model.sizes import meta_model
from nemo_rl_lite.model.transforms.experts import find_experts
from nemo_rl_lite.utils.errors import InputError

_SIZE = "policy.dtensor_cfg.expert_parallel_size"


def check_expert_settings(config: PolicyConfig, model: PreTrainedConfig, workers: int, trainable: bool = True) -> None:
    """A frozen model, which takes the policy's settings, need not have experts."""
    size = config.dtensor_cfg.expert_parallel_size
    lora = config.dtensor_cfg.lora_cfg
    are_set = {
        _SIZE: size > 1,
        "policy.router_aux_loss_coef": config.router_aux_loss_coef > 0,
        "policy.dtensor_cfg.lora_cfg.target_experts": lora.enabled and lora.target_experts,
    }
    keys = [key for key, is_set in are_set.items() if is_set]
    if not keys:
        return
    counts = [len(experts.down_proj) for experts in find_experts(meta_model(model)).values()]
    if trainable and not counts:
        raise InputError(f"{keys[0]} needs a model with transformers' fused experts, and {model.model_type} has none")
    fitting = [n for n in range(1, workers + 1) if not any(total % n for total in (workers, *counts))]
    if size not in fitting:
        raise InputError(
            f"{_SIZE}={size} must divide the {workers} worker(s) and the {counts[0]} experts. "
            f"These sizes do: {', '.join(map(str, fitting))}"
        )
