"""Results by prompt: loaded where the cache has them, and stored as the rest are computed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kappa_lens.engine.cache.shards import Shards, Values, take
from kappa_lens.utils.activation_store import ActivationStore
from kappa_lens.utils.fingerprint import fingerprint
from kappa_lens.utils.memory import Budget

_LARGE = "residuals"  # the one value that may outgrow memory, and so is held in a `ActivationStore`


def distinct_keys(prompts: Iterable[Any]) -> list[str]:
    """Repeats of a prompt are told apart, or a rerun would differ by rounding."""
    seen: Counter[str] = Counter()
    keys = []
    for prompt in prompts:
        seen[key := fingerprint(prompt)] += 1
        keys.append(f"{key}-{seen[key]}")
    return keys


class Results:
    """`values` has a place for each row of `keys`, in their order, which is written only once.

    Add rows within `with results.shards:`.
    """

    def __init__(self, shards: Shards, keys: Mapping[int, str], budget: Budget) -> None:
        self.shards, self._keys, self._budget = shards, keys, budget
        self.values: dict[str, Any] = {}
        self._place_of = {row: place for place, row in enumerate(keys)}
        self._lacking = set(keys)

    def load(self, rows: Iterable[int]) -> set[int]:
        """Fetch those rows from the cache, and return the ones that remain to be computed."""
        rows = self._lacking.intersection(rows)
        for found, values in self.shards.find({self._keys[row]: row for row in rows}):
            self._write(found, values)
        return self._lacking & rows

    def add(self, rows: Sequence[int], values: Values) -> None:
        if places := [place for place, row in enumerate(rows) if row in self._lacking]:
            rows, values = [rows[place] for place in places], take(values, places)
            self.shards.add([self._keys[row] for row in rows], values)
            self._write(rows, values)

    def _write(self, rows: Sequence[int], values: Values) -> None:
        for name, tensor in values.items():
            shape = len(self._keys), *tensor.shape[1:]
            if name not in self.values:
                large = name == _LARGE
                empty = (
                    ActivationStore.zeros(shape, self._budget) if large else tensor.new_zeros(shape)
                )
                self.values[name] = empty
            self.values[name][[self._place_of[row] for row in rows]] = tensor
        self._lacking.difference_update(rows)
