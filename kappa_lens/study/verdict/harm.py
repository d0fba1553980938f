"""Answer whether the edit to use, `study.edit`, harms anything else."""

from collections.abc import Sequence
from typing import Any

from kappa_lens.study.catalogue import title_of
from kappa_lens.study.harm.robustness import HARMLESS_KL, Robustness
from kappa_lens.study.verdict.case import Case
from kappa_lens.study.verdict.phrases import NEGLIGIBLE, Answer, subject


def judge_harm(case: Case, robustness: Robustness) -> Answer:
    """Judge the edit to use. An empty edit gets no verdict, since it would pass every check."""
    edit = case.edit_to_use
    if edit not in case.edited:
        return Answer("not checked", f"{subject(edit)} makes no edit, so none was checked.")
    if edit not in case.saved:
        reason = f"Only the first fold's edit is checked, and there {title_of(edit)} makes none."
        return Answer("not checked", reason)
    if edit not in robustness.text_kl:
        reason = "That needs the checks for harm, on a model without hooks of your own."
        return Answer("not checked", reason)

    answer, on_checks = _on_checks(edit, robustness)
    formats = [row for row in robustness.formats if row["name"] == edit]
    hurt = [row["format"] for row in formats if row["gain_high"] < 0]
    on_formats = ""
    if hurt:
        on_formats = f"It lowers accuracy in these prompt formats: {', '.join(hurt)}."
    elif formats:
        on_formats = f"It clearly lowers accuracy in none of {len(formats)} other prompt formats."

    sentences = [on_checks, _on_texts(edit, robustness), on_formats]
    if answer != "yes" and (hurt or _worst_kl(edit, robustness) > HARMLESS_KL):
        answer = "yes"
        sentences = [*sentences[1:], on_checks]  # what decided it comes first
    if case.n_folds > 1:
        sentences.insert(0, "This is about the first fold's edit, which is the one saved.")
    sentences += [_on_other_edit(other, robustness) for other in case.saved if other != edit]
    return Answer(answer, " ".join(filter(None, sentences)))


def _worst_kl(name: str, robustness: Robustness) -> float:
    return robustness.worst_kl(name) or 0.0


def _on_texts(edit: str, robustness: Robustness) -> str:
    texts = "prose, code and lists by at most" if robustness.texts else "prose by"
    worst = _worst_kl(edit, robustness)
    return f"Left on, {title_of(edit)} changes {texts} {worst:.3f} nats a token."


def _on_other_edit(other: str, robustness: Robustness) -> str:
    finding = (
        f"This verdict is not about {title_of(other)}, which reaches "
        f"{_worst_kl(other, robustness):.3f} nats a token"
    )
    if failed := _failed_checks(other, robustness):
        return f"{finding} and does worse on {failed}."
    return f"{finding}."


def _on_checks(edit: str, robustness: Robustness) -> Answer:
    """Say "no" only if each check rules out a loss of five points, or finds no changed answer."""
    rows, title = [row for row in robustness.harm if row["name"] == edit], subject(edit)
    if not rows:
        return Answer("no", "")
    if failed := _failed_checks(edit, robustness):
        return Answer("yes", f"{title} does worse than the unedited model on {failed}.")
    if unsure := [row for row in rows if row["changed"] and row["gain_low"] < -NEGLIGIBLE]:
        reason = f"For {title_of(edit)}, a loss cannot be ruled out on {_listed(unsure)}."
        return Answer("unclear", reason)
    checks = ", ".join(row["check"] for row in rows)
    return Answer("no", f"{title} does no worse than the unedited model on: {checks}.")


def _failed_checks(edit: str, robustness: Robustness) -> str:
    return _listed([row for row in robustness.harm if row["name"] == edit and row["gain_high"] < 0])


def _listed(rows: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{r['check']} ({r['base_score']:.0%} to {r['score']:.0%})" for r in rows)
