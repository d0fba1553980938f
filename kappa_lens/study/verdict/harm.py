"""Answer "Does the edit harm anything else?"."""

from collections.abc import Sequence
from typing import Any

from kappa_lens.study.catalogue import title_of
from kappa_lens.study.harm.robustness import Robustness
from kappa_lens.study.methods import PORTABLE_KAPPA
from kappa_lens.study.verdict.phrases import NEGLIGIBLE, Answer, subject

_HARMLESS_KL = 0.01  # nats a token


def judge_harm(edit: str, robustness: Robustness) -> Answer:
    """Judge the portable edit, which is the one to leave on, or else the study's own `edit`."""
    if edit not in robustness.text_kl:
        reason = "That needs the controls, on a model without hooks of your own."
        return Answer("not checked", reason)
    has_portable = bool(robustness.texts) and PORTABLE_KAPPA.name in robustness.text_kl
    judged = PORTABLE_KAPPA.name if has_portable else edit

    answer, on_checks = _on_checks(judged, robustness)
    formats = [row for row in robustness.formats if row["name"] == judged]
    hurt = [row["format"] for row in formats if row["gain_high"] < 0]
    sentences = [on_checks, _on_texts(judged, edit, robustness)]
    if hurt:
        sentences.append(f"It lowers accuracy in these prompt formats: {', '.join(hurt)}.")
    elif formats:
        sentences.append(
            f"It clearly lowers accuracy in none of {len(formats)} other prompt formats."
        )
    if judged != edit and (failed := _failed_checks(edit, robustness)):
        sentences.append(f"{subject(edit)} does worse on {failed}.")
    if hurt or _worst_kl(judged, robustness) > _HARMLESS_KL:
        answer = "yes"
    return Answer(answer, " ".join(filter(None, sentences)))


def _worst_kl(name: str, robustness: Robustness) -> float:
    return robustness.worst_kl(name) or 0.0


def _on_texts(judged: str, edit: str, robustness: Robustness) -> str:
    texts = "prose, code and lists by at most" if robustness.texts else "prose by"
    worst = _worst_kl(judged, robustness)
    finding = f"Left on, {title_of(judged)} changes {texts} {worst:.3f} nats a token"
    if judged == edit:
        return f"{finding}."
    return f"{finding}, where {title_of(edit)} reaches {_worst_kl(edit, robustness):.3f}."


def _on_checks(edit: str, robustness: Robustness) -> Answer:
    """Say "no" only if each check rules out a loss of five points, or finds no changed answer."""
    rows, title = [row for row in robustness.harm if row["name"] == edit], subject(edit)
    if not rows:
        return Answer("no", "")
    if failed := _failed_checks(edit, robustness):
        return Answer("yes", f"{title} does worse than the unedited model on {failed}.")
    if unsure := [row for row in rows if row["changed"] and row["gain_low"] < -NEGLIGIBLE]:
        reason = f"{title} may do worse than the unedited model on {_listed(unsure)}."
        return Answer("unclear", reason)
    checks = ", ".join(row["check"] for row in rows)
    return Answer("no", f"{title} does no worse than the unedited model on: {checks}.")


def _failed_checks(edit: str, robustness: Robustness) -> str:
    return _listed([row for row in robustness.harm if row["name"] == edit and row["gain_high"] < 0])


def _listed(rows: Sequence[dict[str, Any]]) -> str:
    return ", ".join(f"{r['check']} ({r['base_score']:.0%} to {r['score']:.0%})" for r in rows)
