"""Guess the answer key with the general reader, so that KAPPA can do without the real one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kappa_lens.edits.portable import PortableKappa
from kappa_lens.maths.options import accuracy
from kappa_lens.probing.activations import Activations, question_rows
from kappa_lens.probing.bag_of_words import bag_of_words
from kappa_lens.study.portable.option_reader import OptionTokens
from kappa_lens.study.portable.weighing import Evidence
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError


def guess_answers(
    edit: PortableKappa | None, rows: Activations, read: OptionTokens
) -> tuple[Activations, list[str]]:
    """Return the rows with guesses for their answers, and any warnings about those.

    A guess is the option that the model favours under the general `edit`, over all of the
    question's orders.
    """
    if edit is None:
        raise KappaLensError(
            "A label-free study takes its guesses from the general set, whose prompts do not fit "
            "this model, or are the study's own; add the answer key."
        )
    by_slot = Evidence.of(edit, read).logits(edit).log_softmax(-1)
    guesses = []
    for shown in question_rows(rows):
        orders = [torch.tensor(prompt.order) for prompt in rows.prompts[shown]]
        by_option = [
            row[order.argsort()] for row, order in zip(by_slot[shown], orders, strict=True)
        ]
        guesses += [int(torch.stack(by_option).mean(0).argmax())] * len(orders)
    guessed = _with_answers(rows, processes.all_gather(guesses)[0])
    notes = list(_check_wording(guessed))
    if not edit.layers:
        notes.append(
            "The general reader does not beat this model, so the label-free guesses are the "
            "model's own answers, averaged over the options' orders."
        )
    return guessed, notes


def _check_wording(guessed: Activations) -> Iterator[str]:
    validation = guessed.split("validation")
    chance = validation.n_options.double().reciprocal().mean().item()
    share = accuracy(bag_of_words(guessed)(validation), validation.answers)
    if share > (1 + chance) / 2:
        yield (
            f"The options' words alone predict {share:.0%} of the label-free guesses, so that "
            "probe may follow a kind of option, such as 'unknown', and not the right one."
        )


def _with_answers(rows: Activations, answers: Sequence[int]) -> Activations:
    prompts = [
        replace(prompt, question=replace(prompt.question, answer=answer))
        for prompt, answer in zip(rows.prompts, answers, strict=True)
    ]
    return replace(rows, prompts=prompts, answers=torch.tensor([p.answer for p in prompts]))
