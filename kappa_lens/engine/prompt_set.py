"""Hold a list of prompts together with everything that has been computed from them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.batches.runner import Runner
from kappa_lens.engine.cache.results import Results
from kappa_lens.probing.activations import Activations
from kappa_lens.utils.fingerprint import fingerprint

NewResults = Callable[[Hashable, dict[int, str]], Results]  # from their name and the rows' keys


class PromptSet:
    """Prompts that were prepared together. Any part of them can be run, and no row is run twice.

    Attributes:
        runner: Runs the prompts, and keeps their batches.
        blank: What is known of the prompts before the model has run.
        positions: The token that is read in each row.
        option_layers: The layers at which every pass also reads the options.
    """

    def __init__(
        self,
        runner: Runner,
        blank: Activations,
        positions: Sequence[int],
        option_layers: Sequence[int],
    ) -> None:
        self.runner = runner
        self.blank = blank
        self.positions = positions
        self.option_layers = tuple(option_layers)
        self._results: dict[Hashable, Results] = {}
        self._rows_by_tokens: dict[Sequence[int], list[int]] = defaultdict(list)
        for row, prompt in enumerate(self.prompts):
            self._rows_by_tokens[prompt.tokens].append(row)

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self.runner.prompts

    @property
    def n_slots(self) -> int:
        """The largest number of options among the prompts."""
        return self.blank.option_logits.shape[1]

    def option_ends(self, row: int) -> Sequence[int]:
        return self.prompts[row].option_ends

    def rows_of(self, prompts: Sequence[Prompt]) -> list[int] | None:
        """Find a row of its own for each of those prompts, or return None if one has none."""
        taken: dict[int, None] = {}  # a set that keeps its order
        for prompt in prompts:
            alike = self._rows_by_tokens.get(prompt.tokens, ())
            free = (row for row in alike if row not in taken and self.prompts[row] == prompt)
            if (row := next(free, None)) is None:
                return None
            taken[row] = None
        return list(taken)

    def results(
        self, about: Hashable, details: Callable[[int], Any], new_results: NewResults
    ) -> Results:
        """Return the results that go by the name `about`, which are empty at first.

        A row's values may depend on `about`, on its prompt's tokens, and on its `details`.
        """
        if about not in self._results:
            keys = {row: fingerprint(key, details(row)) for row, key in enumerate(self.runner.keys)}
            self._results[about] = new_results(about, keys)
        return self._results[about]
