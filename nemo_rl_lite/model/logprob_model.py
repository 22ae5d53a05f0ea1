"""The one forward pass that serves the policy, the reference and validation."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from nemo_rl_lite.batch import Pack, to_device
from nemo_rl_lite.model.transforms.attention import UNCHECKED, attending_within
from nemo_rl_lite.ops.logprobs import LogitTransform, TokenLogprobs, token_logprobs
from nemo_rl_lite.ops.sampling import PLAIN, Sampling
from nemo_rl_lite.parallel.context import PackShard
from nemo_rl_lite.parallel.dims import ParallelDims
from nemo_rl_lite.parallel.dtensor import weights_seen_as
from nemo_rl_lite.utils.errors import InputError, summarize


class _ReachedHead(Exception):
    """Carries the head's input out of the model's forward pass, before any logits are computed."""


def _stop_at_head(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise _ReachedHead(inputs[0])


class LogprobModel(nn.Module):
    """Maps a pack to the fp32 logprobs of its targets. It is the FSDP root, and logits never leave it."""

    def __init__(self, model: PreTrainedModel, transform: LogitTransform, shares_prompts: bool) -> None:
        super().__init__()
        self.model, self.transform, self.shares_prompts = model, transform, shares_prompts
        self.compute, self.outside_layers = torch.float32, list[nn.Module]()  # until it is sharded
        self.layout: ParallelDims | None = None  # likewise
        self.rounding = self.compute  # of the weights; it differs from `compute` only within `computing_in`
        self.flash_obstacle: str | None = UNCHECKED
        self.layers_to_recompute: Callable[[int], int] = lambda tokens: 0
        self.recomputed_layers = 0  # counted from the first, for the pack that is running
        # Turns off dropout, whether a module or a config field sets it, and routers' noise. Gradients still flow.
        self.eval()

    def forward(self, pack: Pack, sampling: Sampling = PLAIN) -> TokenLogprobs:
        self.recomputed_layers = self.layers_to_recompute(len(pack.input_ids))
        if not (layout := self.layout) or layout.model_parallel.size() == 1:
            return self._score(pack, sampling, None)
        share = PackShard.of(pack, layout)
        return share.gather(self._score(share, sampling, layout.cp if layout.cp.size() > 1 else None), pack, layout)

    def _score(self, pack: Pack | PackShard, sampling: Sampling, context_mesh: DeviceMesh | None) -> TokenLogprobs:
        with self._rounding():
            if self.shares_prompts:
                with attending_within(pack.segments, context_mesh, self.flash_obstacle):
                    hidden = self.head_input(pack.input_ids, position_ids=pack.position_ids[None])
            else:
                sequences = pack.input_ids.split([segment.length for segment in pack.segments])
                hidden = torch.cat([self.head_input(ids) for ids in sequences])
        head = self.model.get_output_embeddings()
        # Unlike indexing, an embedding lookup adds up a repeated row's gradients in a fixed order.
        scored = nn.functional.embedding(to_device(pack.rows, hidden.device), hidden.float()).to(self.compute)
        weight = head.weight if self.rounding == self.compute else head.weight.to(self.rounding)
        return token_logprobs(scored, weight, head.bias, pack.targets, self.transform, sampling)

    def as_computed(self, weight: Tensor) -> Tensor:
        return weight.to(self.rounding).to(self.compute)

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Computes as a sampler in that dtype would, with the same weights. Each is converted only while it is used."""
        before = self.compute, self.transform
        self.compute = dtype
        self.transform = replace(self.transform, rounded_to=dtype)  # samplers round their logits, and we do not
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self.compute, self.transform = before

    @contextmanager
    def _rounding(self) -> Iterator[None]:
        """Brings the fp32 weights outside the layers to the compute dtype.

        An embedding rounds its output and not its table, so that its gradient is added up in fp32.
        """
        with ExitStack() as undo:
            for module in self.outside_layers if {self.rounding, self.compute} != {torch.float32} else ():
                if isinstance(module, nn.Embedding):
                    undo.enter_context(module.register_forward_hook(lambda _, __, output: self.as_computed(output)))
                elif module is not self.model.get_output_embeddings():
                    undo.enter_context(weights_seen_as(self.as_computed, [module]))
            yield

    def head_input(self, ids: Tensor, **positions: Tensor) -> Tensor:
        """Runs the whole model rather than its trunk, since some scale or project the trunk's output first."""
        # Given no mask, transformers would take every jump in the positions for the start of a new document.
        no_padding = torch.ones_like(ids[None])
        try:
            with self.model.get_output_embeddings().register_forward_pre_hook(_stop_at_head):
                self.model(input_ids=ids[None], attention_mask=no_padding, use_cache=False, **positions)
        except _ReachedHead as reached:
            return reached.args[0][0]
        except RuntimeError as error:
            # A few models mix fp32 buffers or state into their activations, some only past a certain length.
            if self.compute == torch.float32 or not re.search("scalar type|same dtype", summarize(error)):
                raise
            name = type(self.model).__name__
            raise InputError(f"{name} cannot compute in bf16: {summarize(error)}. Use precision=float32") from error
        raise NotImplementedError("its forward pass does not call its output head")
