"""The judge, against a server of the test's own on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nemo_rl_lite.rollout.episodes import Reward
from nemo_rl_lite.rollout.rewards.judge import read_verdict
from nemo_rl_lite.utils.errors import RewardError
from nemo_rl_lite.workers.functions import CallFailed
from tests.rewards.support import example, scored, started, totals


class Handler(BaseHTTPRequestHandler):
    """Answers with the next of the server's `script`: a status, a verdict, a whole body, or None to stay silent."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(request | {"path": self.path, "key": self.headers["Authorization"], "at": time.time()})
        answer = self.server.script.pop(0)
        if answer is None:
            self.server.ending.wait(60)
            return
        status = 200
        if isinstance(answer, int):
            status, answer = answer, {"error": {"message": "not now"}}
        if isinstance(answer, str):
            answer = {"choices": [{"index": 0, "message": {"role": "assistant", "content": answer}}]}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.ending = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.ending.set()
        server.shutdown()


def judge_of(server, *script, judge=(), **settings):
    server.script = list(script)
    judge = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "wise"} | dict(judge)
    return started(rewards=["judge"], judge=judge, **settings)


def test_the_judge_backs_off_after_a_429_and_a_503(server):
    assert totals(scored(judge_of(server, 429, 503, "Fine.\nScore: 0.75"), example(), "four")) == [0.75]
    first, second, third = server.seen
    assert second["at"] - first["at"] > 0.3
    assert third["at"] - second["at"] > 0.6
    assert (third["path"], third["model"], third["temperature"]) == ("/v1/chat/completions", "wise", 0)
    assert "user: 2 + 2?\n\nAnd the assistant's reply:\n\nfour\n" in third["messages"][0]["content"]


def test_the_prompt_is_filled_in_once_and_the_key_is_sent(server, monkeypatch):
    monkeypatch.setenv("MY_JUDGE", "a-made-up-key")
    judge = {"prompt": '{completion} {answer} {level} {other} {"score": 1}', "api_key_variable": "MY_JUDGE"}
    assert totals(scored(judge_of(server, "Yes", judge=judge), example(level=3), "{answer}")) == [1]
    (request,) = server.seen
    assert request["messages"] == [{"role": "user", "content": '{answer} 4 3 {other} {"score": 1}'}]
    assert request["key"] == "Bearer a-made-up-key"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([429, 429], "/v1: Error code: 429"),
        ([401], "/v1: Error code: 401"),
        (["Hard to say"], "the judge gave 'Hard to say'"),
        ([{"detail": "no such route"}], "/v1 gave no chat completion"),
    ],
)
def test_a_failure_names_the_example_and_the_cause(server, script, message):
    with pytest.raises(RewardError, match=f"judge failed on a.jsonl, line 7: .*{message}"):
        scored(judge_of(server, *script, judge={"max_retries": 1}), example(), "4")
    assert len(server.seen) == len(script)


def test_a_silent_judge_times_out(server):
    rewards = judge_of(server, None, judge={"max_retries": 0}, reward_timeout_seconds=0.5)
    assert scored(rewards, example(), "4") == [Reward(timeouts=1, masked=True)]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("Step 1 is wrong, and 2 is right.\n**Score:** 0.5", 0.5),
        ("A score: 1 would be too kind. Score: -2.", -2),
        ('{"score": 7, "of": 10}', 7),
        ("Rating: [[8]]", 8),
        ("<think>Score: 1</think>\\boxed{0}", 0),
        ("7/10", 7),
        ("No.", 0),
    ],
)
def test_verdicts(text, score):
    assert read_verdict(text) == score


@pytest.mark.parametrize(
    "text", ["", "It has 3 mistakes", "<think>Score: 1", "Score: 0,5", "Score: 0.5,7", "Yes and no"]
)
def test_a_score_is_not_guessed(text):
    with pytest.raises(CallFailed, match="has no `Score: NUMBER`"):
        read_verdict(text)
