"""Changes that make one pass faster. They last as long as its `TemporaryPatches`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import Linear, Module
from torch.utils._pytree import tree_map_only

from kappa_lens.utils.devices import cached_on_device
from kappa_lens.utils.patches import TemporaryPatches


def can_fuse(bridge: Any) -> bool:
    wrapped = bridge.original_model
    caps_scores = getattr(wrapped.config.get_text_config(), "attn_logit_softcapping", None)
    return getattr(wrapped, "_supports_sdpa", False) and not caps_scores


def fuse_attention(patches: TemporaryPatches, bridge: Any) -> None:
    """A Bridge's attention spells out each step for hooks; the one that it wraps does not."""
    config = bridge.original_model.config.get_text_config()
    patches.undo.append(
        partial(setattr, config, "_attn_implementation", config._attn_implementation)
    )
    config._attn_implementation = "sdpa"
    for attention in (block.attn for block in bridge.blocks if "attn" in block._modules):
        patches.set(vars(attention), "forward", attention.original_component.forward)
        if "qkv" in attention._modules:  # the Bridge uses copies, which a user may have changed
            patches.set(vars(attention.qkv), "forward", partial(_joined_projections, attention))


def _joined_projections(attention: Any, inputs: Tensor) -> Tensor:
    return torch.cat([attention.q(inputs), attention.k(inputs), attention.v(inputs)], dim=-1)


def avoid_cudnn_attention(patches: TemporaryPatches) -> None:
    """cuDNN builds a graph for each new shape, and nearly every batch of ours has one."""
    switch = torch.backends.cuda.enable_cudnn_sdp
    patches.undo.append(partial(switch, torch.backends.cuda.cudnn_sdp_enabled()))
    switch(False)


@dataclass(frozen=True)
class Repeats:
    """Positions with the same tokens up to them hold the same values, and so are one *node*."""

    nodes: Int[Tensor, "row position"]
    first_places: Int[Tensor, " node"]  # in the flattened batch

    @classmethod
    def among(cls, rows: Sequence[Sequence[int]]) -> "Repeats":
        """Of those rows, padded on the left. All padding is one node."""
        width = max(map(len, rows))
        known: dict[tuple[int, int] | None, int] = {}
        nodes, first_places = list[int](), list[int]()
        for row in rows:
            parent, path = -1, [None] * (width - len(row))
            for token in [*path, *row]:
                node = known.setdefault(None if token is None else (parent, token), len(known))
                if node == len(first_places):
                    first_places.append(len(nodes))
                nodes.append(node)
                parent = -1 if token is None else node
        return cls(torch.tensor(nodes).view(len(rows), width), torch.tensor(first_places))

    def once_a_node(self, work: Callable[..., Any], *inputs: Any, **settings: Any) -> Any:
        """`work` must treat each position by itself."""

        def gathered(values: Tensor) -> Tensor:
            if values.shape[:2] != self.nodes.shape:
                return values
            return values.flatten(0, 1)[cached_on_device(self.first_places, values.device)][None]

        def spread(values: Tensor) -> Tensor:
            if values.shape[:2] != (1, len(self.first_places)):
                return values
            return values[0][cached_on_device(self.nodes, values.device)]

        inputs, settings = tree_map_only(Tensor, gathered, (inputs, settings))
        return tree_map_only(Tensor, spread, work(*inputs, **settings))


def share_repeats(
    patches: TemporaryPatches, blocks: Sequence[Any], repeats: Repeats, wanted: Collection[Module]
) -> None:
    """MLPs and projections see each node once, unless a `wanted` hook point lies within them.

    Whatever mixes positions still sees whole rows, so any kind of attention or recurrence works.
    """
    for block in blocks:
        for module, method in dict.fromkeys(_by_position(block, block._modules.get("mlp"), wanted)):
            patches.set(vars(module), method, partial(repeats.once_a_node, getattr(module, method)))


def _by_position(
    module: Module, mlp: Module | None, wanted: Collection[Module]
) -> Iterator[tuple[Module, str]]:
    """The outermost methods under `module` that treat each position by itself."""
    is_free = not any(part in wanted for part in module.modules())
    if is_free and (module is mlp or isinstance(module, Linear)):
        yield module, "forward"
    elif hasattr(type(module), "calculate_qkv_matrices"):  # a `HookedTransformer`'s attention
        if not any(getattr(module, f"hook_{letter}") in wanted for letter in "qkv"):
            yield module, "calculate_qkv_matrices"
    else:
        for child in module.children():
            yield from _by_position(child, mlp, wanted)
