"""Decides whether the rollout in an asynchronous run's checkpoint is still one that the run would sample."""

from nemo_rl_lite.checkpoint.store import Checkpoint

# The starts of the keys that do not decide a rollout. Any other key does, so that a new one errs on the safe side.
_NO_EFFECT = (
    "output_dir",
    "cluster.",
    "logger.",
    "checkpointing.",
    "loss_fn.",
    "data.train.",  # the examples and the model are checked by their content
    "data.validation",
    "data.num_workers",
    "data.cache_dir",
    "policy.model_name",
    "policy.revision",
    "policy.optimizer.",
    "policy.scheduler.",
    "policy.max_grad_norm",
    "policy.grad_reduce_dtype",
    "policy.compile",
    "policy.deterministic",
    "policy.train_",
    "policy.sequence_packing.",
    "policy.dtensor_cfg.",
    "policy.fp8_cfg.",
    "policy.generation.cpu_replicas",
    "policy.generation.refit_bucket_mib",
    "policy.generation.colocated.",
    "policy.generation.vllm_cfg.tensor_parallel_size",
    "policy.generation.vllm_cfg.gpu_memory_utilization",
    "policy.generation.vllm_cfg.enable_prefix_caching",
    "policy.generation.vllm_cfg.cpu_kv_cache_mib",
    "grpo.max_num_",
    "grpo.val_",
    "grpo.loss",
    "grpo.updates_per_rollout",
    "grpo.num_logged_samples",
    "grpo.logprob_error_threshold",
)


def outdating_changes(checkpoint: Checkpoint) -> list[str]:
    """Describes each change since the checkpoint that bears on sampling, rewards or advantages."""
    return [text for key, text in checkpoint.changes.items() if not key.startswith(_NO_EFFECT)]
