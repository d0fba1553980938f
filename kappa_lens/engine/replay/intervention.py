"""Describe a change to one activation, which `Batch.replay` then makes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.probing.activations import hook_name

# One activation at each prompt's last tokens, in float32. Heads lie side by side.
Tail = Float[Tensor, "prompt span d"]


@dataclass(frozen=True)
class Intervention:
    """A function on one hook point's activations at each prompt's last `span` tokens.

    Edits, ablations, patches and gradient taps are all made of these.

    Attributes:
        hook_name: A hook point within a block.
        span: How many tokens the function is given.
        function: Returns their new activations.
        only_reads: Whether the function merely looks at a layer's `resid_post`, and its result is
            ignored. A replay then need not start early for it.
    """

    hook_name: str
    span: int
    function: Callable[[Tail], Any]
    only_reads: bool = False

    @property
    def layer(self) -> int:
        return int(self.hook_name.split(".")[1])

    @property
    def last_untouched_layer(self) -> int:
        """The last block that computes what it did without the intervention; −1 if none does."""
        return self.layer if self.hook_name.endswith("hook_resid_post") else self.layer - 1

    def disabled(self) -> "Intervention":
        """Return one that changes nothing, but makes a replay take the same path."""
        return replace(self, function=unchanged)

    def applied_to(self, tail: Tail) -> Tail:
        """Apply the function to the last `span` tokens of `tail`, which may hold more."""
        result = self.function(tail[:, -self.span :])
        if self.only_reads:
            return tail
        return torch.cat([tail[:, : -self.span], result], dim=1)


def adding(layer: int, offsets: Float[Tensor, "prompt d_model"]) -> Intervention:
    """Return the intervention that adds `offsets` to the last token's residual after `layer`."""
    name = hook_name("resid_post", layer)
    return Intervention(name, 1, lambda tail: tail + offsets[:, None].to(tail))


def unchanged(tail: Tail) -> Tail:
    return tail
