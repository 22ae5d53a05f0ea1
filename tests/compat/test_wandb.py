"""Checks each private use of wandb against the installed version, offline."""

import sys

import pytest
import wandb

from nemo_rl_lite.utils.compat.wandb import metadata_settings


@pytest.mark.parametrize("enabled", [True, False])
def test_the_command_line_is_stored_only_with_the_metadata(tmp_path, monkeypatch, enabled):
    monkeypatch.setattr(sys, "argv", ["train.py", "judge_key=correct-horse"])
    wandb.teardown()  # it reads the command line once
    try:
        settings = wandb.Settings(console="off", **metadata_settings(enabled))
        wandb.init(mode="offline", dir=tmp_path, settings=settings).finish()
    finally:
        wandb.teardown()
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"correct-horse" in content for content in stored) == enabled
