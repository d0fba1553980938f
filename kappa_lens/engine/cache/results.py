"""Load each prompt's results where the cache has them, and store the rest as they come."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.disk.shards import Shards, Values, take
from kappa_lens.utils.fingerprint import fingerprint
from kappa_lens.utils.memory import Budget

# The one value that may outgrow memory, and so is kept in an `ActivationStore`.
_LARGE = "residuals"


def distinct_keys(prompts: Iterable[Any]) -> list[str]:
    """Give each prompt a key for the cache.

    Repeats of a prompt get keys of their own, or a rerun would differ by rounding.
    """
    seen: Counter[str] = Counter()
    keys = []
    for prompt in prompts:
        key = fingerprint(prompt)
        seen[key] += 1
        keys.append(f"{key}-{seen[key]}")
    return keys


class Results:
    """Named tensors with a place for each row of `keys`, in their order. Each is written once.

    Add rows within `with results.shards:`.
    """

    def __init__(self, shards: Shards, keys: Mapping[int, str], budget: Budget) -> None:
        self.shards = shards
        self._keys = keys
        self._budget = budget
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
        """Store the values of those of `rows` that are still lacking."""
        places = [place for place, row in enumerate(rows) if row in self._lacking]
        if not places:
            return
        rows = [rows[place] for place in places]
        values = take(values, places)
        self.shards.add([self._keys[row] for row in rows], values)
        self._write(rows, values)

    def _write(self, rows: Sequence[int], values: Values) -> None:
        places = [self._place_of[row] for row in rows]
        for name, tensor in values.items():
            if name not in self.values:
                self.values[name] = self._zeros(name, like=tensor)
            self.values[name][places] = tensor
        self._lacking.difference_update(rows)

    def _zeros(self, name: str, like: Tensor) -> Tensor | ActivationStore:
        shape = len(self._keys), *like.shape[1:]
        if name == _LARGE:
            return ActivationStore.zeros(shape, self._budget)
        return like.new_zeros(shape)
