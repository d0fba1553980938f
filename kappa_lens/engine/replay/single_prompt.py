"""Keep one prompt's pass, and replay its last token on request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.base import Edit
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.readouts import require_finite
from kappa_lens.engine.replay.edits import ReplayedEdit
from kappa_lens.engine.replay.head_ablation import Head, head_ablation
from kappa_lens.engine.replay.intervention import Intervention, Tail
from kappa_lens.engine.replay.options import OptionFinder
from kappa_lens.probing.activations import hook_name


@dataclass(frozen=True)
class LastToken:
    """What the model computes at a prompt's last token."""

    residuals: Float[Tensor, "layer d_model"]
    logits: Float[Tensor, " vocabulary"]
    edit_norm: float = 0.0  # as a share of the residual's, summed over the edited layers


class PromptPass:
    """A batch of one prompt that has been through the model, and has given `logits`."""

    def __init__(self, batch: Batch, logits: Float[Tensor, " vocabulary"]) -> None:
        self._batch = batch
        self._logits = logits
        self._finder = OptionFinder(batch)
        self._names = [hook_name("resid_post", layer) for layer in range(batch.model.n_layers)]

    @cached_property
    def residuals(self) -> Float[Tensor, "layer position d_model"]:
        batch = self._batch
        positions = range(len(batch.prompts[0].tokens))
        by_layer = [batch.read_row(name, 0, positions).cpu() for name in self._names]
        return require_finite(torch.stack(by_layer), batch.model)

    @property
    def unedited(self) -> LastToken:
        return LastToken(self.residuals[:, -1], self._logits.float().cpu())

    def edited(self, edit: Edit, heads: Sequence[Head] = ()) -> LastToken:
        """Replay the last token under `edit`, with those heads switched off."""
        if not edit.layers and not heads:
            return self.unedited
        batch = self._batch
        residuals = self.residuals[:, -1].clone()

        def record(layer: int, tail: Tail) -> None:
            residuals[layer] = tail[0, -1]

        replayed = ReplayedEdit(edit, batch, self._finder)
        interventions = [head_ablation(head, batch.model.n_heads) for head in heads]
        interventions += replayed.interventions()
        for layer, name in enumerate(self._names):
            interventions.append(Intervention(name, 1, partial(record, layer), only_reads=True))
        (logits,) = batch.replay([interventions])
        logits = replayed.final_logits(logits)[0].float().cpu()
        edit_norm = sum(norm.item() for norm in replayed.norms)
        return LastToken(residuals, require_finite(logits, batch.model), edit_norm)
