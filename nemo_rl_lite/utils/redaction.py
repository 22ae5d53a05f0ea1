"""Takes secrets out of text that is printed or stored."""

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
    r"|\b(?:hf_|ghp_|github_pat_|wandb_v1_|sk-(?=[\w-]{0,40}\d))[\w-]{30,}",
    re.IGNORECASE,
)


def _variables() -> list[tuple[str, str]]:
    """The longest first, since one may hold another. A path names a secret, and is none."""
    found = [(name, os.environ[name]) for name in os.environ if _VARIABLE.fullmatch(name)]
    secrets = [(name, value) for name, value in found if len(value) >= MIN_LENGTH and not os.path.exists(value)]
    return sorted(secrets, key=lambda secret: -len(secret[1]))


def redacted(value: Any) -> Any:
    """A copy of text, or of lists and mappings that hold text."""
    variables = _variables()

    def clean(value: Any, field: object = None) -> Any:
        if isinstance(value, dict):
            return {key: clean(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item, field) for item in value]
        if not isinstance(value, str):
            return value
        value = _SHAPES.sub(
            lambda match: f"{match['before'] or match['query'] or ''}<secret>", _marked(value, variables)
        )
        return "<secret>" if _FIELD.fullmatch(str(field)) and not MARK.fullmatch(value) else value

    return clean(value)


def _marked(text: str, variables: list[tuple[str, str]]) -> str:
    for name, secret in variables:
        text = text.replace(secret, f"<secret:{name}>")
    return text
