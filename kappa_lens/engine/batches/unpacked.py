"""Run batches with one prompt a row, padded on the left where their lengths differ."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.batches.batch import Batch, Layout, Reuse, Suffix
from kappa_lens.engine.fast_paths import Repeats
from kappa_lens.engine.model import Model
from kappa_lens.utils.adapters import positions_in
from kappa_lens.utils.devices import to_device

Mask = Int[Tensor, "row position"]


class PlainBatch(Batch):
    """The reference, which works for any model: every replay is a whole pass with hooks.

    With `shares`, the first pass spares the work that the rows' common beginnings would repeat.
    """

    resumes = False

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        rows: Sequence[int],
        n_slots: int,
        *,
        shares: bool = False,
        fused: bool = False,
    ) -> None:
        super().__init__(model, prompts, rows, n_slots)
        self._shares = shares
        self._fused = fused
        self.rounds_alike = not (shares or self.resumes)
        self._tokens, self._mask = left_padded([prompt.tokens for prompt in self.prompts])

    def _lay_out_prompts(self) -> Layout:
        return self._tokens, self._inputs(self._mask) | self._sharing(0)

    def _locate(self, positions: Int[Tensor, "prompt n"]) -> tuple[Tensor, Tensor]:
        padding = self._tokens.shape[1] - self.lengths[:, None]
        return torch.arange(len(positions))[:, None], positions + padding

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        kept = self._tokens.shape[1] - overlap
        tokens = torch.cat([self._tokens[:, :kept], suffix[:, 0]], dim=1)
        return tokens, self._inputs(self._mask_with(suffix, overlap))

    def _mask_with(self, suffix: Suffix, overlap: int) -> Mask:
        """Return the mask of each copy's prompt and suffix."""
        earlier = self._mask[:, : self._mask.shape[1] - overlap]
        tail = torch.ones_like(suffix).flatten(0, 1)
        return torch.cat([earlier.repeat_interleave(suffix.shape[1], 0), tail], dim=1)

    def _inputs(self, mask: Mask, new: int | None = None) -> dict[str, Any]:
        # Without a mask, a model may take end-of-turn tokens for padding.
        inputs = {"attention_mask": to_device(mask, self.model.device), "fused": self._fused}
        if self.model.is_bridge and not mask.all():
            inputs["position_ids"] = to_device(positions_in(mask, new), self.model.device)
        return inputs

    def _sharing(self, overlap: int) -> dict[str, Any]:
        rows = [prompt.tokens[: len(prompt.tokens) - overlap] for prompt in self.prompts]
        return {"repeats": Repeats.among(rows)} if self._shares else {}


class _BatchWithCache(PlainBatch):
    """A batch that replays suffixes alone, each over a copy of its prompt's key-value cache."""

    resumes = True

    def max_copies(self, span: int) -> int:
        # Each copy holds its own keys and values, which are smaller than a token's activations.
        by_memory = 16 * self.replayed_tokens // self._tokens.numel()
        return max(1, min(by_memory, self.replayed_tokens // len(self.prompts)))


class ResumedBatch(_BatchWithCache):
    """A batch for a Bridge that cannot be packed.

    Recurrent states and sliding windows cannot be rolled back, so each length of suffix needs a
    pass that stops before it.
    """

    def _lay_out_prompts(self) -> Layout:
        self._pasts = {0: empty_past(self.model, len(self.prompts))}  # by the tokens left out
        tokens, inputs = super()._lay_out_prompts()
        return tokens, inputs | {"past_key_values": self._pasts[0], "use_cache": True}

    def trim(self, reuse: Reuse) -> int:
        self._pasts = {}
        return super().trim(reuse)

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        if overlap not in self._pasts:
            self._pasts[overlap] = self._past_before(overlap)
        n_prompts, n_copies, span = suffix.shape
        past = copy.deepcopy(self._pasts[overlap])
        sources = torch.arange(n_prompts).repeat_interleave(n_copies)
        past.reorder_cache(to_device(sources, self.model.device))
        # The copy is used once, and a state that is overwritten in place would break gradients.
        past.update_recurrent_state = lambda state, *_, **__: state
        inputs = self._inputs(self._mask_with(suffix, overlap), new=span)
        return suffix.flatten(0, 1), inputs | {"past_key_values": past, "use_cache": True}

    def _past_before(self, overlap: int) -> Any:
        past = empty_past(self.model, len(self.prompts))
        kept = self._tokens.shape[1] - overlap
        if kept:
            inputs = self._inputs(self._mask[:, :kept]) | self._sharing(overlap)
            inputs |= {"past_key_values": past, "use_cache": True}
            self.model.run(self._tokens[:, :kept], **inputs)
        return past


class CachedBatch(_BatchWithCache):
    """A batch for a `HookedTransformer`, which cannot be packed."""

    def _lay_out_prompts(self) -> Layout:
        self._past = empty_past(self.model, len(self.prompts))
        tokens, inputs = super()._lay_out_prompts()
        return tokens, inputs | {"past_kv_cache": self._past}

    def trim(self, reuse: Reuse) -> int:
        return super().trim(reuse) + sum(2 * entry.past_keys.nbytes for entry in self._past.entries)

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        tokens, mask = suffix.flatten(0, 1), self._mask_with(suffix, overlap)
        kept = self._tokens.shape[1] - overlap
        past = empty_past(self.model, len(tokens))
        for entry, seen in zip(past.entries, self._past.entries, strict=True):
            entry.past_keys = seen.past_keys[:, :kept].repeat_interleave(suffix.shape[1], 0)
            entry.past_values = seen.past_values[:, :kept].repeat_interleave(suffix.shape[1], 0)
        past.previous_attention_mask = to_device(mask[:, :kept], self.model.device)
        past.freeze()
        return tokens, {"past_kv_cache": past} | self._inputs(mask[:, kept:])


def left_padded(rows: Sequence[Sequence[int]]) -> tuple[Int[Tensor, "row position"], Mask]:
    """Pad the rows on the left, and return their tokens and their mask."""
    tensors = [torch.tensor(row) for row in rows]
    tokens = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side="left")
    return tokens.clamp(min=0), (tokens >= 0).long()


def empty_past(model: Model, rows: int) -> Any:
    """Make an empty key-value cache of the model's own kind."""
    if model.is_bridge:
        return DynamicCache(config=model.raw.original_model.config)
    # Only TransformerLens 3 has it.
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    return TransformerLensKeyValueCache.init_cache(model.raw.cfg, model.device, rows)
