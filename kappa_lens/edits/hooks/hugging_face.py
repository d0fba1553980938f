"""Put hooks on a plain Hugging Face model, which has no hook points."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from kappa_lens.utils.adapters import has_centered_weights, is_lens_model
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import public_name
from kappa_lens.utils.weights import sampled_weights


def is_plain(model: Any) -> bool:
    # The Bridge forwards attributes to the model that it wraps, so it must be ruled out first.
    return not is_lens_model(model) and hasattr(model, "get_input_embeddings")


def describe_plain(model: Any) -> dict[str, Any]:
    """Describe a plain model as `describe` does a TransformerLens one."""
    embeddings = model.get_input_embeddings().weight
    return {
        "model": public_name(model.config.name_or_path) or type(model).__name__,
        "n_layers": len(_blocks(model)),
        "d_model": model.config.get_text_config().hidden_size,
        "centered_weights": has_centered_weights(embeddings),
        "weights": sampled_weights(embeddings, _blocks(model), "transformers"),
    }


@contextmanager
def plain_hooks(
    model: Any,
    residuals: Mapping[int, Callable[[Tensor], Tensor]],
    logits: Callable[[Tensor], Tensor] | None,
) -> Iterator[None]:
    """Hook the outputs of the blocks in `residuals`, and with `logits` the unembedding's."""

    def changing(own: torch.nn.Module, hook: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
        def after(module: torch.nn.Module, _: Any, output: Any) -> Any:
            if module is not own:  # a copy of the model is left unedited
                return output
            return hook(output) if isinstance(output, Tensor) else (hook(output[0]), *output[1:])

        return after

    blocks = _blocks(model)
    hooks = [(blocks[layer], hook) for layer, hook in residuals.items()]
    if logits:
        if (unembedding := model.get_output_embeddings()) is None:
            raise KappaLensError("This model gives no logits; load it with AutoModelForCausalLM.")
        hooks.append((unembedding, logits))
    with ExitStack() as stack:
        for module, hook in hooks:
            # First in line, so that `output_hidden_states` records the edited stream.
            stack.enter_context(module.register_forward_hook(changing(module, hook), prepend=True))
        yield


def decoder_of(model: Any) -> torch.nn.Module:
    """Return the part of a Hugging Face model that holds its blocks."""
    return (hasattr(model, "get_decoder") and model.get_decoder()) or model


def _blocks(model: Any) -> torch.nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    for module in decoder_of(model).modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth:
            return module
    raise KappaLensError(
        f"Cannot find the {depth} blocks of this {type(model).__name__}; load it with "
        "kl.load_model instead."
    )
