"""Orders the training examples: each once an epoch, or from several sources by their weights."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def _permutation(count: int, shuffle: bool, *seeds: int) -> np.ndarray:
    return np.random.default_rng(seeds).permutation(count) if shuffle else np.arange(count)


@dataclass(frozen=True)
class Mixture:
    """Sources whose examples lie end to end. An epoch draws as many examples as they have together."""

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    draws: tuple[int, ...]  # from each, in an epoch

    @classmethod
    def of(cls, names: Sequence[str], sizes: Sequence[int], weights: Sequence[float | None]) -> "Mixture":
        """With no weights, each source weighs as much as it has examples. Otherwise a missing weight is 1."""
        shares = np.array([weight or 1.0 for weight in weights] if any(weights) else sizes, dtype=float)
        exact = shares / shares.sum() * sum(sizes)
        draws = np.floor(exact).astype(int)
        largest_remainders = np.argsort(draws - exact, kind="stable")[: sum(sizes) - draws.sum()]
        draws[largest_remainders] += 1
        return cls(tuple(names), tuple(sizes), tuple(draws.tolist()))

    def sources_of(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.sizes), indices, side="right")

    def _drawn(self, source: int, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
        """Returns an epoch's examples of a source. Across epochs, none is drawn again before all have been."""
        size = self.sizes[source]
        first_pass, offset = divmod(epoch * self.draws[source], size)
        passes = range(first_pass, first_pass + (offset + self.draws[source]) // size + 1)
        stream = np.concatenate([_permutation(size, shuffle, seed, number, source + 1) for number in passes])
        return sum(self.sizes[:source]) + stream[offset : offset + self.draws[source]]

    def order(self, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
        """Spreads each source's draws evenly over the epoch, so that every step has about the same shares."""
        drawn = np.concatenate([self._drawn(source, shuffle, seed, epoch) for source in range(len(self.sizes))])
        places = np.concatenate([(np.arange(count) + 0.5) / count for count in self.draws])
        return drawn[np.argsort(places, kind="stable")]


@functools.lru_cache(maxsize=2)
def _order(count: int, mixture: Mixture | None, shuffle: bool, seed: int, epoch: int) -> np.ndarray:
    return mixture.order(shuffle, seed, epoch) if mixture else _permutation(count, shuffle, seed, epoch)


def indices_of_step(
    step: int, count: int, size: int, shuffle: bool, seed: int, mixture: Mixture | None = None
) -> list[int]:
    """Returns a step's examples, from its number alone. An epoch's last batch may be short."""
    epoch, batch = divmod(step - 1, math.ceil(count / size))
    return _order(count, mixture, shuffle, seed, epoch)[batch * size : (batch + 1) * size].tolist()
