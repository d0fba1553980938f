"""`Activations`: the residuals and the option logits that one pass over the prompts yields."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.data.questions import SPLITS
from kappa_lens.data.splits import SHARES, assign_clusters
from kappa_lens.maths.options import slot_mask
from kappa_lens.probing.display import ShowsFrame
from kappa_lens.probing.fit_site import FitSite
from kappa_lens.utils.adapters import padding_ids
from kappa_lens.utils.devices import CPU
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.layers import chosen_layers, place_of

STREAM_POINTS = ("resid_", "attn_out", "mlp_out")
_MOST_OPTIONS = 256
_NOT_BY_PROMPT = ("hook_point", "option_directions", "origin", "warnings", "_layers", "_site")


@dataclass(frozen=True, eq=False, repr=False)
class Activations(ShowsFrame):
    """One row a prompt: by question, then by rotation. Options are in the order shown.

    Those made from your own tensors have no prompts, and None in the fields that need a model.
    Methods take a layer by its number in the model, and a tensor's layer axis follows `layers`.

    Attributes:
        option_logits: The model's, with −inf past a question's last option.
        answers: The right option's slot, or −1 where it is unknown.
        n_options: How many options each prompt shows.
        n_answers: The same, unless `from_tensors` was given two unrelated label vectors.
        splits: "train", "validation" or "test".
        clusters: Rows that share a number are not independent, and are resampled together.
        hook_point: What was recorded.
        prompts: Each has `question`, `rotation`, `text`, `tokens`, `option_ids`, `answer` and
            `order`: slot j shows `question.options[order[j]]`.
        option_ids: The options' tokens, with −1 past the last.
        option_mass: The model's probability on those tokens.
        lens_logits: The logit lens at each layer.
        option_directions: The options' unembedding, with the final norm's gain folded in.
        origin: The model and the prompt format.
        warnings: Where prompts were not shown or run in the usual way.
    """

    _stack: ActivationStore
    option_logits: Float[Tensor, "prompt option"]
    answers: Int[Tensor, " prompt"]
    n_options: Int[Tensor, " prompt"]
    n_answers: Int[Tensor, " prompt"]
    splits: Sequence[str]
    clusters: Sequence[int]
    hook_point: str = "resid_post"
    prompts: Sequence[Prompt] = ()
    option_ids: Int[Tensor, "prompt option"] | None = None
    option_mass: Float[Tensor, " prompt"] | None = None
    lens_logits: Float[Tensor, "prompt layer option"] | None = None
    option_directions: Float[Tensor, "d_model option"] | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    _option_stack: ActivationStore | None = None
    _layers: tuple[int, ...] | None = None  # None for all of the model's
    _site: FitSite = field(default_factory=FitSite)

    def __len__(self) -> int:
        return len(self.answers)

    def __repr__(self) -> str:
        layers = f"layers {self.layers}" if self._layers else f"{self.n_layers} layers"
        return f"<Activations: {len(self)} prompts, {layers} of {self.hook_point}>"

    @property
    def residuals(self) -> Float[Tensor, "prompt layer *head d"]:
        """All layers at once, in memory. `layer` reads one, however large the whole is."""
        return self._stack.whole()

    @property
    def shape(self) -> torch.Size:
        """That of `residuals`, without loading them."""
        return self._stack.shape

    @property
    def n_layers(self) -> int:
        """The length of the layer axis."""
        return self.shape[1]

    @property
    def layers(self) -> list[int]:
        """The model's layers along the layer axis: all, or those given to `collect`."""
        return list(self._layers or range(self.n_layers))

    def _place(self, layer: int) -> int:
        return place_of(layer, self._layers, "activations") if self._layers else layer

    @property
    def tokens(self) -> list[list[int]]:
        """Each prompt's ids, unpadded."""
        return [list(prompt.tokens) for prompt in self.prompts]

    def layer(self, layer: int) -> Float[Tensor, "prompt *head d"]:
        """Return one layer's residuals, in float32."""
        return self._stack.layer(self._place(layer)).float()

    @property
    def has_options(self) -> bool:
        """Whether `option_layer` can be read, as after `collect(options=True)`."""
        return self._option_stack is not None

    def option_layer(self, layer: int) -> Float[Tensor, "prompt option d"]:
        """Return one layer's residuals at each option's last token; zero past the last option."""
        if self._option_stack is None:
            raise KappaLensError("The options were not read; collect with options=True.")
        return self._option_stack.layer(self._place(layer)).float()

    def rows(self, split: str) -> list[int]:
        """List the numbers of a split's rows."""
        return [row for row, name in enumerate(self.splits) if name == split]

    def split(self, name: str) -> "Activations":
        """Select the rows of "train", "validation" or "test"."""
        if not (rows := self.rows(name)):
            have = ", ".join(split for split in SPLITS if split in self.splits)
            raise KappaLensError(
                f"These activations have no {name} split, only {have}; collect more questions, "
                "or name another split."
            )
        return self.select(rows)

    def to_frame(self) -> pd.DataFrame:
        """List each prompt's split, right slot and chosen slot."""
        identity = [(prompt.question.id, prompt.rotation) for prompt in self.prompts]
        frame = pd.DataFrame(identity, columns=["id", "rotation"]) if identity else pd.DataFrame()
        choices = self.option_logits.argmax(-1).tolist()
        return frame.assign(split=list(self.splits), answer=self.answers.tolist(), choice=choices)

    def select(self, rows: Sequence[int]) -> "Activations":
        """Select those rows in that order, or those of a mask. No residuals are copied."""
        rows = _row_numbers(rows, len(self))
        chosen: dict[str, Any] = {}
        for name in (f.name for f in fields(self) if f.name not in _NOT_BY_PROMPT):
            if isinstance(value := getattr(self, name), Tensor):
                chosen[name] = value[rows]
            elif isinstance(value, ActivationStore):
                chosen[name] = value.select(rows)
            elif value:
                chosen[name] = [value[row] for row in rows]
        return replace(self, **chosen)

    @classmethod
    def from_tensors(
        cls,
        residuals: Float[Tensor, "prompt layer *head d"],
        answers: Int[Tensor, " prompt"] | Sequence[int],
        predictions: Int[Tensor, " prompt"] | Float[Tensor, "prompt option"] | Sequence[int],
        *,
        splits: Sequence[str] | None = None,
        groups: Sequence[Hashable] | None = None,
        hook_point: str = "resid_post",
        layers: Sequence[int] | None = None,
        seed: int = 0,
    ) -> "Activations":
        """Wrap your own activations, with any two label vectors counted from 0.

        The knowledge probe learns `answers` and the prediction probe `predictions`, which may
        be logits. Without `splits`, rows are split at random, each of `groups` on one side.
        `layers` numbers the layer axis, if it holds only some of the model's layers.
        """
        device = residuals.device if isinstance(residuals, Tensor) else CPU
        residuals = torch.as_tensor(residuals).detach().cpu()
        if residuals.ndim not in (3, 4) or not all(
            layer.isfinite().all() for layer in residuals.unbind(1)
        ):
            raise KappaLensError(
                "residuals must be finite, and [prompt, layer, d] or [prompt, layer, head, d]; "
                f"got shape {list(residuals.shape)}."
            )
        if residuals.ndim == 4 and hook_point.startswith(STREAM_POINTS):
            raise KappaLensError(
                f"{hook_point} has no heads, so residuals must be [prompt, layer, d]; pick one "
                "position, or give hook_point='z'."
            )
        numbers = None if layers is None else _axis_numbers(layers, residuals.shape[1])
        given = {"answers": answers, "predictions": predictions, "splits": splits, "groups": groups}
        for name, values in given.items():
            if values is not None and len(values) != len(residuals):
                raise KappaLensError(
                    f"{name} has {len(values)} entries but there are {len(residuals)} prompts."
                )
        labels = _labels(answers, "answers")
        logits, n_options, n_answers = _choices(predictions, labels)
        keys = pd.Series(range(len(labels)) if groups is None else _as_list(groups))
        clusters = pd.factorize(keys, use_na_sentinel=False)[0].tolist()
        splits = assign_clusters(clusters, SHARES, seed) if splits is None else list(splits)
        if unknown := set(splits) - set(SPLITS):
            raise KappaLensError(f"Unknown split {unknown.pop()!r}; use {', '.join(SPLITS)}.")
        if divided := len(set(zip(clusters, splits, strict=True))) - len(set(clusters)):
            warn(f"These splits divide groups {divided} times, so a probe may score by memory.")
        return cls(
            _stack=ActivationStore.of(residuals),
            option_logits=logits,
            answers=labels,
            n_options=n_options,
            n_answers=n_answers,
            splits=splits,
            clusters=clusters,
            hook_point=hook_point,
            _layers=numbers,
            _site=FitSite(device),
        )

    @classmethod
    def from_cache(
        cls,
        cache: Any,
        answers: Int[Tensor, " prompt"] | Sequence[int],
        predictions: Int[Tensor, " prompt"] | Float[Tensor, "prompt option"] | Sequence[int],
        *,
        hook_point: str = "resid_post",
        layers: Sequence[int] | None = None,
        position: int | Int[Tensor, " prompt"] | None = None,
        splits: Sequence[str] | None = None,
        groups: Sequence[Hashable] | None = None,
        seed: int = 0,
    ) -> "Activations":
        """Do as `from_tensors` does, from an `ActivationCache` with `hook_point` at `layers`.

        By default those are all. `position` is one index or one a prompt, and by default each
        prompt's last real token.
        """
        if isinstance(position, slice):
            raise KappaLensError(f"The position is {position!r}; give an index, or one a prompt.")
        cached = [int(name.split(".")[1]) for name in cache if name.startswith("blocks.")]
        layers = None if layers is None else chosen_layers(layers)
        by_layer = []
        for layer in layers or range(max(cached, default=0) + 1):
            try:
                whole = cache[hook_name(hook_point, layer)]
            except KeyError:
                raise KappaLensError(
                    f"The cache lacks {hook_name(hook_point, layer)}; cache it at every layer, or "
                    "name those that it has with layers=."
                ) from None
            position = _last_real_tokens(cache, whole) if position is None else position
            by_layer.append(whole[torch.arange(len(whole)), position].cpu())
        return cls.from_tensors(
            torch.stack(by_layer, 1),
            answers,
            predictions,
            splits=splits,
            groups=groups,
            hook_point=hook_point.removeprefix("hook_"),
            layers=layers,
            seed=seed,
        )


def _axis_numbers(layers: Sequence[int], length: int) -> tuple[int, ...]:
    numbers = chosen_layers(layers)
    if len(numbers) != length or (length > 1 and list(numbers) != _as_list(layers)):
        raise KappaLensError(
            f"layers is {layers!r}; give a rising number for each of the residuals' {length}."
        )
    return numbers


def _last_real_tokens(cache: Any, activation: Tensor) -> Int[Tensor, " prompt"] | int:
    """Find where each row's padding begins, by its token's id or embedding, and step back one."""
    model = getattr(cache, "model", None)
    tokens = getattr(cache, "input_ids", None)
    named = (
        cache[name] for name in ("embed.hook_in", "hook_tokens", "hook_embed") if name in cache
    )
    tokens = next(named, None) if tokens is None else tokens
    if len(activation) == 1:
        return -1
    if tokens is None or getattr(model, "tokenizer", None) is None:
        raise KappaLensError(
            "The cache does not show where each prompt ends; cache hook_embed too, or pass "
            "position=-1 if no row is padded on the right, and else attention_mask.sum(-1) - 1."
        )
    assert model is not None
    tokenizer, lengths = model.tokenizer, torch.full((len(tokens),), tokens.shape[1])
    for padding in padding_ids(tokenizer):
        is_text = tokens != padding
        if tokens.is_floating_point():
            is_text = ~tokens.isclose(model.W_E[padding].to(tokens), atol=1e-6).all(-1)
        ends = (is_text.cpu() * torch.arange(1, tokens.shape[1] + 1)).amax(-1)
        lengths = lengths.minimum(ends)
    return (lengths - 1).clamp(min=0)


def hook_name(hook_point: str, layer: int) -> str:
    """Name a layer's hook point in full: `blocks.3.hook_resid_post`, or `blocks.3.attn.hook_z`."""
    inside = {"z": "attn.", "q": "attn.", "k": "attn.", "v": "attn.", "pre": "mlp.", "post": "mlp."}
    if (point := hook_point.removeprefix("hook_")).startswith("blocks."):
        raise KappaLensError(
            f"Every layer is read, so give the hook point without one: 'resid_post', 'mlp_out' "
            f"or 'z', say, and not {hook_point!r}."
        )
    suffix = point if "." in point else f"{inside.get(point, '')}hook_{point}"
    return f"blocks.{layer}.{suffix}"


def at_layers(activations: Activations, layers: Sequence[int]) -> Activations:
    """Keep those of the model's layers, under their own numbers. No residuals are copied."""
    if list(layers) == activations.layers:
        return activations
    places = [place_of(layer, activations.layers, "activations") for layer in layers]
    options, lens = activations._option_stack, activations.lens_logits
    return replace(
        activations,
        _stack=activations._stack.only(places),
        _option_stack=options and options.only(places),
        lens_logits=None if lens is None else lens[:, places],
        _layers=tuple(layers),
    )


def only_layers(activations: Activations, start: int, stop: int) -> Activations:
    """Keep that range of layers, renumbered from 0."""
    return replace(at_layers(activations, range(start, stop)), _layers=None)


def model_depth(activations: Activations) -> int | None:
    """Return the model's number of layers, which some layers of a user's own tensors leave open."""
    return activations.origin.get("n_layers") if activations._layers else activations.n_layers


def without_options(activations: Activations) -> Activations:
    return replace(activations, _option_stack=None)


def question_rows(activations: Activations) -> list[slice]:
    """List each question's rows, which follow one another."""
    starts = [row for row, prompt in enumerate(activations.prompts) if prompt.rotation == 0]
    return [slice(*ends) for ends in pairwise([*starts, len(activations)])]


def require_answers(activations: Activations) -> None:
    if unknown := int((activations.answers < 0).sum()):
        raise KappaLensError(f"{unknown} prompts have no answer; this stage needs the answer key.")


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _row_numbers(given: Any, count: int) -> list[int]:
    rows = _as_list(given)
    if len(rows) == count and all(isinstance(row, bool) for row in rows):
        return [row for row, wanted in enumerate(rows) if wanted]
    if any(isinstance(row, bool) or row not in range(-count, count) for row in rows):
        raise KappaLensError(f"Select rows by numbers below {count}, or by a mask of that length.")
    return list(map(int, rows))


def _labels(values: Any, name: str) -> Int[Tensor, " prompt"]:
    labels = _as_list(values)
    if not all(hasattr(label, "__index__") for label in labels) or min(labels) < 0:
        raise KappaLensError(
            f"{name} must be whole numbers from 0, one a prompt; pandas.factorize makes them."
        )
    return torch.tensor([int(label) for label in labels])


def _choices(predictions: Any, answers: Int[Tensor, " prompt"]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the predictions as logits, and each row's number of predicted and answer classes."""
    n_answers = torch.full_like(answers, max(int(answers.max()) + 1, 2))
    if getattr(predictions, "ndim", 1) == 2:
        logits = torch.as_tensor(predictions).detach().float().cpu()
        if logits.shape[1] > _MOST_OPTIONS:
            raise KappaLensError(
                f"predictions has {logits.shape[1]} columns; keep only the options' logits."
            )
        n_options = (logits > -torch.inf).sum(-1)
        packed = torch.equal(logits.isfinite(), slot_mask(n_options, logits.shape[1]))
        if not packed or (answers >= n_options).any():
            raise KappaLensError(
                "Logits need a finite column for every answer, with −inf only after a row's last "
                "option; for unrelated labels, pass a label vector instead."
            )
        return logits, n_options, n_options
    choices = _labels(predictions, "predictions")
    n_options = torch.full_like(choices, max(int(choices.max()) + 1, 2))
    n_slots = int(max(n_options[0], n_answers[0]))
    return torch.nn.functional.one_hot(choices, n_slots).float().log(), n_options, n_answers
