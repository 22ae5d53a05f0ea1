"""Computes a run's reward: the weighted sum of built-in functions, reward models and the user's own functions."""

import asyncio
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from nemo_rl_lite.cluster.model import Model
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.model.pretrained import absolute_name
from nemo_rl_lite.model.reward_model import check_reward_model
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.episodes import Episode
from nemo_rl_lite.rollout.rewards import builtin, forms
from nemo_rl_lite.rollout.rewards.calling import accepted, calling_as_trl
from nemo_rl_lite.rollout.rewards.judge import Judge
from nemo_rl_lite.rollout.rewards.math.gold import check_gold_answers
from nemo_rl_lite.rollout.rewards.results import BadResult, numbers_in, read_result
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.event_loop import all_of
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.time_limit import TIMED_OUT
from nemo_rl_lite.utils.user_code import REGISTERED
from nemo_rl_lite.workers.functions import CallFailed, Function, FunctionCall
from nemo_rl_lite.workers.refit import RefitWorker

BUILT_IN = (*builtin.COMPARING, "format", "judge")
MODEL_PREFIX = "model:"
_FIRST_BACK_OFF_SECONDS = 0.5
_LONGEST_BACK_OFF_SECONDS = 30
_TEXT_READ_AS_MESSAGE = re.compile("string indices must be integers|'str' object has no attribute 'get'")
_MODEL_CHUNK = 256  # conversations for each worker in one call, which moves the model to the GPU and back


@dataclass
class _Term:
    """One of the rewards that are summed."""

    name: str  # in metrics
    text: str  # in the config
    label: str  # in messages
    form: forms.Form | Literal["comparing", "format", "judge", "model"]
    function: Function | None = None
    gets_text: bool = True  # if it has TRL's form and the prompts are text


class WeightedRewards:
    """Scores episodes with the section's `rewards`, weighted by its `reward_weights`."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._settings = calls.settings
        self._key = f"{calls.section}.rewards"
        self._pattern = self._compile_pattern()
        self._terms = [self._term(text) for text in self._settings.rewards]
        self.names = [term.name for term in self._terms]
        for name in self.names:
            if self.names.count(name) > 1:
                raise InputError(f"{self._key}: two are named {name}, and each needs a metric of its own")
        self.weights = dict(zip(self.names, self._settings.reward_weights or [1.0] * len(self.names), strict=True))
        self.has_models = any(term.form == "model" for term in self._terms)

    def _term(self, text: str) -> _Term:
        label = f"{self._key}: {text}"
        add = functools.partial(self._calls.add, "reward", "rewards", text)
        if text in BUILT_IN and text in REGISTERED["reward"]:
            raise InputError(f"{self._key}: {text} is built in, so register yours under another name")
        if text.startswith(MODEL_PREFIX):
            name = absolute_name(text.removeprefix(MODEL_PREFIX))
            check_reward_model(self._key, name)
            return _Term(Path(name).name, name, label, "model")
        if text in builtin.COMPARING:
            return _Term(text, text, label, "comparing", add(builtin.COMPARING[text]))
        if text == "format":
            return _Term(text, text, label, "format", add(functools.partial(builtin.format_reward, self._pattern)))
        if text == "judge":  # it only waits, and limits each of its attempts itself
            judge = Judge(self._settings.judge, self._settings.reward_timeout_seconds)
            return _Term(text, text, label, "judge", add(judge, in_driver=True, seconds=math.inf))
        function = self._calls.find("reward", "rewards", text, (*BUILT_IN, f"{MODEL_PREFIX}NAME"))
        form = forms.find_form(label, function)
        adapter = calling_as_trl if form == "TRL" else None
        return _Term(text.rpartition(":")[2], text, label, form, add(function, adapter=adapter))

    def _compile_pattern(self) -> re.Pattern[str]:
        try:
            return re.compile(self._settings.format_pattern, re.DOTALL)
        except re.error as error:
            raise InputError(f"{self._calls.section}.format_pattern: not a regular expression: {error}") from None

    def check_data(self, prompts: Sequence[Prompt]) -> None:
        """Checks that the examples have what the rewards need. An agent may never leave its reward to them."""
        for term in self._terms:
            if term.function and term.form == "TRL" and prompts:
                forms.check_columns(term.label, term.function.function, prompts[0])
            if term.text == "math" and not self._settings.agent:
                check_gold_answers(prompts, self._settings.reward_timeout_seconds, self._key)

    def load_models(self, policy: Model) -> None:
        self._workers = policy.workers
        for term in self._terms:
            if term.form == "model":
                self._workers.call(RefitWorker.load_reward_model, term.text, policy.config)

    async def score_episode(self, episode: Episode) -> None:
        """Applies the rewards that need only this episode."""
        single = [term for term in self._terms if term.function and term.form != "TRL"]
        await all_of(self._score_one(term, episode) for term in single)

    async def score_group(self, episodes: Sequence[Episode], step: int, last_step: int) -> None:
        """Applies the rewards of TRL's form, each in one call for a prompt's episodes."""
        batched = [term for term in self._terms if term.form == "TRL" and episodes]
        await all_of(self._score_batch(term, episodes, step, last_step) for term in batched)

    async def score_with_models(self, episodes: Sequence[Episode]) -> None:
        """Applies the reward models, to all of a rollout at once, on the training workers."""
        for term in self._terms:
            if term.form == "model":
                scores = await asyncio.to_thread(self._model_scores, term.text, episodes)
                for episode, score in zip(episodes, scores, strict=True):
                    if isinstance(score, str):
                        self._calls.fail(term.label, [episode], f"failed on {episode.prompt.place}: {score}")
                    else:
                        self._take(term, episode, score)

    def finish(self, episode: Episode) -> None:
        """Sums the parts in the config's order, which is not that of their arrival. With none, it masks the episode."""
        reward = episode.reward
        others = sorted(reward.parts.keys() - self.weights.keys())  # an environment's or an agent's
        reward.parts = {name: reward.parts[name] for name in (*self.names, *others) if name in reward.parts}
        reward.total = sum(self.weights.get(name, 1.0) * value for name, value in reward.parts.items())
        reward.masked |= self._settings.has_rewards and not reward.parts

    def _model_scores(self, name: str, episodes: Sequence[Episode]) -> list[float | str]:
        size = self._workers.size
        scores = []
        for start in range(0, len(episodes), size * _MODEL_CHUNK):
            chunk = episodes[start : start + size * _MODEL_CHUNK]
            # A reply's text already holds its calls.
            chats = [[{key: turn[key] for key in ("role", "content")} for turn in one.messages] for one in chunk]
            shares = self._workers.scatter(RefitWorker.score, [chats[rank::size] for rank in range(size)], name)
            scores += [shares[index % size][index // size] for index in range(len(chats))]
        return scores

    def _call_of(self, term: _Term, episode: Episode) -> FunctionCall:
        assert term.function
        call_with = functools.partial(self._calls.call_for, term.function, episode)
        prompt = episode.prompt
        if term.form == "comparing":
            if prompt.answer is None:  # the data is checked beforehand, unless there is an agent
                raise CallFailed("the agent gave no reward, and the example has no answer to compare with")
            return call_with(episode.opened_reasoning + episode.reply, prompt.answer)
        if term.form == "format":
            return call_with(episode.reply, episode.opened_reasoning)
        if term.form == "judge":
            return call_with(episode.messages[:-1], episode.reply, prompt.answer, prompt.row)
        if term.form == "verl":
            return call_with(kwargs=accepted(term.function.function, forms.verl_arguments(episode)))
        return call_with(*forms.our_arguments(episode))

    async def _with_retries(self, make_call: Callable[[], FunctionCall]) -> Any:
        for attempt in range(self._settings.reward_retries):
            try:
                return await self._calls.run(make_call())
            except CallFailed:
                await asyncio.sleep(min(_FIRST_BACK_OFF_SECONDS * 2**attempt, _LONGEST_BACK_OFF_SECONDS))
        return await self._calls.run(make_call())

    async def _score_one(self, term: _Term, episode: Episode) -> None:
        try:
            value = await self._with_retries(functools.partial(self._call_of, term, episode))
        except CallFailed as failure:
            self._calls.fail(term.label, [episode], f"failed on {episode.prompt.place}: {failure}")
        else:
            self._take(term, episode, value)

    async def _score_batch(self, term: _Term, episodes: Sequence[Episode], step: int, last_step: int) -> None:
        place = episodes[0].prompt.place
        as_text = term.gets_text and isinstance(episodes[0].prompt.row.get("prompt"), str)

        def make_call() -> FunctionCall:
            assert term.function
            arguments = forms.trl_arguments(episodes, as_text, step, last_step)
            return self._calls.call_for(term.function, episodes[0], arguments)

        try:
            result = await self._with_retries(make_call)
        except CallFailed as failure:
            if not (as_text and await self._reads_messages(make_call(), failure)):
                self._calls.fail(term.label, episodes, f"failed on {place}: {failure}")
                return
            if term.gets_text:
                say(f"{term.label} reads messages, so it gets those, although the data's prompts are text")
            term.gets_text = False
            await self._score_batch(term, episodes, step, last_step)
            return
        values, logged = ([TIMED_OUT] * len(episodes), {}) if result is TIMED_OUT else result
        is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", None) == 1
        if not is_sequence or len(values) != len(episodes):
            problem = BadResult(values, f"a list with a reward for each of the {len(episodes)} completions")
            self._calls.fail(term.label, episodes, f"{problem.given} on {place}; {problem.expected}")
            return
        for episode, value in zip(episodes, values, strict=True):
            episode.reward.extras |= {f"{term.name}/{name}": extra for name, extra in numbers_in(logged).items()}
            self._take(term, episode, value)

    async def _reads_messages(self, call: FunctionCall, failure: CallFailed) -> bool:
        """Tells whether a function of TRL's form failed on text because it expects messages."""
        if "string index out of range" in str(failure):  # an empty reply fails either kind, so it is filled
            (arguments,) = call.args
            filled = arguments | {"completions": [text or " " for text in arguments["completions"]]}
            try:
                await self._calls.run(replace(call, args=(filled,)))
            except CallFailed as second:
                failure = second
        return bool(_TEXT_READ_AS_MESSAGE.search(str(failure)))

    def _take(self, term: _Term, episode: Episode, value: Any) -> None:
        reward = episode.reward
        if value is TIMED_OUT:
            reward.timeouts += 1
            reward.masked = True
            return
        try:
            # In our own form, None is far more often a missing `return` than a choice.
            score, extras = read_result(value, may_be_none=term.form in ("TRL", "verl"))
        except BadResult as problem:
            self._calls.fail(term.label, [episode], f"{problem.given} on {episode.prompt.place}; {problem.expected}")
            return
        reward.extras |= {f"{term.name}/{name}": extra for name, extra in extras.items()}
        if score is not None:
            reward.add(term.name, score)
