import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import nemo_rl_lite as rl
from nemo_rl_lite.rollout.rewards import builtin

FORMS = ["\\boxed{%s}", "So $\\boxed{%s}$.", "Answer: %s", "<answer>%s</answer>", "The answer is %s.", "#### %s", "%s"]

# Two spellings of one value, and then a near miss.
VALUES = [
    (r"3\sqrt{5}", r"\sqrt{45}", "3"),
    (r"3\sqrt{5}", "3*sqrt(5)", "5"),
    (r"\sqrt{1+\sqrt{12}}", "sqrt(1 + sqrt(12))", r"\sqrt{13}"),
    ("3√12", r"6\sqrt3", "3"),
    (r"6\pi", "6 pi", "6"),
    ("6π", r"\pi \cdot 6", "6"),
    ("y^3-2", "-2 + y**3", "2"),
    ("y²", "y^2", "2"),
    ("3ab + 2", "2+3ba", "2"),
    ("ax + by", "a x + b y", "ax"),
    ("abc", "c b a", "ab"),
    ("5t", "t \\cdot 5", "5"),
    ("7m", "m+6m", "7"),
    ("2 n", "2n", "2"),
    (r"\frac{m}{M}", "m/M", "1"),
    (r"\gamma^2", r"\gamma \cdot \gamma", "2"),
    ("y' + y", r"y+y^{\prime}", "2y"),
    ("(1+i)^2", "2i", "2"),
    ("2(3)", "6", "5"),
    (r"2\binom{4}{2}", "12", "8"),
    (r"2\frac{1}{4}", "2 1/4", "1/2"),
    ("2¼", "2.25", "2"),
    (r"\frac 34", "0.75", "34"),
    (r"0.1\overline{6}", "1/6", "0.16"),
    (r"\log_2 8", "3", "8"),
    (r"\cos 60^\circ", "1/2", "60"),
    (r"\infty", "infinity", r"-\infty"),
    # e-notation, and sizes
    ("6.1e23", r"6.1\times10^{23}", "6.1e24"),
    ("6.1E+23", "6.1 x 10^23", "6.1"),
    ("2e-07", "0.0000002", "3e-7"),
    (r"4 \cdot 10^{-30}", "4e-30", "0"),
    (r"\sqrt{2}\times10^{-80}", r"\frac{\sqrt{8}}{2\cdot 10^{80}}", r"\sqrt{3}\times10^{-80}"),
    ("1.5e3", "1500", "1.5"),
    ("(1e-9, 2)", "(0.000000001, 2)", "(2e-9, 2)"),
    ("x = 1e-9", "x=10^-9", "x = 2e-9"),
    ("1e-9 x", r"\frac{x}{10^9}", "2e-9 x"),
    ("1/3", "0.333333", "0.33"),
    ("1/360000", "2.7778e-6", "2.8e-6"),
    ("3", "2.9999999999999996", "3.0000001"),
    ("12345678901234567890", "12345678901234567890.0", "12345678901234567891"),
    ("2.5 million", "2,500,000", "2.5"),
    ("007", "seven", "70"),
    # percent, currency and units
    (r"45\%", "45%", "0.45%"),
    (r"45\%", "45", "4.5"),
    ("12.5 percent", "1/8", "125"),
    (r"33\frac{1}{3}\%", "1/3", "33"),
    (r"\$9", "9 dollars", "9 cents"),
    ("$9.50", "9.5", "€9.50"),
    (r"-\$4", "\N{MINUS SIGN}4", "4"),
    ("8 km", r"8\text{ kilometers}", "8 miles"),
    (r"8\,\mathrm{m/s}^2", "8", "2"),
    ("8 m", "8 meters", "8 cm"),
    ("8 square feet", r"8\text{ ft}^2", "64"),
    (r"8\text{ cm}^2", "8 square centimeters", r"8\text{ cm}^3"),
    ("8 (meters)", "8", "8 (miles)"),
    ("8 apples", "8", "9 apples"),
    (r"40^\circ", "40 degrees", "40%"),
    ("4:30", "04:30", "2:15"),
    (r"\text{4:30 p.m.}", "4:30 PM", "4:30 a.m."),
    ("2 hours 30 minutes", "2 hours 30 minutes", "30"),
    ("2 hours 30 minutes", "2 hours 30 minutes", "2"),
    ("101_2", "101_{2}", "101_3"),
    # separators
    ("3 750", "3,750", "753"),
    (r"3,\!750", "3{,}750", "750"),
    (r"2,\! 000,\! 500", "2000500", "500"),
    (r"1\,000\,000", "1.000.000", "1"),
    ("1,00,000", "100000", "0"),
    (r"\frac{1,000}{3}", "1000/3", "1/3"),
    # tuples, lists, sets and relations
    ("(3,4)", r"\left( 3, 4 \right)", "(4,3)"),
    ("(3,4)", "x=3, y=4", "4"),
    ("(1,234)", "(1, 234)", "1234"),
    ("(2,251,252)", "(2, 251, 252)", "(2, 252, 251)"),
    ("(1,2,3)", r"\begin{pmatrix}1\\2\\3\end{pmatrix}", "(1,2)"),
    ("(1,2),(4,3)", "(4,3) and (1,2)", "(1,2),(3,4)"),
    ("27,54,108", "108, 54, 27", "27, 54108"),
    ("$5$,$-2$", "x = -2 or x = 5", "5"),
    (r"1\pm\sqrt2", r"1-\sqrt2, 1+\sqrt2", r"1+\sqrt2"),
    ("x=1, y=2", "y=2, x=1", "x=2, y=1"),
    ("x=1, y=2", "1, 2", "2, 1"),
    ("[0, 1)", r"0 \le x < 1", "(0, 1)"),
    (r"(-\infty,1)\cup(2,\infty)", "x<1 or x>2", "(1,2)"),
    (r"\{x \mid x > 2\}", r"(2, \infty)", "x < 2"),
    (r"E_1 + L_{\odot}", r"L_\odot + E_{1}", r"E_2 + L_{\odot}"),
    ("x > 2", "2x > 4", r"x \ge 2"),
    ("x+y=0", "y=-x", "0"),
    ("x=3", "3", "y=3"),
    ("1:2:3", "1 : 2 : 3", "1:3:2"),
    # words
    (r"\text{(B)}", "B", "C"),
    (r"\text{odd}", "Odd", "even"),
    (r"\text{east}", "east", "seat"),
    (r"\text{June 20}", "June 20", "July 20"),
    ("Yes", r"\text{yes}", "No"),
]


@pytest.mark.parametrize(("one", "same", "other"), VALUES)
def test_a_reply_and_a_gold_answer_are_read_alike(one, same, other):
    for form in FORMS:
        assert rl.math_reward(form % one, same) == 1, form
        assert rl.math_reward(form % same, one) == 1, form
        assert rl.math_reward(form % other, one) == 0, form
        assert rl.math_reward(form % one, other) == (one == "x+y=0"), form  # a reply may show its calculation


@pytest.mark.parametrize(
    ("opener", "closer"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("analysis", "assistantfinal"),
        (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ],
)
def test_only_what_follows_the_reasoning_counts(opener, closer):
    reasoning = "Perhaps \\boxed{20}. No."
    assert rl.math_reward(opener + reasoning, "20") == 0
    for start in (opener, ""):
        assert rl.math_reward(start + reasoning + closer, "20") == 0
        for ending in ("<answer>21</answer>", "It is 21.", "Answer: 21", "\\boxed{21}", "21<|return|>"):
            assert rl.math_reward(start + reasoning + closer + ending, "21") == 1
            assert rl.math_reward(start + reasoning + closer + ending, "20") == 0


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("5*6=30\n#### 30 boxes\nChecked 2 times.", "30", "2"),
        ("5*6=30\n#### 30 and I checked it 2 times", "30", "2"),
        ("#### Step 1\nWe add 2.\n#### Final Answer\n30\n\nThat took 2 steps.", "30", "2"),
        ("First \\boxed{2}, which is wrong.\n**Final answer:** 30", "30", "2"),
        ("Answer: 2\nNo, wait: \\boxed{30}", "30", "2"),
        ("\\boxed{30}. The answer is correct, as 30/15 = 2.", "30", "2"),
        ("\\boxed{30}. If the answer is 2, it fails.", "30", "2"),
        ("It is \\boxed{30}, in \\boxed{} as asked.", "30", "0"),
        ("\\boxed{\\text{The answer is } 30}", "30", "0"),
        ("\\boxed{\\text{Area} = 30}", "30", "0"),
        ("Answer: 30 (15 times 2)", "30", "2"),
        ("Answer: 30 (15*2)", "30", "900"),
        ("Answer: 15 * 2 = 30", "30", "15"),
        ("Answer: 15 boxes * 2 eggs = 30 eggs", "30", "15"),
        ("Answer:\n1. Take 15.\n2. Double it to get 30.", "30", "1"),
        ("<answer>\n15 + 5 = 20\n20 + 10 = 30\n</answer>", "30", "20"),
        ("It takes 10 minutes + 20 minutes = <<10+20=30>>30 minutes", "30", "20"),
        ("That is $15/month x 2 months = $30/year.", "30", "2"),
        ("So 3 / 10 x 100% = 30% are red.", "30", "100"),
        ("After 2 days, 30 eggs are left.", "30", "2"),
        ("\\boxed{\\text{There are } 30 \\text{ ways}}", "30", "0"),
        ("He spends 2$ on tea, and has 30$ left.", "30", "2"),
        ("<answer>\n30\nChecked 2 times.\n</answer>", "30", "2"),
        ("Answer: 15 times 2", "30", "15"),
        ("Answer: 5 squared", "25", "5"),
        ("Answer: Rs. 30", "30", "3"),
        ("\\boxed{30^{\\text{th}}}", "30", "3"),
        ("The correct option is C.", "C", "D"),
        ("It is 30, not 2.", "30", "2"),
        ("She has **30 eggs** after 2 days.", "30", "2"),
        ("It's $2 each, so she pays $30.", "30", "2"),
        ("That is a 30% rise", "30", "3"),
        ("It comes to 30!", "30", "3"),
        ("So 30 is the value of $x$.", "30", "x"),
        ("He buys 30 DVDs.", "30", "3"),
        ("所以答案是30个。", "30", "3"),
        ("Hence\n\\[\nx = \\frac{60}{2}\n\\]", "30", "2"),
        ("\\begin{align*}\nx &= 15 + 15 \\\\\n&= 30\n\\end{align*}", "30", "15"),
        ("So the area is 2\\sqrt{7} square units.", "2\\sqrt7", "2"),
        ("Answer: \\frac{1}{3} \\approx 0.33", "0.33", "0.3"),
        ("Answer: \\frac{1}{3} \\approx 7", "1/3", "7"),
        ("Answer: 1/2 or 0.5", "0.5", "2"),
        ("\\boxed{\\textbf{(C) } 30}", "C", "D"),
        ("\\boxed{\\textbf{(C) } 30}", "30", "3"),
        ("$x=\\boxed{2}$ or $x=\\boxed{30}$", "30, 2", "30"),
        ("\\boxed{30}\\%", "0.3", "3"),
        ("\\boxed{5!}", "120", "5"),
    ],
)
def test_the_final_answer_is_found(completion, right, wrong):
    assert rl.math_reward(completion, right) == 1
    assert rl.math_reward(completion, wrong) == 0


@pytest.mark.parametrize(
    "completion",
    [
        "Answer: 4 or 5",
        "Answer: 4 to 5",
        "Answer: 4 apples or maybe 5 apples",
        "Answer: 4 (or 5)",
        "\\boxed{4} \\boxed{5}",
        "\\boxed{4 \\text{ or } 5}",
        "\\boxed{\\text{not } 4}",
        "\\boxed{4 5}",
        "\\boxed{1 3}",
        "The answer is not 4.",
        "It is less than 4.",
        "So \\boxed{4",
        "<think>a</think>\\boxed{4}<think>Or rather",
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary to=f<|message|>4",
    ],
)
def test_a_hedge_a_denial_and_an_unfinished_reply_score_zero(completion):
    assert [rl.math_reward(completion, answer) for answer in ("4", "5")] == [0, 0]


def test_a_gold_answer_may_be_a_number_or_a_whole_reply():
    assert rl.math_reward("0.00001", 1e-05) == 1
    assert rl.math_reward("7", "<think>\\boxed{6}?</think>It is 7.") == 1
    assert rl.math_reward("<think>", "<think>") == 0


@pytest.mark.parametrize(
    "completion",
    [
        "\\boxed{9^{9^{9^{9}}}}",
        "1e999999999",
        "(10^{9})!",
        "\\boxed{1" + " km" * 50 + "#}",
        *[piece * 20_000 for piece in ("1 ", "{", "$a", "Answer: ", " ", "$", "9")],
    ],
    ids=lambda completion: completion[:20],
)
def test_a_degenerate_reply_is_quick_in_any_thread(completion):
    rl.math_reward("x", "y")  # the imports
    started = time.process_time()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(rl.math_reward, completion, "7").result() == 0
    assert time.process_time() - started < 5


def test_the_public_function_has_a_time_limit_and_leaves_a_callers_timer_alone(monkeypatch):
    monkeypatch.setattr(builtin, "MATH_REWARD_SECONDS", 0.01)
    monkeypatch.setattr(builtin, "is_right", lambda *_: time.sleep(1) or True)
    signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        assert rl.math_reward("1", "1") == 0
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    assert left > 900
