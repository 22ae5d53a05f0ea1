"""The one forward pass that serves every model: the policy and the reference, in training and in validation."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from nemo_rl_lite.batch import Pack, to_device
from nemo_rl_lite.model.heads import LOGPROBS, Head, Unembedding
from nemo_rl_lite.model.routing.routers import Routers
from nemo_rl_lite.model.transforms.attention import UNCHECKED, attending_within
from nemo_rl_lite.ops.invariance import batch_invariant
from nemo_rl_lite.ops.logprobs import LogitTransform
from nemo_rl_lite.ops.softmax import WHOLE
from nemo_rl_lite.parallel.context import PackShard
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import weights_seen_as
from nemo_rl_lite.parallel.expert import largest
from nemo_rl_lite.utils.errors import InputError, summarize

_DTYPE_MISMATCH = re.compile("scalar type|same dtype")  # torch raises a plain RuntimeError


class _ReachedHead(Exception):
    """Carries the head's input out of the model's forward pass, before any logits are computed."""


def _stop_at_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise _ReachedHead(inputs[0])


class ReadTokens(NamedTuple):
    """The tokens of a pack whose final hidden states the head reads."""

    indices: Tensor  # on the model's device
    pack_length: int


class LogprobModel(nn.Module):
    """Maps a pack to a head's outputs, by default its targets' fp32 logprobs. It is the FSDP root."""

    def __init__(self, model: PreTrainedModel, transform: LogitTransform, shares_prompts: bool) -> None:
        super().__init__()
        self.model = model
        self.transform = transform
        self.shares_prompts = shares_prompts
        self.batch_invariant = False
        # The transforms set the rest.
        self.compute = torch.float32
        self.rounding = torch.float32  # of the weights; it differs from `compute` only inside `computing_in`
        self.outside_layers: list[nn.Module] = []
        self.dims: ParallelDims | None = None
        self.sequence_parallel = False
        self.softmax = WHOLE
        self.routers: Routers | None = None  # if it has fused experts
        self.notes: list[str] = []  # for the user, on how it is split
        self.flash_obstacle: str | None = UNCHECKED
        self.layers_to_recompute: Callable[[int], int] = lambda tokens: 0
        self.recomputed_layers = 0  # counted from the first, for the pack that is running
        self.skipping_modules: list[nn.Module] = []  # those of the last layer that run only at `read_tokens`
        self.read_tokens: ReadTokens | None = None  # of the pack that is running; None is all
        # Turns off dropout, whether a module or a config field sets it, and routers' noise. Gradients still flow.
        self.eval()

    def forward(self, pack: Pack, head: Head[Any] = LOGPROBS) -> Any:
        self.recomputed_layers = self.layers_to_recompute(len(pack.input_ids))
        dims = self.dims
        if dims is not None and dims.ep.size() > 1:  # a recomputed layer exchanges its tokens again
            self.recomputed_layers = largest(self.recomputed_layers, dims.ep)
        read = self.tokens_to_read(pack)
        self.read_tokens = None
        if read is not None:
            self.read_tokens = ReadTokens(to_device(read, pack.input_ids.device), len(pack.input_ids))
        if dims is None or dims.model_parallel.size() == 1:
            with self._routing(pack, range(len(pack.input_ids))):
                return self._run(pack, head, None, read)
        same_targets = head.reads_vocabulary and self.softmax is not WHOLE
        shard = PackShard.of(pack, dims, self.sequence_parallel, same_targets)
        context_mesh = dims.cp if dims.cp.size() > 1 else None
        with self._routing(pack, shard.tokens):
            output = self._run(shard, head.for_targets(shard.target_indices), context_mesh, read)
        return shard.gather(output, pack)

    def _routing(self, pack: Pack, tokens: range) -> AbstractContextManager[None]:
        if pack.routes is not None and not (self.routers and self.shares_prompts):
            raise InputError("policy.router_replay.enabled needs a model that has fused experts, and can be packed")
        read = self.read_tokens.indices if self.read_tokens else None
        return self.routers.running(pack, tokens, read) if self.routers else nullcontext()

    def tokens_to_read(self, pack: Pack) -> Tensor | None:
        """Returns the indices at which the last layer runs, on the host, or None if it runs at all of them."""
        if not self.skipping_modules:
            return None
        read = pack.predictors.unique()
        return read if len(read) < len(pack.input_ids) else None

    def _run(
        self, pack: Pack | PackShard, head: Head[Any], context_mesh: DeviceMesh | None, read: Tensor | None
    ) -> Any:
        with batch_invariant(pack.input_ids.device) if self.batch_invariant else nullcontext():
            hidden = self._hidden_states(pack, context_mesh, read)
            # Unlike indexing, an embedding lookup adds up a repeated token's gradients in a fixed order.
            predictors = to_device(pack.predictors, hidden.device)
            scored = nn.functional.embedding(predictors, hidden.float()).to(self.compute)
            return head(scored, pack.targets, self.unembedding())

    def _hidden_states(self, pack: Pack | PackShard, context_mesh: DeviceMesh | None, read: Tensor | None) -> Tensor:
        with self.casting_root_weights():
            if self.shares_prompts:
                with attending_within(pack.segments, context_mesh, self.flash_obstacle, read):
                    return self.head_input(pack.input_ids, position_ids=pack.position_ids[None])
            sequences = pack.input_ids.split([segment.length for segment in pack.segments])
            return torch.cat([self.head_input(ids) for ids in sequences])

    def unembedding(self) -> Unembedding:
        output_layer = self.model.get_output_embeddings()
        weight = output_layer.weight
        if self.rounding != self.compute:
            weight = weight.to(self.rounding)
        score = self.model.score.weight[0] if hasattr(self.model, "score") else None
        return Unembedding(weight, output_layer.bias, self.transform, self.softmax, score)

    def as_computed(self, weight: Tensor) -> Tensor:
        """Casts a weight to what the forward pass multiplies by."""
        return weight.to(self.rounding).to(self.compute)

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Computes as a sampler in that dtype would, with the same weights. Each is cast only while it is used."""
        compute = self.compute
        transform = self.transform
        self.compute = dtype
        self.transform = replace(transform, rounded_to=dtype)  # samplers round their logits, and we do not
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.compute = compute
            self.transform = transform

    @contextmanager
    def casting_root_weights(self) -> Iterator[None]:
        """Casts the fp32 weights outside the layers to the compute dtype.

        An embedding casts its output and not its table, so that its gradient is accumulated in fp32.
        """
        is_all_fp32 = self.rounding == self.compute == torch.float32
        with ExitStack() as undo:
            for module in () if is_all_fp32 else self.outside_layers:
                if isinstance(module, nn.Embedding):
                    undo.enter_context(module.register_forward_hook(lambda _, __, output: self.as_computed(output)))
                elif module is not self.model.get_output_embeddings():
                    undo.enter_context(weights_seen_as(self.as_computed, [module]))
            yield

    def head_input(self, ids: Tensor, **positions: Tensor) -> Tensor:
        """Returns the final hidden states. It runs the whole model, since some scale their trunk's output first."""
        # Given no mask, transformers would take every jump in the positions for the start of a new document.
        no_padding = torch.ones_like(ids[None])
        try:
            with self.model.get_output_embeddings().register_forward_pre_hook(_stop_at_head):
                self.model(input_ids=ids[None], attention_mask=no_padding, use_cache=False, **positions)
        except _ReachedHead as reached:
            return reached.args[0][0]
        except RuntimeError as error:
            # A few models mix fp32 buffers or state into their activations, some only past a certain length.
            if self.compute == torch.float32 or not _DTYPE_MISMATCH.search(summarize(error)):
                raise
            name = type(self.model).__name__
            raise InputError(f"{name} cannot compute in bf16: {summarize(error)}. Use precision=float32") from error
        raise NotImplementedError("its forward pass does not call its output head")
