"""Merge token sequences where they begin alike."""

from collections.abc import Iterable, Sequence

import torch


class PrefixTree:
    """The distinct prefixes of some sequences. Each is one *node*, and is computed only once.

    Attributes:
        tokens: Each node's last token. A node comes after its parent.
        paths: For each sequence, the node at each of its positions.
    """

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # by parent and token
        self.paths = []
        for sequence in sequences:
            node, path = -1, []
            for token in sequence:
                node = nodes.setdefault((node, token), len(nodes))
                path.append(node)
            self.paths.append(torch.tensor(path, dtype=torch.long))
        self.tokens = torch.tensor([token for _, token in nodes], dtype=torch.long)
