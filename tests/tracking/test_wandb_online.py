"""wandb's real client, online, against a stand-in for its server on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb

from nemo_rl_lite.cli import main
from nemo_rl_lite.tracking import wandb_client, wandb_run
from tests.support.marks import long
from tests.support.resuming import after_logging, assert_same_run, run, stopped_after


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        server, variables = self.server, request.get("variables") or {}
        if server.is_down:
            return self.answer({}, 503)
        server.history += request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        project = {"id": "1", "name": "nemo-rl-lite", "entity": {"id": "1", "name": "team"}}
        bucket = {"id": "1", "name": variables.get("name"), "config": "{}", "project": project}
        data = {"viewer": {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}}}
        data |= {"serverInfo": {"features": []}, "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "upsertView" in request.get("query", ""):
            server.views.append(variables)
            data = {"upsertView": {"view": {"id": "1", "name": variables["name"]}, "inserted": True}}
        elif "upsertBucket" in request.get("query", ""):
            server.names |= {variables.get("name")} - {None}
            data = {"upsertBucket": {"bucket": bucket}}
        elif request.get("operationName") == "RunResumeStatus" and server.history:
            bucket |= {"historyLineCount": len(server.history), "historyTail": json.dumps(server.history[-1:])}
            bucket |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "summaryMetrics": "{}"}
            data = {"model": project | {"bucket": bucket | {"wandbConfig": '{"t": 1}'}}}
        return self.answer({"data": data})

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.names, server.is_down = [], set(), False
        server.views = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        for name, value in (settings | {"WANDB_MODE": "online", "WANDB_INIT_TIMEOUT": "5", "HOME": tmp_path}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(wandb_client, "FINISH_SECONDS", 4)
        wandb.teardown()  # it reads the environment once
        assert wandb.setup().settings.base_url == settings["WANDB_BASE_URL"]
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.mark.parametrize("outage", [None, long("from the start"), "from step 2"])
def test_one_run_gets_each_step_once_across_an_outage_and_a_resume(
    unbroken, tiny_model, tmp_path, server, capsys, outage
):
    def fail_at(step):
        server.is_down |= outage == "from step 2" and step == 2

    arguments = "dpo", tiny_model("llama"), tmp_path / "run", "logger.wandb_enabled=true"
    server.is_down = outage == "from the start"
    with after_logging(fail_at), stopped_after(4):
        run(*arguments)
    assert ("offline, since going online failed" in capsys.readouterr().out) == (outage == "from the start")
    assert (len(server.history) == 5) == (outage is None)
    wandb.teardown()
    server.is_down = False
    assert_same_run(run(*arguments), unbroken("dpo"))
    assert [json.loads(line)["_step"] for line in server.history] == list(range(10))
    assert len(server.names) == 1


@pytest.mark.parametrize("down_at", [long(-1), 2], ids=["from the start", "from step 2"])
def test_logging_goes_on_after_an_outage(tiny_model, tmp_path, server, monkeypatch, down_at):
    def switch(step):
        server.is_down = down_at <= step < 5

    monkeypatch.setattr(wandb_run, "FIRST_RETRY_SECONDS", 0)
    monkeypatch.setattr(wandb_client, "FINISH_SECONDS", 60)
    server.is_down = down_at < 0
    with after_logging(switch):
        run("sft", tiny_model("llama"), tmp_path / "run", "logger.wandb_enabled=true")
    assert [json.loads(line)["_step"] for line in server.history] == list(range(10))


def test_a_workspace_is_saved_with_its_three_sections(server, capsys):
    assert main(["workspace", "--project", "mine"]) == 0
    assert "/team/mine?nw=" in capsys.readouterr().out
    (view,) = server.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Training", "Numerics", "Speed"]
    assert "train/token_mult_prob_error" in json.dumps(sections[1])


def test_offline_there_is_no_workspace(capsys):
    assert main(["workspace"]) == 2
    assert "wandb's mode is offline" in capsys.readouterr().err
