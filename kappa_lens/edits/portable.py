"""Portable KAPPA: read each option where it stands, and choose among the labels.

The target for the labels' logits is w·z_model + α·z_option, so the model's own answer stays in as
evidence. By default the labels share out the probability that they had by that target. An edit
`in_stream` reaches it from a middle layer instead, by KAPPA's closed form with the Jacobian J of
the label logits for the prediction probe:

    h' = h + J (Jᵀ J)⁻¹ α·z_option
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Counts, Edit, Residual, State
from kappa_lens.edits.hooks.explaining import Explanation, explain
from kappa_lens.edits.kappa import Kappa, write_matrix
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.option_lists.scorer import OptionScorer
from kappa_lens.edits.option_lists.transcript import FoundQuestion
from kappa_lens.edits.option_lists.wording import NEGATED
from kappa_lens.maths.intervals import Estimate
from kappa_lens.maths.labels import choose_among_labels
from kappa_lens.utils.devices import to_device
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.disk.schema import Schema
from kappa_lens.utils.errors import KappaLensError

LIMIT = 0.49  # under half of the residual's norm, whatever the rounding


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PortableKappa(Edit):
    """An edit that can be left on: it only chooses among a question's labels.

    Attributes:
        read_layer: Where the options are read.
        reader: The vector that scores each option's last token.
        next_reader: The one that scores the token after it, if that is read too.
        alpha: Multiplies the reader's scores. With 0 the edit is empty.
        model_weight: Multiplies the model's own logits for the labels.
        avoids: The kinds of question on which it stands back: "negated", "numeric", and
            "cannot tell" for those that offer such an option.
        validation: For each set that it was fitted on, the number of validation `questions`, and
            its `gain` there with `gain_low` and `gain_high`.
        in_stream: Whether it writes to the residual stream, at the prompt's last token. Only then
            do the next four count.
        layer: The edited layer, which is no earlier than `read_layer`.
        alphabets: The sequences of labels that it can write.
        jacobian: At the edited layer, with a column for each label of each alphabet in turn.
        limit: The most that it changes a residual, as a share of its norm.
        origin: The model, the prompt format and the questions that it was fitted on.
    """

    read_layer: int
    reader: Float[Tensor, " d_model"]
    next_reader: Float[Tensor, " d_model"] | None = None
    alpha: float
    model_weight: float = 1.0
    avoids: Sequence[str] = (NEGATED,)
    validation: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    in_stream: bool = False
    layer: int | None = None
    alphabets: Sequence[Sequence[str]] = ()
    jacobian: Float[Tensor, "d_model label"] | None = None
    limit: float = LIMIT
    _locator: Locator
    origin: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        if not self.layers:
            return "<PortableKappa: no edit>"
        writes = f"edits layer {self.layer}" if self.in_stream else "chooses among the labels"
        parts = [f"reads layer {self.read_layer}, {writes}, α = {self.alpha:.3g}"]
        for name, row in self.validation.items():
            gain = Estimate(row["gain"], row["gain_low"], row["gain_high"])
            parts.append(f"validation gain on {name}: {gain.in_points()}")
        return f"<PortableKappa: {'; '.join(parts)}>"

    @property
    def last_layer(self) -> int:
        """The layer after which it acts. The labels' logits come after the model's last."""
        if self.in_stream and self.layer is not None:
            return self.layer
        return self.origin["n_layers"] - 1

    @property
    def layers(self) -> list[int]:  # type: ignore[override]
        return [self.last_layer] if self.alpha else []

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        if not self.layers:
            return {}
        settings = {"layers": self.layers, "read_layer": self.read_layer, "alpha": self.alpha}
        if not self.in_stream:
            settings["model_weight"] = self.model_weight
        return settings

    def explain(self, model: Any, prompt: str | Question | Sequence[int] | Tensor) -> Explanation:
        """Show the options and scores that it reads at a prompt's end, or why it stands back.

        `prompt` is a text with any chat template applied, its token ids, or a question, which is
        then shown in the format that the edit was fitted in.
        """
        return explain(self, model, prompt)

    def save(self, path: str | Path) -> None:
        """Write one small safetensors file, which `kl.load_edit` opens."""
        write_file(path, portable_bytes(self))

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        if not self.in_stream:
            return torch.zeros_like(residual)
        if "change" not in state:
            raise KappaLensError("This edit reads the options itself; use applied() or hooks().")
        # A residual that overflowed gives NaN scores, and is then reported as the model's own.
        change = to_device(state["change"], residual.device).to(residual)
        change = change[:, None].nan_to_num(0, 0, 0)
        room = self.limit * residual.norm(dim=-1, keepdim=True)
        return change * (room / change.norm(dim=-1, keepdim=True).clamp(min=1e-12)).clamp(max=1)

    @property
    def option_scorer(self) -> OptionScorer:
        after = torch.zeros_like(self.reader) if self.next_reader is None else self.next_reader
        vectors = torch.stack([self.reader, after], dim=1)
        return OptionScorer(self._locator, self.read_layer, vectors)

    @property
    def writes_logits(self) -> bool:
        return not self.in_stream

    def screen(self, found: FoundQuestion | str) -> FoundQuestion | str:
        if isinstance(found, str):
            return found
        if kinds := found.kinds.intersection(self.avoids):
            return (
                f"Validation did not show the reader to beat the model on {min(kinds)} questions."
            )
        if not self._can_write(found.labels):
            return f"The edit has no single token to write for each of {', '.join(found.labels)}."
        return found

    def label_logits(
        self,
        logits: Float[Tensor, " vocabulary"],
        question: FoundQuestion,
        scores: Float[Tensor, " option"],
        *,
        cap: float,
        dtype: torch.dtype,
    ) -> tuple[Int[Tensor, "form option"], Float[Tensor, "form option"]]:
        labels = torch.tensor(self._locator.label_tokens(question.labels)).to(logits.device)
        push = self.alpha * scores
        margin = torch.finfo(dtype).eps
        return labels, choose_among_labels(logits, labels, push, self.model_weight, cap, margin)

    def initial_state(
        self, questions: Sequence[FoundQuestion | str], scores: Float[Tensor, "prompt option"]
    ) -> State:
        """Compute the change that moves each prompt's label logits by α times its scores."""
        if not self.in_stream:
            return {}
        scores = scores.float().cpu()
        change = torch.zeros(len(questions), len(self.reader))
        shown = [() if isinstance(question, str) else question.labels for question in questions]
        for labels in set(shown):
            columns = self._jacobian_columns(labels)
            if columns is not None:
                rows = [row for row, own in enumerate(shown) if own == labels]
                wanted = self.alpha * scores[rows, : len(labels)].double()
                change[rows] = (wanted @ write_matrix(columns)).float()
        return {"change": change}

    def _can_write(self, labels: tuple[str, ...]) -> bool:
        if self.in_stream:
            return self._jacobian_columns(labels) is not None
        return bool(self._locator.label_tokens(labels))

    def _jacobian_columns(self, labels: tuple[str, ...]) -> Float[Tensor, "d_model option"] | None:
        if self.jacobian is None or not labels:
            return None
        by_alphabet = self.jacobian.split([len(alphabet) for alphabet in self.alphabets], dim=1)
        for alphabet, columns in zip(self.alphabets, by_alphabet, strict=True):
            if tuple(alphabet[: len(labels)]) == labels:
                return columns[:, : len(labels)]
        return None


LOCATOR_SCHEMA = Schema(
    "locator", Locator, "vocabulary header padding symbols prefixes token_bytes"
)
PORTABLE_SCHEMA = Schema(
    "portable",
    PortableKappa,
    "read_layer reader next_reader alpha model_weight avoids validation in_stream layer "
    "alphabets jacobian limit origin",
    locator="_locator",
)
_TENSORS = ("reader", "next_reader", "jacobian")


def portable_bytes(edit: PortableKappa) -> bytes:
    """Return the content of a saved edit's file."""
    about = PORTABLE_SCHEMA.record(edit)
    about["locator"] = LOCATOR_SCHEMA.record(about["locator"])
    tensors = {name: about.pop(name) for name in _TENSORS}
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return storage.serialise("portable", about, present)


def load_edit(path: str | Path) -> Kappa | PortableKappa:
    """Open any edit that `save` or `kappa-lens run` wrote, in this or an earlier release.

    `path` may be a file on the hub, as "hf://user/repo/file" or "hf://user/repo@revision/file".
    """
    if storage.kind_of(path) != "portable":
        return Kappa.load(path)
    about, tensors = storage.read(path, "portable")
    about["locator"] = LOCATOR_SCHEMA.build(about["locator"])
    return PORTABLE_SCHEMA.build(about | {name: tensors.get(name) for name in _TENSORS})
