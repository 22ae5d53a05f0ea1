"""Checks of mixtures of experts that hold in every layout, against stock models run one sequence at a time."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from nemo_rl_lite.algorithms.sft.loss import sft_loss
from nemo_rl_lite.batch import NO_EXPERT, Group, Totals, build_pack
from nemo_rl_lite.workers.trainer import BatchRequest
from tests.support.layouts import whole_gradients
from tests.support.oracle import assert_gradients_close, stock_logprobs, stock_model
from tests.support.runs import load_policy
from tests.support.tiny import random_pairs

SYSTEM = list(range(20, 30))


def expert_mesh(ep, tp=1, cp=1, **others):
    return {"expert_parallel_size": ep, "tensor_parallel_size": tp, "context_parallel_size": cp, **others}


def with_idle_experts(gpt_oss, folder):
    """Copies a tiny gpt-oss, with routers that never choose experts 2 and 3: all those of some rank."""
    file = Path(shutil.copytree(gpt_oss, folder)) / "model.safetensors"
    weights = load_file(file)
    for name in (name for name in weights if name.endswith("router.bias")):
        weights[name] = torch.tensor([0.0, 0.0, -1e3, -1e3])
    save_file(weights, file, metadata={"format": "pt"})
    return str(folder)


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_stock_auxiliary_loss(workers, folder, **settings):
    """The oracle is transformers' own loss, for each layer of each sequence. It needs a tiny Qwen3-MoE."""
    groups = [Group(SYSTEM + group.prompt, group.continuations) for group in random_pairs(5)]
    model, balance, likelihood, counts = stock_model(folder), [], [], torch.zeros(2, 4)
    for group in groups:
        for reply in group.continuations:
            likelihood.append(-stock_logprobs(model, group.prompt, reply))
            ids = torch.tensor([[*group.prompt, *reply[:-1]]])
            for layer, logits in enumerate(model.model(ids, output_router_logits=True).router_logits):
                balance.append(load_balancing_loss_func((logits,), 4, 2))
                own = logits[len(group.prompt) if reply is group.continuations[1] else 0 :]
                counts[layer] += own.topk(2).indices.flatten().bincount(minlength=4)
    balance, likelihood = torch.stack(balance).mean(), torch.cat(likelihood).mean()
    (likelihood + 5 * balance).backward()

    policy = load_policy(workers, folder, reference=None, router_aux_loss_coef=5.0, **settings)
    metrics = policy.forward_backward(groups, sft_loss).metrics
    assert metrics["loss"] == pytest.approx(likelihood.item(), rel=1e-5)
    assert metrics["router_aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert_gradients_close(whole_gradients(workers), gradients_of(model))
    return metrics, counts


def _routed_by_position(model, table):
    """Forces a stock Qwen3-MoE's routes. Returns what undoes that, and a list of whether each differed from its own."""
    undo, differed = ExitStack(), []

    def force(layer, logits):
        probabilities, routes = logits.softmax(1), table[: len(logits), layer]
        own = probabilities.topk(2).indices
        is_free = routes[:, 0] == NO_EXPERT
        differed.extend((own.sort().values != routes.sort().values).any(1)[:-1][~is_free[:-1]].tolist())
        chosen = torch.where(is_free[:, None], own, routes)
        weights = probabilities.gather(1, chosen)
        return logits, weights / weights.sum(1, keepdim=True), chosen

    for index, layer in enumerate(model.model.layers):
        undo.enter_context(layer.mlp.gate.register_forward_hook(lambda _, __, out, index=index: force(index, out[0])))
    return undo, differed


def assert_routes_are_replayed(workers, folder, **settings):
    """Every replica runs the same pack, with random routes for all but the first three positions."""
    table = torch.rand(64, 2, 4, generator=torch.Generator().manual_seed(0)).argsort(2)[..., :2]
    table[:3] = NO_EXPERT
    groups = [Group(group.prompt, group.continuations[:1]) for group in random_pairs(4)]
    model = stock_model(folder)
    free = torch.cat([stock_logprobs(model, group.prompt, *group.continuations) for group in groups]).mean()
    undo, differed = _routed_by_position(model, table)
    with undo:
        loss = -torch.cat([stock_logprobs(model, group.prompt, *group.continuations) for group in groups]).mean()
    assert abs(loss + free) > 1e-3

    sizes = load_policy(workers, folder, reference=None, **settings).config.dtensor_cfg
    replicas = workers.size // sizes.tensor_parallel_size // sizes.context_parallel_size
    (loss * replicas).backward()
    pack = build_pack(groups)
    pack = replace(pack, routes=table[pack.position_ids].short())
    request = BatchRequest(sft_loss, Totals.of(groups), backward=True)
    shares = workers.apply(lambda worker: worker.run_batch([pack], "policy", request))[0]
    assert shares.sums["loss"] == [pytest.approx(loss.item(), rel=1e-5)]
    assert_gradients_close(whole_gradients(workers), gradients_of(model))
    return shares.routing.mismatches.tolist(), [sum(differed), len(differed)]
