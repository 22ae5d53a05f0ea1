"""Runs an episode turn by turn: the model replies, and its tools or its environment answer."""

from contextlib import nullcontext

from nemo_rl_lite.cluster.dispatch import Home
from nemo_rl_lite.data.chat.encoder import ChatEncoder
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.chat.parsing import ParsedReply, ReplyParser
from nemo_rl_lite.data.chat.responses import response_ids
from nemo_rl_lite.data.readers.rows import BadExample, size_of
from nemo_rl_lite.rollout.calls import Calls
from nemo_rl_lite.rollout.environments import Environment
from nemo_rl_lite.rollout.episodes import Branch, Episode
from nemo_rl_lite.rollout.requests import Requests
from nemo_rl_lite.rollout.tools import Toolbox

MAX_RESPONSE_CHARACTERS = 1 << 20  # in a turn's responses; tokenizing takes hundreds of bytes for each


class Dialogue:
    def __init__(self, calls: Calls) -> None:
        settings = calls.settings
        self._calls = calls
        self._toolbox = Toolbox(calls) if settings.tools else None
        self._environment = Environment(calls, settings.environment) if settings.environment else None

    def prepare(self, encoder: ChatEncoder, response_template: str | None) -> None:
        self._encoder = encoder
        self._parser = ReplyParser(encoder, response_template) if self._toolbox or self._environment else None
        if self._toolbox and self._parser:
            self._parser.require_calls(f"{self._calls.section}.tools")

    async def play(self, episode: Episode, requests: Requests, home: Home) -> None:
        """Samples an episode to its end."""
        with requests.running():
            async with self._environment.serving(episode) if self._environment else nullcontext():
                if not episode.reward.masked:
                    await self._take_turns(episode, requests, home)

    async def _take_turns(self, episode: Episode, requests: Requests, home: Home) -> None:
        branch = Branch(episode.prompt.ids)
        episode.branches.append(branch)
        as_sampled = list(episode.messages)  # the replies as plain text, which is how their tokens stay
        while True:
            parsed = await self._reply(episode, branch, requests, home)
            as_sampled.append({"role": "assistant", "content": episode.reply})
            response = [] if episode.truncated else await self._respond(episode, parsed)
            ids = self._encode(episode, as_sampled, response) if response else None
            if ids is None:
                return
            if len(branch) + len(ids) >= requests.max_length:
                episode.truncated = True
                return
            branch.add_context(ids)
            episode.messages += response
            as_sampled += response

    async def _reply(self, episode: Episode, branch: Branch, requests: Requests, home: Home) -> ParsedReply | None:
        ids = branch.ids
        completion = await requests.generate((*episode.stream, episode.turns), home, ids, known_routes=branch.routed)
        branch.add_reply(completion)
        branch.add_routes(completion)
        episode.opened_reasoning = self._encoder.opened_reasoning(ids)
        episode.turns += 1
        episode.truncated = completion.truncated
        episode.messages.append({"role": "assistant", "content": completion.text})
        if not (self._parser and episode.prompt.tools):
            return None
        parsed = self._parser.parse(ids, completion.text, int(completion.tokens[-1]), episode.prompt.tools)
        if parsed.calls:
            episode.messages[-1]["tool_calls"] = parsed.calls
        return parsed

    async def _respond(self, episode: Episode, parsed: ParsedReply | None) -> list[Message]:
        """Returns what answers the last reply, or nothing if the episode ends with it."""
        is_last = episode.turns >= self._calls.settings.turn_limit
        if self._toolbox and parsed and (parsed.calls or parsed.problem):
            return [] if is_last else await self._toolbox.answer(episode, parsed)
        if self._environment is None or (is_last and not self._environment.has_state):
            return []
        response = await self._environment.respond(episode)  # a class sees the last reply too, to reward it
        return [] if is_last else response

    def _encode(self, episode: Episode, as_sampled: list[Message], response: list[Message]) -> list[int] | None:
        """Tokenizes a response. Returns None if the episode has to end instead."""
        prompt = episode.prompt
        is_from_tools = self._toolbox is not None and response[0]["role"] == "tool"
        size = size_of(response)
        if size > MAX_RESPONSE_CHARACTERS and is_from_tools:  # the model chose the call, and no context has the room
            episode.truncated = True
            return None
        try:
            if size > MAX_RESPONSE_CHARACTERS:
                raise BadExample(f"gave {size:,} characters, over the limit of {MAX_RESPONSE_CHARACTERS:,}")
            encoder = self._encoder.with_kwargs(prompt.template_kwargs)
            return response_ids(encoder, as_sampled, response, prompt.tools, int(episode.branches[0].tokens[-1]))
        except BadExample as problem:
            label = (
                f"{self._calls.section}.tools" if is_from_tools or not self._environment else self._environment.label
            )
            self._calls.fail(label, [episode], f"on {prompt.place}: {problem}")
            return None
