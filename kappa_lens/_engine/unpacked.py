"""Batches with one prompt a row. All rows have the same length, so there is no padding."""

from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from kappa_lens._activations import hook_name
from kappa_lens._engine.batch import Batch, Layout, Reuse, Suffix
from kappa_lens._engine.model import Model


class PlainBatch(Batch):
    """The reference: every edit is a whole pass with hooks. It works for any model."""

    resumes, rounds_alike = False, True

    @cached_property
    def _tokens(self) -> Int[Tensor, "prompt position"]:
        return torch.tensor([prompt.tokens for prompt in self.prompts])

    def _lay_out_prompts(self) -> Layout:
        return self._tokens, self._mask(self._tokens)

    def _locate(self, positions: Int[Tensor, "prompt n"]) -> tuple[Tensor, Tensor]:
        return torch.arange(len(positions))[:, None], positions

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        tokens = torch.cat(
            [self._tokens[:, : self._tokens.shape[1] - overlap], suffix[:, 0]], dim=1
        )
        return tokens, self._mask(tokens)

    def _mask(self, tokens: Tensor) -> dict[str, Any]:
        # Without a mask, a model may take end-of-turn tokens for padding.
        return {"attention_mask": torch.ones_like(tokens, device=self.model.device)}


class ResumedBatch(PlainBatch):
    """Skips the blocks before an edit, for a Bridge that cannot be packed."""

    resumes = True

    def _residual_at(self, layer: int, tokens: Tensor, suffix: Suffix) -> Tensor:
        return self.cache[hook_name("resid_post", layer)]

    def trim(self, reuse: Reuse) -> int:
        return sum(tensor.nbytes for tensor in self.cache.values())


class CachedBatch(PlainBatch):
    """Replays suffixes over a `HookedTransformer`'s key-value cache, which cannot be packed."""

    resumes, rounds_alike = True, False

    def _lay_out_prompts(self) -> Layout:
        self._past = empty_past(self.model, len(self.prompts))
        return self._tokens, {"past_kv_cache": self._past} | self._mask(self._tokens)

    def copies(self, span: int) -> int:
        # Each copy holds its own keys and values, which are smaller than a token's activations.
        return max(1, 16 * self.replayed_tokens // self._tokens.numel())

    def trim(self, reuse: Reuse) -> int:
        return super().trim(reuse) + sum(2 * entry.past_keys.nbytes for entry in self._past.entries)

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        tokens = suffix.flatten(0, 1)
        kept = self._tokens.shape[1] - overlap
        past = empty_past(self.model, len(tokens))
        for entry, seen in zip(past.entries, self._past.entries, strict=True):
            entry.past_keys = seen.past_keys[:, :kept].repeat_interleave(suffix.shape[1], 0)
            entry.past_values = seen.past_values[:, :kept].repeat_interleave(suffix.shape[1], 0)
        past.previous_attention_mask = past.previous_attention_mask.new_ones(len(tokens), kept)
        past.freeze()
        return tokens, {"past_kv_cache": past} | self._mask(tokens)


def empty_past(model: Model, rows: int) -> Any:
    """A `HookedTransformer`'s key-value cache, which only TransformerLens 3 has."""
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    return TransformerLensKeyValueCache.init_cache(model.raw.cfg, model.device, rows)
