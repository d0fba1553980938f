"""Measure what the paper lacks: an edit to leave on, and a control for the options' wording."""

from collections.abc import Iterator

import pandas as pd

from kappa_lens.edits.kappa import DEFAULT
from kappa_lens.experiments._subject import Row, Subject, Subjects, measures, tabulate
from kappa_lens.study.controls.base import ControlInputs, best_on_validation
from kappa_lens.study.controls.probes import ChoicesOnly
from kappa_lens.study.diagnostics import check_overflow
from kappa_lens.study.harm.texts import text_divergences
from kappa_lens.study.methods import (
    GENERAL_PROBE,
    KAPPA,
    KNOWLEDGE_PROBE,
    OPTION_PROBE,
    PORTABLE_KAPPA,
    UNEDITED,
)
from kappa_lens.utils.errors import KappaLensError, warn

_METHODS = [UNEDITED, KNOWLEDGE_PROBE, KAPPA, OPTION_PROBE, GENERAL_PROBE, PORTABLE_KAPPA]


def portable(subjects: Subjects) -> pd.DataFrame:
    """Score both probes and both edits in the default recipe, and the probes without the question.

    `question_lead` is the paired lead over the better of those two controls on validation, and
    `text_kl` an edit's harm to prose, in nats a token.
    """
    return tabulate(subjects, portable_rows)


def portable_rows(subject: Subject) -> Iterator[Row]:
    runner = subject._runner
    if not runner.config.portable:
        raise KappaLensError("This Subject has not read the options; make one with portable=True.")
    usual = subject._fold(DEFAULT.name)
    fold = runner.fold(subject._splits, recipe=DEFAULT.name, methods=_METHODS)
    tested = fold.tested | {KAPPA.name: usual.tested[KAPPA.name]}  # which is tuned already
    control = ChoicesOnly(ControlInputs(runner.engine, runner.config, runner.data, [fold]))
    blind = control.results(fold)
    shortcut = best_on_validation(blind, blind, fold).stands_for

    scores = subject._score({name: result.logits for name, result in (tested | blind).items()})
    warn(*check_overflow(scores, tested))
    edits = {
        KAPPA.name: usual.edits[KAPPA.name],
        PORTABLE_KAPPA.name: fold.edits[PORTABLE_KAPPA.name],
    }
    harm = text_divergences(runner.engine, edits)
    for name in (*tested, *blind):
        row = {"method": name} | measures(scores, name)
        row |= scores.gain(name, shortcut).columns("question_lead")
        yield row | {"text_kl": harm.get(name), "seen_share": scores.seen_share}
