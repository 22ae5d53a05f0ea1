"""KTO's data, and whole runs."""

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from tests.support.data import assistant, chatml, load, texts, user
from tests.support.runs import write_jsonl

LOCAL = ["cluster.launcher=local", "cluster.gpus_per_node=0", "logger.wandb_enabled=false"]


def labels_of(path, **settings):
    return [group.values["label"][0][0] for group in load(path, algorithm="kto", **settings).train]


@pytest.fixture
def config(tiny_model, tmp_path):
    def make(*overrides):
        common = [f"policy.model_name={tiny_model('llama')}", f"output_dir={tmp_path / 'run'}", *LOCAL]
        return rl.load_config("kto", *common, "policy.optimizer.kwargs.lr=1e-3", *overrides)

    return make


def test_it_starts_exact_learns_the_built_in_data_and_is_evaluated_against_its_parent(config):
    result = rl.run(config())
    first = result.history[1]
    assert (first["train/loss"], first["train/kl"], first["train/ref_logprob_max_abs_diff"]) == (0.5, 0, 0)
    assert result.metrics["validation/rewards/margins"] > 0.3
    assert result.metrics["validation/loss"] < 0.45
    again = rl.evaluate(config(f"policy.model_name={result.model_dir}"))
    assert again["validation/loss"] == pytest.approx(result.metrics["validation/loss"], abs=1e-6)


def test_a_batch_of_one_label_lacks_the_others_metrics_and_the_run_goes_on(config, tmp_path):
    rows = [{"prompt": f"q{n}", "completion": "a", "label": label} for n, label in enumerate([1, 0, 1, 1, 0])]
    data = f"data.train.data_path={write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    ranking = "checkpointing.metric_name=train/rewards/margins"
    history = rl.run(config(data, ranking, "data.shuffle=false", "policy.train_global_batch_size=2")).history
    assert ["train/rewards/margins" in metrics for metrics in history.values()] == [True, False, False]
    assert history[3]["train/kl"] == 0


def test_a_batch_needs_two_examples(config):
    with pytest.raises(rl.InputError, match=r"policy\.train_global_batch_size"):
        config("policy.train_global_batch_size=1")


def test_labels_are_read_as_people_write_them(tmp_path):
    spellings = ["TRUE", "false", "1", "0", " Yes ", "no", "1.0", "False"]
    (tmp_path / "rows.csv").write_text("Prompt,Completion,Label\n" + "".join(f"q,a,{text}\n" for text in spellings))
    assert labels_of(tmp_path / "rows.csv") == [1, 0] * 4
    rows = [{"prompt": "q", "completion": "a", "good": value} for value in (True, False, 1, 0)]
    assert labels_of(write_jsonl(tmp_path / "rows.jsonl", rows), columns={"label": "good"}) == [1, 0] * 2


@pytest.mark.parametrize("label", [None, "", -1, 2, 0.5, "maybe", [True]])
def test_any_other_label_is_refused(tmp_path, label):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": "a", "label": label}])
    with pytest.raises(rl.InputError, match=r"line 1: field 'label'"):
        labels_of(path)


def test_a_conversations_label_is_for_its_last_reply(tmp_path):
    rows = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")], "label": False}]
    (group,) = load(write_jsonl(tmp_path / "rows.jsonl", rows), algorithm="kto").train
    assert texts(group) == [chatml(("user", "a"), ("assistant", "b"), ("user", "c")), "d<|im_end|>\n"]


def test_a_pair_gives_two_examples(config, tmp_path, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "chosen": "good", "rejected": "bad"}])
    examples = load(path, algorithm="kto").train
    assert [(texts(g)[1][:3], g.values["label"][0][0]) for g in examples] == [("goo", 1), ("bad", 0)]
    model = config().policy.model_name
    assert main(["preview", "kto", f"policy.model_name={model}", f"data.train.data_path={path}"]) == 0
    assert "SCORED, undesirable" in capsys.readouterr().out


def test_a_changed_label_is_other_data(tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [{"prompt": "q", "completion": "a", "label": n}]) for n in (0, 1)]
    assert len({load(path, algorithm="kto").fingerprint for path in paths}) == 2
