"""Describe a user's call to a model, as far as an edit's hooks need to know it."""

from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Int
from torch import Tensor

from kappa_lens.edits.hooks.cache_memory import CacheMemory


@dataclass
class Generation:
    """One call to `generate`. Its prompt is known from its arguments, or from its first pass."""

    tokens: Int[Tensor, "row position"] | None = None
    length: int | None = None


@dataclass
class Call:
    """One forward pass.

    Attributes:
        tokens: Those that are passing through, or None where it was given embeddings.
        mask: The model's attention mask, whose last columns are those tokens'.
        past: How many tokens its cache held before. Unless it `knows_past`, one stands for them.
        memory: What edits have noted about those, which stays with the cache.
        first_layer: The first block that counts, as `start_at_layer` says.
        kept: The positions that get logits, where those are not simply the last ones.
        is_refill: Whether we ourselves are feeding tokens again, to undo an edit in the cache.
        plans: What each edit does in this pass.
    """

    tokens: Int[Tensor, "row new"] | None
    mask: Tensor | None
    past: int
    memory: CacheMemory
    generation: Generation | None
    knows_past: bool = True
    first_layer: int = 0
    kept: Int[Tensor, " kept"] | None = None
    is_refill: bool = False
    plans: dict[object, Any] = field(default_factory=dict)
