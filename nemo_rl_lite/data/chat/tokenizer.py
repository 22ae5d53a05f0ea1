"""Loads a tokenizer with the run's chat template and added tokens."""

from pathlib import Path

from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from nemo_rl_lite.config.schema import PolicyConfig
from nemo_rl_lite.utils.errors import InputError, summarize
from nemo_rl_lite.utils.terminal import say
from nemo_rl_lite.utils.text_files import read_text

_TEMPLATES = {
    "plain": (
        "{% for m in messages %}{{ '\\n\\n' if not loop.first }}{{ m.role | capitalize }}: {{ m.content }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ '\\n\\nAssistant:' if add_generation_prompt }}"
    ),
    "passthrough": "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}",
}


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns the BOS token's text if the tokenizer starts each text with it, and else the empty string."""
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return tokenizer.bos_token if adds_bos else ""


def _stock_tokenizer(config: PolicyConfig) -> PreTrainedTokenizerBase:
    key = "policy.tokenizer.name" if config.tokenizer.name else "policy.model_name"
    name = config.tokenizer.name or config.model_name
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=config.tokenizer_revision, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"{key}: no tokenizer can be loaded from {name!r}: {summarize(error)}") from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes an empty one where files are missing
        raise InputError(f"{key}: {name!r} holds no tokenizer; policy.tokenizer.name names one")
    return tokenizer


def _add_tokens(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> dict[int, list[int]]:
    """Adds tokens. Returns the id of each one that is new, with the ids that spelt its text before."""
    known = tokenizer.get_vocab() if texts else {}
    spellings = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts if text not in known}
    already_added = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts if text not in already_added])
    return {tokenizer.convert_tokens_to_ids(text): spelling for text, spelling in spellings.items()}


def new_tokens(config: PolicyConfig) -> dict[int, list[int]]:
    """Returns the ids that `policy.tokenizer.add_tokens` adds, each with the ids that spelt its text before."""
    if not config.tokenizer.add_tokens:
        return {}
    return _add_tokens(_stock_tokenizer(config), config.tokenizer.add_tokens)


def with_added_tokens(name: str, revision: str | None, texts: list[str]) -> PreTrainedTokenizerBase:
    """Loads a tokenizer that the driver has checked already."""
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    _add_tokens(tokenizer, texts)
    return tokenizer


def load_tokenizer(config: PolicyConfig) -> PreTrainedTokenizerBase:
    tokenizer = _stock_tokenizer(config)
    texts = config.tokenizer.add_tokens
    added = _add_tokens(tokenizer, texts)
    if texts:
        say(f"Tokens: {len(added)} added, and {len(set(texts)) - len(added)} that the tokenizer had already")
    return with_template(tokenizer, config.tokenizer.chat_template)


def with_template(tokenizer: PreTrainedTokenizerBase, template: str | None) -> PreTrainedTokenizerBase:
    """Sets the tokenizer's chat template from a built-in name, Jinja text or a file's path. None keeps its own."""
    if not (template or tokenizer.chat_template):
        say('Template: "User: ... Assistant: ...", as the tokenizer has none; policy.tokenizer.chat_template sets one')
        template = "plain"
    if template in _TEMPLATES:
        bos = "{{ bos_token }}" if leading_bos(tokenizer) else ""
        tokenizer.chat_template = bos + _TEMPLATES[template]
    elif template:
        is_jinja = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_jinja else read_text(Path(template).expanduser())
    return tokenizer
