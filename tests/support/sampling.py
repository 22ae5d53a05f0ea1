"""Drives a started GRPO by hand."""

from collections import Counter

ON_RAY = [
    "cluster.launcher=ray",
    "policy.generation.vllm_cfg.cpu_kv_cache_mib=64",
    "policy.max_total_sequence_length=96",
]


def take_step(grpo):
    """On the same examples each time."""
    take_step.steps[grpo] += 1
    grpo.job.folder.path.mkdir(exist_ok=True)
    result = grpo.step(take_step.steps[grpo], list(grpo.job.dataset.train[:3]), 3e-3)
    grpo.check(take_step.steps[grpo], result)
    return result.metrics


take_step.steps = Counter()


def in_engines(grpo, function):
    return grpo.sampler._engines.apply(function)


def vllm_transfer(engine):
    return engine.llm.collective_rpc(lambda worker: worker.weight_transfer_engine)[0]
