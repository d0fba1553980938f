"""Say why an edit does not act on the shown prompt, or acts less than its setting suggests."""

import math
from collections.abc import Sequence

import torch

from kappa_lens.analysis.closeup import Closeup
from kappa_lens.edits.base import Edit
from kappa_lens.edits.kappa import no_edit
from kappa_lens.edits.portable import PortableKappa
from kappa_lens.engine import Head, LastToken, found_in

_ROUNDING = 1e-4  # a replay's logits may differ from a whole pass's by this much


def why_inactive(closeup: Closeup, edit: Edit, study_alpha: float) -> str | None:
    """Return the reason why the edit leaves this prompt alone, or None if it acts."""
    if not edit.layers:
        if study_alpha:
            return "α is 0, so there is no edit."
        return "α is 0, because no edit of this kind helped on validation. Raise α to try one."
    if edit.option_scorer is not None:
        found = found_in(edit, closeup.prompt)
        if isinstance(found, str):
            return f"The edit stands back. {found}"
    return None


def remark_on_effect(closeup: Closeup, edit: Edit, heads: Sequence[Head], last: LastToken) -> str:
    """Explain what could pass for a fault in an edit that acts, and has given `last`."""
    if not isinstance(edit, PortableKappa):
        return ""
    if edit.in_stream:
        if math.isclose(last.edit_norm, edit.limit, rel_tol=1e-3):
            return "The change is at its limit, so a larger α adds nothing."
        return ""
    unedited = closeup.last_token(no_edit(closeup.probes), heads)
    if torch.allclose(last.logits, unedited.logits, rtol=0, atol=_ROUNDING):
        return (
            "The edit changes nothing here. It agrees with the labels' order, and does not "
            "sharpen it where that would change whether a label comes next."
        )
    return "The edit chooses among the labels after the last layer, so it moves no curve."
