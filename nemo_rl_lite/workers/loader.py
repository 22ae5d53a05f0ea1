"""Builds a `LoadedModel` on one rank, and its reference if it has one, and describes what was built."""

import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from nemo_rl_lite.config.schema import PolicyConfig, Reference
from nemo_rl_lite.model.decoder import DecoderSpec
from nemo_rl_lite.model.dtypes import DTYPES, Dtypes
from nemo_rl_lite.model.flops import FlopCounter
from nemo_rl_lite.model.footprint import Footprint
from nemo_rl_lite.model.heads import LOGPROBS
from nemo_rl_lite.model.invariance import has_experts, known_obstacle, trace
from nemo_rl_lite.model.lazy import read
from nemo_rl_lite.model.loading import allocate, check_model_parallel, copy_weights, fill, read_on_first_rank
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.muon import CompensatedMuon, make_optimizer
from nemo_rl_lite.model.observed_dtypes import Observed, describe, observe_dtypes
from nemo_rl_lite.model.sizes import cached_values, measure_model
from nemo_rl_lite.model.transforms.attention import describe_attention
from nemo_rl_lite.model.transforms.fp8 import Fp8
from nemo_rl_lite.model.transforms.freezing import describe_freezing
from nemo_rl_lite.model.transforms.order import TRANSFORMS, Build
from nemo_rl_lite.model.vocabulary import untrained_rows
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.linear import describe_cpu_bf16
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.workers.gpu import check_flash, describe_recomputing, free_gpu_bytes
from nemo_rl_lite.workers.loaded_model import LoadedModel


@dataclass(frozen=True)
class LoadRequest:
    name: str
    config: PolicyConfig
    seed: int
    trainable: bool = True
    reference: Reference = None  # where a frozen copy of the first weights is kept, if anywhere
    reference_name: str = "reference"
    terminator_ids: Sequence[int] = ()  # that it is meant to learn
    batch_invariant: bool = False  # if it can be, for an exact sampler
    scores: Collection[int] | None = None  # for a reward model, the tokens that end a conversation


@dataclass(frozen=True)
class LoadReport:
    shares_prompts: bool
    dtypes: Observed  # empty for a frozen model
    gpu_bytes: int | None  # that were free
    host_bytes: int
    notes: list[str]
    vocabulary: int
    cached_values: int  # that a sampler's KV cache holds for a token
    unlearnable_ids: list[int]  # terminators whose untrained head rows are frozen; only rank 0 knows
    decoder: DecoderSpec | None  # if it was asked to be batch-invariant, and is
    invariance_obstacle: str | None  # if it was asked to be, and is not


class Loader:
    """Loads one request. Every rank must do so at the same time."""

    def __init__(self, request: LoadRequest, dims: ParallelDims) -> None:
        self._request = request
        self._config = request.config
        self._dims = dims
        self._on_gpu = dims.device.type == "cuda"
        self._dtypes = DTYPES[request.config.precision]
        self._footprint: Footprint | None = None
        self._flash_obstacle: str | None = None
        self._invariance_obstacle: str | None = None

    def load(self) -> tuple[dict[str, LoadedModel], LoadReport]:
        request = self._request
        config = self._config
        self._spec, weights = read_on_first_rank(config, request.seed, request.scores)
        if self._on_gpu:
            sizes = measure_model(config, self._spec.config)
            self._footprint = Footprint(sizes, config, request.reference, dist.get_world_size(), free_gpu_bytes())
            self._flash_obstacle = check_flash(self._spec.config, self._dims.device, self._dtypes.compute)

        if request.batch_invariant:
            self._invariance_obstacle = known_obstacle(self._spec, self._dims.device)

        build = self._build(request.trainable, config.dtensor_cfg.cpu_offload)
        lm = build.lm
        unlearnable = self._unlearnable(lm, weights) if weights else []
        fill(lm, weights, self._dims.device)
        notes = self._spec.notes + check_model_parallel(self._spec, lm, self._dims)
        needs_copy = request.reference and not config.dtensor_cfg.lora_cfg.is_own_reference
        copy = self._frozen_copy(lm) if needs_copy else None
        optimizer = make_optimizer(lm, config.optimizer) if request.trainable else None
        fp8 = self._patch_fp8(lm, copy) if config.fp8_cfg.enabled else None
        model = LoadedModel(lm, config, FlopCounter(lm), build.adapters, fp8, self._grad_mode_branch(lm), optimizer)

        models = {request.name: model}
        if request.reference:
            reference = replace(model, trained_by=None, is_reference=True)
            models[request.reference_name] = replace(reference, lm=copy, adapters=None) if copy else reference
        observed: Observed = {}
        if request.trainable:
            observed = self._observe_dtypes(model)
            notes += self._describe(model, build, observed)
        decoder = self._decoder_spec(model) if lm.batch_invariant else None
        report = LoadReport(
            shares_prompts=lm.shares_prompts,
            dtypes=observed,
            gpu_bytes=self._footprint.gpu_bytes if self._footprint else None,
            host_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            notes=notes,
            vocabulary=self._spec.config.get_text_config().vocab_size,
            cached_values=cached_values(self._spec.config, lm),
            unlearnable_ids=unlearnable,
            decoder=decoder,
            invariance_obstacle=self._invariance_obstacle,
        )
        return models, report

    def _decoder_spec(self, model: LoadedModel) -> DecoderSpec | None:
        layers, self._invariance_obstacle = trace(lambda pack: model.forward([pack], LOGPROBS), self._dims.device)
        return None if self._invariance_obstacle else DecoderSpec(self._spec, self._config, layers)

    def _unlearnable(self, lm: LogprobModel, weights: dict[str, torch.Tensor]) -> list[int]:
        head = lm.model.get_output_embeddings().weight
        name = next(name for name, weight in lm.named_parameters() if weight is head)
        terminators = self._request.terminator_ids
        return untrained_rows(read(weights[name]), terminators) if terminators and not head.requires_grad else []

    def _build(self, trainable: bool, offloaded: bool) -> Build:
        """Builds a sharded model whose weights are yet to be set."""
        compute = self._dtypes.compute
        # Layers are cast to the compute dtype before use, so frozen ones need no more bits.
        dtypes = self._dtypes if trainable else Dtypes(compute, compute)
        lm = self._spec.empty_model()
        lm.batch_invariant = self._request.batch_invariant and not self._invariance_obstacle
        build = Build(
            lm=lm,
            attention=self._spec.attention,
            config=self._config,
            dtypes=dtypes,
            device=self._dims.device,
            seed=self._request.seed,
            score_config=self._spec.score_config,
            dims=self._dims,
            offloaded=offloaded,
            skipping_obstacle=self._spec.skipping_obstacle,
        )
        for transform in TRANSFORMS:
            transform(build)
        allocate(lm, self._dims.device, offloaded)
        lm.flash_obstacle = self._flash_obstacle
        asked = self._config.dtensor_cfg.recomputed_layers or sys.maxsize
        lm.layers_to_recompute = self._footprint.recomputed_layers if self._footprint else lambda tokens: asked
        return build

    def _frozen_copy(self, lm: LogprobModel) -> LogprobModel:
        offloaded = self._request.reference == "offloaded" or self._config.dtensor_cfg.cpu_offload
        copy = self._build(trainable=False, offloaded=offloaded).lm
        copy_weights(lm, copy)
        return copy

    def _patch_fp8(self, lm: LogprobModel, copy: LogprobModel | None) -> Fp8:
        keeps_weights = self._footprint is None or self._footprint.keeps_fp8_weights
        return Fp8(lm, copy, self._config.fp8_cfg, self._dims, keeps_weights)

    def _grad_mode_branch(self, lm: LogprobModel) -> str | None:
        if self._config.compile:
            return "torch.compile"
        if has_experts([name for name, _ in lm.named_parameters()]):
            return "experts"
        return "CUDA" if self._on_gpu else None

    def _observe_dtypes(self, model: LoadedModel) -> Observed:
        observed = observe_dtypes(model.lm, model.optimizer, self._dims.device)
        if model.fp8 and model.fp8.scaling.input_dtype:
            observed["layers"]["products"] = model.fp8.scaling.input_dtype
        return observed

    def _describe(self, model: LoadedModel, build: Build, observed: Observed) -> list[str]:
        notes = []
        has_reference = self._request.reference is not None
        if model.adapters:
            is_own = self._config.dtensor_cfg.lora_cfg.is_own_reference
            reference = "the model without them" if is_own else "a frozen copy of the model as it begins"
            suffix = f"; the reference is {reference}" if has_reference else ""
            notes.append(f"LoRA: {model.adapters}{suffix}")
        if self._config.frozen_modules:
            notes.append(describe_freezing(model.lm.model))
        if isinstance(model.optimizer, CompensatedMuon):
            matrices = len(model.optimizer.matrices)
            notes.append(f"Muon: {matrices} matrices; the other {len(model.optimizer.parameters) - matrices} use AdamW")
        if model.grad_mode_branch and has_reference:
            notes.append(f"Reference: runs the training graph, since {model.grad_mode_branch} may branch on grad mode")
        fusions = f"; {build.fused}" if build.fused else ""
        if self._footprint:
            notes.append(f"GPU kernels: compiled for this card{fusions}")
            notes += describe_recomputing(self._footprint)
        else:
            notes.append(f"CPU kernels: {cpu.describe()}{fusions}")
        notes.append(f"Attention: {describe_attention(model.lm)}")
        where = f"every token, since {build.skipping_obstacle}" if build.skipping_obstacle else "the scored tokens only"
        notes.append(f"Last layer: runs at {where}")
        notes.append(f"Precision {self._config.precision}, as observed:\n{describe(observed)}")
        if not self._on_gpu and self._dtypes.compute == torch.bfloat16:
            notes.append(f"  {describe_cpu_bf16(self._config.compile, model.lm.batch_invariant)}")
        return notes


def set_numerics(config: PolicyConfig) -> None:
    """Sets torch's process-wide options for a model."""
    torch.set_float32_matmul_precision("highest")  # no TF32
    torch.backends.cudnn.allow_tf32 = False
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(config.deterministic)
