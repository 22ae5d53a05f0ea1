"""Finds the final answer in a reply or a worked solution.

math-verify's own search is not used, since it reads a formula only between delimiters: in "2\\sqrt{3}" it finds 2.
"""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from nemo_rl_lite.rollout.rewards.math.notation import without_text_commands
from nemo_rl_lite.rollout.rewards.math.units import UNIT
from nemo_rl_lite.rollout.rewards.math.words import FILLER, brace_groups, find_words, mask_latex

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z])\s*([^\s{$]*)")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;&]|\\[()\[\],; \\]|\\q?quad|\\text|[{}]|\band\b|\bor\b|[a-zA-Z](?:_\w)?\s*=)*")
_LABEL = re.compile(
    r"(?P<tag><answer>)"
    r"|\banswer[* ]*[:\uff1a]"
    r"|^[ \t*#]*(?:final )?answer[* ]*$"  # a heading
    r"|^[ \t*]*a\**:(?![^\n]*\n[ \t*]*b\**:)"  # GSM8K's model solutions, but not a list of choices
    r"|(?P<weak>(?<!#)####(?!#)(?![ \t]*\d+[.)][ \t]+\S[^\n]*\n)"  # GSM8K's marker, but not a numbered heading
    r"|(?<!if the )(?<!if our )\b(?:answers?|option|choice) (?:is|are|would be|must be|should be)\b:?"
    r"|答案[是为]?[:\uff1a]?)",
    re.IGNORECASE | re.MULTILINE,
)
_BREAK = re.compile(
    r"\n|[.!?](?=\s|$)(?<![\d)\\]!)|(?<=\d!)(?= [A-Z])|[?\"`—。\uff0c\uff1a]|(?<=\S):(?=\s)|</?[a-z]+>"
    r"|(?<![\w)}])\*\*|\*\*(?![\w({-])"  # bold, but not a power
    r"|(?<=\d) (?=\([^a-zA-Z()]*\)(?![\w(]))"  # an aside, as in "0.5 (50%)"
    r"|[\u2600-\u27bf\U0001f300-\U0001faff]"  # emoji
)
# Its comma joins no list: "After 3 days, 18 eggs are left".
_OPENING_CLAUSE = re.compile(r"\b(?:After|At|By|For|If|In|On|Since|When|With) [^.\n]{0,80}?(,) ")
_MONTH = r"(?:January|February|March|April|May|June|July|August|September|October|November|December)"
# These words belong to the formula beside them.
_SUFFIX = re.compile(rf"{UNIT}|per ?cent\b|(?:hundred|thousand|[mb]illion|trillion)\b|(?:square|cubic|per)(?= {UNIT})")
_PREFIX = re.compile(rf"{_MONTH}(?= \d)|(?:negative|minus)(?= \d)|(?i:infinity)")
_OPERATOR_WORDS = {
    r"plus (?=\d)": " + ",
    r"minus (?=\d)": " - ",
    r"times (?=\d)": " * ",
    r"divided by (?=\d)": " / ",
    r"squared\b": "^2",
    r"cubed\b": "^3",
}
_DENIAL = re.compile(r"(?:\bnot|n't(?: be)?|\bthan)[ *]+$")
_CONJUNCTION = re.compile(r"[ ,*]*and[ *]+|[^.\n\d]{0,20}\bor (?:maybe |perhaps |possibly |about )?\**")
_OPERATOR_FIRST = re.compile(r"\s*(?:[*+/=\u00d7÷x] |- |\\times|\\cdot)")
_CONTENT = re.compile(r"\d|\\[a-zA-Z]|[π∞∅¼-¾\u2150-\u215e]|\bpi\b|(?i:infinity)|[a-zA-Z)'] ?[-+*/^=<>≤≥] ?-?[a-zA-Z(]")
_VARIABLES = re.compile(r"[$\\( -]*[a-zA-Z\u0370-\u03ff]{1,4}(?:\)?[, ] ?\(?[a-zA-Z])*[$\\) ]*")


@dataclass(frozen=True)
class FinalAnswer:
    formula: str  # empty if the answer is in words
    statement: str  # the box or the line that holds it
    is_guess: bool = False  # whether the text offers other candidates, and marks none
    is_boxed: bool = False


@dataclass(frozen=True)
class _Span:
    start: int
    end: int


def _breaks(mask: str) -> list[tuple[int, int]]:
    """Returns the spans of the words and punctuation that end a formula."""
    breaks = []
    previous_end = 0
    for word in find_words(mask):
        follows_formula = mask[previous_end : word.start()].strip(" /")
        is_suffix = follows_formula and _SUFFIX.match(mask, word.start())
        if not (is_suffix or _PREFIX.match(mask, word.start())):
            breaks.append(word.span())
            previous_end = word.end()
    breaks += [match.span() for match in _BREAK.finditer(mask)]
    for clause in _OPENING_CLAUSE.finditer(mask):
        if not re.search(r"[(\[]|\b(?:is|are|gets?|ha[sv]e?)\b", clause[0]):
            breaks.append(clause.span(1))
    return sorted(breaks)


def _trimmed(mask: str, start: int, end: int) -> _Span:
    """Drops the punctuation at a span's ends, and the part beyond a bracket that it does not close."""
    opened = []
    for index in range(start, end):
        if mask[index] in "([":
            opened.append(index)
        elif mask[index] in ")]" and opened:
            opened.pop()
        elif mask[index] in ")]":
            end = index
            break
    if opened and mask[start : opened[0]].strip():
        end = opened[0]
    elif opened:
        start = opened[0] + 1
    piece = mask[start:end]
    kept = piece.lstrip(" \t\r,;:=*#~≈")
    start += len(piece) - len(kept)
    return _Span(start, start + len(kept.rstrip(" \t\r,;:=*/+-")))


def _formulas(text: str) -> list[_Span]:
    """Finds the formulas in prose. Those joined by "and" or "or" are one, so that a hedge matches neither part."""
    mask = mask_latex(text)
    spans: list[_Span] = []
    for (_, start), (end, _) in pairwise([(0, 0), *_breaks(mask), (len(text), len(text))]):
        span = _trimmed(mask, start, max(start, end))
        formula = text[span.start : span.end]
        if not (FILLER in mask[span.start : span.end] or _CONTENT.search(formula) or _VARIABLES.fullmatch(formula)):
            continue
        if _DENIAL.search(text[max(span.start - 12, 0) : span.start]):
            continue
        if spans and _CONJUNCTION.fullmatch(text, spans[-1].end, span.start):
            span = _Span(spans.pop().start, span.end)
        spans.append(span)
    return spans


def _leading(text: str, spans: list[_Span]) -> FinalAnswer | None:
    """Returns the formula that a text opens with, if any."""
    lead = re.match(r"(?:[\s*`\":=~≈]|about\b|approximately\b|exactly\b|option\b)*", text, re.IGNORECASE)
    assert lead
    if not spans or spans[0].start > lead.end():
        return None
    line = text[spans[0].start :].partition("\n")[0]
    span = spans[0]
    if spans[1:] and text[span.end : spans[1].start] == " to ":  # a range is neither of its ends
        return FinalAnswer(text[span.start : spans[1].end], line)
    for following in spans[1:]:  # a calculation with nouns in it, such as "3 boxes * 4 eggs = 12 eggs"
        gap = re.match(r"[ a-zA-Z]*?(?= [*+/=\u00d7÷x-] )", text[span.end : following.end])
        if "=" not in line or not gap or not _OPERATOR_FIRST.match(text, span.end + gap.end()):
            break
        span = following
    return FinalAnswer(text[span.start : span.end], line)


def _last(text: str, spans: list[_Span]) -> FinalAnswer:
    """Returns the last formula of unmarked prose, preferring one in bold on its line."""
    statement = text.strip().rpartition("\n")[2]
    candidates = [span for span in spans if _CONTENT.search(text[span.start : span.end])]
    if not candidates:
        is_alone = len(spans) == 1 and not re.search(r"\w", text[: spans[0].start] + text[spans[0].end :])
        return FinalAnswer(text[spans[0].start : spans[0].end] if is_alone else "", statement)
    line_start = text.rfind("\n", 0, candidates[-1].start) + 1
    bold = [span for span in candidates if span.start >= line_start and text.count("**", line_start, span.start) % 2]
    span = (bold or candidates)[-1]
    is_guess = len({text[other.start : other.end] for other in bold or candidates}) > 1
    return FinalAnswer(text[span.start : span.end], statement, is_guess)


def _labelled(label: re.Match[str]) -> FinalAnswer | None:
    """Returns the answer that follows a label, or None if the label turns out to be prose."""
    text = label.string[label.end() :].partition("</answer>")[0]
    is_heading = label[0] == "####" and not text.partition("\n")[0].strip()
    spans = _formulas(text)
    leading = None if is_heading else _leading(text, spans)
    if label["tag"] and leading and "=" in leading.formula and "\n" in text[spans[0].end :].rstrip():
        return _last(text, spans)  # several lines of working
    if leading:
        return leading
    first_line = text.strip().partition("\n")[0]
    if label["weak"]:
        is_short = len(text.split()) <= 3 and not spans and not re.search(r"correct|right|verified|above", text)
        return FinalAnswer("", first_line) if is_short and first_line else None
    last = _last(text, spans)
    if re.fullmatch(r"[*\w]+\.?", first_line):  # one word, such as "Yes", and then its reasons
        return FinalAnswer("", first_line)
    return last if last.formula or label["tag"] else None


def _boxed(text: str) -> tuple[int, FinalAnswer] | None:
    """Returns the last box and its position. Boxes side by side are one answer, a list."""
    ends = brace_groups(text)
    runs: list[list[str]] = []
    start = end = 0
    for box in _BOX.finditer(text):
        if box.start() < end:  # within another
            continue
        if not box[1] and box.end() not in ends:  # cut off
            return box.start(), FinalAnswer("", "")
        content = box[1] or text[box.end() + 1 : ends[box.end()] - 1].strip()
        if not content:  # as in "put the answer in \boxed{}"
            continue
        if not (runs and _BETWEEN_BOXES.fullmatch(text, end, box.start())):
            runs.append([])
        start = box.start()
        end = box.end() if box[1] else ends[box.end()]
        percent = re.compile(r"[ $]*\\?%").match(text, end)
        if percent and "%" not in content:
            content += "%"
            end = percent.end()
        runs[-1].append(content)
    if not runs:
        return None
    answers = [", ".join(dict.fromkeys(run)) for run in runs]
    return start, FinalAnswer(answers[-1], answers[-1], is_guess=len(set(answers)) > 1, is_boxed=True)


def _without_lead_in(boxed: FinalAnswer) -> FinalAnswer:
    """Reduces a box that holds a sentence, such as "There are 7 ways", to its one formula."""
    prose = without_text_commands(boxed.formula)
    words = find_words(mask_latex(prose))
    if not words or words[0].start() > 0 or prose.startswith("=", words[0].end()):
        return boxed
    inner = _last(prose, _formulas(prose))
    if inner.is_guess or not inner.formula:
        return boxed
    return replace(boxed, formula=inner.formula)


def _without_clutter(text: str) -> str:
    text = re.sub(r"[ \t]{2,}", " ", text)
    text = re.sub(r"\${3,}", "$$", text)
    text = re.sub(r"<<[^<>\n]*>>", "", text)  # GSM8K's calculator
    text = re.sub(r"(?<=[a-zA-Z])\u2019", "'", text)
    text = re.sub(r"\b(?:np|numpy|math|sympy)\.(?=[a-z]+\(|pi\b)", "", text)
    text = re.sub(r"\bRs\.? ?(?=\d)", "₹", text)
    for words, operator in _OPERATOR_WORDS.items():
        text = re.sub(rf"(?<=\d) {words}", operator, text)
    text = re.sub(r"^```\w*$", "", text, flags=re.MULTILINE)
    if len(re.findall(r"^[ \t]*(?:\d+\.|[-*•]) ", text, re.MULTILINE)) > 1:  # a list's numerals and bullets
        text = re.sub(r"^[ \t]*(?:\d+\.|[-*•]) ", "Then ", text, flags=re.MULTILINE)
    return text


def find_final_answer(text: str) -> FinalAnswer:
    """Returns the last answer that a text boxes or labels, or else its last formula."""
    text = _without_clutter(text)
    box_position, boxed = _boxed(text) or (-1, None)
    labels = [label for label in _LABEL.finditer(text) if label.start() > box_position]
    for label in reversed(labels[-8:]):  # a reply that repeats itself may have thousands
        labelled = _labelled(label)
        is_in_box = boxed is not None and label[0] in boxed.formula
        if labelled and not is_in_box and (labelled.formula or label["tag"] or not boxed):
            return labelled
    if boxed:
        return _without_lead_in(boxed)
    return _last(text, _formulas(text))
