"""Turns an agent's requests into an episode's branches of tokens.

A request that repeats an earlier reply continues from that reply's tokens, as they were sampled. Any other is tokenized
afresh. Either way a reply is trained on once, in exactly the context that it was sampled in.
"""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nemo_rl_lite.cluster.dispatch import Home
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Message, Tools
from nemo_rl_lite.data.chat.parsing import ReplyParser
from nemo_rl_lite.data.chat.responses import response_ids
from nemo_rl_lite.data.readers.rows import BadExample
from nemo_rl_lite.generation.engine import Completion
from nemo_rl_lite.rollout.agent.protocol import ApiError, ChatRequest, Choice
from nemo_rl_lite.rollout.episodes import Branch, Episode
from nemo_rl_lite.rollout.requests import Requests
from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.event_loop import all_of


@dataclass(frozen=True, eq=False)
class _Turn:
    """A reply that the agent has been given."""

    gist: list[Any]  # of the request's tools and variables, its messages and the reply
    as_sampled: list[Message]  # those messages, with each of our replies as its plain text
    context: "_Context"
    completion: Completion

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.context.ids, self.completion.tokens])

    @property
    def earlier_replies(self) -> list[Completion]:
        """Those that its context holds, in order."""
        replies = []
        turn = self.context.parent
        while turn:
            replies.append(turn.completion)
            turn = turn.context.parent
        return replies[::-1]


class _Context(NamedTuple):
    """What a request's replies are sampled after."""

    parent: _Turn | None
    prompt: list[int]  # of the first turn that it continues, or its own
    ids: np.ndarray  # all of it
    gist: list[Any]
    as_sampled: list[Message]


def _gist(message: Message) -> tuple[Any, ...]:
    """Returns what makes a message the same one. Clients drop a reply's reasoning, and may rename its calls."""
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return message["role"], content, [call["function"] for call in message.get("tool_calls", ())]


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Names each result's tool. In OpenAI's API it has only its call's id."""
    calls = [call for one in messages for call in one.get("tool_calls", ())]
    if not all(isinstance(call.get("id", ""), str) for call in calls):
        raise BadExample("has a tool call whose id is not text")
    names = {call.get("id"): call["function"]["name"] for call in calls}
    names.pop(None, None)
    return [{"name": names[one["tool_call_id"]]} | one if one.get("tool_call_id") in names else one for one in messages]


class History:
    def __init__(
        self, episode: Episode, encoder: ChatEncoder, parser: ReplyParser, requests: Requests, home: Home, turns: int
    ) -> None:
        self._episode = episode
        self._encoder = encoder
        self._parser = parser
        self._requests = requests
        self._home = home
        self._turns_left = turns
        self._turns: list[_Turn] = []
        self._repeats: Counter[int] = Counter()  # how often each context has been sampled from
        self.is_exhausted = False  # it has refused a request for want of tokens or turns

    async def complete(self, request: ChatRequest, messages: list[Message]) -> list[Choice]:
        """Samples a request's replies, and counts them in the episode. Raises ApiError if it refuses."""
        try:
            context = self._context(request, _with_tool_names(messages))
        except (BadExample, InputError) as problem:
            raise ApiError(400, f"The request {problem}", param="messages") from None
        ids = context.ids
        count = request.n or 1
        self._check_room(len(ids), count)

        # Seeds follow the context, and not the order of arrival, which concurrent requests do not repeat.
        digest = zlib.crc32(ids.tobytes())
        first = self._repeats[digest]
        self._repeats[digest] += count
        limit = request.max_completion_tokens or request.max_tokens
        streams = [(*self._episode.stream, digest, first + index) for index in range(count)]
        routed = len(context.parent.ids) - 1 if context.parent else 0
        stops = request.stop_strings
        sampling = [self._requests.generate(stream, self._home, ids, limit, stops, routed) for stream in streams]
        return [self._record(request, context, completion) for completion in await all_of(sampling)]

    def branches(self) -> list[Branch]:
        """Lays the replies out as sequences, in a way that does not depend on the order in which they arrived."""
        branches = []
        ending_with: dict[_Turn | None, Branch] = {}
        for turn in sorted(self._turns, key=lambda turn: turn.ids.tobytes()):  # so each comes after its parent
            branch = ending_with.pop(turn.context.parent, None)
            if branch is None:
                branch = Branch(turn.context.prompt)
                branches.append(branch)
                for reply in turn.earlier_replies:
                    branch.add_routes(reply)
            branch.add_context(turn.context.ids[len(branch) :])
            branch.add_reply(turn.completion)
            branch.add_routes(turn.completion)
            ending_with[turn] = branch
        return branches

    def _check_room(self, length: int, replies: int) -> None:
        limit = self._requests.max_length
        if length < limit and replies <= self._turns_left:
            self._turns_left -= replies
            return
        self.is_exhausted = True
        if length < limit:
            raise ApiError(400, "This episode has had all its replies (max_rollout_turns)", "max_turns_exceeded")
        problem = f"This model's maximum context length is {limit} tokens, and the messages take {length}"
        raise ApiError(400, problem, "context_length_exceeded", "messages")

    def _context(self, request: ChatRequest, messages: list[Message]) -> _Context:
        tools = request.tool_schemas
        if tools:
            self._parser.require_calls("has tools")
        kwargs = self._episode.prompt.template_kwargs | (request.chat_template_kwargs or {})
        encoder = self._encoder.with_kwargs(kwargs)
        gist = [json.dumps([tools, kwargs], sort_keys=True), *map(_gist, messages)]
        earlier = [turn for turn in self._turns if len(turn.gist) < len(gist) and gist[: len(turn.gist)] == turn.gist]
        if not earlier:
            ids = encoder.prompt_ids(messages, tools)
            encoder.notes.clear()
            return _Context(None, ids, np.asarray(ids, np.int32), gist, messages)
        parent = max(reversed(earlier), key=lambda turn: len(turn.gist))  # of replies that read alike, the latest
        added = messages[len(parent.as_sampled) :]
        last_token = int(parent.completion.tokens[-1])
        ids = response_ids(encoder, parent.as_sampled, added, tools, last_token)
        whole = np.concatenate([parent.ids, np.asarray(ids, np.int32)])
        return _Context(parent, parent.context.prompt, whole, gist, parent.as_sampled + added)

    def _message(self, request: ChatRequest, ids: Any, completion: Completion) -> Message:
        """Returns a reply as the agent gets it."""
        text = completion.text
        for stop in request.stop_strings:
            text = text.partition(stop)[0]
        tools: Tools = None if request.tool_choice == "none" else request.tool_schemas
        parsed = self._parser.parse(ids, text, int(completion.tokens[-1]), tools)
        if parsed.calls and not tools:
            return {"role": "assistant", "content": text}
        message: Message = {"role": "assistant", "content": parsed.content}
        if parsed.reasoning:
            message["reasoning_content"] = parsed.reasoning
        if parsed.calls:  # nine letters or digits, which is all that Mistral's templates take
            numbered = enumerate(parsed.calls)
            message["tool_calls"] = [{"id": f"c{len(self._turns):04}{n:04}"} | call for n, call in numbered]
        return message

    def _record(self, request: ChatRequest, context: _Context, completion: Completion) -> Choice:
        episode = self._episode
        ids = context.ids
        message = self._message(request, ids, completion)
        as_sampled = [*context.as_sampled, {"role": "assistant", "content": completion.text}]
        self._turns.append(_Turn([*context.gist, _gist(message)], as_sampled, context, completion))
        episode.messages = as_sampled
        episode.opened_reasoning = self._encoder.opened_reasoning(ids)
        episode.turns += 1
        episode.tool_calls += len(message.get("tool_calls", ()))
        episode.truncated = completion.truncated
        return Choice(message, completion.truncated, len(ids), len(completion.tokens))
