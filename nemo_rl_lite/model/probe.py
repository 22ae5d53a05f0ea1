"""Turns a stock model into a LogprobModel, checking each change against the stock forward on a few tokens.

A model that cannot share a pack runs one sequence at a time. One whose logprobs would be wrong even so is refused.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from nemo_rl_lite.batch import Group, Pack, build_pack
from nemo_rl_lite.config.validate import leaves
from nemo_rl_lite.model.heads import LogprobHead, Unembedding
from nemo_rl_lite.model.lazy import read
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.model.pretrained import fastest_stock_attention
from nemo_rl_lite.model.transforms import attention
from nemo_rl_lite.model.transforms.experts import patch_experts
from nemo_rl_lite.model.transforms.last_layer import skip_unread_tokens
from nemo_rl_lite.model.transforms.norms import patch_norms
from nemo_rl_lite.ops.logprobs import LogitTransform, LogprobsWithEntropy, TokenLogprobs
from nemo_rl_lite.utils.compat.torch import mutation_count
from nemo_rl_lite.utils.compat.transformers import attention_implementation
from nemo_rl_lite.utils.errors import InputError, summarize

TOLERANCE = 1e-3  # of the logits' standard deviation; fp32 rounding stays about a hundred times below it
BF16_TOLERANCE = 0.1  # a wrong split is off by about the deviation itself


class _ReadingHead(LogprobHead):
    """Reads a lazy output layer for one call. Our kernels take it by address, which would keep it in memory."""

    def __call__(
        self, hidden: Tensor, targets: Tensor, unembedding: Unembedding
    ) -> TokenLogprobs | LogprobsWithEntropy:
        return super().__call__(hidden, targets, unembedding._replace(weight=read(unembedding.weight).detach()))


_HEAD = _ReadingHead()


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Keeps a backward pass from computing the weights' gradients."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_()


class Probe:
    """Two small groups of distinct tokens, and the stock model's logprobs for them, one sequence at a time."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        vocabulary = model.get_input_embeddings().weight.shape[0]
        ids = (token % vocabulary for token in itertools.count(vocabulary // 3))  # special tokens lie at the ends

        def take(count: int) -> list[int]:
            return list(itertools.islice(ids, count))

        self.groups = [Group(take(5), [take(3), take(2)]), Group(take(3), [take(4), take(4)])]
        by_sequence = []
        for group in self.groups:
            for continuation in group.continuations:
                output = model(torch.tensor([[*group.prompt, *continuation]]), use_cache=False)
                by_sequence.append(output.logits[0, len(group.prompt) - 1 : -1])
        logits = torch.cat(by_sequence)
        targets = build_pack(self.groups).targets
        self.expected = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
        self.logit_std = logits.std().item()

    def check(self, lm: LogprobModel) -> None:
        """Raises ValueError unless the model keeps sequences apart and gives the stock logprobs."""
        pack = build_pack(self.groups, lm.shares_prompts)
        with _frozen(lm):
            self._check_isolation(lm, pack)
        with torch.no_grad():  # a model that keeps its last activations could not be copied with a graph behind them
            errors = (lm(pack, _HEAD).logprobs - self.expected).abs()
        self._check_error(errors.max().item(), TOLERANCE)

    @torch.enable_grad()
    def _check_isolation(self, lm: LogprobModel, pack: Pack) -> None:
        """Checks that a logprob depends only on its own prefix. A gradient shows leaks that a tolerance would pass."""
        embedded: list[tuple[Tensor, Tensor]] = []

        def watch(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            output = output.detach().requires_grad_()
            embedded.append((inputs[0], output))
            return output.clone()

        with lm.model.get_input_embeddings().register_forward_hook(watch):
            logprobs = lm(pack, _HEAD).logprobs

        group = self.groups[-1]
        continuation = group.continuations[-1]
        second_token_logprob = logprobs[1 - len(continuation)]
        prefix = {*group.prompt, continuation[0]}
        gradients = torch.autograd.grad(second_token_logprob, [output for _, output in embedded])
        for (ids, _), gradient in zip(embedded, gradients, strict=True):
            depends_on = set(ids[gradient.ne(0).any(-1)].tolist())
            if depends_on <= prefix:
                continue
            if lm.shares_prompts:
                raise ValueError("its layers carry state from one sequence into the next")
            raise ValueError("a token's logprob depends on later tokens, so it is not causal")

    @torch.no_grad()
    def skipping_obstacle(self, lm: LogprobModel) -> str | None:
        """Returns why the last layer cannot skip the tokens that the head does not read, or None if it can."""
        if not lm.shares_prompts:
            return "the model runs one sequence at a time"
        try:
            with skip_unread_tokens(lm, filler=torch.nan):  # it reaches the logprobs if anything reads it
                if not lm.skipping_modules:
                    return "none of its modules is known to take each token on its own"
                errors = (lm(build_pack(self.groups), _HEAD).logprobs - self.expected).abs()
            self._check_error(errors.max().item(), TOLERANCE)
        except Exception as error:  # a module may take or return anything
            return f"skipping the others fails: {summarize(error)}"
        finally:
            lm.read_tokens = None
        return None

    def _check_error(self, error: float, tolerance: float) -> None:
        if not error <= tolerance * self.logit_std + 1e-5:  # NaN fails too
            raise ValueError(f"its logprobs differ from the stock forward's by {error:.2g}")

    @torch.no_grad()
    def check_split(self, lm: LogprobModel, device: torch.device) -> None:
        """Checks a model under tensor, context or expert parallelism. Every rank must call this."""
        try:
            # A pack for each group, so that a sequence is longer than one rank's share of the tokens.
            packs = [build_pack([group], lm.shares_prompts).to(device) for group in self.groups]
            logprobs = torch.cat([lm(pack).logprobs for pack in packs])
            errors = (logprobs.cpu() - self.expected).abs()
            self._check_error(errors.mean().item(), TOLERANCE if lm.compute == torch.float32 else BF16_TOLERANCE)
        except (dist.DistError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"{type(lm.model).__name__} cannot run as {lm.dims}: {summarize(error)}. "
                "Set policy.dtensor_cfg's tensor_parallel_size, context_parallel_size and expert_parallel_size to 1, "
                "and sequence_parallel to false"
            ) from error


@torch.no_grad()
def _find_logit_transform(model: PreTrainedModel) -> LogitTransform:
    """Finds the logits' scale and softcap: feeds in large logits, and tries the config's numbers on the result."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise ValueError("its output head is not a linear layer")
    ramp = torch.linspace(-100, 100, head.out_features)
    with head.register_forward_hook(lambda _, inputs, output: ramp.expand_as(output).clone()):
        observed = model(torch.tensor([[3, 4, 5]]), use_cache=False).logits[0, -1]

    numbers = [
        float(value)
        for key, value in model.config.get_text_config().to_dict().items()
        if re.search("logit|lm_head|output_mult", key) and type(value) in (int, float) and value > 0
    ]
    scales = [1.0, *numbers, *(1 / number for number in numbers)]
    softcaps = [None, *numbers]
    for scale, softcap in itertools.product(scales, softcaps):
        transform = LogitTransform(scale, softcap)
        if observed.shape == ramp.shape and torch.allclose(transform.apply_(ramp.clone()), observed, atol=1e-5):
            return transform
    raise ValueError("it changes its logits by more than a scale and a softcap")


def _length_dependence(model: PreTrainedModel, max_length: int) -> str | None:
    """Returns what would make a logprob depend on the pack's length, if anything. A short probe cannot see these."""
    config = model.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention temperature depends on a token's index in the input"
    rope = [(key.rpartition(".")[2], value) for key, value in leaves(getattr(config, "rope_parameters", None))]
    if ("rope_type", "dynamic") in rope or ("rope_type", "longrope") in rope:
        originals = [value for key, value in rope if key == "original_max_position_embeddings"]
        limit = min([config.max_position_embeddings, *originals])
        if max_length > limit:
            return f"its RoPE changes with the length past {limit} tokens, and policy.max_total_sequence_length is more"
    return None


def _packed(model: PreTrainedModel, transform: LogitTransform, probe: Probe, max_length: int) -> LogprobModel:
    reason = _length_dependence(model, max_length)
    if reason:
        raise ValueError(reason)
    attention.set_attention(model, attention.IMPLEMENTATION)
    if attention_implementation(model) != attention.IMPLEMENTATION:
        raise ValueError("it does not use transformers' attention interface")
    lm = LogprobModel(model, transform, shares_prompts=True)
    probe.check(lm)
    return lm


def _unpacked(model: PreTrainedModel, transform: LogitTransform, probe: Probe) -> LogprobModel:
    model.set_attn_implementation(fastest_stock_attention(model))
    lm = LogprobModel(model, transform, shares_prompts=False)
    probe.check(lm)
    return lm


def _choose_layout(
    model: PreTrainedModel, transform: LogitTransform, probe: Probe, max_length: int
) -> tuple[LogprobModel, str]:
    """Returns the packed model if it passes the probe, or else the unpacked one, with a description."""
    try:
        return _packed(model, transform, probe, max_length), "packs with each prompt stored once"
    except Exception as error:
        lm = _unpacked(model, transform, probe)
        # Code that takes our mask for a tensor raises any kind of error, but names its class.
        reason = "it works on the attention mask itself" if "PackMask" in str(error) else summarize(error)
        return lm, f"one sequence at a time, since this model cannot share a pack: {reason}"


def _weight_mutations(model: PreTrainedModel) -> list[int]:
    return [mutation_count(weight) for weight in model.parameters()]


def build_logprob_model(model: PreTrainedModel, max_length: int) -> tuple[LogprobModel, list[str], Probe]:
    """Probes and patches an fp32 model on the CPU with eager attention. Also returns what to tell the user."""
    # Hundreds of architectures can fail in any way here, and every failure has the same answer.
    try:
        model.eval()
        mutations = _weight_mutations(model)
        probe = Probe(model)
        transform = _find_logit_transform(model)
        if _weight_mutations(model) != mutations:
            raise ValueError("its forward pass changes its weights")
        norms = patch_norms(model)
        patch_experts(model)
        lm, layout = _choose_layout(model, transform, probe, max_length)
    except Exception as error:
        raise InputError(f"{type(model).__name__} is not supported: {summarize(error)}") from error
    return lm, [f"Norms: {norms}", f"Layout: {layout}"], probe
