"""One config on its way from NeMo RL's keys to ours. Whatever no rule takes is copied or reported at the end."""

from collections.abc import Iterator
from typing import Any

from nemo_rl_lite.cli.nemo_rl.files import Unresolved

# Sections whose `enabled: false` leaves their other keys in force.
_IN_FORCE_WHEN_OFF = ("checkpointing", "policy.generation.colocated")
# Mappings that are one value here.
_WHOLE = ("policy.tokenizer.chat_template_kwargs", "policy.generation.vllm_kwargs", "data.train", "data.validation")


class Conversion:
    def __init__(self, algorithm: str, values: dict[str, Any]) -> None:
        self.algorithm = algorithm
        self.notes: list[str] = []
        self.sections_off: list[str] = []
        self.ours: dict[str, Any] = {}
        self.theirs = dict(self._flattened(values, ""))  # the keys that no rule has taken yet
        self._all = dict(self.theirs)

    def _flattened(self, value: Any, key: str) -> Iterator[tuple[str, Any]]:
        is_section = isinstance(value, dict) and value
        if isinstance(value, Unresolved):
            self.notes.append(f"{key}: dropped, since it has no value here: {value}")
        elif not is_section:
            yield key, value
        elif key in _WHOLE:
            yield key, self._without_unresolved(value, key)
        elif value.get("enabled") is False and key not in _IN_FORCE_WHEN_OFF:
            self.sections_off.append(key)
        else:
            for name, inner in value.items():
                yield from self._flattened(inner, f"{key}.{name}" if key else name)

    def _without_unresolved(self, value: dict[str, Any], key: str) -> dict[str, Any]:
        kept = {}
        for name, inner in value.items():
            if isinstance(inner, Unresolved):
                self.notes.append(f"{key}.{name}: dropped, since it has no value here: {inner}")
            else:
                kept[name] = self._without_unresolved(inner, f"{key}.{name}") if isinstance(inner, dict) else inner
        return kept

    def get(self, key: str, default: Any = None) -> Any:
        """Returns one of their values, taken or not."""
        value = self._all.get(key)
        return default if value is None else value

    def take(self, key: str, default: Any = None) -> Any:
        """Returns one of their values, which the caller then answers for."""
        self.theirs.pop(key, None)
        return self.get(key, default)

    def take_section(self, section: str) -> dict[str, Any]:
        keys = [key for key in self.theirs if key.startswith(f"{section}.")]
        return {key.removeprefix(f"{section}."): self.take(key) for key in keys}

    def rename(self, theirs: str, ours: str) -> None:
        """Moves a value that means the same here. It outranks theirs of our name."""
        value = self.take(theirs)
        if value is not None:
            self.theirs.pop(ours, None)
            self.ours[ours] = value

    def note(self, key: str, text: str) -> None:
        self.notes.append(f"{key}: {text}")
