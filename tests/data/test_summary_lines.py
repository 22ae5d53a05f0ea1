"""A spreadsheet's totals and units are read like any row, so they get a warning."""

import pytest

from nemo_rl_lite.data.readers.summary_lines import summary_kind
from tests.support.data import load


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "|")])
def test_they_are_named_at_each_start(tmp_path, capsys, name, separator):
    lines = ["question,answer", "(text),[kg]", "A cat?,4", "A dog?,30", "Total,34"]
    (tmp_path / name).write_text("\n".join(lines).replace(",", separator))
    for is_cached in (False, True):
        assert len(load(tmp_path / name, algorithm="sft").train) == 4
        printed = capsys.readouterr().out
        assert ("from the cache" in printed) == is_cached
        assert f"Warning: {tmp_path / name}, line 2 looks like a line of units" in printed
        assert f"Warning: {tmp_path / name}, line 5 looks like a total" in printed
        assert printed.count("Warning") == 2


def test_many_are_not_all_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question,answer\n" + "A cat?,4\nSubtotal,4\n" * 20)
    load(tmp_path / "a.csv", algorithm="sft")
    printed = capsys.readouterr().out
    assert printed.count("looks like a total") == 5
    assert printed.count("has more such lines") == 1


KINDS = {
    "a total": [
        "TOTAL:||",
        "|Grand Total|$1,234.50",
        "12|Total|34 kg",
        "March Total|=SUM(B2:B9)",
        "Total (USD)|7",
        "Total: 12 rows|",
        "Summe|1.234,5 €",
        "Average|3.5|12%",
        "合计|7",
    ],
    "a line of units": ["|-", "|kg|%", "string|int64", "---|:--:", "(free text)|(m/s2)", "||s"],
    None: [
        "Total?|5",
        "Total|the whole amount",
        "Total of 3 and 4|7",
        "1, 2|sum",
        "[1, 2]|[3]",
        "A|m",
        "Unit|kg of tea",
    ],
}


@pytest.mark.parametrize(("line", "kind"), [(line, kind) for kind, lines in KINDS.items() for line in lines])
def test_each_form_is_told_from_an_example(line, kind):
    assert summary_kind(line.split("|"), number=1) == kind


def test_units_are_looked_for_only_under_the_header():
    assert summary_kind(["kg", "%"], number=3) is None
