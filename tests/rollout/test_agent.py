"""Agents that use the official client, against the real endpoint and a scripted sampler."""

import asyncio
import json
import time
from urllib.parse import urlsplit

import openai
import psutil
import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.rollout.agent.endpoint import MAX_REQUEST_BYTES
from nemo_rl_lite.utils.errors import RewardError
from tests.rollout.scripted import QUESTION, Unfinished, assert_holds_what_was_sampled, play
from tests.rollout.test_tools import call, named, schemas

TOOLS = schemas(*named("divide"))


def user(text):
    return {"role": "user", "content": text}


def play_with(program, replies=("19",), **settings):
    """Runs `program(client)` as a plain agent. An assertion that fails in it stops the rollout."""

    @rl.register_agent("agent")
    def agent(base_url, api_key, row):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            return program(client)

    return play(replies, **{"agent": "agent"} | settings)


def ask(client, messages=QUESTION, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def refusal(request):
    """Returns the status and the error of a request, which must be refused in OpenAI's shape."""
    with pytest.raises(openai.APIStatusError) as raised:
        request()
    (error,) = raised.value.response.json().values()
    assert raised.value.body == error
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["message"]
    assert error["type"] == "invalid_request_error"
    return raised.value.status_code, error


@pytest.mark.parametrize("as_sent_back", [lambda message: message, lambda message: message.model_dump()])
def test_a_tool_loop_is_one_sequence_of_the_sampled_ids(as_sent_back):
    def program(client):
        first = ask(client, tools=TOOLS).choices[0]
        assert (first.finish_reason, first.message.content) == ("tool_calls", None)
        messages = [*QUESTION, as_sent_back(first.message)]
        for one in first.message.tool_calls:
            arguments = json.loads(one.function.arguments)
            messages.append({"role": "tool", "tool_call_id": one.id, "content": str(arguments["a"] / arguments["b"])})
        last = ask(client, messages, tools=TOOLS)
        assert (last.choices[0].finish_reason, last.choices[0].message.content) == ("stop", "19")
        assert last.usage.completion_tokens == 3
        return 0.5

    calls = [{"a": 9.5, "b": 0.5}, {"a": 1, "b": 4}]
    (episode,), sampler = play_with(program, ["\n".join(call("divide", **one) for one in calls), "19"])
    assert (len(episode.branches), episode.tool_calls, episode.reward.parts) == (1, 2, {"agent": 0.5})
    assert_holds_what_was_sampled([episode], sampler)
    calling = {"role": "assistant", "tool_calls": [{"name": "divide", "arguments": one} for one in calls]}
    chat = [*QUESTION, calling, {"role": "tool", "content": "19.0"}, {"role": "tool", "content": "0.25"}]
    stock = sampler.tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
    assert sampler.tokenizer.decode(sampler.requests[1].prompt) == stock


@pytest.mark.parametrize(
    "reply",
    [
        "",
        " padded \n",
        "<think>\nHm\n</think>\n\nSo",
        Unfinished("<think>\nHm"),
        "<tool_call>{broken</tool_call>",
        call("divide", a=float("nan"), b=1e400),
        call("divide", a="\ud800"),
        call("\ud800"),
        call(""),
    ],
    ids=ascii,
)
def test_whatever_the_model_says_can_be_sent_back_and_is_continued_as_sampled(reply):
    def program(client):
        message = ask(client, tools=TOOLS).choices[0].message
        sent = message.model_dump(include={"role", "content", "tool_calls"})
        ask(client, [*QUESTION, sent, user("Go on")], tools=TOOLS)

    (episode,), sampler = play_with(program, [reply, "19"], template="qwen3")
    assert (len(episode.branches), episode.reward.parts) == (1, {"exact_match": 1})
    assert_holds_what_was_sampled([episode], sampler)


def test_a_reply_that_was_asked_for_again_is_continued_from_its_latest_tokens():
    def program(client):
        ask(client)
        message = ask(client).choices[0].message
        assert (message.content, message.reasoning_content) == ("So", "Second")
        ask(client, [*QUESTION, {"role": "assistant", "content": "So"}, user("Go on")])

    _, sampler = play_with(program, ["<think>First</think>So", "<think>Second</think>So", "19"], template="qwen3")
    assert sampler.requests[0].seed != sampler.requests[1].seed
    assert "Second" in sampler.tokenizer.decode(sampler.requests[2].prompt)


def test_the_branches_do_not_depend_on_which_fork_came_first():
    def layout(*questions):
        def program(client):
            first = ask(client).choices[0].message
            for question in questions:
                ask(client, [*QUESTION, first, user(question)])

        (episode,), sampler = play_with(program)
        assert_holds_what_was_sampled([episode], sampler)
        return [(branch.ids.tolist(), branch.sampled.tolist()) for branch in episode.branches]

    assert layout("Why?", "Sure?") == layout("Sure?", "Why?")


def test_streams_choices_stops_and_limits(capsys):
    def program(client):
        assert [model.id for model in client.models.list()] == ["policy"]
        with client.chat.completions.stream(model="any", messages=QUESTION, tools=TOOLS) as stream:
            (called,) = stream.get_final_completion().choices[0].message.tool_calls
        assert (called.function.name, json.loads(called.function.arguments)) == ("divide", {"a": 1, "b": 2})
        choices = ask(client, n=2, stop="!", max_tokens=7, temperature=0).choices
        assert [(one.message.content, one.finish_reason) for one in choices] == [("a", "stop"), ("b", "length")]
        assert ask(client, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None

    episodes, sampler = play_with(program, [call("divide", a=1, b=2), "a!", Unfinished("b"), call("divide", a=1, b=2)])
    assert [(one.max_new_tokens, one.stop_strings) for one in sampler.requests[1:3]] == [(7, ["!"])] * 2
    assert "set temperature, which is ignored" in "".join(capsys.readouterr())
    assert_holds_what_was_sampled(episodes, sampler)


def test_a_clients_retry_gets_the_first_attempts_reply():
    def program(client):
        assert ask(client).id == ask(client, extra_headers={"x-stainless-retry-count": "1"}).id

    _, sampler = play_with(program)
    assert len(sampler.requests) == 1


def test_it_listens_on_loopback_only_and_not_after_the_run():
    def listening():
        return {one.laddr for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}

    before = listening()

    def program(client):
        assert listening() - before == {("127.0.0.1", urlsplit(str(client.base_url)).port)}
        ask(client)

    (episode,), _ = play_with(program)
    assert episode.turns == 1
    assert listening() == before


def test_a_key_is_one_episodes_and_ends_with_it():
    keys = []

    def program(client):
        for key in ("wrong", client.api_key[:-1], *keys):
            other = client.with_options(api_key=key)
            for request in (lambda other=other: ask(other), other.models.list):
                status, error = refusal(request)
                assert (status, error["code"]) == (401, "invalid_api_key")
        assert refusal(lambda: ask(client, extra_headers={"Authorization": openai.Omit()}))[0] == 401
        keys.append(client.api_key)
        ask(client)

    _, sampler = play_with(program, count=2, max_concurrent_agents=1)
    assert len(set(keys)) == len(sampler.requests) == 2


BAD_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{"}}]}
MALFORMED = [
    ({"messages": []}, "messages"),
    ({"messages": "Hello"}, "messages"),
    ({"messages": [{"content": "Hello"}]}, "messages"),
    ({"messages": [{"role": "king", "content": "Hello"}]}, "messages"),
    ({"messages": [{"role": "user"}]}, "messages"),
    ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "messages"),
    ({"messages": [*QUESTION, BAD_CALL]}, "messages"),
    ({"messages": [*QUESTION, {"role": "assistant", "tool_calls": [{"id": [1], "name": "f"}]}]}, "messages"),
    ({"chat_template_kwargs": {"tokenize": True}}, "messages"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"n": 1000}, "n"),
    ({"stop": [""]}, "stop"),
]


def test_an_oversized_or_malformed_request_is_refused_and_the_episode_goes_on():
    def program(client):
        def post(content, path="/chat/completions"):
            return refusal(lambda: client.post(path, cast_to=object, content=content))

        for fields, param in MALFORMED:
            status, error = post(json.dumps({"messages": QUESTION} | fields).encode())
            assert (status, error["param"]) == (400, param), fields
        for content in (b"", b"{", b"[]", b"\xff", b"[" * 10_000):
            assert post(content)[0] == 400
        assert refusal(lambda: ask(client, [user("x" * MAX_REQUEST_BYTES)]))[0] == 413
        assert post(iter([b" " * MAX_REQUEST_BYTES, b"{}"]))[0] == 413  # of no stated length
        assert post(b"{}", "/embeddings")[0] == 404
        ask(client)

    (episode,), sampler = play_with(program)
    assert (len(sampler.requests), episode.truncated, episode.reward.total) == (1, False, 1)


@pytest.mark.parametrize(("text", "code"), [("Again", "max_turns_exceeded"), ("x" * 5000, "context_length_exceeded")])
@pytest.mark.parametrize("catches", [False, True])
def test_an_episode_out_of_room_is_truncated(text, code, catches):
    def program(client):
        ask(client)
        ask(client)
        if not catches:
            ask(client, [user(text)])
        status, error = refusal(lambda: ask(client, [user(text)]))
        assert (status, error["code"]) == (400, code)
        return -1

    (episode,), _ = play_with(program, max_rollout_turns=2)
    assert (episode.turns, episode.truncated, episode.reward.total) == (2, True, -1 if catches else 1)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda client: ask(client) and 1 / 0, "ZeroDivisionError"),
        (lambda client: ask(client) and "A", "finite number"),
    ],
)
def test_a_failure_stops_the_run_or_masks_the_episode(program, message):
    with pytest.raises(RewardError, match=f"grpo.agent: agent .*{message}"):
        play_with(program)
    (episode,), _ = play_with(program, on_reward_error="skip")
    assert episode.reward.masked


def test_an_agent_that_hangs_or_asks_nothing_is_masked():
    async def waits(base_url, api_key, row):
        await asyncio.sleep(60)

    for agent, timeouts in ((waits, 1), (lambda *_: time.sleep(60), 1), (lambda *_: 1.0, 0)):
        rl.register_agent("agent")(agent)
        (episode,), _ = play(["19"], agent="agent", reward_timeout_seconds=0.5)
        assert (episode.reward.masked, episode.reward.timeouts) == (True, timeouts)


def test_an_async_agent_works_where_a_loop_is_running_as_in_jupyter():
    @rl.register_agent("agent")
    async def agent(base_url, api_key, row):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            return int((await ask(client, row["question"])).choices[0].message.content)

    async def cell():
        return play(["19"], agent="agent")

    (episode,), _ = asyncio.run(cell())
    assert episode.reward.total == 19


def test_the_samplers_failure_is_not_blamed_on_the_agent():
    with pytest.raises(rl.RunError, match=r"^engine$"):
        play_with(ask, [rl.RunError("engine")], on_reward_error="skip")
