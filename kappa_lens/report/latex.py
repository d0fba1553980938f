"""Render the methods table as LaTeX."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from kappa_lens.report import formats
from kappa_lens.report.captions import Captions
from kappa_lens.report.saved_edits import unmade_edits
from kappa_lens.utils.errors import KappaLensError

# Shorter than the report's, so that the table fits one column of a paper.
_CONTROLS = {
    "cloze_accuracy": "Cloze scoring",
    "choices_only_accuracy": "Probe, no question",
    "choices_only_option_accuracy": "Option probe, no question",
    "untrained_model_accuracy": "Probe, untrained model",
}
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    # Braces part ligatures, and keep a row's first character from being the last row's argument.
    **{character: f"{{{character}}}" for character in "[*`"},
    **{"–": r"\textendash{}", "—": r"\textemdash{}", "α": r"$\alpha$", "β": r"$\beta$"},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u0327", "`'^~\"c", strict=True))


def render_latex(
    results: dict[str, Any],
    captions: Captions,
    names: Sequence[str] | None,
    caption: str | None,
    label: str | None,
) -> str:
    """Render the methods in `names`, or all of them and the main controls."""
    results = formats.plain(results)
    by_name = {method["name"]: method for method in results["methods"]}
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names or () if name not in by_name]:
        raise KappaLensError(f"There is no method {unknown[0]!r}; use {', '.join(by_name)}.")
    if label is not None and not re.fullmatch(r"[\w:./-]+", label, re.ASCII):
        raise KappaLensError(f"The label {label!r} would not compile; use one like 'tab:kappa'.")
    unmade = unmade_edits(results)
    groups = [[_method(by_name[name], captions, name in unmade) for name in names or by_name]]
    ran = [key for key in _CONTROLS if key in results["controls"] and not names]
    if ran:
        groups.append([[_CONTROLS[key], _percent(results["controls"][key])] for key in ran])
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}[t]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_described(results) if caption is None else caption}}}",
        *([rf"\label{{{label}}}"] if label else []),
        r"\smallskip",
        r"\begin{tabular}{@{}lrr@{~}rr@{}}",
        r"\toprule",
        r"Method & Acc. & \multicolumn{2}{c}{Gain [95\% CI]} & AGR \\",
    ]
    for rows in groups:
        lines += [r"\midrule", *(" & ".join(cells) + r" \\" for cells in rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def escaped(text: object) -> str:
    """Escape text. A character that pdfLaTeX's usual fonts lack becomes its code, as U+4E2D."""
    words = unicodedata.normalize("NFC", str(text)).split()
    return re.sub("-(?=-)", "-{}", "".join(map(_escaped, " ".join(words))))


def _escaped(character: str) -> str:
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if character in _ESCAPES or " " <= character <= "~":
        return _ESCAPES.get(character, character)
    if letter.isascii() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"U+{ord(character):04X}"


def _described(results: dict[str, Any]) -> str:
    model, data = escaped(results["model"].rstrip("/").rpartition("/")[2]), escaped(results["data"])
    folds = f" in {results['folds']} folds" if results.get("folds") else ""
    tested = f"{results['questions']['test']} test questions{folds}"
    return (
        f"{model} on {data}, {tested}. Accuracy and agreement "
        r"with the knowledge probe (AGR) are in percent. Gain is over the unedited model, in "
        r"points, with its paired 95\% bootstrap interval."
    )


def _percent(share: float | None) -> str:
    return "--" if share is None else f"{100 * share:.1f}"


def _method(method: dict[str, Any], captions: Captions, is_unmade: bool) -> list[str]:
    known = captions.methods.get(method["name"])
    name = escaped(known.heading if known else method["name"])
    if is_unmade:
        return [name, r"\multicolumn{4}{c}{no edit}"]
    gain = interval = ""
    if formats.interval(method):
        gain, interval = f"${formats.gain(method)}$", f"${formats.interval(method)}$"
    return [name, _percent(method["accuracy"]), gain, interval, _percent(method["agr"])]
