"""Batches with one prefix tree a row, which holds some or all of a question's rotations.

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
from kappa_lens.engine.model import Model
from kappa_lens.utils.devices import to_device

KeysAndValues = dict[int, tuple[Tensor, Tensor]]


class _Past(DynamicCache):
    """Puts earlier keys and values before the new ones, which alone go into `record`."""

    def __init__(self, *earlier: KeysAndValues, record: KeysAndValues | None = None) -> None:
        super().__init__()
        self.earlier = [part for part in earlier if part]
        self.record = record

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if self.record is not None:
            self.record[layer_idx] = keys, values
        return tuple(
            torch.cat([part.expand(len(keys), -1, -1, -1) for part in parts], dim=2)
            for parts in zip(
                *(part[layer_idx] for part in self.earlier), (keys, values), strict=True
            )
        )


class SharedPrefix:
    """The opening that all prompts share, which goes through the model once."""

    def __init__(self, model: Model, tokens: Sequence[int]) -> None:
        self.length = len(tokens)
        self.past: KeysAndValues = {}
        if tokens:
            row, past = torch.tensor([tokens]), _Past(record=self.past)
            mask = torch.ones_like(row, device=model.device)
            model.run(row, torch.tensor([[-1]]), attention_mask=mask, past_key_values=past)


class Tree:
    """The tokens of a question's prompts after the trunk, and each prompt's path through them."""

    def __init__(self, prompts: Sequence[Prompt], trunk_length: int) -> None:
        nodes: dict[tuple[int, int], int] = {}
        self.paths = []
        for prompt in prompts:
            node, path = -1, []
            for token in prompt.tokens[trunk_length:]:
                path.append(node := nodes.setdefault((node, token), len(nodes)))
            self.paths.append(torch.tensor(path))
        self.tokens = torch.tensor([token for _, token in nodes])


class PackedBatch(Batch):
    """Every tree must hold the same number of prompts."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        n_slots: int,
        trunk: SharedPrefix,
        trees: Sequence[Tree],
        fused: bool,
    ) -> None:
        super().__init__(model, prompts, n_slots)
        self._trunk, self._fused = trunk, fused
        self._tokens = pad_sequence([tree.tokens for tree in trees], batch_first=True)
        paths = [path for tree in trees for path in tree.paths]
        self._paths = pad_sequence(paths, batch_first=True)
        self._tree_of = torch.arange(len(prompts)) // len(trees[0].paths)
        self._depths = torch.zeros_like(self._tokens)
        self._sees = torch.eye(self._tokens.shape[1], dtype=torch.bool).repeat(len(trees), 1, 1)
        for tree, path in zip(self._tree_of, paths, strict=True):
            self._depths[tree, path] = torch.arange(len(path))
            self._sees[tree, path[:, None], path] = _causal(len(path))

    def _lay_out_prompts(self) -> Layout:
        self._past: KeysAndValues = {}
        inputs = self._inputs(self._sees, self._depths + self._trunk.length)
        return self._tokens, inputs | {
            "past_key_values": _Past(self._trunk.past, record=self._past)
        }

    def trim(self, reuse: Reuse) -> int:
        self._past = {
            layer: pair for layer, pair in self._past.items() if layer > reuse.first_layer
        }
        held = sum(keys.nbytes + values.nbytes for keys, values in self._past.values())
        return super().trim(reuse) + held + self._sees.nbytes

    def _locate(self, positions: Int[Tensor, "prompt n"]) -> tuple[Tensor, Tensor]:
        return self._tree_of[:, None], self._paths.gather(1, positions - self._trunk.length)

    def copies(self, span: int) -> int:
        return max(1, self.replayed_tokens // (len(self.prompts) * span))

    def _lay_out_suffixes(self, suffix: Suffix, overlap: int) -> Layout:
        _, copies, span = suffix.shape
        trees = len(self._tokens)
        kept = self.lengths[:, None] - overlap
        ancestors = self._sees[self._locate(self.lengths[:, None] - 1)][:, 0]
        ancestors &= self._depths[self._tree_of] + self._trunk.length < kept
        earlier = repeat(ancestors, "(tree p) node -> tree (p n) node", tree=trees, n=copies * span)
        itself = torch.block_diag(*[_causal(span)] * (earlier.shape[1] // span))
        sees = torch.cat([earlier, itself.expand(trees, -1, -1)], dim=-1)
        positions = (kept + torch.arange(span).repeat(copies)).reshape(trees, -1)
        tokens = rearrange(suffix, "(tree p) copy span -> tree (p copy span)", tree=trees)
        past = _Past(self._trunk.past, self._past)
        return tokens, self._inputs(sees, positions) | {"past_key_values": past}

    def _inputs(
        self, sees: Bool[Tensor, "tree query key"], positions: Int[Tensor, "tree query"]
    ) -> dict[str, Any]:
        hidden = to_device(pad(~sees, (self._trunk.length, 0))[:, None], self.model.device)
        mask = hidden.to(self.model.dtype) * torch.finfo(self.model.dtype).min
        positions = to_device(positions, self.model.device)
        return {"attention_mask": mask, "position_ids": positions, "fused": self._fused}


def _causal(length: int) -> Bool[Tensor, "query key"]:
    return torch.ones(length, length, dtype=torch.bool).tril()
