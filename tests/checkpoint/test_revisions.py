"""A hub model is pinned to the commit that its run began with. The hub is a made-up cache, read offline."""

import json
import shutil

import huggingface_hub.constants
import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.runner.prepare import prepare_run
from nemo_rl_lite.utils.errors import InputError
from tests.support.resuming import overrides, results, resume_point, run

FIRST = "a" * 40
SECOND = "b" * 40


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """Makes a commit the latest of some hub ids. With no folder, it has a config that nothing can load."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def upload(commit, folder, *names):
        for name in names:
            repository = tmp_path / "hub" / f"models--made-up--{name}"
            (repository / "refs").mkdir(parents=True, exist_ok=True)
            (repository / "refs/main").write_text(commit)
            snapshot = repository / "snapshots" / commit
            if folder:
                shutil.copytree(folder, snapshot)
            else:
                snapshot.mkdir(parents=True)
                (snapshot / "config.json").write_text("unusable")

    return upload


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dpo", ("dpo.reference_model_name=made-up/reference", "policy.tokenizer.name=made-up/tokenizer")),
        ("grpo", ("policy.generation.stop_strings=[zz]",)),
    ],
    ids=["dpo", "grpo"],
)
def test_nothing_reads_a_later_upload(upload, tiny_model, tmp_path, algorithm, settings):
    names = "model", "tokenizer", "reference"
    upload(FIRST, tiny_model("llama"), *names)
    arguments = algorithm, "made-up/model", tmp_path / "run", *settings
    run(*arguments, f"{algorithm}.max_num_steps=1")
    upload(SECOND, None, *names)
    folder = run(*arguments, f"{algorithm}.max_num_steps=2")
    assert results(folder)[-1]["step"] == 2
    assert set(json.loads((folder / "run.json").read_text())["revisions"].values()) == {FIRST}

    shutil.copytree(folder / "checkpoints", tmp_path / "branch/checkpoints")
    assert resume_point(algorithm, "made-up/model", tmp_path / "branch", *settings).step == 2
    if algorithm == "dpo":  # eval's reference is the parent in the model's card
        config = rl.load_config("dpo", *overrides("dpo", folder / "model", tmp_path / "eval"))
        reference = prepare_run(config, evaluates=True).algorithm.other_reference
        assert (reference.model_name, reference.revision) == ("made-up/model", FIRST)


def test_another_revision_or_a_lost_one_is_refused(upload, tiny_model, tmp_path):
    upload(FIRST, tiny_model("llama"), "model")
    upload(SECOND, tiny_model("llama"), "model")
    arguments = "sft", "made-up/model", tmp_path / "run"
    run(*arguments, f"policy.revision={FIRST}", "sft.max_num_steps=1")
    assert resume_point(*arguments).record["revisions"] == {"model": FIRST}
    with pytest.raises(InputError, match=rf"differs in its model revision \({FIRST} -> {SECOND}\)"):
        resume_point(*arguments, "policy.revision=main")
    shutil.rmtree(tmp_path / "hub/models--made-up--model/snapshots" / FIRST)
    with pytest.raises(InputError, match=f"at revision {FIRST} .* The run began with that revision"):
        resume_point(*arguments)
    with pytest.raises(InputError, match=r"policy\.revision: .* is a folder"):
        resume_point("sft", tiny_model("llama"), tmp_path / "other", "policy.revision=main")
