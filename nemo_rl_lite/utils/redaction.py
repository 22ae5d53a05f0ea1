"""Redacts secrets from text that is printed or stored."""

import os
import re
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


def redacted(value: Any) -> Any:
    """Returns a copy of text, or of lists and mappings that hold text, with the secrets replaced."""
    return _redact(value, None, _secret_variables())


def _secret_variables() -> list[tuple[str, str]]:
    """Lists the environment's secrets as (name, value). The longest is first, since one may contain another."""
    secrets = []
    for name in os.environ:
        if not _VARIABLE.fullmatch(name):
            continue
        value = os.environ[name]
        if len(value) >= MIN_LENGTH and not os.path.exists(value):  # the path of a secret is not itself one
            secrets.append((name, value))
    return sorted(secrets, key=lambda secret: -len(secret[1]))


def _redact(value: Any, field: object, variables: list[tuple[str, str]]) -> Any:
    if isinstance(value, dict):
        return {key: _redact(item, key, variables) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(item, field, variables) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in variables:
        value = value.replace(secret, f"<secret:{name}>")
    value = _SHAPES.sub(_replacement, value)
    if _FIELD.fullmatch(str(field)) and not MARK.fullmatch(value):
        return "<secret>"
    return value


def _replacement(match: re.Match[str]) -> str:
    kept = match["before"] or match["query"] or ""
    return f"{kept}<secret>"
