"""Patch a model so that one pass is faster. The changes end with its `TemporaryPatches`."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from kappa_lens.engine.batches.prefix_tree import PrefixTree
from kappa_lens.utils.devices import cached_on_device
from kappa_lens.utils.patches import TemporaryPatches


def can_fuse(bridge: Any) -> bool:
    """Tell whether the wrapped model's fused attention computes what its eager one does."""
    wrapped = bridge.original_model
    caps_scores = getattr(wrapped.config.get_text_config(), "attn_logit_softcapping", None)
    return getattr(wrapped, "_supports_sdpa", False) and not caps_scores


def fuse_attention(patches: TemporaryPatches, bridge: Any) -> None:
    """Call the wrapped model's fused attention, since the Bridge's own spells out each step."""
    config = bridge.original_model.config.get_text_config()
    usual = config._attn_implementation
    patches.undo.append(partial(setattr, config, "_attn_implementation", usual))
    config._attn_implementation = "sdpa"
    # GPT-NeoX keeps each head's query, key and value together; others keep all queries together.
    n_groups = bridge.cfg.n_heads if config.model_type == "gpt_neox" else 1
    for attention in (block.attn for block in bridge.blocks if "attn" in block._modules):
        patches.set(vars(attention), "forward", attention.original_component.forward)
        if "qkv" in attention._modules:  # the Bridge uses copies, which a user may have changed
            joined = partial(_joined_projections, attention, n_groups)
            patches.set(vars(attention.qkv), "forward", joined)


def _joined_projections(attention: Any, n_groups: int, inputs: Tensor) -> Tensor:
    parts = attention.q(inputs), attention.k(inputs), attention.v(inputs)
    return torch.cat([part.unflatten(-1, (n_groups, -1)) for part in parts], dim=-1).flatten(-2)


class _CudnnAttention:
    """The switch for cuDNN's attention, which passes in all threads and on all models share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passes: set[TemporaryPatches] = set()  # not a count, since one may end twice
        self._was_on = True

    def switch_off(self, patches: TemporaryPatches) -> None:
        """Keep it off until these patches end, and those of every pass that overlaps them."""
        patches.undo.append(partial(self._release, patches))
        with self._lock:
            if not self._passes:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
            self._passes.add(patches)
            torch.backends.cuda.enable_cudnn_sdp(False)

    def _release(self, patches: TemporaryPatches) -> None:
        with self._lock:
            if self._passes == {patches}:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)
            self._passes.discard(patches)


_CUDNN_ATTENTION = _CudnnAttention()


def avoid_cudnn_attention(patches: TemporaryPatches) -> None:
    """Switch off cuDNN's attention, which builds a graph for nearly every new batch shape."""
    _CUDNN_ATTENTION.switch_off(patches)


@dataclass(frozen=True)
class Repeats:
    """A left-padded batch's positions as nodes of its prefix tree. All padding is one node."""

    nodes: Int[Tensor, "row position"]
    first_places: Int[Tensor, " node"]  # in the flattened batch

    @classmethod
    def among(cls, rows: Sequence[Sequence[int]]) -> "Repeats":
        """Find the repeats in those rows, once they are padded on the left."""
        tree = PrefixTree(rows)
        padding_node = len(tree.tokens)
        nodes = pad_sequence(
            tree.paths, batch_first=True, padding_value=padding_node, padding_side="left"
        )
        _, first_places = np.unique(nodes.numpy(), return_index=True)
        return cls(nodes, torch.from_numpy(first_places))

    def once_a_node(self, work: Callable[..., Any], *inputs: Any, **settings: Any) -> Any:
        """Call `work`, which must treat each position by itself, with each node only once."""

        def all_gather(values: Tensor) -> Tensor:
            if values.shape[:2] != self.nodes.shape:
                return values
            return values.flatten(0, 1)[cached_on_device(self.first_places, values.device)][None]

        def spread(values: Tensor) -> Tensor:
            if values.shape[:2] != (1, len(self.first_places)):
                return values
            return values[0][cached_on_device(self.nodes, values.device)]

        inputs, settings = tree_map_only(Tensor, all_gather, (inputs, settings))
        return tree_map_only(Tensor, spread, work(*inputs, **settings))


def share_repeats(
    patches: TemporaryPatches, blocks: Sequence[Any], repeats: Repeats, wanted: Collection[Module]
) -> None:
    """Let MLPs and projections see each node once, unless they hold a `wanted` hook point.

    Whatever mixes positions still sees whole rows, so any kind of attention or recurrence works.
    """
    for block in blocks:
        methods = _positionwise_methods(block, block._modules.get("mlp"), wanted)
        for module, method in dict.fromkeys(methods):
            patches.set(vars(module), method, partial(repeats.once_a_node, getattr(module, method)))


def _positionwise_methods(
    module: Module, mlp: Module | None, wanted: Collection[Module]
) -> Iterator[tuple[Module, str]]:
    """Yield the outermost methods under `module` that treat each position by itself."""
    is_free = not any(part in wanted for part in module.modules())
    if is_free and (module is mlp or isinstance(module, Linear)):
        yield module, "forward"
    elif hasattr(type(module), "calculate_qkv_matrices"):  # a `HookedTransformer`'s attention
        if not any(getattr(module, f"hook_{letter}") in wanted for letter in "qkv"):
            yield module, "calculate_qkv_matrices"
    else:
        for child in module.children():
            yield from _positionwise_methods(child, mlp, wanted)
