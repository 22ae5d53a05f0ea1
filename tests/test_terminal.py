"""Output as a user's process sees it: by default, silenced, and routed through `logging`."""

import logging
import os
import subprocess
import sys

import pytest

from nemo_rl_lite.utils.terminal import print_result, say, warn

IMPORT = "from nemo_rl_lite.utils.terminal import print_result, progress, say, share_done, warn"
TRICKY_TEXT = r"""
say("[red]caf\xe9 \x1b]0;title\x07 :smile:")
with progress(2) as show:
    show(2, "[/bold] done")
"""
ONE_OF_EACH = """
say("said")
warn("warned")
with share_done("reading") as show:
    show(0.5, "half")
with progress(2) as show:
    show(2, "done")
print_result("result")
"""
TERMINAL = {"PYTHONIOENCODING": "utf-8", "FORCE_COLOR": "1", "TERM": "xterm"}
OUR_LOGGER = "logging.getLogger('nemo_rl_lite')"
BAR = "━"


def output_of(*lines, **env):
    """Runs a program, and returns its stdout and stderr."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "TTY_COMPATIBLE")}
    command = [sys.executable, "-c", "\n".join(["import logging, sys", *lines])]
    done = subprocess.run(command, env=inherited | env, capture_output=True, check=True, encoding="utf-8")
    return done.stdout, done.stderr


def test_text_stays_text_in_any_encoding():
    stdout, _ = output_of(IMPORT, TRICKY_TEXT, PYTHONIOENCODING="ascii")
    assert stdout == "[red]caf\\xe9 \\x1b]0;title\\x07 :smile:\nstep 2/2: [/bold] done\n"


def test_a_terminal_gets_a_bar():
    stdout, _ = output_of(IMPORT, TRICKY_TEXT, **TERMINAL)
    assert stdout.startswith("[red]café \\x1b]0;title\\x07 :smile:")
    assert BAR in stdout
    assert "[/bold] done" in stdout
    assert "step 2/2" not in stdout


def test_by_default_everything_goes_to_stdout():
    assert output_of(IMPORT, ONE_OF_EACH) == ("said\nWarning: warned\nstep 2/2: done\nresult\n", "")


@pytest.mark.parametrize("order", [1, -1], ids=["set after the import", "set before it"])
@pytest.mark.parametrize(("level", "expected"), [("WARNING", "Warning: warned\nresult\n"), ("ERROR", "result\n")])
def test_the_level_silences_messages_and_bars_but_no_result(order, level, expected):
    setup = [IMPORT, f"{OUR_LOGGER}.setLevel('{level}')"][::order]
    assert output_of(*setup, ONE_OF_EACH, **TERMINAL) == (expected, "")


@pytest.mark.parametrize("logger", [OUR_LOGGER, "logging.root"])
def test_a_users_handler_gets_each_message_once(logger):
    setup = f"{logger}.addHandler(logging.StreamHandler(sys.stderr))"
    assert output_of(IMPORT, setup, ONE_OF_EACH, **TERMINAL) == ("result\n", "said\nwarned\nstep 2/2: done\n")


@pytest.mark.parametrize(("logger", "still_prints"), [(OUR_LOGGER, False), ("logging.root", True)])
def test_a_log_file_replaces_stdout_on_our_logger_and_adds_to_it_on_root(tmp_path, logger, still_prints):
    setup = f"{logger}.addHandler(logging.FileHandler({str(tmp_path / 'log')!r}))"
    stdout, _ = output_of(IMPORT, setup, ONE_OF_EACH, **TERMINAL)
    assert (tmp_path / "log").read_text() == "said\nwarned\nstep 2/2: done\n"
    assert stdout.count("said") == still_prints
    assert (BAR in stdout) == still_prints


def test_a_root_handler_that_we_do_not_reach_changes_nothing():
    setup = f"logging.basicConfig(); {OUR_LOGGER}.propagate = False"
    assert output_of(IMPORT, setup, "say('said')") == ("said\n", "")


def test_records_hold_plain_text_without_secrets(caplog, capsys, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-long-password")
    for write in (say, warn, print_result):
        write("100% %s {0} \x1b[2J a-long-password")
    text = "100% %s {0} \\x1b[2J <secret:MY_TOKEN>"
    assert caplog.record_tuples == [("nemo_rl_lite", logging.INFO, text), ("nemo_rl_lite", logging.WARNING, text)]
    assert capsys.readouterr().out == f"{text}\nWarning: {text}\n{text}\n"
