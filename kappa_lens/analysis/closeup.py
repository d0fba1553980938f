"""Look closely at one prompt: what the probes read at each token, and what comes next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.analysis.trace import trace_frame
from kappa_lens.data.origin import require_same_stream
from kappa_lens.data.prompts import Prompt, fitted_format
from kappa_lens.data.questions import Question
from kappa_lens.edits.base import Edit, require_within
from kappa_lens.edits.kappa import no_edit
from kappa_lens.engine import Engine, Head, LastToken, PromptPass, head_ablation_hooks
from kappa_lens.probing.from_study import probes_of
from kappa_lens.probing.probes import Probes, require_last_residual
from kappa_lens.study.result import Study
from kappa_lens.utils.adapters import Hook
from kappa_lens.utils.errors import KappaLensError, require_kind

NEXT_TOKENS, REPLY_TOKENS = 5, 12


def trace_tokens(
    model: Any,
    probes: Probes | Study,
    question: Question,
    *,
    rotation: int = 0,
    fwd_hooks: Sequence[Hook] = (),
) -> pd.DataFrame:
    """Return what each probe reads at each token, one row a reader, layer and position.

    For the knowledge and prediction probes, `option` is the one that they favour, and `strength`
    runs from 0, where all are equally likely, to 1. For the option probe, `strength` is
    tanh(score / 2), with the score less the options' mean. `is_read` marks the tokens that a
    probe was fitted on; elsewhere it extrapolates.
    """
    probes = probes_of(probes)
    return Closeup.of(engine_for(model, probes, fwd_hooks), probes, question, rotation).tokens()


def trace_reply(
    model: Any,
    probes: Probes | Study,
    question: Question,
    *,
    edit: Edit | None = None,
    rotation: int = 0,
    max_new_tokens: int = REPLY_TOKENS,
    fwd_hooks: Sequence[Hook] = (),
) -> pd.DataFrame:
    """Return the five likeliest next tokens and the greedy `reply`, before and after `edit`.

    The prompt is the one that `probes` were fitted in. `fwd_hooks` apply to both stages.
    """
    probes = probes_of(probes)
    closeup = Closeup.of(engine_for(model, probes, fwd_hooks), probes, question, rotation)
    stages: dict[str, Edit] = {"before": no_edit(probes)}
    if edit is not None:
        require_kind(edit, Edit, "study.kappa")
        require_same_stream(edit.origin, closeup.engine.model.description)
        require_within([edit], closeup.engine.model.n_layers)
        stages["after"] = edit
    frames = []
    for stage, stage_edit in stages.items():
        frame = closeup.next_tokens(stage, closeup.last_token(stage_edit))
        frames.append(frame.assign(reply=closeup.reply(stage_edit, limit=max_new_tokens)))
    return pd.concat(frames, ignore_index=True)


def engine_for(model: Any, probes: Probes, fwd_hooks: Sequence[Hook]) -> Engine:
    """Make an engine that shows questions as they were shown to those probes."""
    require_last_residual(probes, "A close-up")
    shown = fitted_format([probes])
    engine = Engine(model, shown, fwd_hooks=fwd_hooks, options=True, progress=False)
    require_same_stream(probes.origin, engine.model.description, depth=2)
    return engine


@dataclass(frozen=True)
class Closeup:
    """One prompt's pass, with the probes that read it. An edit then replays only its end."""

    engine: Engine
    probes: Probes
    prompt: Prompt
    prompt_pass: PromptPass

    @classmethod
    def of(cls, engine: Engine, probes: Probes, question: Question, rotation: int) -> "Closeup":
        require_kind(question, Question, "questions[0]")
        (prompt,) = engine.reasoned([engine.prompter.prompt(question, rotation)])
        return cls(engine, probes, prompt, engine.prompt_pass(prompt))

    @property
    def symbols(self) -> Sequence[str]:
        return self.engine.prompter.format.symbols[: len(self.prompt.order)]

    @cached_property
    def pieces(self) -> list[str]:
        return self.engine.prompter.pieces(self.prompt.tokens)

    def last_token(self, edit: Edit, heads: Sequence[Head] = ()) -> LastToken:
        """Replay the prompt's end under `edit`, with those heads switched off."""
        if edit.span == 1:
            return self.prompt_pass.edited(edit, heads)
        # A wider replay must first be checked against a plain pass.
        return self.engine.prompt_pass(self.prompt, edit.span).edited(edit, heads)

    def token_readings(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each reader's favoured slot and its strength, both as [layer, position]."""
        residuals, count = self.prompt_pass.residuals[self.probes.layers], len(self.symbols)
        readings = {}
        for reader, logits in self._probe_logits(residuals.transpose(0, 1)).items():
            confidence, slots = logits.softmax(-1).max(-1)
            readings[reader] = slots.T, (confidence.T * count - 1) / (count - 1)
        if self.probes.option is not None:
            scores = (residuals @ self.probes.option[..., None])[..., 0]
            scores -= scores[:, list(self.prompt.option_ends)].mean(-1, keepdim=True)
            readings["option"] = torch.full_like(scores, -1).long(), (scores / 2).tanh()
        return readings

    def fitted_positions(self, reader: str) -> list[int]:
        """List the tokens of the kind that this reader was fitted on."""
        return list(self.prompt.option_ends) if reader == "option" else [len(self.pieces) - 1]

    def best_layer(self, reader: str) -> int | None:
        return self.probes.option_layer if reader == "option" else self.probes.best_layer

    def tokens(self) -> pd.DataFrame:
        """Make the table that `trace_tokens` returns."""
        frames = []
        for reader, (slots, strengths) in self.token_readings().items():
            axes = {"layer": self.probes.layers, "position": range(len(self.pieces))}
            frame = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
            frame.insert(0, "reader", reader)
            frame["token"] = self.pieces * len(slots)
            frame["option"] = [[*self.symbols, None][slot] for slot in slots.flatten().tolist()]
            frame["strength"] = strengths.flatten().tolist()
            frame["is_read"] = frame["position"].isin(self.fitted_positions(reader))
            frame["is_best_layer"] = frame["layer"] == self.best_layer(reader)
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)

    def option_logits(self, last: LastToken) -> dict[str, Float[Tensor, "layer option"]]:
        """Return each reader's logits. A probe that knows too few options is left out."""
        layers = self.probes.layers
        logits = self._probe_logits(last.residuals[layers])
        ids = torch.tensor([self.prompt.option_ids])
        logits["lens"] = self.engine.model.lens.option_logits(last.residuals[None, layers], ids)[0]
        if self.probes.option is not None:
            at_options = self.prompt_pass.residuals[:, list(self.prompt.option_ends)][layers]
            logits["option"] = (at_options @ self.probes.option[..., None])[..., 0]
        return logits

    def trace(self, stage: str, last: LastToken, edited: Sequence[int] = ()) -> pd.DataFrame:
        logits = self.option_logits(last)
        return trace_frame(self.prompt, self.symbols, stage, logits, self.probes.layers, edited)

    def likeliest(self, last: LastToken) -> list[tuple[str, float]]:
        """List the likeliest next tokens with their probabilities."""
        probabilities, ids = last.logits.softmax(-1).topk(NEXT_TOKENS)
        texts = [self.engine.prompter.pieces([self.prompt.tokens[-1], n])[1] for n in ids.tolist()]
        return list(zip(texts, probabilities.tolist(), strict=True))

    def next_tokens(self, stage: str, last: LastToken) -> pd.DataFrame:
        rows = [(stage, *pair) for pair in self.likeliest(last)]
        return pd.DataFrame(rows, columns=["stage", "token", "probability"])

    def reply(self, edit: Edit, heads: Sequence[Head] = (), limit: int = REPLY_TOKENS) -> str:
        """Generate the greedy reply under `edit`, with those heads switched off."""
        if limit < 1:
            raise KappaLensError(f"max_new_tokens is {limit}; give 1 or more.")
        prompt, prompter, model = self.prompt, self.engine.prompter, self.engine.model.raw
        hooks = head_ablation_hooks(heads, model) + edit.hooks(model, n_options=len(prompt.order))
        limit = min(limit, prompter.context - len(prompt.tokens))
        (reply,) = self.engine.generate([prompt.tokens], limit, lambda _: hooks, shown=[prompt])
        return prompter.tokenizer.decode(reply)

    def _probe_logits(
        self, residuals: Float[Tensor, "*position layer d_model"]
    ) -> dict[str, Float[Tensor, "*position layer option"]]:
        probes = {"knowledge": self.probes.knowledge, "prediction": self.probes.prediction}
        return {
            reader: probe.logits(residuals)[..., : len(self.symbols)]
            for reader, probe in probes.items()
            if len(self.symbols) <= probe.shape[-1]
        }
