"""Portable KAPPA: read each option where it stands, and write along the model's Jacobian.

    h' = h + J (Jᵀ J)⁻¹ α·z_option

is KAPPA's closed form with the Jacobian J of the label logits for the prediction probe, and the
target z_model + α·z_option. The model's own logits stay in it, so α weighs reader against model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens._edits import Edit
from kappa_lens._engine.following import FollowingHooks
from kappa_lens._engine.hooks import on_lens_model
from kappa_lens._engine.model import Hook
from kappa_lens._engine.plain import is_plain
from kappa_lens._engine.steering import Counts, Residual, State
from kappa_lens._errors import KappaLensError
from kappa_lens._kappa import Kappa
from kappa_lens._locating.locator import Cue, Locator
from kappa_lens._maths.edit import write_matrix
from kappa_lens._resources import storage
from kappa_lens._resources.atomic import write_file
from kappa_lens._resources.devices import sent

_PLACE_ARGUMENTS = {"attention_mask", "at", "start", "n_options"}
# Before a bracket the full edit would force a bare label, and the model reads "A" as a word.
_EARLY_SHARE = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class PortableKappa(Edit):
    """An edit that can be left on: it acts only where a question's answer is due.

    Attributes:
        read_layer: Where the options are read.
        reader: The option probe's vector there.
        layer: The edited layer, which is no earlier.
        alphabets: The sequences of labels that it can write.
        jacobian: At the edited layer, with a column for each label of each alphabet in turn.
        alpha: Multiplies the reader's logits. With 0 the edit is empty.
        limit: The most that it changes a residual, as a share of its norm.
        origin: The model, the prompt format and the questions that it was fitted on.
    """

    read_layer: int
    reader: Float[Tensor, " d_model"]
    layer: int
    alphabets: Sequence[Sequence[str]]
    jacobian: Float[Tensor, "d_model label"]
    alpha: float
    limit: float
    _locator: Locator
    origin: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        if not self.layers:
            return "<PortableKappa: no edit>"
        layers = f"reads layer {self.read_layer}, edits layer {self.layer}"
        return f"<PortableKappa: {layers}, α = {self.alpha:g}>"

    @property
    def layers(self) -> list[int]:  # type: ignore[override]
        return [self.layer] if self.alpha else []

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        if not self.layers:
            return {}
        return {"layers": self.layers, "read_layer": self.read_layer, "alpha": self.alpha}

    def _first_state(self, cues: Sequence[Cue], scores: Float[Tensor, "prompt option"]) -> State:
        """The change that moves each prompt's label logits by α times its centred scores."""
        change, scores = torch.zeros(len(cues), len(self.reader)), scores.float().cpu()
        for shown in {cue.labels for cue in cues}:
            if (columns := self._columns(shown)) is not None:
                rows = [row for row, cue in enumerate(cues) if cue.labels == shown]
                wanted = self.alpha * scores[rows, : len(shown)].double()
                change[rows] = (wanted @ write_matrix(columns)).float()
        limits = [self.limit * (_EARLY_SHARE if cue.is_early else 1) for cue in cues]
        return {"change": change, "limit": torch.tensor(limits)}

    def _columns(self, labels: tuple[str, ...]) -> Float[Tensor, "d_model option"] | None:
        by_alphabet = self.jacobian.split([len(alphabet) for alphabet in self.alphabets], dim=1)
        for alphabet, columns in zip(self.alphabets, by_alphabet, strict=True):
            if labels and tuple(alphabet[: len(labels)]) == labels:
                return columns[:, : len(labels)]
        return None

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        if "change" not in state:
            raise KappaLensError("This edit reads the options itself; use applied() or hooks().")
        # A residual that overflowed gives NaN scores, and is then reported as the model's own.
        change, limit = (sent(state[name], residual.device) for name in ("change", "limit"))
        change = change[:, None].to(residual).nan_to_num(0, 0, 0)
        room = limit[:, None, None].to(residual) * residual.norm(dim=-1, keepdim=True)
        return change * (room / change.norm(dim=-1, keepdim=True).clamp(min=1e-12)).clamp(max=1)

    def hooks(self, *, log: list[dict[str, Any]] | None = None, **place: Any) -> list[Hook]:
        """(name, function) pairs for any call, in which they find their own place.

        Each time it fires, a record joins `log`: the `row` and `position`, the reader's `choice`,
        the `labels`, `options`, `option_positions` and `probabilities`, and the `edit_norm`. The
        arguments that place other edits are accepted, and not needed.
        """
        return self._following(log, place).pairs()

    @contextmanager
    def applied(
        self, model: Any, *, log: list[dict[str, Any]] | None = None, **place: Any
    ) -> Iterator[Any]:
        """Attach `hooks()` for one `with` block, to a TransformerLens or a Hugging Face model."""
        hooks = self._following(log, place)
        if is_plain(model):
            attached = hooks.on_plain_model(model)
        else:
            attached = on_lens_model(model, self.origin, hooks.pairs())
        with attached:
            yield model

    def _following(
        self, log: list[dict[str, Any]] | None, place: Mapping[str, Any]
    ) -> FollowingHooks:
        if unknown := sorted(set(place) - _PLACE_ARGUMENTS):
            raise TypeError(f"Unexpected argument {unknown[0]!r}; this edit takes only log.")
        return FollowingHooks(self, self.origin, log)

    def save(self, path: str | Path) -> None:
        """One small safetensors file, which `kl.load_edit` opens."""
        write_file(path, portable_bytes(self))


def portable_bytes(edit: PortableKappa) -> bytes:
    about = dict(vars(edit))
    tensors = {name: about.pop(name) for name in ("reader", "jacobian")}
    about["locator"] = asdict(about.pop("_locator"))
    return storage.serialise("portable", about, tensors)


def load_edit(path: str | Path) -> Kappa | PortableKappa:
    """Any edit that `save` or `kappa-lens run` wrote, in this or an earlier release."""
    if storage.kind_of(path) != "portable":
        return Kappa.load(path)
    about, tensors = storage.read(path, "portable")
    fields: dict[str, Any] = about | tensors
    return PortableKappa(_locator=Locator(**fields.pop("locator")), **fields)
