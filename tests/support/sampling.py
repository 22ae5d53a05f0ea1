"""Drives a started GRPO by hand."""

from collections import Counter
from dataclasses import replace

from nemo_rl_lite.generation.builtin.engine import TransformersEngine
from nemo_rl_lite.generation.engine import Progress, VersionSpan
from nemo_rl_lite.utils.event_loop import run_until

NOT_EXACT = "policy.generation.exact=false"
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


def sample_episodes(grpo, count):
    """Of the first example."""
    (episodes,) = run_until(grpo.rollouts.run(replace(grpo.plan(1, grpo.job.dataset.train[:1]), count=count)))
    return episodes


def script_replies(monkeypatch, reply_to):
    """Makes the built-in engine answer each prompt, a list of ids, with the ids that `reply_to` gives."""

    def advance(engine, requests):
        finished = {}
        for number, request in requests.items():
            ids = reply_to(list(map(int, request.prompt)))
            finished[number] = engine._maker.make(ids, [-1.0] * len(ids), False, [VersionSpan(0, engine.version)])
        return Progress(finished, waiting=0, tokens=0)

    monkeypatch.setattr(TransformersEngine, "advance", advance)


def sample_all(engine, requests):
    """Drives an engine in this thread until it has finished the requests."""
    finished = engine.advance(dict(enumerate(requests))).finished
    while len(finished) < len(requests):
        finished |= engine.advance({}).finished
    return [finished[number] for number in range(len(requests))]


def as_lists(completions):
    """Makes completions comparable, to the bit."""
    return [(one.tokens.tolist(), one.logprobs.tolist(), one.text, one.truncated) for one in completions]


def in_engines(grpo, function):
    return grpo.sampler._engines.apply(function)


def transport_of(engine):
    if hasattr(engine.weights, "transport"):
        return engine.weights.transport
    return engine.llm.collective_rpc(lambda worker: worker.weight_transfer_engine)[0].transport


def watch_scheduler(engine):
    """Counts in `engine.seen` what vLLM's scheduler does from now on."""
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule
    engine.seen = Counter()

    def watched(*arguments, **options):
        step = schedule(*arguments, **options)
        engine.seen["preemptions"] += len(step.preempted_req_ids)
        for request in step.scheduled_new_reqs:
            end = request.num_computed_tokens + step.num_scheduled_tokens[request.req_id]
            engine.seen["cache hits"] += request.num_computed_tokens > 0
            engine.seen["chunked prefills"] += end < len(request.prompt_token_ids)
        return step

    scheduler.schedule = watched
