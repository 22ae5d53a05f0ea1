"""Tells words from products of variables, such as "red" from "mgh", and formulas from the prose around them."""

import re

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot)h?|csc|sqrt|exp|log|ln|pi"
FILLER = "0"  # stands for each character of LaTeX in a mask

_SHORT_WORDS = "am an as at be by do go he hi if in is it me my no of oh ok on or so to up us we mr mrs ms dr vs"
_LETTERS = re.compile(
    r"(?<![\\a-zA-Z])(?:[ap]\.m\.?|i\.e\.|e\.g\.|[A-Z]&[A-Z]s|[a-zA-Z]+(?:'(?:s|t|m|d|re|ve|ll)\b)?)"
    r"|[^\W\d_a-zA-Z\u0370-\u03ff²³¹\u2070-\u209f¼-¾\u2150-\u215e]+"  # another script, but not Greek or numerals
)
_ARTICLE = re.compile(r"[aAI] (?!(?:and|or|is|because|since)\b)(?:[a-z]{2}|[$\d])")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_DELIMITED = re.compile(
    r"\$\$.{1,2000}?\$\$|(?<!\\)\\\[.{1,2000}?\\\]|\\\(.{1,2000}?\\\)|\\begin\{([\w*]+)\}.{1,2000}?\\end\{\1\}",
    re.DOTALL,
)
_INLINE = re.compile(r"(?<!\\)\$((?:\\.|[^$\\\n])+)\$(?!\d)")


def brace_groups(text: str) -> dict[int, int]:
    """Maps the position of each opening brace to the one after its closing brace."""
    ends = {}
    opened = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            ends[opened.pop()] = brace.end()
    return ends


def _is_word(letters: re.Match[str]) -> bool:
    word = letters[0]
    text = letters.string
    before = text[max(letters.start() - 1, 0) : letters.start()]
    after = text[letters.end() : letters.end() + 1]
    if not word.isascii() or not word.isalpha():
        return True
    if re.fullmatch(FUNCTIONS, word) or text.startswith("sec(", letters.start()):
        return False
    if before in ("^", "_") or after in ("^", "_") or (before.isdigit() and len(word) <= 3):
        return False
    if len(word) == 1:
        return _ARTICLE.match(text, letters.start()) is not None
    if word.lower() in _SHORT_WORDS.split():
        around = text[max(letters.start() - 2, 0) : letters.start()] + text[letters.end() : letters.end() + 2]
        return not ("+" in around or after == "=")  # as in "ax + by"
    is_alphabetical = word.lower() in "abcdefghijklmnopqrstuvwxyz"
    return len(word) > 2 and not is_alphabetical and re.search("[aeiouy]", word, re.IGNORECASE) is not None


def find_words(text: str) -> list[re.Match[str]]:
    """Finds the words of natural language in a text."""
    return [letters for letters in _LETTERS.finditer(text) if _is_word(letters)]


def mask_braces(text: str) -> str:
    """Replaces the content of each pair of braces with filler of the same length."""
    characters = list(text)
    covered = 0
    for start, end in sorted(brace_groups(text).items()):
        if start >= covered:
            characters[start + 1 : end - 1] = FILLER * (end - start - 2)
            covered = end
    return "".join(characters)


def mask_latex(text: str) -> str:
    """Replaces LaTeX between braces or math delimiters with filler of the same length, so that only prose is left."""
    mask = _DELIMITED.sub(lambda match: FILLER * len(match[0]), mask_braces(text))
    pieces: list[str] = []
    position = 0
    while True:
        inline = _INLINE.search(mask, position)
        if not inline:
            return "".join(pieces) + mask[position:]
        touches_digit = inline[1][0].isdigit() or mask[max(inline.start() - 1, 0) : inline.start()].isdigit()
        is_price = touches_digit and bool(find_words(inline[1]))  # as in "$5 each, so $x$"
        end = inline.start() + 1 if is_price else inline.end()
        pieces.append(mask[position : inline.start()])
        pieces.append("$" if is_price else FILLER * len(inline[0]))
        position = end
