"""Apply the logit lens: a model's final norm and unembedding, without its hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear

from kappa_lens.engine.kernels import fast_linear_layers
from kappa_lens.utils.adapters import LogitTransform


@dataclass(frozen=True)
class Lens:
    """The last steps of a model, from the residual stream to the logits."""

    norm: Callable[[Tensor], Tensor]
    weight: Float[Tensor, "vocabulary d_model"]
    bias: Float[Tensor, " vocabulary"]
    finish: LogitTransform

    @torch.no_grad()
    def logits(
        self, residuals: Float[Tensor, "*batch d_model"]
    ) -> Float[Tensor, "*batch vocabulary"]:
        with fast_linear_layers():
            return self.finish(linear(self._normed(residuals), self.weight, self.bias)).float()

    @torch.no_grad()
    def option_logits(
        self,
        residuals: Float[Tensor, "prompt layer d_model"],
        option_ids: Int[Tensor, "prompt option"],
    ) -> Float[Tensor, "prompt layer option"]:
        """Compute only the options' logits. Empty slots get −∞."""
        ids = option_ids.to(self.weight.device)
        logits = self._normed(residuals) @ self.weight[ids].mT + self.bias[ids][:, None]
        return self.finish(logits).float().masked_fill(ids[:, None] < 0, -torch.inf).cpu()

    @torch.no_grad()
    def directions(self, ids: Int[Tensor, " option"]) -> Float[Tensor, "d_model option"]:
        """Return the tokens' unembedding vectors, with the final norm folded in."""
        gain, centers = norm_gain(self.norm, self.weight[0])
        directions = gain[:, None] * self.weight[ids.to(self.weight.device)].float().cpu().T
        return directions - directions.mean(0) if centers else directions

    def _normed(self, residuals: Tensor) -> Tensor:
        return self.norm(residuals.to(self.weight)).to(self.weight)


def norm_gain(
    norm: Callable[[Tensor], Tensor], like: Float[Tensor, " d_model"]
) -> tuple[Float[Tensor, " d_model"], bool]:
    """Measure a norm's gain, and whether it subtracts the mean.

    They are measured, because families store them differently (Gemma keeps gain − 1).
    """
    signs = 1.0 - 2.0 * (torch.arange(len(like)) % 2)
    trials = torch.stack([0 * signs, 64 * signs, 64 * signs.abs()])
    zero, balanced, constant = norm(trials[None].to(like))[0].float().cpu()
    gain = (balanced - zero) * signs
    return gain, bool((constant - zero).norm() < 0.01 * gain.norm())


def unhooked(norm: Any, model: Any) -> Callable[[Tensor], Tensor]:
    """Return the same norm without its hook points, on which a user's hooks may sit."""
    if hasattr(norm, "original_component"):
        return norm.original_component
    twin = type(norm)(model.cfg).to(next(norm.parameters(), model.W_U).device)
    twin.load_state_dict(norm.state_dict())
    return twin


def measure_lens(model: Any) -> Lens:
    weight, bias = model.W_U.detach().T, model.b_U.detach()
    norm = unhooked(model.ln_final, model) if hasattr(model, "ln_final") else torch.nn.Identity()
    return Lens(norm, weight, bias, LogitTransform.of(model))
