"""Probes at start-up whether the sampler gives the trainer's logprobs to the bit."""

import torch

from nemo_rl_lite.batch import Group
from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.cluster.sampler import Sampler
from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.ops.attention.paged import CPU_PAGE_TOKENS
from nemo_rl_lite.ops.sampling import Sampling

_NEW_TOKENS = 6
_PROMPT_TOKENS = (CPU_PAGE_TOKENS - 2, 5)  # the first crosses into another page as it is sampled


def _requests(count: int, vocabulary: int, max_length: int, sampling: Sampling) -> list[Request]:
    generator = torch.Generator().manual_seed(0)
    new_tokens = min(_NEW_TOKENS, max_length - 1)
    requests = []
    for seed, length in enumerate(_PROMPT_TOKENS * count):
        prompt = torch.randint(vocabulary, (min(length, max_length - new_tokens),), generator=generator)
        requests.append(Request(prompt.tolist(), seed, new_tokens, sampling, cache_salt="probe"))
    return requests


def probe_sampler(policy: Model, sampler: Sampler, sampling: Sampling, max_length: int) -> torch.Tensor:
    """Samples a few tokens on every engine, and returns how far each one's logprob is from the trainer's.

    The engines must hold the policy's weights, and are left asleep.
    """
    requests = _requests(max(sampler.replicas, policy.workers.size), policy.report.vocabulary, max_length, sampling)
    completions = sampler.generate(requests)
    sampler.sleep()
    pairs = zip(requests, completions, strict=True)
    groups = [Group(list(request.prompt), [completion.tokens]) for request, completion in pairs]
    trained = torch.cat([output.filtered for (output,) in policy.forward(groups, LogprobHead(sampling))])
    sampled = torch.cat([torch.from_numpy(completion.logprobs) for completion in completions])
    return (sampled - trained).abs()
