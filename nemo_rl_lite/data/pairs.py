"""Turns a preference pair into a group of two continuations: the chosen, then the rejected."""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_rl_lite.batch import Group
from nemo_rl_lite.data.builder import BuildInput, Built, GroupBuilder
from nemo_rl_lite.data.builtin import BuiltinData, sums


@dataclass(frozen=True)
class PairBuilder(GroupBuilder):
    replies_used = 2
    needs_pairs = True

    def build(self, given: BuildInput) -> Iterator[Built]:
        group = given.encode_replies(2)
        chosen, rejected = group.continuations
        notes = ("with identical replies, which show no preference",) if chosen == rejected else ()
        yield Built(group, notes=notes)

    def builtin_data(self) -> BuiltinData:
        return sums()

    def reply_names(self, group: Group) -> list[str]:
        return ["chosen", "rejected"]
