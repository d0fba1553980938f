"""Switch attention heads off at a prompt's last token, in a replay or in a user's own calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.base import Counts, Edit, State
from kappa_lens.edits.hooks.attaching import as_pairs
from kappa_lens.edits.hooks.edit_hooks import EditHooks
from kappa_lens.edits.hooks.placement import Placement
from kappa_lens.engine.replay.intervention import Intervention, Tail
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.adapters import Hook

Head = tuple[int, int]  # its layer, and its number there
HeadOutputs = Float[Tensor, "prompt position head d_head"]


def head_ablation(head: Head, n_heads: int) -> Intervention:
    """Return the intervention that zeroes one head's output."""
    layer, number = head

    def zeroed(tail: Tail) -> Tail:
        by_head = tail.unflatten(-1, (n_heads, -1)).clone()
        by_head[:, :, number] = 0
        return by_head.flatten(-2)

    return Intervention(hook_name("z", layer), 1, zeroed)


def head_ablation_hooks(heads: Sequence[Head], model: Any) -> list[Hook]:
    """Return hooks that zero those heads' outputs, and leave generated tokens alone."""
    return as_pairs(EditHooks(_ZeroedHeads(tuple(heads)), Placement()), model, point="z")


@dataclass(frozen=True)
class _ZeroedHeads(Edit):
    """An edit to the heads' outputs, in place of the residual stream."""

    heads: tuple[Head, ...]
    _is_tokenwise = True

    @property
    def layers(self) -> list[int]:  # type: ignore[override]
        return sorted({layer for layer, _ in self.heads})

    def shift(
        self, layer: int, residual: HeadOutputs, n_options: Counts, state: State
    ) -> HeadOutputs:
        numbers = [number for own_layer, number in self.heads if own_layer == layer]
        shift = torch.zeros_like(residual)
        shift[:, :, numbers] = -residual[:, :, numbers]
        return shift
