"""Checks each use of vLLM's internals against the installed vLLM.

One tiny Mixtral engine serves all the tests, from a process of its own. Each test leaves its weights as it found them.
tests/generation/ covers what needs other engines: adapters, routes, and the exact sampler.
"""

import logging
import math
import os
import sys
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nemo_rl_lite.config.generation import GenerationConfig
from nemo_rl_lite.generation.engine import EngineConfig, Request
from nemo_rl_lite.generation.transport import Link
from nemo_rl_lite.generation.vllm import sampler
from nemo_rl_lite.generation.vllm.engine import VllmEngine
from nemo_rl_lite.generation.vllm.routes import VllmRoutes
from nemo_rl_lite.ops.backends import cpu
from nemo_rl_lite.ops.sampling import Sampling
from nemo_rl_lite.utils.compat import vllm as vllm_compat
from tests.support.forked import fork
from tests.support.oracle import stock_model
from tests.support.sampling import sample_all

pytestmark = pytest.mark.vllm

ATTENTION = "model.layers.0.self_attn"
ENGINE = VllmEngine()  # loaded only in the engine's process


def load_engine(folder):
    generation = GenerationConfig(vllm_cfg={"cpu_kv_cache_mib": 16})
    ENGINE.load(EngineConfig(folder, folder, False, torch.float32, 32, [], generation))
    ENGINE.open_link(Link("memory"))


@pytest.fixture(scope="module")
def in_engine(tiny_model):
    """Calls a function of this module in the engine's process."""
    with fork() as call:
        call(load_engine, tiny_model("wide mixtral"))
        yield lambda function, *arguments: call(function, *arguments)[0]


def transfer_engine():
    return ENGINE.llm.collective_rpc(vllm_compat.transfer_engine_of)[0]


def checkpoint():
    return load_file(Path(ENGINE.config.model_name, "model.safetensors"))


def reload(tensors, repack=True):
    """Returns the parameter names that vLLM reports for each tensor."""
    transfer = transfer_engine()
    vllm_compat.start_reload(transfer.model)
    reported = {name: vllm_compat.load_weights(transfer.model, {name: tensor}) for name, tensor in tensors.items()}
    vllm_compat.finish_reload(transfer.model, transfer.model_config)
    if repack:
        vllm_compat.repack_cpu_experts(transfer.model)
    return reported


def greedy_logprobs():
    request = Request([5, 6, 7], 0, 4, Sampling(temperature=0), cache_salt=uuid.uuid4().hex)
    (completion,) = sample_all(ENGINE, [request])
    return completion.logprobs.tolist()


def logprobs_around_a_reload(scale, repack):
    """Returns the logprobs before, after reloading the checkpoint times `scale`, and after restoring it."""
    before = greedy_logprobs()
    reload({name: tensor * scale for name, tensor in checkpoint().items()}, repack)
    after = greedy_logprobs()
    reload(checkpoint())
    return before, after, greedy_logprobs()


def test_a_reload_replaces_the_weights(in_engine):
    before, scaled, restored = in_engine(logprobs_around_a_reload, 1.5, True)
    assert scaled != pytest.approx(before, abs=1e-3)
    assert restored == before


def test_cpu_experts_are_wrong_after_a_reload_until_they_are_repacked(in_engine):
    before, unpacked, repacked = in_engine(logprobs_around_a_reload, 1.0, False)
    assert unpacked != pytest.approx(before, abs=1e-3)
    assert repacked == before


def matmul_calls_and_logprobs():
    """Returns the calls of our matmul, and the logprobs, with vLLM's linears, with ours, and after a reload."""
    results = []
    for change in (lambda: None, lambda: ENGINE.llm.collective_rpc("use_our_matmul"), lambda: reload(checkpoint())):
        change()
        with mock.patch.object(cpu, "call", wraps=cpu.call) as call:
            logprobs = greedy_logprobs()
        results.append((sum(one.args[0].startswith("matmul") for one in call.call_args_list), logprobs))
    return results


def test_cpu_linears_take_our_matmul_until_the_next_reload(in_engine):
    (before, stock), (during, ours), (after, _) = in_engine(matmul_calls_and_logprobs)
    assert before == after == 0 < during
    assert ours == pytest.approx(stock, abs=1e-5)


def first_tokens(seeds, sampling):
    with mock.patch.object(sampler, "draw_each", wraps=sampler.draw_each) as draw:
        completions = sample_all(ENGINE, [Request([5, 6, 7], seed, 1, sampling) for seed in seeds])
    assert draw.called
    return [(int(completion.tokens[0]), float(completion.logprobs[0])) for completion in completions]


def test_our_drawing_follows_the_stock_models_distribution_and_each_requests_seed(in_engine, tiny_model):
    sampling = Sampling(temperature=0.3, top_k=4)
    logits = stock_model(tiny_model("wide mixtral"))(torch.tensor([[5, 6, 7]])).logits[0, -1]
    top = (logits.detach() / sampling.temperature).topk(4)
    expected = dict(zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True))
    drawn = in_engine(first_tokens, range(1000), sampling)
    shares = {token: count / 1000 for token, count in Counter(token for token, _ in drawn).items()}
    assert shares == pytest.approx(expected, abs=0.05)
    assert {token: math.exp(logprob) for token, logprob in drawn} == pytest.approx(expected, abs=1e-4)
    alone = in_engine(first_tokens, range(500, 520), sampling)
    assert [token for token, _ in alone] == [token for token, _ in drawn[500:520]]


def counts_as_requests_run():
    """Returns the counts of two requests when they are added, after three steps, and at their end."""
    engine = ENGINE.llm.llm_engine
    for name in "ab":
        params = ENGINE._sampling_params(Request([5, 6, 7], 0, 8))
        engine.add_request(name, {"type": "token", "prompt_token_ids": [5, 6, 7]}, params)
    reports = [(vllm_compat.request_counts(ENGINE.llm), vllm_compat.sampled_so_far(ENGINE.llm))]
    for _ in range(3):
        engine.step()
    reports.append((vllm_compat.request_counts(ENGINE.llm), vllm_compat.sampled_so_far(ENGINE.llm)))
    while engine.has_unfinished_requests():
        engine.step()
    return [*reports, (vllm_compat.request_counts(ENGINE.llm), vllm_compat.sampled_so_far(ENGINE.llm))]


def test_requests_and_their_tokens_are_counted_between_steps(in_engine):
    added, running, finished = in_engine(counts_as_requests_run)
    assert added == ((0, 2), {"a": 0, "b": 0})
    assert running == ((2, 0), {"a": 3, "b": 3})
    assert finished == ((0, 0), {})


def transfer_engine_class():
    return type(transfer_engine()).__name__


def test_the_workers_transfer_engine_is_ours(in_engine):
    assert in_engine(transfer_engine_class) == "BucketTransfer"


def reported_and_held_names():
    return reload(checkpoint()), [name for name, _ in transfer_engine().model.named_parameters()]


def test_the_loader_reports_where_each_tensor_went(in_engine):
    reported, held = in_engine(reported_and_held_names)
    assert reported[f"{ATTENTION}.k_proj.weight"] == {f"{ATTENTION}.qkv_proj.weight"}
    assert {len(names) for names in reported.values()} == {1}
    assert set().union(*reported.values()) == {vllm_compat.reported_name(name) for name in held}


def parts_of(layer_name):
    layer = transfer_engine().model.get_submodule(layer_name)
    return [part.tolist() for part in vllm_compat.split_fused(layer, layer.weight)]


def test_a_fused_parameter_splits_into_the_checkpoints_tensors(in_engine, tiny_model):
    tensors = load_file(Path(tiny_model("wide mixtral"), "model.safetensors"))
    qkv = [tensors[f"{ATTENTION}.{part}_proj.weight"].tolist() for part in "qkv"]
    assert in_engine(parts_of, f"{ATTENTION}.qkv_proj") == qkv
    assert in_engine(parts_of, "model.norm") == [tensors["model.norm.weight"].tolist()]


def replicas_of_one_kv_head(tp_size):
    from vllm.model_executor.layers import linear

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: tp_size)
        layer = linear.QKVParallelLinear(hidden_size=64, head_size=32, total_num_heads=2, total_num_kv_heads=1)
    return vllm_compat.kv_head_replicas(layer)


@pytest.mark.parametrize("tp_size", [1, 2])
def test_ranks_share_a_single_kv_head(in_engine, tp_size):
    assert in_engine(replicas_of_one_kv_head, tp_size) == tp_size


def start_with_vllms_own_routes():
    from vllm import EngineArgs

    with pytest.raises(ValueError, match="AuxOutput") as caught:
        EngineArgs(model=ENGINE.config.model_name, enable_return_routed_experts=True).create_engine_config()
    return str(caught.value)


def test_vllms_own_routes_need_the_runner_that_a_cpu_lacks(in_engine):
    assert "requires Model Runner V2" in in_engine(start_with_vllms_own_routes)


def routes_as_on_a_gpu():
    """Returns where vLLM is told to begin each request's routes, and what is kept of those that it returns."""
    routes = VllmRoutes(ENGINE.llm, replace(ENGINE.config, on_gpu=True))
    starts = []
    results = []
    for name, start in (("asks", 1), ("does not", None)):
        request = Request([5, 6, 7], 0, 1, routes_from=start)
        params = ENGINE._sampling_params(request)
        routes.ask(name, request, params)
        starts.append(params.clone().routed_experts_prompt_start)
        results.append(finished_request(name, routed_experts=np.arange(8, dtype=np.uint16).reshape(2, 2, 2)))
    return starts, routes.take(results)


def finished_request(name, **fields):
    from vllm import CompletionOutput, RequestOutput

    return RequestOutput(name, None, [5, 6, 7], None, [CompletionOutput(0, "", [8], None, None, **fields)], True)


def test_vllms_own_routes_are_asked_for_and_read_by_its_fields(in_engine):
    starts, taken = in_engine(routes_as_on_a_gpu)
    assert starts == [1, 2]
    assert list(taken) == ["asks"]
    assert taken["asks"].tobytes() == bytes(range(8))


def empty_the_cache_with_vllms_routes_on(method, knows_it):
    """Gives the scheduler the connector that it has on a GPU, where it also has memory to free."""
    from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector

    core = ENGINE.llm.llm_engine.engine_core.engine_core
    with (
        mock.patch.object(core.scheduler, "aux_output_connector", AuxOutputSchedulerConnector()),
        mock.patch.object(core.model_executor, "sleep"),
        mock.patch.multiple(ENGINE, _routes=knows_it, _asleep=False),
    ):
        try:
            getattr(ENGINE, method)()
            return core.is_scheduler_paused()
        finally:
            core.resume_scheduler()


@pytest.mark.parametrize("method", ["sleep", "_reset_cache"])
def test_with_its_own_routes_vllm_must_be_paused_to_empty_its_cache(in_engine, method):
    assert in_engine(empty_the_cache_with_vllms_routes_on, method, True) == (method == "sleep")
    with pytest.raises(RuntimeError, match="after pause"):
        in_engine(empty_the_cache_with_vllms_routes_on, method, False)


def import_qwen3_5():
    from vllm.model_executor.models import qwen3_5, registry

    inspected_here = registry._run_in_subprocess(os.getpid) == os.getpid()
    has_no_empty_one = "torchvision" not in sys.modules or sys.modules["torchvision"].__spec__ is not None
    return hasattr(qwen3_5, "Qwen3_5ForCausalLM"), inspected_here, has_no_empty_one


def test_qwen3_5_is_imported_here_and_no_empty_torchvision_stays(in_engine):
    assert all(in_engine(import_qwen3_5))


def triton_logger_warns():
    from torch._library import triton

    return triton.logger.isEnabledFor(logging.WARNING)


def test_torchs_triton_logger_is_silenced(in_engine):
    assert not in_engine(triton_logger_warns)


def engine_deaths():
    from vllm.v1.engine.exceptions import EngineDeadError

    return [vllm_compat.is_engine_death(error) for error in (EngineDeadError(), RuntimeError("EngineDeadError"))]


def test_an_engines_death_is_known_by_its_type(in_engine):
    assert in_engine(engine_deaths) == [True, False]
