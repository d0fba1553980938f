"""What the forward pass that is calling a hook was given.

Only the call stack can tell. `hooks()` is given no model, a hook point does not know its owner, and
`HookedTransformer.generate` passes no hook point on its way from tokens to the first block.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from kappa_lens._engine.model import is_lens_model


@dataclass(frozen=True)
class Call:
    """Each is None where there is none. `tokens` end with those that are passing through."""

    lens_model: Any
    tokens: Int[Tensor, "batch position"] | None
    cache: Any

    def tokens_before(self, new: int) -> int:
        """How many the cache held before this call's `new` ones. Ask after the first block."""
        if self.cache is None:
            return 0
        if not hasattr(self.cache, "entries"):
            return max(int(self.cache.get_seq_length()) - new, 0)
        entry = self.cache.entries[0]
        return entry.past_keys.shape[1] - (0 if entry.frozen else new)


def current_call() -> Call:
    """The names that it looks for are those of transformers and of `HookedTransformer`."""
    variables: dict[str, Any] = {}
    model, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.endswith(("forward", "generate")):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module):
                variables = {k: v for k, v in frame.f_locals.items() if v is not None} | variables
            if model is None and is_lens_model(owner):
                model = owner
    tokens = variables.get("input_ids", variables.get("tokens"))
    if tokens is None and "input_tokens" in variables:
        tokens = torch.cat([variables["input_tokens"], *variables["sampled_tokens_list"]], dim=1)
    return Call(model, tokens, variables.get("past_key_values", variables.get("past_kv_cache")))
