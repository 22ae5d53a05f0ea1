"""Checks each private use of datasets against the installed version."""

from types import SimpleNamespace

import datasets
import pytest

from nemo_rl_lite.utils.compat.datasets import fingerprint, without_download_counts


def test_a_fingerprint_repeats_and_follows_the_content_and_the_split(tmp_path):
    def fingerprint_of(split):
        return fingerprint(datasets.load_dataset(str(tmp_path), split=split))

    file = tmp_path / "train.jsonl"
    file.write_text('{"text": "a"}\n{"text": "b"}\n')
    first = fingerprint_of("train")
    assert isinstance(first, str)
    assert fingerprint_of("train") == first
    assert fingerprint_of("train[:1]") != first
    file.write_text('{"text": "a"}\n{"text": "c"}\n')
    assert fingerprint_of("train") != first


def test_a_load_is_not_counted_within_the_block_and_is_again_after_a_failure(monkeypatch):
    requests = []
    session = SimpleNamespace(head=lambda url, **_: requests.append(url))
    monkeypatch.setattr(datasets.load, "get_session", lambda: session)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)

    def count_and_fail():
        with without_download_counts():
            datasets.load.increase_load_count("json")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        count_and_fail()
    assert requests == []
    datasets.load.increase_load_count("json")
    assert len(requests) == 1
