"""Bring what earlier releases stored up to today's formats. No other file knows of old formats.

A *record* is one stored object's fields by name, such as an edit's or a question's. A saved edit
is one record, and a saved study holds many. A step fills in only what a record lacks, and never
looks at the file's version: an old edit that was opened and saved again has a newer one.
"""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]


def upgraded(kind: str, record: Record) -> Record:
    """Return a stored record of that kind with all of today's fields."""
    if "origin" in record:
        record = record | {"origin": _origin(record["origin"])}
    step = _STEPS.get(kind)
    return step(record) if step else record


def checksum_covers_shapes(kind: str, version: int) -> bool:
    """Say whether a file's checksum includes its tensors' types and shapes, as all but 1.0's do."""
    return version > 1 or kind not in ("kappa", "study")


def _origin(origin: Record) -> Record:
    if not origin.get("prompt_format"):
        return origin
    # 1.0 began each reply with the chat template's generation prompt alone.
    return origin | {"prompt_format": {"continue_reply": False} | origin["prompt_format"]}


def _kappa(record: Record) -> Record:
    # Until 1.2 the span stood in the origin, and only where it was more than one token.
    return {"span": record["origin"].get("span", 1)} | record


def _portable(record: Record) -> Record:
    # 1.1 read one token of each option, and always wrote to the residual stream. Such an edit now
    # chooses among the labels. Its Jacobian is kept, so `in_stream=True` restores its write.
    added_in_1_2: Record = {
        "next_reader": None,
        "model_weight": 1.0,
        "avoids": ("negated",),
        "validation": {},
        "in_stream": False,
    }
    return added_in_1_2 | _renamed(record, {"_locator": "locator"})


def _locator(record: Record) -> Record:
    return {"token_bytes": {}} | record


def _probe(record: Record) -> Record:
    return {"layers": None} | record  # until 1.2, probes had all of the model's layers


def _probes(record: Record) -> Record:
    validation = record["validation"].copy()
    if "knowledge_temperature" not in validation:  # 1.0 did not calibrate the probes
        validation["knowledge_temperature"] = [1.0] * len(validation["layer"])
    return {"option": None} | record | {"validation": validation}


def _activations(record: Record) -> Record:
    record = _renamed(record, {"_stack": "residuals", "_option_stack": "option_residuals"})
    return {"option_residuals": None, "layers": None} | record


def _prompt(record: Record) -> Record:
    return {"option_ends": ()} | record


def _question(record: Record) -> Record:
    return {"pinned": False} | record


def _study(record: Record) -> Record:
    return {"general": None, "later_folds": ()} | record


def _renamed(record: Record, names: dict[str, str]) -> Record:
    return {names.get(name, name): value for name, value in record.items()}


_STEPS: dict[str, Callable[[Record], Record]] = {
    "activations": _activations,
    "kappa": _kappa,
    "locator": _locator,
    "portable": _portable,
    "probe": _probe,
    "probes": _probes,
    "prompt": _prompt,
    "question": _question,
    "study": _study,
}
