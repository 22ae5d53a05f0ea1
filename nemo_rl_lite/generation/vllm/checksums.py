"""Verifies a refit of vLLM, whose parameters fuse and shard the tensors that the policy sent."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nemo_rl_lite.ops.checksum import MODULUS, checksum
from nemo_rl_lite.utils.compat import vllm as vllm_compat

Sources = dict[str, dict[str, int]]
"""For each of vLLM's parameters, the names of the sent tensors that it was loaded from, and their element counts."""


@dataclass(frozen=True)
class ParameterChecksums:
    """Holds one rank's checksums of a vLLM parameter, which may fuse several sent tensors."""

    sources: list[str]  # the names of those tensors
    parts: list[int]  # summed over the ranks, each is the unsharded part's checksum times the number of ranks


def checksum_parameters(
    model: nn.Module, sources: Sources, tp_size: int, dtype: torch.dtype
) -> dict[str, ParameterChecksums]:
    """Checksums this rank's shard of each parameter that stands for some of the policy's, by vLLM's name for it."""
    checksums = {}
    seen_pointers = set()
    for name, parameter in model.named_parameters():
        sizes = sources.get(name) or sources.get(vllm_compat.reported_name(name), {})
        # A tied head that has come untied has no source, but must be reported.
        is_untied_head = "lm_head" in name and parameter.data_ptr() not in seen_pointers
        if not sizes and not is_untied_head:
            continue
        seen_pointers.add(parameter.data_ptr())
        layer = model.get_submodule(name.rpartition(".")[0])
        parts = _checksum_parts(layer, parameter, sum(sizes.values()), tp_size, dtype)
        checksums[name] = ParameterChecksums(list(sizes), parts)
    return checksums


def _checksum_parts(
    layer: nn.Module, parameter: Tensor, sent_elements: int, tp_size: int, dtype: torch.dtype
) -> list[int]:
    """Checksums each fused part, scaled so that the sum over ranks counts every element `tp_size` times."""
    parts = vllm_compat.split_fused(layer, parameter)
    if parameter.numel() == sent_elements:  # not sharded
        replicas = [tp_size] * len(parts)
    elif len(parts) == 3:  # query, key and value
        kv_replicas = vllm_compat.kv_head_replicas(layer)
        replicas = [1, kv_replicas, kv_replicas]
    else:
        replicas = [1] * len(parts)
    return [checksum(part, dtype) * (tp_size // count) for part, count in zip(parts, replicas, strict=True)]


def mismatched_tensors(sent: dict[str, int], by_rank: list[dict[str, ParameterChecksums]]) -> list[str]:
    """Names the tensors that vLLM did not load, or holds with another checksum than in `sent`.

    Of a fused parameter, only the parts that differ are named, where they can be told apart.
    """
    tp_size = len(by_rank)
    loaded = {source for parameter in by_rank[0].values() for source in parameter.sources}
    mismatched = sent.keys() - loaded
    for name, parameter in by_rank[0].items():
        parts_by_rank = [rank[name].parts for rank in by_rank]
        parts = [sum(shards) % MODULUS for shards in zip(*parts_by_rank, strict=True)]
        expected = {source: sent.get(source, 0) * tp_size % MODULUS for source in parameter.sources}
        if sum(parts) % MODULUS == sum(expected.values()) % MODULUS:
            continue
        differing = [source for source, value in expected.items() if value not in parts]
        mismatched.update(differing or parameter.sources or [name])
    return sorted(mismatched)
