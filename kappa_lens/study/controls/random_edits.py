"""The control that asks whether any edit of KAPPA's size would do as well."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Candidate, Counts, Edit, Residual, State
from kappa_lens.engine import Outcome
from kappa_lens.study.controls.base import Control
from kappa_lens.study.fold import Fold
from kappa_lens.study.scores import Result
from kappa_lens.utils.devices import to_device
from kappa_lens.utils.fingerprint import fingerprint

_DRAWS = 3
_HUGE = 1e6


class RandomEditControl(Control):
    name = "random_edit"
    title = "a random edit of KAPPA's size"
    about = "Should be near the unedited model."

    def results(self, fold: Fold) -> dict[str, Result]:
        draws = torch.stack([result.correct for result in fold.random_edits])
        return {self.name: Result(draws.mean(0))}


CONTROLS: list[type[Control]] = [RandomEditControl]


@dataclass(frozen=True)
class RandomEdits:
    """Makes random edits for a batch, each as long as the edit at `index` was on each prompt.

    They run in the test pass, since that is where the lengths become known.
    """

    index: int
    layers: Sequence[int]
    span: int
    seed: int

    @classmethod
    def like(cls, original: Candidate, edits: Sequence[Edit], seed: int) -> "RandomEdits":
        index = [edit is original for edit in edits].index(True)
        return cls(index, edits[index].layers, edits[index].span, seed)

    def __call__(self, outcomes: list[Outcome], prompts: Sequence[Prompt]) -> list[Edit]:
        # Seeded by prompt, so that neither batching nor resuming changes a direction.
        keys = [fingerprint(self.seed, str(prompt.tokens)) for prompt in prompts]
        # Where the original overflowed, so will they.
        norms = outcomes[self.index].edit_norms.nan_to_num(_HUGE, _HUGE)
        draws = ([(key, draw) for key in keys] for draw in range(_DRAWS))
        return [_RandomEdit(self.layers, norms, seeds, self.span) for seeds in draws]


@dataclass(frozen=True)
class _RandomEdit(Edit):
    """Adds a fresh direction for each prompt and layer."""

    layers: Sequence[int]
    norms: Float[Tensor, "prompt edited_layer"]
    seeds: Sequence[tuple[str, int]]
    span: int = 1

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        seeds = (int(fingerprint(seed, layer)[:15], 16) for seed in self.seeds)
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        last = residual[:, -1:]
        noise = torch.stack([torch.randn(last.shape[1:], generator=g) for g in generators])
        share = self.norms[:, self.layers.index(layer), None, None]
        direction = to_device(share * torch.nn.functional.normalize(noise, dim=-1), residual.device)
        return direction * last.norm(dim=-1, keepdim=True)
