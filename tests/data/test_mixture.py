"""Mixtures, caps, and data that a program holds."""

from collections import Counter

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_rl_lite as rl
from nemo_rl_lite.data.mixture import Mixture
from tests.support.data import load, texts
from tests.support.resuming import ROWS, assert_same_run, overrides, results, saved_steps, stopped_after
from tests.support.runs import write_jsonl


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 300), st.floats(0.05, 5)), min_size=2, max_size=5), st.booleans())
def test_shares_match_the_weights_in_every_step_and_no_example_is_passed_over(sources, shuffle):
    sizes, weights = zip(*sources, strict=True)
    mixture = Mixture.of("abcde"[: len(sizes)], sizes, weights)
    shares = np.array(weights) / sum(weights)
    assert np.abs(mixture.draws - shares * sum(sizes)).max() < 1
    drawn = np.concatenate([mixture.order(shuffle, 0, epoch) for epoch in range(3)])
    origins = mixture.sources_of(drawn)
    for start in range(0, sum(sizes) - 32, 32):
        assert np.abs(np.bincount(origins[start : start + 32], minlength=len(sizes)) - 32 * shares).max() < 3
    counts = np.split(np.bincount(drawn, minlength=sum(sizes)), np.cumsum(sizes)[:-1])
    assert max(np.ptp(own) for own in counts) <= 1


def two_sources(folder, **of_second):
    first = write_jsonl(
        folder / "sums.jsonl", [row | {"prompt": f"{n} {row['prompt']}"} for n in range(5) for row in ROWS]
    )
    second = write_jsonl(
        folder / "b.jsonl", [{"q": f"Hello {n}", "chosen": "there", "rejected": "who"} for n in range(20)]
    )
    return [{"data_path": first}, {"data_path": second, "name": "greetings", "columns": {"prompt": "q"}, **of_second}]


def test_without_weights_each_example_comes_once_and_caps_and_held_out_shares_are_per_source(tmp_path):
    train = {"sources": two_sources(tmp_path, max_rows=10)}
    dataset = load(None, train=train, validation_fraction=0.2)
    assert dataset.mixture == Mixture(("sums", "greetings"), (32, 8), (32, 8))
    assert {name: len(own) for name, own in dataset.validation_sources.items()} == {"sums": 8, "greetings": 2}
    assert all("Hello" in texts(dataset.validation[index])[0] for index in dataset.validation_sources["greetings"])
    capped = load(None, train=train, validation_fraction=0.2, validation={"max_rows": 3})
    assert (len(capped.validation), capped.fingerprint) == (3, dataset.fingerprint)


def config_of(algorithm, model, folder, *more):
    words = [text for text in overrides(algorithm, model, folder) if "data_path" not in text]
    return rl.load_config(algorithm, *words, *more)


@pytest.mark.parametrize(("algorithm", "more"), [("dpo", ["dpo.reference=precomputed"]), ("grpo", [])])
def test_a_mixture_trains_by_its_weights_has_metrics_for_each_source_and_resumes_to_the_bit(
    tiny_model, tmp_path, algorithm, more
):
    def trained(name, weight=2):
        data = {"train.sources": two_sources(tmp_path, weight=weight, max_rows=5), "validation_fraction": 0.2}
        data["train.sources"][0]["max_rows"] = 10
        return rl.run(config_of(algorithm, tiny_model("llama"), tmp_path / name, {"data": data}, *more)).output_dir

    with stopped_after(5):
        trained("run")
    with pytest.raises(rl.InputError, match=r"differs in its training data \(data.train.sources"):
        trained("run", weight=5)
    assert_same_run(trained("run"), trained("whole"))
    steps = results(tmp_path / "run")
    assert [step["train/source/greetings/share"] for step in steps[1:]] == [2 / 3] * 12
    name = "reward" if algorithm == "grpo" else "loss"
    parts = [steps[-1][f"validation/source/{source}/{name}"] for source in ("sums", "greetings")]
    assert parts[0] != parts[1]
    assert np.average(parts, weights=[2, 1]) == pytest.approx(steps[-1][f"validation/{name}"], abs=2e-3)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("[{data_path:a/x.jsonl},{data_path:b/x.jsonl}]", "two sources are called 'x'"),
        ("[{data_path:a,wieght:2}]", "unknown key data.train.sources.0.wieght; an entry has data_path, "),
        ("[{data_path:a,weight:0}]", "data.train.sources.0.weight: should be greater than 0"),
        ("[a.jsonl]", "data.train.sources.0: should be a mapping"),
        ("[{name:a}]", "needs a data_path"),
    ],
)
def test_a_bad_source_is_one_message(sources, message):
    with pytest.raises(rl.InputError, match=message):
        rl.load_config("sft", f"data.train.sources={sources}")


def test_rows_in_memory_train_as_their_file_does(unbroken, tiny_model, tmp_path):
    with_order = datasets.Dataset.from_list(ROWS[::-1]).select(range(7, -1, -1))
    for name, rows in (("list", ROWS), ("dataset", with_order)):
        result = rl.run(config_of("dpo", tiny_model("llama"), tmp_path / name), train=rows, validation=ROWS[:2])
        assert_same_run(result.output_dir, unbroken("dpo"))


def test_rows_in_memory_do_not_get_the_built_in_tasks_defaults(tiny_model, tmp_path):
    settings = {"policy.model_name": tiny_model("llama"), "output_dir": tmp_path, "cluster.launcher": "local"}
    config = rl.load_config("rm", settings, "logger.wandb_enabled=false")
    assert config.policy.optimizer.kwargs.lr == 2e-5
    assert rl.run(config, train=ROWS).metrics["train/lr"] == 5e-6


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.jsonl", "got a str"),
        ({"train": ROWS}, "got a dict"),
        (iter(ROWS), "got a list_iterator"),
        ([], "has no rows"),
        ([*ROWS, {"prompt": "a"}], "train, row 9: field 'chosen'"),
    ],
)
def test_other_things_than_rows_are_refused(tiny_model, tmp_path, rows, message):
    with pytest.raises(rl.InputError, match=message):
        rl.run(config_of("dpo", tiny_model("llama"), tmp_path / "run"), train=rows)


def test_callbacks_see_each_step_add_metrics_and_cost_no_step_by_failing(tiny_model, tmp_path):
    seen = Counter()

    def doubled(step, metrics):
        seen[step] += 1
        return {"mine/doubled": 2 * metrics["train/loss"]} if step else None

    def failing(step, metrics):
        if step == 3:
            raise KeyError(metrics["mine/doubled"])

    config = config_of("sft", tiny_model("llama"), tmp_path / "run")
    with pytest.raises(KeyError):
        rl.run(config, train=ROWS, validation=ROWS, callbacks=[doubled, failing])
    assert saved_steps(tmp_path / "run") == ["step_3"]
    with pytest.raises(rl.InputError, match="gives train/loss, which the run logs itself"):
        rl.run(config, train=ROWS, validation=ROWS, callbacks=[doubled, lambda *_: {"train/loss": 0}])
    history = rl.run(config, train=ROWS, validation=ROWS, callbacks=[doubled]).history
    assert seen == dict.fromkeys(range(10), 1)
    assert all(history[step]["mine/doubled"] == 2 * history[step]["train/loss"] for step in range(1, 10))
