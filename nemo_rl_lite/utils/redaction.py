"""Redacts secrets from text that is printed or stored."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Any

MIN_LENGTH = 8  # a shorter value would match ordinary words
MARK = re.compile(r"<secret:(\w+)>")  # stands for the value of an environment variable
_VARIABLE = re.compile(r"\w*(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|_KEY|APIKEY)", re.IGNORECASE)
_FIELD = re.compile(r"(\w*_)?(secret|password|api_?key|(access|auth|hf|api)_token)", re.IGNORECASE)
_SHAPES = re.compile(
    r"(?P<before>://[^\s/:@]*:)[^\s/@]+(?=@)"  # a URL's password
    r"|(?P<query>[?&][\w-]{0,32}(?:token|key|sig|signature|secret|password|credential)=)[^\s&'\"]+"
    r"|\b(?:hf_|ghp_|github_pat_|wandb_v1_|sk-(?=[\w-]{0,40}\d))[\w-]{30,}",  # well-known API keys
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Za-z][\w-]*")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")

Secrets = dict[str, str]  # the variable's name, by each spelling of its value


def redacted(value: Any) -> Any:
    """Returns a copy of text or a number, or of lists and mappings that hold them, with the secrets replaced."""
    return _redact(value, None, _secret_variables())


def may_be_secret(name: str, value: str) -> bool:
    """Tells whether an environment variable's name or value suggests a secret, however short."""
    return bool(_VARIABLE.fullmatch(name)) or redacted(value) != value


def excerpt(value: Any, limit: int = 60) -> str:
    """Returns the start of a value's repr, for a message. It redacts first, since half a secret would not be found."""
    secrets = _secret_variables()
    secrets |= {secret.casefold(): name for secret, name in secrets.items()}  # as names and roles are once read
    text = repr(_redact(value, None, secrets))
    return _redact_text(text, secrets)[:limit]  # again, for the keys of mappings and for other objects' reprs


@functools.cache
def _own_words() -> frozenset[str]:
    """Returns the words of this library's source, among which are those of its settings, metrics and messages."""
    files = Path(__file__).parents[1].rglob("*.py")
    return frozenset(word for path in files for word in _WORD.findall(path.read_text(encoding="utf-8")))


def _is_secret(name: str, value: str) -> bool:
    if len(value) < MIN_LENGTH or os.path.exists(value):  # the path of a secret is not itself one
        return False
    # As in SORT_KEY=validation. To replace such a word would garble our own output, and give the value away.
    is_own_word = name.upper().endswith("_KEY") and _WORD.fullmatch(value) and value in _own_words()
    return not is_own_word


def _secret_variables() -> Secrets:
    secrets = {}
    for name in filter(_VARIABLE.fullmatch, os.environ):
        value = os.environ[name]
        if _is_secret(name, value):
            in_quotes = repr(value)[1:-1]
            in_both_quotes = repr(f'{value}"')[1:-2]  # in text that holds a " too, repr escapes a '
            for spelling in (value, in_quotes, in_both_quotes, json.dumps(value)[1:-1]):
                secrets[spelling] = name
    return secrets


def _redact(value: Any, field: object, secrets: Secrets) -> Any:
    if isinstance(value, dict):
        return {key: _redact(item, key, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(item, field, secrets) for item in value]
    if isinstance(value, str):
        value = _redact_text(value, secrets)
    elif isinstance(value, int | float):
        value = _redact_number(value, secrets)
    # A float under such a name is a score, as of a reward named keeps_secret.
    could_be_secret = type(value) is int or (isinstance(value, str) and not MARK.fullmatch(value))
    return "<secret>" if could_be_secret and _FIELD.fullmatch(str(field)) else value


def _redact_text(text: str, secrets: Secrets) -> str:
    if secrets:
        longest_first = sorted(secrets, key=len, reverse=True)  # one may contain another
        pattern = "|".join([MARK.pattern, *map(re.escape, longest_first)])  # a mark is matched so that it stays whole
        text = re.sub(pattern, lambda match: match[0] if match[1] else f"<secret:{secrets[match[0]]}>", text)
    return _SHAPES.sub(_replacement, text)


def _redact_number(number: float, secrets: Secrets) -> float | str:
    """Replaces a number that equals a secret, as one does that YAML or JSON has parsed."""
    for secret, name in secrets.items():
        if not _NUMBER.fullmatch(secret) or len(secret.strip("+-0.")) < MIN_LENGTH // 2:  # 00000001 is not every 1
            continue
        is_integer = isinstance(number, int) and "." not in secret
        if number == (int(secret) if is_integer else float(secret)):
            return f"<secret:{name}>"
    return number


def _replacement(match: re.Match[str]) -> str:
    kept = match["before"] or match["query"] or ""
    return f"{kept}<secret>"
