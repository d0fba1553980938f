"""Convert a close-up to the plain types that the page draws."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kappa_lens.analysis.closeup import Closeup
from kappa_lens.edits.base import Edit
from kappa_lens.engine import Head, LastToken
from kappa_lens.explorer.remarks import remark_on_effect, why_inactive


def prompt_view(closeup: Closeup) -> dict[str, Any]:
    """Describe the prompt at all layers at once, so that the page can recolour it by itself."""
    prompt = closeup.prompt
    options = [prompt.question.options[index] for index in prompt.order]
    readings = {
        reader: {
            "slots": slots.tolist(),
            "strengths": _rounded(strengths, 2),
            "read": closeup.fitted_positions(reader),
            "best": closeup.best_layer(reader),
        }
        for reader, (slots, strengths) in closeup.token_readings().items()
    }
    return {
        "tokens": closeup.pieces,
        "symbols": list(closeup.symbols),
        "options": options,
        "answer": prompt.answer,
        "rotation": prompt.rotation,
        "is_hooked": bool(closeup.engine.model.user_points),
        "readings": readings,
        "stage": stage_view(closeup, closeup.prompt_pass.unedited),
    }


def edited_view(
    closeup: Closeup, edit: Edit, heads: Sequence[Head], study_alpha: float
) -> dict[str, Any]:
    """Replay the last token under the edit, and describe it with the layers that were edited."""
    last = closeup.last_token(edit, heads)
    view = stage_view(closeup, last)
    if reason := why_inactive(closeup, edit, study_alpha):
        return view | {"layers": [], "remark": reason}
    return view | {"layers": edit.layers, "remark": remark_on_effect(closeup, edit, heads, last)}


def stage_view(closeup: Closeup, last: LastToken) -> dict[str, Any]:
    """Describe the last token, without or with the edit."""
    by_reader = closeup.option_logits(last)
    return {
        "curves": {reader: _rounded(z.softmax(-1).T, 3) for reader, z in by_reader.items()},
        "next": closeup.likeliest(last),
        "choice": int(last.logits[list(closeup.prompt.option_ids)].argmax()),
        "norm": last.edit_norm,
    }


def _rounded(values: Tensor, digits: int) -> list[Any]:
    return values.double().round(decimals=digits).tolist()
