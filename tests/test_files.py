"""Atomic writes, and the lock on a run's folder."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from nemo_rl_lite.utils.errors import InputError
from nemo_rl_lite.utils.files import atomic_file, atomic_folder, lock_dir, write_atomically

HOLD_THE_LOCK = """
import pathlib, sys
from nemo_rl_lite.utils.files import lock_dir
with lock_dir(pathlib.Path(sys.argv[1]), "output_dir"):
    print("locked", flush=True)
    sys.stdin.read()
"""


def contents(folder):
    """Maps everything under a folder to its text, or to None for a folder."""
    return {str(path.relative_to(folder)): path.read_text() if path.is_file() else None for path in folder.rglob("*")}


def test_a_file_changes_only_when_its_block_succeeds(tmp_path):
    def fail_midway():
        with atomic_file(tmp_path / "a") as partial:
            partial.write_text("half")
            raise KeyboardInterrupt

    write_atomically(tmp_path / "a", b"old")
    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert contents(tmp_path) == {"a": "old"}
    write_atomically(tmp_path / "a", b"new")
    assert contents(tmp_path) == {"a": "new"}


def test_a_folder_changes_only_when_its_block_succeeds(tmp_path):
    def write(name, fails=False):
        with atomic_folder(tmp_path / "a") as partial:
            (partial / name).write_text("text")
            if fails:
                raise KeyboardInterrupt

    write("old")
    with pytest.raises(KeyboardInterrupt):
        write("half", fails=True)
    assert contents(tmp_path) == {"a": None, "a/old": "text"}
    (tmp_path / "a.partial/left by a kill").mkdir(parents=True)
    write("new")
    assert contents(tmp_path) == {"a": None, "a/new": "text"}


def test_concurrent_writers_of_a_file_do_not_mix(tmp_path):
    with atomic_file(tmp_path / "a", concurrent=True) as slow:
        slow.write_text("slow")
        with atomic_file(tmp_path / "a", concurrent=True) as fast:
            fast.write_text("fast")
        assert (tmp_path / "a").read_text() == "fast"
    assert contents(tmp_path) == {"a": "slow"}


def test_the_first_concurrent_writer_of_a_folder_stays(tmp_path):
    with atomic_folder(tmp_path / "a", concurrent=True) as slow:
        (slow / "file").write_text("slow")
        with atomic_folder(tmp_path / "a", concurrent=True) as fast:
            (fast / "file").write_text("fast")
    assert contents(tmp_path) == {"a": None, "a/file": "fast"}


def test_a_lock_keeps_another_process_out_and_ends_with_its_own(tmp_path):
    command = [sys.executable, "-c", HOLD_THE_LOCK, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(InputError, match="output_dir: another run"), lock_dir(tmp_path, "output_dir"):
            pass
        holder.kill()
    with lock_dir(tmp_path, "output_dir"):
        pass


def test_a_lock_keeps_its_own_process_out_and_leaves_nothing(tmp_path):
    with lock_dir(tmp_path / "a/b", "output_dir"):
        for _ in range(2):  # a refusal must not break the lock
            with pytest.raises(InputError, match="output_dir: another run"), lock_dir(tmp_path / "a/b", "output_dir"):
                pass
    assert contents(tmp_path) == {}


def test_a_folder_that_cannot_be_created_is_named_by_its_key(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"^output_dir: .*file/run"), lock_dir(tmp_path / "file/run", "output_dir"):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with lock_dir(tmp_path, "output_dir"):
        (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert os.strerror(code) in record.message
    assert contents(tmp_path) == {}
