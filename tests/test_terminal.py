import os
import subprocess
import sys

PROGRAM = r"""
from nemo_rl_lite.utils.terminal import progress, say
say("[red]caf\xe9 \x1b]0;title\x07 :smile:")
with progress(2) as show:
    show(2, "[/bold] done")
"""


def printed(**env):
    inherited = {name: value for name, value in os.environ.items() if name not in ("FORCE_COLOR", "TTY_COMPATIBLE")}
    return subprocess.run([sys.executable, "-c", PROGRAM], env=inherited | env, capture_output=True, check=True).stdout


def test_text_stays_text_in_any_encoding():
    assert printed(PYTHONIOENCODING="ascii") == b"[red]caf\\xe9 \\x1b]0;title\\x07 :smile:\nstep 2/2: [/bold] done\n"


def test_a_terminal_gets_a_bar():
    output = printed(PYTHONIOENCODING="utf-8", FORCE_COLOR="1", TERM="xterm").decode()
    assert output.startswith("[red]café \\x1b]0;title\\x07 :smile:")
    assert "━" in output
    assert "[/bold] done" in output
