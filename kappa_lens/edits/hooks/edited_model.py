"""Describe the model under an edit: a Bridge, a `HookedTransformer` or a plain one."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.origin import Origin, require_same_stream
from kappa_lens.data.prompts import format_of
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.hooks.hugging_face import describe_plain, is_plain
from kappa_lens.edits.hooks.watching import Watcher
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.utils.adapters import (
    LogitTransform,
    describe,
    is_lens_model,
    padding_ids,
    text_config,
)
from kappa_lens.utils.errors import KappaLensError


class EditedModel:
    """What an edit with this `origin` needs to know of the watcher's model."""

    def __init__(self, watcher: Watcher, origin: Origin) -> None:
        self.watcher = watcher
        self._origin = origin
        self._is_checked = False

    def check(self, depth: int = 1) -> None:
        """Check, the first time only, that the edit was fitted on this model."""
        if not self._is_checked:
            model = self.watcher.model
            here = describe_plain(model) if is_plain(model) else describe(model)
            require_same_stream(self._origin, here, depth + 1)
            self._is_checked = True

    def current_call(self, residual: Float[Tensor, "row position d_model"] | None = None) -> Call:
        """Return the running pass, whose tokens must match the `residual` if one is given."""
        call = self.watcher.call
        if call is not None:
            tokens = call.tokens
            if residual is None or tokens is None or tokens.shape == residual.shape[:2]:
                return call
        raise KappaLensError(
            "The edit did not see this pass's tokens enter the model; call the whole model, "
            "and not one of its blocks or a copy of it."
        )

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer. A plain model has one only if it is stored with the weights."""
        model = self.watcher.model
        if is_lens_model(model):
            return model.tokenizer
        name = model.config.name_or_path
        return _stored_tokenizer(name) if name else None

    @cached_property
    def locator(self) -> Locator:
        """A locator for edits that carry none.

        Without a tokenizer, it knows only the tokens of the fitted prompts' scaffold.
        """
        shown = format_of(self._origin)
        if self.tokenizer is None:
            known = dict(self._origin.get("scaffold", []))
            # Any other token may end a line, and so come before a label.
            size = text_config(self.watcher.model).vocab_size if known else 0
            pieces = (known.get(token, "x\n") for token in range(size))
            return Locator("\0".join(pieces), "", [0], shown.symbols, [shown.answer_prefix])
        return Locator.of(self.tokenizer, (), shown.symbols, shown.answer_prefix)

    @cached_property
    def padding(self) -> list[int]:
        """The tokens that may pad a row, according to the model's configuration."""
        return padding_ids(text_config(self.watcher.model))

    @cached_property
    def logit_transform(self) -> LogitTransform:
        """What the model does to the output of its unembedding."""
        model = self.watcher.model
        transform = LogitTransform.of(model)
        if getattr(text_config(model), "model_type", "").startswith("minicpm"):
            return replace(transform, scale=1.0)  # it scales the unembedding's input instead
        return transform


@lru_cache(maxsize=4)
def _stored_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError, TypeError, ImportError):
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
        return tokenizer if len(tokenizer) > 256 else None  # an empty one stands in for none
    return None
