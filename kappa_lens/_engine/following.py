"""The hooks of an edit that finds its own place, by following the tokens of a user's calls."""

import threading
import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from kappa_lens._activations import hook_name
from kappa_lens._engine.calls import Call, current_call
from kappa_lens._engine.model import Hook, describe
from kappa_lens._engine.plain import block_hooks, describe_plain
from kappa_lens._engine.steering import ReadsOptions, Residual, apply_edit
from kappa_lens._errors import KappaLensError, warn
from kappa_lens._locating.locator import Located
from kappa_lens._origin import Origin, require_same_stream
from kappa_lens._resources.devices import resident

Log = list[dict[str, Any]]

_UNSEEN = -1  # a token that went into the cache before the hooks were attached


@dataclass(frozen=True)
class _Seen:
    """Every token so far, with the reader's score, since any may turn out to end an option."""

    tokens: Int[Tensor, "batch position"]
    scores: Float[Tensor, "batch position"]


@dataclass(frozen=True)
class _Due:
    """An answer that is due at `position`, which is `offset` among this call's tokens."""

    row: int
    position: int
    offset: int
    question: Located
    scores: Float[Tensor, " option"]


class FollowingHooks:
    """Reads every token at one layer, and writes at a later one where an answer is due."""

    def __init__(self, edit: ReadsOptions, origin: Origin, log: Log | None) -> None:
        self._edit, self._origin, self._log = edit, origin, log
        self._layers = sorted({edit.read_layer, *edit.layers}) if edit.layers else []
        self._seen: dict[int, _Seen] = {}  # by the `id` of each living key-value cache
        self._due: dict[int, list[_Due]] = {}  # by thread, from reading until writing
        self._checked = weakref.WeakSet[Any]()

    def pairs(self) -> list[Hook]:
        return [(hook_name("resid_post", n), partial(self._apply, n)) for n in self._layers]

    def on_plain_model(self, model: Any) -> AbstractContextManager[None]:
        require_same_stream(self._origin, describe_plain(model))
        hooks = {layer: partial(self._apply, layer) for layer in self._layers}
        return block_hooks(model, hooks, lambda mask: None)

    def _apply(self, layer: int, residual: Residual, hook: Any = None) -> Residual:
        thread = threading.get_ident()
        if layer == self._edit.read_layer:
            self._due[thread] = self._read(residual)
        if layer not in self._edit.layers:
            return residual
        if thread not in self._due:
            raise KappaLensError(
                f"Layer {self._edit.read_layer} was not read; attach all of hooks()."
            )
        due = self._due.pop(thread)
        return self._write(layer, residual, due) if due else residual

    def _read(self, residual: Residual) -> list[_Due]:
        call, (batch, new, _) = current_call(), residual.shape
        if call.lens_model is not None and call.lens_model not in self._checked:
            require_same_stream(self._origin, describe(call.lens_model))
            self._checked.add(call.lens_model)
        if call.tokens is None or call.tokens[:, -new:].shape != (batch, new):
            warn("The model was called without token ids, so the edit cannot find its place.")
            return []
        scores = residual.detach().float() @ resident(self._edit.reader, residual.device)
        seen = self._extended(call, _Seen(call.tokens[:, -new:].cpu(), scores.cpu()))
        first, due = seen.tokens.shape[1] - new, []
        for row, tokens in enumerate(seen.tokens.tolist()):
            if question := self._edit._locator.find(tokens):
                read = seen.scores[row, list(question.ends)]
                positions = [position for position in question.cues if position >= first]
                due += [_Due(row, n, n - first, question, read) for n in positions]
        return due

    def _extended(self, call: Call, new: _Seen) -> _Seen:
        """What the call's cache has been through, and then `new`."""
        if call.cache is None:
            return new
        if (key := id(call.cache)) not in self._seen:
            weakref.finalize(call.cache, self._seen.pop, key, None)
        count, earlier = call.tokens_before(new.tokens.shape[1]), self._seen.get(key)
        if earlier is None or len(earlier.tokens) != len(new.tokens):
            earlier = _Seen(new.tokens[:, :0], new.scores[:, :0])
        # Negative padding cuts, as is needed where the cache has been rolled back.
        unseen = (0, count - earlier.tokens.shape[1])
        self._seen[key] = _Seen(
            torch.cat([pad(earlier.tokens, unseen, value=_UNSEEN), new.tokens], dim=1),
            torch.cat([pad(earlier.scores, unseen), new.scores], dim=1),
        )
        return self._seen[key]

    def _write(self, layer: int, residual: Residual, due: list[_Due]) -> Residual:
        index = [answer.row for answer in due], [answer.offset for answer in due]
        cues = [answer.question.cues[answer.position] for answer in due]
        scores = pad_sequence([answer.scores for answer in due], batch_first=True)
        before, counts = (
            residual[index].float()[:, None],
            torch.tensor([len(c.labels) for c in cues]),
        )
        after = apply_edit(self._edit, layer, before, counts, self._edit._first_state(cues, scores))
        if self._log is not None:
            norms = (after - before).norm(dim=-1) / before.norm(dim=-1)
            self._log += map(_record, due, norms[:, 0].tolist())
        edited = residual.clone()
        edited[index] = after[:, 0].to(residual.dtype)
        return edited


def _record(answer: _Due, norm: float) -> dict[str, Any]:
    question = answer.question
    return {
        "row": answer.row,
        "position": answer.position,
        "choice": question.labels[int(answer.scores.argmax())],
        "labels": list(question.labels),
        "options": list(question.options),
        "option_positions": list(question.ends),
        "probabilities": answer.scores.softmax(-1).tolist(),
        "edit_norm": norm,
    }
