"""An edit that reads options, in the engine's batches: it finds them as its hooks would."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.hooks.edited_model import logit_scale_and_cap
from kappa_lens.edits.option_lists.transcript import Located, Transcript
from kappa_lens.edits.steering import ReadsOptions, State
from kappa_lens.engine.model import Model
from kappa_lens.maths.options import padded_ids
from kappa_lens.probing.activations import hook_name


@dataclass(frozen=True)
class Reading:
    """`residuals` are those at each option's last token and at the next.

    `questions` has what the edit found at each prompt's end, or its reason to stand back.
    """

    edit: ReadsOptions
    model: Model
    questions: Sequence[Located | str]
    residuals: Float[Tensor, "prompt option 2 d_model"]

    @classmethod
    def of(
        cls,
        edit: ReadsOptions,
        model: Model,
        prompts: Sequence[Prompt],
        as_built: Float[Tensor, "prompt option 2 d_model"],
    ) -> "Reading":
        """`as_built` was read where the prompts' options were put, which is mostly the same."""
        questions = [found_in(edit, prompt) for prompt in prompts]
        most = max(len(q.ends) if isinstance(q, Located) else 0 for q in questions)
        residuals = pad(as_built, (0, 0, 0, 0, 0, max(most - as_built.shape[1], 0)))
        for row, (prompt, question) in enumerate(zip(prompts, questions, strict=True)):
            if isinstance(question, Located) and question.ends != prompt.option_ends:
                positions = torch.tensor(question.ends)[:, None] + torch.arange(2)
                whole = _all_residuals(model, prompt, edit.read_layer)
                residuals[row, : len(positions)] = whole[positions].to(residuals)
        return cls(edit, model, questions, residuals)

    @property
    def positions(self) -> Int[Tensor, "prompt option 2"]:
        """Of `residuals`, and negative where there is no option."""
        found = [q.ends if isinstance(q, Located) else () for q in self.questions]
        ends = padded_ids(found, self.residuals.shape[1])[..., None]
        return (ends + torch.arange(2)).masked_fill(ends < 0, -1)

    def with_copies(self, residuals: Float[Tensor, "prompt copy option 2 d_model"]) -> "Reading":
        """Each copy as a prompt of its own."""
        questions = [question for question in self.questions for _ in range(residuals.shape[1])]
        return replace(self, questions=questions, residuals=residuals.flatten(0, 1))

    @property
    def scores(self) -> Float[Tensor, "prompt option"]:
        return torch.einsum("potd,dt->po", self.residuals, self.edit._vectors.to(self.residuals))

    def first_state(self) -> State:
        return self.edit._first_state(self.questions, self.scores) if self.edit.in_stream else {}

    def chosen(
        self, logits: Float[Tensor, "prompt vocabulary"]
    ) -> Float[Tensor, "prompt vocabulary"]:
        """The logits once the edit has chosen among the labels, if that is how it writes."""
        if self.edit.in_stream:
            return logits
        edited, (_, cap) = logits.clone(), logit_scale_and_cap(self.model.raw)
        for row, (question, scores) in enumerate(zip(self.questions, self.scores, strict=True)):
            if isinstance(question, Located):
                own = scores[: len(question.ends)]
                labels, values = self.edit._choose(logits[row], question, own, cap, logits.dtype)
                edited[row, labels] = values.to(edited)
        return edited


def found_in(edit: ReadsOptions, prompt: Prompt) -> Located | str:
    transcript = Transcript(edit._locator).extend(prompt.tokens)
    return edit._question_at(transcript, len(prompt.tokens) - 1)


def _all_residuals(model: Model, prompt: Prompt, layer: int) -> Float[Tensor, "position d_model"]:
    name, tokens = hook_name("resid_post", layer), torch.tensor([prompt.tokens])
    inputs = {"attention_mask": torch.ones_like(tokens, device=model.device), "prompts": [prompt]}
    _, cache = model.run(tokens, torch.tensor([[-1]]), names=[name], **inputs)  # type: ignore[arg-type]
    return cache[name][0]
