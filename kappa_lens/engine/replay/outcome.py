"""Describe what a model does at each prompt's last token, with or without an edit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Edit


@dataclass(frozen=True)
class Outcome:
    """What the model does at each prompt's last token. Logits are NaN where it overflowed."""

    option_logits: Float[Tensor, "prompt option"]
    unedited_logits: Float[Tensor, "prompt option"]  # by the same path
    option_mass: Float[Tensor, " prompt"]
    top_is_option: Bool[Tensor, " prompt"]
    edit_norms: Float[Tensor, "prompt edited_layer"]  # as shares of the residual's norm

    @staticmethod
    def stack(outcomes: Sequence["Outcome"]) -> dict[str, Tensor]:
        """Stack each field as [prompt, outcome, ...]. Edits with fewer layers get zero norms."""
        norms = pad_sequence([outcome.edit_norms.T for outcome in outcomes]).permute(2, 1, 0)
        names = ("option_logits", "unedited_logits", "option_mass", "top_is_option")
        stacked = {name: torch.stack([getattr(o, name) for o in outcomes], 1) for name in names}
        return stacked | {"edit_norms": norms}

    @classmethod
    def unstack(cls, stacked: Mapping[str, Tensor]) -> list["Outcome"]:
        count = stacked["option_mass"].shape[1]
        return [
            cls(**{name: values[:, index] for name, values in stacked.items()})
            for index in range(count)
        ]


FollowUp = Callable[[list[Outcome], Sequence[Prompt]], Sequence[Edit]]
