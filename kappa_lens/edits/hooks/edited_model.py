"""A model that an edit is applied to: a Bridge, a `HookedTransformer` or a plain one."""

import math
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor

from kappa_lens.data.origin import Origin, require_same_stream
from kappa_lens.data.prompts import format_of
from kappa_lens.edits.hooks.calls import Call
from kappa_lens.edits.hooks.plain import describe_plain, is_plain
from kappa_lens.edits.hooks.watching import Watcher
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.utils.adapters import describe, is_lens_model
from kappa_lens.utils.errors import KappaLensError


class EditedModel:
    """What an edit with this `origin` needs to know of the watcher's model."""

    def __init__(self, watcher: Watcher, origin: Origin) -> None:
        self.watcher, self._origin, self._is_checked = watcher, origin, False

    def check(self, depth: int = 1) -> None:
        """That the edit was fitted on this model, once."""
        if not self._is_checked:
            model = self.watcher.model
            here = describe_plain(model) if is_plain(model) else describe(model)
            require_same_stream(self._origin, here, depth + 1)
            self._is_checked = True

    def current_call(self, residual: Tensor | None = None) -> Call:
        call = self.watcher.call
        tokens = None if call is None or residual is None else call.tokens
        if call is None or (tokens is not None and tokens.shape != residual.shape[:2]):  # type: ignore[union-attr]
            raise KappaLensError(
                "The edit did not see this pass's tokens enter the model; call the whole model, "
                "and not one of its blocks or a copy of it."
            )
        return call

    @cached_property
    def tokenizer(self) -> Any:
        """None for a plain model, unless one is stored with it."""
        model = self.watcher.model
        if is_lens_model(model):
            return model.tokenizer
        return _stored_tokenizer(name) if (name := model.config.name_or_path) else None

    @cached_property
    def locator(self) -> Locator:
        """For an edit that has none of its own. With no tokenizer, its `scaffold` serves."""
        shown = format_of(self._origin)
        if self.tokenizer is None:
            known = dict(self._origin.get("scaffold", []))
            # Any other token may end a line, and so come before a label.
            size = self._config.vocab_size if known else 0
            pieces = (known.get(token, "x\n") for token in range(size))
            return Locator("\0".join(pieces), "", [0], shown.symbols, [shown.answer_prefix])
        return Locator.of(self.tokenizer, (), shown.symbols, shown.answer_prefix)

    @cached_property
    def padding(self) -> list[int]:
        listed = [getattr(self._config, f"{name}_token_id", None) for name in ("pad", "eos")]
        return [token for token in listed if isinstance(token, int)]

    @cached_property
    def logit_scale_and_cap(self) -> tuple[float, float]:
        return logit_scale_and_cap(self.watcher.model)

    @property
    def _config(self) -> Any:
        return _config_of(self.watcher.model)


def logit_scale_and_cap(model: Any) -> tuple[float, float]:
    """What some families do after the unembedding: `cap · tanh(scale · logit / cap)`."""

    def setting(*names: str) -> float | None:
        values = (getattr(_config_of(model), name, None) for name in names)
        return next((value for value in values if value and value > 0), None)

    scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
    cap = setting("final_logit_softcapping", "logits_soft_cap", "output_logits_soft_cap")
    return scale, cap or math.inf


def _config_of(model: Any) -> Any:
    inner = getattr(model, "original_model", model)
    return inner.config.get_text_config() if hasattr(inner, "config") else model.cfg


@lru_cache(maxsize=4)
def _stored_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError, TypeError, ImportError):
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
        return tokenizer if len(tokenizer) > 256 else None  # an empty one stands in for none
    return None
