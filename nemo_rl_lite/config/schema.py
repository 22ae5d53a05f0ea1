"""The keys that all algorithms have, and DPO's, each with its one default. docs/configuration.md explains them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, Fraction, Name, NonNegative, Positive, Section
from nemo_rl_lite.config.data import DataConfig

Precision = Literal["float32", "bfloat16-mixed", "bfloat16"]


class ScheduleConfig(Section):
    """What every algorithm's own section has."""

    seed: CountOrZero = 42
    max_num_steps: Count | None = None
    max_num_epochs: Count = 1
    val_period: CountOrZero = 10
    val_at_start: bool = True


class DPOSection(ScheduleConfig):
    reference_policy_kl_penalty: Positive = 0.1
    loss_type: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
    label_smoothing: Annotated[Fraction, Field(lt=0.5)] = 0.0
    simpo_gamma: NonNegative = 0.5
    preference_loss_weight: NonNegative = 1.0
    sft_loss_weight: NonNegative | None = None
    preference_average_log_probs: bool = False
    sft_average_log_probs: bool = False
    reference: Literal["resident", "offloaded", "precomputed"] = "resident"
    require_exact_reference: bool = True

    @property
    def needs_reference(self) -> bool:
        return self.loss_type not in ("simpo", "orpo")

    @model_validator(mode="after")
    def _settings_suit_the_loss(self) -> Self:
        if self.label_smoothing and self.loss_type not in ("sigmoid", "simpo"):
            raise ValueError(f"label_smoothing is for the losses sigmoid and simpo, not {self.loss_type}")
        if self.reference != "resident" and not self.needs_reference:
            raise ValueError(f"{self.loss_type} has no reference, so none can be {self.reference}")
        return self


class TokenizerConfig(Section):
    name: Name | None = None
    chat_template: Name | None = None
    chat_template_kwargs: dict[str, Any] = {}


class AdamWConfig(Section):
    lr: NonNegative = 5e-6
    weight_decay: NonNegative = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8


class OptimizerConfig(Section):
    kwargs: AdamWConfig = AdamWConfig()


class SchedulerConfig(Section):
    name: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: CountOrZero = 0


class PackingConfig(Section):
    train_mb_tokens: Count = 2048


class LoraConfig(Section):
    enabled: bool = False
    dim: Count = 8
    alpha: Count = 32
    target_modules: list[Name] | None = None


class DTensorConfig(Section):
    tensor_parallel_size: Count = 1
    context_parallel_size: Count = 1
    cpu_offload: bool = False
    activation_checkpointing: bool = False
    lora_cfg: LoraConfig = LoraConfig()


class Fp8Config(Section):
    enabled: bool = False
    amax_history_len: Count = 16
    tp_only_amax_red: bool = False


class PolicyConfig(Section):
    model_name: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    precision: Precision = "bfloat16-mixed"
    grad_reduce_dtype: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False
    deterministic: bool = False
    train_global_batch_size: Count = 8
    train_micro_batch_size: Count | None = None
    max_total_sequence_length: Count = 2048
    max_grad_norm: Positive | None = 1.0
    sequence_packing: PackingConfig = PackingConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    fp8_cfg: Fp8Config = Fp8Config()


class CheckpointingConfig(Section):
    enabled: bool = True
    checkpoint_dir: Name | None = None
    save_period: Count = 50
    keep_top_k: Count | None = 2
    metric_name: Name | None = None
    higher_is_better: bool | None = None

    @property
    def prefers_higher(self) -> bool:
        by_name = not (self.metric_name or "").endswith(("loss", "perplexity", "error"))
        return by_name if self.higher_is_better is None else self.higher_is_better


class WandbConfig(Section):
    project: Name = "nemo-rl-lite"
    name: Name | None = None
    mode: Literal["online", "offline", "disabled"] | None = None


class LoggerConfig(Section):
    wandb_enabled: bool = True
    wandb: WandbConfig = WandbConfig()
    profile_step: Count | None = None


class ClusterConfig(Section):
    launcher: Literal["ray", "local"] = "ray"
    address: Name | None = None
    num_nodes: Count = 1
    gpus_per_node: CountOrZero | None = None
    cpu_workers_per_node: Count = 1
    max_restarts: CountOrZero = 3
    worker_timeout_seconds: Positive = 3600.0
    node_wait_seconds: NonNegative = 900.0

    @model_validator(mode="after")
    def _local_is_one_worker(self) -> Self:
        several = max(self.num_nodes, self.gpus_per_node or 0, self.cpu_workers_per_node) > 1
        if self.launcher == "local" and (several or self.address):
            raise ValueError("launcher=local runs one worker in this process; use cluster.launcher=ray for more")
        return self


class RunConfig(Section):
    """What every algorithm's config has."""

    algorithm: ClassVar[str]

    output_dir: Name | None = None
    policy: PolicyConfig = PolicyConfig()
    data: DataConfig = DataConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def schedule(self) -> ScheduleConfig:
        return getattr(self, self.algorithm)

    @property
    def rows_per_step(self) -> int:
        return self.policy.train_global_batch_size


class DPOConfig(RunConfig):
    algorithm = "dpo"

    dpo: DPOSection = DPOSection()
