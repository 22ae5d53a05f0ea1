"""Guesses which key the user meant by an unknown one, and stays silent when no guess is likely."""

import difflib
from collections.abc import Sequence

_TYPO = 0.8  # the least similarity of two spellings
# Words that people type for a key, each with the ending of ours.
_SYNONYMS = {
    "model": "policy.model_name",
    "dataset": "data.train.dataset_name",
    "data_path": "data.train.data_path",
    "dataset_name": "data.train.dataset_name",
    "train_file": "data.train.data_path",
    "batch_size": "policy.train_global_batch_size",
    "epochs": "max_num_epochs",
    "num_epochs": "max_num_epochs",
    "steps": "max_num_steps",
    "num_steps": "max_num_steps",
    "lora": "lora_cfg.enabled",
    "rank": "lora_cfg.dim",
    "r": "lora_cfg.dim",
    "patience": "early_stopping_patience",
    "warmup": "scheduler.warmup_steps",
    "gpus": "cluster.gpus_per_node",
    "num_gpus": "cluster.gpus_per_node",
    "dtype": "policy.precision",
}


def _similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def _has_section_of(typed: str, known: str) -> bool:
    """Whether the innermost sections are nearly the same, or the typed one is the start of ours."""
    theirs, ours = (_last_part(key.rpartition(".")[0]) for key in (typed, known))
    return bool(theirs) and (ours.startswith(theirs) or _similarity(theirs, ours) >= _TYPO)


def _is_typo_of(typed: str, known: str) -> bool:
    """Whether the last parts are nearly the same. A short word must be in the right section, or any might match."""
    similarity = _similarity(_last_part(typed), _last_part(known))
    if typed.rpartition(".")[0] == known.rpartition(".")[0]:
        return similarity >= _TYPO or (len(typed) == len(known) and _similarity(typed, known) >= _TYPO + 0.05)
    return similarity >= _TYPO and len(_last_part(typed)) >= 8


def likely_key(typed: str, known_keys: Sequence[str]) -> str | None:
    """Returns the key with a synonym's meaning, the same name in another section, or nearly the same spelling."""
    typed = typed.lower().replace("-", "_")
    word = _last_part(typed)
    synonyms = [key for key in known_keys if word in _SYNONYMS and f".{key}".endswith(f".{_SYNONYMS[word]}")]
    namesakes = [key for key in known_keys if _last_part(key) == word]
    is_ambiguous = len(namesakes) > 2  # such as `enabled`, of which only the section can tell
    close_namesakes = [key for key in namesakes if not is_ambiguous or _has_section_of(typed, key)]
    misspelt = [key for key in known_keys if _is_typo_of(typed, key) and key not in namesakes]
    in_place = [key for key in namesakes if _similarity(typed, key) >= _TYPO + 0.1]
    candidates = in_place or synonyms or close_namesakes or misspelt
    return max(candidates, key=lambda key: _similarity(typed, key), default=None)
