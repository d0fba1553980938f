"""What the paper lacks: an edit that can be left on, and a control for the options' wording."""

from collections.abc import Iterator

import pandas as pd

from kappa_lens.experiments._subject import Row, Subject, Subjects, measures, tabulate
from kappa_lens.study.controls.run import Controls, refit_without_question
from kappa_lens.study.controls.side_effects import text_divergences
from kappa_lens.study.diagnostics import about_overflow
from kappa_lens.study.scores import BLIND
from kappa_lens.utils.errors import KappaLensError, warn


def portable(subjects: Subjects) -> pd.DataFrame:
    """Both probes and both edits in the default recipe, and each probe without the question.

    `question_lead` is the paired lead over the better of those two controls on validation, and
    `text_kl` an edit's harm to prose, in nats a token.
    """
    return tabulate(subjects, portable_rows)


def portable_rows(subject: Subject) -> Iterator[Row]:
    bench = subject._bench
    if not bench.plan.portable:
        raise KappaLensError("This Subject has not read the options; make one with portable=True.")
    usual = subject._fold("default")
    fold = bench.fold("default", bench.plan.splits[0], methods={})
    controls = Controls(fold)
    refit_without_question(bench.engine, [controls])
    blind = dict(controls.test)
    shortcut = controls.choose("shortcut", BLIND)

    tested = fold.tested | {"kappa": usual.tested["kappa"]}
    scores = subject._score({name: trial.logits for name, trial in tested.items()} | blind)
    warn(*about_overflow(scores, tested))
    edits = {"kappa": usual.edits["kappa"], "kappa-portable": fold.edits["kappa-portable"]}
    harm = text_divergences(bench.engine, edits)
    for name in (*tested, *blind):
        row = {"method": name} | measures(scores, name)
        row |= scores.gain(name, shortcut).columns("question_lead")
        yield row | {"text_kl": harm.get(name), "seen_share": scores.seen_share}
