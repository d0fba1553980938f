"""Tell the kinds of model apart, and describe what a probe or an edit depends on."""

from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import version
from typing import Any

from jaxtyping import Float
from torch import Tensor

from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import public_name
from kappa_lens.utils.weights import sampled_weights

Hook = tuple[str | Callable[[str], bool], Callable[..., Any]]


_installed_version = cache(version)


def is_lens_model(candidate: Any) -> bool:
    return all(hasattr(type(candidate), name) for name in ("run_with_cache", "to_tokens"))


def has_centered_weights(embeddings: Float[Tensor, "vocabulary d_model"]) -> bool:
    """Centring the writing weights is the only processing that changes the residual stream."""
    sample = embeddings[:256].detach().float()
    return bool(sample.sum(-1).norm() < 0.01 * sample.norm())


def describe(model: Any) -> dict[str, Any]:
    """What a probe or an edit depends on. It refuses a model that we cannot work with."""
    if not is_lens_model(model):
        raise KappaLensError(
            f"Expected a HookedTransformer or TransformerBridge, not {type(model).__name__}; "
            "load one with kl.load_model(name)."
        )
    if model.W_E.is_meta or model.W_U.is_meta:
        raise KappaLensError("The model's embeddings are offloaded; load it with them on a device.")
    if len(model.W_U) != model.cfg.d_model:
        raise KappaLensError(
            "This model projects its residual stream before the unembedding, as OPT-350m does, "
            "which is unsupported; use another size or family."
        )
    return {
        "model": public_name(str(model.cfg.model_name)),
        "n_layers": model.cfg.n_layers,
        "d_model": model.cfg.d_model,
        "centered_weights": has_centered_weights(model.W_E),
        "weights": sampled_weights(model.W_E, model.blocks, _layout(model)),
        "dtype": str(model.W_E.dtype).removeprefix("torch."),
        "transformer_lens": _installed_version("transformer_lens"),
    }


def _layout(model: Any) -> str:
    """How its matrices are stored, and whether the norms' gains may be folded into them."""
    if not hasattr(model, "adapter"):
        return f"HookedTransformer with {model.cfg.normalization_type}"
    return "processed Bridge" if getattr(model, "compatibility_mode", False) else "transformers"


def require_hooks(points: dict[str, Any], names: Iterable[str]) -> None:
    """Some versions of TransformerLens ignore a wrong name without a word."""
    if unknown := sorted(set(names) - set(points)):
        raise KappaLensError(
            f"The model has no hook point {unknown[0]!r}; model.hook_dict lists those it has."
        )
