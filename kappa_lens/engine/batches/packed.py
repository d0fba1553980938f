"""Run batches with one prefix tree a row, which holds some or all of a question's rotations.

Shared tokens are computed once. A 4D mask lets each node see only its ancestors, and explicit
position ids give it the place it has in its own prompt.
"""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.batches.batch import Batch, Layout, Reuse, Suffix
from kappa_lens.engine.batches.prefix_tree import PrefixTree
from kappa_lens.engine.model import Model
from kappa_lens.utils.devices import to_device

KeysAndValues = dict[int, tuple[Tensor, Tensor]]


class _Past(DynamicCache):
    """A cache that puts earlier keys and values before the new ones, and may `record` the new."""

    def __init__(self, *earlier: KeysAndValues, record: KeysAndValues | None = None) -> None:
        super().__init__()
        self.earlier = [part for part in earlier if part]
        self.record = record

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if self.record is not None:
            self.record[layer_idx] = keys, values
        pairs = [part[layer_idx] for part in self.earlier] + [(keys, values)]
        # The shared prefix has one row, which serves every row of the batch.
        all_keys = [pair[0].expand(len(keys), -1, -1, -1) for pair in pairs]
        all_values = [pair[1].expand(len(keys), -1, -1, -1) for pair in pairs]
        return torch.cat(all_keys, dim=2), torch.cat(all_values, dim=2)


class SharedPrefix:
    """The opening that all prompts share, which goes through the model once."""

    def __init__(self, model: Model, tokens: Sequence[int]) -> None:
        self.length = len(tokens)
        self.past: KeysAndValues = {}
        if tokens:
            row = torch.tensor([tokens])
            mask = torch.ones_like(row, device=model.device)
            model.run(row, attention_mask=mask, past_key_values=_Past(record=self.past))


class PackedBatch(Batch):
    """A batch of prefix trees, each of which holds the same number of prompts."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        rows_by_tree: Sequence[Sequence[int]],
        n_slots: int,
        *,
        prefix: SharedPrefix,
        fused: bool,
    ) -> None:
        super().__init__(model, prompts, [row for rows in rows_by_tree for row in rows], n_slots)
        self._prefix = prefix
        self._fused = fused
        trees = [
            PrefixTree(prompts[row].tokens[prefix.length :] for row in rows)
            for rows in rows_by_tree
        ]
        paths = [path for tree in trees for path in tree.paths]
        self._tokens = pad_sequence([tree.tokens for tree in trees], batch_first=True)
        self._paths = pad_sequence(paths, batch_first=True)
        self._tree_of = torch.arange(len(paths)) // len(rows_by_tree[0])

        # Each node's distance from the shared prefix, and the nodes that it may attend to.
        self._depths = torch.zeros_like(self._tokens)
        self._sees = torch.eye(self._tokens.shape[1], dtype=torch.bool).repeat(len(trees), 1, 1)
        for tree, path in zip(self._tree_of, paths, strict=True):
            self._depths[tree, path] = torch.arange(len(path))
            self._sees[tree, path[:, None], path] = _causal(len(path))

    def _lay_out_prompts(self) -> Layout:
        self._past: KeysAndValues = {}
        inputs = self._inputs(self._sees, self._depths + self._prefix.length)
        inputs["past_key_values"] = _Past(self._prefix.past, record=self._past)
        return self._tokens, inputs

    def trim(self, reuse: Reuse) -> int:
        self._past = {
            layer: pair for layer, pair in self._past.items() if layer > reuse.first_layer
        }
        held = sum(keys.nbytes + values.nbytes for keys, values in self._past.values())
        return super().trim(reuse) + held + self._sees.nbytes

    def _locate(self, positions: Int[Tensor, "prompt n"]) -> tuple[Tensor, Tensor]:
        return self._tree_of[:, None], self._paths.gather(1, positions - self._prefix.length)

    def max_copies(self, span: int) -> int:
        return max(1, self.replayed_tokens // (len(self.prompts) * span))

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        _, copies, span = suffix.shape
        trees = len(self._tokens)
        # A suffix sees the part of its own prompt that it does not replace, and itself.
        kept = self.lengths[:, None] - overlap
        ancestors = self._sees[self._locate(self.lengths[:, None] - 1)][:, 0]
        ancestors &= self._depths[self._tree_of] + self._prefix.length < kept
        earlier = repeat(ancestors, "(tree p) node -> tree (p n) node", tree=trees, n=copies * span)
        itself = torch.block_diag(*[_causal(span)] * (earlier.shape[1] // span))
        sees = torch.cat([earlier, itself.expand(trees, -1, -1)], dim=-1)
        positions = (kept + torch.arange(span).repeat(copies)).reshape(trees, -1)
        tokens = rearrange(suffix, "(tree p) copy span -> tree (p copy span)", tree=trees)
        past = _Past(self._prefix.past, self._past)
        return tokens, self._inputs(sees, positions) | {"past_key_values": past}

    def _inputs(
        self, sees: Bool[Tensor, "tree query key"], positions: Int[Tensor, "tree query"]
    ) -> dict[str, Any]:
        hidden = to_device(pad(~sees, (self._prefix.length, 0))[:, None], self.model.device)
        mask = hidden.to(self.model.dtype) * torch.finfo(self.model.dtype).min
        positions = to_device(positions, self.model.device)
        return {"attention_mask": mask, "position_ids": positions, "fused": self._fused}


def _causal(length: int) -> Bool[Tensor, "query key"]:
    return torch.ones(length, length, dtype=torch.bool).tril()
