import time

import pytest

from nemo_rl_lite.rollout.episodes import Reward
from nemo_rl_lite.utils.errors import InputError, RunError
from tests.rewards.support import example, scored, started, totals


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(body, *completions, head="def f(prompt, completion, row):", **settings):
        (tmp_path / "mine.py").write_text(f"import asyncio, numpy, time\n{head}\n    {body}\n")
        rewards = started(**{"rewards": ["mine.py:f"]} | settings)
        return scored(rewards, example(level=3), *completions or ["4"])

    return run


def test_rewards_are_weighted_kept_apart_and_given_copies(score):
    body = "return row.pop('level') + len(prompt.pop()['content'] + completion)"
    assert score(body, "4", "55", rewards=["math", "mine.py:f", "format"], reward_weights=[2, -0.5, 1]) == [
        Reward(-3, {"math": 1, "f": 10, "format": 0}),
        Reward(-5.5, {"math": 0, "f": 11, "format": 0}),
    ]


@pytest.mark.parametrize("value", ["True", "1", "numpy.float32(1)", "numpy.bool_(1)"])
def test_any_kind_of_number_will_do(score, value):
    assert score(f"return {value}") == [Reward(1.0, {"f": 1.0})]


def test_async_rewards_run_together_each_under_the_limit(score):
    began = time.monotonic()
    body, head = "await asyncio.sleep(float(completion)); return 1", "async def f(prompt, completion, row):"
    scores = score(body, *["0.2"] * 50, "99", head=head, reward_timeout_seconds=2)
    assert [(one.total, one.timeouts) for one in scores] == [(1, 0)] * 50 + [(0, 1)]
    assert time.monotonic() - began < 8


@pytest.mark.parametrize(
    "body", ["time.sleep(99)", "while True: pass", "try: time.sleep(99)\n    except: time.sleep(99)"]
)
def test_a_reward_that_hangs_is_masked_and_counted(score, body):
    assert score(body, reward_timeout_seconds=0.1) == [Reward(timeouts=1, masked=True)]


def test_math_verifys_alarm_does_not_cancel_the_limit(score):
    head = "import math_verify\ndef f(prompt, completion, row):"
    body = "math_verify.parse('$1$'); time.sleep(99)"
    assert score(body, head=head, reward_timeout_seconds=2) == [Reward(timeouts=1, masked=True)]


def test_a_dict_gives_a_score_and_numbers_to_log(score):
    assert score("return {'score': 2, 'right': True, 'why': 'a'}") == [Reward(2, {"f": 2}, {"f/right": 1})]


@pytest.mark.parametrize(("retries", "total"), [(1, None), (2, 3)])
def test_an_error_is_retried_with_back_off_and_then_skipped(score, retries, total):
    head = "calls = []\ndef f(prompt, completion, row):"
    began = time.monotonic()
    body = "calls.append(1); assert len(calls) > 2; return len(calls)"
    assert totals(score(body, head=head, reward_retries=retries, on_reward_error="skip")) == [total]
    assert time.monotonic() - began >= 0.5 * (2**retries - 1)


def test_skipping_masks_only_the_samples_that_fail_and_warns_once(score, caplog):
    assert totals(score("return float(completion)", "-1", "a", "nan", on_reward_error="skip")) == [-1, None, None]
    (warning,) = caplog.records
    assert "mine.py:f failed on a.jsonl, line 7: ValueError" in warning.message


def test_in_a_run_the_model_cannot_omit_the_opening_tag(score):
    reply = "a</think><answer>4</answer>"
    assert [one.total for one in score("pass", "<think>\n" + reply, reply, rewards=["format"])] == [1, 0]


def test_a_pattern_of_ones_own_is_kept(score):
    settings = {"rewards": ["format"], "format_pattern": r"(\[THINK\].\[/THINK\])+"}
    assert [one.total for one in score("pass", "[THINK]a[/THINK][THINK]b[/THINK]", "a", **settings)] == [1, 0]


def test_a_tower_of_powers_does_not_hang_the_math_reward(score):
    assert score("pass", "\\boxed{9^{9^{9^{9}}}}", rewards=["math"], reward_timeout_seconds=2)[0].total == 0


@pytest.mark.parametrize("head", ["def f(a, b, c):", "async def f(a, b, c):"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return c['none']", "failed on a.jsonl, line 7: KeyError at line 3: 'none'"),
        ("raise TimeoutError('own')", "failed on a.jsonl, line 7: TimeoutError at line 3: own"),
        ("return float('nan')", "gave nan on a.jsonl, line 7"),
        ("return None", "gave None on a.jsonl, line 7"),
        ("return {'reward': 1}", "gave {'reward': 1} on a.jsonl, line 7; it should give a .score."),
        ("raise SystemExit(3)", "failed on a.jsonl, line 7: SystemExit at line 3: 3"),
        ("return '1'", "gave '1' on a.jsonl, line 7"),
    ],
)
def test_a_failure_names_the_function_and_the_row(score, head, body, message):
    with pytest.raises(RunError, match=f"mine.py:f {message}"):
        score(body, head=head)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": ["maths"]}, "expected math, exact_match, format"),
        ({"rewards": ["none.py:f"]}, "no such file"),
        ({"rewards": ["mine.py:g"]}, "has no function 'g'; it has f$"),
        ({"rewards": ["mine:f"]}, "or file.py:function, got 'mine:f'"),
        ({"rewards": ["math", "math"]}, "two are named math"),
        ({"format_pattern": "("}, "not a regular expression"),
        ({"head": "def f(completion):"}, r"should take \(prompt, completion, row\)"),
        ({"head": "def f(:"}, "cannot be imported: SyntaxError"),
    ],
)
def test_a_bad_reward_is_refused_before_any_call(score, settings, message):
    with pytest.raises(InputError, match=message):
        score("return 1", **settings)
