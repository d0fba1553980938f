"""A close-up in the plain types that the page draws."""

from typing import Any

from torch import Tensor

from kappa_lens.analysis.closeup import Closeup
from kappa_lens.engine import LastToken


def of_prompt(closeup: Closeup) -> dict[str, Any]:
    """All layers at once, so that the page recolours the tokens by itself."""
    prompt, probes = closeup.prompt, closeup.probes
    options = [prompt.question.options[index] for index in prompt.order]
    readings = {
        reader: {
            "slots": slots.tolist(),
            "strengths": _rounded(strengths, 2),
            "read": list(prompt.option_ends) if reader == "option" else [len(prompt.tokens) - 1],
            "best": probes.option_layer if reader == "option" else probes.best_layer,
        }
        for reader, (slots, strengths) in closeup.token_readings().items()
    }
    return {
        "tokens": closeup.pieces,
        "symbols": list(closeup.symbols),
        "options": options,
        "answer": prompt.answer,
        "is_hooked": bool(closeup.engine.model.user_points),
        "readings": readings,
        "stage": of_stage(closeup, closeup.replayer.unedited),
    }


def of_stage(closeup: Closeup, last: LastToken) -> dict[str, Any]:
    by_reader = closeup.option_logits(last)
    return {
        "curves": {reader: _rounded(z.softmax(-1).T, 3) for reader, z in by_reader.items()},
        "next": closeup.likeliest(last),
        "choice": int(last.logits[list(closeup.prompt.option_ids)].argmax()),
        "norm": last.edit_norm,
    }


def _rounded(values: Tensor, digits: int) -> list[Any]:
    return values.double().round(decimals=digits).tolist()
