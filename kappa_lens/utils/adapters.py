"""Read what kappa_lens needs from a Bridge, a `HookedTransformer` or a Hugging Face model."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import public_name
from kappa_lens.utils.weights import sampled_weights

Hook = tuple[str | Callable[[str], bool], Callable[..., Any]]


_installed_version = cache(version)


def is_lens_model(candidate: Any) -> bool:
    """Tell whether this is a TransformerLens model of either generation."""
    return all(hasattr(type(candidate), name) for name in ("run_with_cache", "to_tokens"))


def is_bridge(model: Any) -> bool:
    """Tell a `TransformerBridge` from a `HookedTransformer` or a plain Hugging Face model."""
    return is_lens_model(model) and hasattr(model, "adapter")


def require_lens_model(model: Any) -> None:
    if not is_lens_model(model):
        raise KappaLensError(
            f"Expected a HookedTransformer or TransformerBridge, not {type(model).__name__}; "
            "load one with kl.load_model(name)."
        )


def text_config(model: Any) -> Any:
    """Return Hugging Face's configuration of the language model, or else TransformerLens's."""
    inner = getattr(model, "original_model", model)
    return inner.config.get_text_config() if hasattr(inner, "config") else model.cfg


def has_centered_weights(embeddings: Float[Tensor, "vocabulary d_model"]) -> bool:
    """Detect `center_writing_weights`, the only processing that changes the residual stream."""
    sample = embeddings[:256].detach().float()
    return bool(sample.sum(-1).norm() < 0.01 * sample.norm())


def describe(model: Any) -> dict[str, Any]:
    """Describe what a probe or an edit depends on, and refuse an unsupported model."""
    require_lens_model(model)
    if model.W_E.is_meta or model.W_U.is_meta:
        raise KappaLensError("The model's embeddings are offloaded; load it with them on a device.")
    if len(model.W_U) != model.cfg.d_model:
        raise KappaLensError(
            "This model projects its residual stream before the unembedding, as OPT-350m does, "
            "which is unsupported; use another size or family."
        )
    return {
        "model": public_name(str(model.cfg.model_name)),
        "revision": getattr(model.cfg, "revision", None),  # which only `load_model` sets
        "n_layers": model.cfg.n_layers,
        "d_model": model.cfg.d_model,
        "centered_weights": has_centered_weights(model.W_E),
        "weights": sampled_weights(model.W_E, model.blocks, _layout(model)),
        "dtype": str(model.W_E.dtype).removeprefix("torch."),
        "transformer_lens": _installed_version("transformer_lens"),
    }


def _layout(model: Any) -> str:
    """Say how the matrices are stored, and whether the norms' gains may be folded into them."""
    if not is_bridge(model):
        return f"HookedTransformer with {model.cfg.normalization_type}"
    return "processed Bridge" if getattr(model, "compatibility_mode", False) else "transformers"


def require_hooks(points: dict[str, Any], names: Iterable[str]) -> None:
    """Refuse a name that is no hook point, which TransformerLens may silently ignore."""
    if unknown := sorted(set(names) - set(points)):
        raise KappaLensError(
            f"The model has no hook point {unknown[0]!r}; model.hook_dict lists those it has."
        )


def padding_ids(settings: Any) -> list[int]:
    """List the tokens that may pad a row, according to a tokenizer or a model's configuration."""
    ids = {0}  # lm-evaluation-harness pads with 0, whatever the tokenizer says
    for name in ("pad_token_id", "eos_token_id"):
        listed = getattr(settings, name, None)
        if listed is not None:
            ids.update(listed if isinstance(listed, list | tuple) else [listed])
    return sorted(ids)


def positions_in(mask: Int[Tensor, "row position"], new: int | None) -> Int[Tensor, "row new"]:
    """Return the position ids of each left-padded row's last `new` tokens; with None, of all."""
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    return positions[:, -new:] if new else positions


@dataclass(frozen=True)
class LogitTransform:
    """The scale and soft cap that some families apply to logits: `cap · tanh(scale · z / cap)`."""

    scale: float = 1.0
    cap: float = math.inf

    @classmethod
    def of(cls, model: Any) -> "LogitTransform":
        """Ask a Bridge's adapter, or else read the model's configuration."""
        if is_bridge(model):
            cap = _positive(model.cfg, "output_logits_soft_cap") or math.inf
            # TransformerLens 3 gives only the whole transform, so the scale is measured.
            one = torch.ones(1, dtype=torch.float64)
            scale = cls(cap=cap).inverse(model.adapter.apply_output_logits_transform(one))
            return cls(round(scale.item(), 12), cap)
        config = text_config(model)
        multiplier = _positive(config, "logit_scale", "lm_head_multiplier", "output_multiplier")
        divisor = _positive(config, "logits_scaling")
        caps = "final_logit_softcapping", "logits_soft_cap", "output_logits_soft_cap"
        return cls((multiplier or 1.0) / (divisor or 1.0), _positive(config, *caps) or math.inf)

    def __call__(self, logits: Float[Tensor, "*logit"]) -> Float[Tensor, "*logit"]:
        if self.scale != 1:
            logits = self.scale * logits
        return logits if self.cap == math.inf else self.cap * (logits / self.cap).tanh()

    def inverse(self, logits: Float[Tensor, "*logit"]) -> Float[Tensor, "*logit"]:
        if self.cap != math.inf:
            logits = self.cap * (logits / self.cap).atanh()
        return logits / self.scale


def _positive(config: Any, *names: str) -> float | None:
    """Return the first of those settings that is a positive number."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float) and value > 0), None)
