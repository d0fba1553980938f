"""Decide which prompts go through the model together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from kappa_lens.data.prompter import shared_length
from kappa_lens.data.prompts import Prompt

Item = TypeVar("Item")

_MOST_EXTRA_NODES = 2048  # beyond one prompt's, which bounds a tree's activations and its mask


def trees_of(
    prompts: Sequence[Prompt], rows: Sequence[int], prefix_length: int, width: int
) -> Iterator[tuple[list[int], int]]:
    """Divide one question's rows into prefix trees, and yield each with its number of nodes.

    Every node attends to every other, masked or not. So a tree ends where that would cost more
    than sharing saves, as with many long options.
    """

    def cost(nodes: int) -> int:
        # A token's matrix products take as long as attending to about three keys a dimension.
        return nodes * (3 * max(width, 256) + prefix_length + nodes)

    tree, nodes = list[int](), 0
    for row in rows:
        tokens = prompts[row].tokens[prefix_length:]
        others = (prompts[other].tokens[prefix_length:] for other in tree)
        joined = nodes + len(tokens) - max((shared_length(tokens, o) for o in others), default=0)
        costs_more = cost(joined) > cost(nodes) + cost(len(tokens))
        if costs_more or joined > len(tokens) + _MOST_EXTRA_NODES:
            yield tree, nodes
            tree, joined = [], len(tokens)
        tree, nodes = [*tree, row], joined
    yield tree, nodes


def in_batches(
    parts: Sequence[Sequence[int]], size: Callable[[Sequence[int]], int], tokens: int
) -> Iterator[list[int]]:
    """Fill each batch with as many parts as fit in `tokens`, were all as large as its first.

    The largest come first, so that lack of memory shows early.
    """
    for alike in grouped(sorted(parts, key=size, reverse=True), len):
        while alike:
            count = max(1, tokens // size(alike[0]))
            chosen, alike = alike[:count], alike[count:]
            yield [row for part in chosen for row in part]


def grouped(items: Sequence[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group the items by their key, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
