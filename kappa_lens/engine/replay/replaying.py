"""One prompt that has been through the model, and whose last token is run again on request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.hooks.attaching import as_pairs
from kappa_lens.edits.hooks.edit_hooks import EditHooks
from kappa_lens.edits.hooks.places import Placing
from kappa_lens.edits.steering import Place, State, Steering
from kappa_lens.engine.batches.batch import Batch, Tail
from kappa_lens.engine.batches.readouts import require_finite
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.adapters import Hook

Head = tuple[int, int]  # its layer, and its number there


@dataclass(frozen=True)
class LastToken:
    residuals: Float[Tensor, "layer d_model"]
    logits: Float[Tensor, " vocabulary"]
    edit_norm: float = 0.0  # over the residual's, summed over the edited layers


@dataclass(frozen=True)
class Replayer:
    """`batch` holds one prompt, and has given `logits`."""

    batch: Batch
    logits: Float[Tensor, " vocabulary"]

    @cached_property
    def residuals(self) -> Float[Tensor, "layer position d_model"]:
        positions = range(len(self.batch.prompts[0].tokens))
        names = (hook_name("resid_post", layer) for layer in range(self.batch.model.n_layers))
        found = torch.stack([self.batch.read_row(name, 0, positions).cpu() for name in names])
        return require_finite(found, self.batch.model)

    @property
    def unedited(self) -> LastToken:
        return LastToken(self.residuals[:, -1], self.logits.float().cpu())

    def replay(self, edit: Steering, heads: Sequence[Head] = ()) -> LastToken:
        """Under `edit`, with those heads writing nothing at the last token."""
        if not edit.layers and not heads:
            return self.unedited
        batch, residuals = self.batch, self.residuals[:, -1].clone()
        depth, n_heads = batch.model.n_layers, batch.model.n_heads

        def silence(head: int, tail: Tail) -> Tail:
            by_head = tail.unflatten(-1, (n_heads, -1)).clone()
            by_head[:, :, -1, head] = 0
            return by_head.flatten(-2)

        def record(layer: int, tail: Tail) -> Tail:
            residuals[layer] = tail[0, 0, -1]
            return tail

        untouched = min((layer - 1 for layer, _ in heads), default=depth)
        rerun, (norms,) = batch.editing([edit if edit.layers else Place([depth - 1])], untouched)
        silenced = [(hook_name("z", layer), partial(silence, head)) for layer, head in heads]
        later = range(max(rerun.after, 0), depth)
        recorded = [(hook_name("resid_post", layer), partial(record, layer)) for layer in later]
        logits = batch.rerun(replace(rerun, changes=[*silenced, *rerun.changes, *recorded]))
        finite = require_finite(logits[0, 0].float().cpu(), batch.model)
        return LastToken(residuals, finite, sum(norm.item() for norm in norms))


def silencing_hooks(heads: Sequence[Head], model: Any, at: int | None = None) -> list[Hook]:
    """The same in a user's own calls: at the prompt's last token, and at no generated one."""
    if not heads:
        return []
    return as_pairs(EditHooks(_Silence(tuple(heads)), {}, Placing(at=at)), model, point="z")


@dataclass(frozen=True)
class _Silence:
    """An edit to the heads' outputs, in place of the residual stream."""

    heads: tuple[Head, ...]
    reads, span, _is_tokenwise = (), 1, True

    @property
    def layers(self) -> list[int]:
        return sorted({layer for layer, _ in self.heads})

    def shift(self, layer: int, residual: Tensor, n_options: Tensor, state: State) -> Tensor:
        silent = [head for own_layer, head in self.heads if own_layer == layer]
        shift = torch.zeros_like(residual)
        shift[:, :, silent] = -residual[:, :, silent]
        return shift
