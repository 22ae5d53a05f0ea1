import json
import math
import shutil
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_rl_lite as rl
from nemo_rl_lite.cli import main
from nemo_rl_lite.tracking import charts
from tests.support.resuming import run, stopped_after
from tests.support.runs import read_metrics, write_jsonl

HOSTILE = "</pre><script>alert(1)</script><img src=x onerror=alert(2)> &amp; {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def copy_of(unbroken, tmp_path):
    def copy(algorithm, name="run", **first_step):
        folder = shutil.copytree(unbroken(algorithm), tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))
        records = [record | {"train/truncation_rate": 0} for record in read_metrics(folder)]
        records[1] |= {f"train/{name}": value for name, value in first_step.items()}
        write_jsonl(folder / "metrics.jsonl", records)
        return folder

    return copy


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_every_run_leaves_a_page_with_its_curves(unbroken, algorithm):
    page = Page(unbroken(algorithm) / "report.html")
    verdict = "Take care: most replies are cut off." if algorithm == "grpo" else "Every check of the numerics passed."
    assert verdict in page.text
    assert f"train/loss = {read_metrics(unbroken(algorithm))[-1]['train/loss']:.7g} at step 9" in page.text
    assert "finished after step 9" in page.text


def test_a_stopped_run_leaves_one_too(tiny_model, tmp_path):
    with stopped_after(2):
        run("sft", tiny_model("llama"), tmp_path / "run")
    assert "not finished, after step 2" in Page(tmp_path / "run/report.html").text


@pytest.mark.parametrize(
    ("algorithm", "fault", "verdict"),
    [
        ("dpo", {"ref_logprob_max_abs_diff": 1e-7}, "Do not trust these numbers: the reference is not exact."),
        ("grpo", {"refit_mismatched_tensors": 1}, "Do not trust these numbers: a refit went wrong."),
        ("grpo", {"token_mult_prob_error": 1.06}, "Take care: the logprob error is high."),
        ("grpo", {"token_mult_prob_error": None}, "Take care: the logprob error is high."),
        ("sft", {"grad_norm": None}, "Take care: a gradient was not finite."),
    ],
)
def test_the_verdict_names_a_fault(copy_of, tmp_path, algorithm, fault, verdict):
    assert verdict in Page(rl.write_report([copy_of(algorithm, **fault)], tmp_path / "a.html")).text


def test_a_comparison_shows_what_differs_and_all_text_stays_text(copy_of, tmp_path, monkeypatch):
    first, second = copy_of("grpo", "<b>one"), copy_of("grpo", "zebra-run", **{HOSTILE: 1})
    record = json.loads((second / "run.json").read_text())
    record["settings"]["data"]["system_prompt"] = HOSTILE
    (second / "run.json").write_text(json.dumps(record))
    sample = {"completion": HOSTILE + "\x1b\u202e\ud800", "prompt": [{"role": HOSTILE, "content": HOSTILE}]}
    write_jsonl(second / "samples.jsonl", [read_metrics(first, "samples.jsonl")[0] | sample])
    monkeypatch.chdir(tmp_path)
    assert main(["report", "."]) == 0
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "img", "link", "iframe", "a"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert HOSTILE + r"\x1b\u202e\ud800" in page.text
    differing = page.text.partition("Settings that differ")[2].partition("Training")[0]
    assert "".join(differing.splitlines()) == f"key<b>onezebra-rundata.system_promptnull{HOSTILE}"


@pytest.mark.parametrize(
    "line", ["{", "[1]", '{"step": "1"}', '{"step": 1, "train/loss": "x"}', '{"step": 1, "prompt": 5}']
)
@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl"])
def test_a_damaged_line_costs_no_report(copy_of, tmp_path, name, line):
    with open((folder := copy_of("grpo")) / name, "a") as file:
        print(line, file=file)
    assert "after step 9" in Page(rl.write_report([folder], tmp_path / "a.html")).text


def test_what_is_no_run_or_no_report_is_refused(copy_of, tmp_path, capsys):
    folder = copy_of("sft")
    assert main(["report", str(tmp_path / "absent")]) == main(["report", str(folder / "model")]) == 2
    assert main(["report", str(folder), "-o", str(folder / "metrics.jsonl")]) == 2
    assert "is not one of our reports" in capsys.readouterr().err
    assert len(read_metrics(folder)) == 10


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(), min_size=1, max_size=20))
def test_any_values_are_drawn_within_the_frame(values):
    chart = charts.lay_out([charts.Curve("", 0, 0, list(enumerate(values)))])
    assert bool(chart) == any(abs(value) < 1e300 for value in values)
    for x, y in chart.curves[0][1] if chart else ():
        assert charts.LEFT <= x <= charts.RIGHT
        assert charts.TOP <= y <= charts.BOTTOM


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    points = [(step, 50.0 if step == 12_345 else math.sin(step)) for step in range(100_000)]
    ((curve, _),) = charts.lay_out([charts.Curve("", 0, 0, points)]).curves
    assert len(curve.points) <= charts.MOST_POINTS + 2
    assert (12_345, 50.0) in curve.points
