"""Find and read a batch's options as an edit's hooks would, so that both give the same result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Edit
from kappa_lens.edits.option_lists.locator import Locator
from kappa_lens.edits.option_lists.scorer import OptionScorer
from kappa_lens.edits.option_lists.transcript import FoundQuestion, Transcript
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.model import Model
from kappa_lens.engine.replay.intervention import Tail
from kappa_lens.maths.options import padded_ids
from kappa_lens.probing.activations import hook_name


@dataclass(frozen=True)
class FoundOptions:
    """The options that were found in the text of each of a batch's prompts.

    Attributes:
        questions: The question that is open at each prompt's end, or the reason why none is.
        residuals: Those at each option's last token and at the next.
    """

    questions: Sequence[FoundQuestion | str]
    residuals: Float[Tensor, "prompt option 2 d_model"]

    def reread(self, tail: Tail, lengths: Int[Tensor, " prompt"]) -> "FoundOptions":
        """Take the residuals from a replay's `tail`, wherever it reaches back to them."""
        ends = padded_ids(list(map(_ends, self.questions)), self.residuals.shape[1])[..., None]
        positions = (ends + torch.arange(2)).masked_fill(ends < 0, -1).flatten(1)
        in_tail = (positions - lengths[:, None] + tail.shape[1])[..., None].to(tail.device)
        replayed = tail.take_along_dim(in_tail.clamp(min=0), dim=1)
        residuals = replayed.where(in_tail >= 0, self.residuals.flatten(1, 2))
        return replace(self, residuals=residuals.unflatten(1, (-1, 2)))


class OptionFinder:
    """Finds a batch's options once for all the edits that read them alike."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._found: dict[tuple[Locator, int], FoundOptions] = {}

    def find(self, scorer: OptionScorer) -> FoundOptions:
        key = scorer.locator, scorer.layer
        if key not in self._found:
            self._found[key] = self._read(scorer.locator, scorer.layer)
        return self._found[key]

    def _read(self, locator: Locator, layer: int) -> FoundOptions:
        batch = self._batch
        questions = [question_at_end(locator, prompt) for prompt in batch.prompts]
        found_ends = list(map(_ends, questions))
        # The batch has read them where the prompts' options were put, which is mostly the same.
        as_built = batch.option_tokens(layer)
        n_extra = max(max(map(len, found_ends)) - as_built.shape[1], 0)
        residuals = pad(as_built, (0, 0, 0, 0, 0, n_extra))
        for row, (prompt, ends) in enumerate(zip(batch.prompts, found_ends, strict=True)):
            if ends and ends != prompt.option_ends:
                positions = torch.tensor(ends)[:, None] + torch.arange(2)
                whole = _all_residuals(batch.model, prompt, layer)
                residuals[row, : len(ends)] = whole[positions].to(residuals)
        return FoundOptions(questions, residuals)


def found_in(edit: Edit, prompt: Prompt) -> FoundQuestion | str:
    """Return the question that an edit with an option scorer finds, or why it stands back."""
    scorer = edit.option_scorer
    assert scorer is not None
    return edit.screen(question_at_end(scorer.locator, prompt))


def question_at_end(locator: Locator, prompt: Prompt) -> FoundQuestion | str:
    """Return the question that is open at the end of a prompt, or the reason for none."""
    return Transcript(locator).extend(prompt.tokens).question_at(len(prompt.tokens) - 1)


def _ends(question: FoundQuestion | str) -> tuple[int, ...]:
    return question.ends if isinstance(question, FoundQuestion) else ()


def _all_residuals(model: Model, prompt: Prompt, layer: int) -> Float[Tensor, "position d_model"]:
    name = hook_name("resid_post", layer)
    tokens = torch.tensor([prompt.tokens])
    mask = torch.ones_like(tokens, device=model.device)
    _, cache = model.run(tokens, prompts=[prompt], names=[name], attention_mask=mask)
    return cache[name][0]
