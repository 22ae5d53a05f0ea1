"""Runs real rollouts on a sampler that gives prepared replies, since a tiny model cannot be asked to call a tool."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np

from nemo_rl_lite.config.rollout import RolloutSettings
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.generation.engine import Completion, VersionSpan
from nemo_rl_lite.ops.sampling import PLAIN
from nemo_rl_lite.rollout.rollouts import RolloutPlan, Rollouts
from nemo_rl_lite.rollout.tools import tool_schemas
from nemo_rl_lite.utils.event_loop import run_until
from tests.support.templates import family_tokenizer

QUESTION = [{"role": "user", "content": "What is 12 + 7?"}]


class Unfinished(str):
    """A reply that is cut off at the length limit."""


def spelt_out(tokenizer, text):
    """Returns a token for each character, which is not how the text would be tokenized again."""
    return [token for character in text for token in tokenizer.encode(character, add_special_tokens=False)]


class ScriptedSampler:
    """Gives the replies in order, and then the last again and again. One that is an exception is raised."""

    def __init__(self, tokenizer, replies):
        self.tokenizer = tokenizer
        self.replies = replies
        self.requests = []
        self.completions = []
        self.dispatcher = self
        self.sampled_tokens = 0
        self.generation = SimpleNamespace(max_new_tokens=500)

    def submit(self, requests, homes):
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        future = Future()
        if isinstance(reply, Exception):
            future.set_exception(reply)
            return future
        truncated = isinstance(reply, Unfinished)
        tokens = np.array(spelt_out(self.tokenizer, reply) + [self.tokenizer.eos_token_id] * (not truncated), np.int32)
        logprobs = np.full(len(tokens), -len(self.requests), np.float32)
        self.completions.append(Completion(tokens, logprobs, str(reply), truncated, [VersionSpan(0, 0)]))
        future.set_result(self.completions[-1])
        return future


def play(replies, count=1, template="qwen2_5", max_length=4000, response_template=None, **settings):
    """Returns `count` episodes of one prompt, and their sampler."""
    settings = RolloutSettings(**{"rewards": ["exact_match"]} | settings)
    encoder = ChatEncoder(family_tokenizer(template), {})
    tools = tool_schemas(settings, "grpo") or None
    prompt = Prompt(encoder.prompt_ids(QUESTION, tools), QUESTION, tools, {"question": QUESTION}, "19", "row 1")
    sampler = ScriptedSampler(encoder.tokenizer, replies)
    rollouts = Rollouts(settings, "grpo")
    rollouts.prepare(encoder, response_template, max_length, last_step=1)
    rollouts.start(sampler, SimpleNamespace(workers=None), None, count)
    try:
        (episodes,) = run_until(rollouts.run(RolloutPlan("Rollout", (1,), [prompt], count, PLAIN)))
    finally:
        rollouts.stop()
    return episodes, sampler


def assert_holds_what_was_sampled(episodes, sampler):
    """Each reply is trained on once, with its own ids, after the very ids that it was sampled after."""
    trained = []
    for branch in (branch for episode in episodes for branch in episode.branches):
        edges = np.flatnonzero(np.diff([False, *branch.sampled, False])) + len(branch.prompt)
        ids = [int(token) for token in branch.ids]
        trained += [(ids[:start], ids[start:stop]) for start, stop in edges.reshape(-1, 2)]
        assert len(branch.logprobs) == len(branch.versions) == branch.sampled.sum()
    pairs = zip(sampler.requests, sampler.completions, strict=True)
    assert sorted(trained) == sorted((request.prompt.tolist(), reply.tokens.tolist()) for request, reply in pairs)
