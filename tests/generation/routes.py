"""Checks routes against the stock model's own routers."""

import random
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_rl_lite.generation.engine import Request
from nemo_rl_lite.model.heads import LogprobHead
from nemo_rl_lite.rollout.episodes import SAMPLER_LOGPROBS, as_groups
from nemo_rl_lite.utils.event_loop import run_until
from tests.support.tiny import tiny_tokenizer

REPLAY = "policy.router_replay.enabled=true"


def save_mixture(tiny_model, folder, experts=16):
    """Saves a Qwen3-MoE with four experts for each token, whose second layer of four has none."""
    config = AutoConfig.from_pretrained(tiny_model("wide qwen3 moe"))
    config.update({"num_hidden_layers": 4, "mlp_only_layers": [1], "num_experts": experts, "num_experts_per_tok": 4})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def stock_routes(model, ids):
    """Returns (tokens, layers with experts, top k), each route sorted."""
    logits = model(torch.tensor(np.array([ids])).long(), output_router_logits=True).router_logits
    return np.sort(torch.stack(logits, dim=1).topk(model.config.get_text_config().num_experts_per_tok).indices.numpy())


def overlapping_requests(new_tokens=12):
    """They share 70 tokens or none, and ask for routes from the start, from within the prompt, or not at all."""
    rng = random.Random(0)
    system = [rng.randrange(3, 384) for _ in range(70)]
    prompts = [[*system, 5, 6], system + [7] * 9, system[60:], [9]]
    requests = [Request(prompts[seed % 4], seed, new_tokens - seed % 5) for seed in range(12)]
    starts = [[0, len(request.prompt) // 2, None][request.seed % 3] for request in requests]
    return [replace(request, routes_from=start) for request, start in zip(requests, starts, strict=True)]


def assert_stock_routes(model, requests, completions):
    for request, done in zip(requests, completions, strict=True):
        if request.routes_from is None:
            assert done.routes is None
        else:
            expected = stock_routes(model, [*request.prompt, *done.tokens[:-1]])
            assert np.array_equal(np.sort(done.routes), expected[request.routes_from :])


def sampled_groups(grpo):
    episodes = run_until(grpo.rollouts.run(grpo.plan(1, grpo.job.dataset.train[:3])))
    return [group for of_prompt in episodes for group in as_groups(of_prompt)]


def errors_with_and_without_replay(grpo):
    """Returns the mean distance of the trainer's logprobs from the sampler's, on the same tokens."""
    groups = sampled_groups(grpo)
    sampled = torch.cat([torch.tensor(values) for group in groups for values in group.values[SAMPLER_LOGPROBS]])
    errors = []
    for own in (groups, [replace(group, routes=None) for group in groups]):
        outputs = grpo.policy.forward(own, LogprobHead(grpo.sampling))
        trained = torch.cat([output.filtered for of_group in outputs for output in of_group])
        errors.append((sampled - trained).abs().mean().item())
    return errors
