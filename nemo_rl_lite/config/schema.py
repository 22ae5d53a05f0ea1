"""The keys that all algorithms have, each with its one default. docs/keys.md is made from the docstrings."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from nemo_rl_lite.config.base import Count, CountOrZero, Fraction, Name, NonNegative, Positive, Section
from nemo_rl_lite.config.data import DataConfig
from nemo_rl_lite.config.generation import GenerationConfig

Precision = Literal["float32", "bfloat16-mixed", "bfloat16"]
Reference = Literal["resident", "offloaded"] | None  # where the workers hold one


class AlgorithmSettings(Section):
    """The keys that every algorithm's own section has."""

    seed: CountOrZero = 42
    """The seed of the shuffle, the validation split and sampling."""
    max_num_steps: Count | None = None
    """The run ends at this step or with its last epoch, whichever is first; null is no limit."""
    max_num_epochs: Count = 1
    """Passes over the data."""
    val_period: CountOrZero = 10
    """Steps between validations, or 0 for none; the last step is always validated."""
    val_at_start: bool = True
    """Validate before training, as step 0."""
    early_stopping_patience: Count | None = None
    """End the run after this many validations in a row without a new best; see docs/exporting.md."""
    loss: Name | None = None
    """A loss of your own, as a registered name or `file.py:function`; see docs/api.md."""


class ReferenceSettings(AlgorithmSettings):
    """The further keys of an algorithm whose loss compares the policy with its starting point."""

    reference_model_name: Name | None = None
    """A reference other than `policy.model_name`, with the same tokenizer; see docs/dpo.md."""
    require_exact_reference: bool = True
    """Stop if step 1's check of docs/numerics.md fails; false only warns."""

    @property
    def needs_reference(self) -> bool:
        return True


class TokenizerConfig(Section):
    name: Name | None = None
    """A hub id or a folder; null is the model's."""
    revision: Name | None = None
    """Its branch, tag or commit on the hub; null is the latest when the run begins, or with no name the model's."""
    chat_template: Name | None = None
    """Jinja text, a file of it, `plain` or `passthrough`; null is the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template."""
    response_template: Name | None = None
    """A JSON file in transformers' format, for reading tool calls; null is the tokenizer's, or one that fits."""
    add_tokens: list[Name] = []
    """Texts that become one token each. The model is resized; see docs/data.md."""


class AdamWConfig(Section):
    lr: NonNegative = 5e-6
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """Applied to every parameter."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's two decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: Fraction = 0.95
    """Muon's decay rate."""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`adamw`, or `muon` for the layers' matrices and AdamW for the rest; see docs/training.md."""
    kwargs: AdamWConfig = AdamWConfig()


class SchedulerConfig(Section):
    name: Literal["constant", "linear", "cosine"] = "constant"
    """After warm-up: `constant`, or a `linear` or `cosine` decay that would reach `min_lr` one step after the last."""
    warmup_steps: CountOrZero = 0
    """Step k of these runs at k / warmup_steps of the peak."""
    warmup_ratio: Annotated[NonNegative, Field(le=1)] = 0.0
    """Instead, warm up for this share of the run's steps, rounded up."""
    min_lr: NonNegative = 0.0
    """The rate that a decay ends at."""

    def warmup_of(self, total_steps: int) -> int:
        return self.warmup_steps or math.ceil(round(self.warmup_ratio * total_steps, 9))  # 0.07 * 100 is over 7

    @model_validator(mode="after")
    def _settings_take_effect(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set either warmup_steps or warmup_ratio, not both")
        if self.min_lr and self.name == "constant":
            raise ValueError("min_lr is where a decay ends; set name to linear or cosine")
        return self


class PackingConfig(Section):
    train_mb_tokens: Count = 2048
    """Tokens in one micro-batch; lower it to save memory. A longer pair or sequence gets one to itself."""


class LoraConfig(Section):
    enabled: bool = False
    """Train LoRA adapters, and freeze the model; see docs/training.md."""
    dim: Count = 8
    """Their rank."""
    alpha: Count = 32
    """Their output is scaled by alpha / dim."""
    target_modules: list[Name] | None = None
    """Endings of names, such as `[q_proj,v_proj]`; null is every linear module in the layers."""
    target_experts: bool = False
    """Also give each expert of a mixture (MoE) adapters of its own."""
    modules_to_save: list[Name] = []
    """Modules that are trained in full and saved with the adapters, such as `[embed_tokens,lm_head]`."""
    adapter: Name | None = None
    """A folder or hub id of a peft adapter to continue from. It turns LoRA on, and decides the keys above."""

    @property
    def is_own_reference(self) -> bool:
        """Whether the model with its adapters switched off is always the one that the run began with."""
        return self.enabled and not (self.adapter or self.modules_to_save)

    @model_validator(mode="before")
    @classmethod
    def _adapter_enables(cls, values: Any) -> Any:
        has_adapter = isinstance(values, dict) and values.get("adapter")
        return values | {"enabled": True} if has_adapter else values

    @model_validator(mode="after")
    def _saves_beside_adapters(self) -> Self:
        if self.modules_to_save and not self.enabled:
            raise ValueError("modules_to_save needs enabled=true; without LoRA, policy.frozen_modules chooses")
        return self


class DTensorConfig(Section):
    tensor_parallel_size: Count = 1
    """Workers that split each layer's weights. See docs/parallelism.md."""
    context_parallel_size: Count = 1
    """Workers that split each micro-batch's tokens."""
    expert_parallel_size: Count = 1
    """Workers that split the experts of each layer of a mixture (MoE). See docs/experts.md."""
    sequence_parallel: bool = False
    """Under tensor parallelism, also split the tokens outside attention and the MLPs, which saves memory."""
    cpu_offload: bool = False
    """Keep weights, gradients and the optimizer in host memory."""
    activation_checkpointing: bool = False
    """Recompute layers in backward, to save memory."""
    recomputed_layers: Count | None = None
    """How many; null is as few as a GPU's memory allows, and all on a CPU."""
    lora_cfg: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _recomputing_is_on(self) -> Self:
        if self.recomputed_layers and not self.activation_checkpointing:
            raise ValueError("recomputed_layers needs activation_checkpointing=true")
        return self

    @model_validator(mode="after")
    def _sequence_parallel_has_ranks(self) -> Self:
        if self.sequence_parallel and self.tensor_parallel_size == 1:
            raise ValueError("sequence_parallel needs a tensor_parallel_size above 1; or use context_parallel_size")
        return self


class Fp8Config(Section):
    enabled: bool = False
    """Compute the layers' linears in FP8; see docs/fp8.md."""
    amax_history_len: Count = 16
    """How many steps' amaxes decide a scale."""
    tp_only_amax_red: bool = False
    """Reduce amax over tensor- and context-parallel ranks only, and not over all."""


class PolicyConfig(Section):
    model_name: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or a folder."""
    revision: Name | None = None
    """A branch, tag or commit on the hub; null is the latest when the run begins. A resume keeps to that commit."""
    precision: Precision = "bfloat16-mixed"
    """`float32`, `bfloat16-mixed` or `bfloat16`; see docs/precision.md."""
    grad_reduce_dtype: Literal["float32", "bfloat16"] = "float32"
    """`float32`, or `bfloat16` to halve the layers' gradient traffic."""
    compile: bool = False
    """`torch.compile` each layer; on a CPU this needs a C++ compiler."""
    deterministic: bool = False
    """Use torch's deterministic algorithms, which a GPU needs for a run to repeat."""
    train_global_batch_size: Count = 8
    """Examples in one optimizer step, over all workers and micro-batches; in GRPO, completions, and null is all."""
    train_micro_batch_size: Count | None = None
    """An optional cap on examples in one micro-batch."""
    max_total_sequence_length: Count = 2048
    """Most tokens in a prompt and one reply. Capped at the model's context length, with a message."""
    max_grad_norm: Positive | None = 1.0
    """Clip to this norm; null does not clip."""
    frozen_modules: list[Name] = []
    """Modules that are not trained, by the endings of their names, such as `[embed_tokens,layers.0]`."""
    router_aux_loss_coef: NonNegative = 0.0
    """The weight of the loss that balances the load on a mixture's experts."""
    sequence_packing: PackingConfig = PackingConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    dtensor_cfg: DTensorConfig = DTensorConfig()
    fp8_cfg: Fp8Config = Fp8Config()

    @property
    def tokenizer_revision(self) -> str | None:
        return self.tokenizer.revision or (None if self.tokenizer.name else self.revision)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.frozen_modules and self.dtensor_cfg.lora_cfg.enabled:
            raise ValueError("LoRA freezes the model already; drop frozen_modules, and narrow lora_cfg.target_modules")
        if self.scheduler.min_lr > self.optimizer.kwargs.lr:
            raise ValueError(f"scheduler.min_lr is above optimizer.kwargs.lr, which is {self.optimizer.kwargs.lr:g}")
        return self


class TeacherConfig(Section):
    model_name: Name | None = None
    """A hub id or a folder, of a model with the student's vocabulary."""
    revision: Name | None = None
    """Its branch, tag or commit on the hub; null is the latest when the run begins."""
    offloaded: bool = False
    """Keep its weights in host memory, and bring a layer at a time to the GPU."""


class CheckpointingConfig(Section):
    enabled: bool = True
    """Save resumable state. See docs/checkpoints.md."""
    checkpoint_dir: Name | None = None
    """Null is `checkpoints` in `output_dir`."""
    save_period: Count = 50
    """Steps between checkpoints; the last step is saved too."""
    save_period_minutes: Positive | None = 30.0
    """Also save after the first step that ends this long after the last save; null never does."""
    keep_top_k: Count | None = 2
    """How many of the best to keep beside the latest; null keeps all."""
    metric_name: Name | None = None
    """What ranks them, such as `validation/loss`; null ranks the newer higher, except under early stopping."""
    higher_is_better: bool | None = None
    """Null is true unless the name ends in `loss`, `perplexity` or `error`."""

    def cost(self, metrics: dict[str, float]) -> float:
        """Ranks a step by its metric: lower is better, and one without a number is last."""
        value = metrics.get(self.metric_name or "")
        if value is None or math.isnan(value):
            return math.inf
        return -value if self.prefers_higher else value

    @property
    def prefers_higher(self) -> bool:
        by_name = not (self.metric_name or "").endswith(("loss", "perplexity", "error"))
        return by_name if self.higher_is_better is None else self.higher_is_better


class WandbConfig(Section):
    project: Name = "nemo-rl-lite"
    """The wandb project; `WANDB_PROJECT` replaces this default."""
    name: Name | None = None
    """The run's name; null is `WANDB_NAME`, or else the folder's."""
    entity: Name | None = None
    """The user or team; null is `WANDB_ENTITY`, or else your own."""
    group: Name | None = None
    """A name that related runs share; null is `WANDB_RUN_GROUP`, or else in a sweep its folder's."""
    tags: list[Annotated[Name, Field(max_length=64)]] = []
    """Labels of the run; with none, those of `WANDB_TAGS`."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """`online`, `offline` or `disabled`; null is wandb's own setting."""


class LoggerConfig(Section):
    wandb_enabled: bool = True
    """Log to wandb."""
    wandb: WandbConfig = WandbConfig()
    tensorboard_enabled: bool = False
    """Also write TensorBoard's files, which needs it installed."""
    verbose: bool = False
    """Show the logs of Ray, vLLM and transformers."""
    profile_step: Count | None = None
    """The step for which each training worker writes a profiler trace; see docs/performance.md."""


class ClusterConfig(Section):
    launcher: Literal["ray", "local"] = "ray"
    """`ray`, or `local` for one worker in this process. See docs/clusters.md."""
    address: Name | None = None
    """A Ray cluster to join; null is `RAY_ADDRESS`, or else an embedded Ray."""
    num_nodes: Count = 1
    """Nodes to use."""
    gpus_per_node: CountOrZero | None = None
    """One worker each; null is all that are found, and 0 trains on CPUs."""
    cpu_workers_per_node: Count = 1
    """Workers on each node when there are no GPUs."""
    max_restarts: CountOrZero = 3
    """How often in all a run may replace lost workers."""
    worker_timeout_seconds: Positive = 3600.0
    """A worker that makes no progress for this long counts as hung."""
    node_wait_seconds: NonNegative = 900.0
    """How long a restart waits for missing nodes."""

    @model_validator(mode="after")
    def _local_is_one_worker(self) -> Self:
        several = max(self.num_nodes, self.gpus_per_node or 0, self.cpu_workers_per_node) > 1
        if self.launcher == "local" and (several or self.address):
            raise ValueError("launcher=local runs one worker in this process; use cluster.launcher=ray for more")
        return self


class RunConfig(Section):
    """The sections that every algorithm's config has."""

    algorithm: ClassVar[str]

    output_dir: Name | None = None
    """Where the run writes; null is a new timestamped folder under `outputs/`."""
    policy: PolicyConfig = PolicyConfig()
    data: DataConfig = DataConfig()
    checkpointing: CheckpointingConfig = CheckpointingConfig()
    logger: LoggerConfig = LoggerConfig()
    cluster: ClusterConfig = ClusterConfig()

    # The rest of the library reads these, and never asks which algorithm it is running.

    @property
    def schedule(self) -> AlgorithmSettings:
        """The section that has the algorithm's name."""
        return getattr(self, self.algorithm)

    @property
    def examples_per_step(self) -> int:
        return self.policy.train_global_batch_size

    @property
    def unsplit_sequences(self) -> int:
        """How many of an example's sequences must lie in one pack, even if that is then over its budget."""
        return 1

    @property
    def main_metric(self) -> str:
        """The validation metric that says how good a model is."""
        return "validation/loss"

    @property
    def ranking(self) -> CheckpointingConfig:
        """`checkpointing`, with the metric that decides the best step."""
        return self.checkpointing.model_copy(update={"metric_name": self.checkpointing.metric_name or self.main_metric})

    @property
    def retention(self) -> CheckpointingConfig:
        """`checkpointing`, with the metric that decides which checkpoints are kept, if one does."""
        return self.ranking if self.schedule.early_stopping_patience else self.checkpointing

    @property
    def reference_settings(self) -> ReferenceSettings | None:
        section = self.schedule
        return section if isinstance(section, ReferenceSettings) and section.needs_reference else None

    @property
    def reference(self) -> Reference:
        """Where the workers hold a reference during training, if they do."""
        return "resident" if self.reference_settings else None

    @property
    def teacher_settings(self) -> TeacherConfig | None:
        """Those of a further frozen model that the workers hold, if they do."""
        return None

    @property
    def generation(self) -> GenerationConfig | None:
        """The sampler's settings, if the algorithm samples."""
        return None

    @property
    def overlaps_sampling(self) -> bool:
        """Whether it samples while it trains."""
        return False

    @property
    def logprob_error_limit(self) -> float:
        """The largest normal token_mult_prob_error. In float32 there is next to none, unless the sampler lags."""
        is_strict = self.policy.precision == "float32" and not self.overlaps_sampling
        return 1.001 if is_strict else 1.05

    @property
    def data_keys(self) -> tuple[str, ...]:
        """The algorithm's own keys that change how examples are tokenized."""
        return ()

    @property
    def former_defaults(self) -> dict[str, Any]:
        """The defaults that runs without a `tokens_version` in their record had, where today's differ."""
        return {}

    @property
    def memory_remedies(self) -> list[dict[str, Any]]:
        """Changes to the algorithm's own keys that save memory, for `plan` to suggest."""
        return []
