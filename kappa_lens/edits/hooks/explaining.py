"""Explain what the portable edit does at the end of one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from kappa_lens.data.origin import Origin
from kappa_lens.data.prompter import Prompter
from kappa_lens.data.prompts import format_of
from kappa_lens.data.questions import Question
from kappa_lens.edits.hooks.attaching import attached, uncompiled
from kappa_lens.edits.hooks.edit_hooks import EditHooks, Log
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.placement import Placement
from kappa_lens.edits.hooks.watching import Watcher
from kappa_lens.edits.option_lists.transcript import Transcript
from kappa_lens.utils.adapters import is_lens_model
from kappa_lens.utils.errors import KappaLensError

if TYPE_CHECKING:  # an edit explains itself, so its module imports this one
    from kappa_lens.edits.portable import PortableKappa

_NO_LIMIT = 10**9  # the model itself refuses a prompt that is too long


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `PortableKappa.explain` returns. All but `reason` are empty where the edit stands back.

    Attributes:
        reason: Why it stands back, or None where it acts.
        labels: The options' labels.
        options: Their texts.
        scores: The reader's, less their mean.
        before: Each label's probability among the labels, without the edit.
        after: The same with it.
    """

    reason: str | None
    labels: Sequence[str] = ()
    options: Sequence[str] = ()
    scores: Sequence[float] = ()
    before: Sequence[float] = ()
    after: Sequence[float] = ()

    @property
    def acts(self) -> bool:
        """Whether the edit acts at the prompt's last token."""
        return self.reason is None

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each option."""
        columns = {
            "label": self.labels,
            "option": self.options,
            "score": self.scores,
            "before": self.before,
            "after": self.after,
        }
        return pd.DataFrame({name: list(values) for name, values in columns.items()})

    def __repr__(self) -> str:
        if not self.acts:
            return f"The edit stands back. {self.reason}"
        table = self.to_frame().to_string(index=False, float_format="{:.2f}".format)
        return f"The edit acts.\n{table}"


def explain(edit: "PortableKappa", model: Any, prompt: Any) -> Explanation:
    """Run the prompt without and with the edit, and report what the hooks read."""
    model = uncompiled(model)
    target = EditedModel(Watcher.of(model), edit.origin)
    target.check(depth=3)
    locator = edit.option_scorer.locator
    tokens = _tokens_of(prompt, target, edit.origin, locator.header)
    if not edit.layers:
        return Explanation("It is empty, because no edit helped on validation.")
    last = len(tokens) - 1
    question = edit.screen(Transcript(locator).extend(tokens).question_at(last))
    if isinstance(question, str):
        return Explanation(question)
    labels = torch.tensor(locator.label_tokens(question.labels))

    @torch.no_grad()
    def shares() -> list[float]:
        ids = torch.tensor([tokens], device=next(model.parameters()).device)
        output = model(ids, attention_mask=torch.ones_like(ids))
        logits = (output if is_lens_model(model) else output.logits)[0, -1].float().cpu()
        return logits[labels].logsumexp(0).softmax(-1).tolist() if len(labels) else []

    before = shares()
    log: Log = []
    with attached(EditHooks(edit, Placement(at=last), log=log), model, target):
        after = shares()
    return Explanation(None, question.labels, question.options, log[0]["scores"], before, after)


def _tokens_of(prompt: Any, target: EditedModel, origin: Origin, header: str) -> list[int]:
    if not isinstance(prompt, str | Question):
        is_ids = isinstance(prompt, Tensor) or all(hasattr(n, "__index__") for n in prompt)
        ids = torch.as_tensor(prompt) if is_ids else torch.empty(0)
        if not ids.numel() or ids.is_floating_point() or ids.numel() != ids.shape[-1]:
            raise KappaLensError("explain takes one prompt: a text, token ids or a kl.Question.")
        return ids.flatten().tolist()
    if (tokenizer := target.tokenizer) is None:
        raise KappaLensError("This model has no tokenizer at hand; pass the prompt's token ids.")
    prompter = Prompter(tokenizer, format_of(origin), _NO_LIMIT, origin.get("prepend_bos", True))
    if isinstance(prompt, Question):
        return list(prompter.prompt(prompt).tokens)
    if not prompt:
        raise KappaLensError("The prompt is empty; give a text that ends where the answer is due.")
    # A text that has been through a chat template, or begins with BOS, needs none added.
    tokens = tokenizer.encode(prompt, add_special_tokens=False)
    is_templated = header and tokenizer.decode(prompter.reply_header).strip() in prompt
    if is_templated or tokens[0] in tokenizer.all_special_ids:
        return tokens
    return prompter.encode_plain(prompt)
